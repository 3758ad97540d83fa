"""The baseline: the model that a bank would have alone, which is XGBoost on its training rows."""

import json

from fedledger_node.datasets.service import PreparedSnapshot
from fedledger_node.features.fitting import fit_pipeline
from fedledger_node.features.prepare import PreparedRows
from fedledger_node.features.task import Task
from fedledger_node.features.training import sample_training_rows
from fedledger_node.federation.seam import Alone
from fedledger_node.learning.families import get_family
from fedledger_node.learning.predictors import log_odds_of
from fedledger_node.learning.trees import library_trainers
from fedledger_node.learning.trees.boosting import BoostingParams
from fedledger_node.learning.trees.builder import build_from_trees
from fedledger_node.learning.trees.ensemble import Trees
from fedledger_node.model.file import Model
from fedledger_node.storage.files import BaselineModelCache
from fedledger_node.training.plan import Plan
from fedledger_registry.canonical import compute_sha256, encode_canonical_json

_FAMILY = "boosted_trees"


def get_baseline_file(
    cache: BaselineModelCache, task: Task, data: PreparedSnapshot, plan: Plan | None
) -> bytes:
    """Return the baseline's model file from `cache`, after training it on `data` if necessary.

    Args:
        cache: The node's cache of baseline files.
        task: The agreement's task.
        data: The snapshot to train on, without its holdout.
        plan: The plan of the compared version. If it is for boosted trees, the baseline uses its
            parameters instead of the defaults.
    """
    params = plan.params if plan and isinstance(plan.params, BoostingParams) else BoostingParams()
    parameters = params.model_dump(mode="json", exclude={"blur"})
    inputs = [data.snapshot.digest, data.holdout_fraction, task.compute_digest(), parameters]
    return cache.get_or_create(
        compute_sha256(encode_canonical_json(inputs)),
        lambda: train_baseline(task, data.prepared, params).to_bytes(),
    )


def train_baseline(task: Task, prepared: PreparedRows, params: BoostingParams) -> Model:
    """Train XGBoost on `prepared`. The model never leaves the bank, so it needs no coarse bins."""
    pipeline = fit_pipeline(task, prepared, Alone(), get_family(_FAMILY).encodings)
    training = sample_training_rows(pipeline, prepared, Alone())
    labels = training.rows.labels
    options = {} if labels.any() and not labels.all() else {"base_score": 0.5}
    booster = library_trainers.train_booster(training.rows, params, None, **options)
    learner = json.loads(booster.save_raw("json"))["learner"]
    trees, base_margin = library_trainers.parse_xgboost_trees(learner)
    category_counts = tuple(feature.categories for feature in pipeline.features)
    predictor = build_from_trees(Trees, trees, category_counts)
    offset = base_margin + log_odds_of(training.negative_sampling_rate)
    return Model(_FAMILY, pipeline, predictor.shifted(offset))
