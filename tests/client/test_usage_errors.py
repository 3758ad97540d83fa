"""Invalid calls that a command or the client rejects before it contacts any service."""

import json
import os
import shlex
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from fastapi import FastAPI
from typer.testing import CliRunner

from fedledger import Client, RoundRequest
from fedledger.cli.main import app, main
from fedledger_registry.errors import InvalidInputError, NotFoundError
from tests.support.serving import serve_in_thread


@pytest.fixture(scope="module")
def url():
    """The URL of a server that has no routes."""
    with serve_in_thread(FastAPI()) as url:
        yield url


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("original")
    Path("rows.csv").write_text(
        "amount,fraud\n" + "".join(f"{index % 7}.5,{index % 2}\n" for index in range(40))
    )
    with patch.dict(os.environ, FEDLEDGER_NODE=url, FEDLEDGER_TOKEN_FILE="file"):
        yield


def invoke_command(command_line, **options):
    return CliRunner().invoke(app, shlex.split(command_line), standalone_mode=False, **options)


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("token issue ada --role viewer --out file", "may hold another token"),
        ("agreement draft fraud", "Name the task file"),
        ("node restore file", "either --dir or --check"),
        ("node restore file --check --dir new", "either --dir or --check"),
        ("node erase --dir .", "Give --dataset, --old-snapshots"),
        ("node --dir . --scheduler-ca file", "TLS files need --scheduler"),
        ("deploy --rpc {url} --hub-url {url}", "or else --succeed"),
        ("deploy file --rpc {url} --hub-url {url}", "or else --succeed"),
        ("deploy file --succeed file --rpc {url} --hub-url {url}", "or else --succeed"),
        ("hub --consortium file --upstream {url} --s3 file", "regional hub stores nothing"),
        ("model compare 1 --plot curves.png", "end the name in .svg"),
        ("model train fraud --dataset rows", "either --task or --agreement"),
        ("model import fraud file --task file --agreement 1", "either --task or --agreement"),
        ("round propose 1 --versions 2 --no-wait", "must wait for the previous one"),
        ("demo --label fraud", "Name the files to train on"),
        ("demo rows.csv", "Name the files to train on"),
        ("export file --format onnx --out ./file", "would overwrite an input"),
        (
            "data mask rows.csv --recipe recipe.toml --out out.csv --new-key",
            "recipe needs a key file",
        ),
    ],
)
def test_usage_error_names_cause_and_writes_no_file(url, command_line, expected_message):
    Path("recipe.toml").write_text('[[steps]]\nstep = "remove"\nof = ["amount"]\n')
    error = invoke_command(command_line.format(url=url)).exception
    assert expected_message in str(error)
    assert error.exit_code == 2
    assert sorted(path.name for path in Path().iterdir()) == ["file", "recipe.toml", "rows.csv"]
    assert Path("file").read_text() == "original"


def test_option_that_fails_request_validation_is_usage_error(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fedledger", "round", "propose", "1", "--budget", "7"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 2
    stderr = capsys.readouterr().err
    assert stderr.startswith("Error: The request is not valid")
    assert "budget" in stderr


def test_admin_token_is_not_issued_in_uninitialized_directory():
    error = invoke_command("node --dir . --new-admin-token").exception
    assert isinstance(error, NotFoundError)
    assert "No node has run" in error.cause
    assert not Path("admin.token").exists()


def test_new_keystore_requires_password_confirmation():
    assert invoke_command("key keys.json --name bank", input="a long password\n").exception
    assert not Path("keys.json").exists()


def test_inspect_without_out_prints_profile_and_writes_no_task():
    profile = json.loads(invoke_command("data inspect rows.csv --label fraud --json").stdout)
    assert (profile["rows"], profile["frauds"], profile["features"]) == (40, 20, ["amount"])
    assert sorted(path.name for path in Path().iterdir()) == ["file", "rows.csv"]


@pytest.mark.parametrize(
    ("files", "error_type", "expected_message"),
    [
        (["rows.csv", "other/rows.csv"], InvalidInputError, "the same name"),
        (["rows.csv", "absent.csv"], NotFoundError, "no file absent.csv"),
    ],
)
def test_files_are_validated_before_first_upload(url, files, error_type, expected_message):
    with Client(url, None) as client, pytest.raises(error_type, match=expected_message):
        client.datasets.register("rows", files)


def test_round_series_requires_averaged_mode(url):
    with Client(url, None) as client, pytest.raises(InvalidInputError, match="Only averaged"):
        client.rounds.series(RoundRequest(agreement=1), 2)
