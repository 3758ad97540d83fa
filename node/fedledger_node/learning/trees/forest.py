"""Decision trees and random forests, which use the same kernels as boosting.

With a gradient of minus the label and a hessian of one, a node's score is its Gini purity and its
Newton step is its fraud rate.
"""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger_node.features.rows import MAX_CATEGORIES, Rows
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.deterministic_random import (
    count_pooled_rows,
    derive_salt,
    hash_rows,
    sample_rows,
)
from fedledger_node.learning.family import Progress, WeightedParams, require_both_classes
from fedledger_node.learning.trees.bins import bin_pooled_rows
from fedledger_node.learning.trees.builder import Nodes, build_from_nodes
from fedledger_node.learning.trees.candidates import SplitSpace, estimate_category_risks
from fedledger_node.learning.trees.ensemble import Forest
from fedledger_node.learning.trees.growth import (
    MAX_DEPTH,
    GradientSample,
    TreeBatch,
    compute_gradient_scale,
    grow_batch,
    require_split,
)
from fedledger_node.learning.trees.growth_kernels import SplitCriterion

_OFFSET_FACTOR = 8
"""The multiple of `min_rows` that is added to each child's rows in a split's gain.

With less, the best split often takes one or two frauds, too few to tell from noise, and the node
stays a leaf.
"""

_BOOTSTRAP_ROW_SHARE = 0.63  # The fraction of distinct rows in a bootstrap sample.
_NOISY_ROW_SHARE = 0.3

_MAX_BATCH_ROWS = 2**23
_MAX_BATCH_ELEMENTS = 2**23
"""A batch of trees shares each sum. These limit its pooled rows and a level's candidates."""


class TreeParams(WeightedParams):
    """The parameters of a decision tree."""

    usual_bounds: ClassVar = {"depth": (1, 12), "min_rows": (20, 1e9)}

    depth: int = Field(10, ge=1, le=MAX_DEPTH)
    bins: int = Field(64, ge=2, le=MAX_CATEGORIES, description="The maximum per numeric feature.")
    min_rows: int = Field(
        20, ge=1, le=10**9, description="The rows that a leaf counts as having at least."
    )


class ForestParams(TreeParams):
    """The parameters of a random forest."""

    # Every tree opens counts of the same labels, so their noise averages out. With more trees or
    # more rows in each, `benchmarks.leakage` recognizes a trained fraud too well.
    usual_bounds: ClassVar = TreeParams.usual_bounds | {
        "trees": (1, 100),
        "row_share": (0, _NOISY_ROW_SHARE),
    }

    trees: int = Field(100, ge=1, le=5000)
    depth: int = Field(12, ge=1, le=MAX_DEPTH)
    row_share: float | None = Field(
        None, gt=0, le=1, description="The fraction of rows per tree; unset, 0.3 under noise."
    )
    feature_share: float | None = Field(
        None, gt=0, le=1, description="The fraction of features per node; unset, the square root."
    )

    def get_row_share(self, noise: float) -> float:
        """Return `row_share`, or else its default for a federation with `noise`."""
        return self.row_share or (_NOISY_ROW_SHARE if noise else _BOOTSTRAP_ROW_SHARE)

    def get_max_features(self, feature_count: int) -> int:
        """Return how many of `feature_count` features are sampled at each node."""
        return math.ceil(
            self.feature_share * feature_count if self.feature_share else math.sqrt(feature_count)
        )


def to_forest_params(params: TreeParams) -> ForestParams:
    """Return `params` as a forest. A decision tree is a forest of one, on all rows and features."""
    if isinstance(params, ForestParams):
        return params
    return ForestParams(**params.model_dump(), trees=1, row_share=1, feature_share=1)


def fit_forest(
    rows: Rows, tree_params: TreeParams, federation: Federation, progress: Progress
) -> Forest:
    """Fit a decision tree or, given `ForestParams`, a random forest in joint mode.

    Args:
        rows: This bank's training rows.
        tree_params: The family's parameters.
        federation: The banks of the round.
        progress: Called after each batch of trees.

    Returns:
        The fitted model, which is the same at every bank.

    Raises:
        InvalidInputError: If the pooled rows lack a class, or no tree can split.
        TooLargeError: If the pooled rows would overflow a histogram.
    """
    params = to_forest_params(tree_params)
    row_hashes = hash_rows(rows, params.seed)
    row_count, fraud_count, copies = count_pooled_rows(row_hashes, rows.labels, federation)
    require_both_classes(row_count, fraud_count, federation)
    fraud_weight = params.get_fraud_weight(row_count, fraud_count)
    scale = min(compute_gradient_scale(row_count, fraud_count, fraud_weight), 256)
    bins = bin_pooled_rows(rows, federation, params.bins, row_hashes, row_count, copies)
    max_row_gradient = round(scale * fraud_weight)
    packed_gradients = np.where(rows.labels, (-max_row_gradient << 32) + max_row_gradient, scale)
    min_hessian = float(params.min_rows * max_row_gradient)
    criterion = SplitCriterion(
        max_depth=params.depth,
        min_hessian=min_hessian,
        l2=0.0,
        max_step=1.0,
        offset=min_hessian * _OFFSET_FACTOR,
        max_features=params.get_max_features(len(rows.features)),
        max_row_gradient=max_row_gradient,
        max_row_hessian=max_row_gradient,
        noise=federation.noise,
    )
    space = SplitSpace(bins, estimate_category_risks(bins, rows.labels, federation))
    splits = space.draw_splits(params.seed, 0)

    level_elements = len(splits.feature) << max(params.depth - 2, 0)
    batch_size = max(min(_MAX_BATCH_ROWS // row_count, _MAX_BATCH_ELEMENTS // level_elements), 1)
    sample_seed = params.seed + federation.private_seed
    row_share = params.get_row_share(federation.noise)
    trees: list[Nodes] = []
    for first_tree in range(0, params.trees, batch_size):
        # Rows are sampled without replacement, so that none counts twice in a sum and exceeds
        # the sensitivity.
        rows_by_tree = [
            sample_rows(row_hashes, derive_salt(sample_seed, "sample", tree_index), row_share)
            for tree_index in range(first_tree, min(first_tree + batch_size, params.trees))
        ]
        row_indices = np.concatenate(rows_by_tree)
        feature_seed = int(derive_salt(params.seed, "features", first_tree))
        sample = GradientSample(
            space.bins.by_row, row_indices, packed_gradients[row_indices], [*map(len, rows_by_tree)]
        )
        batch = TreeBatch(space, splits, sample, criterion, feature_seed)
        trees += grow_batch(batch, criterion, federation)
        progress(len(trees), params.trees)

    require_split(trees, "min_rows")
    for nodes in trees:
        nodes["step"] = np.maximum(nodes["step"], 0) / params.trees
    return build_from_nodes(Forest, trees, bins, scale)
