"""Limits on a file's uncompressed size and shape, checked before a reader allocates memory."""

import glob
import os
import zipfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from fedledger_node.data.schema import MAX_COLUMNS
from fedledger_registry.errors import InvalidInputError, TooLargeError
from fedledger_registry.nesting import MAX_NESTING_DEPTH

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_UNPACKED_BYTES = 16 << 30
MAX_CELLS = 1 << 31
MAX_RATIO = 250
"""The largest ratio of uncompressed to compressed size. Real exports stay under 50."""
FREE_BYTES = 16 << 20
"""The uncompressed size up to which `MAX_RATIO` does not apply."""
MAX_FOOTER_BYTES = 64 << 20
MAX_SHEET_CELLS = 1 << 27
MAX_SHEET_PARTS = 10_000

_BLOCK_SIZE = 1 << 20
_CELL_REFERENCE_PATTERN = r"""\sr\s*=\s*["'][A-Za-z]*[0-9]+"""


def check_uncompressed_size(file_name: str, uncompressed_size: int, compressed_size: int) -> None:
    """Raise `TooLargeError` if `uncompressed_size` or the compression ratio exceeds its limit."""
    if uncompressed_size > MAX_UNPACKED_BYTES:
        raise TooLargeError(
            f"{file_name} is over the limit of {MAX_UNPACKED_BYTES:,} bytes when uncompressed.",
            "Split it into several files.",
        )
    if uncompressed_size > max(FREE_BYTES, MAX_RATIO * compressed_size):
        raise TooLargeError(
            f"{file_name} decompresses to more than the limit of {MAX_RATIO} times its size.",
            "If it really holds transactions, save it without compression.",
        )


def check_table_shape(file_name: str, column_count: int, cell_count: int = 0) -> None:
    """Raise `TooLargeError` if `column_count` or `cell_count` exceeds its limit."""
    if column_count > MAX_COLUMNS:
        raise TooLargeError(f"{file_name} has more than the limit of {MAX_COLUMNS:,} columns.")
    if cell_count > MAX_CELLS:
        raise TooLargeError(
            f"{file_name} has more than the limit of {MAX_CELLS:,} cells.",
            "Split it into several files.",
        )


def make_damaged_file_error(path: Path, file_type: str) -> InvalidInputError:
    """Return the error for a file at `path` that cannot be parsed as `file_type`."""
    return InvalidInputError(
        f"{path.name} is damaged, or is not the {file_type} file that its name says."
    )


def check_parquet(path: Path) -> None:
    """Check the sizes in the footer of the Parquet file at `path`, without reading its pages.

    Raises:
        TooLargeError: The footer, nesting, shape or uncompressed size exceeds its limit.
        InvalidInputError: The footer cannot be parsed.
    """
    _check_footer_size(path)
    child_counts = [count for (count,) in _read_footer(path, "parquet_schema", "num_children")]
    _check_schema_depth(path, child_counts)
    column_count = child_counts.count(0)
    check_table_shape(path.name, column_count)

    ((file_row_count,),) = _read_footer(path, "parquet_file_metadata", "num_rows")
    fields = ("row_group_id", "row_group_num_rows", "num_values", "total_uncompressed_size")
    chunks = _read_footer(path, "parquet_metadata", *fields)
    row_count_by_group = {group: count for group, count, _, _ in chunks}
    row_count = max(file_row_count, sum(row_count_by_group.values()))
    value_count = sum(count for _, _, count, _ in chunks)  # Lists have several values per row.
    check_table_shape(path.name, column_count, max(value_count, row_count * column_count))
    check_uncompressed_size(path.name, sum(size for *_, size in chunks), path.stat().st_size)


