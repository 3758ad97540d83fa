"""The scoring database, and the journal that keeps payments from waiting for it.

A decision is appended to a journal file before its response is sent. A background thread moves
the journal's rows into the database.
"""

import json
import os
import re
import secrets
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import batched, chain
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.errors import InvalidInputError, NewerFormatError, UnavailableError
from fedledger_registry.storage.database import Migration, open_database
from fedledger_registry.storage.files import DiskFullError, write_atomically

type Row = tuple[Any, ...]

_VERSION_1 = """
CREATE TABLE settings (model TEXT PRIMARY KEY, content TEXT NOT NULL);
CREATE TABLE decisions (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, model TEXT NOT NULL, version INTEGER NOT NULL,
    token BLOB NOT NULL, card BLOB, occurred REAL, score REAL NOT NULL, threshold REAL NOT NULL,
    calibrated REAL, shadow_version INTEGER, shadow_score REAL, features BLOB NOT NULL
);
CREATE INDEX decisions_by_token ON decisions (token);
CREATE TABLE labels (
    token BLOB, known REAL, fraud INTEGER, PRIMARY KEY (token, known, fraud)
) WITHOUT ROWID;
CREATE TABLE events (
    mark INTEGER, timeline INTEGER, key BLOB, time REAL NOT NULL, value REAL, since REAL NOT NULL,
    until REAL NOT NULL, PRIMARY KEY (mark, timeline, key)
) WITHOUT ROWID
"""
_VERSION_2 = """
CREATE TABLE archived_events (
    mark INTEGER, timeline INTEGER, key BLOB, time REAL, value REAL, since REAL NOT NULL,
    until REAL NOT NULL, PRIMARY KEY (timeline, key, time, mark), UNIQUE (mark, timeline, key)
) WITHOUT ROWID;
CREATE TABLE archive_horizons (timeline INTEGER PRIMARY KEY, time REAL NOT NULL)
"""
MIGRATIONS: tuple[Migration, ...] = (_VERSION_1, _VERSION_2)

_INSERT_DECISIONS = "INSERT OR IGNORE INTO decisions VALUES {}"
# As in memory, a repeated transaction replaces its event and keeps the event's fraud report.
# SQLite reads 1e999 as infinity.
REPLACE_REPEATED_EVENT = """ON CONFLICT DO UPDATE SET time = excluded.time, value = excluded.value,
    since = iif(excluded.since < 1e999, excluded.since, since),
    until = iif(excluded.since < 1e999, excluded.until, until)"""
_UPSERT_EVENTS = (
    "INSERT INTO events (timeline, key, time, value, since, until, mark) VALUES {} "
    + REPLACE_REPEATED_EVENT
)
_DECISION_BLOB_COLUMNS = (4, 5, 12)
_EVENT_BLOB_COLUMNS = (1,)
_ROWS_PER_STATEMENT = 128
_IDS_SKIPPED_AFTER_CRASH = 1_000_000

_JOURNAL_HEADER = b"fedledger journal 1"
_JOURNAL_PROBE = b"\n".ljust(1 << 14)
"""A blank line that is too long for the unused part of a file's last block."""
_KEY_HEADER = b"fedledger scoring key 1\n"
_KEY_BYTES = 32


