"""Exporting evidence through the ledger, and the `fedledger verify` command."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from fedledger.cli.verify import app
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import ConflictError, InvalidInputError, NotFoundError
from fedledger_registry.evidence.export import export_evidence, seals_awaiting
from fedledger_registry.evidence.verify import verify
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.statements import kinds


def test_export_collects_seals_through_ledger(chain):
    banks = chain.deploy_consortium(3)

    def respond_to_seal_request():
        with Ledger(banks.consortium) as ledger:
            seals = ledger.wait(lambda state: seals_awaiting(state, 3, ledger.get_time()), 120)
            ledger.submit(banks.members[2].signer, *seals)

    with ThreadPoolExecutor() as pool:
        responder = pool.submit(respond_to_seal_request)
        evidence = export_evidence(banks.ledger, banks.members[0].signer, [], "", timeout=120)
        responder.result()
    assert verify(evidence).sealed_by == (1, 3)
    assert not seals_awaiting(banks.ledger.state, 2, banks.ledger.get_time())


def test_export_names_missing_sealers_and_rejects_unpublished_models(chain):
    banks = chain.deploy_consortium(3)
    with pytest.raises(ConflictError, match=r"1 of the 2 seals.*bank-2, bank-3"):
        export_evidence(banks.ledger, banks.members[0].signer, [], "", timeout=0.05)
    with pytest.raises(InvalidInputError, match="No version"):
        export_evidence(banks.ledger, banks.members[0].signer, [b"unknown"], "")


def test_seal_for_head_superseded_before_its_date_is_not_signed(chain):
    banks = chain.deploy_consortium(3)
    old_head = banks.ledger.sync().head
    now = banks.ledger.get_time()
    banks.submit_as(1, kinds.RegisterLocal("hidden", compute_sha256(b"model")))
    banks.submit_as(1, seal := kinds.Seal(old_head, now, compute_sha256(b"manifest")))
    state = banks.ledger.state.copy()
    assert seals_awaiting(state, 2, now) == [seal]
    state.records.added[0] = replace(state.records[0], time=now - 61)
    assert seals_awaiting(state, 2, now) == []


@pytest.fixture
def run_verify(scenario, tmp_path):
    (tmp_path / "evidence.zip").write_bytes(scenario.evidence)

    def invoke(*options, name="evidence.zip"):
        return CliRunner().invoke(app, [str(tmp_path / name), *options], catch_exceptions=False)

    return invoke


def test_verify_command_reports_trainers_and_approvers(scenario, run_verify):
    output = run_verify().stdout
    assert "NOT tied to a known id" in output
    assert (
        "trained by bank-1, bank-2, bank-3, bank-4, bank-5 in round 1 under agreement 1" in output
    )
    assert "fraud promoted, champion 1, approved by bank-2, bank-4, bank-5" in output
    assert "Version 1 of own: trained by bank-2 alone" in output
    assert (
        "that you named" in run_verify("--consortium", scenario.banks.consortium.id.upper()).stdout
    )


def test_verify_command_reports_champion_only_within_sealed_period(run_verify):
    assert json.loads(run_verify("--json").stdout)["champions"]["fraud"] == 1
    assert (
        json.loads(run_verify("--json", "--at", "2020-03-03").stdout)["champions"]["fraud"] is None
    )
    with pytest.raises(ConflictError, match="covers the ledger only up to"):
        run_verify("--at", "2999-01-01")


def test_verify_command_counts_newer_statements_on_live_chain(scenario, run_verify, tmp_path):
    scenario.banks.consortium.save(tmp_path / "consortium.json")
    assert "4 newer statements" in run_verify("--chain", str(tmp_path / "consortium.json")).stdout


def test_verify_command_rejects_invalid_arguments(run_verify):
    assert run_verify("--consortium", "abc").exit_code == run_verify("--at", "soon").exit_code == 2
    with pytest.raises(NotFoundError, match="no evidence"):
        run_verify(name="missing.zip")
