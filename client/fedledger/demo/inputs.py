"""The demo's input rows: read or simulated, split by time, and partitioned among the banks."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from fedledger.demo.simulator import simulate
from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.reading import read_table
from fedledger_node.data.schema import normalize_name
from fedledger_node.data.splits import partition_table, split_by_time
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.features.task import Task
from fedledger_node.features.task_inference import infer_task
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import InvalidInputError


@dataclass(frozen=True)
class DemoSource:
    """The files and column names that the user gave, named after the demo's options.

    If `files` is empty, transactions are simulated.
    """

    files: list[Path]
    test: Path | None = None
    label: str | None = None
    time: str | None = None
    card: str | None = None
    task: Path | None = None
    mapping: Path | None = None


@dataclass(frozen=True)
class DemoInputs:
    """The data that a demo run trains and tests on.

    Attributes:
        task: The task, including its category key.
        banks: Each bank's training rows.
        bank_tests: Each bank's test rows.
        notes: Messages for the user about how the inputs were derived.
    """

    task: Task
    banks: list[pl.DataFrame]
    bank_tests: list[pl.DataFrame]
    notes: list[str]

    @property
    def test(self) -> pl.DataFrame:
        """The test rows of all banks."""
        return pl.concat(self.bank_tests)

    def prepare_test_rows(self) -> list[PreparedRows]:
        """Return each bank's labelled test rows, with history features from its own rows only."""
        return [
            prepare(self.task, test, training).take(test[self.task.label].is_not_null().to_numpy())
            for training, test in zip(self.banks, self.bank_tests, strict=True)
            if test.height
        ]


def load_demo_inputs(source: DemoSource, bank_count: int) -> DemoInputs:
    """Read or simulate the rows, split off the test rows, and partition the rest.

    Args:
        source: The input files and column names.
        bank_count: The number of partitions.

    Returns:
        The task, and each bank's training and test rows.

    Raises:
        InvalidInputError: A column option contradicts the task file, the training or test rows lack
            a class, or a bank would get no rows.
    """
    if not source.files:
        simulation = simulate(bank_count)
        note = "No --data was given, so these card transactions are simulated."
        task = simulation.task.with_key(_derive_category_key(pl.Series([0])))
        return DemoInputs(task, simulation.banks, simulation.later, [note])

    mapping = Mapping.load(source.mapping) if source.mapping else None
    if source.task:
        task = Task.load(source.task)
        notes = []
        _check_options_match_task(task, source)
        table = read_table(source.files, mapping, schema=task)
    else:
        raw_table = read_table(source.files, mapping)
        task, inference_notes = infer_task(raw_table, source.label or "", source.time, source.card)
        task = task.model_copy(update={"category_key": None})
        notes = list(map(str, inference_notes))
        table = coerce_table(task, raw_table)
    _require_labels(task, table, "training rows")
    task = task.with_key(task.category_key or _derive_category_key(table[task.label]))

    if source.test:
        test = read_table(source.test, mapping, schema=task)
    else:
        table, test = _split_train_test(task, table, notes)
    _require_labels(task, test, "test rows")
    parts = partition_table(table, bank_count, task.card)
    if not all(part.height for part in parts):
        raise InvalidInputError(
            f"There are too few {'cards' if task.card else 'rows'} for each of {bank_count} banks "
            "to get some.",
            "Use fewer --banks.",
        )
    return DemoInputs(task, parts, partition_table(test, bank_count, task.card), notes)


def _split_train_test(
    task: Task, table: pl.DataFrame, notes: list[str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split off the last 30% of the rows by time as the test rows.

    If either part would lack a class, split each class separately and append a message to `notes`.
    """
    parts = split_by_time(task, table)
    if all(_has_both_classes(task, part) for part in parts):
        return parts
    notes.append(
        "The first 70% or the last 30% hold one class only, so each class is split separately."
    )
    train_parts, test_parts = zip(
        *(split_by_time(task, class_rows) for class_rows in table.partition_by(task.label)),
        strict=True,
    )
    return pl.concat(train_parts), pl.concat(test_parts)


def _has_both_classes(task: Task, table: pl.DataFrame) -> bool:
    return table[task.label].drop_nulls().n_unique() == 2


def _derive_category_key(labels: pl.Series) -> str:
    """Hash `labels` into a category key.

    The same rows then give the same key and model, and nobody without the labels can guess the key.
    """
    return compute_sha256(labels.cast(pl.Int8).fill_null(-1).to_numpy().tobytes())


def _check_options_match_task(task: Task, source: DemoSource) -> None:
    for role in ("label", "time", "card"):
        option_column = getattr(source, role)
        task_column = getattr(task, role)
        if option_column and normalize_name(option_column) != normalize_name(task_column or ""):
            raise InvalidInputError(
                f"--{role} is {option_column!r}, but the task's {role} is {task_column!r}.",
                f"Omit --{role}, or change the task file.",
            )


def _require_labels(task: Task, table: pl.DataFrame, description: str) -> None:
    if task.label not in table.columns:
        raise InvalidInputError(f"The {description} have no label column {task.label!r}.")
    if not _has_both_classes(task, table):
        raise InvalidInputError(
            f"The {description} need both frauds and legitimate rows in {task.label!r}."
        )
