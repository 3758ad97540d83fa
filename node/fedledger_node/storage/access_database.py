"""The SQLite database of a node's tokens and audit log."""

import sqlite3
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from fedledger_node.schemas.access import AuditEntry, TokenInfo
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.storage.database import Migration, open_database

_VERSION_1 = """
CREATE TABLE tokens (
    hash BLOB PRIMARY KEY, id TEXT NOT NULL UNIQUE, person TEXT NOT NULL, roles TEXT NOT NULL,
    issued_by TEXT NOT NULL, issued_at REAL NOT NULL, expires_at REAL, revoked_at REAL
) WITHOUT ROWID;
CREATE TABLE audit (
    number INTEGER PRIMARY KEY, at REAL NOT NULL, person TEXT, token_id TEXT, address TEXT,
    action TEXT NOT NULL, status INTEGER, detail TEXT NOT NULL
);
CREATE INDEX audit_by_person ON audit (person, number);
CREATE TRIGGER audit_is_never_changed BEFORE UPDATE ON audit
    BEGIN SELECT raise(ABORT, 'The audit log is append-only.'); END;
CREATE TRIGGER audit_is_never_cut BEFORE DELETE ON audit
    BEGIN SELECT raise(ABORT, 'The audit log is append-only.'); END
"""
MIGRATIONS: tuple[Migration, ...] = (_VERSION_1,)

_MAX_ROW_ID = 2**63 - 1


class TokenRow(NamedTuple):
    """A token without its secret. Times are in Unix seconds."""

    id: str
    person: str
    roles: str
    """The roles' names, separated by spaces."""
    issued_by: str
    issued_at: float
    expires_at: float | None
    revoked_at: float | None = None

    def to_info(self) -> TokenInfo:
        """Return the row as the API's type."""
        return TokenInfo.model_validate(self._asdict() | {"roles": self.roles.split()})


_TOKEN_COLUMNS = ", ".join(TokenRow._fields)
_SELECT_TOKEN = f"SELECT {_TOKEN_COLUMNS} FROM tokens WHERE hash = ?"


class TokenRepository:
    """The table `tokens`. Any thread can use it.

    Found tokens are cached. Another process may add tokens while a node runs, but not revoke them.
    """

    def __init__(self, directory: NodeDirectory) -> None:
        self._writer = open_database(directory.access_database, MIGRATIONS)
        self._writer_lock = threading.Lock()
        # With a separate connection, a payment never waits for a write to reach the disk.
        self._reader = open_database(directory.access_database, MIGRATIONS)
        self._reader_lock = threading.Lock()
        self._found_rows: dict[bytes, TokenRow] = {}

    def find(self, token_hash: bytes) -> TokenRow | None:
        """Return the token with `token_hash`, or None."""
        if cached_row := self._found_rows.get(token_hash):
            return cached_row
        with self._reader_lock:
            if row := self._reader.execute(_SELECT_TOKEN, (token_hash,)).fetchone():
                self._found_rows[token_hash] = TokenRow(*row)
            return self._found_rows.get(token_hash)

    def add(self, token_hash: bytes, row: TokenRow, *, purge_expired_before: float) -> None:
        """Add `row` as `token_hash`, and delete tokens expired before `purge_expired_before`."""
        with self._writer_lock, self._writer as connection:
            connection.execute("DELETE FROM tokens WHERE expires_at < ?", (purge_expired_before,))
            sql = "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
            connection.execute(sql, (token_hash, *row))
        self._clear_cache()

    def revoke(self, token_id: str) -> TokenRow | None:
        """Set the token's revocation time if it has none. Return None for an unknown id."""
        sql = f"""UPDATE tokens SET revoked_at = coalesce(revoked_at, ?) WHERE id = ?
            RETURNING {_TOKEN_COLUMNS}"""
        with self._writer_lock, self._writer as connection:
            rows = connection.execute(sql, (time.time(), token_id)).fetchall()
        self._clear_cache()
        return TokenRow(*rows[0]) if rows else None

    def list_all(self) -> list[TokenRow]:
        """Return all tokens, oldest first."""
        with self._writer_lock:
            rows = self._writer.execute(f"SELECT {_TOKEN_COLUMNS} FROM tokens ORDER BY issued_at")
            return [TokenRow(*row) for row in rows]

    def close(self) -> None:
        """Close both connections."""
        self._reader.close()
        self._writer.close()

    def _clear_cache(self) -> None:
        # Without the lock, a concurrent `find` could cache a row that it read before the commit.
        with self._reader_lock:
            self._found_rows.clear()


class AuditRow(NamedTuple):
    """An audit entry without its number and time, which the repository assigns."""

    action: str
    detail: str
    person: str | None = None
    token_id: str | None = None
    address: str | None = None
    status: int | None = None


class AuditRepository:
    """The append-only table `audit`. The caller guards it with a lock."""

    def __init__(self, directory: NodeDirectory) -> None:
        self._connection = open_database(directory.access_database, MIGRATIONS)
        self._connection.row_factory = sqlite3.Row

    def append(self, rows: Iterable[AuditRow]) -> None:
        """Insert `rows` in one durable transaction.

        Raises:
            DiskFullError: The disk has no space. No row is inserted.
        """
        sql = f"INSERT INTO audit (at, {', '.join(AuditRow._fields)}) VALUES (?, ?, ?, ?, ?, ?, ?)"
        with self._connection:
            self._connection.executemany(sql, ((time.time(), *row) for row in rows))

    def list_newest_first(
        self, before: int | None, person: str | None, limit: int
    ) -> list[AuditEntry]:
        """Return at most `limit` entries, below number `before` and of `person` if given."""
        person_filter = "" if person is None else "AND person = :person"
        rows = self._connection.execute(
            f"SELECT * FROM audit WHERE number < :before {person_filter} "
            "ORDER BY number DESC LIMIT :limit",
            {"before": before or _MAX_ROW_ID, "person": person, "limit": limit},
        )
        return [AuditEntry.model_validate(dict(row)) for row in rows]

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()
