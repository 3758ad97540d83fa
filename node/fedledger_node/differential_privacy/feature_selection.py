"""Private feature selection, with which every private algorithm starts.

It selects a few informative features, groups their bins, and can release their contingency table. A
model is fitted to that table at no further privacy cost. Boosting on fresh noisy histograms would
divide the budget among hundreds of sums, whereas a row counts once in a table, so a cell has the
noise of a single release.
"""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from fedledger_node.differential_privacy.groups import BinGrouping, FeatureHistogram, release_counts
from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.features.rows import Rows
from fedledger_node.federation.float_grid import FeatureDistribution
from fedledger_node.federation.quantiles import (
    MAX_QUANTILE_SUMS,
    search_grid,
)
from fedledger_node.learning.family import Params
from fedledger_node.learning.trees.bins import (
    CATEGORICAL,
    NUMERIC_WITH_MISSING,
    BinnedRows,
    apply_edges,
)
from fedledger_node.statistics.arrays import BoolArray, Float32Array, Int64Array
from fedledger_registry.errors import InvalidInputError

_CLASS_COUNT_BUDGET = 0.02
_INTERACTION_BUDGET = 0.08
_TAIL_BINS = 14
_MANY_GROUPS = 30
"""If the frauds suffice to resolve this many groups, bins are finer and interactions are tested."""

_MAX_CELLS = 2**16
_UNIVARIATE_GROUPS = 12


@dataclass(frozen=True)
class _Resolution:
    """How finely features are binned, and how large the contingency table may be."""

    middle_bins: int
    tail_growth: float
    """The ratio between consecutive tail edges' distances from the median."""
    max_features: int
    cells_per_fraud: int
    """The number of table cells for each fraud, when the noise on a cell is one."""


# With few frauds, their position in a tail cannot be estimated, so the tail's edges grow more
# slowly. Few frauds also occupy few cells, which allows a larger table.
_MANY_FRAUDS = _Resolution(32, 1.2, 8, 8)
_FEW_FRAUDS = _Resolution(_TAIL_BINS, 1.1, 5, 30)


class PrivateParams(Params):
    """The parameters that every private algorithm has."""

    blur: float = Field(1.0, ge=0, le=16, description="Unused: the budget determines the noise.")
    features: int = Field(16, ge=1, le=32, description="The maximum number of features selected.")


@dataclass(frozen=True)
class FeatureSelection:
    """The selected features and the noisy class counts."""

    bins: BinnedRows
    axes: list[BinGrouping]
    """The axes of the contingency table."""
    univariate_axes: list[BinGrouping]
    """Axes to count separately, if frauds are few and a table cannot hold the strong features."""
    frauds: int
    legitimate: int
    remaining_budget: float
    """The share of the round's budget that is not yet spent."""


def select_features(
    rows: Rows, params: PrivateParams, mechanism: GaussianMechanism
) -> FeatureSelection:
    """Select features and group their bins.

    It spends between 5% of the round's budget, when rows and frauds are many, and half of it.

    Args:
        rows: This bank's training rows.
        params: The algorithm's parameters.
        mechanism: The round's mechanism.

    Returns:
        The selection. Apart from this bank's bin codes, it is the same at every bank.

    Raises:
        InvalidInputError: If the noise hides a class, or no feature varies.
    """
    no_bins = apply_edges(Rows((), rows.values[:0], rows.labels), {})
    (class_counts,), noise = release_counts(
        no_bins, [[]], rows.labels, mechanism, _CLASS_COUNT_BUDGET
    )
    legitimate, frauds = class_counts.ravel().tolist()
    if min(legitimate, frauds) <= 2 * noise:
        raise InvalidInputError(
            "The banks' rows hold too few frauds, or legitimate rows, to detect under the noise.",
            "Train on more rows, or with more budget.",
        )
    min_noise = noise * math.sqrt(_CLASS_COUNT_BUDGET)
    feature_count = len(rows.features)

    def compute_budget(
        release_count: int, target_noise: float, min_share: float, max_share: float
    ) -> float:
        ratio = min_noise / target_noise
        return min(max(release_count * ratio * ratio, min_share), max_share)

    edge_budget = compute_budget(feature_count * MAX_QUANTILE_SUMS, legitimate / 1000, 0.01, 0.1)
    count_budget = compute_budget(feature_count, frauds / (4 * _MANY_GROUPS), 0.02, 0.3)
    group_count = max(int(frauds / (3 * min_noise * math.sqrt(feature_count / count_budget))), 3)
    resolution = _MANY_FRAUDS if group_count >= _MANY_GROUPS else _FEW_FRAUDS
    bins = _bin_privately(rows, resolution, mechanism, edge_budget)
    coarse = [
        BinGrouping.from_equal_runs(bins, feature_index, group_count)
        for feature_index in range(feature_count)
    ]
    counts, noise = release_counts(
        bins, [[axis] for axis in coarse], rows.labels, mechanism, count_budget
    )
    histograms = [
        FeatureHistogram(axis, axis_counts, frauds / legitimate, noise)
        for axis, axis_counts in zip(coarse, counts, strict=True)
    ]
    histograms = [
        histogram
        for histogram in histograms
        if _has_variation(bins, histogram.coarse.feature_index)
    ]
    if not histograms:
        raise InvalidInputError(
            "No feature varies, or the noise hides all but one of each feature's values.",
            "Declare the categories' names in the task, or train on more rows or with more budget.",
        )
    histograms.sort(key=lambda histogram: -histogram.strength)

    remaining_budget = 1 - _CLASS_COUNT_BUDGET - edge_budget - count_budget
    strong_count = sum(2 * histogram.strength > histograms[0].strength for histogram in histograms)
    max_features = min(params.features, resolution.max_features, len(histograms))
    selected = histograms[: min(max(strong_count, 3), max_features)]
    if group_count >= _MANY_GROUPS and len(selected) < max_features:
        candidates = histograms[len(selected) :]
        remaining_budget -= _INTERACTION_BUDGET
        selected.append(
            _find_interacting_feature(bins, rows.labels, histograms[:2], candidates, mechanism)
        )
    max_cells = resolution.cells_per_fraud * frauds * math.sqrt(remaining_budget) / min_noise
    univariate = (
        histograms[: params.features]
        if group_count < _MANY_GROUPS and strong_count > resolution.max_features
        else []
    )
    univariate_axes = [histogram.regroup(_UNIVARIATE_GROUPS) for histogram in univariate]
    return FeatureSelection(
        bins,
        _allocate_groups(selected, min(max_cells, _MAX_CELLS)),
        univariate_axes,
        frauds,
        legitimate,
        remaining_budget,
    )


