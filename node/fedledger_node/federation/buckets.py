"""Federated search for the most frequent hash buckets of categorical columns.

The search takes two sums: one over coarse ranges of buckets, and one over the individual buckets of
the most frequent ranges. It counts cards rather than rows, so that a name that few card holders
share, such as a small town's, shows neither in the totals nor in the model.
"""

from collections.abc import Sequence

import numpy as np

from fedledger_node.federation.seam import Federation, Sensitivity
from fedledger_node.statistics.arrays import Int64Array

_RANGE_COUNT = 1 << 11
_RANGE_SIZE = 1 << 9
BUCKET_COUNT = _RANGE_COUNT * _RANGE_SIZE
"""The number of hash buckets. Among 12 categories, about one hash key in 16,000 has a collision."""

MIN_BUCKET_CARDS = 10
"""The minimum number of cards that a selected bucket has."""

BUCKET_SENSITIVITY = Sensitivity(4)
"""The sensitivity to declare for the counts, unless the noise is calibrated for privacy already.

It is below `FINE_COUNT` because a table has few hashed features, and few cards for their names.
"""

_NOISE_SIGMAS = 5.0  # The threshold is high because thousands of empty buckets are tested.


def get_max_rows_per_card(federation: Federation, sensitivity: Sensitivity) -> int:
    """Return how many of a card's rows may count towards one bucket.

    It is 1 unless the noise is high. A bucket then still needs twice `MIN_BUCKET_CARDS` cards to
    reach the threshold, which leaves a margin for the noise.
    """
    return max(int(_get_min_count(federation, sensitivity) / (2 * MIN_BUCKET_CARDS)), 1)


def find_frequent_buckets(
    columns: Sequence[tuple[Int64Array, Int64Array]],
    max_buckets: int,
    federation: Federation,
    sensitivity: Sensitivity,
) -> list[Int64Array]:
    """Find the most frequent hash buckets of each column over the rows of all banks.

    Args:
        columns: For each column, the buckets that occur at this bank and their row counts,
            with at most `get_max_rows_per_card` rows of each card.
        max_buckets: The maximum number of buckets to return for each column.
        federation: The banks to sum over.
        sensitivity: The sensitivity to declare for the counts.

    Returns:
        For each column, in ascending order, the most frequent buckets whose pooled counts are
        significantly above the noise.
    """
    if not columns:
        return []
    min_count = _get_min_count(federation, sensitivity)
    range_counts = [
        np.bincount(buckets // _RANGE_SIZE, row_counts, _RANGE_COUNT)
        for buckets, row_counts in columns
    ]
    totals = federation.sum(np.array(range_counts, np.int64), sensitivity)
    top_ranges = [_select_largest(counts, min_count, 2 * max_buckets) for counts in totals]
    if not any(map(len, top_ranges)):
        return top_ranges

    bucket_counts = []
    for (buckets, row_counts), ranges in zip(columns, top_ranges, strict=True):
        is_selected = np.isin(buckets // _RANGE_SIZE, ranges)
        range_ids, offsets = np.divmod(buckets[is_selected], _RANGE_SIZE)
        indices = np.searchsorted(ranges, range_ids) * _RANGE_SIZE + offsets
        bucket_counts.append(
            np.bincount(indices, row_counts[is_selected], len(ranges) * _RANGE_SIZE)
        )
    totals = federation.sum(np.concatenate(bucket_counts).astype(np.int64), sensitivity)
    column_ends = np.cumsum([len(counts) for counts in bucket_counts[:-1]], dtype=np.int64)
    top_indices = [
        _select_largest(counts, min_count, max_buckets) for counts in np.split(totals, column_ends)
    ]
    return [
        ranges[indices // _RANGE_SIZE] * _RANGE_SIZE + indices % _RANGE_SIZE
        for ranges, indices in zip(top_ranges, top_indices, strict=True)
    ]


def _get_min_count(federation: Federation, sensitivity: Sensitivity) -> float:
    return max(MIN_BUCKET_CARDS, _NOISE_SIGMAS * federation.noise * sensitivity.low)


def _select_largest(counts: Int64Array, min_count: float, limit: int) -> Int64Array:
    """Return the sorted indices of the `limit` largest `counts` that reach `min_count`."""
    candidates = np.flatnonzero(counts >= min_count)
    return np.sort(candidates[np.argsort(-counts[candidates], kind="stable")[:limit]])
