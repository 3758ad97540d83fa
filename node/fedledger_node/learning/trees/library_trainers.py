"""Local training of trees with XGBoost and scikit-learn, and conversion of their models."""

import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedledger_node.features.rows import Rows
from fedledger_node.federation.seam import Alone
from fedledger_node.learning.trees.bins import MAX_BINS, BinnedRows, bin_rows
from fedledger_node.learning.trees.boosting import BoostingParams
from fedledger_node.learning.trees.builder import TreeArrays, build_from_trees
from fedledger_node.learning.trees.ensemble import Forest, Trees
from fedledger_node.learning.trees.forest import TreeParams, to_forest_params
from fedledger_node.statistics.arrays import Float32Array

if TYPE_CHECKING:
    import xgboost

_MAX_LOCAL_BINS = 64
"""Limits how finely the thresholds of a local model, which members see, locate a bank's rows."""


def train_booster(
    rows: Rows,
    params: BoostingParams,
    margins: Float32Array | None = None,
    **extra_settings: object,
) -> xgboost.Booster:
    """Train XGBoost on one thread, with capped leaf values.

    Args:
        rows: The training rows.
        params: The boosting parameters.
        margins: Each row's initial log-odds, or None for XGBoost's own intercept.
        **extra_settings: Further XGBoost parameters, which take precedence.

    Returns:
        The trained booster.
    """
    import xgboost

    settings = {
        "objective": "binary:logistic",
        "max_depth": params.depth,
        "eta": params.learning_rate,
        "lambda": params.l2,
        "max_delta_step": params.max_step,
        "scale_pos_weight": _get_fraud_weight(rows, params),
        "seed": params.seed,
        "nthread": 1,
    }
    feature_types = ["c" if feature.categories else "q" for feature in rows.features]
    matrix = xgboost.QuantileDMatrix(
        rows.values.T, rows.labels, base_margin=margins, feature_types=feature_types, nthread=1
    )
    return xgboost.train(settings | extra_settings, matrix, params.trees)


def parse_xgboost_trees(learner: dict[str, Any]) -> tuple[list[TreeArrays], float]:
    """Return the trees and base log-odds of a binary classifier's `learner` in XGBoost's JSON."""
    base_score = float(learner["learner_model_param"]["base_score"].strip("[]"))
    trees = learner["gradient_booster"]["model"]["trees"]
    return [parse_xgboost_tree(tree) for tree in trees], math.log(base_score / (1 - base_score))


def fit_local_boosted_trees(
    rows: Rows, params: BoostingParams, current_model: Trees | None
) -> Trees:
    """Return the trees that this bank's `rows` add to `current_model`, sanitized for sharing."""
    bins = bin_rows(rows, Alone(), min(params.bins, _MAX_LOCAL_BINS))
    min_child_weight = params.min_hessian * _get_fraud_weight(rows, params)
    margins = current_model.sum_leaves(rows.values) if current_model else None
    booster = train_booster(
        _to_bin_codes(rows, bins), params, margins, min_child_weight=min_child_weight
    )
    trees, base_margin = parse_xgboost_trees(json.loads(booster.save_raw("json"))["learner"])
    new_trees = build_from_trees(
        Trees, [_sanitize_tree(tree, bins) for tree in trees], bins.category_counts
    )
    return new_trees if current_model else new_trees.shifted(base_margin)


def fit_local_forest(rows: Rows, tree_params: TreeParams, current_model: Forest | None) -> Forest:
    """Return a tree or forest of this bank's `rows`, sanitized for sharing.

    A forest does not build on `current_model`, so that is ignored.
    """
    from sklearn.ensemble import RandomForestClassifier

    params = to_forest_params(tree_params)
    bins = bin_rows(rows, Alone(), tree_params.bins)
    forest = RandomForestClassifier(
        params.trees,
        max_depth=params.depth,
        min_samples_leaf=params.min_rows,
        max_features=params.get_max_features(len(rows.features)),
        bootstrap=params.trees > 1,
        class_weight={False: 1, True: _get_fraud_weight(rows, params)},
        random_state=params.seed % 2**32,
    ).fit(_to_bin_codes(rows, bins).values.T, rows.labels)
    trees = [
        TreeArrays(
            left=tree.children_left,
            right=tree.children_right,
            feature=tree.feature,
            # scikit-learn tests `<=`, and the bin codes are integers.
            threshold=np.floor(tree.threshold) + 0.5,
            categories=np.zeros((tree.node_count, MAX_BINS), np.bool_),
            missing_left=tree.missing_go_to_left > 0,
            value=tree.value[:, 0, 1] / params.trees,
            cover=tree.weighted_n_node_samples,
        )
        for tree in (estimator.tree_ for estimator in forest.estimators_)
    ]
    return build_from_trees(
        Forest, [_sanitize_tree(tree, bins) for tree in trees], bins.category_counts
    )


def _get_fraud_weight(rows: Rows, params: BoostingParams | TreeParams) -> float:
    return params.get_fraud_weight(len(rows.labels), int(rows.labels.sum()))


def _to_bin_codes(rows: Rows, bins: BinnedRows) -> Rows:
    """Replace each value with its zero-based bin, so that no threshold reveals a row's value."""
    values = np.where(bins.by_feature, bins.by_feature - np.float32(1), np.float32("nan"))
    return replace(rows, values=values)


def _sanitize_tree(tree: TreeArrays, bins: BinnedRows) -> TreeArrays:
    """Return `tree` with thresholds on the public grid, and leaf covers as powers of two."""
    bin_thresholds = np.ceil(np.nan_to_num(tree.threshold))
    left_bin_counts = np.clip(bin_thresholds, 0, MAX_BINS - 1).astype(np.int64)
    threshold = bins.get_thresholds(np.maximum(tree.feature, 0), left_bin_counts)
    cover = np.ldexp(1.0, np.frexp(tree.cover)[1])
    # Both libraries number children after their parent.
    for node in np.flatnonzero(tree.left >= 0)[::-1]:
        cover[node] = cover[tree.left[node]] + cover[tree.right[node]]
    return replace(
        tree, threshold=np.where(np.isnan(tree.threshold), np.nan, threshold), cover=cover
    )


def parse_xgboost_tree(tree: dict[str, Any]) -> TreeArrays:
    """Return the arrays of one `tree` of a model in XGBoost's JSON."""
    conditions = np.array(tree["split_conditions"], np.float32)
    categories = np.zeros((len(conditions), MAX_BINS), np.bool_)
    nodes = np.repeat(tree["categories_nodes"], tree["categories_sizes"]).astype(np.int64)
    codes = np.array(tree["categories"], np.int64)
    categories[nodes[codes < MAX_BINS], codes[codes < MAX_BINS]] = True
    return TreeArrays(
        left=np.array(tree["left_children"], np.int64),
        right=np.array(tree["right_children"], np.int64),
        feature=np.array(tree["split_indices"], np.int64),
        threshold=np.where(tree["split_type"], np.nan, conditions),
        categories=categories,
        missing_left=np.array(tree["default_left"], np.bool_),
        value=conditions,
        cover=np.array(tree["sum_hessian"]),
    )