def _check_footer_size(path: Path) -> None:
    """Check the footer's length, which is stored in the four bytes before the closing magic."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(-min(file_size, 8), os.SEEK_END)
        footer_size = int.from_bytes(file.read(4), "little")
        if file.read(4) != b"PAR1" or footer_size > file_size - 8:
            raise make_damaged_file_error(path, path.suffix)
    if footer_size > MAX_FOOTER_BYTES:
        raise TooLargeError(
            f"{path.name} has a footer over the limit of {MAX_FOOTER_BYTES:,} bytes.",
            "Write it with larger row groups.",
        )


@cache
def _get_metadata_reader() -> DuckDBPyConnection:
    """Return an empty in-memory DuckDB instance, which is used only to parse Parquet footers.

    Polars does not expose a footer's sizes. PyArrow does, but it aborts the process on some damaged
    column chunks, and it rejects the 128-bit integer columns that Polars writes.
    """
    import duckdb

    return duckdb.connect(
        config={
            "threads": 1,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "enable_external_file_cache": False,
            # By default, one damaged file can make the instance reject all later calls.
            "disable_database_invalidation": True,
        }
    )


def _read_footer(path: Path, table_function: str, *fields: str) -> list[tuple[Any, ...]]:
    """Return the integer `fields` of a DuckDB metadata function, as magnitudes with 0 for null."""
    import duckdb

    try:
        with _get_metadata_reader().cursor() as cursor:
            metadata = cursor.table_function(table_function, [glob.escape(str(path.resolve()))])
            rows = metadata.select(*fields).fetchall()
    except (duckdb.Error, UnicodeError) as error:
        if "the schema is nested more than" in str(error):  # DuckDB's own, higher limit
            raise _make_nesting_error(path) from None
        raise make_damaged_file_error(path, path.suffix) from None
    return [tuple(abs(value or 0) for value in row) for row in rows]


def _check_schema_depth(path: Path, child_counts: Iterable[int]) -> None:
    """Check the depth of a schema tree, given its nodes' child counts in depth-first order."""
    remaining_children: list[int] = []
    for child_count in child_counts:
        while remaining_children and remaining_children[-1] <= 0:
            remaining_children.pop()
        if remaining_children:
            remaining_children[-1] -= 1
        remaining_children.append(child_count)
        if len(remaining_children) > MAX_NESTING_DEPTH:
            raise _make_nesting_error(path)


def _make_nesting_error(path: Path) -> TooLargeError:
    return TooLargeError(f"{path.name} is nested beyond the limit of {MAX_NESTING_DEPTH} levels.")


def check_workbook(path: Path) -> None:
    """Check the sizes of the workbook at `path`.

    The reader allocates memory for every cell up to the last used row and column, even for empty
    cells, so the limit applies to that rectangle.

    Raises:
        TooLargeError: The part count, uncompressed size or cell count exceeds its limit.
        zipfile.BadZipFile: The archive is damaged, encrypted or not a workbook.
    """
    if not zipfile.is_zipfile(path):  # The .xls format is uncompressed, and its sheets are small.
        return
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
        if len(parts) > MAX_SHEET_PARTS:
            raise TooLargeError(
                f"{path.name} has more than the limit of {MAX_SHEET_PARTS:,} parts."
            )
        is_encrypted = any(part.flag_bits & 1 for part in parts)
        if is_encrypted or "xl/workbook.xml" not in archive.namelist():
            raise zipfile.BadZipFile
        uncompressed_size = sum(part.file_size for part in parts)
        check_uncompressed_size(path.name, uncompressed_size, path.stat().st_size)
        for part in parts:
            row_count = column_count = 1
            for references in _iter_cell_references(archive, part):
                column_letters = references.str.extract(r"""["']([A-Za-z]*)""").unique()
                row_numbers = references.str.extract(r"([0-9]+)").cast(pl.Float64)
                column_count = max(column_count, *map(_parse_column_letters, column_letters))
                row_count = max(row_count, int(min(row_numbers.to_numpy().max(), 2.0**62)))
                if row_count * column_count > MAX_SHEET_CELLS:
                    raise TooLargeError(
                        f"{path.name} has a sheet over the limit of {MAX_SHEET_CELLS:,} cells.",
                        "Delete any stray cell far from the table, or save it as CSV.",
                    )


def _iter_cell_references(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> Iterator[pl.Series]:
    """Yield batches of the XML attributes that position cells and rows, such as `r="B7`."""
    with archive.open(part) as file:
        overlap = b""
        # Reading to the end verifies the checksum, which fails if the declared size is false.
        while block := file.read(_BLOCK_SIZE):
            text = pl.Series([(overlap + block).decode("latin-1")])
            if len(references := text.str.extract_all(_CELL_REFERENCE_PATTERN)[0]):
                yield references
            overlap = block[-64:]


def _parse_column_letters(letters: str) -> int:
    number = 0
    for letter in letters[:8].upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number