class ScoringStore:
    """The scoring database with its journal. Any thread can use it.

    Attributes:
        lock: Guards the journal, `next_id` and the in-memory event history. No thread waits for
            the disk while it holds this lock.
        next_id: The id of the next decision.
    """

    def __init__(self, directory: NodeDirectory) -> None:
        """Open the database in `directory`, and recover the rows of any journals left there.

        Raises:
            NewerFormatError: A later release wrote the database or a journal.
            InvalidInputError: The database or a journal cannot be read.
        """
        directory.scoring.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self.lock = threading.Lock()
        self._writer_lock = threading.RLock()
        self._is_in_transaction = False
        self._pending_decisions: list[Row] = []
        self._pending_events: list[Row] = []

        journals = directory.list_scoring_journals()
        self._closed_journals = list(journals.values())
        for path in self._closed_journals:
            for decisions, events in read_journal(path):
                self._pending_decisions += _decode_blobs(decisions, _DECISION_BLOB_COLUMNS)
                self._pending_events += _decode_blobs(events, _EVENT_BLOB_COLUMNS)

        # The database is opened last, so that a rejected journal leaves it unmigrated.
        self._writer = self._connect()
        (last_id,) = self._writer.execute("SELECT coalesce(max(id), 0) FROM decisions").fetchone()
        if journals:
            # A power failure can lose decisions whose ids clients have seen. Never reuse them.
            recovered_ids = (row[0] for row in self._pending_decisions)
            last_id = max(last_id, *journals, *recovered_ids) + _IDS_SKIPPED_AFTER_CRASH
        self.next_id: int = last_id + 1
        self._id_after_skip = self.next_id if journals else None
        self._journal = _Journal(directory.get_scoring_journal(self.next_id))
        self.flush()

    def append(self, decisions: list[Row], events: list[Row]) -> None:
        """Append rows to the journal. The caller holds `lock`.

        All of the rows are stored, or none. They survive the end of the process, but the call does
        not wait for the disk.

        Args:
            decisions: Rows of the table `decisions`, with consecutive ids from `next_id`.
            events: Rows of (history id, key, time, value, fraud start, fraud end, event id).

        Raises:
            UnavailableError: The disk is full, or the journal cannot be written.
        """
        # The line break comes first, so that a truncated line does not corrupt the next one.
        line = to_json((decisions, events), bytes_mode="hex", inf_nan_mode="constants")
        self._journal.append(b"\n" + line)
        self.next_id += len(decisions)
        self._pending_decisions += decisions
        self._pending_events += events

    def is_writable(self) -> bool:
        """Return whether `append` would succeed now, by a trial write to the journal."""
        with self.lock:
            return self._journal.is_writable()

    def flush(self) -> None:
        """Move all appended rows into the database durably, and delete the processed journals."""
        with self._writer_lock:
            next_path = self._directory.get_scoring_journal(self.next_id)
            if self._pending_decisions and self._journal.path != next_path:
                self._rotate_journal(_Journal(next_path))
            with self.lock:
                decisions = self._pending_decisions.copy()
                events = self._pending_events.copy()
            if decisions:
                with self._writer:
                    execute_in_batches(self._writer, _INSERT_DECISIONS, decisions)
                    execute_in_batches(self._writer, _UPSERT_EVENTS, events)
                with self.lock:
                    del self._pending_decisions[: len(decisions)]
                    del self._pending_events[: len(events)]
            while self._closed_journals:
                self._closed_journals.pop(0).unlink()

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Flush, and then open one durable transaction. A nested block joins the outer one."""
        with self._writer_lock:
            if self._is_in_transaction:
                yield self._writer
                return
            self.flush()
            self._is_in_transaction = True
            try:
                with self._writer:
                    yield self._writer
            finally:
                self._is_in_transaction = False

    @contextmanager
    def open_reader(self, *, flush: bool = True) -> Iterator[sqlite3.Connection]:
        """Open a separate connection. Only with `flush` does it see every decision made so far."""
        if flush:
            self.flush()
        with closing(self._connect()) as connection:
            yield connection

    def close(self) -> None:
        """Flush, and close the database and the journal."""
        with self._writer_lock:
            self.flush()
            self._writer.close()
            with self.lock:
                self._journal.close()
                # Until a decision follows skipped ids, only the journal's name records the skip.
                if not self._pending_decisions and self.next_id != self._id_after_skip:
                    self._journal.path.unlink()

    def _rotate_journal(self, new_journal: _Journal) -> None:
        with self.lock:
            old_journal = self._journal
            self._journal = new_journal
        old_journal.close()
        self._closed_journals.append(old_journal.path)

    def _connect(self) -> sqlite3.Connection:
        connection = open_database(self._directory.scoring_database, MIGRATIONS)
        connection.execute("PRAGMA cache_size = -32000")
        return connection


class _Journal:
    """An append-only file with one line of JSON for each batch of rows."""

    def __init__(self, path: Path) -> None:
        write_atomically(path, _JOURNAL_HEADER)
        self.path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)

    def append(self, content: bytes) -> None:
        try:
            written_size = os.write(self._descriptor, content)
        except OSError as error:
            raise UnavailableError(
                f"The decision log in {self.path.parent} cannot be written: {error.strerror}.",
                "No transaction was scored. Check the disk and its free space.",
            ) from error
        if written_size < len(content):
            raise DiskFullError(self.path.parent)

    def is_writable(self) -> bool:
        try:
            size = os.fstat(self._descriptor).st_size
            written_size = os.write(self._descriptor, _JOURNAL_PROBE)
            os.ftruncate(self._descriptor, size)
        except OSError:
            return False
        return written_size == len(_JOURNAL_PROBE)

    def close(self) -> None:
        os.close(self._descriptor)
        self._descriptor = -1  # The system may assign the number to another file.


def read_journal(path: Path) -> Iterator[list[list[list[Any]]]]:
    """Yield the decisions and the events of each line of the journal at `path`.

    Binary values are hex strings. A line that a crash truncated is skipped.

    Raises:
        NewerFormatError: A later release wrote the journal.
        InvalidInputError: The file is not a scoring journal.
    """
    header, *lines = path.read_bytes().split(b"\n")
    if header.rstrip(b"\0") != _JOURNAL_HEADER:
        _reject_newer_format(path, header, b"fedledger journal")
        raise InvalidInputError(f"{path} is not a scoring journal.", "Restore it from a backup.")
    for line in lines:
        try:
            yield json.loads(line)
        except ValueError:
            continue


def reserve_decision_ids(directory: NodeDirectory, last_id: int) -> None:
    """Make the next `ScoringStore` in `directory` assign only decision ids above `last_id`."""
    if directory.scoring.is_dir():
        _Journal(directory.get_scoring_journal(last_id)).close()


def load_scoring_key(directory: NodeDirectory) -> bytes:
    """Return the key of the pseudonyms in the scoring database. Create it if neither exists.

    The key has its own file, so a copy of the database alone lets nobody test a card number.

    Raises:
        NewerFormatError: A later release wrote the key file.
        InvalidInputError: The database exists, and the key file is missing or corrupt.
    """
    path = directory.scoring_key_file
    if not directory.scoring.exists() and not path.exists():
        write_atomically(path, _KEY_HEADER + secrets.token_bytes(_KEY_BYTES))
    content = path.read_bytes() if path.exists() else b""
    if not content.startswith(_KEY_HEADER) or len(content) != len(_KEY_HEADER) + _KEY_BYTES:
        _reject_newer_format(path, content, b"fedledger scoring key")
        raise InvalidInputError(
            f"{path} is missing or corrupt.",
            "Restore it from a backup: the decision log cannot be read without it.",
        )
    return content.removeprefix(_KEY_HEADER)


def execute_in_batches(connection: sqlite3.Connection, sql: str, rows: Sequence[Row]) -> None:
    """Run `sql` for batches of `rows`, with each batch's placeholders in place of its `{}`.

    `executemany` would release and reacquire the GIL for every row, and compete with requests.
    """
    for batch in batched(rows, _ROWS_PER_STATEMENT, strict=False):
        placeholders = f"({','.join('?' * len(batch[0]))})"
        connection.execute(sql.format(",".join([placeholders] * len(batch))), [*chain(*batch)])


def _reject_newer_format(path: Path, content: bytes, title: bytes) -> None:
    if (match := re.match(title + rb" (\d{1,9})\b", content)) and int(match[1]) > 1:
        raise NewerFormatError(str(path), int(match[1]), 1)


def _decode_blobs(rows: list[list[Any]], blob_columns: tuple[int, ...]) -> Iterator[Row]:
    for row in rows:
        yield tuple(
            bytes.fromhex(value) if value and column in blob_columns else value
            for column, value in enumerate(row)
        )
