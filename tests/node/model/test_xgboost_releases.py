"""Imports of models that real XGBoost releases trained, with each booster and tree method."""

import json
import tarfile
from contextlib import suppress
from functools import cache

import numpy as np
import polars as pl
import pytest

from fedledger_node.features.task import Task
from fedledger_node.model.file import Model
from fedledger_node.model.from_xgboost import import_xgboost
from fedledger_registry.errors import InvalidInputError
from tests.node.model.xgboost_models import ARCHIVE_DIRECTORY, SHOPS, build_files

SLOW_RELEASES = ["2.0.3", "3.0.5", "3.1.3", "3.2.0", "installed"]
RELEASES = [
    "1.7.6",
    "2.1.4",
    "3.5.1",
    *(pytest.param(release, marks=pytest.mark.slow) for release in SLOW_RELEASES),
]


def make_task(shops):
    return Task(
        label="fraud",
        columns={"amount": "number", "nullable": "number", "shop": "category"},
        features=[{"name": "shop", "categories": shops}, "amount", "nullable"],
    ).with_key()


TASK = make_task(SHOPS)


@cache
def load_files(release):
    if release == "installed":
        return build_files()
    with tarfile.open(ARCHIVE_DIRECTORY / f"{release}.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


@pytest.mark.parametrize("release", RELEASES)
def test_imported_models_score_as_their_xgboost_release(release):
    files = load_files(release)
    rows = pl.read_csv(files["rows.csv"])
    errors = {}
    for name, expected_margins in json.loads(files["margins.json"]).items():
        model = Model.from_bytes(import_xgboost(files[name], TASK).to_bytes())
        margins = model.predictor.sum_leaves(model.compute_features(rows))
        errors[name] = np.abs(margins - expected_margins).max()
    assert len(errors) > 50
    assert {name: error for name, error in errors.items() if not error < 1e-5} == {}


def test_fixtures_have_dropout_weights_and_deleted_nodes():
    files = load_files("1.7.6")
    assert min(json.loads(files["dart.json"])["learner"]["gradient_booster"]["weight_drop"]) < 1
    trees = json.loads(files["pruned.json"])["learner"]["gradient_booster"]["model"]["trees"]
    assert any(tree["tree_param"]["num_deleted"] != "0" for tree in trees)


def test_stored_missing_value_other_than_nan_is_rejected():
    with pytest.raises(InvalidInputError, match="missing=-999"):
        import_xgboost(load_files("1.7.6")["missing.json"], TASK)


@pytest.mark.parametrize("release", ["3.1.3", "3.5.1"])
def test_categories_in_another_order_are_rejected(release):
    task = make_task([SHOPS[0], SHOPS[2], SHOPS[1], *SHOPS[3:]])
    with pytest.raises(InvalidInputError, match="categories of 'shop' differ"):
        import_xgboost(load_files(release)["categorical_one_hot.ubj"], task)


def test_task_with_too_few_categories_is_rejected():
    with pytest.raises(InvalidInputError, match="the task lists 2 categories"):
        import_xgboost(load_files("2.1.4")["categorical_partition.json"], make_task(SHOPS[:2]))


def iterate_objects(value):
    """Yield each object in the JSON `value`, taking only the last element of a list."""
    if isinstance(value, list) and value:
        yield from iterate_objects(value[-1])
    elif isinstance(value, dict):
        yield value
        for key, item in value.items():
            if key != "attributes":
                yield from iterate_objects(item)


@pytest.mark.parametrize("release", ["1.7.6", "3.5.1"])
def test_unknown_key_in_any_object_is_rejected(release):
    document = json.loads(load_files(release)["categorical_approx_dart.json"])
    json_objects = list(iterate_objects(document))
    assert len(json_objects) > 10
    for json_object in json_objects:
        json_object["leaf_scale"] = "2"
        with pytest.raises(InvalidInputError, match=r"unknown key '[\w.]*leaf_scale'"):
            import_xgboost(json.dumps(document).encode(), TASK)
        del json_object["leaf_scale"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_ubjson_is_imported_or_rejected_with_a_message():
    content = load_files("3.5.1")["categorical_approx_dart.ubj"]
    rng = np.random.default_rng(0)
    damaged_files = [content[:-1], content + b"Z", b"{i\x01a" + b"[" * 10**5]
    damaged_files.append(b"{i\x01a[$Z#L" + (2**60).to_bytes(8))
    for damaged in damaged_files:
        with pytest.raises(InvalidInputError, match="not an XGBoost tree model"):
            import_xgboost(damaged, TASK)
    for index in rng.integers(0, len(content), 100):
        with suppress(InvalidInputError):
            import_xgboost(content[:index] + rng.bytes(1) + content[index + 1 :], TASK)