def _has_variation(bins: BinnedRows, feature_index: int) -> bool:
    return len(bins.edges[feature_index]) > 0 or bins.kinds[feature_index] == NUMERIC_WITH_MISSING


def _bin_privately(
    rows: Rows, resolution: _Resolution, mechanism: GaussianMechanism, budget_share: float
) -> BinnedRows:
    numeric_features = [i for i, feature in enumerate(rows.features) if not feature.categories]
    allowance = mechanism.allocate(
        budget_share, MAX_QUANTILE_SUMS, squared_sensitivity=max(len(numeric_features), 1)
    )
    distributions = search_grid([rows.values[i] for i in numeric_features], allowance, 32)
    edges = (
        (_compute_edges(distribution, resolution), distribution.has_missing)
        for distribution in distributions
    )
    return apply_edges(rows, dict(zip(numeric_features, edges, strict=True)))


def _compute_edges(distribution: FeatureDistribution, resolution: _Resolution) -> Float32Array:
    """Return quantile edges, and geometric ones in the tails, where counts are mostly noise."""
    middle = distribution.compute_bin_edges(resolution.middle_bins)
    if len(middle) < resolution.middle_bins // 2:
        return middle
    centre = np.float64(middle[len(middle) // 2])
    growth_factors = np.cumprod([1, *[resolution.tail_growth] * (_TAIL_BINS - 1)])
    tails = [
        centre + (end - centre) * growth_factors
        for end in distribution.compute_bin_edges(32)[[0, -1]]
    ]
    return np.unique(np.concatenate([middle, *tails]).clip(-1e38, 1e38).astype(np.float32))


def _find_interacting_feature(
    bins: BinnedRows,
    labels: BoolArray,
    strongest: list[FeatureHistogram],
    candidates: list[FeatureHistogram],
    mechanism: GaussianMechanism,
) -> FeatureHistogram:
    """Return the candidate that best separates frauds within the `strongest` features' cells."""
    tables = [
        [*(histogram.regroup(6) for histogram in strongest), candidate.regroup(3)]
        for candidate in candidates
    ]
    counts, noise = release_counts(bins, tables, labels, mechanism, _INTERACTION_BUDGET)
    scores = []
    for axes, table in zip(tables, counts, strict=True):
        legitimate, frauds = table.reshape(2, -1, axes[-1].size)
        legitimate = np.maximum(legitimate, 0) + math.ceil(noise)
        fractions = legitimate / legitimate.sum(axis=1, keepdims=True)
        expected = np.maximum(frauds.sum(axis=1, keepdims=True), 0) * fractions
        chi_squared = (frauds - expected) * (frauds - expected) / (expected + noise * noise)
        scores.append(math.fsum(np.maximum(chi_squared.ravel() - 2, 0)))
    return candidates[scores.index(max(scores))]


def _allocate_groups(selected: list[FeatureHistogram], max_cells: float) -> list[BinGrouping]:
    """Add groups until the table has `max_cells`, favouring categorical and strong features."""
    sizes = [min(2, histogram.max_groups) for histogram in selected]
    priorities = [
        histogram.strength
        * histogram.strength
        * histogram.strength
        * (20 if histogram.coarse.kind == CATEGORICAL else 1)
        for histogram in selected
    ]
    while growable := [
        i for i, histogram in enumerate(selected) if sizes[i] < histogram.max_groups
    ]:
        i = max(growable, key=lambda i: priorities[i] / sizes[i])
        if math.prod(sizes) * (sizes[i] + 1) > max_cells * sizes[i]:
            break
        sizes[i] += 1
    axes: list[BinGrouping] = []
    for histogram, size in zip(selected, sizes, strict=True):
        # Missing values add a group to each numeric feature, which can multiply the table's size.
        if math.prod(axis.size for axis in axes) * (size + 1) <= 4 * _MAX_CELLS:
            axes.append(histogram.regroup(size))
    return axes


@dataclass(frozen=True)
class NoisyContingencyTable:
    """The noisy class counts of each cell, which are the same at every bank."""

    groups: Int64Array
    """The group of each cell on each axis, of shape (axes, cells)."""
    legitimate: Int64Array
    frauds: Int64Array
    noise: float


def release_table(
    rows: Rows, selection: FeatureSelection, mechanism: GaussianMechanism
) -> NoisyContingencyTable:
    """Release the table over the axes of `selection`, spending all of its remaining budget."""
    (counts,), noise = release_counts(
        selection.bins, [selection.axes], rows.labels, mechanism, selection.remaining_budget
    )
    legitimate, frauds = counts
    groups = np.indices([axis.size for axis in selection.axes]).reshape(len(selection.axes), -1)
    # Most cells hold no fraud, so a small fraud count is probably noise, and is set to zero.
    return NoisyContingencyTable(
        groups, np.maximum(legitimate, 0), np.where(frauds > 2 * noise, frauds, 0), noise
    )
