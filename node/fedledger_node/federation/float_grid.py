"""The public grid on which banks count their values, and a histogram over its cells.

The grid is the ordered set of all 32-bit floats, with indices from 0 to 2^32. A cell at a depth of
`d` bits spans `2^(32 - d)` indices, and splits into `FANOUT` children.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedledger_node.statistics.arrays import BoolArray, Doubles, Float32Array, Int64Array

FANOUT_BITS = 3
FANOUT = 1 << FANOUT_BITS
NARROW_DEPTH_BITS = 12
"""The depth at which a cell spans an eighth of an octave."""
MAX_DEPTH_BITS = 24
MIN_SPLIT_ROWS = 8
"""The rows that a narrow cell needs to be split, so that no boundary isolates a row."""


@dataclass(frozen=True)
class FeatureDistribution:
    """The pooled histogram of one feature: disjoint cells in ascending order.

    Attributes:
        starts: The inclusive lower bound of each cell.
        ends: The exclusive upper bound of each cell.
        masses: The fraction of the non-missing values in each cell, with classes weighted equally.
        is_narrow: Whether each cell counts towards quantiles and bounds. Any other cell is too wide
            to locate its rows, or is only presumed to hold rows, and affects only bin edges.
        has_missing: Whether the count of missing values is significant.
    """

    starts: Float32Array
    ends: Float32Array
    masses: Doubles
    is_narrow: BoolArray
    has_missing: bool

    def compute_bin_edges(self, bin_count: int) -> Float32Array:
        """Return at most `bin_count - 1` ascending edges of bins with about equal mass."""
        cell_bins = np.floor((np.cumsum(self.masses) - self.masses / 2) * bin_count)
        return np.unique(self.starts[1:][cell_bins[1:] != cell_bins[:-1]])[: bin_count - 1]

    def compute_quantiles(self, levels: ArrayLike) -> Float32Array:
        """Return the start of the cell that holds each of the quantile `levels`, from 0 to 1.

        The result is all zeros for a feature without values.
        """
        if not self.is_narrow.any():
            return np.zeros(np.shape(levels), np.float32)
        cumulative = np.cumsum(self.masses[self.is_narrow])
        cells = np.searchsorted(cumulative, np.asarray(levels) * cumulative[-1])
        return np.asarray(self.starts[self.is_narrow][cells])

    def get_bounds(self) -> tuple[float, float]:
        """Return a range that holds every value or, with noise, all but a few.

        The result is (0, 0) for a feature without values.
        """
        if not self.is_narrow.any():
            return 0.0, 0.0
        return float(self.starts[self.is_narrow][0]), float(self.ends[self.is_narrow][-1])


def to_floats(grid_indices: Int64Array) -> Float32Array:
    """Map indices from 0 to 2^32 to floats in order, without infinities and subnormals."""
    limits = np.finfo(np.float32)
    min_normal_bits, max_bits = np.array([limits.tiny, limits.max]).view(np.int32)
    offsets = grid_indices - (1 << 31)
    magnitudes = np.where(offsets, np.clip(np.abs(offsets), min_normal_bits, max_bits), 0)
    return np.copysign(magnitudes.astype(np.int32).view(np.float32), offsets).astype(np.float32)


def count_rows(
    sorted_values: list[Float32Array], series_ids: Int64Array, starts: Int64Array, width: int
) -> Int64Array:
    """Count this bank's values in the children of some cells.

    Args:
        sorted_values: The sorted values of each series, which is a column or one class of it.
        series_ids: The series of each cell, in ascending order.
        starts: The first grid index of each cell.
        width: The number of grid indices in a child.

    Returns:
        The counts, in the shape (cells, `FANOUT`).
    """
    boundaries = to_floats(starts[:, None] + width * np.arange(FANOUT + 1))
    ranks = np.empty(boundaries.shape, np.int64)
    first_cells = np.searchsorted(series_ids, np.arange(len(sorted_values) + 1))
    for values, first, last in zip(sorted_values, first_cells, first_cells[1:], strict=False):
        ranks[first:last] = values.searchsorted(boundaries[first:last])
    return np.diff(ranks)
