"""Fixed-point sums of real numbers, and the public limits that rows are clipped to beforehand.

A bank's local sum may differ in its last bits between CPUs. The total is an integer, so it is
identical at every bank.

Third-party families import `Doubles` from this module, so it must stay importable here.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from fedledger_node.features.rows import Matrix
from fedledger_node.federation.quantiles import FINE_COUNT
from fedledger_node.federation.seam import UNBOUNDED, Federation, Sensitivity
from fedledger_node.statistics.arrays import Doubles, IndexArray, Int64Array
from fedledger_node.statistics.jit import kernel
from fedledger_registry.errors import InvalidInputError

FIXED_POINT_SCALE = 1 << 26
"""The integer that stands for one row's largest contribution to a sum."""

_MAX_MAGNITUDE = 2.0**60 / FIXED_POINT_SCALE
# A clipping limit is a power of two within this many octaves of one.
_OCTAVES_BELOW_ONE = 12
_OCTAVES_ABOVE_ONE = 40
_POWERS = np.ldexp(1.0, np.arange(-_OCTAVES_BELOW_ONE, _OCTAVES_ABOVE_ONE + 1))
_MAX_CLIPPED_FRACTION = 1e-3
_CLIPPED_SIGMAS = 2.0
_BLOCK_ROWS = 1024


def to_fixed_point(values: ArrayLike) -> Int64Array:
    """Return `values` times `FIXED_POINT_SCALE`, rounded to integers.

    Raises:
        InvalidInputError: If a value is not finite, or could overflow a sum.
    """
    numbers = np.asarray(values, np.float64)
    if not -_MAX_MAGNITUDE < numbers.min(initial=0) <= numbers.max(initial=0) < _MAX_MAGNITUDE:
        raise InvalidInputError(
            "This bank's update holds NaN, infinity or a value too large for a fixed-point sum.",
            "Lower the learning rate, or scale the features.",
        )
    scaled = numbers * FIXED_POINT_SCALE
    return np.rint(scaled, out=scaled).astype(np.int64)


def sum_floats(values: ArrayLike, bound: float | Doubles | None, federation: Federation) -> Doubles:
    """Sum real numbers over all banks.

    Args:
        values: This bank's local sums.
        bound: The sensitivity of each value to one row, or None if it is unbounded. An unbounded
            sum gets no noise.
        federation: The banks to sum over.

    Returns:
        The totals, in the shape of `values`.

    Raises:
        InvalidInputError: If a value is not finite or is too large.
    """
    if bound is None:
        return federation.sum(to_fixed_point(values), UNBOUNDED) / FIXED_POINT_SCALE
    totals = federation.sum(
        to_fixed_point(np.divide(values, bound)), Sensitivity(FIXED_POINT_SCALE)
    )
    return totals / FIXED_POINT_SCALE * bound


def compute_clip_limits(values: Matrix, row_count: int, federation: Federation) -> Doubles:
    """Choose a power of two for each feature to clip its magnitude to, using one sum.

    Without noise, a limit is at least 1 and bounds every value. With noise, it clips about a
    thousandth of the rows, or as many as the noise hides, since the noise on later sums grows with
    the limit.

    Args:
        values: This bank's values, of shape (features, rows).
        row_count: The pooled number of rows.
        federation: The banks to count over.

    Returns:
        The limit of each feature, which is the same at every bank.
    """
    noise = federation.noise * FINE_COUNT.low
    max_clipped = max(_CLIPPED_SIGMAS * noise, _MAX_CLIPPED_FRACTION * row_count) if noise else 0
    totals = federation.sum(count_exceeding_values(values), FINE_COUNT)
    is_sufficient = totals <= max_clipped
    # A feature that is nearly always zero, such as a rare category's one-hot column, gets a limit
    # of at least 1. Otherwise all its nonzero values would be clipped away.
    is_sparse = totals[:, 0] <= 4 * max_clipped
    reaches_one = ~is_sufficient[:, _OCTAVES_BELOW_ONE - 1]
    is_sufficient[is_sparse | reaches_one | (not noise), :_OCTAVES_BELOW_ONE] = False
    is_sufficient[:, -1] = True
    limits: Doubles = _POWERS[is_sufficient.argmax(axis=1)]
    return limits


def count_exceeding_values(values: Matrix) -> Int64Array:
    """Count each feature's magnitudes above each candidate limit, in shape (features, limits).

    A magnitude of 1 is counted only for the limit 1/2. Otherwise the size of a one-hot column would
    be released once for each smaller limit, which would average its noise away.
    """
    exceed_counts = np.zeros((len(values), len(_POWERS)), np.int64)
    for column, counts in zip(values, exceed_counts, strict=True):
        magnitudes = np.abs(column[column != 0])
        is_one = magnitudes == 1
        counts[_OCTAVES_BELOW_ONE - 1] = np.count_nonzero(is_one)
        magnitudes = magnitudes[~is_one]
        for octave, power in enumerate(_POWERS[:-1]):
            magnitudes = magnitudes[magnitudes > power]
            if not len(magnitudes):
                break
            counts[octave] += len(magnitudes)
    return exceed_counts


def iter_blocks(indices_or_count: IndexArray | int) -> Iterator[IndexArray]:
    """Yield the given row indices, or all below a count, in blocks that fit in the CPU cache."""
    indices = np.arange(indices_or_count) if isinstance(indices_or_count, int) else indices_or_count
    return (indices[start : start + _BLOCK_ROWS] for start in range(0, len(indices), _BLOCK_ROWS))


@kernel
def clip_features(values: Matrix, row_indices: IndexArray, limits: Doubles) -> Doubles:
    """Select rows, clip each feature to plus or minus its limit, and replace NaN with zero.

    Args:
        values: The feature matrix, of shape (features, rows).
        row_indices: The rows to select.
        limits: The clipping limit of each feature.

    Returns:
        A new float64 matrix of shape (features, selected rows).
    """
    result = np.empty((len(values), len(row_indices)))
    for feature in range(len(values)):
        source = values[feature]
        target = result[feature]
        limit = limits[feature]
        for i in range(len(row_indices)):
            value = source[np.uintp(row_indices[i])]
            target[i] = min(max(value, -limit), limit) if value == value else 0.0
    return result
