"""Feature attributions: how much each of the task's features contributed to a score."""

from functools import lru_cache
from typing import Any

import numpy as np

from fedledger_node.features.pipeline import Pipeline
from fedledger_node.features.prepare import PipelineInputs, StepRunner
from fedledger_node.features.rows import Matrix
from fedledger_node.learning.trees.ensemble import Trees
from fedledger_node.model.file import Model
from fedledger_node.schemas.scoring import Reason
from fedledger_node.statistics.arrays import BoolArray, Doubles

_MIN_PROBABILITY = 1e-15


def list_top_reasons(model: Model, features: Matrix, count: int) -> list[list[Reason]]:
    """Return, for each row of `features`, the `count` largest nonzero attributions of any sign."""
    method, attributions = compute_attributions(model, features)
    names = [feature.name for feature in model.pipeline.task.features]
    top_indices = np.argsort(-abs(attributions), kind="stable")[:, :count]
    return [
        [
            Reason(feature=names[index], effect=row[index], method=method)
            for index in indices
            if row[index]
        ]
        for row, indices in zip(attributions, top_indices, strict=True)
    ]


def compute_attributions(model: Model, features: Matrix) -> tuple[str, Doubles]:
    """Attribute the scores of the encoded `features`: by SHAP for trees, otherwise by ablation.

    Returns:
        The method's name, and an array with a row for each transaction and a column for each of
        the task's features.
    """
    pipeline = model.pipeline
    members = [pipeline] if isinstance(pipeline, Pipeline) else pipeline.members
    source_features = np.concatenate([member.task_feature_indices for member in members])
    # Entry (i, j) says whether encoded column i is derived from the task's feature j.
    is_derived_from = source_features[:, None] == np.arange(len(pipeline.task.features))
    if isinstance(model.predictor, Trees):
        method = f"shap_{model.predictor.leaf_unit}"
        return method, _compute_shap_values(model, features) @ is_derived_from
    return "blanking_log_odds", _compute_ablation_effects(model, features, is_derived_from.T)


@lru_cache(4)
def _build_booster(model: Model) -> Any:
    from fedledger_node.model.to_xgboost import build_booster

    booster = build_booster(model)
    booster.set_param({"nthread": 1})
    return booster


def _compute_shap_values(model: Model, features: Matrix) -> Doubles:
    import xgboost

    booster = _build_booster(model)
    matrix = xgboost.DMatrix(
        features.T, feature_types=booster.feature_types, enable_categorical=True, nthread=1
    )
    contributions = booster.predict(matrix, pred_contribs=True, validate_features=False)
    return np.asarray(contributions[:, :-1], np.float64)  # The last column is the bias.


def _compute_ablation_effects(model: Model, features: Matrix, column_masks: BoolArray) -> Doubles:
    """Return the drop in log-odds when each feature is missing. The effects are not additive."""
    task = model.pipeline.task
    input_names = StepRunner(task).input_names
    buckets = {spec.name: np.empty(0, np.int64) for spec in task.features if task.is_hashed(spec)}
    missing_values = np.full((len(input_names), 1), np.nan, np.float32)
    encoded_missing = model.pipeline.transform(PipelineInputs(input_names, missing_values, buckets))

    def compute_log_odds(matrix: Matrix) -> Doubles:
        scores = model.predictor.scores(matrix).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return np.asarray(np.log(scores / (1 - scores)))

    full_log_odds = compute_log_odds(features)
    effects = [
        full_log_odds - compute_log_odds(np.where(mask[:, None], encoded_missing, features))
        for mask in column_masks
    ]
    return np.array(effects).T
