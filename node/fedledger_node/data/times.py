"""Parsing a column as timestamps, and converting between UTC and a time zone's local time."""

import re
from functools import lru_cache

import numpy as np
import polars as pl

from fedledger_node.data.cells import TableSource, find_unparsed, normalize_nulls, sample_evenly
from fedledger_node.data.columns import to_numbers, to_timestamps
from fedledger_node.statistics.arrays import FloatArray

SECONDS_PER_DAY = 86_400

_QUARTER_HOUR_SECONDS = 900
_DATE_FORMATS_BY_ORDER = {
    None: ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"],
    "day_first": ["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"],
    "month_first": ["%m/%d/%Y", "%m-%d-%Y"],
}
"""The formats under `None` are unambiguous, so they apply with either date order."""
_TIME_FORMATS = [
    " %H:%M:%S",
    "T%H:%M:%S",
    " %H:%M:%S%.f",
    "T%H:%M:%S%.f",
    "",
    " %H:%M",
    "T%H:%M",
    " %I:%M:%S %p",
    " %I:%M %p",
    "T%H:%M:%S%.f%#z",
    " %H:%M:%S%.f%#z",
]
_ISO_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?:([ T])\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)?)?")
_UTC_DATETIME = pl.Datetime("us", "UTC")


def parse_timestamps(
    column: pl.Series,
    source: TableSource,
    time_zone: str,
    date_order: str | None = None,
    date_format: str | None = None,
) -> pl.Series:
    """Parse a column as UTC timestamps.

    Args:
        column: A date, datetime or text column.
        source: The origin of the column.
        time_zone: The zone of values that have no offset.
        date_order: "day_first" or "month_first". By default it is inferred from the values.
        date_format: The `strptime` format of every cell. By default, formats are detected.

    Raises:
        InvalidInputError: A cell is not a valid time, or the date order is ambiguous.
    """
    if column.dtype in (pl.Date, pl.Datetime):
        text = column
        timestamps = _convert_to_utc(column, time_zone)
    else:
        # Most columns are ISO 8601 throughout, and need neither normalization nor detection.
        text = column.cast(pl.String)
        formats = [date_format] if date_format else _detect_iso_format(text)
        timestamps = _parse_with_formats(text, formats, time_zone)
        if not date_format and timestamps.null_count() > text.null_count():
            text = normalize_nulls(text)
            timestamps = _parse_with_detection(text, source, time_zone, date_order)
    if (is_invalid := find_unparsed(text, timestamps)).any():
        raise source.make_cell_error(
            column,
            is_invalid,
            f"is not a time in {time_zone} with a four-digit year",
            "Correct it, or give the column's date_format in a mapping.",
        )
    return timestamps


def detect_time_formats(column: pl.Series, date_order: str | None) -> list[str]:
    """Return the formats with `date_order` that parse at least one sampled cell of `column`."""
    sample = sample_evenly(column.drop_nulls()).alias("cell")
    if not sample.str.contains(r"\d{4}").any():
        return []
    formats = [date + time for date in _DATE_FORMATS_BY_ORDER[date_order] for time in _TIME_FORMATS]
    matches = sample.to_frame().select(
        (pl.col("cell").str.to_datetime(format_, strict=False).dt.year() >= 1000)
        .any()
        .alias(format_)
        for format_ in formats
    )
    return [format_ for format_ in formats if matches[format_][0]]


def _detect_iso_format(text: pl.Series) -> list[str]:
    """Return a list with the format of the first cell if it is ISO 8601, or else an empty list."""
    if not (match := _ISO_PATTERN.fullmatch(next(filter(None, text.head(100)), ""))):
        return []
    separator, fraction, offset = match.groups()
    time_format = f"{separator}%H:%M:%S" if separator else ""
    return ["%Y-%m-%d" + time_format + ("%.f" if fraction else "") + ("%#z" if offset else "")]


