"""Tests of saving and restoring the replayed state."""

import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from fedledger_node.runtime import ledger_watcher
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import IntegrityError, NewerFormatError
from fedledger_registry.ledger import follower
from fedledger_registry.ledger.checkpoint import Checkpoint
from fedledger_registry.statements import kinds
from fedledger_registry.storage.cache_database import pack, unpack
from fedledger_registry.storage.ledger_files import CheckpointDatabase
from tests.support.chain import run_test_chain

DIGEST = compute_sha256(b"model")
LOCAL_VERSIONS = [
    kinds.RegisterLocal("own", compute_sha256(b"%d" % number)) for number in range(30)
]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    with run_test_chain(tmp_path_factory.mktemp("chain")) as chain:
        yield chain


@pytest.fixture
def checkpoint_file(banks, tmp_path):
    """A checkpoint with a champion and 30 newer versions."""
    banks.publish(banks.create_agreement(), DIGEST)
    banks.cast_votes(banks.ledger.state.vote(kinds.Promote, "fraud", 1))
    banks.submit_as(1, *LOCAL_VERSIONS)
    with banks.create_client(checkpoint=tmp_path / "ledger.sqlite") as ledger:
        ledger.sync()
    return tmp_path / "ledger.sqlite"


def execute_sql(checkpoint_file, sql):
    with closing(sqlite3.connect(checkpoint_file)) as database, database:
        database.execute(sql)


def record_calls(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *call: calls.append(call) or original(*call))
    return calls


def test_start_verifies_only_new_statements_and_reads_entries_on_demand(
    banks, checkpoint_file, monkeypatch
):
    banks.submit_as(2, LOCAL_VERSIONS[0])
    replay_calls = record_calls(monkeypatch, follower, "apply_accepted_record")
    read_calls = record_calls(monkeypatch, Checkpoint, "_read")
    with banks.create_client(checkpoint=checkpoint_file) as ledger:
        assert not ledger.state.records  # The chain has not confirmed the checkpoint yet.
        state = ledger.sync()
        assert state.champion_at("fraud").digest == DIGEST
        assert len(replay_calls) == 1
        assert len([call for call in read_calls if "heads" not in call]) < 10
        assert vars(state) == vars(banks.ledger.state)


def test_returned_state_is_unchanged_by_later_checkpoints(banks, checkpoint_file, monkeypatch):
    monkeypatch.setattr(follower, "CHECKPOINT_INTERVAL", 1)
    with banks.create_client(checkpoint=checkpoint_file) as ledger:
        before = ledger.sync()
        expected = banks.ledger.state
        banks.cast_votes(expected.vote(kinds.Revoke, "fraud", 1))
        banks.submit_as(1, LOCAL_VERSIONS[0])
        assert not ledger.sync().records.added
        assert vars(ledger.state) == vars(banks.ledger.state)
        assert vars(before) == vars(expected)


def test_corrupt_or_foreign_checkpoint_is_rebuilt(banks, chain, checkpoint_file):
    execute_sql(checkpoint_file, "UPDATE entries SET content = x'00' WHERE name = 'versions'")
    with (
        banks.create_client(checkpoint=checkpoint_file) as ledger,
        pytest.raises(IntegrityError, match="damaged"),
    ):
        ledger.sync().get_version("fraud", 1)
    for corrupt, owner in (
        (lambda: None, banks),
        (lambda: execute_sql(checkpoint_file, "UPDATE summary SET content = x'00'"), banks),
        (lambda: checkpoint_file.write_bytes(b"no database" * 100), banks),
        (lambda: None, chain.deploy_consortium(1)),
    ):
        corrupt()
        with owner.create_client(checkpoint=checkpoint_file) as ledger:
            assert vars(ledger.sync()) == vars(owner.ledger.state)
    execute_sql(checkpoint_file, "PRAGMA user_version = 2")
    with pytest.raises(NewerFormatError, match="format version 2"):
        banks.create_client(checkpoint=checkpoint_file)


def test_checkpoint_with_other_state_attribute_names_is_rebuilt(banks, checkpoint_file, caplog):
    with closing(CheckpointDatabase(checkpoint_file)) as database:
        summary = json.dumps(unpack(database.read_summary())).replace('"members"', '"old_name"')
        database.write(pack(json.loads(summary)), [], [])
    with banks.create_client(checkpoint=checkpoint_file) as ledger:
        assert vars(ledger.sync()) == vars(banks.ledger.state)
    assert "was saved by another release" in caplog.text


def test_full_disk_does_not_stop_submissions(banks, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(follower, "CHECKPOINT_INTERVAL", 1)
    with banks.create_client(checkpoint=tmp_path / "ledger.sqlite") as ledger:
        # SQLite raises this limit to the current size, so the database cannot grow.
        ledger._checkpoint.database._connection.execute("PRAGMA max_page_count = 1")
        ledger.submit(banks.members[0].signer, *LOCAL_VERSIONS)
        assert len(ledger.state.versions) == len(LOCAL_VERSIONS)
    assert "is full" in caplog.text


def test_version_scanner_returns_new_versions_and_champions_first_and_rate_limits_the_rest(
    banks, checkpoint_file, monkeypatch
):
    def get_due_versions():
        return [
            (version.model, version.number)
            for version in scanner.take_due_versions(banks.ledger.state)
        ]

    clock = SimpleNamespace(monotonic=lambda: 0)
    scanner = ledger_watcher.VersionScanner()
    monkeypatch.setattr(ledger_watcher, "time", clock)
    monkeypatch.setattr(ledger_watcher, "SCANNED_VERSIONS_PER_SECOND", 20)
    assert get_due_versions() == [("fraud", 1), *(("own", number) for number in range(30, 10, -1))]
    banks.submit_as(1, LOCAL_VERSIONS[0])
    assert get_due_versions() == [("own", 31)]
    clock.monotonic = lambda: 1
    assert get_due_versions() == [*(("own", number) for number in range(10, 0, -1)), ("fraud", 1)]
    clock.monotonic = lambda: 2
    assert get_due_versions() == []
    scanner.restart()
    assert len(get_due_versions()) == 21
