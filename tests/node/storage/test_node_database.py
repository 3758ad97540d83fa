"""Opening and migrating the node's main database."""

import sqlite3
from contextlib import closing

import pytest

from fedledger_node.storage import node_database
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.node_database import MIGRATIONS, NodeDatabase
from fedledger_node.storage.training_tables import DatasetRepository, RoundRepository
from fedledger_node.storage.version_tables import PinRepository
from fedledger_registry.errors import InvalidInputError, NewerFormatError

CONSORTIUM_ID = "ab" * 32
SNAPSHOT_DIGEST = "12" * 32
ADD_COLUMN = """
ALTER TABLE datasets ADD COLUMN label TEXT;
UPDATE datasets SET label = upper(name)
"""


@pytest.fixture
def directory(tmp_path):
    """A directory whose database has the current format, a data set and a pin."""
    directory = NodeDirectory(tmp_path)
    with closing(NodeDatabase(directory, CONSORTIUM_ID)) as database:
        DatasetRepository(database).add("rows", SNAPSHOT_DIGEST)
        PinRepository(database).save("fraud", 3)
    return directory


def assert_rows_and_version(database, expected_version):
    assert database.fetch_value("PRAGMA user_version") == expected_version
    assert database.fetch_column("SELECT id FROM consortium") == [CONSORTIUM_ID]
    assert DatasetRepository(database).find_newest_digest("rows") == SNAPSHOT_DIGEST
    assert PinRepository(database).find("fraud") == 3


def test_database_of_other_consortium_is_rejected_and_kept(directory):
    with pytest.raises(InvalidInputError, match="belongs to another consortium"):
        NodeDatabase(directory, "cd" * 32)
    with closing(NodeDatabase(directory, CONSORTIUM_ID)) as database:
        assert_rows_and_version(database, len(MIGRATIONS))


def test_round_of_format_1_has_no_fallback_after_migration(tmp_path, monkeypatch):
    directory = NodeDirectory(tmp_path)
    monkeypatch.setattr(node_database, "MIGRATIONS", MIGRATIONS[:1])
    with closing(NodeDatabase(directory, CONSORTIUM_ID)) as database:
        database.execute("INSERT INTO rounds VALUES (4, ?, 0.2, 'salt', NULL)", SNAPSHOT_DIGEST)

    monkeypatch.undo()
    with closing(NodeDatabase(directory, CONSORTIUM_ID)) as database:
        rounds = RoundRepository(database)
        assert rounds.find_selection(4) == (SNAPSHOT_DIGEST, 0.2, None)
        assert (rounds.find_salt(4), rounds.find_fallback(4)) == ("salt", None)


def test_appended_migration_runs_once_and_keeps_rows(directory, monkeypatch):
    monkeypatch.setattr(node_database, "MIGRATIONS", (*MIGRATIONS, ADD_COLUMN))
    for _ in range(2):  # A second run of the migration would fail on the duplicate column.
        with closing(NodeDatabase(directory, CONSORTIUM_ID)) as database:
            assert_rows_and_version(database, len(MIGRATIONS) + 1)
            assert database.fetch_column("SELECT label FROM datasets") == ["ROWS"]

    monkeypatch.undo()
    with pytest.raises(NewerFormatError):
        NodeDatabase(directory, CONSORTIUM_ID)


def test_failed_migration_keeps_previous_version_and_rows(directory, monkeypatch):
    failing_migration = "DELETE FROM datasets; SELECT * FROM missing_table"
    monkeypatch.setattr(node_database, "MIGRATIONS", (*MIGRATIONS, failing_migration))
    with pytest.raises(sqlite3.OperationalError, match="missing_table"):
        NodeDatabase(directory, CONSORTIUM_ID)

    monkeypatch.undo()
    with closing(NodeDatabase(directory, CONSORTIUM_ID)) as database:
        assert_rows_and_version(database, len(MIGRATIONS))
