"""A fast path that parses JSON transactions in microseconds.

`coerce_records` defines how a record is parsed. This module handles only values whose format is
unambiguous, and delegates a request with any other value to that function.
"""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any

import numpy as np
import polars as pl

from fedledger_node.data.cells import NUMBER_LIMIT
from fedledger_node.data.coercion import TIME_LIMIT_SECONDS, coerce_records, resolve_record_keys
from fedledger_node.data.columns import Column, TextColumn, encode_strings, to_numbers
from fedledger_node.data.mapping import ColumnSource, Mapping
from fedledger_node.data.schema import TEXT_KINDS, TableSchema, normalize_name
from fedledger_node.data.times import to_utc_seconds
from fedledger_registry.errors import InvalidInputError

JsonRecord = dict[str, Any]
ParsedRecords = dict[str, list[Any]]
"""Each column's values: strings with `None` for a missing value, or floats with NaN."""
_ValueParser = Callable[[Any], Any]

FAST_PATH_ERRORS = (ValueError, LookupError, OverflowError, InvalidInputError)
"""The exceptions with which `RecordReader.read_fast` rejects a request."""

_match_number = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?").fullmatch
_match_normalized_category = re.compile(
    r"(?!-?[0-9]+[.,][0-9]*0$|[0-9]{4}-[0-9-]{5}[ T])(?:[!-~]+ )*[!-~]*(?<![., ])(?<=.)"
).fullmatch
_match_normalized_identifier = re.compile(r"(?![0-9]{4}-[0-9-]+$)[0-9A-Za-z_-]+").fullmatch
_search_decimal_comma = re.compile(r",\d").search
_match_iso_timestamp = re.compile(
    r"(?:19|20)[0-9]{2}-[0-9]{2}-[0-9]{2}(?:[ T](?:[01][0-9]|2[0-3]):[0-9]{2}:[0-9]{2}"
    r"(?:\.[0-9]{1,6})?(?:Z|[+-][01][0-9]:[0-5][0-9])?)?"
).fullmatch
_match_numeric_date_format = re.compile(
    r"[^%]*(?:%[Ymd][^%]*){3}(?:%H[^%]*%M[^%]*(?:%S[^%]*)?)?"
).fullmatch

_TEXT_PARSERS: dict[str | None, Callable[[str], str | None]] = {
    "category": lambda text: text.lower() if _match_normalized_category(text) else None,
    "identifier": lambda text: text if _match_normalized_identifier(text) else None,
}
"""For each text kind, a parser that returns `None` if the text needs full normalization."""

_NAIVE_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _NAIVE_EPOCH.replace(tzinfo=UTC)
_MAX_VALUE_LENGTH = 200
_MAX_CACHED_KEYS_LENGTH = 100_000
_SINGLE_VALUE_CODES = np.zeros(1, np.int32)
_SINGLE_MISSING_CODES = np.full(1, -1, np.int32)


class _FastPathUnsupportedError(ValueError):
    """The request has a value that only `coerce_records` can parse or reject."""


