"""The round journal, and durable writes under a kill or a full disk."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest

from fedledger_node.storage import round_journal
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.round_journal import CannotResumeError, RoundJournal
from fedledger_node.storage.snapshots import write_part
from fedledger_registry.storage.database import open_database
from fedledger_registry.storage.files import DiskFullError, write_atomically

KEY = b"k" * 32
FIRST_DIGEST = b"1" * 32
SECOND_DIGEST = b"2" * 32
ROUND_ID = 7


@pytest.fixture
def secret(tmp_path):
    """The secret of a closed journal that has recorded one vector."""
    journal = RoundJournal(NodeDirectory(tmp_path), ROUND_ID)
    secret = journal.create(KEY)
    journal.record(1, FIRST_DIGEST)
    journal.close()
    return secret


@pytest.fixture
def journal(tmp_path):
    with closing(RoundJournal(NodeDirectory(tmp_path), ROUND_ID)) as journal:
        yield journal


def test_replay_accepts_only_recorded_digests_and_ignores_partial_entry(secret, journal, tmp_path):
    with (tmp_path / "open-rounds" / "7.sent").open("ab") as hash_file:
        hash_file.write(b"partial")
    assert journal.resume(KEY) == secret
    with pytest.raises(CannotResumeError, match="differs at sum 1"):
        journal.record(1, SECOND_DIGEST)
    journal.record(1, FIRST_DIGEST)
    journal.record(2, SECOND_DIGEST)
    journal.resume(KEY)
    with pytest.raises(CannotResumeError, match="differs at sum 2"):
        journal.record(2, FIRST_DIGEST)


def test_secret_depends_on_key_and_inodes_and_is_erased(secret, journal, tmp_path):
    assert journal.resume(b"x" * 32) != secret
    copy_path = shutil.copytree(tmp_path, tmp_path / "copy", copy_function=shutil.copyfile)
    copy = RoundJournal(NodeDirectory(copy_path), ROUND_ID)
    assert copy.resume(KEY) != secret
    copy.close()
    files = list((tmp_path / "open-rounds").iterdir())
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 2
    journal.erase()
    assert not RoundJournal.list_round_ids(NodeDirectory(tmp_path))
    with pytest.raises(CannotResumeError, match="seed is missing"):
        journal.resume(KEY)


def test_restored_journal_cannot_resume(secret, journal, tmp_path):
    os.truncate(hash_file := tmp_path / "open-rounds" / "7.sent", 0)
    os.utime(hash_file, (time.time() - 60,) * 2)
    with pytest.raises(CannotResumeError, match="restored"):
        journal.resume(KEY)


def test_other_release_cannot_resume(secret, journal, monkeypatch):
    monkeypatch.setattr(round_journal, "_get_release", lambda: "99.0")
    with pytest.raises(CannotResumeError, match=r"release .* started the round"):
        journal.resume(KEY)


def test_kill_during_atomic_write_keeps_previous_content(tmp_path):
    write_atomically(path := tmp_path / "model", b"old")
    program = """
import os, pathlib, sys
from fedledger_registry.storage.files import write_atomically
os.fsync = lambda _: os.kill(os.getpid(), 9)
write_atomically(pathlib.Path(sys.argv[1]), b"new")
"""
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_parquet_write_on_full_disk_raises_disk_full():
    with pytest.raises(DiskFullError):
        write_part(pl.DataFrame({"row": range(100_000)}), Path("/dev/full"))


def test_full_database_rolls_back_and_stays_usable(tmp_path):
    database = open_database(tmp_path / "rows.sqlite", ["CREATE TABLE rows (content BLOB)"])

    def insert_blobs(*sizes):
        with database:
            database.executemany("INSERT INTO rows VALUES (?)", [(bytes(size),) for size in sizes])

    insert_blobs(1)
    database.execute("PRAGMA max_page_count = 3")
    with pytest.raises(DiskFullError, match="is full"):
        insert_blobs(2, 100_000)
    database.execute("PRAGMA max_page_count = 1000")
    insert_blobs(100_000)
    assert database.execute("SELECT length(content) FROM rows").fetchall() == [(1,), (100_000,)]
    database.close()
