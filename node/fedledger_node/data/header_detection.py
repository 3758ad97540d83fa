"""Finding and validating the header among the first rows of a worksheet or a CSV file."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from fedledger_node.data.file_limits import check_table_shape
from fedledger_node.data.schema import normalize_name
from fedledger_registry.errors import InvalidInputError

HEADER_SEARCH_ROWS = 100


def find_header_row(rows: Sequence[Sequence[str | None]], file_name: str) -> int:
    """Return the index of the first of `rows` with over 60% of the fullest row's non-empty cells.

    The rows above it are titles.

    Raises:
        InvalidInputError: Every cell is empty.
    """
    cell_counts = [sum(bool(cell and cell.strip()) for cell in row) for row in rows]
    if not any(cell_counts):
        raise InvalidInputError(f"{file_name} is empty.")
    return next(index for index, count in enumerate(cell_counts) if count > 0.6 * max(cell_counts))


def parse_column_names(header: Sequence[str | None], file_name: str) -> list[str]:
    """Return the names in `header`, with `column_N` for an empty cell.

    Raises:
        TooLargeError: The header has too many columns.
        InvalidInputError: A name is a duplicate or a Polars pattern.
    """
    check_table_shape(file_name, len(header))
    names = [(cell or "").strip() or f"column_{index + 1}" for index, cell in enumerate(header)]
    reject_pattern_names(names, file_name)
    for name, count in Counter(names).items():
        if count > 1:
            # A name that starts with a digit may be a customer's value in a file without a header.
            printable_name = f"'{name}'" if normalize_name(name)[:1].isalpha() else "alike"
            raise InvalidInputError(
                f"{file_name} has {count} columns named {printable_name}.",
                "Rename them; if that row is not the header, set header_line in a mapping.",
            )
    return names


def reject_pattern_names(names: Sequence[str], file_name: str) -> None:
    """Raise `InvalidInputError` if Polars would treat one of `names` as a wildcard or a regex."""
    for number, name in enumerate(names, 1):
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise InvalidInputError(
                f"{file_name}, column {number}: a name cannot be * or have the form ^...$.",
                "Rename it.",
            )


def drop_empty_unnamed_columns(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` without the columns that have neither a header nor a value."""
    return table.drop(
        column.name
        for column in table
        if column.name.startswith("column_") and column.null_count() == len(column)
    )
