"""Pseudonymizing a table with the steps that a task can use. It implements `data mask`."""

import re
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
from pydantic import Field

from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.columns import (
    Column,
    TextColumn,
    compute_fingerprints,
    to_column,
    to_series,
    to_timestamps,
)
from fedledger_node.data.documents import TimeZoneName, TomlDocument
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.reading import infer_column_kind
from fedledger_node.data.schema import (
    ALL_KINDS,
    TEXT_KINDS,
    TIME_KINDS,
    ColumnKind,
    ColumnResolver,
    TableSchema,
)
from fedledger_node.features.fitting import fit_projection
from fedledger_node.features.frame import StepFrame
from fedledger_node.features.steps import AnyStep
from fedledger_node.features.steps.base import AllowedKinds, ColumnKinds, run_step, validate_steps
from fedledger_node.features.steps.derive import PcaStep
from fedledger_node.federation.seam import Alone
from fedledger_registry.errors import InvalidInputError


class PseudonymizationRecipe(TomlDocument):
    """The steps to run on a table. Columns that no step names are copied unchanged."""

    subject = "recipe"

    format: Literal[1] = 1
    time: str | None = None
    time_zone: TimeZoneName = "UTC"
    steps: tuple[AnyStep, ...] = Field(min_length=1, max_length=256)

    @property
    def needs_key(self) -> bool:
        """Whether any step is keyed."""
        return any(step.keyed for step in self.steps)


def load_key(path: Path) -> str:
    """Read the hex pseudonymization key from the file at `path`.

    Raises:
        InvalidInputError: The file does not contain 64 hex digits.
    """
    key = path.read_text(errors="replace").strip().lower()
    if not re.fullmatch(r"[0-9a-f]{64}", key):
        raise InvalidInputError(f"{path} must hold 64 hex digits.", "--new-key creates such a key.")
    return key


def pseudonymize_table(
    recipe: PseudonymizationRecipe,
    table: pl.DataFrame,
    key: str | None = None,
    mapping: Mapping | None = None,
) -> pl.DataFrame:
    """Return a copy of a table with a recipe's steps applied.

    Args:
        recipe: The steps. A PCA step is fitted to this table, and its inputs are removed.
        table: The table as it was read.
        key: 64 hex digits, required if a step is keyed.
        mapping: The bank's number and date formats.

    Raises:
        InvalidInputError: The recipe does not match the table, or a cell is invalid.
    """
    resolver = ColumnResolver(table.columns, "The table")
    try:
        schema = _infer_schema(recipe, table, resolver)
        validate_steps(schema, recipe.steps)
    except ValueError as error:
        raise InvalidInputError(f"The recipe is not valid: {error}.") from None
    coerced = coerce_table(schema, table, mapping=mapping or Mapping())
    frame = StepFrame.from_table(schema, coerced, key)
    if recipe.needs_key:
        # Noise is seeded by the fingerprint, so that must cover all columns. Otherwise, rows that
        # are equal in the recipe's columns would get equal noise.
        columns = (table[name] for name in sorted(table.columns))
        texts = (column.cast(pl.String) for column in columns if not column.dtype.is_nested())
        frame.fingerprints = compute_fingerprints(map(to_column, texts), frame.row_count)

    result = {column.name: column for column in table}
    for step in recipe.steps:
        output_kinds = step.get_output_columns(frame.kinds)
        dropped_names = list(step.get_dropped_columns())
        if isinstance(step, PcaStep):
            inputs = [np.asarray(frame.columns[name], np.float32) for name in step.of]
            components = fit_projection(step, inputs, Alone()).apply(inputs)
            frame.columns |= zip(step.output_names, components, strict=True)
            dropped_names += step.of
        run_step(step, frame)
        for name, kind in output_kinds.items():
            series = _to_output_series(frame.columns[name], kind, schema.time_zone)
            result[resolver.find(name) or name] = series
        for name in dropped_names:
            result.pop(resolver.find(name) or name, None)
    return pl.DataFrame(result)


def _infer_schema(
    recipe: PseudonymizationRecipe, table: pl.DataFrame, resolver: ColumnResolver
) -> TableSchema:
    """Give each input column the kind that the first step to constrain it requires."""

    def choose_kind(name: str, allowed_kinds: tuple[ColumnKind, ...]) -> ColumnKind:
        inferred_kind = infer_column_kind(table[resolver.require(name)])
        if allowed_kinds in (ALL_KINDS, TEXT_KINDS):
            return "category" if allowed_kinds == ALL_KINDS else "identifier"
        return inferred_kind if inferred_kind in allowed_kinds else allowed_kinds[0]

    columns: ColumnKinds = {}
    if recipe.time:
        columns[recipe.time] = choose_kind(recipe.time, TIME_KINDS)
    time_schema = TableSchema(time=recipe.time, columns=columns)
    kinds = dict(columns)
    constraints: AllowedKinds = {}
    for step in recipe.steps:
        for name, allowed_kinds in step.get_input_columns(time_schema).items():
            if name not in kinds or constraints.get(name) == ALL_KINDS:
                kinds[name] = columns[name] = choose_kind(name, allowed_kinds)
                constraints[name] = allowed_kinds
        kinds |= step.get_output_columns(kinds)
    return TableSchema(time=recipe.time, time_zone=recipe.time_zone, columns=columns)


def _to_output_series(column: Column, kind: ColumnKind, time_zone: str) -> pl.Series:
    if kind == "timestamp" and not isinstance(column, TextColumn):
        return to_timestamps(column).dt.convert_time_zone(time_zone)
    return to_series(column)
