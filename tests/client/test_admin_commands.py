"""The backup, restore, erase and doctor commands, on directories in which no node has run."""

import json
import shlex
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pytest
import trustme
from fastapi import FastAPI
from typer.testing import CliRunner

from fedledger.cli.main import app
from fedledger_node.admin.tls_checks import check_own_certificates, check_peer_certificate
from fedledger_node.storage import backup_archive
from fedledger_registry.errors import FedledgerError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.settings import ClientConfig, ServerConfig
from tests.support.serving import serve_in_thread

PASSWORD = "a long password"


def run_command(command_line, **options):
    return CliRunner().invoke(app, shlex.split(command_line), **options)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("node", "empty"):
        Path(name).mkdir(mode=0o700)
    files = {
        "node/keystore.json": "{}",
        "node/consortium.json": "{}",
        "password": f"{PASSWORD}\n",
        "short": "short",
        "blank": '\n ""\n',
        "cards": "42\n",
    }
    for name, content in files.items():
        Path(name).write_text(content)


def test_backup_with_prompted_password_is_restored_with_password_file(monkeypatch):
    fast_scrypt = partial(backup_archive.Scrypt, n=2, r=8, p=1)
    monkeypatch.setattr(
        backup_archive, "Scrypt", lambda salt, length, **_: fast_scrypt(salt, length)
    )
    assert run_command("node backup archive --dir node", input=f"{PASSWORD}\n" * 2).exit_code == 0
    restore_command = "node restore archive --password-file password"
    assert run_command(f"{restore_command} --check").stdout.startswith("archive is intact")

    assert (
        "Issue new ones with new/admin.token" in run_command(f"{restore_command} --dir new").stdout
    )
    assert Path("new/admin.token").read_text()

    output = run_command(f"{restore_command} --dir with-tokens --keep-tokens").stdout
    assert output.startswith("Restored with-tokens")
    assert "revoked" not in output
    assert not Path("with-tokens/admin.token").exists()


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("node backup archive --dir node --password-file short", "backup's password needs"),
        ("node backup archive --dir empty --password-file password", "not a node's directory"),
        ("node erase --dir empty --cards cards", "it has no keystore.json"),
        ("node erase --dir node --cards blank", "blank lists no card"),
    ],
)
def test_failure_names_cause_and_leaves_no_backup(command_line, cause):
    error = run_command(command_line).exception
    assert isinstance(error, FedledgerError)
    assert cause in error.cause
    assert not Path("archive").exists()


def test_erasing_cards_without_scoring_log_reports_it():
    assert (
        run_command("node erase --dir node --cards cards").stdout
        == "This node has scored nothing.\n"
    )


def test_doctor_runs_remaining_checks_without_consortium_file():
    result = run_command("doctor --dir empty --name bank.test --min-free 0 --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (1, False)
    findings = {finding["check"]: finding for finding in report["findings"]}
    statuses = [findings[check]["status"] for check in ("chain", "hub", "tls", "permissions")]
    assert statuses == ["failed", "skipped", "failed", "ok"]
    assert findings["tls"]["detail"] == "There is no certificate for bank.test."


def test_not_yet_valid_certificate_suggests_checking_clock():
    leaf = trustme.CA().issue_cert(
        "bank.test",
        not_before=datetime(2900, 1, 1, tzinfo=UTC),
        not_after=datetime(2901, 1, 1, tzinfo=UTC),
    )
    leaf.private_key_and_cert_chain_pem.write_to_path("leaf.pem")
    (finding,) = check_own_certificates(
        ServerConfig(certificate=Path("leaf.pem")), ClientConfig(), []
    )
    assert (finding.status, finding.remedy) == ("failed", "Check the clock.")
    assert "not valid before 2900-01-01" in finding.detail


def test_https_url_for_plain_http_port_is_diagnosed():
    with (
        serve_in_thread(FastAPI()) as url,
        HttpClient(url.replace("http", "https"), name="hub") as hub,
    ):
        (finding,) = check_peer_certificate(hub)
    assert finding.status == "failed"
    assert "The hub's certificate was not presented" in finding.detail
    assert "port uses TLS" in finding.remedy
