"""Reading a CSV file. Cells stay text, except that columns of decimal fractions become floats."""

import csv
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import polars as pl

from fedledger_node.data.cells import THOUSANDS_LIKE_PATTERN, TableSource, detect_decimal_separator
from fedledger_node.data.header_detection import (
    HEADER_SEARCH_ROWS,
    drop_empty_unnamed_columns,
    find_header_row,
    parse_column_names,
)
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.text import TextFile
from fedledger_registry.errors import InvalidInputError

_MAX_PENDING_BYTES = 16 << 20
_MAX_CATEGORY_COUNT = 100
_WORKER_COUNT = 2


class _IrregularCsvError(Exception):
    """The file has loose quoting or short rows, which Polars could misread without an error."""


def read_delimited(
    file: TextFile, mapping: Mapping, is_selected: Callable[[str], bool]
) -> tuple[pl.DataFrame, TableSource]:
    """Read a CSV file, skipping empty rows and any titles above the header.

    Args:
        file: The file to read.
        mapping: Overrides the detection of the separator, header line and decimal separator.
        is_selected: Returns whether to load the column with a given name.

    Returns:
        The selected columns, and a source that maps their rows to line numbers.

    Raises:
        InvalidInputError: The header is invalid, or a row has bad quoting or the wrong length.
    """
    separator = mapping.separator or _detect_separator(file)
    header_line, header = _read_header(file, separator, mapping.header_line)
    names = parse_column_names(header, file.name)

    def iter_data_rows() -> Iterator[tuple[int, list[str]]]:
        for line_number, row in _iter_rows(file, separator):
            if line_number > header_line:
                if len(row) < len(names) or any(row[len(names) :]):
                    raise InvalidInputError(
                        f"{file.name}, line {line_number}: the row has {len(row)} cells, "
                        f"but the header has {len(names)}.",
                        "Correct or remove the line.",
                    )
                yield line_number, row[: len(names)]

    def iter_tables(row_count: int) -> Iterator[pl.DataFrame]:
        rows = (row for _, row in iter_data_rows())
        dtypes = dict.fromkeys(names, pl.String)
        # The first table is yielded even if it is empty, so that the columns are known.
        yield pl.DataFrame(list(islice(rows, row_count)), dtypes, orient="row")
        while batch := list(islice(rows, row_count)):
            yield pl.DataFrame(batch, dtypes, orient="row")

    selected_indices = [index for index, name in enumerate(names) if is_selected(name)]
    sample = next(iter_tables(500))
    decimal = detect_decimal_separator(sample)
    has_decimal_point = (mapping.decimal or decimal) == "."
    float_names = _find_float_columns(sample[:, selected_indices]) if has_decimal_point else []

    def parse_selected(block: bytes) -> pl.DataFrame:
        return _cast_floats(_parse_block(block, separator, names)[:, selected_indices], float_names)

    try:
        header_end_line = header_line + sum(cell.count("\n") for cell in header)
        blocks = _iter_row_blocks(file, separator, header_end_line)
        with ThreadPoolExecutor(_WORKER_COUNT) as pool:
            parts = pool.map(parse_selected, blocks, buffersize=_WORKER_COUNT)
            table = pl.concat(list(parts), how="vertical_relaxed")
    except pl.exceptions.PolarsError, _IrregularCsvError:
        # The `csv` module is slower, but it accepts loose quoting and reports line numbers.
        table = pl.concat([part[:, selected_indices] for part in iter_tables(10_000)])
        table = table.select(pl.all().replace("", None))
    return drop_empty_unnamed_columns(table), TableSource(
        file.name,
        get_line_number=lambda row: next(islice(iter_data_rows(), row, None))[0],
        decimal=decimal,
        assume_decimal_point=separator == ",",
    )


def _detect_separator(file: TextFile) -> str:
    from clevercsv import Detector

    sample = "".join(islice(file.iter_lines(), 20))[: 1 << 16].replace("\0", "")
    dialect = Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    return (dialect and dialect.delimiter) or ","  # A file with one column has no delimiter.


