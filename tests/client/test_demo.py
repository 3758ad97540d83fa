"""`fedledger demo`, and `score` and `export` on the model that it trains."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
import xgboost

from fedledger import Client
from fedledger.demo.inputs import DemoSource, load_demo_inputs
from fedledger.demo.simulator import simulate
from fedledger_registry.canonical import compute_sha256
from tests.support.command import FEDLEDGER_EXECUTABLE, run_fedledger, run_fedledger_json
from tests.support.waiting import wait_until

COLUMN_OPTIONS = ["--label", "is_fraud", "--time", "time", "--card", "card"]


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    simulation = simulate(1, cards=900, days=30)
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    pl.concat([*simulation.banks, *simulation.later]).write_csv(path)
    return path


def run_noiseless_demo(rows_file, bank_count):
    settings = ["--set", "blur=0", "--set", "trees=30", "--banks", bank_count]
    return run_fedledger_json(
        "demo", "--data", rows_file, *COLUMN_OPTIONS, *settings, "--dir", rows_file.parent
    )


@pytest.fixture(scope="module")
def pooled_result(rows_file):
    return run_noiseless_demo(rows_file, 1)


@pytest.mark.parametrize("bank_count", [3, 5])
def test_digest_without_noise_equals_pooled_digest(rows_file, pooled_result, bank_count):
    result = run_noiseless_demo(rows_file, bank_count)
    assert (
        result["digest"]
        == pooled_result["digest"]
        == compute_sha256(Path(result["model_file"]).read_bytes())
    )
    assert len(result["nodes"]) == len(result["average_precision"]["alone"]) == bank_count
    assert (rows_file.parent / "task.toml").is_file()


def test_score_accepts_empty_input_and_writes_to_fifo(rows_file, pooled_result, tmp_path):
    empty_file = tmp_path / "empty.csv"
    pipe = tmp_path / "pipe"
    pl.read_csv(rows_file).clear().write_csv(empty_file)
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        run_fedledger(
            "score", pooled_result["model_file"], empty_file, "--history", empty_file, "--out", pipe
        )
        assert reader.read() == b"score\n" and pipe.is_fifo()


def test_score_prints_no_error_on_broken_pipe(rows_file, pooled_result):
    command = [FEDLEDGER_EXECUTABLE, "score", pooled_result["model_file"], rows_file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("file_name", ["model.json", "model.ubj"])
def test_xgboost_export_matches_score_command(rows_file, pooled_result, tmp_path, file_name):
    run_fedledger(
        "export", pooled_result["model_file"], "--format", "xgboost", "--out", tmp_path / file_name
    )
    scored = pl.read_csv(
        run_fedledger(
            "score", pooled_result["model_file"], rows_file, "--features"
        ).stdout.encode(),
        infer_schema_length=None,
    )
    booster = xgboost.Booster({"nthread": 1}, model_file=tmp_path / file_name)

    assert scored.height == pl.read_csv(rows_file).height and "c" in booster.feature_types
    xgboost_scores = booster.inplace_predict(scored.drop("score").to_numpy().astype(np.float32))
    assert np.abs(xgboost_scores - scored["score"].to_numpy()).max() < 1e-6
    assert xgboost_scores.max() > 5 * xgboost_scores.min()


def test_file_sorted_by_label_is_split_per_class(rows_file):
    table = pl.read_csv(rows_file).sort("is_fraud").drop("time", "card")
    table.write_parquet(path := rows_file.with_name("sorted.parquet"))
    inputs = load_demo_inputs(DemoSource([path], label="is_fraud"), bank_count=3)
    assert inputs.test["is_fraud"].sum() == pytest.approx(0.3 * table["is_fraud"].sum(), abs=1)
    assert "each class" in inputs.notes[-1]


def test_demo_reaches_expected_average_precision_on_ulb(public_data, tmp_path):
    ulb_options = ["--data", public_data("ulb.parquet"), "--label", "Class", "--time", "Time"]
    # The bound is loose: the noise is random, and the test rows have only 108 frauds.
    assert (
        run_fedledger_json("demo", *ulb_options, "--dir", tmp_path)["average_precision"]["global"]
        > 0.77
    )


@pytest.mark.parametrize(
    "arguments, exit_code, expected_message",
    [
        (["--data", "absent.csv", "--label", "is_fraud"], 1, "no file absent.csv"),
        (["--data", "ROWS", "--label", "fraudulent"], 1, "fraudulent"),
        (["--data", "ROWS", "--label", "amount"], 1, "amount"),
        (["--data", "ROWS"], 2, "--label"),
        (["--set", "trees=-3"], 2, "trees"),
        (["--set", "tres=3"], 2, "no parameter 'tres'"),
        (["--set", "trees"], 2, "KEY=VALUE"),
        (["--banks", "2"], 2, "two banks"),
    ],
)
def test_invalid_input_reports_error_and_writes_no_file(
    rows_file, tmp_path, arguments, exit_code, expected_message
):
    process = run_fedledger(
        "demo",
        *(rows_file if argument == "ROWS" else argument for argument in arguments),
        code=exit_code,
        cwd=tmp_path,
    )
    assert expected_message in process.stderr and not process.stdout
    assert not list(tmp_path.iterdir())


def wait_for_descendants(process, minimum_count):
    def get_descendants_if_complete():
        assert process.poll() is None
        descendants = psutil.Process(process.pid).children(recursive=True)
        return descendants if len(descendants) >= minimum_count else None

    return wait_until(get_descendants_if_complete, 200)


def filter_running(descendants):
    return [
        process
        for process in descendants
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    ]


def start_demo(output_directory, *arguments):
    command = [
        FEDLEDGER_EXECUTABLE,
        "demo",
        "--banks",
        "3",
        "--dir",
        output_directory,
        "--json",
        *arguments,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_global_model_outperforms_own_models_and_nodes_run_until_sigterm(tmp_path):
    with start_demo(tmp_path, "--keep-running") as demo:
        try:
            result = json.loads(demo.stdout.readline())
            descendants = wait_for_descendants(demo, 7)
            node = result["nodes"][2]
            version = Client(node["url"], Path(node["token_file"])).models.version("fraud", 1)
        finally:
            demo.terminate()
        assert "simulated" in demo.stderr.read()

    precision = result["average_precision"]
    assert version.digest == result["digest"] and precision["global"] > max(precision["alone"])
    assert demo.returncode == 0 and not filter_running(descendants)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_demo_leaves_no_child_process(tmp_path, stop_signal):
    with start_demo(tmp_path, "--set", "trees=1000") as demo:
        descendants = wait_for_descendants(demo, 7)
        demo.send_signal(stop_signal)
        assert "Traceback" not in demo.stderr.read()

    if stop_signal == signal.SIGKILL:
        psutil.wait_procs(filter_running(descendants), timeout=60)
    assert not filter_running(descendants)
