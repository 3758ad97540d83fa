"""Backing up and restoring synthetic data directories."""

import functools
import io
import itertools
import random
import sqlite3
import tarfile
import threading
import tracemalloc
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger_node.admin.backup import check_backup, create_backup, restore_backup
from fedledger_node.storage import backup_archive, backup_files
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry import errors
from fedledger_registry.storage.database import open_database

PASSWORD = "a long password"
INCLUDED_FILES = {
    "keystore.json": b"keys",
    "consortium.json": b"{}",
    "head": b"1 head",
    "snapshots/ab/table.parquet": random.Random(0).randbytes(50_000),
    "from a newer release/\N{SNOWMAN}": b"",
}
EXCLUDED_PATHS = ["open-rounds/3/seed", "uploads/a/rows.csv", "models/.writing-a", "ledger.sqlite"]


@pytest.fixture(scope="module", autouse=True)
def fast_key_derivation():
    with pytest.MonkeyPatch.context() as patch:
        fast_scrypt = functools.partial(backup_archive.Scrypt, n=2, r=8, p=1)
        patch.setattr(backup_archive, "Scrypt", lambda salt, length, **_: fast_scrypt(salt, length))
        yield


def populate_directory(directory):
    for name, content in (INCLUDED_FILES | dict.fromkeys(EXCLUDED_PATHS, b"x")).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


@pytest.fixture
def node_directory(tmp_path):
    return populate_directory(tmp_path / "node")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archive")
    create_backup(populate_directory(directory / "node"), directory / "backup", PASSWORD)
    return directory / "backup"


def back_up_and_restore(node_directory):
    """Back up `node_directory`, restore it into a sibling directory, and return that."""
    archive = node_directory.with_name("backup")
    restored = node_directory.with_name("restored")
    create_backup(node_directory, archive, PASSWORD)
    restore_backup(archive, restored, PASSWORD)
    return restored


def test_restore_recovers_all_files_except_round_secrets_and_temporaries(archive, tmp_path):
    restored = tmp_path / "restored"
    assert restore_backup(archive, restored, PASSWORD).file_count == len(INCLUDED_FILES)
    restored_files = [path for path in restored.rglob("*") if path.is_file()]
    assert {name: (restored / name).read_bytes() for name in INCLUDED_FILES} == INCLUDED_FILES
    assert not any((restored / name).exists() for name in EXCLUDED_PATHS)
    assert not any(path.stat().st_mode & 0o077 for path in [archive, restored, *restored_files])
    assert INCLUDED_FILES["snapshots/ab/table.parquet"][:32] not in archive.read_bytes()
    assert b"keystore.json" not in archive.read_bytes()


@given(st.floats(0, 1, exclude_max=True), st.sampled_from(["flip", "truncate", "append"]))
def test_corrupt_archive_is_rejected_and_leaves_no_files(archive, fraction, corruption):
    content = archive.read_bytes()
    offset = int(fraction * len(content))
    flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
    corrupt_archive = archive.with_name("corrupt")
    variants = {"flip": flipped, "truncate": content[:offset], "append": content + b"\0"}
    corrupt_archive.write_bytes(variants[corruption])
    with pytest.raises(errors.FedledgerError):
        check_backup(corrupt_archive, PASSWORD)
    with pytest.raises(errors.FedledgerError):
        restore_backup(corrupt_archive, archive.with_name("new"), PASSWORD)
    assert [path.name for path in archive.with_name("new").iterdir()] == ["lock"]


def test_wrong_password_and_newer_format_have_distinct_errors(archive, tmp_path):
    with pytest.raises(errors.IntegrityError, match="password is wrong"):
        check_backup(archive, "another password")
    (tmp_path / "newer").write_bytes(archive.read_bytes().replace(b"backup 1", b"backup 2", 1))
    with pytest.raises(errors.InvalidInputError, match="version 2"):
        check_backup(tmp_path / "newer", PASSWORD)


@pytest.mark.parametrize(
    ("name", "entry_type"),
    [
        ("../escaped", tarfile.REGTYPE),
        ("a/../../../escaped", tarfile.REGTYPE),
        ("{outside}/escaped", tarfile.REGTYPE),
        ("lock", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_unsafe_archive_entry_is_rejected(tmp_path, name, entry_type):
    entry = tarfile.TarInfo(name.format(outside=tmp_path))
    entry.type = entry_type
    entry.linkname = ".."
    with (
        (tmp_path / "backup").open("wb") as file,
        backup_archive.write_archive(file, PASSWORD) as tar,
    ):
        tar.addfile(entry, io.BytesIO())
    with pytest.raises(errors.IntegrityError, match="invalid entry"):
        restore_backup(tmp_path / "backup", tmp_path / "new", PASSWORD)
    assert {path.name for path in tmp_path.rglob("*")} == {"backup", "new", "lock"}


def test_existing_or_locked_destination_is_rejected(archive, node_directory, tmp_path):
    with pytest.raises(errors.ConflictError, match="not empty"):
        restore_backup(archive, node_directory, PASSWORD)
    (empty := tmp_path / "empty").mkdir()
    with NodeDirectory(empty).lock(), pytest.raises(errors.ConflictError, match="running"):
        restore_backup(archive, empty, PASSWORD)
    with pytest.raises(errors.ConflictError, match="exists"):
        create_backup(node_directory, archive, PASSWORD)
    with pytest.raises(errors.InvalidInputError, match="cannot be inside"):
        create_backup(node_directory, node_directory / "backup", PASSWORD)
    with (
        NodeDirectory(node_directory).lock_for_maintenance(),
        pytest.raises(errors.ConflictError, match="in progress"),
    ):
        create_backup(node_directory, tmp_path / "backup", PASSWORD)


def test_symlinked_directory_is_followed_and_broken_link_fails(node_directory, tmp_path):
    (node_directory / "snapshots").rename(tmp_path / "disk")
    (node_directory / "snapshots").symlink_to(tmp_path / "disk")
    assert (
        back_up_and_restore(node_directory) / "snapshots/ab/table.parquet"
    ).stat().st_size == 50_000
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    with pytest.raises(errors.InvalidInputError, match="broken or circular"):
        create_backup(node_directory, tmp_path / "out" / "backup", PASSWORD)
    assert not any((tmp_path / "out").iterdir())


def test_database_copy_is_consistent_under_concurrent_writes(node_directory):
    migrations = ["CREATE TABLE a (n, filler); CREATE TABLE b (n)", *[""] * 6]
    database = open_database(node_directory / "x.sqlite", migrations)
    started = threading.Event()
    stop = threading.Event()

    def insert_rows():
        while not stop.is_set():
            with database:
                database.execute("INSERT INTO a VALUES (1, zeroblob(5000))")
                database.execute("INSERT INTO b VALUES (1)")
            started.set()

    (writer := threading.Thread(target=insert_rows)).start()
    try:
        assert started.wait(60)
        restored = back_up_and_restore(node_directory)
    finally:
        stop.set()
        writer.join()
        database.close()
    with closing(open_database(restored / "x.sqlite", migrations)) as copy:
        sql = "SELECT (SELECT sum(n) FROM a), (SELECT sum(n) FROM b)"
        first_count, second_count = copy.execute(sql).fetchone()
    assert first_count == second_count > 0


@pytest.mark.parametrize("step", range(8))
def test_files_moved_during_backup_are_included(node_directory, monkeypatch, step):
    (node_directory / "scoring").mkdir()
    (journal := node_directory / "scoring/journal-1").write_text("decision")
    (node_directory / "keystore.next.json").write_text("new keys")
    log = open_database(node_directory / "scoring/log.sqlite", ["CREATE TABLE t (x)"])
    add_file = backup_files._add_file
    steps = itertools.count()

    def move_files_and_add_file(*arguments):
        if next(steps) == step:
            with log:
                log.execute("INSERT INTO t VALUES ('decision')")
            journal.unlink()
            (node_directory / "keystore.next.json").replace(node_directory / "keystore.json")
        return add_file(*arguments)

    monkeypatch.setattr(backup_files, "_add_file", move_files_and_add_file)
    with closing(log):
        restored = back_up_and_restore(node_directory)
    assert not journal.exists()
    assert any(b"decision" in path.read_bytes() for path in (restored / "scoring").iterdir())
    assert "new keys" in [path.read_text() for path in restored.glob("keystore*")]


def test_corrupt_database_is_not_restored(node_directory):
    with closing(sqlite3.connect(node_directory / "x.sqlite")) as database, database:
        database.execute("CREATE TABLE t AS SELECT zeroblob(100)")
    with (node_directory / "x.sqlite").open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 64)
    with pytest.raises(errors.IntegrityError, match=r"x\.sqlite is corrupt"):
        back_up_and_restore(node_directory)


def test_memory_use_is_independent_of_file_size(node_directory):
    with (node_directory / "large").open("wb") as file:
        file.truncate(48 << 20)
    tracemalloc.start()
    try:
        restored = back_up_and_restore(node_directory)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert (restored / "large").stat().st_size == 48 << 20
