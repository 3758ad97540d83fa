"""Import of minimal XGBoost files whose trees have one split, so that each score is known."""

import json
import math

import polars as pl
import pytest

from fedledger_node.features.task import Task
from fedledger_node.model.file import Model
from fedledger_node.model.from_xgboost import import_xgboost
from fedledger_registry.errors import InvalidInputError, NotFoundError

STUMP = {
    "left_children": [1, -1, -1],
    "right_children": [2, -1, -1],
    "split_indices": [0, 0, 0],
    "split_conditions": [10.0, -1.0, 1.0],
    "split_type": [0, 0, 0],
    "default_left": [1, 0, 0],
    "sum_hessian": [2.0, 1.0, 1.0],
    "tree_param": {"size_leaf_vector": "1"},
    "categories": [],
    "categories_nodes": [],
    "categories_segments": [],
    "categories_sizes": [],
}
CATEGORICAL_STUMP = STUMP | {
    "split_type": [1, 0, 0],
    "categories": [1],
    "categories_nodes": [0],
    "categories_segments": [0],
    "categories_sizes": [1],
}


def import_stumps(
    tree=STUMP,
    objective="binary:logistic",
    label="y",
    names=(),
    codes=(),
    version=(3, 1, 0),
    **attributes,
):
    """Import a model with two copies of `tree`. With `names`, its one feature is categorical."""
    model = {"trees": [tree] * 2, "tree_info": [0, 0], "iteration_indptr": [0, 1, 2]}
    learner = {
        "attributes": attributes,
        "feature_names": [],
        "objective": {"name": objective},
        "learner_model_param": {
            "num_feature": "1",
            "num_class": "0",
            "num_target": "1",
            "base_score": "[5E-1]",
        },
        "gradient_booster": {
            "name": "gbtree",
            "model": model | {"cats": {"enc": [{"values": codes}]}},
        },
    }
    columns = {"x": "category" if names else "number"}
    task = Task(label=label, columns=columns, features=[{"name": "x", "categories": names}])
    return import_xgboost(
        json.dumps({"learner": learner, "version": version}).encode(), task.with_key("1" * 64)
    )


def compute_margins(model, values):
    return [math.log(score / (1 - score)) for score in model.scores(pl.DataFrame({"x": values}))]


@pytest.mark.parametrize(("attributes", "trees"), [({}, 2), ({"best_iteration": "0"}, 1)])
def test_trees_after_best_iteration_are_dropped(attributes, trees):
    assert compute_margins(import_stumps(**attributes), [5, 15]) == pytest.approx(
        [-trees, trees], abs=1e-5
    )


def test_numeric_categories_must_match_model_order():
    model = import_stumps(CATEGORICAL_STUMP, names=["5411", "5812"], codes=[5411, 5812])
    assert compute_margins(model, [5411, 5812]) == pytest.approx([-2, 2], abs=1e-5)
    with pytest.raises(InvalidInputError, match="categories of 'x' differ"):
        import_stumps(CATEGORICAL_STUMP, names=["5812", "5411"], codes=[5411, 5812])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "reg:squarederror"}, "no probability of fraud"),
        ({"version": (1, 6, 2)}, "XGBoost 1.6 wrote this model"),
        ({"best_iteration": "2"}, "best_iteration=2, but 2 iterations"),
        ({"tree": STUMP | {"split_type": [2, 0, 0]}}, "split type"),
        ({"tree": STUMP | {"split_indices": [-1, 0, 0]}}, "feature index"),
        ({"tree": CATEGORICAL_STUMP | {"categories_sizes": [2**40]}}, "inconsistent category"),
        ({"tree": STUMP | {"sum_hessian": [2.0]}}, "unequal lengths"),
        ({"tree": STUMP | {"right_children": [3, -1, -1]}}, "child index that is out of range"),
        ({"tree": CATEGORICAL_STUMP}, "categorical split on a numeric feature"),
    ],
)
def test_unsupported_or_malformed_model_is_rejected(changes, message):
    with pytest.raises(InvalidInputError, match=message):
        import_stumps(**changes)


@pytest.mark.parametrize(
    ("labels", "message"), [("y", "from 2 to 16"), ("y" * 17, "from 2 to 16"), ("yz", "their task")]
)
def test_ensemble_requires_2_to_16_models_of_one_task(labels, message):
    with pytest.raises(InvalidInputError, match=message):
        Model.create_ensemble([import_stumps(label=label) for label in labels])


def test_missing_model_file_error_names_path(tmp_path):
    with pytest.raises(NotFoundError, match=r"no model file at .*absent"):
        Model.load(tmp_path / "absent")
