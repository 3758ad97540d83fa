"""The layout of the hub's data directory, and the SQLite index of its artifacts.

artifacts.sqlite        quotas and recipients (`ArtifactIndex`)
artifacts-envelopes/    the encrypted artifacts, unless they are in S3 (`FileBlobStore`)
ledger.sqlite           the ledger checkpoint, which can be rebuilt
totals/                 one `AggregateLog` per open round
"""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedledger_registry.storage.database import convert_sqlite_errors, open_database

# The table `shelf` has one row, the location of the blob store that the index describes.
_INDEX_MIGRATIONS = [
    """
CREATE TABLE shelf (place TEXT NOT NULL);
CREATE TABLE copies (
    digest TEXT NOT NULL, sender TEXT NOT NULL, charge INTEGER NOT NULL,
    PRIMARY KEY (sender, digest)
) WITHOUT ROWID;
CREATE TABLE grants (
    digest TEXT NOT NULL, sender TEXT NOT NULL, recipient TEXT NOT NULL,
    PRIMARY KEY (digest, sender, recipient)
) WITHOUT ROWID
"""
]
_DELETE_GRANTS = "DELETE FROM grants WHERE digest = ? AND sender = ?"


@dataclass(frozen=True)
class HubPaths:
    """The paths in the hub's data directory, `root`."""

    root: Path

    @property
    def artifact_index(self) -> Path:
        """The database of `ArtifactIndex`."""
        return self.root / "artifacts.sqlite"

    @property
    def ledger_checkpoint(self) -> Path:
        """The database of the ledger checkpoint."""
        return self.root / "ledger.sqlite"

    @property
    def aggregate_logs(self) -> Path:
        """The directory of the open rounds' totals."""
        return self.root / "totals"


def get_blob_directory(index_path: Path) -> Path:
    """Return the directory for the local blobs of the artifact index at `index_path`."""
    return index_path.with_name(f"{index_path.stem}-envelopes")


class ArtifactIndex:
    """The quota usage and recipients of each copy, which is identified by digest and sender.

    Each method is one transaction, and any thread can call it. It raises `DatabaseAccessError` if
    the database is locked or the disk fails.
    """

    def __init__(self, path: Path) -> None:
        """Open or create the index at `path`. The errors are those of `open_database`."""
        self._connection = open_database(path, _INDEX_MIGRATIONS)
        self._lock = threading.Lock()

    def bind_blob_store(self, location: str) -> str:
        """Record `location` if the index is new, and return the recorded blob store location."""
        with self._begin_transaction() as connection:
            connection.execute(
                "INSERT INTO shelf SELECT ? WHERE NOT EXISTS (SELECT * FROM shelf)", (location,)
            )
            recorded_location: str = connection.execute("SELECT place FROM shelf").fetchone()[0]
        return recorded_location

    def try_reserve(self, digest: str, sender: str, size: int, quota: int) -> bool:
        """Charge at least `size` bytes for a copy, or return false if that exceeds `quota`."""
        with self._begin_transaction() as connection:
            (used_bytes,) = connection.execute(
                "SELECT total(charge) FROM copies WHERE digest != ? AND sender = ?",
                (digest, sender),
            ).fetchone()
            if used_bytes + size > quota:
                return False
            connection.execute(
                "INSERT INTO copies VALUES (?, ?, ?) "
                "ON CONFLICT DO UPDATE SET charge = max(charge, excluded.charge)",
                (digest, sender, size),
            )
        return True

    def commit_copy(self, digest: str, sender: str, size: int, recipients: Iterable[str]) -> None:
        """Charge exactly `size` bytes for a stored copy, and replace its `recipients`."""
        with self._begin_transaction() as connection:
            connection.execute("REPLACE INTO copies VALUES (?, ?, ?)", (digest, sender, size))
            connection.execute(_DELETE_GRANTS, (digest, sender))
            connection.executemany(
                "INSERT INTO grants VALUES (?, ?, ?)",
                [(digest, sender, recipient) for recipient in recipients],
            )

    def list_copies(self, digest: str, recipient: str) -> dict[str, bool]:
        """Return, for the sender of each copy of `digest`, whether `recipient` may pull it."""
        with self._begin_transaction() as connection:
            rows = connection.execute(
                "SELECT sender, max(recipient = ?) FROM grants WHERE digest = ? GROUP BY sender",
                (recipient, digest),
            ).fetchall()
        return {sender: bool(is_granted) for sender, is_granted in rows}

    def revoke_grants(self, digest: str, sender: str) -> None:
        """Remove all recipients of a copy, so that it is no longer listed."""
        with self._begin_transaction() as connection:
            connection.execute(_DELETE_GRANTS, (digest, sender))

    def release_quota(self, digest: str, sender: str) -> None:
        """Remove the charge for a deleted copy."""
        with self._begin_transaction() as connection:
            connection.execute(
                "DELETE FROM copies WHERE digest = ? AND sender = ?", (digest, sender)
            )

    def close(self) -> None:
        """Close the database."""
        self._connection.close()

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, convert_sqlite_errors(sqlite3.OperationalError), self._connection:
            yield self._connection
