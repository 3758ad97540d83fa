"""Exports to XGBoost's formats, read by the installed release and by older ones."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import xgboost

from fedledger_node.features.task import Task
from fedledger_node.model.from_xgboost import import_xgboost
from fedledger_node.model.to_xgboost import build_booster, export_xgboost
from fedledger_node.model.ubjson import decode_ubjson
from tests.node.model.test_exports import TEST_ROWS, get_model

FAMILIES = ["boosted_trees", "random_forest", "decision_tree"]
FILE_NAMES = [f"{family}.{suffix}" for family in FAMILIES for suffix in ("json", "ubj")]
PREDICT_SCRIPT = """
import json, sys, numpy, xgboost
scores = {}
for name in sys.argv[1:]:
    features = numpy.load(name + ".npy")
    booster = xgboost.Booster({"nthread": 1}, model_file=name)
    scores[name] = booster.inplace_predict(features).tolist()
print(json.dumps([xgboost.__version__, scores]))
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with each of `FILE_NAMES`, and beside it the features of `TEST_ROWS`."""
    directory = tmp_path_factory.mktemp("exports")
    for name in FILE_NAMES:
        model = get_model(name.partition(".")[0])
        export_xgboost(model, directory / name)
        np.save(directory / f"{name}.npy", model.compute_features(TEST_ROWS).T)
    return directory


def assert_scores_match_model(name, scores):
    expected = get_model(name.partition(".")[0]).scores(TEST_ROWS)
    np.testing.assert_allclose(scores, expected, atol=1e-6, rtol=0, err_msg=name)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_export_has_the_models_scores_and_gain_importances(directory, name):
    booster = xgboost.Booster({"nthread": 1}, model_file=directory / name)
    assert_scores_match_model(name, booster.inplace_predict(np.load(directory / f"{name}.npy")))
    gains = booster.get_score(importance_type="total_gain")
    assert gains["amount"] > 5 * gains.get("noise", 0) >= 0


@pytest.mark.parametrize(("suffix", "decode"), [("json", json.loads), ("ubj", decode_ubjson)])
def test_forest_base_score_is_a_scalar_that_releases_before_3_1_parse(directory, suffix, decode):
    document = decode((directory / f"random_forest.{suffix}").read_bytes())
    assert float(document["learner"]["learner_model_param"]["base_score"]) == 0


def test_exported_gains_equal_xgboosts_times_the_squared_learning_rate():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(500, 3))
    labels = values @ [2, 1, 0] + rng.normal(size=500) > 1
    matrix = xgboost.DMatrix(values, labels, feature_names=["a", "b", "c"])
    settings = {"objective": "binary:logistic", "lambda": 0, "eta": 0.5, "nthread": 1}
    booster = xgboost.train(settings, matrix, 5)
    task = Task(label="y", columns=dict.fromkeys("abc", "number"), features=list("abc")).with_key()
    exported = build_booster(import_xgboost(booster.save_raw("json"), task))
    expected = {name: gain / 4 for name, gain in booster.get_score(importance_type="gain").items()}
    assert exported.get_score(importance_type="gain") == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["2.1.4", "3.0.5"])
def test_older_xgboost_release_gives_the_models_scores(directory, tmp_path, release):
    package = "xgboost-cpu" if sys.platform == "linux" else "xgboost"
    install = ["pip", "install", "--no-deps", "--target", tmp_path, f"{package}=={release}"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    output = subprocess.check_output(
        [sys.executable, "-c", PREDICT_SCRIPT, *FILE_NAMES],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    version, scores_by_name = json.loads(output)
    assert version == release
    for name in FILE_NAMES:
        assert_scores_match_model(name, scores_by_name[name])
