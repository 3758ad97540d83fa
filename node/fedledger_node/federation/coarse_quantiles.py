"""The search for quantiles under noise that hides dozens of rows in each count.

Each series (a column, or one class of it) is searched separately, so a rare class is never counted
in the fine cells of a frequent one. What the noise hides is replaced by assumptions that depend on
no row: values are uniform within an octave, occupied octaves are adjacent, and tails continue
beyond the last visible cell. All thresholds are in standard deviations of the noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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
from fedledger_node.federation.seam import Federation, Sensitivity
from fedledger_node.statistics.arrays import BoolArray, Doubles, Float32Array, Int64Array

_NARROW_WIDTH = 1 << (32 - NARROW_DEPTH_BITS)
_OCTAVE_WIDTH = _NARROW_WIDTH * FANOUT
_BAND_WIDTH = _OCTAVE_WIDTH * FANOUT  # A band is a cell of eight octaves.
_BAND_COUNT = 2**32 // _BAND_WIDTH
_ZERO_INDEX = 1 << 31  # The octave that starts here holds only zero and subnormal numbers.

_BAND_MAGNITUDES = np.abs(to_floats(np.arange(_BAND_COUNT) * _BAND_WIDTH + _BAND_WIDTH // 2))
_IS_USUAL_BAND = (_BAND_MAGNITUDES > 2.0**-7) & (_BAND_MAGNITUDES < 2.0**17)
_IS_USUAL_BAND[_ZERO_INDEX // _BAND_WIDTH] = True

# The counts of classes and of missing values get this fraction of the noise.
_TOTALS_NOISE_DIVISOR = 4
_PROBABLE_SIGMAS = 2.0
_DETECTION_SIGMAS = 3.0
_CERTAIN_SIGMAS = 4.5
_SPLIT_SIGMAS = 6.0
_MIN_CLASS_SIGMAS = 8.0
# A row's exposure grows with the number of columns and falls with the size of its class. A class
# with fewer rows per column than this is counted together with the other.
_MIN_CLASS_ROWS_PER_COLUMN = 50

# The tail cells end at these multiples of the distance from the median to the last visible value.
_TAIL_FACTORS = np.array([1, 1.25, 1.5, 2, 4, 8])
_TAIL_CELL_LOG_ODDS = 0.4
# The mass that favours the tails, where frauds are likely, relative to the mass of one series.
_TAIL_MASS = 0.5
# A cell with this fraction of the mass is given a bin of its own.
_DOMINANT_MASS = 0.3


class _Cells(NamedTuple):
    """Grid cells, with their estimated row counts."""

    series_ids: Int64Array
    starts: Int64Array
    ends: Int64Array
    row_counts: Doubles
    is_certain: BoolArray
    """False for an octave whose count may be noise. It is kept only next to a certain cell."""
    is_probable: BoolArray
    """Whether the octave probably holds rows, and may therefore widen the bounds."""

    def select(self, selector: BoolArray | Int64Array) -> _Cells:
        return _Cells._make(field[selector] for field in self)


def search_coarse_grid(
    columns: Sequence[Float32Array] | Float32Array,
    federation: Federation,
    sensitivity: Sensitivity,
    bin_count: int,
    labels: BoolArray | None,
) -> list[FeatureDistribution]:
    """Estimate each column's distribution in at most eight sums, with the noise of `sensitivity`.

    The other arguments and the result are those of `estimate_distributions`.
    """
    noise = federation.noise * sensitivity.low
    fraud_count = 0 if labels is None else np.count_nonzero(labels)
    local_totals = [len(columns[0]), fraud_count, *(np.isnan(column).sum() for column in columns)]
    totals = federation.sum(_TOTALS_NOISE_DIVISOR * np.array(local_totals, np.int64), sensitivity)
    # These are still multiplied by the divisor, so their noise is `noise`.
    has_missing = totals[2:] > _DETECTION_SIGMAS * noise
    has_values = totals[0] - totals[2:] > _CERTAIN_SIGMAS * noise
    class_sizes = np.array([totals[0] - totals[1], totals[1]]) / _TOTALS_NOISE_DIVISOR

    class_rows: list[slice | Int64Array] = [slice(None)]
    min_class_size = max(_MIN_CLASS_SIGMAS * noise, _MIN_CLASS_ROWS_PER_COLUMN * len(columns))
    if labels is not None and class_sizes.min() > min_class_size:
        class_rows = [np.flatnonzero(~labels), np.flatnonzero(labels)]
    else:
        class_sizes = class_sizes.sum(keepdims=True)
    class_count = len(class_rows)
    sorted_values = [
        np.sort(np.asarray(column, np.float32)[rows]) for column in columns for rows in class_rows
    ]
    search = _Search(sorted_values, np.tile(class_sizes, len(columns)), federation, sensitivity)
    octaves = search.find_octaves(np.repeat(has_values, class_count))
    cells = _drop_isolated_cells(search.refine_cells(octaves, bin_count / class_count))
    first_cells = np.searchsorted(cells.series_ids, np.arange(1, len(sorted_values)))
    series = [cells.select(ids) for ids in np.split(np.arange(len(cells.starts)), first_cells)]
    tail_resolution = None if labels is None else noise / max(class_sizes[0], noise)
    return [
        _build_distribution(
            series[i * class_count : (i + 1) * class_count], tail_resolution, bool(has_missing[i])
        )
        for i in range(len(columns))
    ]


class _Search:
    """The sums of one search. `row_counts` is the pooled number of rows of each series."""

    def __init__(
        self,
        sorted_values: list[Float32Array],
        row_counts: Doubles,
        federation: Federation,
        sensitivity: Sensitivity,
    ) -> None:
        self._sorted_values = sorted_values
        self._row_counts = row_counts
        self._federation = federation
        self._sensitivity = sensitivity
        self._noise = federation.noise * sensitivity.low

    def find_octaves(self, has_values: BoolArray) -> _Cells:
        """Return the octaves that may hold rows, in two sums.

        A series for which `has_values` is true gets at least its most probable octave.
        """
        noise = self._noise
        all_series = np.arange(len(self._sorted_values))
        band_counts = self._count_children(
            np.repeat(all_series, FANOUT),
            np.tile(np.arange(FANOUT) * _BAND_WIDTH * FANOUT, len(all_series)),
            _BAND_WIDTH,
        ).reshape(-1, _BAND_COUNT)
        # A false band would stretch the bounds, so that risk is taken only for a small series.
        max_threshold = (_CERTAIN_SIGMAS + 1) * noise
        thresholds = np.clip(self._row_counts / 8, _DETECTION_SIGMAS * noise, max_threshold)
        margins = band_counts - np.where(_IS_USUAL_BAND, thresholds[:, None], max_threshold)
        is_occupied = margins > 0
        is_occupied[all_series, margins.argmax(axis=1)] |= has_values
        is_counted = is_occupied.copy()
        is_counted[:, 1:] |= is_occupied[:, :-1]
        is_counted[:, :-1] |= is_occupied[:, 1:]

        counts = np.zeros((*is_counted.shape, FANOUT))
        series_ids, bands = np.nonzero(is_counted)
        counts[is_counted] = self._count_children(series_ids, bands * _BAND_WIDTH, _OCTAVE_WIDTH)
        # A count that is not significant by itself lends support to the adjacent octaves.
        support = np.where(counts > max_threshold, 0, np.maximum(counts, 0))
        padded = np.pad(support.reshape(len(counts), -1), [(0, 0), (1, 1)])
        smoothed = counts + (padded[:, :-2] + padded[:, 2:]).reshape(counts.shape) / 3
        is_kept = smoothed > noise
        # Zero is far more probable than the tiny magnitudes in the rest of its band.
        smoothed[:, _ZERO_INDEX // _BAND_WIDTH, 0] += _CERTAIN_SIGMAS * noise
        is_mode = np.arange(FANOUT) == smoothed.argmax(axis=2)[:, :, None]
        is_certain = (counts > max_threshold) | (is_mode & is_occupied[:, :, None])
        is_kept |= is_certain
        series_ids, bands, octaves = np.nonzero(is_kept)
        starts = bands * _BAND_WIDTH + octaves * _OCTAVE_WIDTH
        cells = _Cells(
            series_ids,
            starts,
            starts + np.where(starts == _ZERO_INDEX, 1, _OCTAVE_WIDTH),
            np.maximum(counts[is_kept], noise / 2),
            is_certain[is_kept],
            (is_certain | (counts > _PROBABLE_SIGMAS * noise))[is_kept],
        )
        return cells.select(cells.is_certain | (np.abs(starts - _ZERO_INDEX) > _BAND_WIDTH))

    def refine_cells(self, cells: _Cells, bins_per_series: float) -> _Cells:
        """Split the octaves in `cells` into narrow cells, in at most five sums."""
        leaves = [cells.select(cells.starts == _ZERO_INDEX)]
        cells = cells.select(cells.starts != _ZERO_INDEX)
        min_rows = max(_SPLIT_SIGMAS * self._noise, MIN_SPLIT_ROWS)
        is_split = cells.row_counts > min_rows
        unsplit = cells.select(~is_split)
        leaves.append(_divide_cells(unsplit, np.ones((len(unsplit.starts), FANOUT))))
        for depth_bits in range(NARROW_DEPTH_BITS, MAX_DEPTH_BITS + 1, FANOUT_BITS):
            cells = cells.select(is_split)
            if not len(cells.starts):
                break
            counts = self._count_children(cells.series_ids, cells.starts, 1 << (32 - depth_bits))
            cells = _divide_cells(cells, self._denoise_counts(counts, cells.row_counts))
            is_split = (cells.row_counts > min_rows) & (depth_bits < MAX_DEPTH_BITS)
            is_split &= cells.row_counts * bins_per_series > self._row_counts[cells.series_ids]
            leaves.append(cells.select(~is_split))
        cells = _Cells._make(map(np.concatenate, zip(*leaves, strict=True)))
        return cells.select(np.lexsort((cells.starts, cells.series_ids)))

    def _count_children(self, series_ids: Int64Array, starts: Int64Array, width: int) -> Int64Array:
        local_counts = count_rows(self._sorted_values, series_ids, starts, width)
        if not len(local_counts):
            return local_counts
        return self._federation.sum(local_counts, self._sensitivity)

    def _denoise_counts(self, counts: Int64Array, parent_counts: Doubles) -> Doubles:
        """Return weights for each cell's children: their `counts`, smoothed if they are small.

        The small children get no weight unless they hold a significant number of rows together.
        """
        is_large = counts > _CERTAIN_SIGMAS * self._noise
        large_count = is_large.sum(axis=1)
        # Adjacent large children indicate a continuous distribution, which has small ones too.
        is_continuous = (is_large[:, 1:] & is_large[:, :-1]).any(axis=1)
        margin = np.where(is_continuous, 1, _CERTAIN_SIGMAS - 0.5) * self._noise
        small_total = (counts * ~is_large).sum(axis=1)
        remainder = parent_counts - (counts * is_large).sum(axis=1)
        keeps_small = (
            (large_count == 0)
            | (small_total > margin * np.sqrt(FANOUT - large_count))
            | (remainder > margin * np.sqrt(1 + large_count))
        )
        small_mean = np.maximum(small_total / np.maximum(FANOUT - large_count, 1), self._noise / 2)
        smoothed = (np.maximum(counts, 0) + small_mean[:, None]) / 2
        return np.where(is_large, counts, smoothed * keeps_small[:, None])


def _divide_cells(cells: _Cells, weights: Doubles) -> _Cells:
    """Divide each cell's rows among its children by `weights`, and omit the empty children."""
    widths: Int64Array = (cells.ends - cells.starts)[:, None] // FANOUT
    starts: Int64Array = cells.starts[:, None] + widths * np.arange(FANOUT)
    row_counts = cells.row_counts[:, None] * weights / weights.cumsum(axis=1)[:, -1:]
    children = _Cells(
        np.repeat(cells.series_ids, FANOUT),
        starts.ravel(),
        (starts + widths).ravel(),
        row_counts.ravel(),
        np.repeat(cells.is_certain, FANOUT),
        np.repeat(cells.is_probable, FANOUT),
    )
    return children.select(children.row_counts > 0)


