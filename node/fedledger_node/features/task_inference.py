"""Inferring a draft task from a table's profile."""

import re
from dataclasses import dataclass, replace
from typing import Any

import polars as pl
from pydantic import TypeAdapter, ValidationError

from fedledger_node.data.profile import (
    TableProfile,
    find_amount_column,
    profile_table,
    tokenize_name,
)
from fedledger_node.data.schema import TableSchema, normalize_name
from fedledger_node.features.steps import AnyStep
from fedledger_node.features.steps.base import validate_steps
from fedledger_node.features.task import Task
from fedledger_registry.errors import InvalidInputError

_StepConfig = dict[str, Any]

_ID_NAME_PATTERN = re.compile(
    r"(transaction|trans|txn|trx|tx|payment)(id|uuid|guid|ref|reference|num|number|no|key)"
    r"|id|uuid|guid|ref|reference"
)
_MIN_DISTINCT_ID_FRACTION = 0.9
"""An id column may repeat some values, as retries and overlapping exports do."""


@dataclass(frozen=True)
class ExcludedColumn:
    """A column that is not a feature of the draft task, and the reason."""

    column: str
    reason: str

    def __str__(self) -> str:
        return f"{self.column}: {self.reason}"


def infer_task(
    table: pl.DataFrame,
    label: str,
    time: str | None = None,
    card: str | None = None,
    key: str | None = None,
) -> tuple[Task, list[ExcludedColumn]]:
    """Profile `table` and draft a task. See `profile_table` and `draft_task` for the arguments."""
    return draft_task(profile_table(table, label, time, card), key)


def draft_task(profile: TableProfile, key: str | None = None) -> tuple[Task, list[ExcludedColumn]]:
    """Draft a task with every usable column, and with the features that can be derived.

    Args:
        profile: The profile of the table.
        key: The task's `category_key`. By default a random key is generated.

    Returns:
        The task, and the columns that are not features.

    Raises:
        InvalidInputError: No column is usable, or the resulting task is invalid.
    """
    id_name = _find_id_column(profile)
    profile = replace(
        profile,
        columns=[
            replace(column, objection="is the transaction's id")
            if column.name == id_name
            else column
            for column in profile.columns
        ],
    )
    kinds = {column.name: column.kind for column in profile.columns}
    # Columns are sorted by name, so that their order in the file does not affect the model.
    usable_names = sorted(
        (column.name for column in profile.columns if not column.objection), key=_to_sort_key
    )
    steps = _suggest_derived_steps(profile) + _suggest_history_steps(profile, usable_names)
    input_columns = {profile.time, profile.card, *usable_names}
    for step in steps:
        for field in ("of", "to", "by"):
            names = step.get(field, [])
            input_columns |= {names} if isinstance(names, str) else set(names)
    columns = {
        name: kinds[name] for name in sorted(kinds, key=_to_sort_key) if name in input_columns
    }
    for step in steps:
        _resolve_name_collision(step, [*columns, profile.label])

    try:
        schema = TableSchema(time=profile.time, card=profile.card, id=id_name, columns=columns)
        final_kinds = validate_steps(schema, TypeAdapter(list[AnyStep]).validate_python(steps))
        features = [*usable_names, *(name for name in final_kinds if name not in columns)]
        if not features:
            raise InvalidInputError(
                "No column can serve as a feature.", "`fedledger data inspect` says why."
            )
        task = Task.model_validate(
            schema.model_dump() | {"label": profile.label, "steps": steps, "features": features}
        ).with_key(key)
    except ValidationError as error:
        raise InvalidInputError.from_validation_error("The inferred task", error) from None
    excluded_columns = []
    for column in profile.columns:
        if column.objection:
            suffix = "; only derived features use it" if column.name in input_columns else ""
            excluded_columns.append(ExcludedColumn(column.name, column.objection + suffix))
    return task, excluded_columns


def _find_id_column(profile: TableProfile) -> str | None:
    """Return the column that identifies a transaction, by its name and its distinct values.

    Values alone do not suffice: a row number, or a customer id in a small sample, is distinct in
    this table but repeats in later ones, where it would make a new payment count as a retry.
    """
    candidates = [
        column.name
        for column in profile.columns
        if _ID_NAME_PATTERN.fullmatch(normalize_name(column.name))
        and column.name not in (profile.time, profile.card)
        and not column.missing
        and column.distinct >= _MIN_DISTINCT_ID_FRACTION * profile.rows
    ]
    # `transaction_id` is a better guess than a bare `id`.
    return max(candidates, key=lambda name: (len(name), name), default=None)


def _to_sort_key(name: str) -> list[str]:
    """Return a key for natural sort order, in which V2 precedes V10."""
    parts = re.split(r"(\d+)", normalize_name(name))
    return [part.zfill(9) if part.isdigit() else part for part in parts]


def _resolve_name_collision(step: _StepConfig, existing_names: list[str]) -> None:
    """Append `_derived` to the step's name until no output name is one of `existing_names`."""
    suffixes = [rf"_{statistic}(_\d+[hd])?" for statistic in step.get("statistics", [])]
    suffix_pattern = "|".join(["", *suffixes])
    while any(re.fullmatch(rf"{step['name']}({suffix_pattern})", name) for name in existing_names):
        step["name"] += "_derived"


def _suggest_derived_steps(profile: TableProfile) -> list[_StepConfig]:
    """Return the steps for the hour, weekday, age and distance, where their inputs exist."""
    steps: list[_StepConfig] = []
    sorted_columns = sorted(profile.columns, key=lambda column: _to_sort_key(column.name))
    columns = {column.name: column for column in sorted_columns}
    if time := profile.time:
        steps.append({"step": "time_part", "name": "hour", "of": time, "part": "hour"})
        if columns[time].kind == "timestamp":
            steps.append({"step": "time_part", "name": "weekday", "of": time, "part": "weekday"})
            for column in columns.values():
                if column.personal == "birth date" and column.kind == "timestamp":
                    steps.append({"step": "age", "name": "age", "of": column.name})
                    break

    def find_coordinates(keywords: set[str]) -> dict[frozenset[str], str]:
        """Return the numeric columns with one of `keywords`, keyed by their names' other tokens."""
        return {
            frozenset(tokenize_name(name) - keywords): name
            for name, column in columns.items()
            if column.kind == "number" and tokenize_name(name) & keywords
        }

    latitudes = find_coordinates({"lat", "latitude"})
    longitudes = find_coordinates({"lon", "long", "lng", "longitude"})
    points = [[latitudes[key], longitudes[key]] for key in latitudes if key in longitudes]
    if len(points) == 2:
        steps.append({"step": "distance", "name": "distance", "of": points[0], "to": points[1]})
    return steps


def _suggest_history_steps(profile: TableProfile, usable_names: list[str]) -> list[_StepConfig]:
    if not (profile.time and profile.card):
        return []
    kinds = {column.name: column.kind for column in profile.columns}
    amount = find_amount_column(name for name in usable_names if kinds[name] == "number")
    step = {"step": "history", "name": "card", "by": [profile.card], "windows": ["1h", "1d", "7d"]}
    if amount is None:
        return [step | {"statistics": ["count", "since_last"]}]
    step["of"] = amount
    return [
        step | {"statistics": ["count", "mean", "max", "since_last", "previous"]},
        step | {"name": "usual", "windows": ["30d"], "statistics": ["mean", "ratio"]},
    ]
