"""The data sets that the benchmarks share, as inputs for `fedledger demo` and for the peers."""

import os
import sys
from pathlib import Path

import numpy as np
import polars as pl

from fedledger.demo.inputs import DemoSource
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.features.task import Task
from fedledger_node.model.file import Model

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
SPARKOV_HISTORY_TASK_FILE = EXAMPLES_DIRECTORY / "sparkov.toml"
SPARKOV_ROW_TASK_FILE = Path(__file__).parent / "tasks" / "sparkov_rows.toml"


def get_public_data_path(file_name: str) -> Path:
    """Return the path of `file_name` in `FEDLEDGER_DATA`, or exit if the file is missing."""
    path = Path(os.environ.get("FEDLEDGER_DATA", "data")) / file_name
    if not path.is_file():
        sys.exit(f"{path} does not exist. Set FEDLEDGER_DATA to the directory with {file_name}.")
    return path.resolve()


def get_sparkov_source(task_file: Path = SPARKOV_ROW_TASK_FILE) -> DemoSource:
    """Return Sparkov's training and test files, with the task in `task_file`."""
    return DemoSource(
        [get_public_data_path("sparkov_train.parquet")],
        get_public_data_path("sparkov_test.parquet"),
        task=task_file,
    )


def get_ulb_source() -> DemoSource:
    """Return the ULB file, which the demo splits by time."""
    return DemoSource([get_public_data_path("ulb.parquet")], label="Class", time="Time")


def generate_numeric_source(
    directory: Path,
    row_count: int = 10**6,
    column_count: int = 30,
    missing_fraction: float = 0,
    seed: int = 0,
) -> DemoSource:
    """Write a synthetic numeric data set in which one row in 200 is a fraud.

    Args:
        directory: The directory for the training and test files.
        row_count: The number of training rows. The test file has a fifth as many.
        column_count: The number of feature columns, half of which are informative.
        missing_fraction: The probability that a value is missing.
        seed: The random seed.

    Returns:
        The two files and the name of their label column.
    """
    from sklearn.datasets import make_classification

    values, labels = make_classification(
        row_count * 6 // 5,
        column_count,
        n_informative=column_count // 2,
        weights=[0.995],
        flip_y=0,
        random_state=seed,
    )
    values[np.random.default_rng(seed).random(values.shape) < missing_fraction] = np.nan
    table = pl.DataFrame(values.astype(np.float32)).fill_nan(None).with_columns(fraud=labels)
    return _write_train_test_files(table, row_count, directory)


def generate_categorical_source(directory: Path, row_count: int = 500_000) -> DemoSource:
    """Write a synthetic data set of `row_count` training rows to `directory`.

    It has four numeric columns, and twelve categorical columns of 20 to 100 categories. Each
    category has its own effect on the log-odds of fraud.
    """
    rng = np.random.default_rng(0)
    total_rows = row_count * 6 // 5
    columns = {f"number_{i}": rng.normal(size=total_rows).astype(np.float32) for i in range(4)}
    log_odds = columns["number_0"] * columns["number_1"] / 2 + columns["number_2"]
    for i, category_count in enumerate(np.linspace(20, 100, 12, dtype=int)):
        codes = (rng.random(total_rows) ** 2 * category_count).astype(int)
        columns[f"kind_{i}"] = np.array([f"k{code}" for code in range(category_count)])[codes]
        log_odds = log_odds + rng.normal(0, 2 / (1 + i), category_count)[codes]
    labels = log_odds + rng.logistic(size=total_rows) > np.quantile(log_odds, 0.995) + 1
    table = pl.DataFrame(columns).with_columns(fraud=labels)
    return _write_train_test_files(table, row_count, directory)


def _write_train_test_files(table: pl.DataFrame, train_rows: int, directory: Path) -> DemoSource:
    train_file = directory / "train.parquet"
    test_file = directory / "test.parquet"
    table[:train_rows].write_parquet(train_file)
    table[train_rows:].write_parquet(test_file)
    return DemoSource([train_file], test_file, label="fraud")


def write_peer_arrays(
    task: Task, bank_tables: list[pl.DataFrame], model: Model, directory: Path
) -> None:
    """Write each bank's feature matrix and labels, so that a peer trains on the same features.

    Args:
        task: The task that prepares the rows.
        bank_tables: Each bank's raw rows.
        model: The model whose pipeline computes the features.
        directory: The directory for the files `bank-N.npz`.
    """
    for bank_index, table in enumerate(bank_tables):
        prepared = prepare(task, table)
        values = np.ascontiguousarray(model.pipeline.transform(prepared).T)
        np.savez(directory / f"bank-{bank_index}.npz", values=values, labels=prepared.labels)


def compute_scores(model: Model, rows: PreparedRows) -> np.ndarray:
    """Return the fraud score that `model` gives each of the `rows`."""
    return model.predictor.scores(model.pipeline.transform(rows))


def to_demo_arguments(source: DemoSource) -> list[str]:
    """Return the options of `fedledger demo` that select `source`."""
    options = {name: value for name, value in vars(source).items() if value and name != "files"}
    return [
        *(f"--data={file}" for file in source.files),
        *(f"--{name}={value}" for name, value in options.items()),
    ]
