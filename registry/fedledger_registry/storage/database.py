"""Opening a SQLite database and migrating it to this release's format version."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Literal

from fedledger_registry.errors import InvalidInputError, NewerFormatError
from fedledger_registry.retry import Backoff, retry_call
from fedledger_registry.storage.files import DiskFullError, detect_disk_full

type Migration = str | Callable[[sqlite3.Connection], None]
"""A SQL script, or a function of the connection, that raises the format version by one.

It runs inside a transaction, which it must not commit.
"""

_DISK_FULL_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_LOCK_BACKOFF = Backoff(initial_delay=0.01, max_delay=0.5)
_LOCK_TIMEOUT_SECONDS = 600
"""How long to wait for another process that is creating or migrating the database."""


class DatabaseAccessError(OSError):
    """SQLite could not execute a statement. The message is SQLite's."""


@contextmanager
def convert_sqlite_errors(*error_types: type[sqlite3.Error]) -> Iterator[None]:
    """Raise any of `error_types` as `DatabaseAccessError`, so that callers need no `sqlite3`."""
    try:
        yield
    except error_types as error:
        raise DatabaseAccessError(str(error)) from error


class _SqliteConnection(sqlite3.Connection):
    """A connection whose transactions roll back and raise `DiskFullError` on a full disk."""

    directory: Path

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> Literal[False]:
        try:
            super().__exit__(error_type, error, traceback)
        except sqlite3.OperationalError as commit_error:
            self.raise_if_disk_full(commit_error)
            raise
        self.raise_if_disk_full(error)
        return False

    def raise_if_disk_full(self, error: BaseException | None) -> None:
        """Raise `DiskFullError` if `error` is SQLite's report of a full disk."""
        if getattr(error, "sqlite_errorcode", None) in _DISK_FULL_CODES:
            raise DiskFullError(self.directory) from error


def open_database(
    path: Path, migrations: Sequence[Migration], *, durable: bool = True
) -> sqlite3.Connection:
    """Open or create a database that only its owner can read, and apply its pending migrations.

    All pending migrations run in one transaction, so a crash or an error leaves the database at
    its previous version. If another process is migrating the database, this call waits for it.

    Args:
        path: The database file.
        migrations: Every migration, oldest first. The first creates the tables, and their count
            is the current format version. A released migration is never edited.
        durable: Whether a commit waits for the disk. If false, a commit survives the end of the
            process but not a power failure.

    Returns:
        A connection that any thread can use. The caller guards it with a lock.

    Raises:
        NewerFormatError: A later release wrote the database. It is left unchanged.
        InvalidInputError: The file is not a SQLite database.
        DiskFullError: The disk has no space for the database or a migration.
    """
    with detect_disk_full(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
    connection = sqlite3.connect(path, check_same_thread=False, factory=_SqliteConnection)
    connection.directory = path.parent
    try:
        version = _read_version(connection, path, len(migrations))
        with connection:
            _execute_when_unlocked(connection, "PRAGMA journal_mode = WAL")
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        if version < len(migrations):
            _migrate(connection, path, migrations)
    except BaseException:
        connection.close()
        raise
    return connection


def _execute_when_unlocked(connection: _SqliteConnection, statement: str) -> None:
    # SQLite's busy timeout is too short for a migration, and the switch to WAL mode ignores it.
    retry_call(
        lambda: connection.execute(statement).fetchall(),  # An unread result blocks commits.
        retry_on=sqlite3.OperationalError,
        should_retry=lambda error: getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"),
        backoff=_LOCK_BACKOFF,
        timeout=_LOCK_TIMEOUT_SECONDS,
    )


def _read_version(connection: _SqliteConnection, path: Path, supported_version: int) -> int:
    try:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    except sqlite3.DatabaseError as error:
        connection.raise_if_disk_full(error)  # An intact file must not be reported as corrupt.
        raise InvalidInputError(
            f"{path} cannot be read: {error}.", "Restore it from a backup."
        ) from error
    if version > supported_version:
        raise NewerFormatError(str(path), version, supported_version)
    if version < 0:
        raise InvalidInputError(f"{path} is not a Fedledger database: its version is {version}.")
    return version


def _migrate(connection: _SqliteConnection, path: Path, migrations: Sequence[Migration]) -> None:
    # In the legacy transaction mode, `executescript` would commit the open transaction.
    connection.autocommit = True
    try:
        _execute_when_unlocked(connection, "BEGIN IMMEDIATE")
        # The version is read again under the write lock: another process may have migrated.
        for migration in migrations[_read_version(connection, path, len(migrations)) :]:
            if isinstance(migration, str):
                connection.executescript(migration)
            else:
                migration(connection)
        connection.execute(f"PRAGMA user_version = {len(migrations)}")
        connection.execute("COMMIT")
    except sqlite3.OperationalError as error:
        # The caller closes the connection, which rolls the transaction back.
        connection.raise_if_disk_full(error)
        raise
    connection.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL
