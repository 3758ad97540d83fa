"""Each check of `fedledger doctor`, passing and failing."""

import json
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import trustme
from fastapi import FastAPI

from fedledger_node.admin.doctor import Doctor
from fedledger_node.admin.erasure import open_eraser
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry import errors
from fedledger_registry.http.settings import ClientConfig, ServerConfig
from fedledger_registry.identity import Identity, save_identity
from fedledger_registry.identity.keystore import AbsentSigner
from fedledger_registry.statements import kinds
from tests.support.certificates import make_certificates
from tests.support.chain import run_test_chain
from tests.support.command import run_fedledger, run_fedledger_json
from tests.support.hub import run_test_hub
from tests.support.serving import serve_in_thread

PASSWORD = "a long password"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A running chain and hub, the hub's certificates, and the first member's keystore."""
    directory = tmp_path_factory.mktemp("doctor")
    tls = make_certificates(directory / "tls")
    tls.server_key.chmod(0o600)
    with ExitStack() as stack:
        chain = stack.enter_context(run_test_chain(directory / "chain"))
        banks = chain.deploy_consortium(3)
        hub_config = tls.get_server_config(mutual=False)
        hub = stack.enter_context(run_test_hub(banks, directory / "hub", hub_config))
        save_identity(directory / "keystore.json", banks.members[0], PASSWORD)
        keystore = (directory / "keystore.json").read_text()
        yield SimpleNamespace(chain=chain, banks=banks, hub=hub, tls=tls, keystore=keystore)


@pytest.fixture
def doctor(environment, tmp_path):
    (directory := tmp_path / "node").mkdir(mode=0o700)
    secrets = {directory / "keystore.json": environment.keystore, tmp_path / "password": PASSWORD}
    for path, text in secrets.items():
        path.touch(mode=0o600)
        path.write_text(text)
    doctor = Doctor(
        NodeDirectory(directory),
        hub_consortium_file=None,
        password_file=None,
        server_config=ServerConfig(),
        client_config=ClientConfig(environment.tls.ca),
        host_names=(),
        min_free_bytes=0,
    )
    write_consortium_file(doctor, environment)
    return doctor


def write_consortium_file(doctor, environment, **overrides):
    """Write the consortium file that `doctor` reads, with the fields in `overrides` replaced."""
    fields = {"hub_url": environment.hub.url} | overrides
    consortium = environment.banks.consortium.model_copy(update=fields)
    consortium.save(doctor.directory.consortium_file)


def collect_findings(doctor, status="failed", **overrides):
    """Return the text of each finding with `status` by check, with the options in `overrides`."""
    findings = replace(doctor, **overrides).run_checks()
    findings = [finding for finding in findings if finding.status == status]
    assert all(finding.remedy for finding in findings)
    return {finding.check: f"{finding.detail} {finding.remedy}" for finding in findings}


def issue_certificate(directory, days, name="127.0.0.1"):
    """Return the configs of a server whose certificate expires in `days`, and of its client."""
    authority = trustme.CA()
    leaf = authority.issue_cert(name, not_after=datetime.now(UTC) + timedelta(days))
    leaf.private_key_and_cert_chain_pem.write_to_path(directory / "leaf.pem")
    authority.cert_pem.write_to_path(directory / "ca.pem")
    return ServerConfig(certificate=directory / "leaf.pem"), ClientConfig(directory / "ca.pem")


def test_healthy_node_passes_all_checks_without_side_effects(doctor, environment, tmp_path):
    tls = environment.tls
    head_before = environment.banks.ledger.sync().head
    options = ["--dir", doctor.directory.path, "--password-file", tmp_path / "password"]
    options += ["--ca", tls.ca, "--tls-certificate", tls.server_certificate]
    options += ["--tls-key", tls.server_key, "--name", "localhost", "--min-free", 1]
    report = run_fedledger_json("doctor", *options)
    checks = {"keys", "clock", "chain", "hub", "tls", "disk", "permissions"}
    assert report["ok"]
    statuses = {(finding["check"], finding["status"]) for finding in report["findings"]}
    assert statuses == {(check, "ok") for check in checks}
    file_names = {path.name for path in doctor.directory.path.iterdir()}
    assert file_names == {"consortium.json", "keystore.json"}
    assert environment.banks.ledger.sync().head == head_before


def test_unwritable_disk_fails_command(doctor, environment, monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # Coverage would fail to write.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    options = ["--dir", doctor.directory.path, "--ca", environment.tls.ca, "--min-free", 0]
    file_size_limit = ("prlimit", "--fsize=4")  # Python probes /tmp with four bytes.
    process = run_fedledger("doctor", *options, "--json", code=1, command_prefix=file_size_limit)
    report = json.loads(process.stdout)
    (failed,) = [finding for finding in report["findings"] if finding["status"] == "failed"]
    assert not report["ok"]
    assert "cannot be written" in failed["detail"]


def test_low_free_space_fails_disk_check(doctor):
    assert "MiB are free" in collect_findings(doctor, min_free_bytes=1 << 60)["disk"]


def test_exposed_secrets_fail_permissions_check(doctor):
    doctor.directory.keystore.chmod(0o644)
    doctor.directory.path.chmod(0o750)
    assert collect_findings(doctor)["permissions"].endswith(
        f"chmod go= {doctor.directory.keystore}"
    )
    assert "its group" in collect_findings(doctor, "warning")["permissions"]


def test_exposed_consortium_file_fails_only_if_it_holds_a_token(doctor, environment):
    for rpc_token, is_secret in (("secret", True), (None, False)):
        write_consortium_file(doctor, environment, rpc_token=rpc_token)
        doctor.directory.consortium_file.chmod(0o644)
        assert ("permissions" in collect_findings(doctor)) == is_secret


def test_wrong_password_fails_keys_check(doctor, tmp_path):
    (tmp_path / "password").write_text("mistyped")
    assert "did not open" in collect_findings(doctor, password_file=tmp_path / "password")["keys"]


def test_keys_missing_from_ledger_fail_keys_check(doctor, environment, tmp_path):
    path = doctor.directory.keystore
    signer = AbsentSigner(environment.banks.members[0].address)
    save_identity(path, Identity(signer), PASSWORD)
    assert (
        "another encryption key"
        in collect_findings(doctor, password_file=tmp_path / "password")["keys"]
    )
    path.write_text(path.read_text().replace(signer.address, Identity().address))
    assert "not a member's key" in collect_findings(doctor)["keys"]
    doctor.directory.pending_keystore.write_text(environment.keystore)
    assert not collect_findings(doctor)


def test_departed_member_fails_keys_check(doctor, environment):
    banks = environment.chain.deploy_consortium(environment.banks.members)
    banks.submit_as(1, kinds.Leave())
    banks.consortium.save(doctor.directory.consortium_file)
    assert "'left'" in collect_findings(doctor)["keys"]


def test_missing_scoring_key_fails_keys_check(doctor):
    doctor.directory.scoring.mkdir()
    assert "scoring.key is missing" in collect_findings(doctor)["keys"]


def test_unreachable_chain_and_hub_fail_their_checks(doctor, environment):
    with serve_in_thread(FastAPI()) as closed_url:
        pass
    write_consortium_file(doctor, environment, rpc_url=closed_url, hub_url=closed_url)
    failures = collect_findings(doctor)
    assert failures.keys() == {"chain", "hub"}
    assert all("cannot be reached" in text for text in failures.values())


def test_truncated_chain_history_fails_chain_check(doctor):
    doctor.directory.last_head_file.write_text(f"1 {'ab' * 28}00000900\n")
    assert "history does not continue" in collect_findings(doctor)["chain"]


def test_hub_of_other_consortium_fails_hub_check(doctor, environment, tmp_path):
    with run_test_hub(environment.chain.deploy_consortium(1), tmp_path / "other") as other_hub:
        write_consortium_file(doctor, environment, hub_url=other_hub.url)
        assert "not this consortium's hub" in collect_findings(doctor)["hub"]


def test_hub_directory_needs_no_keystore(doctor):
    doctor.directory.keystore.unlink()
    assert "no keystore" in collect_findings(doctor)["keys"]
    assert not collect_findings(doctor, hub_consortium_file=doctor.directory.consortium_file)


@pytest.mark.parametrize(("offset", "direction"), [(3600, "behind"), (-3600, "ahead of")])
def test_clock_skew_from_hub_fails_clock_check(doctor, environment, offset, direction):
    date = [("date", formatdate(time.time() + offset, usegmt=True))]
    with serve_in_thread(FastAPI(), date_header=False, headers=date) as url:
        write_consortium_file(doctor, environment, hub_url=url)
        assert f"seconds {direction} the hub's" in collect_findings(doctor)["clock"]


def test_clock_behind_newest_block_fails_clock_check(doctor, monkeypatch):
    lagging_clock = SimpleNamespace(time=lambda: time.time() - 3600)
    monkeypatch.setattr("fedledger_node.admin.machine_checks.time", lagging_clock)
    assert "behind the newest block's" in collect_findings(doctor)["clock"]


@pytest.mark.parametrize(
    ("days", "name", "is_trusted", "status", "text"),
    [
        (-1, "127.0.0.1", True, "failed", "has expired. Renew it"),
        (3, "127.0.0.1", True, "warning", "Renew it"),
        (90, "other.test", True, "failed", "Issue one for that name"),
        (90, "127.0.0.1", False, "failed", "Give its authority with --ca"),
    ],
)
def test_certificate_problem_is_reported_with_remedy(
    doctor, environment, tmp_path, days, name, is_trusted, status, text
):
    server_config, client_config = issue_certificate(tmp_path, days, name)
    client_config = client_config if is_trusted else doctor.client_config
    with serve_in_thread(FastAPI(), server_config) as url:
        write_consortium_file(doctor, environment, hub_url=url)
        assert text in collect_findings(doctor, status, client_config=client_config)["tls"]
    write_consortium_file(doctor, environment, hub_url=environment.chain.url)
    assert (
        text
        in collect_findings(
            doctor,
            status,
            client_config=client_config,
            server_config=server_config,
            host_names=["127.0.0.1"],
        )["tls"]
    )


def test_mismatched_private_key_fails_tls_check(doctor, environment):
    server_config = ServerConfig(
        certificate=environment.tls.server_certificate,
        key=environment.tls.client_key,
    )
    assert "cannot be used" in collect_findings(doctor, server_config=server_config)["tls"]


def test_eraser_deletes_own_copy_from_hub(doctor, environment):
    with environment.hub.create_client(1, doctor.client_config) as client:
        digest = client.push(b"a revoked model", [2])
        with open_eraser(doctor.directory.path) as eraser:
            eraser.erase_hub_copies([digest], PASSWORD, doctor.client_config)
        with pytest.raises(errors.NotFoundError):
            client.pull(digest)
