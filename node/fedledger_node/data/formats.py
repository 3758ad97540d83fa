"""Reading one CSV, Parquet, JSON Lines or xlsx file, and writing one CSV or Parquet file."""

import io
import json
import logging
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import polars as pl

from fedledger_node.data.cells import TableSource
from fedledger_node.data.delimited import read_delimited
from fedledger_node.data.file_limits import (
    check_parquet,
    check_table_shape,
    check_workbook,
    make_damaged_file_error,
)
from fedledger_node.data.header_detection import (
    HEADER_SEARCH_ROWS,
    drop_empty_unnamed_columns,
    find_header_row,
    parse_column_names,
    reject_pattern_names,
)
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.text import DECOMPRESSORS, TextFile
from fedledger_registry.errors import InvalidInputError, NotFoundError
from fedledger_registry.nesting import check_json_depth
from fedledger_registry.storage.files import write_atomically

_JSON_KEY_PATTERN = r'"(?:[^"\\\n]|\\.)*" *:'
# The last four characters are the full-width forms, which start a formula in East Asian locales.
_FORMULA_PATTERN = r"^[\t\r\n]|^\s*[=@+\-\uff1d\uff20\uff0b\uff0d]"
_SIGNED_NUMBER_PATTERN = r"^ *[+-](?:[0-9 .,]*|[0-9.,]+[eE][+-]?[0-9]+)$"
_DAMAGED_FILE_ERRORS = (
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    zipfile.BadZipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    NotImplementedError,
)


def read_file(
    path: Path, mapping: Mapping, is_selected: Callable[[str], bool]
) -> tuple[pl.DataFrame, TableSource]:
    """Read a file with the column types that it stores, without type inference.

    Args:
        path: The file. Its extension determines the format.
        mapping: Overrides the detection of the encoding, separator, header line and sheet.
        is_selected: Returns whether the column with a given name is needed. The CSV and Parquet
            readers skip the other columns.

    Returns:
        The table and its source.

    Raises:
        NotFoundError: `path` is not a file.
        TooLargeError: The file exceeds a limit on size, shape or nesting.
        InvalidInputError: The file is empty, damaged or unreadable.
    """
    if not path.is_file():
        raise NotFoundError(f"There is no file {path}.")
    if not path.stat().st_size:
        raise InvalidInputError(f"{path.name} is empty.")
    suffix = path.suffix.lower()
    file_type = Path(path.stem).suffix.lower() if suffix in DECOMPRESSORS else suffix
    if suffix == ".zst":
        raise InvalidInputError(
            f"{path.name} is compressed with zstd.", "Decompress it, or use gzip."
        )
    try:
        if file_type in (".parquet", ".pq"):
            return _read_parquet(path, is_selected), TableSource(path.name)
        if file_type in (".xlsx", ".xlsm", ".xls"):
            return _read_worksheet(path, mapping)
        file = TextFile(path, mapping.encoding)
        if file_type in (".jsonl", ".ndjson", ".json"):
            return _read_json_lines(file), TableSource(path.name, assume_decimal_point=True)
        return read_delimited(file, mapping, is_selected)
    except UnicodeError:
        raise InvalidInputError(
            f"{path.name} is not text in a known encoding.", "Set encoding in a mapping."
        ) from None
    except _DAMAGED_FILE_ERRORS:
        # The libraries' messages are dropped, because they quote cell values.
        raise make_damaged_file_error(path, file_type or "CSV") from None
    except OSError as error:
        raise InvalidInputError(f"{path.name} cannot be read: {error}.") from None


def _read_parquet(path: Path, is_selected: Callable[[str], bool]) -> pl.DataFrame:
    check_parquet(path)
    table = pl.scan_parquet(path.resolve(), glob=False)
    names = table.collect_schema().names()
    reject_pattern_names(names, path.name)
    selected_indices = [index for index, name in enumerate(names) if is_selected(name)]
    return table.select(pl.nth(selected_indices)).collect()


