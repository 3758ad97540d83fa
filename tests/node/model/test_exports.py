"""Every family's ONNX and MLflow exports, `load_model`, and feature attributions."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest

from fedledger import load_model
from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Alone
from fedledger_node.learning.families import FAMILIES
from fedledger_node.model.file import Model
from fedledger_node.model.to_mlflow import export_mlflow
from fedledger_node.model.to_onnx import export_onnx
from fedledger_node.serving.explanations import compute_attributions, list_top_reasons
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_registry.errors import InvalidInputError
from tests.support.command import run_fedledger

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}

COLUMNS = {"amount": "number", "nullable": "number", "shop": "category", "noise": "number"}
TASK = Task(label="fraud", columns=COLUMNS, features=list(COLUMNS)).with_key("7" * 64)
SMALL_PARAMETERS = {"trees": 8, "components": 32, "prototypes": 32, "width": 8, "batch_size": 256}
VARIANTS = {"polynomial": ("neural_network", {"activation": "polynomial"})}
CASES = [*FAMILIES, *VARIANTS, "ensemble", "single_leaf"]


def make_table(row_count, seed):
    """Return rows with over 64 categories, and missing numeric and categorical values."""
    rng = np.random.default_rng(seed)
    amount = rng.lognormal(3, 1, row_count)
    shop = rng.integers(0, 90, row_count)
    nullable = np.where(rng.random(row_count) < 0.15, np.nan, rng.normal(size=row_count))
    margin = -4 + 4 * (amount > 60) + 2 * np.isnan(nullable) + 3 * (shop % 5 == 0)
    columns = {"amount": amount, "nullable": nullable, "noise": rng.normal(size=row_count)}
    columns["shop"] = [f"shop {code}" if code > 3 else None for code in shop]
    columns["fraud"] = rng.random(row_count) < 1 / (1 + np.exp(-margin))
    return pl.DataFrame(columns).fill_nan(None)


TRAIN_ROWS = make_table(4000, 0)
TEST_ROWS = make_table(600, 1)


@cache
def get_model(case):
    if case == "ensemble":
        return Model.create_ensemble([get_model("boosted_trees"), get_model("naive_bayes")])
    if case == "single_leaf":
        model = get_model("boosted_trees")
        trees = model.predictor
        last_node = {name: array[-1:] for name, array in trees.arrays().items()}
        leaf = trees.from_arrays(
            trees.category_counts, last_node | {"roots": np.zeros(1), "left": np.zeros(1)}
        )
        return replace(model, predictor=trees.union([trees, leaf], [1, 1]))
    family, overrides = VARIANTS.get(case, (case, {}))
    fields = FAMILIES[family].params.model_fields
    parameters = {
        name: value for name, value in SMALL_PARAMETERS.items() if name in fields
    } | overrides
    return train_model(
        Plan.create(family, "joint", parameters), TASK, prepare(TASK, TRAIN_ROWS), Alone()
    )


def run_onnx_model(path, features):
    import onnxruntime  # Imported late, after its telemetry is disabled.

    session = onnxruntime.InferenceSession(path)
    return session.run(["score"], {"features": np.ascontiguousarray(features)})[0]


@pytest.mark.parametrize("case", CASES)
def test_onnx_export_matches_model_scores(case, tmp_path):
    model = get_model(case)
    export_onnx(model, tmp_path / "model.onnx")
    actual = run_onnx_model(tmp_path / "model.onnx", model.compute_features(TEST_ROWS).T)
    np.testing.assert_allclose(actual, model.scores(TEST_ROWS), atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_mlflow_export_matches_model_scores_on_raw_transactions(case, tmp_path, monkeypatch):
    from mlflow import pyfunc  # Imported late, after its telemetry is disabled.

    monkeypatch.setattr(sys, "path", [*sys.path])  # MLflow adds the export's code to it.
    model = get_model(case)
    export_mlflow(model, tmp_path / "model", "fedledger.loading")
    actual = pyfunc.load_model(str(tmp_path / "model")).predict(TEST_ROWS.drop("fraud").to_pandas())
    np.testing.assert_array_equal(actual, model.scores(TEST_ROWS))
    assert not list(tmp_path.rglob("*.pkl"))
    with pytest.raises(InvalidInputError, match="exists already"):
        export_mlflow(model, tmp_path / "model", "fedledger.loading")


def test_mlflow_export_serves_every_request_format_without_a_fedledger_requirement(
    tmp_path, monkeypatch
):
    from mlflow import pyfunc
    from mlflow.pyfunc import scoring_server

    monkeypatch.setattr(sys, "path", [*sys.path])
    model = get_model("boosted_trees")
    export_mlflow(model, tmp_path, "fedledger.loading")
    requirements = (tmp_path / "requirements.txt").read_text()
    assert "polars==" in requirements and "fedledger" not in requirements
    assert (tmp_path / "code" / "fedledger" / "loading.py").is_file()

    loaded = pyfunc.load_model(str(tmp_path))
    schema = loaded.metadata.get_input_schema()
    assert schema.input_names() == list(COLUMNS)
    for rows in (TEST_ROWS.drop("fraud").head(40), TEST_ROWS.drop("fraud").head(1)):
        for body in (
            {"dataframe_records": rows.to_dicts()},
            {"dataframe_split": {"columns": rows.columns, "data": rows.rows()}},
            {"instances": rows.to_dicts()},
            {"inputs": rows.to_dicts()},
            {"inputs": rows.to_dict(as_series=False)},
        ):
            result = scoring_server.invocations(
                json.dumps(body), "application/json", loaded, schema
            )
            assert json.loads(result.response)["predictions"] == model.scores(rows).tolist()


@pytest.fixture
def model_file(tmp_path):
    (tmp_path / "model.fedledger").write_bytes(get_model("boosted_trees").to_bytes())
    return tmp_path / "model.fedledger"


def test_export_command_writes_onnx_that_accepts_loaded_model_features(model_file, tmp_path):
    run_fedledger("export", model_file, "--format", "onnx", "--out", tmp_path / "model.onnx")
    loaded = load_model(model_file)
    actual = run_onnx_model(tmp_path / "model.onnx", loaded.features(TEST_ROWS))
    np.testing.assert_allclose(actual, loaded.predict_proba(TEST_ROWS)[:, 1], atol=1e-6)


def test_missing_mlflow_extra_gives_an_install_hint(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "mlflow.pyfunc", None)
    with pytest.raises(InvalidInputError, match="pip install"):
        export_mlflow(get_model("boosted_trees"), tmp_path / "model", "fedledger.loading")


def test_predict_proba_accepts_pandas_and_polars_frames(model_file):
    loaded = load_model(str(model_file))
    scores = get_model("boosted_trees").scores(TEST_ROWS)
    pandas_frame = TEST_ROWS.to_pandas().rename(columns=str.upper).assign(extra=object())
    for frame in (
        TEST_ROWS,
        pandas_frame,
        pandas_frame.convert_dtypes(),
        pandas_frame.astype({"SHOP": "category"}),
    ):
        np.testing.assert_array_equal(loaded.predict_proba(frame), np.c_[1 - scores, scores])
    with pytest.raises(InvalidInputError, match="no column 'amount'"):
        loaded.predict_proba(pandas_frame.drop(columns="AMOUNT"))
    with pytest.raises(InvalidInputError, match="named columns"):
        loaded.predict_proba(np.zeros((2, 4)))


def test_load_model_imports_no_server_or_training_library(model_file):
    code = "import sys, fedledger; fedledger.load_model(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, model_file], text=True).split()
    assert not {"fastapi", "uvicorn", "sklearn", "xgboost", "jax", "pandas"} & set(modules)


@pytest.mark.parametrize("case", ["boosted_trees", "random_forest"])
def test_shap_values_sum_to_the_raw_score_up_to_a_constant(case):
    model = get_model(case)
    values = model.compute_features(TEST_ROWS)
    base_values = model.predictor.sum_leaves(values) - compute_attributions(model, values)[1].sum(
        axis=1
    )
    assert np.ptp(base_values) < 1e-4 < np.ptp(model.predictor.sum_leaves(values))


@pytest.mark.parametrize("case", [*FAMILIES, "ensemble"])
def test_top_attribution_is_the_feature_that_generated_the_labels(case):
    model = get_model(case)
    large_amounts = TEST_ROWS.filter(pl.col("amount") > 100).drop_nulls()
    top_reasons = [
        reasons[0] for reasons in list_top_reasons(model, model.compute_features(large_amounts), 1)
    ]
    assert np.mean([top.feature == "amount" and top.effect > 0 for top in top_reasons]) > 0.6
