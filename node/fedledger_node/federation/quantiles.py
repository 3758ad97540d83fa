"""Federated quantile estimation from counts on the public grid of `float_grid`."""

import math
from collections.abc import Sequence

import numpy as np

from fedledger_node.federation.coarse_quantiles import search_coarse_grid
from fedledger_node.federation.float_grid import (
    FANOUT,
    FANOUT_BITS,
    MAX_DEPTH_BITS,
    MIN_SPLIT_ROWS,
    NARROW_DEPTH_BITS,
    FeatureDistribution,
    count_rows,
    to_floats,
)
from fedledger_node.federation.seam import COUNT, Federation, Sensitivity
from fedledger_node.statistics.arrays import BoolArray, Doubles, Float32Array, Int64Array

SIGNIFICANCE_SIGMAS = 4.0
"""A noisy count is significant if it exceeds this many standard deviations of the noise."""

FINE_COUNT = Sensitivity(16)
"""The sensitivity to declare for counts by bin, category or grid cell.

A row adds only 1 to such a count, but it does so for every feature, and many counts are near zero.
With the noise of `COUNT`, a member could combine them to recognize a known row.
"""

MAX_QUANTILE_SUMS = 1 + MAX_DEPTH_BITS // FANOUT_BITS
"""The maximum number of sums in one call of `estimate_distributions` or `search_grid`."""

_FINE_COUNT_FEATURES = 32  # The number of features up to which `FINE_COUNT` suffices.


def get_fine_sensitivity(feature_count: int) -> Sensitivity:
    """Return `FINE_COUNT`, raised for a wide table so that a row's total exposure does not grow."""
    factor = math.sqrt(max(feature_count / _FINE_COUNT_FEATURES, 1))
    return Sensitivity(round(FINE_COUNT.low * factor))


def estimate_distributions(
    columns: Sequence[Float32Array] | Float32Array,
    federation: Federation,
    bin_count: int = 128,
    labels: BoolArray | None = None,
    noise_factor: int = 1,
) -> list[FeatureDistribution]:
    """Estimate the distribution of each column over the rows of all banks.

    Args:
        columns: This bank's values of each feature, with NaN for a missing value.
        federation: The banks to sum over. The function makes at most `MAX_QUANTILE_SUMS` sums.
        bin_count: The number of equal-mass bins that the result must be able to resolve.
        labels: This bank's labels. If given, the two classes get equal mass.
        noise_factor: A further multiplier of the noise, for a caller that needs less precision.

    Returns:
        One distribution for each column. If `federation` adds noise, the counts get that of
        `get_fine_sensitivity`, and the distributions are interpolated from coarser cells.
    """
    if not (federation.noise and len(columns)):
        return search_grid(columns, federation, bin_count, labels)
    sensitivity = Sensitivity(get_fine_sensitivity(len(columns)).low * noise_factor)
    return search_coarse_grid(columns, federation, sensitivity, bin_count, labels)


def search_grid(
    columns: Sequence[Float32Array] | Float32Array,
    federation: Federation,
    bin_count: int,
    labels: BoolArray | None = None,
) -> list[FeatureDistribution]:
    """Split every cell with a significant count, declaring the sensitivity `COUNT`.

    It takes the arguments of `estimate_distributions`. Call it directly only with a `federation`
    whose noise already accounts for all of a row's counts, as differential privacy's does.
    """
    if not len(columns):
        return []
    class_rows = (
        [slice(None)] if labels is None else [np.flatnonzero(~labels), np.flatnonzero(labels)]
    )
    sorted_values = [
        [np.sort(np.asarray(column, np.float32)[rows]) for rows in class_rows] for column in columns
    ]
    value_counts = [
        [np.searchsorted(values, np.float32("nan")) for values in by_class]
        for by_class in sorted_values
    ]
    missing_counts = [
        len(column) - sum(by_class) for column, by_class in zip(columns, value_counts, strict=True)
    ]
    totals = federation.sum(
        np.column_stack([np.array(value_counts), np.array(missing_counts)]), COUNT
    )
    threshold = SIGNIFICANCE_SIGMAS * federation.noise
    class_sizes = np.where(totals[:, :-1] > threshold, totals[:, :-1], 0)
    class_counts = np.maximum(np.count_nonzero(class_sizes, axis=1), 1)
    row_weights = (class_sizes > 0) / (np.maximum(class_sizes, 1) * class_counts[:, None])

    # The cells still to be split: their column, first grid index and estimated rows by class.
    column_ids = np.arange(len(columns))
    starts = np.zeros(len(columns), np.int64)
    estimates = class_sizes.astype(np.float64)
    leaves = []
    for depth_bits in range(FANOUT_BITS, MAX_DEPTH_BITS + 1, FANOUT_BITS):
        width = 1 << (32 - depth_bits)
        local_counts = [
            count_rows(list(values), column_ids, starts, width)
            for values in zip(*sorted_values, strict=True)
        ]
        counts = federation.sum(np.stack(local_counts, axis=2), COUNT)
        estimates = _distribute_estimates(estimates, counts, federation.noise)
        column_ids = np.repeat(column_ids, FANOUT)
        starts = (starts[:, None] + width * np.arange(FANOUT)).ravel()
        masses = (estimates * row_weights[column_ids]).cumsum(axis=1)[:, -1]
        row_counts = counts.sum(axis=2).ravel()
        is_split = (masses > 0) & (row_counts > threshold * np.sqrt(counts.shape[2]))
        if depth_bits >= NARROW_DEPTH_BITS:
            is_split &= (row_counts >= MIN_SPLIT_ROWS) & (masses * bin_count > 1)
            is_split &= depth_bits < MAX_DEPTH_BITS
        is_leaf = ~is_split & (masses > 0)
        leaves.append(
            (column_ids[is_leaf], starts[is_leaf], starts[is_leaf] + width, masses[is_leaf])
        )
        column_ids = column_ids[is_split]
        starts = starts[is_split]
        estimates = estimates[is_split]
        if not len(column_ids):
            break

    column_ids, starts, ends, masses = map(np.concatenate, zip(*leaves, strict=True))
    order = np.lexsort((starts, column_ids))
    column_cells = np.split(order, np.searchsorted(column_ids[order], np.arange(1, len(columns))))
    return [
        FeatureDistribution(
            to_floats(starts[cells]),
            to_floats(ends[cells]),
            masses[cells],
            is_narrow=ends[cells] - starts[cells] <= 1 << (32 - NARROW_DEPTH_BITS),
            has_missing=bool(missing_count > threshold),
        )
        for cells, missing_count in zip(column_cells, totals[:, -1], strict=True)
    ]


def _distribute_estimates(parents: Doubles, counts: Int64Array, noise: float) -> Doubles:
    """Divide each parent cell's rows among its children in proportion to their `counts`.

    Noise can thus move rows between cells, but cannot add any.
    """
    min_count = np.minimum(SIGNIFICANCE_SIGMAS * noise, parents / (2 * FANOUT))[:, None]
    significant = np.where(counts > min_count, counts, 0)
    significant += ~significant.any(axis=1, keepdims=True)
    children: Doubles = parents[:, None] * significant / significant.sum(axis=1, keepdims=True)
    return children.reshape(-1, counts.shape[2])
