"""Coercing a table or JSON records to a schema's column names, order and types."""

import math
from collections import abc

import polars as pl

from fedledger_node.data import cells
from fedledger_node.data.cells import TableSource
from fedledger_node.data.mapping import ColumnSource, Mapping
from fedledger_node.data.schema import (
    LABEL_TIMES,
    RAW_COLUMN_PREFIX,
    ColumnKind,
    ColumnResolver,
    TableSchema,
    normalize_name,
)
from fedledger_node.data.times import parse_timestamps
from fedledger_registry.errors import InvalidInputError

TIME_LIMIT_SECONDS = 1e11
"""The largest accepted numeric time, which is about the year 5000."""

_DEFAULT_SOURCE = TableSource()
_EMPTY_MAPPING = Mapping()


def coerce_table(
    schema: TableSchema,
    table: pl.DataFrame,
    source: TableSource = _DEFAULT_SOURCE,
    mapping: Mapping = _EMPTY_MAPPING,
) -> pl.DataFrame:
    """Select and parse the schema's columns. No row is dropped.

    Args:
        schema: The columns to select.
        table: The table as it was read.
        source: The origin of the table.
        mapping: Supplies the decimal separator, date order and time zone. Its `columns` are
            ignored here; `apply_mapping` applies them.

    Returns:
        The required columns, and the optional columns (such as the label) that `table` has.

    Raises:
        InvalidInputError: A required column is missing, or a cell does not match its kind.
    """
    resolver = ColumnResolver(table.columns, source.name)
    kinds = schema.source_kinds
    table_names = {name: resolver.require(name) for name in schema.columns}
    table_names |= {name: match for name in schema.source_names if (match := resolver.find(name))}
    for raw_name in schema.raw_names:
        if match := resolver.find(raw_name):
            table_names[raw_name.removeprefix(RAW_COLUMN_PREFIX)] = match
    decimal = mapping.decimal or cells.detect_decimal_separator(table)
    time_zone = mapping.time_zone or schema.time_zone

    def parse_column(name: str, column: pl.Series) -> pl.Series:
        if not cells.is_scalar_column(column):
            raise InvalidInputError(f"{source.name}, column '{name}': cells must be scalars.")
        if name == schema.label:
            return cells.parse_labels(column, source)
        kind: ColumnKind = "number" if name in LABEL_TIMES else kinds[name]
        match kind:
            case "number":
                return cells.parse_numbers(column, source, decimal)
            case "timestamp":
                return parse_timestamps(column, source, time_zone, mapping.date_order)
            case "category":
                return cells.parse_categories(column)
            case "identifier":
                return cells.parse_identifiers(column, source)

    result = pl.DataFrame(
        [parse_column(name, table[match]).alias(name) for name, match in table_names.items()]
    )
    if schema.time:
        _validate_time_column(table[table_names[schema.time]], result[schema.time], source)
    return result


def _validate_time_column(raw: pl.Series, times: pl.Series, source: TableSource) -> None:
    if times.null_count():
        raise source.make_cell_error(
            raw, times.is_null(), "leaves the row without a time", "Fill it in."
        )
    if times.dtype.is_float() and (is_too_large := times.abs() > TIME_LIMIT_SECONDS).any():
        raise source.make_cell_error(
            raw,
            is_too_large,
            "is too large for a time in seconds",
            "For milliseconds, give the column scale = 0.001 in a mapping.",
        )


def apply_mapping(
    table: pl.DataFrame, mapping: Mapping, source: TableSource = _DEFAULT_SOURCE
) -> pl.DataFrame:
    """Return `table` with the columns that `mapping` lists renamed and converted.

    A listed column that the table lacks is skipped, because a file to score has no label.
    `coerce_table` reports any missing column that the schema requires.

    Raises:
        InvalidInputError: A cell cannot be converted, or a `date_format` is invalid.
    """
    resolver = ColumnResolver(table.columns, source.name)
    mapped_columns = []
    replaced_keys = set()
    for name, column_source in mapping.columns.items():
        if table_name := resolver.find(column_source.column or name):
            column = _convert_column(table, table_name, column_source, mapping, source)
            mapped_columns.append(column.alias(name))
            replaced_keys |= {normalize_name(table_name), normalize_name(name)}
    mapped_names = {column.name for column in mapped_columns}
    return table.with_columns(mapped_columns).drop(
        name
        for name in table.columns
        if normalize_name(name) in replaced_keys and name not in mapped_names
    )


