"""The commands that call a node's REST API, and the entry point's error handling."""

import json

import pytest

from fedledger.cli import main
from fedledger_registry.canonical import compute_sha256
from tests.support.command import run_fedledger, run_fedledger_json


def test_commands_train_and_download_model_from_csv_file(nodes, tmp_path):
    options = nodes.get_command_options()
    task_file = tmp_path / "task.toml"
    rows_file = tmp_path / "my rows.csv"
    agreement_file = tmp_path / "agreement.json"
    model_file = tmp_path / "model"
    task_file.write_text(nodes.simulation.task.to_toml())
    nodes.simulation.banks[0].write_csv(rows_file)

    dataset = run_fedledger_json("data", "register", "csv", rows_file, *options)
    assert dataset["rows"] == len(nodes.simulation.banks[0])

    terms = ["--task", task_file, "--bound", "trees=1:7", "--max-rounds-on-same-rows", 10_000]
    agreement_id = run_fedledger_json("agreement", "propose", "by-command", *terms, *options)["id"]
    agreement = run_fedledger_json("agreement", "show", agreement_id, *options)
    agreement_file.write_text(json.dumps(agreement))
    task_file.write_text(run_fedledger("agreement", "task", agreement_id, *options).stdout)
    preview = run_fedledger(
        "data", "preview", rows_file, "--task", task_file, "--agreement", agreement_file
    )
    assert "noisy totals" in preview.stdout

    signing = run_fedledger("agreement", "sign", agreement_id, "--dataset", "csv", *options)
    assert "bank-4" in signing.stdout
    for client in nodes.clients[1:]:
        client.agreements.sign(agreement_id, "rows")

    rejection = run_fedledger("round", "propose", agreement_id, "--set=trees=8", *options, code=1)
    assert "from 1 to 7" in rejection.stderr
    round_info = run_fedledger_json("round", "propose", agreement_id, "--set", "trees=7", *options)
    versions = run_fedledger("model", "versions", "by-command", *nodes.get_command_options(1))
    assert round_info["digest"] in versions.stdout
    run_fedledger(
        "model", "pull", "by-command", 1, "--out", model_file, *nodes.get_command_options(2)
    )
    assert compute_sha256(model_file.read_bytes()) == round_info["digest"]


def test_unexpected_error_prints_one_line_without_exception_message(monkeypatch, capsys):
    monkeypatch.setattr(main, "app", lambda: {}["4111111111111111"])
    with pytest.raises(SystemExit, match="1"):
        main.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert "unexpected KeyError" in line and "4111" not in line


def test_usage_error_exits_with_2_and_failure_with_1(nodes):
    options = nodes.get_command_options()
    assert "--token-file" in run_fedledger("member", "list", code=2).stderr
    assert "no round 999" in run_fedledger("round", "show", 999, *options, code=1).stderr
    usage_error = run_fedledger("round", "propose", 1, "--seconds", 0, *options, code=2)
    assert "seconds" in usage_error.stderr