def _parse_with_detection(
    text: pl.Series, source: TableSource, time_zone: str, date_order: str | None
) -> pl.Series:
    """Parse with the detected formats, in the date order that parses more cells."""

    def parse_in_order(order: str) -> pl.Series:
        detected_formats = detect_time_formats(text, None) + detect_time_formats(text, order)
        # A format that the sample missed is usually a detected date format with another time part.
        related_formats = [
            date + time
            for date in [*_DATE_FORMATS_BY_ORDER[None], *_DATE_FORMATS_BY_ORDER[order]]
            if any(format_.startswith(date) for format_ in detected_formats)
            for time in _TIME_FORMATS
        ]
        return _parse_with_formats(text, detected_formats + related_formats, time_zone)

    if date_order:
        return parse_in_order(date_order)
    best, alternative = sorted(
        [parse_in_order("day_first"), parse_in_order("month_first")], key=pl.Series.null_count
    )
    is_tie = best.null_count() == alternative.null_count()
    if is_tie and (is_ambiguous := best != alternative).any():
        raise source.make_cell_error(
            text,
            is_ambiguous,
            "is ambiguous: the day or the month may come first",
            'Set date_order = "day_first" or "month_first" in a mapping.',
        )
    return best


def _parse_with_formats(text: pl.Series, formats: list[str], time_zone: str) -> pl.Series:
    """Parse each cell with the first of `formats` that matches it, or else as null."""
    result = pl.Series(text.name, dtype=_UTC_DATETIME).extend_constant(None, len(text))
    for format_ in formats:
        parsed = text.str.to_datetime(format_, time_unit="us", strict=False)
        # %Y also accepts two digits, but the century and the field order would then be guesses.
        parsed = parsed.set((parsed.dt.year() < 1000).fill_null(False), None)
        result = result.fill_null(_convert_to_utc(parsed, "UTC" if format_ == "%s" else time_zone))
        if result.null_count() == text.null_count():
            break
    return result


def _convert_to_utc(times: pl.Series, time_zone: str) -> pl.Series:
    if times.dtype == pl.Date:
        times = times.cast(pl.Datetime("us"))
    if getattr(times.dtype, "time_zone", None) is None:
        times = times.dt.replace_time_zone(time_zone, ambiguous="earliest", non_existent="null")
    return times.dt.convert_time_zone("UTC").dt.cast_time_unit("us")


def to_local_seconds(utc_seconds: FloatArray, time_zone: str) -> FloatArray:
    """Convert `utc_seconds` to the wall-clock time of `time_zone`, also in seconds since 1970."""
    local_times = to_timestamps(utc_seconds).dt.convert_time_zone(time_zone)
    return to_numbers(local_times.dt.replace_time_zone(None))


def get_utc_offset(time_zone: str, utc_seconds: float) -> float | None:
    """Return the offset of `time_zone` at `utc_seconds`, from a cache that is filled per day.

    Returns:
        The offset in seconds, or `None` if it changes inside the surrounding quarter hour.
    """
    day, second_of_day = divmod(int(utc_seconds // 1), SECONDS_PER_DAY)
    offsets = _compute_day_offsets(time_zone, day)
    return offsets[second_of_day // _QUARTER_HOUR_SECONDS % len(offsets)]


def to_utc_seconds(time_zone: str, local_seconds: float) -> float | None:
    """Convert one wall-clock time of `time_zone` to Unix seconds.

    Returns:
        The first instant with that wall-clock time. `None` if the time does not exist, or if
        `get_utc_offset` cannot determine an offset.
    """
    if time_zone == "UTC":
        return local_seconds
    offset_before = get_utc_offset(time_zone, local_seconds - SECONDS_PER_DAY)
    offset_after = get_utc_offset(time_zone, local_seconds + SECONDS_PER_DAY)
    if offset_before is None or offset_after is None:
        return None
    for offset in (max(offset_before, offset_after), min(offset_before, offset_after)):
        if get_utc_offset(time_zone, local_seconds - offset) == offset:
            return local_seconds - offset
    return None


@lru_cache(1 << 15)
def _compute_day_offsets(time_zone: str, day: int) -> tuple[float | None, ...]:
    """Return the offset in each quarter hour of a UTC day, or one offset if it is constant."""
    starts = day * SECONDS_PER_DAY + np.arange(0.0, SECONDS_PER_DAY, _QUARTER_HOUR_SECONDS)
    bounds = np.array([starts, starts + _QUARTER_HOUR_SECONDS - 1]).ravel()
    at_start, at_end = (to_local_seconds(bounds, time_zone) - bounds).reshape(2, -1).tolist()
    offsets = tuple(
        start if start == end else None for start, end in zip(at_start, at_end, strict=True)
    )
    return offsets[:1] if len(set(offsets)) == 1 else offsets
