"""Restoring and erasing the data directories of real node processes."""

import json
import shutil
import sqlite3
from contextlib import closing, suppress

import polars as pl
import pytest

from fedledger import AgreementRequest, RoundRequest
from fedledger.demo.simulator import simulate
from fedledger_node.admin.backup import create_backup, restore_backup
from fedledger_node.admin.erasure import open_eraser
from fedledger_node.serving.pseudonymizer import Pseudonymizer
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.scoring_store import load_scoring_key
from fedledger_registry import errors
from fedledger_registry.identity import Identity
from fedledger_registry.statements.kinds import DeclineReason, ProposeRound
from tests.support.command import run_fedledger
from tests.support.processes import MODEL, Processes
from tests.support.waiting import wait_until

BANK = "bank-2"
PASSWORD = "a long password"
ERASED_CARD = "4000123400000001"
RETAINED_CARD = "4000123400000002"


@pytest.fixture(scope="module")
def simulation():
    return simulate(3, cards=600, days=30)


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("admin")) as processes:
        processes.create_consortium([Identity() for _ in range(3)])
        assert processes.train(3).status == "published"
        wait_until(lambda: processes.clients[BANK].models.versions(MODEL))
        processes.clients[BANK].serving.pin(MODEL, 1)
        yield processes


def score_payment(processes, simulation, card, day):
    """Score a payment by `card` on `day` of March 2026, and return its decision id."""
    row = json.loads(simulation.later[1].head(1).drop("is_fraud").write_json())[0]
    payment = row | {"card": card, "time": f"2026-03-{day:02} 10:00:00"}
    return processes.clients[BANK].scoring.score([payment], MODEL).results[0].id


def replace_node_from_backup(processes, archive, **options):
    processes.kill(BANK)
    shutil.rmtree(processes.directory / BANK)
    restore_backup(archive, processes.directory / BANK, PASSWORD, **options)
    return processes.start(BANK)


def test_restored_node_serves_and_trains_with_tokens_revoked(processes, simulation, tmp_path):
    client = processes.clients[BANK]
    revoked_token = client.access.issue("former employee", ["viewer"])
    backed_up_id = score_payment(processes, simulation, "a", 1)
    create_backup(processes.directory / BANK, tmp_path / "backup", PASSWORD)
    client.access.revoke(revoked_token.id)
    lost_id = score_payment(processes, simulation, "a", 2)
    round_id = processes.train(2).id

    client = replace_node_from_backup(processes, tmp_path / "backup")

    assert client.scoring.explain(backed_up_id).id == backed_up_id
    assert score_payment(processes, simulation, "a", 3) > lost_id + 10**6
    with pytest.raises(errors.UnauthenticatedError, match="revoked"):
        processes.create_client(BANK, revoked_token.token).members.me()
    assert "restore a backup" in [entry.action for entry in client.access.audit()]
    output = run_fedledger("doctor", "--dir", processes.directory / BANK, "--min-free", 0).stdout
    assert f"no record of rounds that the bank joined: 1, from round {round_id} on" in output
    assert processes.train(2).status == "published"

    # The node has opened its commitment in the unrecorded round, which nobody else can link.
    output = run_fedledger("doctor", "--dir", processes.directory / BANK, "--min-free", 0).stdout
    assert "no record of rounds" not in output
    state = processes.banks.ledger.sync()
    commitments = {state.get_round(number).joins[2].snapshot for number in (1, 2, 3)}
    assert len(commitments - {client.datasets.all()[0].commitment}) == 3


@pytest.mark.parametrize("plan_format", [1, 3])
def test_nodes_decline_plan_of_another_release(processes, plan_format):
    ledger = processes.banks.ledger
    plan = {"format": plan_format, "family": "boosted_trees", "mode": "joint", "parameters": {}}
    deadline = ledger.get_time() + 300
    proposal = ProposeRound(1, json.dumps(plan), deadline, deadline)
    ledger.submit(processes.banks.members[0].signer, proposal)
    with pytest.raises(errors.ConflictError, match=r"\(different release\)"):
        processes.clients[BANK].rounds.follow(len(ledger.sync().rounds))


