"""The embedded chain's snapshot, with which a start replays only the end of the journal."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedledger_deploy.storage.chain_journal import JournalPosition
from fedledger_registry.storage.cache_database import (
    CORRUPTION_ERRORS,
    open_cache_database,
    pack,
    unpack,
)

_MIGRATIONS = (
    """
    CREATE TABLE summary (id INTEGER PRIMARY KEY, content BLOB NOT NULL);
    CREATE TABLE blocks (
        number INTEGER PRIMARY KEY, hash TEXT NOT NULL, transaction_hash TEXT, block BLOB NOT NULL,
        receipt BLOB NOT NULL
    );
    CREATE INDEX blocks_by_hash ON blocks (hash);
    CREATE INDEX blocks_by_transaction ON blocks (transaction_hash)
    """,
)

type RpcObject = dict[str, Any]
"""A block, transaction, receipt or log in its JSON-RPC form."""


class SnapshotError(Exception):
    """The snapshot cannot be read, loaded or written. The journal still has all of its data."""


@dataclass(frozen=True)
class ChainState:
    """The chain's state after one block."""

    block_number: int
    block_hash: str
    time: int
    heads: dict[str, str | None]
    """The ledger head of each contract address, or `None` before its first statement."""
    anvil_state: str
    """The result of `Anvil.dump_state`."""
    journal_position: JournalPosition
    """The end of the block's line in the journal."""

    def to_document(self) -> dict[str, object]:
        """Return the stored form."""
        return {
            "block": self.block_number,
            "block_hash": self.block_hash,
            "time": self.time,
            "heads": self.heads,
            "state": self.anvil_state,
            "mark": self.journal_position,
        }

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        """Parse `document`, the result of `document`."""
        return cls(
            block_number=document["block"],
            block_hash=document["block_hash"],
            time=document["time"],
            heads=document["heads"],
            anvil_state=document["state"],
            journal_position=JournalPosition(*document["mark"]),
        )


class ChainSnapshot:
    """A database of the chain's state at one block, and of every block and receipt up to it.

    Its read methods raise `SnapshotError` if the database is corrupt.
    """

    def __init__(self, path: Path) -> None:
        """Open or create the database at `path`.

        Raises:
            NewerFormatError: A later release wrote the database.
        """
        self._database = open_cache_database(path, _MIGRATIONS)

    def load_state(self) -> ChainState | None:
        """Return the stored state, or `None` if no snapshot has been saved."""
        with _translate_read_errors():
            row = self._database.execute("SELECT content FROM summary").fetchone()
            return ChainState.from_document(unpack(row[0])) if row else None

    def save(self, state: ChainState, blocks: Sequence[tuple[RpcObject, RpcObject | None]]) -> None:
        """Replace the state and add blocks, in one database transaction.

        Args:
            state: The state after the last of `blocks`.
            blocks: Each block since the previous snapshot, with full transaction objects, paired
                with its receipt if it has a transaction.

        Raises:
            DiskFullError: The disk is full.
            SnapshotError: The write failed for another reason.
        """
        rows = (
            (
                int(block["number"], 16),
                block["hash"],
                receipt and receipt["transactionHash"],
                pack(block),
                pack(receipt),
            )
            for block, receipt in blocks
        )
        try:
            with self._database as database:
                database.executemany("REPLACE INTO blocks VALUES (?, ?, ?, ?, ?)", rows)
                database.execute("REPLACE INTO summary VALUES (1, ?)", (pack(state.to_document()),))
        except sqlite3.Error as error:
            raise SnapshotError(str(error)) from error

    def find_block_number(self, block_or_transaction_hash: str) -> int | None:
        """Return the number of the block with this block or transaction hash, or `None`."""
        sql = "SELECT number FROM blocks WHERE hash = ?1 OR transaction_hash = ?1"
        with _translate_read_errors():
            row = self._database.execute(sql, (block_or_transaction_hash.lower(),)).fetchone()
        return row[0] if row else None

    def get_block(self, block_number: int) -> RpcObject:
        """Return the stored block `block_number`, with full transaction objects."""
        return dict(self._read_value("SELECT block FROM blocks WHERE number = ?", block_number))

    def get_receipt(self, block_number: int) -> RpcObject | None:
        """Return the receipt in the stored block `block_number`, or `None` if it is empty."""
        sql = "SELECT receipt FROM blocks WHERE number = ?"
        receipt: RpcObject | None = self._read_value(sql, block_number)
        return receipt

    def close(self) -> None:
        """Close the database."""
        self._database.close()

    def _read_value(self, sql: str, block_number: int) -> Any:
        with _translate_read_errors():
            return unpack(self._database.execute(sql, (block_number,)).fetchone()[0])


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except CORRUPTION_ERRORS as error:
        raise SnapshotError("The snapshot is corrupt.") from error
