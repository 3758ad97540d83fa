"""The local stage of feature engineering, which a bank runs once per snapshot."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedledger_node.data.cells import TableSource
from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.columns import (
    Column,
    Fingerprints,
    TextColumn,
    compute_fingerprints,
    hash_strings,
)
from fedledger_node.data.documents import parse_duration
from fedledger_node.data.schema import normalize_name
from fedledger_node.data.time_outliers import find_last_regular_time, get_clock_limit
from fedledger_node.data.times import SECONDS_PER_DAY
from fedledger_node.features.frame import StepFrame, derive_subkey
from fedledger_node.features.repeats import find_repeats
from fedledger_node.features.rows import Matrix
from fedledger_node.features.steps.base import run_step
from fedledger_node.features.steps.derive import PcaStep
from fedledger_node.features.steps.history import HistoryStep
from fedledger_node.features.task import Task
from fedledger_node.federation.buckets import BUCKET_COUNT
from fedledger_node.statistics.arrays import BoolArray, Float32Array, Int64Array

HashBuckets = dict[str, Int64Array]
"""For each hashed feature, the hash bucket of each distinct value in a table."""
HistoryProvider = Callable[[HistoryStep, StepFrame], dict[str, Column]]
"""Computes a history step's outputs from events that are stored outside the frame."""

_FLOAT32_MAX = np.finfo(np.float32).max
_MAX_LABEL_LAG_SECONDS = 2 * 366 * SECONDS_PER_DAY
"""A label that is dated longer than this after a table's last transaction is misdated."""


@dataclass(frozen=True)
class PipelineInputs:
    """A table's rows, in order, after the steps and before any fitted transform. It has no text."""

    input_names: tuple[str, ...]
    """The task's features, followed by the inputs of its PCA steps as `step:column`."""
    values: Matrix
    """One array per input. A category holds its declared code, or its index into `buckets`."""
    buckets: HashBuckets

    def __len__(self) -> int:
        return int(self.values.shape[1])

    def get_input(self, name: str) -> Float32Array:
        """Return a view of the values of the input `name`."""
        values: Float32Array = self.values[self.input_names.index(name)]
        return values


@dataclass(frozen=True)
class PreparedRows(PipelineInputs):
    """Pipeline inputs with the per-row data that training needs."""

    labels: BoolArray
    trainable: BoolArray
    """Whether each row is labelled and older than `label_delay`. Only then is its label valid."""
    fingerprints: Fingerprints
    """The hash of each row's columns and label; see `count_differing_rows`."""
    card_codes: NDArray[np.int32] | None = None
    """A code for each row's card, or -1 if it has none. It is set if `task.counts_cards`."""

    def take(self, is_selected: BoolArray) -> PreparedRows:
        """Return the rows where `is_selected` is true. History features are not recomputed."""
        return replace(
            self,
            values=self.values.compress(is_selected, axis=1),
            labels=self.labels[is_selected],
            trainable=self.trainable[is_selected],
            fingerprints=self.fingerprints[is_selected],
            card_codes=None if self.card_codes is None else self.card_codes[is_selected],
        )

    @property
    def training(self) -> PreparedRows:
        """The trainable rows."""
        return self if self.trainable.all() else self._trainable_subset

    @cached_property
    def _trainable_subset(self) -> PreparedRows:
        return self.take(self.trainable)


