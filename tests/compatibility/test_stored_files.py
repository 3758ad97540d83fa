"""The files that release 1 wrote open without any running service."""

import json
import shutil

import polars as pl
import pytest

import fedledger
from tests.compatibility.comparison import find_differences
from tests.compatibility.scenarios import FAMILY_PARAMETERS, score_model_file
from tests.compatibility.services import extract_archive, run_command

MODEL_NAMES = [*FAMILY_PARAMETERS, "averaged_trees", "averaged_logistic", "ensemble", "private"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return extract_archive(tmp_path_factory.mktemp("stored_files"))


@pytest.fixture(scope="module")
def expected(directory):
    return json.loads((directory / "expected.json").read_text())


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_file_gives_released_scores(name, directory, expected):
    released_scores = expected["scores"][name]
    assert len(set(released_scores)) > 1
    assert list(find_differences(released_scores, score_model_file(directory, name))) == []


def test_mlflow_export_loads_and_scores(directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.pyfunc
    import pandas as pd

    rows = pd.read_csv(directory / "inputs" / "north.csv", nrows=300)
    model = fedledger.load_model(directory / "models" / "boosted_trees.fedledger")
    scores = mlflow.pyfunc.load_model(str(directory / "mlflow")).predict(rows)
    assert scores.tolist() == model.predict_proba(rows)[:, 1].tolist()


def test_classifier_returns_feature_matrix(directory):
    model = fedledger.load_model(directory / "models" / "boosted_trees.fedledger")
    rows = pl.read_parquet(directory / "inputs" / "later.parquet")
    amounts = model.features(rows)[:, model.feature_names.index("amount")]
    assert amounts == pytest.approx(rows["amount"].to_numpy())


def test_evidence_verifies_with_released_report(directory, expected):
    consortium_id = json.loads((directory / "consortium.json").read_text())["id"]
    options = ["--consortium", consortium_id, "--json"]
    report = json.loads(run_command("verify", directory / "evidence.zip", *options))
    released = expected["evidence"] | {"pinned": True}  # It was recorded without --consortium.
    assert list(find_differences(released, report)) == []


@pytest.mark.parametrize("name", ["hub", "external"])
def test_keystore_gives_released_card(name, directory):
    card = json.loads((directory / f"{name}.card").read_text())
    options = ["--name", name, "--password-file", f"{name}.password"]
    options += ["--signer-address", card["address"]] if name == "external" else []
    assert json.loads(run_command("key", f"{name}/keystore.json", *options, cwd=directory)) == card


def test_source_key_reproduces_released_signature(directory, tmp_path):
    inputs = directory / "inputs"
    data_file = shutil.copy(inputs / "north.csv", tmp_path)
    run_command("data", "sign", data_file, "--key", inputs / "source.pem")
    released = json.loads((inputs / "north.csv.sig").read_text())
    assert json.loads((tmp_path / "north.csv.sig").read_text()) == released


@pytest.mark.parametrize(
    ("current", "paths"),
    [
        ({"rows": [{"id": 1, "score": 0.5, "new": 2}], "reason": "Reworded."}, []),
        ({"rows": [{"id": 2, "score": 0.6}], "reason": ""}, [".rows[0].id", ".rows[0].score"]),
        ({"rows": [], "reason": ""}, [".rows"]),
        ({"rows": [{"score": 0.5}]}, [".rows[0].id", ".reason"]),
    ],
)
def test_comparison_reports_changed_and_missing_values(current, paths):
    released = {"rows": [{"id": 1, "score": 0.5}], "reason": "A sentence."}
    assert [path for path, *_ in find_differences(released, current)] == paths
