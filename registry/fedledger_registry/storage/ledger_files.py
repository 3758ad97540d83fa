"""The files of a ledger client: the checkpoint database and the head file."""

import os
import re
import sqlite3
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedledger_registry.errors import InvalidInputError, NewerFormatError
from fedledger_registry.storage.cache_database import discard_cache, open_cache_database
from fedledger_registry.storage.database import convert_sqlite_errors

_CHECKPOINT_MIGRATIONS = [
    """
    CREATE TABLE summary (id INTEGER PRIMARY KEY, content BLOB NOT NULL);
    CREATE TABLE entries (name TEXT, key TEXT, since INTEGER, content BLOB NOT NULL,
        UNIQUE (name, key, since));
    CREATE TABLE places (name TEXT, place INTEGER, key BLOB NOT NULL, PRIMARY KEY (name, place))
        WITHOUT ROWID
    """
]
"""If the fields of an entry or a statement change, append a migration that empties the tables."""

_HEAD_FORMAT = 1


class CheckpointDatabase:
    """The thread-safe storage of a ledger checkpoint, whose values are opaque bytes.

    `summary` has one row, with the state's small attributes. `entries` has every saved version of
    each entry of the state's large tables, with the statement count `since` which it applies.
    `places` has the keys of each table in insertion order.

    A read raises `DatabaseAccessError` if the database is closed or locked or the disk fails, and
    one of `CORRUPTION_ERRORS` if the file is corrupt.
    """

    def __init__(self, path: Path) -> None:
        """Open or create the database at `path`."""
        self._path = path
        self._lock = threading.Lock()
        self._connection = open_cache_database(path, _CHECKPOINT_MIGRATIONS)

    def read_summary(self) -> bytes | None:
        """Return the summary, or `None` if nothing was saved."""
        return self._read_value("SELECT content FROM summary")

    def read_entry(self, table_name: str, key: str, statement_count: int) -> bytes | None:
        """Return the entry for `key` in `table_name` as of `statement_count`, or `None`."""
        return self._read_value(
            "SELECT content FROM entries WHERE name = ? AND key = ? AND since <= ? "
            "ORDER BY since DESC LIMIT 1",
            table_name,
            key,
            statement_count,
        )

    def read_key(self, table_name: str, index: int) -> bytes | None:
        """Return the key at `index` in the insertion order of `table_name`, or `None`."""
        return self._read_value(
            "SELECT key FROM places WHERE name = ? AND place = ?", table_name, index
        )

    def write(
        self,
        summary: bytes,
        entries: Iterable[tuple[str, str, int, bytes]],
        keys: Iterable[tuple[str, int, bytes]],
    ) -> None:
        """Save a state in one transaction.

        Args:
            summary: The new summary.
            entries: The table name, key, statement count and content of each changed entry.
            keys: The table name, index and key of each added entry.

        Raises:
            DiskFullError: The disk is full.
            DatabaseAccessError: The write failed for another reason.
        """
        with self._lock, convert_sqlite_errors(sqlite3.Error), self._connection as connection:
            connection.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?)", entries)
            connection.executemany("REPLACE INTO places VALUES (?, ?, ?)", keys)
            connection.execute("REPLACE INTO summary VALUES (1, ?)", (summary,))

    def reset(self, reason: str) -> None:
        """Replace the database with an empty one, and log the `reason`."""
        with self._lock:
            self._connection.close()
            discard_cache(self._path, reason)
            self._connection = open_cache_database(self._path, _CHECKPOINT_MIGRATIONS)

    def close(self) -> None:
        """Close the database."""
        with self._lock:
            self._connection.close()

    def _read_value(self, query: str, *parameters: object) -> bytes | None:
        with self._lock, convert_sqlite_errors(sqlite3.OperationalError, sqlite3.ProgrammingError):
            row = self._connection.execute(query, parameters).fetchone()
        return row[0] if row else None


def write_head_file(path: Path, head: str) -> None:
    """Overwrite `path` with the format version and `head`.

    The write is not synchronized to disk and errors are ignored, because an older head is still
    part of the history.
    """
    with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(f"{_HEAD_FORMAT} {head}\n")


def read_head_file(path: Path) -> str | None:
    """Return the head in `path`, or `None` if the file is missing or empty.

    Raises:
        NewerFormatError: A later release wrote the file.
        InvalidInputError: The file is malformed.
    """
    content = path.read_bytes() if path.exists() else b""
    if not content:
        return None
    if match := re.fullmatch(rb"%d ([0-9a-f]{64})\n" % _HEAD_FORMAT, content):
        return match[1].decode()
    if (match := re.match(rb"(\d{1,9}) ", content)) and int(match[1]) > _HEAD_FORMAT:
        raise NewerFormatError(str(path), int(match[1]), _HEAD_FORMAT)
    raise InvalidInputError(
        f"{path} is not a ledger head in a format version that this release knows.",
        "Restore it from a backup.",
    )
