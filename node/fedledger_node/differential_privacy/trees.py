"""Private boosted trees and forests, fitted to a noisy table or to single features' counts.

Each `fit_` function is a `PrivateProgram.fit`, which documents the arguments and errors.
"""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger_node.differential_privacy.additive import (
    UnivariateEstimate,
    estimate_univariate,
    fit_additive_model,
)
from fedledger_node.differential_privacy.feature_selection import (
    FeatureSelection,
    NoisyContingencyTable,
    PrivateParams,
    release_table,
    select_features,
)
from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.features.rows import Rows
from fedledger_node.federation.seam import Alone
from fedledger_node.learning.deterministic_random import derive_salt
from fedledger_node.learning.family import Progress
from fedledger_node.learning.predictors import log_odds_of
from fedledger_node.learning.trees.bins import BinnedRows
from fedledger_node.learning.trees.builder import NODE_DTYPE, Nodes, build_from_nodes
from fedledger_node.learning.trees.candidates import (
    SplitSpace,
    compute_category_risks,
    count_categories,
)
from fedledger_node.learning.trees.ensemble import Forest, Trees
from fedledger_node.learning.trees.growth import (
    GradientSample,
    TreeBatch,
    compute_gradient_scale,
    grow_batch,
    require_split,
)
from fedledger_node.learning.trees.growth_kernels import SplitCriterion
from fedledger_node.learning.trees.scoring import compile_rules, route_rows
from fedledger_node.statistics.arrays import FloatArray
from fedledger_node.statistics.portable import exp

# The frauds needed for each level of depth, when the noise on a cell is one.
_FRAUDS_PER_LEVEL = 130


class PrivateForestParams(PrivateParams):
    """The parameters of a private random forest."""

    usual_bounds: ClassVar = {"trees": (1, 1000), "depth": (1, 12)}

    trees: int = Field(100, ge=1, le=5000)
    depth: int = Field(8, ge=1, le=12)


class PrivateBoostingParams(PrivateParams):
    """The parameters of private boosted trees."""

    usual_bounds: ClassVar = {"trees": (1, 1000)}

    trees: int = Field(100, ge=1, le=5000)
    depth: int | None = Field(None, ge=1, le=12, description="Unset, it depends on the noise.")
    learning_rate: float = Field(0.15, gt=0, le=1)
    max_step: float = Field(2.0, gt=0, le=20)


class _TableTreeGrower:
    """Runs the ordinary tree grower with the table's cells as its rows."""

    def __init__(self, selection: FeatureSelection, table: NoisyContingencyTable) -> None:
        self._selection = selection
        self.scale = min(
            compute_gradient_scale(int((table.legitimate + table.frauds).sum()), 0, 1), 4096
        )
        # Group 0 is treated as the bin of missing values, which it is for a numeric feature.
        edges = [np.zeros(max(axis.size - 2, 0), np.float32) for axis in selection.axes]
        kinds = np.array([axis.kind for axis in selection.axes])
        self.bins = BinnedRows(edges, kinds, table.groups.astype(np.uint8))
        legitimate = count_categories(self.bins, table.legitimate)
        frauds = count_categories(self.bins, table.frauds)
        risks = compute_category_risks(legitimate, frauds, table.noise)
        self._space = SplitSpace(self.bins, risks)
        self._splits = self._space.draw_splits(0, 0)

    def grow_tree(
        self,
        gradients: FloatArray,
        hessians: FloatArray,
        criterion: SplitCriterion,
        feature_seed: int,
    ) -> Nodes:
        """Grow one tree on the `gradients` and `hessians` of the cells."""
        high, low = (
            np.rint(values * self.scale).astype(np.int64) for values in (gradients, hessians)
        )
        cell_indices = np.arange(len(high), dtype=np.uint32)
        sample = GradientSample(
            self._space.bins.by_row, cell_indices, (high << 32) + low, [len(high)]
        )
        batch = TreeBatch(self._space, self._splits, sample, criterion, feature_seed)
        return grow_batch(batch, criterion, Alone())[0]

    def get_leaf_values(self, nodes: Nodes) -> FloatArray:
        """Return the leaf value that the tree `nodes` gives each cell."""
        leaves = np.empty(self.bins.by_feature.shape[1], np.uint16)
        rules = compile_rules(nodes["feature"], nodes["left"], nodes["goes_left"])
        route_rows(rules, self.bins.by_feature, leaves)
        return np.asarray(nodes["step"][leaves])

    def build_model[Model: Trees](self, model_class: type[Model], trees: list[Nodes]) -> Model:
        """Build the model, converting splits on groups to splits on the original features."""
        require_split(trees, "the noise, by giving the round more budget")
        for nodes in trees:
            node_axes = nodes["feature"].copy()
            for axis_index, axis in enumerate(self._selection.axes):
                is_on_axis = node_axes == axis_index
                goes_left = np.zeros_like(nodes["goes_left"][is_on_axis])
                goes_left[:, : len(axis.groups)] = nodes["goes_left"][is_on_axis][:, axis.groups]
                nodes["feature"][is_on_axis] = axis.feature_index
                nodes["goes_left"][is_on_axis] = goes_left
        return build_from_nodes(model_class, trees, self._selection.bins, self.scale)