class RecordReader:
    """Parses the JSON transactions of scoring requests for one schema and mapping."""

    def __init__(self, schema: TableSchema, mapping: Mapping) -> None:
        """Prepare to parse records into the columns of `schema`, converted by `mapping`."""
        self._schema = schema
        self._mapping = mapping
        self._kinds = schema.source_kinds
        self._text_names = {name for name, kind in self._kinds.items() if kind in TEXT_KINDS}
        self._get_parsers = lru_cache(64)(self._build_parsers)

    def read(self, records: Sequence[JsonRecord]) -> ParsedRecords:
        """Parse the schema's columns from `records`, with the id and label if they have them.

        Raises:
            InvalidInputError: See `coerce_records`.
        """
        try:
            return self.read_fast(records)
        except FAST_PATH_ERRORS:
            table = coerce_records(self._schema, records, self._mapping)
        return {
            column.name: column.to_list()
            if column.dtype == pl.String
            else to_numbers(column).tolist()
            for column in table
        }

    def read_fast(self, records: Sequence[JsonRecord]) -> ParsedRecords:
        """Parse `records` as `read` does, or raise one of `FAST_PATH_ERRORS` if unsupported."""
        parsers = self._get_parsers(tuple(records[0]))
        if len(records) == 1:
            return {name: [parse(records[0][key])] for name, key, parse in parsers}
        if any(record.keys() != records[0].keys() for record in records):
            raise _FastPathUnsupportedError
        return {name: [parse(record[key]) for record in records] for name, key, parse in parsers}

    def to_columns(self, parsed: ParsedRecords) -> dict[str, Column]:
        """Convert the `parsed` records to NumPy columns."""
        return {
            name: _to_text_column(values) if name in self._text_names else np.array(values)
            for name, values in parsed.items()
        }

    def _build_parsers(self, keys: tuple[str, ...]) -> list[tuple[str, str, _ValueParser]]:
        """Return the column name, record key and parser of each column of a record with `keys`."""
        if sum(map(len, keys)) > _MAX_CACHED_KEYS_LENGTH:
            raise _FastPathUnsupportedError
        sources = {normalize_name(name): source for name, source in self._mapping.columns.items()}
        resolved = resolve_record_keys(self._schema, self._mapping, keys)
        parsers = []
        for name, (matched_name, key) in resolved.items():
            source = sources.get(normalize_name(name), ColumnSource())
            is_mapped = normalize_name(matched_name) == normalize_name(source.column or name)
            parser = self._build_parser(name, source if is_mapped else ColumnSource())
            parsers.append((name, key, parser))
        if len({key for _, key, _ in parsers}) < len(parsers):
            raise _FastPathUnsupportedError
        return parsers

    def _build_parser(self, name: str, source: ColumnSource) -> _ValueParser:
        kind = self._kinds.get(name)  # `None` for the label
        is_time = name == self._schema.time
        if kind == "number" and not (source.values or source.date_format):
            limit = TIME_LIMIT_SECONDS if is_time else NUMBER_LIMIT
            has_decimal_point = self._mapping.decimal != ","
            return partial(_parse_number, source.scale, limit, has_decimal_point, not is_time)
        if kind == "timestamp" and not source.values and source.scale == 1:
            time_zone = self._mapping.time_zone or self._schema.time_zone
            return partial(_parse_timestamp, time_zone, source.date_format, not is_time)
        if source.date_format or source.scale != 1 or kind in ("number", "timestamp"):
            raise _FastPathUnsupportedError
        parse_text = None if source.values else _TEXT_PARSERS.get(kind)
        schema = TableSchema(columns={name: kind}) if kind else TableSchema(label=name, columns={})
        mapping = Mapping(columns={name: ColumnSource(values=source.values)})

        @lru_cache(4096, typed=True)
        def coerce_value(value: str | int | None) -> str | float | None:
            column = coerce_records(schema, [{name: value}], mapping)[name]
            return column[0] if kind else float(to_numbers(column)[0])

        def parse_value(value: object) -> str | float | None:
            if type(value) is str:
                # A decimal comma in any column affects how numbers in other columns are parsed.
                has_decimal_comma = "," in value and _search_decimal_comma(value)
                if has_decimal_comma or len(value) > _MAX_VALUE_LENGTH:
                    raise _FastPathUnsupportedError
                if parse_text and (text := parse_text(value)):
                    return text
            elif type(value) is int and parse_text:
                return str(value)
            elif not (isinstance(value, int | None) or (not kind and value in (0.0, 1.0))):
                raise _FastPathUnsupportedError
            return coerce_value(value)

        return parse_value


def _parse_number(
    scale: float, limit: float, has_decimal_point: bool, is_nullable: bool, value: Any
) -> float:
    value_type = type(value)
    if (
        value_type is float
        or value_type is int
        or (value_type is str and has_decimal_point and _match_number(value))
    ):
        number = float(value)
        if abs(number) <= NUMBER_LIMIT and abs(number * scale) <= limit:
            return number * scale
    elif value is None and is_nullable:
        return math.nan
    raise _FastPathUnsupportedError


def _parse_timestamp(
    time_zone: str, date_format: str | None, is_nullable: bool, value: object
) -> float:
    if value is None and is_nullable:
        return math.nan
    if date_format == "%s" and type(value) is int and 0 <= value < 2**32:
        return float(value)
    if type(value) is not str:
        raise _FastPathUnsupportedError
    if date_format is None and _match_iso_timestamp(value):
        parsed = datetime.fromisoformat(value)
    elif date_format and _match_numeric_date_format(date_format):
        parsed = datetime.strptime(value, date_format)
        if parsed.strftime(date_format) != value or not 1900 < parsed.year < 2100:
            raise _FastPathUnsupportedError
    else:
        raise _FastPathUnsupportedError
    elapsed: timedelta = parsed - (_UTC_EPOCH if parsed.tzinfo else _NAIVE_EPOCH)
    whole_seconds = elapsed.days * 86_400.0 + elapsed.seconds
    utc_seconds = whole_seconds if parsed.tzinfo else to_utc_seconds(time_zone, whole_seconds)
    if utc_seconds is None:
        raise _FastPathUnsupportedError
    return utc_seconds + elapsed.microseconds / 1e6


def _to_text_column(values: list[str | None]) -> TextColumn:
    if len(values) == 1:
        if values[0] is None:
            return TextColumn(_SINGLE_MISSING_CODES, [])
        return TextColumn(_SINGLE_VALUE_CODES, [values[0]])
    codes, names = encode_strings(values)
    return TextColumn(np.array(codes, np.int32), names)