def _drop_isolated_cells(cells: _Cells) -> _Cells:
    """Keep the runs of adjacent `cells`, which must be sorted, that include a certain cell."""
    starts_run = np.ones(len(cells.starts), np.bool_)
    starts_run[1:] = (cells.starts[1:] != cells.ends[:-1]) | (np.diff(cells.series_ids) != 0)
    run_ids = np.cumsum(starts_run)
    return cells.select(np.isin(run_ids, run_ids[cells.is_certain]))


def _build_distribution(
    classes: list[_Cells], tail_resolution: float | None, has_missing: bool
) -> FeatureDistribution:
    """Mix the cells of one column's `classes`, and add cells for values that the noise may hide.

    Args:
        classes: The sorted cells of each class.
        tail_resolution: The smallest fraction of the rows that is visible under the noise, or None
            to give the tails no extra mass.
        has_missing: Whether the count of missing values is significant.
    """
    classes = [cells for cells in classes if len(cells.starts)]
    if not classes:
        no_cells = np.empty(0, np.float32)
        return FeatureDistribution(no_cells, no_cells, np.empty(0), no_cells > 0, has_missing)
    boundaries = np.unique(np.concatenate([(cells.starts, cells.ends) for cells in classes], 1))
    class_masses = [_interpolate_masses(cells, boundaries) for cells in classes]
    masses = np.add.reduce(class_masses)
    is_narrow = np.logical_or.reduce(
        [_interpolate_masses(cells.select(cells.is_probable), boundaries) > 0 for cells in classes]
    )
    tail_mass = 0.0
    if tail_resolution is not None:
        # These weights space the edges evenly in the log-odds of the quantile level.
        levels = np.cumsum(class_masses[0]) - class_masses[0] / 2
        weights = class_masses[0] / (levels * (1 - levels) + tail_resolution)
        scale = _TAIL_MASS / max(np.cumsum(weights)[-1], 1)
        masses = masses + weights * scale
        tail_mass = _TAIL_CELL_LOG_ODDS * scale

    values = to_floats(boundaries)
    cumulative = np.cumsum(masses)
    median = np.float64(values[np.searchsorted(cumulative, cumulative[-1] / 2)])
    # A feature with few values gets one empty cell on each side, for its rare values.
    factors = _TAIL_FACTORS if is_narrow.sum() > FANOUT else _TAIL_FACTORS[:1]
    limit = np.finfo(np.float32).max
    lower, upper = (
        np.clip(median + (end - median) * factors[1:], -limit, limit) for end in values[[0, -1]]
    )
    values = np.concatenate([[-limit], lower[::-1], values, upper, [limit]]).astype(np.float32)
    padding = np.zeros(len(factors), np.bool_)
    is_narrow = np.concatenate([padding, is_narrow, padding])
    tail_masses = np.full(len(factors), tail_mass)
    masses = np.concatenate([tail_masses, masses, tail_masses])
    masses /= np.cumsum(masses)[-1]

    # A gap joins the cell below it, unless that cell is dominant or the gap is a tail.
    is_kept = (masses > 0) | np.append(True, masses[:-1] > _DOMINANT_MASS)
    is_kept[-len(factors)] = True
    is_kept &= values[:-1] < values[1:]
    return FeatureDistribution(
        values[:-1][is_kept], values[1:][is_kept], masses[is_kept], is_narrow[is_kept], has_missing
    )


def _interpolate_masses(cells: _Cells, boundaries: Int64Array) -> Doubles:
    """Return the fraction of the rows of `cells` between each two consecutive `boundaries`."""
    indices = np.maximum(np.searchsorted(cells.starts, boundaries[:-1], "right") - 1, 0)
    is_inside = (cells.starts[indices] <= boundaries[:-1]) & (boundaries[:-1] < cells.ends[indices])
    densities = cells.row_counts / (cells.ends - cells.starts) / np.cumsum(cells.row_counts)[-1]
    return np.where(is_inside, densities[indices] * np.diff(boundaries), 0)
