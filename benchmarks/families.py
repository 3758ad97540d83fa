"""Measure each family's quality with five banks, secure aggregation and the default settings.

    FEDLEDGER_DATA=DIRECTORY python -m benchmarks.families sparkov|sparkov-row|ulb [FAMILY...]

`sparkov` has the features of examples/sparkov.toml, and `sparkov-row` has eight features of the row
itself. Both partition the training file by card and evaluate on the test file. `ulb` uses the split
of the ANN and XGBoost paper. `--validation` evaluates on validation rows instead of the test rows,
so use it to choose settings.

Sparkov's rows come from Brandon Harris's generator; ULB's from Worldline and the ULB Machine
Learning Group.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import train_test_split

from benchmarks import inputs
from benchmarks.running import print_table
from fedledger.cli.options import parse_settings
from fedledger_node.data.reading import read_table
from fedledger_node.data.splits import partition_table, split_by_time
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.features.task import Task
from fedledger_node.learning.families import FAMILIES
from fedledger_node.model.file import Model
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from tests.node.learning.banks import run_visible
from tests.support.banks import run_banks

BANK_COUNT = 5
CATEGORY_KEY = "0" * 64


class FederatedSplit(NamedTuple):
    """A task, each bank's training rows, and the test or validation rows of all banks."""

    task: Task
    bank_rows: list[PreparedRows]
    evaluation_rows: PreparedRows


def load_sparkov_split(task_file: Path, use_validation: bool) -> FederatedSplit:
    """Partition Sparkov by card. `use_validation` evaluates on the last 20% of training rows."""
    task = Task.load(task_file).with_key(CATEGORY_KEY)
    training = read_table(inputs.get_public_data_path("sparkov_train.parquet"), schema=task)
    if use_validation:
        training, evaluation = split_by_time(task, training, 0.2)
    else:
        evaluation = read_table(inputs.get_public_data_path("sparkov_test.parquet"), schema=task)
    bank_rows = [prepare(task, table) for table in partition_table(training, BANK_COUNT, task.card)]
    return FederatedSplit(task, bank_rows, prepare(task, evaluation, training))


def load_ulb_tables() -> tuple[Task, pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return ULB's task, and the ANN and XGBoost paper's training, validation and test rows."""
    task = Task.load(inputs.EXAMPLES_DIRECTORY / "ulb.toml").with_key(CATEGORY_KEY)
    table = read_table(inputs.get_public_data_path("ulb.parquet"), schema=task)
    remaining, test = train_test_split(np.arange(table.height), test_size=0.3, random_state=42)
    training, validation = train_test_split(remaining, test_size=0.2, random_state=42)
    return task, table[training], table[validation], table[test]


def load_ulb_split(use_validation: bool) -> FederatedSplit:
    """Partition ULB's training rows. `use_validation` evaluates on the validation rows."""
    task, training, validation, test = load_ulb_tables()
    bank_rows = [prepare(task, table) for table in partition_table(training, BANK_COUNT)]
    return FederatedSplit(task, bank_rows, prepare(task, validation if use_validation else test))


def train_federated(
    plan: Plan, task: Task, bank_rows: list[PreparedRows], initial_model: Model | None = None
) -> Model:
    """Train with one thread per bank, over secure aggregation unless the plan reveals updates.

    Args:
        plan: The family, the mode and the parameters.
        task: The task that prepared the rows.
        bank_rows: Each bank's training rows. A single bank trains alone.
        initial_model: In averaged mode, the model from which training continues.

    Returns:
        The first bank's copy of the model.
    """
    run_program = run_visible if plan.updates_visible else run_banks
    return run_program(
        lambda rows, federation: train_model(plan, task, rows, federation, start=initial_model),
        bank_rows,
        plan.params.blur,
    )[0]


def evaluate_plan(plan: Plan, split: FederatedSplit) -> list[str]:
    """Train `plan` on `split`, and return its table row."""
    start_time = time.process_time()
    model = train_federated(plan, split.task, split.bank_rows)
    cpu_seconds = time.process_time() - start_time
    labels = split.evaluation_rows.labels
    scores = inputs.compute_scores(model, split.evaluation_rows)
    return [
        plan.family,
        f"{average_precision_score(labels, scores):.3f}",
        f"{f1_score(labels, scores > 0.5):.3f}",
        f"{cpu_seconds:.0f}",
    ]


def main() -> None:
    """Evaluate the families named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", choices=["sparkov", "sparkov-row", "ulb"])
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--mode", default="joint")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--validation", action="store_true")
    options = parser.parse_args()
    plans = [
        Plan.create(family, options.mode, parse_settings(options.set))
        for family in options.families
    ]
    if options.data == "ulb":
        split = load_ulb_split(options.validation)
    elif options.data == "sparkov":
        split = load_sparkov_split(inputs.SPARKOV_HISTORY_TASK_FILE, options.validation)
    else:
        split = load_sparkov_split(inputs.SPARKOV_ROW_TASK_FILE, options.validation)
    header = ["family", "average precision", "F1 at 0.5", "CPU seconds"]
    print_table(header, (evaluate_plan(plan, split) for plan in plans))


if __name__ == "__main__":
    main()
