"""Private trees with few frauds and many strong features, where each tree has one feature."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score

from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Alone
from fedledger_node.model.file import Model
from fedledger_node.training.plan import Plan
from fedledger_node.training.private import train_private_model
from tests.support.banks import run_banks
from tests.support.privacy import check_total_cost, make_mechanism, measure_privacy_costs

NUMERIC_COLUMNS = [f"x{i}" for i in range(18)]
CATEGORIES = list("abcde")
TASK = Task.model_validate(
    {
        "format": 1,
        "label": "fraud",
        "columns": dict.fromkeys(NUMERIC_COLUMNS, "number") | {"kind": "category"},
        "features": [*NUMERIC_COLUMNS, {"name": "kind", "categories": CATEGORIES}],
    }
)


def make_table(seed, row_count=30_000):
    """Return rows in which each of three fraud schemes shifts four features of its own.

    A tenth of the values of the first two features is missing.
    """
    rng = np.random.default_rng(seed)
    fraud = rng.random(row_count) < 0.012
    scheme = rng.integers(0, 3, row_count)
    values = rng.normal(size=(len(NUMERIC_COLUMNS), row_count))
    values += 2.5 * fraud * (np.arange(len(NUMERIC_COLUMNS))[:, None] // 4 == scheme)
    values[:2][rng.random((2, row_count)) < 0.1] = np.nan
    kind = np.where(fraud & (scheme == 0), "c", rng.choice([*CATEGORIES, None], row_count)).tolist()
    return pl.DataFrame(
        dict(zip(NUMERIC_COLUMNS, values, strict=True)) | {"kind": kind, "fraud": fraud}
    )


TABLE = make_table(0)
TEST_ROWS = make_table(1)


def train_model(family="boosted_trees", **parameters):
    plan = Plan.create(family, "joint", parameters, budget=1)
    model = train_private_model(plan, TASK, prepare(TASK, TABLE), make_mechanism(Alone(), 3))
    return Model.from_bytes(model.to_bytes())


def test_univariate_trees_beat_table_trees_and_are_calibrated():
    univariate, on_table = (train_model(depth=depth).scores(TEST_ROWS) for depth in (None, 2))
    precisions = [
        average_precision_score(TEST_ROWS["fraud"], scores) for scores in (univariate, on_table)
    ]
    assert precisions[0] > precisions[1] + 0.1
    assert univariate.sum() == pytest.approx(TEST_ROWS["fraud"].sum(), rel=0.3)


def test_univariate_trees_match_additive_model():
    trees = train_model(features=19)
    linear = train_model("logistic_regression", features=19)
    assert len(trees.predictor.roots) == 19 and len(train_model(trees=7).predictor.roots) == 7
    for rows in (TEST_ROWS, TEST_ROWS.head(3)):
        assert trees.scores(rows) == pytest.approx(linear.scores(rows), rel=1e-4)


def test_univariate_forest_beats_table_forest():
    univariate, on_table = (train_model("random_forest", trees=30, depth=depth) for depth in (8, 3))
    precisions = [
        average_precision_score(TEST_ROWS["fraud"], model.scores(TEST_ROWS))
        for model in (univariate, on_table)
    ]
    assert precisions[0] > precisions[1] + 0.1 and len(univariate.predictor.roots) == 30


def test_univariate_trees_are_identical_at_all_banks():
    def train(bank_index, federation):
        plan = Plan.create("boosted_trees", "joint", {}, budget=1)
        rows = prepare(TASK, TABLE[bank_index::3])
        return train_private_model(plan, TASK, rows, make_mechanism(federation, 4, bank_index))

    models = run_banks(train, range(3))
    assert len({model.to_bytes() for model in models}) == 1
    assert len(models[0].predictor.roots) == 16


@pytest.mark.parametrize(
    ("family", "fraud", "release_count"),
    [("boosted_trees", True, 5), ("boosted_trees", False, 5), ("random_forest", True, 4)],
)
def test_univariate_cost_of_one_transaction_is_within_charge(family, fraud, release_count):
    added = TABLE.filter("fraud").head(1).with_columns(fraud=fraud, x5=1e30)
    plan = Plan.create(family, "joint", {}, budget=1)
    costs = measure_privacy_costs(plan, TASK, [TABLE, pl.concat([TABLE, added])], epsilon=3)
    assert len(costs) == release_count and check_total_cost(costs) > 0.8
