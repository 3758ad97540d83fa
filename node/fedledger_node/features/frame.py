"""The mutable set of columns on which a task's steps operate."""

import hmac
import math
from functools import cached_property
from typing import Self, cast

import numpy as np
import polars as pl

from fedledger_node.data.columns import (
    Column,
    Fingerprints,
    TextColumn,
    compute_fingerprints,
    to_column,
)
from fedledger_node.data.schema import (
    FRAUD_SINCE,
    FRAUD_UNTIL,
    LABEL_KNOWN,
    ColumnKind,
    TableSchema,
)
from fedledger_node.data.times import get_utc_offset, to_local_seconds
from fedledger_node.statistics.arrays import Doubles, FloatArray, Int64Array
from fedledger_registry.errors import InvalidInputError


def derive_subkey(key: str | None, purpose: str) -> bytes:
    """Derive a 64-byte subkey for `purpose` from the hex `key`, with HMAC-SHA512.

    Raises:
        InvalidInputError: `key` is `None`.
    """
    if key is None:
        raise InvalidInputError(
            "The task has no category_key.",
            "Add 64 random hex digits that all members share, as `fedledger data inspect` does.",
        )
    return hmac.digest(bytes.fromhex(key), purpose.encode(), "sha512")


class StepFrame:
    """One table's columns. Steps read from `columns`, and their outputs are added to it."""

    def __init__(
        self,
        schema: TableSchema,
        source_columns: dict[str, Column],
        row_count: int,
        key: str | None,
    ) -> None:
        """Create a frame from parsed columns.

        Args:
            schema: The names, kinds and roles of the columns.
            source_columns: The schema's columns, and optionally the label and its times.
            row_count: The length of each column.
            key: The hex key for keyed steps, or `None`.
        """
        self.schema = schema
        self.key = key
        self.row_count = row_count
        self._source_columns = source_columns
        self.row_indices: Int64Array | None = None
        """If the frame is a partition, its rows' indices in the data set, for error messages."""
        self.columns: dict[str, Column] = {name: source_columns[name] for name in schema.columns}
        self.kinds: dict[str, ColumnKind] = dict(schema.columns)

    @classmethod
    def from_table(cls, schema: TableSchema, table: pl.DataFrame, key: str | None) -> Self:
        """Create a frame from a `table` that is coerced to `schema`, with `key` for keyed steps."""
        names = [name for name in table.columns if name in schema.source_names]
        columns = {name: to_column(table[name]) for name in names if name != schema.id}
        return cls(schema, columns, table.height, key)

    def get_numbers(self, name: str) -> Doubles:
        """Return the column `name`, which task validation ensures is a number or a timestamp."""
        return np.asarray(self.columns[name], np.float64)

    def get_text(self, name: str) -> TextColumn:
        """Return the column `name`, which task validation ensures is text."""
        return cast(TextColumn, self.columns[name])

    def get_local_time(self, name: str) -> FloatArray:
        """Return the time column `name` as wall-clock seconds in the schema's time zone."""
        utc_seconds = self.get_numbers(name)
        time_zone = self.schema.time_zone
        if time_zone == "UTC" or self.kinds[name] != "timestamp":
            return utc_seconds
        if self.row_count == 1 and not math.isnan(utc_seconds[0]):
            offset = get_utc_offset(time_zone, utc_seconds[0])
            if offset is not None:
                return utc_seconds + offset
        return to_local_seconds(utc_seconds, time_zone)

    @property
    def time(self) -> Doubles:
        """The schema's time column as it was read, even if a step has replaced it."""
        return np.asarray(self._source_columns[self.schema.time or ""], np.float64)

    @cached_property
    def fingerprints(self) -> Fingerprints:
        """The hash of each row's source columns. Numbers are hashed as float32, like features."""

        def get_hash_input(name: str) -> Column:
            column = self._source_columns[name]
            is_exact = name == self.schema.time or self.schema.columns[name] != "number"
            return column if is_exact else np.asarray(column, np.float32)

        return compute_fingerprints(
            map(get_hash_input, sorted(self.schema.columns)), self.row_count
        )

    @cached_property
    def labels(self) -> FloatArray:
        """Each row's label: 1 for fraud, 0 for legitimate and NaN for unknown."""
        return self._get_optional_column(self.schema.label)

    @cached_property
    def label_times(self) -> FloatArray:
        """The time at which each label became known, or NaN if the table does not record it."""
        late_label_times = self._get_optional_column(LABEL_KNOWN)
        return np.fmax(late_label_times, self._get_optional_column(self.schema.label_time))

    @property
    def has_fraud_reports(self) -> bool:
        """Whether any row may have been reported as fraud. It is cheaper than `fraud_intervals`."""
        labels = cast("FloatArray | None", self._source_columns.get(self.schema.label or ""))
        return FRAUD_SINCE in self._source_columns or (labels is not None and 1 in labels.tolist())

    @cached_property
    def fraud_intervals(self) -> tuple[Doubles, Doubles]:
        """The times at which each row was reported as fraud, and at which that was withdrawn.

        Either is infinity if it never happened.
        """
        label_times = np.where(np.isnan(self.label_times), -np.inf, self.label_times)
        starts = self._get_optional_column(FRAUD_SINCE)
        ends = self._get_optional_column(FRAUD_UNTIL)
        starts = np.where(np.isnan(starts), np.where(self.labels == 1, label_times, np.inf), starts)
        return starts.astype(np.float64), np.where(np.isnan(ends), np.inf, ends)

    def _get_optional_column(self, name: str | None) -> FloatArray:
        if name is None or name not in self._source_columns:
            return np.full(self.row_count, np.nan)
        return cast(FloatArray, self._source_columns[name])