def _read_header(file: TextFile, separator: str, header_line: int | None) -> tuple[int, list[str]]:
    """Return the header's line number and cells, detecting it unless `header_line` is set."""
    rows = (entry for entry in _iter_rows(file, separator) if entry[0] >= (header_line or 1))
    first_rows = list(islice(rows, HEADER_SEARCH_ROWS))
    candidates = first_rows[:1] if header_line else first_rows
    header_index = find_header_row([row for _, row in candidates], file.name)
    for line_number, row in first_rows[header_index + 1 : header_index + 2]:
        if not "".join(row).strip("- "):
            raise InvalidInputError(
                f"{file.name}, line {line_number} holds only dashes.", "Remove it."
            )
    return first_rows[header_index]


def _iter_rows(file: TextFile, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each non-empty row."""
    reader = csv.reader(file.iter_lines(), delimiter=separator, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line_number, row
            line_number = reader.line_num + 1
    except csv.Error:
        raise InvalidInputError(
            f"{file.name}, line {line_number}: a quotation mark is misplaced, "
            "or a cell is over 128 kB."
        ) from None


def _iter_row_blocks(file: TextFile, separator: str, skipped_lines: int) -> Iterator[bytes]:
    """Yield the text after the first `skipped_lines` lines, in blocks that end outside quotes."""
    pending = b""
    for index, block in enumerate(file.iter_blocks()):
        if index == 0:
            contains_header = block.count("\n", 0, 1 << 20) >= skipped_lines
            block = block.split("\n", skipped_lines)[-1] if contains_header else ""
            if not block or f'{separator} "' in block:
                raise _IrregularCsvError
        content = pending + block.encode()
        quote_count = np.count_nonzero(np.frombuffer(content, np.uint8) == ord('"'))
        # An odd count means that a quoted cell continues in the next block.
        pending = content if quote_count % 2 else b""
        if len(pending) > _MAX_PENDING_BYTES:
            break
        if not pending:
            yield content
    if pending:
        raise _IrregularCsvError


def _parse_block(block: bytes, separator: str, names: list[str]) -> pl.DataFrame:
    """Parse all columns of `block`, because Polars detects a surplus cell only then."""
    # Polars takes the column count from the first row, so a placeholder row is prepended.
    content = (separator.join("x" * len(names)) + "\n").encode() + block
    table = pl.read_csv(
        content,
        separator=separator,
        has_header=False,
        schema=dict.fromkeys(names, pl.String),
        null_values=[""],
        truncate_ragged_lines=False,
    )[1:]
    last_column = table[:, -1]
    if not last_column.null_count() and not last_column.str.starts_with(" ").any():
        return table
    # Polars pads a truncated row with nulls, which would be mistaken for missing values.
    reader = csv.reader(io.StringIO(content.decode()), delimiter=separator)
    try:
        if any(len(row) < len(names) and "".join(row).strip() for row in reader):
            raise _IrregularCsvError
    except csv.Error:
        raise _IrregularCsvError from None
    return table.filter(pl.any_horizontal(pl.all().str.contains(r"\S")))


def _find_float_columns(sample: pl.DataFrame) -> list[str]:
    """Return the columns that hold mostly distinct decimal fractions.

    A column with repeated values may be a category, which needs its original text.
    """
    pattern = r"^-?(?:0|[1-9]\d{0,11})\.\d+$"
    return [
        column.name
        for column in sample
        if column.unique().str.contains(pattern).sum()
        > max(column.count() / 2, _MAX_CATEGORY_COUNT)
    ]


def _cast_floats(table: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """Cast the columns `names` to floats, which take a quarter of the memory, if that is safe."""
    indices = [table.columns.index(name) for name in names]
    floats = table.select(pl.nth(indices).cast(pl.Float64, strict=False))
    return table.with_columns(
        column for column in floats if _is_safe_cast(column, table[column.name])
    )


def _is_safe_cast(floats: pl.Series, text: pl.Series) -> bool:
    is_thousands_like = text.filter(text.str.ends_with("0")).str.contains(THOUSANDS_LIKE_PATTERN)
    return floats.null_count() == text.null_count() and not is_thousands_like.any()
