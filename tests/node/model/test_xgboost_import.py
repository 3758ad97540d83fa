"""Import of models that XGBoost trained."""

import json
import pickle

import numpy as np
import polars as pl
import pytest
import xgboost

from fedledger_node.features.task import Task
from fedledger_node.model.file import Model
from fedledger_node.model.from_xgboost import import_xgboost
from fedledger_registry.errors import InvalidInputError
from tests.support.rows import make_rows

ROWS = make_rows(2000)
SHOPS = [f"shop {code}" for code in range(12, 0, -1)]
TABLE = pl.DataFrame(
    {
        "amount": ROWS.values[0],
        "nullable": pl.Series(ROWS.values[1], nan_to_null=True),
        "shop": pl.Series(SHOPS, dtype=pl.Enum(SHOPS)).gather(ROWS.values[2].astype(int)),
    }
)


def make_task(shop=None, numeric_features=("nullable", "amount")):
    columns = {"amount": "number", "nullable": "number", "shop": "category"}
    features = [*numeric_features, shop or {"name": "shop", "categories": SHOPS}]
    return Task.model_validate(
        {"label": "fraud", "columns": columns, "features": features}
    ).with_key()


@pytest.fixture(scope="module")
def booster():
    matrix = xgboost.DMatrix(TABLE.to_pandas(), ROWS.labels, enable_categorical=True)
    settings = {"objective": "binary:logistic", "nthread": 1, "grow_policy": "lossguide"}
    return xgboost.train(settings, matrix, 20)


def test_imported_model_scores_match_xgboost(booster):
    model = Model.from_bytes(import_xgboost(booster.save_raw("json"), make_task()).to_bytes())
    assert np.abs(model.scores(TABLE) - booster.inplace_predict(TABLE.to_pandas())).max() < 1e-6


@pytest.mark.parametrize(
    "mismatched_task, message",
    [
        (make_task({"name": "shop", "categories": sorted(SHOPS)}), "categories of 'shop' differ"),
        (make_task("shop"), "would have to be fitted"),
        (make_task(numeric_features=["amount"]), "takes 3 features"),
    ],
)
def test_task_that_mismatches_model_inputs_is_rejected(booster, mismatched_task, message):
    with pytest.raises(InvalidInputError, match=message):
        import_xgboost(booster.save_raw("json"), mismatched_task)


def test_other_formats_and_cyclic_trees_are_rejected(booster):
    cyclic = json.loads(booster.save_raw("json"))
    cyclic["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][0] = 0
    for content in (
        pickle.dumps(booster),
        b"[]",
        json.dumps(cyclic).encode(),
    ):
        with pytest.raises(InvalidInputError):
            import_xgboost(content, make_task())


@pytest.mark.parametrize(
    "field, change, message",
    [
        ("left_children", lambda children: [len(children), *children[1:]], "out of range"),
        ("right_children", lambda children: [-1, *children[1:]], "out of range"),
        ("left_children", lambda children: [0, *children[1:]], "a cycle"),
        ("sum_hessian", lambda values: values[1:], "unequal lengths"),
    ],
)
def test_tree_with_invalid_children_or_lengths_is_rejected(booster, field, change, message):
    document = json.loads(booster.save_raw("json"))
    tree = document["learner"]["gradient_booster"]["model"]["trees"][0]
    tree[field] = change(tree[field])
    with pytest.raises(InvalidInputError, match=message):
        import_xgboost(json.dumps(document).encode(), make_task())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings, message",
    [
        ({"booster": "gblinear"}, "booster 'gblinear'"),
        ({"objective": "binary:hinge"}, "'binary:hinge' with 1 output"),
        ({"objective": "multi:softprob", "num_class": 3}, "3 output"),
        (
            {"objective": "multi:softprob", "num_class": 2, "multi_strategy": "multi_output_tree"},
            "leaves hold vectors",
        ),
    ],
)
def test_model_without_a_probability_from_scalar_trees_is_rejected(settings, message):
    matrix = xgboost.DMatrix(ROWS.values.T[:, :3], ROWS.labels)
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1} | settings, matrix, 1)
    with pytest.raises(InvalidInputError, match=message):
        import_xgboost(booster.save_raw("json"), make_task())


def test_exact_trees_with_thousands_of_thresholds_score_as_xgboost():
    rng = np.random.default_rng(0)
    amounts = rng.normal(size=(20_000, 1)).astype(np.float32)
    amounts[::10] = np.nan
    settings = {"objective": "binary:logistic", "tree_method": "exact", "nthread": 1}
    settings |= {"max_depth": 60, "min_child_weight": 0, "subsample": 0.5}
    booster = xgboost.train(settings, xgboost.DMatrix(amounts, rng.random(20_000) < 0.5), 6)
    task = Task(label="fraud", columns={"amount": "number"}, features=["amount"]).with_key()
    model = import_xgboost(booster.save_raw("ubj"), task)
    assert len(np.unique(model.predictor.threshold)) > 5000
    scores = model.predictor.scores(np.ascontiguousarray(amounts.T))
    assert np.abs(scores - booster.inplace_predict(amounts)).max() < 1e-6
