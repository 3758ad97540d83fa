"""Averaged mode under a task that undersamples the legitimate rows."""

import polars as pl
import pytest

from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from tests.node.learning.banks import run_visible
from tests.support.rows import make_rows

TASK = Task.from_toml("""
format = 1
label = "fraud"
features = ["amount", "noise"]
columns = { amount = "number", noise = "number" }
sampling = { method = "random", ratio = 2 }
""")


def make_table(row_count, seed):
    rows = make_rows(row_count, seed)
    return pl.DataFrame({"amount": rows.values[0], "noise": rows.values[3], "fraud": rows.labels})


BANKS = [prepare(TASK, make_table(row_count, row_count)) for row_count in (12_000, 2000, 1500)]
TEST_ROWS = make_table(5000, 1)


@pytest.mark.parametrize(
    "family, parameters",
    [
        ("boosted_trees", {"trees": 5, "depth": 2}),
        ("random_forest", {"trees": 3, "depth": 3}),
        ("logistic_regression", {"proximal": 1}),
        ("knn", {"prototypes": 8}),
    ],
)
def test_each_version_is_calibrated_to_unsampled_fraud_rate(family, parameters):
    plan = Plan.create(family, "averaged", parameters)
    model = None
    for _ in range(3):
        model = run_visible(
            lambda bank_rows, federation, start=model: train_model(
                plan, TASK, bank_rows, federation, start=start
            ),
            BANKS,
        )[0]
        assert model.scores(TEST_ROWS).mean() == pytest.approx(TEST_ROWS["fraud"].mean(), rel=0.2)


def test_merged_forest_of_unequal_banks_scores_certain_fraud_high():
    def make_separable(rows):
        return rows.with_columns(fraud=pl.col("noise") > 2)

    banks = [
        prepare(TASK, make_separable(make_table(row_count, row_count)))
        for row_count in (30_000, 5000, 4000)
    ]
    plan = Plan.create("random_forest", "averaged", {"trees": 3, "depth": 3})
    model = run_visible(
        lambda bank_rows, federation: train_model(plan, TASK, bank_rows, federation), banks
    )[0]
    assert model.scores(make_separable(TEST_ROWS)).max() > 0.9