def fit_private_boosting(
    rows: Rows, params: PrivateBoostingParams, mechanism: GaussianMechanism, progress: Progress
) -> Trees:
    """Fit boosted trees to a noisy table or, with few frauds, one tree to each strong feature."""
    selection = select_features(rows, params, mechanism)
    if selection.univariate_axes and not params.depth:
        axes = selection.univariate_axes[: params.trees]
        additive, estimates = fit_additive_model(
            rows, selection.bins, axes, mechanism, selection.remaining_budget
        )
        trees = list(map(_build_univariate_tree, estimates, additive.weights, strict=True))
        return build_from_nodes(Trees, trees, selection.bins, 1).shifted(additive.bias)
    table = release_table(rows, selection, mechanism)
    grower = _TableTreeGrower(selection, table)
    prior_odds = selection.frauds / selection.legitimate
    min_hessian = (1 + table.noise) * grower.scale
    depth = params.depth or min(max(int(selection.frauds / table.noise / _FRAUDS_PER_LEVEL), 1), 7)
    criterion = SplitCriterion(
        depth,
        min_hessian,
        l2=min_hessian,
        max_step=params.max_step,
        offset=min_hessian,
        max_features=len(selection.axes),
    )
    odds = np.full(len(table.frauds), prior_odds)
    trees = []
    for tree_index in range(params.trees):
        probability = odds / (1 + odds)
        expected = (table.legitimate + table.frauds) * probability
        nodes = grower.grow_tree(
            expected - table.frauds, expected * (1 - probability), criterion, 0
        )
        nodes["step"] *= params.learning_rate
        odds = (odds * exp(grower.get_leaf_values(nodes))).clip(1e-30, 1e30)
        trees.append(nodes)
        progress(tree_index + 1, params.trees)
    return grower.build_model(Trees, trees).shifted(log_odds_of(prior_odds))


def _build_univariate_tree(estimate: UnivariateEstimate, weights: FloatArray) -> Nodes:
    """Return a tree on the feature of `estimate` whose leaves hold the groups' `weights`."""
    axis = estimate.axis
    group_sizes = estimate.group_sizes
    nodes = np.zeros(2 * axis.size - 1, NODE_DTYPE)
    group_ranges = [(0, axis.size)]
    for node, (low, high) in zip(nodes, group_ranges, strict=True):
        node["feature"] = -1
        node["step"] = weights[low]
        node["hessian"] = group_sizes[low:high].sum()
        if high - low > 1:
            middle = (low + high) // 2
            node["feature"] = axis.feature_index
            node["left"] = len(group_ranges)
            node["goes_left"][: len(axis.groups)] = axis.groups < middle
            group_ranges += [(low, middle), (middle, high)]
    return nodes


def fit_private_forest(
    rows: Rows, params: PrivateForestParams, mechanism: GaussianMechanism, progress: Progress
) -> Forest:
    """Fit a forest to a noisy table or, with few frauds, one with a single feature in each tree."""
    selection = select_features(rows, params, mechanism)
    if selection.univariate_axes and all(
        axis.size <= 2**params.depth for axis in selection.univariate_axes
    ):
        estimates = estimate_univariate(
            rows, selection.bins, selection.univariate_axes, mechanism, selection.remaining_budget
        )
        # A forest's trees have equal weight, so each feature gets trees in proportion to its
        # weight.
        cumulative_weights = np.cumsum([estimate.weight for estimate in estimates])
        estimate_indices = cumulative_weights.searchsorted(
            (np.arange(params.trees) + 0.5) / params.trees * cumulative_weights[-1]
        )
        univariate_trees = [
            _build_univariate_tree(estimate, estimate.fraud_rates / params.trees)
            for estimate in estimates
        ]
        return build_from_nodes(
            Forest, [univariate_trees[index] for index in estimate_indices], selection.bins, 1
        )
    table = release_table(rows, selection, mechanism)
    grower = _TableTreeGrower(selection, table)
    min_hessian = (1 + 3 * table.noise) * grower.scale
    max_features = math.ceil(math.sqrt(len(selection.axes)))
    criterion = SplitCriterion(
        params.depth,
        min_hessian,
        l2=min_hessian,
        max_step=1.0,
        offset=min_hessian,
        max_features=max_features,
    )
    trees = []
    for tree_index in range(params.trees):
        feature_seed = int(derive_salt(params.seed, tree_index))
        counts = table.legitimate + table.frauds
        nodes = grower.grow_tree(-1.0 * table.frauds, 1.0 * counts, criterion, feature_seed)
        nodes["step"] /= params.trees
        trees.append(nodes)
        progress(tree_index + 1, params.trees)
    return grower.build_model(Forest, trees)
