"""The splits that a tree may choose from. Each sends a range of one feature's bins to the left."""

from dataclasses import replace
from math import fsum
from typing import NamedTuple

import numpy as np

from fedledger_node.federation.quantiles import FINE_COUNT
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.deterministic_random import generate_uniform
from fedledger_node.learning.trees.bins import (
    CATEGORICAL,
    MAX_BINS,
    NUMERIC_WITH_MISSING,
    BinnedRows,
)
from fedledger_node.statistics.arrays import BoolArray, Doubles, Int64Array, UInt8Array
from fedledger_node.statistics.jit import kernel


class Splits(NamedTuple):
    """Candidate splits, sorted by feature. A row goes left if `low <= its bin < high`."""

    feature: Int64Array
    low: Int64Array
    high: Int64Array


class SplitSpace:
    """All candidate splits of `bins`, from which each tree draws its own.

    No party sees a node's histogram, so categories cannot be sorted for each node. They are sorted
    once, by `category_risks`, and split at a position in that order or one against the rest.

    Args:
        bins: This bank's rows.
        category_risks: The result of `estimate_category_risks`.
        max_splits: The maximum number of one feature's thresholds that a tree draws. A feature
            with no more categories than this offers all its splits. By default a tree draws all.

    Attributes:
        bins: The rows, with each category's bin replaced by its position in the order.
    """

    def __init__(
        self, bins: BinnedRows, category_risks: Doubles, max_splits: int = 2 * MAX_BINS
    ) -> None:
        self._position_of_bin = np.tile(np.arange(MAX_BINS, dtype=np.uint8), (len(bins.kinds), 1))
        codes = bins.by_feature.copy() if len(category_risks) else bins.by_feature
        bin_counts = np.diff(bins.offsets)
        categorical = np.flatnonzero(bins.kinds == CATEGORICAL)
        risks_by_feature = np.split(category_risks, np.cumsum(bin_counts[categorical]))
        for feature, risks in zip(categorical, risks_by_feature, strict=False):
            positions = self._position_of_bin[feature]
            positions[np.argsort(risks, kind="stable")] = np.arange(len(risks))
            _recode(codes[feature], positions)
        self.bins = replace(bins, by_feature=codes)

        # A pool is a sequence of similar splits, of which a tree takes evenly spaced ones.
        pools = [
            (np.broadcast_arrays(feature, low, high), min(quota, len(high)))
            for feature, (kind, bin_count) in enumerate(zip(bins.kinds, bin_counts, strict=True))
            for low, high, quota in _list_pools(kind, bin_count, max_splits)
        ]
        # A selection needs two candidates, even if no feature has two values.
        pools.append(
            (tuple(np.array([[0, 0], [0, 0], [1, 1]])), 2 * (sum(q for _, q in pools) < 2))
        )
        self._all_splits = np.hstack([np.array(splits, np.int64) for splits, _ in pools])
        sizes = np.array([len(splits[0]) for splits, _ in pools])
        quotas = np.array([quota for _, quota in pools])
        self._pool_count = len(pools)
        self._pools = np.repeat(np.arange(len(pools)), quotas)
        self._pool_starts = (np.cumsum(sizes) - sizes)[self._pools]
        self._pool_sizes = sizes[self._pools]
        self._quotas = quotas[self._pools]
        self._ordinals = np.concatenate([np.arange(quota) for quota in quotas])

    def draw_splits(self, seed: int, tree_index: int) -> Splits:
        """Return one tree's candidates. Their number is the same for every tree."""
        shifts = generate_uniform((self._pool_count,), seed, f"splits {tree_index}")[self._pools]
        offsets = ((self._ordinals + shifts) * self._pool_sizes / self._quotas).astype(np.int64)
        return Splits(*self._all_splits.take(self._pool_starts + offsets, axis=1))

    def get_left_bins(self, splits: Splits) -> BoolArray:
        """Return, for each of `splits` and each original bin of its feature, if it goes left."""
        positions = self._position_of_bin[splits.feature]
        return (positions >= splits.low[:, None]) & (positions < splits.high[:, None])


def _list_pools(
    kind: int, bin_count: int, max_splits: int
) -> list[tuple[int | Int64Array, Int64Array, int]]:
    """Return the `low`, `high` and quota of each of one feature's pools."""
    thresholds = np.arange(2, bin_count)
    half_quota = (max_splits + 1) // 2
    if kind == CATEGORICAL:
        singles = np.arange(bin_count)
        quota = max_splits if bin_count <= max_splits else half_quota
        return [(0, thresholds[:-1], quota), (singles, singles + 1, quota)]
    if kind == NUMERIC_WITH_MISSING:
        # The missing values, in bin 0, go left, go right, or are split from all other values.
        return [(0, thresholds, half_quota), (1, thresholds, half_quota), (0, np.array([1]), 1)]
    return [(0, np.arange(1, bin_count), max_splits)]


def estimate_category_risks(bins: BinnedRows, labels: BoolArray, federation: Federation) -> Doubles:
    """Return `compute_category_risks` for the pooled rows, using one sum if there is a category."""
    if not any(bins.category_counts):
        return np.empty(0)
    counts = [count_categories(bins, weights) for weights in (~labels, labels)]
    legitimate, frauds = federation.sum(np.array(counts, np.int64), FINE_COUNT)
    return compute_category_risks(legitimate, frauds, federation.noise * FINE_COUNT.low)


def count_categories(bins: BinnedRows, weights: BoolArray | Int64Array) -> Doubles:
    """Return the sum of the rows' `weights` in each bin of the categorical features, in order."""
    counts = [
        np.bincount(codes, weights, category_count + 1)
        for codes, category_count in zip(bins.by_feature, bins.category_counts, strict=True)
        if category_count
    ]
    return np.concatenate([np.empty(0), *counts])


def compute_category_risks(
    legitimate: Int64Array | Doubles, frauds: Int64Array | Doubles, noise: float
) -> Doubles:
    """Return each category's excess fraud rate, relative to the mean and shrunk towards zero.

    Args:
        legitimate: The pooled `count_categories` of the legitimate rows.
        frauds: That of the frauds.
        noise: The standard deviation of the noise on a count.
    """
    expected = np.maximum(legitimate, 0) * (max(fsum(frauds), 1) / max(fsum(legitimate), 1))
    return (frauds - expected) * expected / (expected * expected + expected + noise * noise + 1)


@kernel
def _recode(codes: UInt8Array, new_codes: UInt8Array) -> None:
    for i in range(len(codes)):
        codes[i] = new_codes[codes[i]]
