"""Each stored format of a node is rejected by name, and not modified, if it has a newer version.

Every test lets the product write the file, and then changes only the file's format version.
"""

import json
import sqlite3
from contextlib import closing

import pytest

from fedledger_node.access.audit import AuditLog
from fedledger_node.access.tokens import TokenService
from fedledger_node.admin.backup import check_backup, create_backup, restore_backup
from fedledger_node.consortium.keyring import Keyring
from fedledger_node.schemas.rounds import Usage
from fedledger_node.serving.pseudonymizer import derive_event_id
from fedledger_node.storage.directory import DATABASE_SUFFIX, NodeDirectory
from fedledger_node.storage.files import UsageStore, load_operator_override, save_operator_override
from fedledger_node.storage.node_database import NodeDatabase
from fedledger_node.storage.round_journal import CannotResumeError, RoundJournal
from fedledger_node.storage.scoring_store import (
    ScoringStore,
    load_scoring_key,
    reserve_decision_ids,
)
from fedledger_node.storage.scoring_tables import erase_cards
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_node.storage.training_tables import read_recorded_round_ids
from fedledger_registry.errors import NewerFormatError
from fedledger_registry.identity import Identity, RandomSecret, save_identity
from fedledger_registry.storage.ledger_files import CheckpointDatabase

NEWER_VERSION = 99
PASSWORD = "a long password"
SECRET = RandomSecret(bytes(32))

DATABASE_OPENERS = {
    "node_database": lambda directory: NodeDatabase(directory, "ab" * 32),
    "access_database": TokenService,
    "scoring_database": ScoringStore,
    "ledger_checkpoint": lambda directory: CheckpointDatabase(directory.ledger_checkpoint),
}
"""For each database attribute of `NodeDirectory`, the function that opens it in a running node."""
OTHER_DATABASE_READERS = [
    ("access_database", AuditLog),
    ("node_database", read_recorded_round_ids),
    ("scoring_database", lambda directory: erase_cards(directory, {b"card"}, derive_event_id)),
]


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "node").mkdir()
    return NodeDirectory(tmp_path / "node")


@pytest.fixture
def assert_rejected(tmp_path):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def assert_rejected(subject, read, error_type=NewerFormatError):
        """Assert that `read()` names `subject` and its version, and changes no file."""
        files_before = read_files()
        with pytest.raises(error_type) as raised:
            read()
        assert f"{subject} has format version {NEWER_VERSION};" in raised.value.cause
        assert read_files() == files_before

    return assert_rejected


def set_header_version(path, title):
    current, newer = (f"{title} {version}".encode() for version in (1, NEWER_VERSION))
    assert path.read_bytes().startswith(current)
    path.write_bytes(path.read_bytes().replace(current, newer, 1))


def set_document_version(path):
    document = json.loads(path.read_bytes())
    assert document["format"] < NEWER_VERSION
    path.write_text(json.dumps(document | {"format": NEWER_VERSION}))


def test_every_database_has_an_opener(directory):
    databases = {name for name, path in vars(directory).items() if path.suffix == DATABASE_SUFFIX}
    assert databases == DATABASE_OPENERS.keys()


@pytest.mark.parametrize(
    ("attribute", "read"), [*DATABASE_OPENERS.items(), *OTHER_DATABASE_READERS]
)
def test_newer_database_is_rejected(directory, assert_rejected, attribute, read):
    DATABASE_OPENERS[attribute](directory).close()
    path = getattr(directory, attribute)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA user_version = {NEWER_VERSION}")
    assert_rejected(path, lambda: read(directory))


def test_newer_scoring_journal_is_rejected(directory, assert_rejected):
    ScoringStore(directory).close()
    reserve_decision_ids(directory, 7)
    path = directory.get_scoring_journal(7)
    set_header_version(path, "fedledger journal")
    assert_rejected(path, lambda: ScoringStore(directory))


def test_newer_scoring_key_is_rejected(directory, assert_rejected):
    load_scoring_key(directory)
    set_header_version(directory.scoring_key_file, "fedledger scoring key")
    assert_rejected(directory.scoring_key_file, lambda: load_scoring_key(directory))


def test_newer_backup_is_rejected(directory, assert_rejected, tmp_path):
    for path in (directory.keystore, directory.consortium_file):
        path.write_text("{}")
    archive = tmp_path / "backup"
    create_backup(directory.path, archive, PASSWORD)
    set_header_version(archive, "fedledger backup")
    destination = NodeDirectory(tmp_path / "restored")
    destination.path.mkdir()
    destination.lock_file.touch()
    assert_rejected("The backup", lambda: check_backup(archive, PASSWORD))
    assert_rejected("The backup", lambda: restore_backup(archive, destination.path, PASSWORD))


@pytest.mark.parametrize("attribute", ["keystore", "pending_keystore"])
def test_newer_keystore_is_rejected(directory, assert_rejected, attribute):
    for path in (directory.keystore, directory.pending_keystore):
        save_identity(path, Identity(), SECRET)
    set_document_version(getattr(directory, attribute))
    assert_rejected("keystore", lambda: Keyring(directory, SECRET))


def test_newer_usage_document_is_rejected(directory, assert_rejected):
    store = UsageStore(directory)
    store.save(7, Usage(processor_seconds=1.5, peak_bytes=100))
    (path,) = directory.round_usage.iterdir()
    set_document_version(path)
    assert_rejected("resource usage", lambda: store.find(7))


def test_newer_operator_override_is_rejected(directory, assert_rejected):
    save_operator_override(directory, 7)
    set_document_version(directory.operator_override_file)
    assert_rejected("`fedledger node vouch`", lambda: load_operator_override(directory))


def test_newer_snapshot_manifest_is_rejected(directory, assert_rejected, tmp_path):
    (rows_file := tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    store = SnapshotStore(directory.snapshots)
    snapshot = store.add(rows_file)
    (path,) = directory.snapshots.glob("*/*.json")
    set_document_version(path)
    assert_rejected(snapshot.subject, lambda: store.get(snapshot.digest))
    assert_rejected(snapshot.subject, lambda: store.add(rows_file))


def test_newer_round_seed_cannot_be_resumed(directory, assert_rejected):
    key = bytes(32)
    with closing(RoundJournal(directory, 7)) as journal:
        journal.create(key)
        (path,) = directory.round_journals.glob("*.seed")
        set_document_version(path)
        assert_rejected("seed of the round", lambda: journal.resume(key), CannotResumeError)
