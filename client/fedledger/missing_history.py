"""Reporting that a model with history features is scored without earlier transactions."""

import warnings
from pathlib import Path

from fedledger_node.features.steps.history import HistoryStep
from fedledger_node.features.task import Task


class MissingHistoryWarning(UserWarning):
    """A model with history features was given no earlier transactions."""


def describe_missing_history(task: Task) -> str | None:
    """Return the effect of scoring `task` without history, or None if it has no history step."""
    keys = dict.fromkeys(
        " and ".join(map(repr, step.by)) for step in task.steps if isinstance(step, HistoryStep)
    )
    if not keys:
        return None
    return (
        f"The model reads the earlier transactions of each {', each '.join(keys)}, and no history "
        "was given. The rows see only each other, so their scores may be less accurate."
    )


def warn_if_history_is_missing(task: Task, history: object) -> None:
    """Issue a `MissingHistoryWarning` if `history` is None and `task` has a history step."""
    if history is None and (description := describe_missing_history(task)):
        warnings.warn(
            f"{description} Pass history=, or an empty frame if there is none.",
            MissingHistoryWarning,
            skip_file_prefixes=(str(Path(__file__).parent),),
        )
