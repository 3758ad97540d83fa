"""NumPy columns, on which a single row is processed in microseconds, and row fingerprints."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedledger_node.statistics.arrays import FloatArray, UInt64Array

Fingerprints = UInt64Array
"""One 64-bit hash per row."""


@dataclass(frozen=True)
class TextColumn:
    """A dictionary-encoded column of strings."""

    codes: NDArray[np.int32]
    """Each row's index into `names`, or -1 for a missing value."""
    names: list[str]
    """The distinct strings."""

    def to_strings(self) -> list[Any]:
        """Return each row's string, or `None` for a missing value."""
        return [None if code < 0 else self.names[code] for code in self.codes.tolist()]

    def map(self, transform: Callable[[str], str | None]) -> TextColumn:
        """Return a new column, calling `transform` once for each distinct string."""
        codes, names = encode_strings(map(transform, self.names))
        return TextColumn(np.array([*codes, -1], np.int32)[self.codes], names)


Column = FloatArray | TextColumn


def encode_strings(values: Iterable[str | None]) -> tuple[list[int], list[str]]:
    """Return a code for each of `values` (-1 for `None`), and the strings in order of code."""
    code_by_name: dict[str, int] = {}
    codes = [
        -1 if value is None else code_by_name.setdefault(value, len(code_by_name))
        for value in values
    ]
    return codes, list(code_by_name)


def to_column(series: pl.Series) -> Column:
    """Convert a string `series` to a `TextColumn`, and any other to floats."""
    if series.dtype == pl.String:
        names = series.unique().drop_nulls()
        codes = series.cast(pl.Enum(names)).to_physical().cast(pl.Int32).fill_null(-1)
        return TextColumn(codes.to_numpy(), names.to_list())
    return to_numbers(series)


def to_numbers(series: pl.Series) -> FloatArray:
    """Convert `series` to floats, with NaN for null and Unix seconds for a timestamp."""
    if series.dtype == pl.Datetime:
        epoch_microseconds = series.dt.epoch("us").fill_null(0).to_numpy()
        whole_seconds, microseconds = np.divmod(epoch_microseconds, 1_000_000)
        return np.where(series.is_null().to_numpy(), np.nan, whole_seconds + microseconds / 1e6)
    return (series if series.dtype.is_float() else series.cast(pl.Float64)).to_numpy()


def to_timestamps(seconds: FloatArray) -> pl.Series:
    """Convert Unix `seconds` to UTC timestamps, with null for NaN."""
    microseconds = pl.Series(np.rint(seconds * 1e6), nan_to_null=True).cast(pl.Int64)
    return microseconds.cast(pl.Datetime("us", "UTC"))


def to_series(column: Column) -> pl.Series:
    """Convert `column` to a Polars series, with null for missing values."""
    if isinstance(column, TextColumn):
        codes = np.where(column.codes < 0, len(column.names), column.codes)
        return pl.Series([*column.names, None], dtype=pl.String).gather(codes)
    return pl.Series(column, nan_to_null=True)


def hash_strings(values: Iterable[str], key: bytes = b"") -> UInt64Array:
    """Return the 64-bit BLAKE2b hash of each of `values`, keyed with `key`."""
    digests = (hashlib.blake2b(value.encode(), digest_size=8, key=key).digest() for value in values)
    return np.frombuffer(b"".join(digests), "<u8")


def compute_fingerprints(columns: Iterable[Column], row_count: int) -> Fingerprints:
    """Hash each of the `row_count` rows of `columns`.

    The hash is unkeyed and not cryptographic, so fingerprints must not leave the bank.
    """
    state = np.zeros(row_count, np.uint64)
    for column in columns:
        if isinstance(column, TextColumn):
            state ^= np.append(hash_strings(column.names), np.uint64(0))[column.codes]
        else:
            # Adding 0.0 turns -0.0 into 0.0, and NaN has many bit patterns, so it is replaced.
            values = np.where(np.isnan(column), np.inf, column.astype(np.float64) + 0.0)
            state ^= values.view(np.uint64)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's constants
            state ^= state >> np.uint64(31)
            state *= np.uint64(multiplier)
        state += np.uint64(0x9E3779B97F4A7C15)
    return state ^ (state >> np.uint64(31))


def count_differing_rows(left: Fingerprints, right: Fingerprints) -> int:
    """Return the size of the symmetric difference of the multisets `left` and `right`.

    A modified row counts twice: once as removed and once as added.
    """
    _, indices = np.unique(np.concatenate([left, right]), return_inverse=True)
    return int(np.abs(np.bincount(indices, np.repeat([1, -1], [len(left), len(right)]))).sum())
