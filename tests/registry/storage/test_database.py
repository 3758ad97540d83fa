"""The migrations of `open_database`."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from fedledger_registry.errors import InvalidInputError, NewerFormatError
from fedledger_registry.storage.database import open_database

CREATE = "CREATE TABLE payments (cents INTEGER); INSERT INTO payments VALUES (250);"
ADD_COLUMN = "ALTER TABLE payments ADD COLUMN currency TEXT DEFAULT 'EUR';"

KILLED_PROCESS = f"""
import os, signal, sys
from pathlib import Path
from fedledger_registry.storage.database import open_database

def write_and_die(connection):
    connection.execute("PRAGMA cache_size = 1")  # Uncommitted pages then reach the disk.
    connection.executemany("INSERT INTO payments VALUES (1, ?)", [("x" * 4000,)] * 500)
    os.kill(os.getpid(), signal.SIGKILL)

open_database(Path(sys.argv[1]), [{CREATE!r}, {ADD_COLUMN!r}, write_and_die])
"""

CONCURRENT_PROCESS = f"""
import sys
from pathlib import Path
from fedledger_registry.storage.database import open_database

print("ready", flush=True)
for line in sys.stdin:
    open_database(Path(line.strip()), [{CREATE!r}, "UPDATE payments SET cents = 2 * cents"]).close()
    print("migrated", flush=True)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "payments.sqlite"


def double_amounts(connection):
    connection.execute("UPDATE payments SET cents = 2 * cents")


def read_version_and_rows(path):
    with closing(sqlite3.connect(path)) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        return version, connection.execute("SELECT * FROM payments").fetchall()


def test_new_database_runs_every_migration_and_is_private(path):
    open_database(path, [CREATE, ADD_COLUMN, double_amounts]).close()
    assert read_version_and_rows(path) == (3, [(500, "EUR")])
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("stored_version", [1, 2, 3])
def test_only_pending_migrations_run(path, stored_version):
    migrations = [CREATE, double_amounts, ADD_COLUMN]
    open_database(path, migrations[:stored_version]).close()
    open_database(path, migrations).close()
    assert read_version_and_rows(path) == (3, [(500, "EUR")])


def test_connection_still_rolls_back_after_migrating(path):
    with (
        closing(open_database(path, [CREATE])) as connection,
        pytest.raises(KeyError),
        connection,
    ):
        double_amounts(connection)
        raise KeyError
    assert read_version_and_rows(path) == (1, [(250,)])


@pytest.mark.parametrize(
    ("failing_migration", "error_type"),
    [
        ("DELETE FROM payments; DROP TABLE missing;", sqlite3.OperationalError),
        (lambda connection: 1 / 0, ZeroDivisionError),
    ],
)
def test_failed_migration_rolls_back_all_pending_migrations(path, failing_migration, error_type):
    open_database(path, [CREATE]).close()
    with pytest.raises(error_type):
        open_database(path, [CREATE, ADD_COLUMN, double_amounts, failing_migration])
    assert read_version_and_rows(path) == (1, [(250,)])


def test_process_killed_during_migration_leaves_previous_version(path):
    open_database(path, [CREATE]).close()
    process = subprocess.run([sys.executable, "-c", KILLED_PROCESS, path], timeout=300)
    assert process.returncode == -signal.SIGKILL
    assert path.with_name(f"{path.name}-wal").stat().st_size > 1_000_000
    assert read_version_and_rows(path) == (1, [(250,)])
    open_database(path, [CREATE, ADD_COLUMN]).close()
    assert read_version_and_rows(path) == (2, [(250, "EUR")])


@pytest.mark.parametrize("journal_mode", ["WAL", "DELETE"])
def test_newer_version_is_rejected_by_name_and_left_unchanged(path, journal_mode):
    with closing(open_database(path, [CREATE, ADD_COLUMN, double_amounts])) as connection:
        connection.execute(f"PRAGMA journal_mode = {journal_mode}")
    content = path.read_bytes()
    cause = r"payments\.sqlite has format version 3; this release reads 2\. Upgrade"
    with pytest.raises(NewerFormatError, match=cause):
        open_database(path, [CREATE, ADD_COLUMN])
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_non_database_file_is_rejected_and_left_unchanged(tmp_path):
    path = tmp_path / "notes.sqlite"
    path.write_bytes(content := b"not a database " * 100)
    with pytest.raises(InvalidInputError, match=r"notes\.sqlite cannot be read"):
        open_database(path, [CREATE])
    assert path.read_bytes() == content


def test_concurrent_processes_apply_each_migration_once(tmp_path):
    command = [sys.executable, "-c", CONCURRENT_PROCESS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(2)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
        for index in range(40):
            path = tmp_path / f"{index}.sqlite"
            if index % 2:
                open_database(path, [CREATE]).close()
            for process in processes:
                print(path, file=process.stdin, flush=True)
            assert [process.stdout.readline() for process in processes] == ["migrated\n"] * 2
            assert read_version_and_rows(path) == (2, [(500,)])


def test_opening_waits_for_writer_that_blocks_the_switch_to_wal(path, monkeypatch):
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr("time.sleep", lambda seconds: writer.rollback())
        open_database(path, [CREATE]).close()
    assert read_version_and_rows(path) == (1, [(250,)])