def _convert_column(
    table: pl.DataFrame,
    name: str,
    column_source: ColumnSource,
    mapping: Mapping,
    source: TableSource,
) -> pl.Series:
    column = table[name]
    if translations := column_source.values:
        source_values = cells.parse_categories(pl.Series(list(translations)))
        column = cells.parse_categories(column).replace(
            dict(zip(source_values, translations.values(), strict=True))
        )
    if column_source.scale != 1:
        decimal = mapping.decimal or cells.detect_decimal_separator(table)
        column = cells.parse_numbers(column, source, decimal).cast(pl.Float64) * column_source.scale
    if date_format := column_source.date_format:
        if column.dtype.is_float():
            column = column.round().cast(pl.Int64, strict=False)
        try:
            time_zone = mapping.time_zone or "UTC"
            column = parse_timestamps(column, source, time_zone, date_format=date_format)
        except pl.exceptions.PolarsError:
            raise InvalidInputError(f"The date_format of '{name}' is not valid.") from None
        if not mapping.time_zone and not {"%s", "%z"} & _list_directives(date_format):
            # The column stays naive, so that `coerce_table` applies the schema's time zone.
            column = column.dt.replace_time_zone(None)
    return column


def _list_directives(date_format: str) -> set[str]:
    return {"%" + part.lstrip("#:")[:1] for part in date_format.split("%")[1:]}


def resolve_record_keys(
    schema: TableSchema, mapping: Mapping, keys: abc.Sequence[str], subject: str = "Transaction 1"
) -> dict[str, tuple[str, str]]:
    """Match a JSON record's keys to the schema's columns.

    Args:
        schema: The columns to look for.
        mapping: The bank's column names. A record may use those or the schema's names.
        keys: The record's keys.
        subject: The record's name in error messages.

    Returns:
        For each column that the record has: the name that matched (the bank's if possible, else
        the schema's), and the record's exact key.

    Raises:
        InvalidInputError: A required column is missing or ambiguous.
    """
    resolver = ColumnResolver(keys, subject)
    bank_names = {
        normalize_name(name): column_source.column or name
        for name, column_source in mapping.columns.items()
    }
    resolved = {}
    for name in schema.source_names:
        bank_name = bank_names.get(normalize_name(name), name)
        uses_schema_name = resolver.find(bank_name) is None and resolver.find(name)
        matched_name = name if uses_schema_name else bank_name
        lookup = resolver.require if name in schema.columns else resolver.find
        key = lookup(matched_name)
        if key is not None and name not in LABEL_TIMES:
            resolved[name] = matched_name, key
    return resolved


def coerce_records(
    schema: TableSchema,
    records: abc.Sequence[abc.Mapping[str, object]],
    mapping: Mapping = _EMPTY_MAPPING,
) -> pl.DataFrame:
    """Apply `mapping` to JSON `records` and coerce them to `schema`. A null or NaN is missing.

    Raises:
        InvalidInputError: `records` is empty, a required key is absent, or a value is invalid.
    """
    source = TableSource("The request", assume_decimal_point=True, has_independent_rows=True)
    if not records:
        raise InvalidInputError("The request holds no transaction.")
    columns: dict[str, list[str | float | None]] = {}
    resolved_by_keys: dict[tuple[str, ...], dict[str, tuple[str, str]]] = {}
    matched_names: dict[str, str] = {}
    for row, record in enumerate(records):
        subject = f"Transaction {row + 1}"
        if (keys := tuple(record)) not in resolved_by_keys:
            resolved_by_keys[keys] = resolve_record_keys(schema, mapping, keys, subject)
        for name, (matched_name, key) in resolved_by_keys[keys].items():
            if matched_names.setdefault(name, matched_name) != matched_name:
                raise InvalidInputError(f"{subject} has no column '{matched_names[name]}'.")
            if not isinstance(value := record[key], str | int | float | None):
                raise InvalidInputError(
                    f"{subject}: '{matched_name}' must be a string, a number, a Boolean or null."
                )
            if matched_name not in columns:
                columns[matched_name] = [None] * len(records)
            columns[matched_name][row] = value
    kinds = schema.source_kinds
    number_names = {matched_names[name] for name in matched_names if kinds.get(name) == "number"}
    table = pl.DataFrame(
        [
            _build_json_column(name, values, name in number_names, mapping)
            for name, values in columns.items()
        ]
    )
    return coerce_table(schema, apply_mapping(table, mapping, source), source, mapping)


def _build_json_column(
    name: str, values: list[str | float | None], is_number: bool, mapping: Mapping
) -> pl.Series:
    """Build a column in which JSON numbers keep their value under any decimal separator."""
    texts = [_format_json_value(value, mapping.decimal) for value in values]
    if is_number and not any(isinstance(value, str | bool) for value in values):
        numbers = [text and float(text.replace(",", ".")) for text in texts]
        return pl.Series(name, numbers, pl.Float64)
    return pl.Series(name, texts, pl.String)


def _format_json_value(value: str | float | None, decimal: str | None) -> str | None:
    if isinstance(value, float):
        # `json.dumps` writes a missing value of a pandas row as a bare NaN.
        return None if math.isnan(value) else repr(value).replace(".", decimal or ".")
    # JSON strings may hold lone surrogates, which Polars rejects.
    return value if value is None else str(value).encode(errors="replace").decode()