def _read_json_lines(file: TextFile) -> pl.DataFrame:
    blocks = []
    keys: set[str] = set()
    for block in file.iter_blocks():
        blocks.append(block.encode())
        check_json_depth(blocks[-1], file.name)
        # Polars' schema inference is quadratic in the number of keys, so they are counted first.
        keys.update(pl.Series([block]).str.extract_all(_JSON_KEY_PATTERN)[0].unique())
        check_table_shape(file.name, len(keys))
    content = b"".join(blocks)
    del blocks
    if content.lstrip().startswith(b"["):
        raise InvalidInputError(f"{file.name} is a JSON array.", "Write one object on each line.")
    try:
        dtypes = pl.scan_ndjson(content, infer_schema_length=None).collect_schema()
        column_count = sum(map(_count_leaf_columns, dtypes.values()))
        check_table_shape(file.name, column_count, column_count * content.count(b"\n"))
        return pl.read_ndjson(content, schema=dtypes)
    except pl.exceptions.PolarsError:
        # Polars does not report the line of a syntax error.
        for line_number, line in enumerate(io.BytesIO(content), 1):
            if line.strip() and not _is_json_object(line):
                raise InvalidInputError(
                    f"{file.name}, line {line_number}: not a JSON object.",
                    "Write a missing value as null.",
                ) from None
        raise


def _is_json_object(line: bytes) -> bool:
    try:
        # `int` raises for NaN and Infinity, which are not JSON.
        return isinstance(json.loads(line, parse_constant=int), dict)
    except ValueError, RecursionError:
        return False


def _count_leaf_columns(dtype: object) -> int:
    if isinstance(dtype, pl.Struct):
        return max(1, sum(_count_leaf_columns(field.dtype) for field in dtype.fields))
    return _count_leaf_columns(dtype.inner) if isinstance(dtype, pl.List) else 1


def _read_worksheet(path: Path, mapping: Mapping) -> tuple[pl.DataFrame, TableSource]:
    import fastexcel

    check_workbook(path)
    logging.getLogger("fastexcel").setLevel(logging.ERROR)  # It warns about every empty column.
    try:
        workbook = fastexcel.read_excel(path)
        samples = {
            name: workbook.load_sheet(
                name, header_row=None, skip_rows=0, n_rows=HEADER_SEARCH_ROWS, dtypes="string"
            ).to_polars()
            for name in workbook.sheet_names
            if mapping.sheet in (None, name)
        }
        sheets = [name for name, sample in samples.items() if sample.width > 1 and sample.height]
        if len(sheets) != 1:
            raise InvalidInputError(
                f"{path.name} has {len(sheets)} sheets with a table to choose from.",
                f"Set sheet in a mapping to one of: {', '.join(workbook.sheet_names)}.",
            )
        first_rows = samples[sheets[0]].rows()
        if mapping.header_line:
            header_index = mapping.header_line - 1
        else:
            header_index = find_header_row(first_rows, path.name)
        table = workbook.load_sheet(
            sheets[0], header_row=None, skip_rows=header_index + 1, schema_sample_rows=None
        ).to_polars()
        table.columns = parse_column_names(first_rows[header_index], path.name)
    except fastexcel.FastExcelError, IndexError:
        raise InvalidInputError(f"{path.name} is damaged, or is not a workbook.") from None
    has_values = table.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    line_numbers = has_values.arg_true() + header_index + 2
    source = TableSource(path.name, line_numbers.__getitem__)
    return drop_empty_unnamed_columns(table.filter(has_values)), source


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Write `table` atomically to `path`, as Parquet or CSV according to the extension.

    In CSV, text that a spreadsheet would evaluate as a formula gets a leading apostrophe.

    Raises:
        InvalidInputError: `path` has another extension.
    """
    content = io.BytesIO()
    match path.suffix.lower():
        case ".parquet":
            table.write_parquet(content)
        case ".csv":
            header = _escape_formulas(pl.Series(table.columns, dtype=pl.String))
            columns = (
                _escape_formulas(column).alias(name)
                for column, name in zip(table, header, strict=True)
            )
            pl.DataFrame(list(columns)).write_csv(content)
        case _:
            raise InvalidInputError(f"{path.name} must end in .csv or .parquet.")
    write_atomically(path, content.getvalue())


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each text of `column` that starts like a formula and is no number."""
    if not isinstance(column.dtype, pl.String | pl.Categorical | pl.Enum):
        return column
    text = column.cast(pl.String)
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_SIGNED_NUMBER_PATTERN)
    return ("'" + text).zip_with(is_formula, text)
