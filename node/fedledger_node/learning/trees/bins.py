"""Quantization of each feature to one byte per row, with bin edges that all banks share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedledger_node.features.rows import MAX_CATEGORIES, Rows
from fedledger_node.federation.quantiles import estimate_distributions
from fedledger_node.federation.seam import Federation
from fedledger_node.statistics.arrays import (
    BoolArray,
    Float32Array,
    Int64Array,
    UInt8Array,
    UInt32Array,
    UnsignedArray,
)
from fedledger_node.statistics.jit import kernel

MAX_BINS = MAX_CATEGORIES + 1
"""The maximum number of bins of one feature. Bin 0 holds the missing values."""

_EDGE_SAMPLE_ROWS = 2**17
# Trees need only rough edges, and the noise on their counts must withstand repeated rounds.
_ROWS_PER_NOISE_FACTOR = 4096
_MAX_NOISE_FACTOR = 3

NUMERIC, NUMERIC_WITH_MISSING, CATEGORICAL = range(3)


@dataclass(frozen=True)
class BinnedRows:
    """A bank's rows as bin codes. A value is in bin `1 + (the number of edges <= value)`."""

    edges: list[Float32Array]
    kinds: Int64Array
    """For each feature, `NUMERIC`, `NUMERIC_WITH_MISSING` or `CATEGORICAL`."""
    by_feature: UInt8Array
    """The bin codes, of shape (features, rows)."""

    @cached_property
    def by_row(self) -> UInt8Array:
        """The bin codes, of shape (rows, features)."""
        return np.ascontiguousarray(self.by_feature.T)

    @cached_property
    def offsets(self) -> Int64Array:
        """The offset of each feature's bins in a histogram, followed by the histogram's length."""
        return np.cumsum([0, *(len(feature_edges) + 2 for feature_edges in self.edges)])

    @property
    def category_counts(self) -> tuple[int, ...]:
        """The number of categories of each feature; zero for a numeric feature."""
        return tuple(np.where(self.kinds == CATEGORICAL, np.diff(self.offsets) - 1, 0).tolist())

    def get_thresholds(self, features: Int64Array, left_bin_counts: Int64Array) -> Float32Array:
        """Return, for each of `features`, the lowest value above its first `left_bin_counts` bins.

        The bin of missing values is not counted.
        """
        max_value = np.finfo(np.float32).max
        thresholds = np.full((len(self.edges), MAX_BINS), max_value)
        for feature_thresholds, edges in zip(thresholds, self.edges, strict=True):
            feature_thresholds[: len(edges) + 1] = [-max_value, *edges]
        return thresholds[features, left_bin_counts]


def bin_rows(
    rows: Rows,
    federation: Federation,
    max_bins: int,
    sample_mask: BoolArray | None = None,
    noise_factor: int = 1,
) -> BinnedRows:
    """Choose bin edges jointly with the other banks, and quantize this bank's rows.

    Args:
        rows: This bank's rows.
        federation: The banks to estimate the quantiles over.
        max_bins: The maximum number of bins for a numeric feature. Half of them follow the
            quantiles of the frauds.
        sample_mask: The rows to estimate the quantiles from, or None for all.
        noise_factor: As in `estimate_distributions`.

    Returns:
        All of `rows`, quantized.
    """
    row_indices = slice(None) if sample_mask is None else np.flatnonzero(sample_mask)
    numeric_features = [i for i, feature in enumerate(rows.features) if not feature.categories]
    columns = [rows.values[i][row_indices] for i in numeric_features]
    distributions = estimate_distributions(
        columns, federation, max_bins, rows.labels[row_indices], noise_factor
    )
    numeric_edges = {
        i: (distribution.compute_bin_edges(max_bins), distribution.has_missing)
        for i, distribution in zip(numeric_features, distributions, strict=True)
    }
    return apply_edges(rows, numeric_edges)


def apply_edges(rows: Rows, numeric_edges: dict[int, tuple[Float32Array, bool]]) -> BinnedRows:
    """Quantize `rows` with known edges.

    Args:
        rows: This bank's rows.
        numeric_edges: By feature index, each numeric feature's edges and whether it has missing
            values.

    Returns:
        The quantized rows, with one bin for each category of the other features.
    """
    edges = [make_category_edges(feature.categories) for feature in rows.features]
    kinds = np.full(len(edges), CATEGORICAL)
    for i, (feature_edges, has_missing) in numeric_edges.items():
        edges[i] = feature_edges
        kinds[i] = NUMERIC_WITH_MISSING if has_missing else NUMERIC
    codes = np.empty(rows.values.shape, np.uint8)
    for values, feature_edges, feature_codes in zip(rows.values, edges, codes, strict=True):
        encode_bins(values, feature_edges, feature_codes)
    return BinnedRows(edges, kinds, codes)


def bin_pooled_rows(
    rows: Rows,
    federation: Federation,
    max_bins: int,
    row_hashes: UInt32Array,
    pooled_row_count: int,
    copies: int,
) -> BinnedRows:
    """Run `bin_rows` on every fraud and enough other rows, with as much noise as they can bear.

    Args:
        rows: This bank's rows.
        federation: The banks to estimate the quantiles over.
        max_bins: The maximum number of bins for a numeric feature.
        row_hashes: The hash of each row, which decides whether it is sampled.
        pooled_row_count: The number of rows at all banks.
        copies: The number of copies of a typical row, by which the sample grows.
    """
    fraction = min(_EDGE_SAMPLE_ROWS * copies / pooled_row_count, 1)
    sample_mask = rows.labels | (row_hashes < fraction * 2.0**32)
    noise_factor = min(1 + pooled_row_count // _ROWS_PER_NOISE_FACTOR, _MAX_NOISE_FACTOR)
    return bin_rows(rows, federation, max_bins, sample_mask, noise_factor)


def make_category_edges(category_count: int) -> Float32Array:
    """Return the edges that give each of `category_count` categories its own bin."""
    return np.arange(1, category_count, dtype=np.float32)


@kernel
def encode_bins(values: Float32Array, edges: Float32Array, codes: UnsignedArray) -> None:
    """Write the bin of each of `values` to `codes`.

    It counts the `edges` at or below each value, which with SIMD is faster than a binary search.
    """
    counts = np.empty(1024, np.int32)
    for start in range(0, len(values), len(counts)):
        block = values[start : start + len(counts)]
        for i in range(len(block)):
            counts[i] = block[i] == block[i]
        for edge in edges:
            for i in range(len(block)):
                counts[i] += block[i] >= edge
        block_codes = codes[start : start + len(block)]
        for i in range(len(block)):
            block_codes[i] = counts[i]