def prepare(
    task: Task,
    table: pl.DataFrame,
    history: pl.DataFrame | None = None,
    *,
    as_of: float | None = None,
    row_indices: Int64Array | None = None,
) -> PreparedRows:
    """Coerce a table to a task's schema and run the task's steps.

    A row with the id and the values of an earlier row gets that row's features, and history
    features count the two once.

    Args:
        task: The task.
        table: The rows to prepare.
        history: Additional rows that history features aggregate over. They are not in the result.
        as_of: The time, in seconds, up to which labels are complete. By default it is the end of
            the table's last day, without misdated rows.
        row_indices: If `table` is a partition, its rows' indices in the data set, for errors.

    Raises:
        InvalidInputError: The rows do not match the task, or the task lacks a key that it needs.
    """
    schema = task.model_copy(update={"id": None})  # No step reads the id, and it is slow to parse.
    coerced = coerce_table(schema, table)
    frame = table_frame = StepFrame.from_table(task, coerced, task.category_key)
    card_codes = frame.get_text(task.card or "").codes if task.counts_cards else None
    has_history_step = any(isinstance(step, HistoryStep) for step in task.steps)
    repeats = find_repeats(task, table, frame) if has_history_step else None
    if repeats:
        coerced = coerced[repeats.kept_rows]
        row_indices = repeats.kept_rows if row_indices is None else row_indices[repeats.kept_rows]
    distinct_count = coerced.height
    if history is not None:
        coerced = _append_history(schema, coerced, _coerce_history(task, schema, history))
    if repeats or history is not None:
        frame = StepFrame.from_table(task, coerced, task.category_key)
    frame.row_indices = row_indices
    runner = StepRunner(task)
    values, buckets = runner.run(frame, distinct_count)
    table_rows = slice(table.height)
    if repeats:
        values = values.take(repeats.kept_indices, axis=1)
        frame = table_frame  # A repeat keeps its own label.
    labels = frame.labels[table_rows] == 1
    label_fingerprints = compute_fingerprints([labels.astype(np.float32)], table.height)
    fingerprints = label_fingerprints ^ frame.fingerprints[table_rows]
    trainable = _find_trainable_rows(task, frame, as_of)[table_rows]
    return PreparedRows(
        runner.input_names, values, buckets, labels, trainable, fingerprints, card_codes
    )


def _coerce_history(task: Task, schema: Task, history: pl.DataFrame) -> pl.DataFrame:
    """Return `history` coerced to `schema`, without the rows that repeat an id of `task`."""
    coerced = coerce_table(schema, history, TableSource("The history"))
    repeats = task.id and find_repeats(task, history, StepFrame.from_table(task, coerced, None))
    return coerced[repeats.kept_rows] if repeats else coerced