@pytest.mark.slow
def test_restored_node_declines_rows_similar_to_unrecorded_round(simulation, tmp_path, request):
    request.addfinalizer((processes := Processes(tmp_path)).close)
    processes.create_consortium([Identity() for _ in range(3)])
    directory = processes.directory / BANK

    def register_rows(row_count):
        simulation.banks[1][:row_count].write_parquet(tmp_path / "rows.parquet")
        processes.clients[BANK].datasets.register("rows", [tmp_path / "rows.parquet"])

    def assert_declined(cause):
        request = RoundRequest(agreement=1, parameters={"trees": 1})
        rounds = processes.clients[BANK].rounds
        with pytest.raises(errors.ConflictError, match=rf"no data.*{cause}"):
            rounds.follow(rounds.propose(request).id)

    register_rows(2500)
    create_backup(directory, tmp_path / "backup", PASSWORD)
    processes.train(1)
    register_rows(4500)
    unrecorded_round_id = processes.train(1).id
    replace_node_from_backup(processes, tmp_path / "backup")

    register_rows(4503)
    assert_declined(f"no record of the rows that the bank used in round {unrecorded_round_id},")
    run_fedledger("node", "vouch", "--dir", directory)
    # The backup has the snapshot of the earlier round, so its fingerprints are rebuilt.
    register_rows(2503)
    # The bank joins with that snapshot, and resumes with it after a crash and a registration.
    processes.kill("bank-3")
    request = RoundRequest(agreement=1, parameters={"trees": 1}, join_seconds=600)
    round_id = processes.clients[BANK].rounds.propose(request).id
    wait_until(lambda: 2 in processes.banks.ledger.sync().get_round(round_id).joins)
    register_rows(4500)
    processes.kill(BANK)
    processes.start("bank-3")
    assert "earlier snapshot" in processes.start(BANK).rounds.follow(round_id).notice
    assert processes.clients[BANK].rounds.get(processes.train(1).id).notice is None

    # Once the earlier snapshots are erased, nothing can replace rows that changed too little.
    register_rows(4503)
    processes.kill(BANK)
    with open_eraser(directory) as eraser:
        eraser.erase_snapshots([], include_old=True)
    processes.start(BANK)
    assert_declined("in only .* no earlier snapshot")


def test_restored_node_declines_its_open_round(processes, tmp_path):
    ledger = processes.banks.ledger
    directory = processes.directory / BANK
    token = processes.clients[BANK].access.issue("employee", ["viewer"]).token
    processes.kill("bank-3")
    try:
        request = RoundRequest(agreement=1, parameters={"trees": 2}, join_seconds=300, seconds=400)
        round_id = processes.clients["bank-1"].rounds.propose(request).id
        wait_until(lambda: 2 in ledger.sync().get_round(round_id).joins)
        assert any((directory / "open-rounds").iterdir())
        create_backup(directory, tmp_path / "backup", PASSWORD)
        replace_node_from_backup(processes, tmp_path / "backup", keep_tokens=True)
        declines = wait_until(lambda: ledger.sync().get_round(round_id).declines)
    finally:
        processes.start("bank-3")
    assert declines == {2: DeclineReason.CANNOT_RESUME}
    assert processes.create_client(BANK, token).members.me().member.name == BANK


def test_restored_node_keeps_spent_privacy_budget(processes, simulation, tmp_path):
    terms = {
        "model": "private",
        "task": simulation.task.to_toml(),
        "epsilon": 1.0,
        "rows_per_card": 20,
    }
    agreement_id = processes.clients["bank-1"].agreements.propose(AgreementRequest(**terms)).id
    for client in processes.clients.values():
        client.agreements.sign(agreement_id, "rows")
    create_backup(processes.directory / BANK, tmp_path / "backup", PASSWORD)
    request = RoundRequest(agreement=agreement_id, parameters={"trees": 1}, budget=0.75)
    rounds = processes.clients["bank-1"].rounds
    proposed = rounds.propose(request)
    with suppress(errors.ConflictError):  # With so few rows, noise can make the round fail.
        rounds.follow(proposed.id)
    client = replace_node_from_backup(processes, tmp_path / "backup")
    with pytest.raises(errors.ConflictError, match="budget"):
        client.rounds.propose(request)


