"""Grouping of a feature's bins, and contingency tables over several grouped features."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.federation.seam import COUNT
from fedledger_node.learning.trees.bins import CATEGORICAL, NUMERIC_WITH_MISSING, BinnedRows
from fedledger_node.statistics.arrays import BoolArray, Doubles, Int64Array


@dataclass(frozen=True)
class BinGrouping:
    """One axis of a contingency table: a feature, with its bins mapped to groups."""

    feature_index: int
    """The index of the feature among all features."""
    kind: int
    groups: Int64Array
    """The group of each bin. For a numeric feature it is non-decreasing from bin 0 (missing)."""

    @classmethod
    def from_equal_runs(cls, bins: BinnedRows, feature_index: int, group_count: int) -> Self:
        """Group a numeric feature into `group_count` equal runs of bins, or each category alone."""
        kind = int(bins.kinds[feature_index])
        bin_count = len(bins.edges[feature_index]) + 1
        if kind == CATEGORICAL:
            return cls(feature_index, kind, np.arange(bin_count + 1))
        return cls.from_runs(feature_index, kind, np.arange(bin_count) * group_count // bin_count)

    @classmethod
    def from_runs(cls, feature_index: int, kind: int, runs: Int64Array) -> Self:
        """Number the distinct values of `runs`, one for each bin, as consecutive groups."""
        groups = np.unique(runs, return_inverse=True)[1] + (kind == NUMERIC_WITH_MISSING)
        return cls(feature_index, kind, np.append(0, groups))

    @property
    def size(self) -> int:
        """The number of groups."""
        return int(self.groups.max()) + 1


@dataclass(frozen=True)
class FeatureHistogram:
    """The noisy class counts of one feature, from which it is ranked and regrouped."""

    coarse: BinGrouping
    counts: Int64Array
    """The counts of legitimate rows and of frauds in each group of `coarse`."""
    prior_odds: float
    noise: float

    @cached_property
    def _excess(self) -> Doubles:
        """The frauds in each group beyond those expected from its legitimate rows."""
        return np.asarray(self.counts[1] - self.prior_odds * self.counts[0])

    @cached_property
    def strength(self) -> float:
        """The feature's importance: the sum of the excess frauds that exceed the noise."""
        return math.fsum(np.maximum(self._excess - self.noise, 0)) + self.noise

    @property
    def max_groups(self) -> int:
        """The maximum useful number of groups."""
        return min(len(self.coarse.groups) - 1, 48)

    def regroup(self, group_count: int) -> BinGrouping:
        """Return about `group_count` groups, of equal weight or, for categories, similar risk."""
        feature_index = self.coarse.feature_index
        kind = self.coarse.kind
        groups = self.coarse.groups
        legitimate, frauds = np.maximum(self.counts - self.noise, 0)
        weight = frauds + self.prior_odds * legitimate / 2
        if kind == CATEGORICAL:
            order = np.argsort(
                self._excess / (self.prior_odds * legitimate + self.noise), kind="stable"
            )
            ranks = np.argsort(order)
            return BinGrouping(
                feature_index,
                kind,
                ranks if group_count >= self.max_groups else ranks * group_count // len(ranks),
            )
        bin_weights = (weight / np.bincount(groups[1:], minlength=len(weight)).clip(1))[groups[1:]]
        cumulative = np.cumsum(bin_weights)
        quantiles = (cumulative - bin_weights / 2) / max(cumulative[-1], 1)
        runs = np.floor(quantiles * group_count).clip(0, group_count - 1)
        return BinGrouping.from_runs(feature_index, kind, runs.astype(np.int64))


def get_row_groups(bins: BinnedRows, axis: BinGrouping) -> Int64Array:
    """Return the group on `axis` of each row of `bins`."""
    return np.asarray(axis.groups[bins.by_feature[axis.feature_index]])


def count_cells(bins: BinnedRows, axes: list[BinGrouping], labels: BoolArray) -> Int64Array:
    """Count this bank's rows by class and by cell of `axes`. Each row is in exactly one cell.

    Returns:
        An array of shape (2, cells): legitimate rows, then frauds.
    """
    cells = labels.astype(np.int64)
    for axis in axes:
        cells = cells * axis.size + get_row_groups(bins, axis)
    return np.bincount(cells, minlength=2 * math.prod(axis.size for axis in axes)).reshape(2, -1)


def release_counts(
    bins: BinnedRows,
    tables: list[list[BinGrouping]],
    labels: BoolArray,
    mechanism: GaussianMechanism,
    budget_share: float,
) -> tuple[list[Int64Array], float]:
    """Release several contingency tables, pooled over the banks, in one noisy sum.

    Args:
        bins: This bank's quantized rows.
        tables: The axes of each table.
        labels: Whether each row is a fraud.
        mechanism: The round's mechanism.
        budget_share: The share of the round's budget to spend.

    Returns:
        Each table as `count_cells` shapes it, and the standard deviation of the noise on a count.
    """
    allowance = mechanism.allocate(budget_share, 1, squared_sensitivity=len(tables))
    local_counts = [count_cells(bins, axes, labels) for axes in tables]
    ends = np.cumsum([counts.shape[1] for counts in local_counts[:-1]], dtype=np.int64)
    return np.split(allowance.sum(np.hstack(local_counts), COUNT), ends, axis=1), allowance.noise
