"""Reading a bank's files into one table, with a schema or with type inference."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from fedledger_node.data import cells
from fedledger_node.data.cells import TableSource
from fedledger_node.data.coercion import apply_mapping, coerce_table
from fedledger_node.data.formats import read_file
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.schema import (
    RAW_COLUMN_PREFIX,
    ColumnKind,
    ColumnResolver,
    TableSchema,
    normalize_name,
)
from fedledger_node.data.times import detect_time_formats, parse_timestamps
from fedledger_registry.errors import InvalidInputError

Paths = Path | str | Iterable[Path | str]

_DAY_OR_MONTH = r"\d\d?"
_DAY_ONLY = r"(?:1[3-9]|[23]\d)"
_DATE_PATTERN_TEMPLATE = r"^\s*{}[-/.]{}[-/.]\d{{4}}"
_YEAR_LAST_DATE_PATTERN = _DATE_PATTERN_TEMPLATE.format(_DAY_OR_MONTH, _DAY_OR_MONTH)
_PATTERN_BY_DATE_ORDER = {
    "day_first": _DATE_PATTERN_TEMPLATE.format(_DAY_ONLY, _DAY_OR_MONTH),
    "month_first": _DATE_PATTERN_TEMPLATE.format(_DAY_OR_MONTH, _DAY_ONLY),
}
_UTC_OFFSET_PATTERN = r":\d\d(?:\.\d+)?\s*(?:Z|[+-]\d\d(?::?\d\d)?)$"
_CARD_NUMBER_PATTERN = r"^\d{16,}$|^\d{4}( \d{3,6}){2,}$|^\d[.,]\d+[eE]\+?1[1-9]$"


@dataclass
class DetectedFormats:
    """The decimal separators and date orders that the files read so far use unambiguously.

    Scoring needs them, because a single transaction has too few values to determine a format.
    """

    decimals: set[str] = field(default_factory=set)
    date_orders: set[str] = field(default_factory=set)

    def observe(self, raw: pl.Series, typed: pl.Series, decimal: str | None) -> None:
        """Record the format of a column that was parsed from `raw` to `typed` with `decimal`."""
        if decimal and typed.dtype.is_float():
            self.decimals.add(decimal)
        is_parsed_time = raw.dtype == pl.String and typed.dtype == pl.Datetime
        if is_parsed_time and cells.sample_evenly(raw).str.contains(_YEAR_LAST_DATE_PATTERN).any():
            self.date_orders.update(
                order
                for order, pattern in _PATTERN_BY_DATE_ORDER.items()
                if raw.str.contains(pattern).any()
            )

    def to_mapping(self) -> Mapping:
        """Return a mapping with the formats on which all observed columns agree."""
        observed = {"decimal": self.decimals, "date_order": self.date_orders}
        return Mapping.model_validate(
            {key: min(values) for key, values in observed.items() if len(values) == 1}
        )


def to_path_list(paths: Paths) -> list[Path]:
    """Return one or several `paths` as a list.

    Raises:
        InvalidInputError: `paths` is empty or names a file twice.
    """
    files = [Path(paths)] if isinstance(paths, Path | str) else [Path(path) for path in paths]
    if not files:
        raise InvalidInputError("No file was given.")
    if len({path.resolve() for path in files}) < len(files):
        raise InvalidInputError("A file is given twice, so its rows would be duplicated.")
    return files


def read_table(
    paths: Paths,
    mapping: Mapping | None = None,
    *,
    schema: TableSchema | None = None,
    allow_empty: bool = False,
    keep_raw: bool = False,
    detected_formats: DetectedFormats | None = None,
) -> pl.DataFrame:
    """Read files and concatenate their rows in order.

    Args:
        paths: One or several CSV, Parquet, JSON Lines or xlsx files.
        mapping: The bank's file formats and column conversions.
        schema: A schema, such as a task, to coerce each file to; errors then name the file's line.
            Without one, all columns are kept, and a text column becomes numbers or timestamps if
            all its cells parse as such.
        allow_empty: Whether to accept files that have no rows at all.
        keep_raw: Without a schema, whether to add a raw column wherever type inference loses text
            that a category or an identifier would need, such as the comma in `1,000`.
        detected_formats: Without a schema, collects the files' date orders and decimal separators.

    Raises:
        NotFoundError: A file does not exist.
        TooLargeError: A file exceeds a limit on size, shape or nesting.
        InvalidInputError: A file is malformed, lacks a column or does not match `schema`.
    """
    mapping = mapping or Mapping()
    files = to_path_list(paths)
    raw_columns_by_file: list[dict[str, pl.Series]] = [{} for _ in files]
    tables = [
        _read_with_schema(schema, path, mapping)
        if schema
        else _read_with_inference(path, mapping, raw if keep_raw else None, detected_formats)
        for path, raw in zip(files, raw_columns_by_file, strict=True)
    ]
    if not (allow_empty or any(table.height for table in tables)):
        raise InvalidInputError(f"{', '.join(path.name for path in files)} has no rows.")
    if schema:
        return pl.concat(tables, how="diagonal_relaxed")

    names = tables[0].columns
    for index, path in enumerate(files[1:], 1):
        resolver = ColumnResolver(tables[index].columns, path.name)
        renames = {resolver.require(name): name for name in names}
        for extra_name in sorted(set(tables[index].columns) - set(renames)):
            ColumnResolver(names, files[0].name).require(extra_name)
        tables[index] = tables[index].rename(renames)[names]
        raw_columns_by_file[index] = {
            renames[name]: column for name, column in raw_columns_by_file[index].items()
        }
    columns = [_concat_columns([table[name] for table in tables]) for name in names]
    if keep_raw:
        columns += _build_raw_columns(columns, tables, raw_columns_by_file)
    return pl.DataFrame(columns)


def _build_raw_columns(
    columns: list[pl.Series],
    tables: list[pl.DataFrame],
    raw_columns_by_file: list[dict[str, pl.Series]],
) -> list[pl.Series]:
    """Return a raw column for each of `columns` that lost text to inference or concatenation."""
    raw_columns = []
    for column in columns:
        name = column.name
        parts = [
            raw.get(name, table[name])
            for raw, table in zip(raw_columns_by_file, tables, strict=True)
        ]
        was_converted = column.dtype != pl.String and any(
            part.dtype == pl.String and part.count() for part in parts
        )
        if was_converted or any(name in raw for raw in raw_columns_by_file):
            text = pl.concat([part.cast(pl.String) for part in parts])
            raw_columns.append(text.alias(RAW_COLUMN_PREFIX + name))
    return raw_columns


def _concat_columns(parts: list[pl.Series]) -> pl.Series:
    """Concatenate one column of several files, casting the parts to a common type."""
    if any(part.dtype.is_float() for part in parts):
        # Floats are preferred to text, in which a value such as 1.234 would become ambiguous.
        with suppress(InvalidInputError):
            parts = [
                cells.parse_numbers(part, TableSource()) if _is_integer_text(part) else part
                for part in parts
            ]
    dtypes = {part.dtype for part in parts if part.null_count() < len(part)} or {parts[0].dtype}
    if len(dtypes) == 1:
        common_dtype = dtypes.pop()
    elif all(dtype.is_numeric() for dtype in dtypes):
        common_dtype = pl.Float64() if any(dtype.is_float() for dtype in dtypes) else pl.Int128()
    else:
        common_dtype = pl.String()
    return pl.concat([part.cast(common_dtype) for part in parts])


def _is_integer_text(column: pl.Series) -> bool:
    """Return whether `column` is text with no fraction and no number that a float would round."""
    return (
        column.dtype == pl.String
        and not column.str.contains(r"[.,](?:0{0,2}[1-9]|000)|\d{16}").any()
    )


def _read_with_schema(schema: TableSchema, path: Path, mapping: Mapping) -> pl.DataFrame:
    bank_names = [source.column for source in mapping.columns.values() if source.column]
    selected_keys = {normalize_name(name) for name in [*schema.source_names, *bank_names]}
    skipped_names: list[str] = []

    def is_selected(name: str) -> bool:
        if normalize_name(name) in selected_keys:
            return True
        skipped_names.append(name)
        return False

    table, source = read_file(path, mapping, is_selected)
    table = apply_mapping(table, mapping, source)
    # The skipped names are included so that the error for a missing column can list them.
    resolver = ColumnResolver([*table.columns, *skipped_names], source.name)
    for name in schema.columns:
        resolver.require(name)
    return coerce_table(schema, table, source, mapping)


def _read_with_inference(
    path: Path,
    mapping: Mapping,
    raw_columns: dict[str, pl.Series] | None,
    detected_formats: DetectedFormats | None,
) -> pl.DataFrame:
    """Read a file with inferred types, adding the columns that lose text to `raw_columns`."""
    table, source = read_file(path, mapping, lambda name: not name.startswith(RAW_COLUMN_PREFIX))
    table = apply_mapping(table, mapping, source)
    decimal = mapping.decimal or cells.detect_decimal_separator(table)
    typed_columns = []
    for name in table.columns:
        column = table.drop_in_place(name)  # Frees each column's text as soon as it is parsed.
        try:
            typed = _cast_to_inferred_type(column, mapping, decimal, source)
        except InvalidInputError:
            typed = column  # If a task reads this column, `coerce_table` reports the invalid cell.
        typed_columns.append(typed)
        if raw_columns is not None and not cells.is_lossless_conversion(column, typed):
            raw_columns[name] = column
        if detected_formats:
            detected_formats.observe(column, typed, decimal or source.decimal)
    return pl.DataFrame(typed_columns)


def _cast_to_inferred_type(
    column: pl.Series, mapping: Mapping, decimal: str | None, source: TableSource
) -> pl.Series:
    if column.dtype == pl.String:
        match infer_column_kind(column):
            # A leading zero indicates a code, such as a postcode.
            case "number" if not column.str.contains(r"^\s*0\d").any():
                return _parse_numbers_exactly(column, decimal, source)
            case "timestamp":
                has_offset = column.str.contains(_UTC_OFFSET_PATTERN).any()
                time_zone = mapping.time_zone or "UTC"
                times = parse_timestamps(column, source, time_zone, mapping.date_order)
                is_zone_known = has_offset or mapping.time_zone
                return times if is_zone_known else times.dt.replace_time_zone(None)
    if column.dtype == pl.Datetime and mapping.time_zone:
        return parse_timestamps(column, source, mapping.time_zone)
    return column


def _parse_numbers_exactly(
    column: pl.Series, decimal: str | None, source: TableSource
) -> pl.Series:
    """Parse as integers if possible, and keep text that a float would round or alter."""
    trimmed = column.str.strip_chars().str.replace(r"[.,]0{1,2}$", "")
    integers = trimmed.cast(pl.Int64, strict=False)
    if integers.null_count() == column.null_count() and not trimmed.str.starts_with("+").any():
        return integers
    # +49, 12E3 or NA may be a category, which scoring reads verbatim. Text without a separator is
    # unambiguous, so it can still be parsed as numbers later.
    if not trimmed.str.contains("[.,]").any():
        return column
    if trimmed.str.contains(_CARD_NUMBER_PATTERN).any():
        return column
    return cells.parse_numbers(column, source, decimal)


def infer_column_kind(column: pl.Series) -> ColumnKind:
    """Return `number` or `timestamp` if 80% of a sample of `column` is so, or else `category`."""
    if column.dtype.is_numeric():
        return "number"
    if column.dtype in (pl.Date, pl.Datetime):
        return "timestamp"
    if column.dtype != pl.String:
        return "category"
    sample = cells.sample_evenly(column.drop_nulls()).str.strip_chars()
    if not sample.str.contains(r"\d").any():
        return "category"
    for decimal in ".,":
        numbers, is_invalid = cells.try_parse_numbers(sample, decimal)
        if numbers.count() >= max(1, 4 * is_invalid.sum()):
            return "number"
    date_count = sample.str.contains(r"^\w{1,9}[-/. ]\w{1,9}[-/., ]+\d{1,4}(?:$|[T ]\d)").sum()
    if date_count >= 0.8 * len(sample) and any(
        detect_time_formats(sample, order) for order in (None, "day_first", "month_first")
    ):
        return "timestamp"
    return "category"