def test_card_erasure_removes_all_its_bytes_and_keeps_other_cards(processes, simulation, tmp_path):
    directory = processes.directory / BANK
    retained_id = score_payment(processes, simulation, RETAINED_CARD, 4)
    erased_ids = [score_payment(processes, simulation, ERASED_CARD, day) for day in (5, 6)]
    processes.clients[BANK].scoring.label([{"decision": erased_ids[0], "fraud": True}])
    erased_ids.append(score_payment(processes, simulation, ERASED_CARD, 7))
    with closing(sqlite3.connect(directory / "scoring/log.sqlite")) as log:
        sql = "SELECT card, token FROM decisions WHERE id = ?"
        pseudonyms = log.execute(sql, erased_ids[:1]).fetchone()
    pseudonymizer = Pseudonymizer(load_scoring_key(NodeDirectory(directory)))
    assert pseudonyms[0] == pseudonymizer.hash_values(ERASED_CARD)
    (tmp_path / "cards").write_text('\ufeff"4000 1234 0000 0001"\r\n\r\nunknown\r\n')
    command = ("node", "erase", "--dir", directory, "--cards", tmp_path / "cards")
    assert "Stop it first" in run_fedledger(*command, code=1).stderr
    processes.kill(BANK)

    report = run_fedledger(*command).stdout

    stored_bytes = b"".join(path.read_bytes() for path in (directory / "scoring").iterdir())
    client = processes.start(BANK)
    assert "Erased decisions: 3," in report
    assert "matched no card: 3." in report
    for pseudonym in pseudonyms:
        assert pseudonym not in stored_bytes
        assert pseudonym.hex().encode() not in stored_bytes
    remaining_ids = [decision.id for decision in client.scoring.all_decisions(MODEL)]
    assert retained_id in remaining_ids
    assert set(erased_ids).isdisjoint(remaining_ids)
    assert score_payment(processes, simulation, RETAINED_CARD, 8) > max(erased_ids)
    assert "erase cards" in [entry.action for entry in client.access.audit()]


def test_snapshot_erasure_removes_rows_and_node_still_trains(processes, simulation, tmp_path):
    directory = processes.directory / BANK
    client = processes.clients[BANK]
    rows = simulation.banks[1]
    erased_cards = rows["card"].unique(maintain_order=True).head(40).implode()
    rows.filter(~pl.col("card").is_in(erased_cards)).write_parquet(tmp_path / "filtered.parquet")
    client.datasets.register("rows", [tmp_path / "filtered.parquet"])
    rows.head(500).write_parquet(tmp_path / "extra.parquet")
    for name in ("extra", "duplicate"):
        client.datasets.register(name, [tmp_path / "extra.parquet"])
    processes.kill(BANK)

    with open_eraser(directory) as eraser:
        with pytest.raises(errors.NotFoundError, match="Nothing was erased"):
            eraser.erase_snapshots(["extra", "mistyped"], include_old=True)
        assert "Some rows stay" in eraser.erase_snapshots(["extra"], include_old=False)
        assert eraser.erase_snapshots(["duplicate"], include_old=True) == "Erased snapshots: 2."

    client = processes.start(BANK)
    (table_file,) = directory.rglob("*.parquet")
    assert not pl.read_parquet(table_file)["card"].cast(pl.String).is_in(erased_cards).any()
    assert [dataset.name for dataset in client.datasets.all()] == ["rows"]
    assert client.evaluations.run(MODEL, 1)
    assert processes.train(2).status == "published"
