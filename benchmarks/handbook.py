"""Run the Fraud Detection Handbook's protocol with five banks and secure aggregation.

    python -m benchmarks.handbook handbook.parquet [--validation]

The protocol trains on one week, skips one week of label delay, and tests on the following week. The
test rows exclude cards that are already known to be compromised. Each bank derives history features
from its own rows only. The data is by Le Borgne, Siblini, Lebichot and Bontempi (2022).
"""

import argparse
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score

from benchmarks.inputs import EXAMPLES_DIRECTORY
from fedledger_node.data.reading import read_table
from fedledger_node.data.splits import partition_table
from fedledger_node.features.fitting import fit_pipeline
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.features.task import Task
from fedledger_node.features.training import sample_training_rows
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.family import ignore_progress
from fedledger_node.learning.trees.boosting import BoostingParams, fit_boosted_trees
from tests.support.banks import run_banks

TRAINING_START = date(2018, 7, 25)
WEEK = timedelta(7)


def add_split_columns(table: pl.DataFrame, training_start: date) -> pl.DataFrame:
    """Add the column `day` and the masks `train` and `test`, and drop rows after the test week."""
    day = pl.col("day")
    table = table.with_columns(day=pl.col("TX_DATETIME").dt.date())
    is_recent_fraud = (pl.col("TX_FRAUD") == 1) & (day >= training_start)
    first_fraud_day = day.filter(is_recent_fraud).min().over("CUSTOMER_ID")
    is_known_compromised = (first_fraud_day + WEEK < day).fill_null(False)
    return table.filter(day < training_start + 3 * WEEK).with_columns(
        train=day.is_between(training_start, training_start + WEEK, closed="left"),
        test=(day >= training_start + 2 * WEEK) & ~is_known_compromised,
    )


def train_and_score(task: Task, bank_tables: list[pl.DataFrame]) -> pl.DataFrame:
    """Train boosted trees jointly, and return the test rows with their own bank's `score`."""
    params = BoostingParams()

    def run_bank(
        bank_input: tuple[pl.DataFrame, PreparedRows], federation: Federation
    ) -> pl.DataFrame:
        table, prepared = bank_input
        training_rows = prepared.take(table["train"].to_numpy())
        pipeline = fit_pipeline(task, training_rows, federation)
        sampled_rows = sample_training_rows(pipeline, training_rows, federation).rows
        predictor = fit_boosted_trees(sampled_rows, params, federation, ignore_progress)
        test_features = pipeline.transform(prepared.take(table["test"].to_numpy()))
        return table.filter("test").with_columns(score=predictor.scores(test_features))

    bank_inputs = [(table, prepare(task, table)) for table in bank_tables]
    return pl.concat(run_banks(run_bank, bank_inputs, params.blur))


def compute_card_precision(scored_rows: pl.DataFrame, daily_alerts: int = 100) -> float:
    """Return the mean daily fraction of compromised cards among the top `daily_alerts` cards.

    A card that was detected on one day is excluded from the following days.
    """
    detected_cards: list[int] = []
    daily_precisions = []
    for day_rows in scored_rows.sort("day").partition_by("day"):
        cards = day_rows.group_by("CUSTOMER_ID").agg(pl.max("score", "TX_FRAUD"))
        candidates = cards.filter(~pl.col("CUSTOMER_ID").is_in(detected_cards))
        alerts = candidates.sort("score", "CUSTOMER_ID", descending=True).head(daily_alerts)
        true_positives = alerts.filter(TX_FRAUD=1)["CUSTOMER_ID"].to_list()
        detected_cards += true_positives
        daily_precisions.append(len(true_positives) / daily_alerts)
    return float(np.mean(daily_precisions))


def main() -> None:
    """Evaluate two partitionings and the pooled rows."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--task", type=Path, default=EXAMPLES_DIRECTORY / "handbook.toml")
    parser.add_argument(
        "--validation", action="store_true", help="Start two weeks earlier, to skip the test week."
    )
    options = parser.parse_args()
    task = Task.load(options.task).with_key()
    training_start = TRAINING_START - 2 * WEEK if options.validation else TRAINING_START
    table = add_split_columns(read_table(options.file), training_start)
    test_table = table.filter("test")
    print(f"{test_table.height:,} test rows, {test_table['TX_FRAUD'].sum()} frauds")
    print(f"{'':24}average precision   card precision at 100")
    for setup, bank_count, partition_column in [
        ("five banks, by terminal", 5, "TERMINAL_ID"),
        ("five banks, by card", 5, "CUSTOMER_ID"),
        ("pooled", 1, None),
    ]:
        scored_rows = train_and_score(task, partition_table(table, bank_count, partition_column))
        average_precision = average_precision_score(scored_rows["TX_FRAUD"], scored_rows["score"])
        print(f"{setup:24}{average_precision:17.3f}{compute_card_precision(scored_rows):24.3f}")


if __name__ == "__main__":
    main()
