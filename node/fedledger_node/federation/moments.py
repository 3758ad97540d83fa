"""Federated means, standard deviations and covariances.

Each value is clipped to a range that all banks know and quantized to an integer before it is added,
so a total does not depend on which bank holds which row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedledger_node.federation.float_grid import FeatureDistribution
from fedledger_node.federation.quantiles import FINE_COUNT
from fedledger_node.federation.seam import COUNT, Federation, Sensitivity
from fedledger_node.statistics.arrays import Doubles, Float32Array

_LEVELS = 1 << 17  # Quantization levels on either side of the midpoint of a range.
_BLOCK_ROWS = 1 << 14  # A float64 sum of this many products is exact in any order that BLAS uses.
# With fewer rows than this many standard deviations of a fine count's noise, the search for
# quantiles may miss part of a column's range, or overstate it.
_RELIABLE_RANGE_SIGMAS = 100
_RANGE_CORRECTION_COUNT = 3
_CORRECTED_RANGE_DEVIATIONS = 4


@dataclass(frozen=True)
class Moments:
    """The mean and the standard deviation of each column's non-missing values."""

    means: Doubles
    deviations: Doubles
    bounds: Doubles
    """The (low, high) range to which each column was clipped."""


def get_clipping_ranges(distributions: Sequence[FeatureDistribution]) -> Doubles:
    """Return a (low, high) clipping range for each of the `distributions`.

    A column that is constant except for a few rows gets `low == high`, because scaling it by the
    width of one grid cell would give those rows enormous values.
    """
    bounds = np.array([distribution.get_bounds() for distribution in distributions])
    is_constant = np.array([distribution.is_narrow.sum() <= 1 for distribution in distributions])
    bounds[is_constant, 1] = bounds[is_constant, 0]
    return bounds


def estimate_moments(
    columns: Sequence[Float32Array], bounds: Doubles, federation: Federation
) -> Moments:
    """Estimate the mean and standard deviation of each column over the rows of all banks.

    Args:
        columns: This bank's values of each feature, with NaN for a missing value.
        bounds: The clipping range of each column, from `get_clipping_ranges`.
        federation: The banks to sum over.

    Returns:
        The moments of the clipped values. For a small table under noise, the ranges are first
        corrected, by setting them repeatedly to a few standard deviations around the mean.
    """
    moments, row_count = _sum_moments(columns, bounds, federation)
    if row_count < _RELIABLE_RANGE_SIGMAS * FINE_COUNT.low * federation.noise:
        for _ in range(_RANGE_CORRECTION_COUNT):
            radii = _CORRECTED_RANGE_DEVIATIONS * moments.deviations
            bounds = np.column_stack([moments.means - radii, moments.means + radii])
            moments, _ = _sum_moments(columns, bounds, federation)
    return moments


def _sum_moments(
    columns: Sequence[Float32Array], bounds: Doubles, federation: Federation
) -> tuple[Moments, int]:
    """Return the moments within `bounds`, and the largest pooled count of a column's values."""
    local_sums = np.zeros((3, len(columns)), np.int64)
    for i, column in enumerate(columns):
        levels = _quantize(column[~np.isnan(column)], *bounds[i]).astype(np.int64)
        local_sums[:, i] = len(levels), levels.sum(), levels @ levels
    row_counts = np.maximum(federation.sum(local_sums[0], COUNT), 1)
    step = (bounds[:, 1] - bounds[:, 0]) / (2 * _LEVELS)
    level_sums = federation.sum(local_sums[1], Sensitivity(_LEVELS))
    mean = np.clip(level_sums / row_counts, -_LEVELS, _LEVELS)
    mean_square = federation.sum(local_sums[2], Sensitivity(_LEVELS**2)) / row_counts
    # A variance below the noise level is meaningless, and dividing by it would inflate the feature.
    min_variance = 2 * federation.noise * _LEVELS**2 / row_counts
    variance = np.clip(mean_square - mean * mean, min_variance, None)
    moments = Moments(bounds.sum(axis=1) / 2 + mean * step, np.sqrt(variance) * step, bounds)
    return moments, int(row_counts.max())


def estimate_covariance(
    columns: Sequence[Float32Array], bounds: Doubles, means: Doubles, federation: Federation
) -> Doubles:
    """Estimate the covariance matrix of the columns over the rows of all banks.

    Args:
        columns: This bank's values of each feature. A NaN is replaced by the column's mean.
        bounds: The clipping range of each column, from `estimate_moments`.
        means: The pooled mean of each column.
        federation: The banks to sum over.

    Returns:
        The symmetric covariance matrix about `means`.
    """
    radii = np.maximum(bounds[:, 1] - means, means - bounds[:, 0])
    column_count = len(columns)
    local_row_count = len(columns[0])
    products = np.zeros((column_count, column_count), np.int64)
    for start in range(0, local_row_count, _BLOCK_ROWS):
        block = np.nan_to_num(
            [
                _quantize(column[start : start + _BLOCK_ROWS], mean - radius, mean + radius)
                for column, mean, radius in zip(columns, means, radii, strict=True)
            ]
        )
        products += (block @ block.T).astype(np.int64)
    row_count = max(int(federation.sum(np.array([local_row_count], np.int64), COUNT)[0]), 1)
    upper = np.triu_indices(column_count)
    covariance = np.zeros((column_count, column_count))
    covariance[upper] = federation.sum(products[upper], Sensitivity(_LEVELS**2)) / row_count
    covariance += np.triu(covariance, 1).T
    return covariance * np.outer(radii / _LEVELS, radii / _LEVELS)


def _quantize(values: Float32Array, low: float, high: float) -> Doubles:
    """Map `values` from [low, high] to whole numbers in [-_LEVELS, _LEVELS], with clipping."""
    scaled = (values.astype(np.float64) - (low + high) / 2) * (2 * _LEVELS / (high - low or 1))
    levels: Doubles = np.rint(np.clip(scaled, -_LEVELS, _LEVELS))
    return levels
