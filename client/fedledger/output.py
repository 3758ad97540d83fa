"""Printing results as tables or JSON.

Strings can come from other members, so markup is disabled and control characters are escaped.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

_EMPTY_VALUES: tuple[object, ...] = (None, [], {})


def print_result(result: Any, as_json: bool, columns: Sequence[str] = ()) -> None:
    """Print a command's result. `None` prints nothing.

    Args:
        result: A response model, a list of them, a dictionary or a string.
        as_json: Whether to print one line of JSON instead of a table or text.
        columns: The fields to print as table columns if `result` is a list.
    """
    from pydantic_core import to_jsonable_python

    document = to_jsonable_python(result)
    if document is None:
        return
    if as_json:
        print(json.dumps(document))
    elif isinstance(document, str):
        print(escape_unprintable(document.rstrip("\n")))
    elif isinstance(document, list):
        print_table(columns, ([row[column] for column in columns] for row in document))
    else:
        print_table((), (item for item in document.items() if item[1] not in _EMPTY_VALUES))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print `rows` as a borderless table, under `header` unless that is empty."""
    from rich.console import Console
    from rich.table import Table

    table = Table(
        *map(escape_unprintable, header), show_header=bool(header), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*(escape_unprintable(_format_cell(value)) for value in row))
    for column in table.columns:
        column.overflow = "fold"
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400  # Avoids wrapping, so that hashes in the output can be searched for.
    console.print(table)


def escape_unprintable(text: str) -> str:
    """Return `text` with every non-printable character except newline as an escape sequence."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in text
    )


def _format_cell(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(
            f"{key}: {_format_cell(item).replace(chr(10), ', ')}"
            for key, item in value.items()
            if item not in _EMPTY_VALUES
        )
    if isinstance(value, list):
        if any(isinstance(item, dict) for item in value):
            return "\n".join(_format_cell(item).replace("\n", ", ") for item in value)
        return ", ".join(map(_format_cell, value))
    if isinstance(value, str) and value.endswith(" "):
        return f'"{value}"'  # Without quotes, the name would look like the one without the space.
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)