def _append_history(task: Task, table: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
    """Return `table` followed by the rows of `history` that are not also in `table`."""
    combined = pl.concat([table, history], how="diagonal_relaxed")
    if not (task.time and table.height and (history[task.time] >= table[task.time].min()).any()):
        return combined
    frame = StepFrame.from_table(task, combined, None)
    keys = pl.DataFrame({"fingerprint": frame.fingerprints}).with_row_index()
    table_keys, history_keys = (
        part.with_columns(occurrence=pl.int_range(pl.len()).over("fingerprint"))
        for part in (keys[: table.height], keys[table.height :])
    )
    duplicates = table_keys.join(history_keys, ["fingerprint", "occurrence"])
    table_indices, history_indices = duplicates["index", "index_right"].to_numpy().T
    # Where the table's copy of a duplicate has no label, the history's copy replaces it.
    indices = np.arange(combined.height)
    is_unlabelled = np.isnan(frame.labels[table_indices])
    indices[table_indices] = np.where(is_unlabelled, history_indices, table_indices)
    return combined[np.delete(indices, history_indices)]


class StepRunner:
    """Runs a task's steps, with everything that is independent of the rows precomputed."""

    def __init__(self, task: Task) -> None:
        """Precompute the input names, category codes and hash keys of `task`."""
        projection_steps = [step for step in task.steps if isinstance(step, PcaStep)]
        component_names = {name for step in projection_steps for name in step.output_names}
        specs = [spec for spec in task.features if spec.name not in component_names]
        pca_input_names = [f"{step.name}:{name}" for step in projection_steps for name in step.of]
        self._feature_names = [spec.name for spec in specs]
        self.input_names = (*self._feature_names, *pca_input_names)
        self._steps = [(step, step.of if isinstance(step, PcaStep) else ()) for step in task.steps]
        self._categories = [
            (
                index,
                spec.name,
                {category: code for code, category in enumerate(spec.categories)},
                task.is_hashed(spec)
                and derive_subkey(task.category_key, f"category {normalize_name(spec.name)}"),
            )
            for index, spec in enumerate(specs)
            if task.kinds[spec.name] == "category"
        ]

    def run(
        self, frame: StepFrame, row_count: int, history_provider: HistoryProvider | None = None
    ) -> tuple[Matrix, HashBuckets]:
        """Run the steps, consuming the frame's feature columns.

        Args:
            frame: The source columns.
            row_count: The number of leading rows to return. Later rows only serve as history.
            history_provider: Replaces the history steps if earlier events are not in the frame.

        Returns:
            The `values` and `buckets` of a `PipelineInputs`.
        """
        pca_columns = []
        for step, pca_input_names in self._steps:
            if pca_input_names:
                pca_columns += [frame.columns[name] for name in pca_input_names]
            if history_provider and type(step) is HistoryStep:
                frame.columns |= history_provider(step, frame)
            else:
                run_step(step, frame)
        columns: list[Any] = [*map(frame.columns.pop, self._feature_names), *pca_columns]
        buckets = {}
        for index, name, declared_codes, hash_key in self._categories:
            column = columns[index]
            if hash_key:
                buckets[name] = (hash_strings(column.names, hash_key) % BUCKET_COUNT).view(np.int64)
            columns[index] = _build_code_table(declared_codes, column).take(column.codes)
        if row_count < frame.row_count:
            columns = [column[:row_count] for column in columns]
        with np.errstate(over="ignore"):
            values = np.concatenate(columns, dtype=np.float32).reshape(len(columns), row_count)
        np.minimum(values, _FLOAT32_MAX, out=values)
        np.maximum(values, -_FLOAT32_MAX, out=values)
        return values, buckets


def _build_code_table(declared_codes: dict[str, int], column: TextColumn) -> Float32Array:
    """Return a code per distinct value of `column`, then NaN, which the missing code -1 selects."""
    codes = [
        declared_codes.get(name, len(declared_codes)) if declared_codes else index
        for index, name in enumerate(column.names)
    ]
    return np.array([*codes, np.nan], np.float32)


def compute_label_status(task: Task, table: pl.DataFrame) -> tuple[BoolArray, BoolArray]:
    """Return the `labels` and `trainable` arrays of a coerced `table` without running the steps."""
    frame = _build_label_frame(task, table)
    return frame.labels == 1, _find_trainable_rows(task, frame, None)


def describe_misdated_rows(task: Task, table: pl.DataFrame) -> str | None:
    """Return a sentence that names the rows of a coerced `table` that are dated too late, if any.

    Such rows are never trainable.
    """
    if not task.time or not table.height:
        return None
    frame = _build_label_frame(task, table)
    end_time = _find_end_time(task, frame)
    has_late_time = frame.time > end_time
    rows = np.flatnonzero(has_late_time | (frame.label_times > end_time))
    if not len(rows):
        return None
    subject = f"column '{task.time}'" if has_late_time[rows[0]] else "its label"
    others = f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""
    return (
        f"Row {rows[0] + 1}{others} is set aside from training and evaluation: the time in "
        f"{subject} is in the future, or long after that of every other row."
    )


def _build_label_frame(task: Task, table: pl.DataFrame) -> StepFrame:
    """Return a frame with only the time and label columns of a coerced `table`."""
    columns = {task.time: task.columns[task.time]} if task.time else {}
    return StepFrame.from_table(task.model_copy(update={"columns": columns}), table, None)


def _find_end_time(task: Task, frame: StepFrame) -> float:
    """Return the time after which a transaction or a label of `frame` is misdated.

    With a `label_delay`, it is the end of the last day that has a plausible transaction or label.
    """
    is_timestamp = task.columns[task.time or ""] == "timestamp"
    limit = get_clock_limit() if is_timestamp else math.inf
    past_times = frame.time[frame.time <= limit]
    # Differential privacy requires that no row affects whether another is trained on. It excludes
    # `label_delay`, so only such a task may have a limit that depends on the rows.
    if not task.label_delay or not len(past_times):
        return limit
    last_time = find_last_regular_time(past_times)
    label_limit = min(limit, last_time + _MAX_LABEL_LAG_SECONDS)
    is_plausible = (frame.label_times <= label_limit) & (frame.time <= last_time)
    last_time = float(frame.label_times.max(initial=last_time, where=is_plausible))
    # Rounding up to a day gives banks whose exports end minutes apart the same cutoff.
    return (math.floor(last_time / SECONDS_PER_DAY) + 1) * SECONDS_PER_DAY


def _find_trainable_rows(task: Task, frame: StepFrame, as_of: float | None) -> BoolArray:
    is_trainable = ~np.isnan(frame.labels) | (task.unlabelled == "genuine")
    if not task.time or not frame.row_count:
        return is_trainable
    if as_of is None:
        as_of = _find_end_time(task, frame)
    # Recent frauds are excluded too: only quickly reported ones are labelled, a biased sample.
    is_trainable &= frame.time <= as_of - parse_duration(task.label_delay or "0s")
    return is_trainable & ~(frame.label_times > as_of)
