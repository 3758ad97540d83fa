"""Detecting that a data set's new snapshot would change how live transactions are scored."""

from collections.abc import Sequence
from typing import NamedTuple

from fedledger_node.data.manifest import Snapshot
from fedledger_node.data.mapping import ColumnSource, Mapping
from fedledger_node.data.schema import normalize_name
from fedledger_node.features.task import Task
from fedledger_registry.errors import ForbiddenError, InvalidInputError


class ScoringReader(NamedTuple):
    """A served version that reads a data set, or would read it once it has the task's columns."""

    task: Task
    mapping: Mapping
    """The mapping with which the version's transactions are parsed now."""


def require_unchanged_scoring(
    name: str, previous: Snapshot | None, snapshot: Snapshot, readers: Sequence[ScoringReader]
) -> None:
    """Check that `snapshot` can replace `previous` without changing the scores of `readers`.

    Newer rows are not a change, and neither are settings that only concern files, such as
    `separator`.

    Args:
        name: The data set's name, for the error message.
        previous: The data set's current snapshot of transactions, or None for a new data set.
        snapshot: The snapshot that would replace it.
        readers: The served versions to protect.

    Raises:
        ForbiddenError: Transactions would be parsed differently, or a task's column is missing.
    """
    for task, mapping in readers:
        if reason := _find_column_error(snapshot, task):
            if previous is None or _find_column_error(previous, task):
                continue  # The version reads neither snapshot.
        elif changes := _list_changed_keys(mapping, snapshot.scoring_mapping, task):
            reason = f"The mapping or the detected formats differ in {', '.join(changes)}."
        else:
            continue
        raise ForbiddenError(
            f"These files in the data set {name!r} would change what live scoring reads. {reason}",
            "Use a token with the roles trainer and approver. Or register the files under another "
            "name, which an approver selects with `fedledger scoring set MODEL --dataset NAME`.",
        )


def _list_changed_keys(previous: Mapping, mapping: Mapping, task: Task) -> list[str]:
    """Return the keys of `mapping` that parse a transaction of `task` unlike `previous`."""
    is_changed_by_key = {
        "decimal": (previous.decimal or ".") != (mapping.decimal or "."),
        # Without a date order, an ambiguous date is rejected. Setting one changes no score.
        "date_order": previous.date_order not in (None, mapping.date_order),
        "time_zone": (previous.time_zone or task.time_zone)
        != (mapping.time_zone or task.time_zone),
    } | {
        f"columns.{column}": _get_source(previous, column) != _get_source(mapping, column)
        for column in task.source_names
    }
    return [key for key, is_changed in is_changed_by_key.items() if is_changed]


def _get_source(mapping: Mapping, column: str) -> ColumnSource:
    sources = {normalize_name(name): source for name, source in mapping.columns.items()}
    return sources.get(normalize_name(column), ColumnSource())


def _find_column_error(snapshot: Snapshot, task: Task) -> str | None:
    try:
        snapshot.get_column_indices(task)
    except InvalidInputError as error:
        return error.cause
    return None
