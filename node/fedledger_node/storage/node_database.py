"""The node's main SQLite database, for the state that the ledger and the stored files lack."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from pydantic import BaseModel

from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.errors import InvalidInputError
from fedledger_registry.storage.database import Migration, open_database

_VERSION_1 = """
CREATE TABLE consortium (id TEXT NOT NULL);
CREATE TABLE datasets (
    serial INTEGER PRIMARY KEY, name TEXT NOT NULL, snapshot TEXT NOT NULL, time INTEGER NOT NULL
);
CREATE TABLE tasks (digest TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE agreements (
    id INTEGER PRIMARY KEY, policy BLOB NOT NULL, dataset TEXT NOT NULL, hold_back REAL NOT NULL,
    test_dataset TEXT
);
CREATE TABLE proposers (proposal TEXT, person TEXT, PRIMARY KEY (proposal, person));
CREATE TABLE pushes (digest TEXT PRIMARY KEY, audience TEXT NOT NULL);
CREATE TABLE local_plans (
    model TEXT, digest TEXT, plan TEXT NOT NULL, snapshot TEXT NOT NULL, hold_back REAL NOT NULL,
    UNIQUE (model, digest)
);
CREATE TABLE trials (model TEXT, number INTEGER, result TEXT NOT NULL, PRIMARY KEY (model, number));
CREATE TABLE bookmark (id INTEGER PRIMARY KEY, statements INTEGER, versions INTEGER);
CREATE TABLE versions (
    model TEXT, number INTEGER, digest TEXT NOT NULL, round INTEGER, agreement INTEGER,
    author INTEGER, proposal TEXT NOT NULL, records BLOB NOT NULL, PRIMARY KEY (model, number)
);
CREATE TABLE champions (model TEXT PRIMARY KEY, succession TEXT NOT NULL);
CREATE TABLE pins (model TEXT PRIMARY KEY, number INTEGER NOT NULL);
CREATE TABLE refusals (model TEXT, number INTEGER, PRIMARY KEY (model, number));
CREATE TABLE served (
    serial INTEGER PRIMARY KEY, model TEXT NOT NULL, number INTEGER, time REAL NOT NULL, person TEXT
);
CREATE INDEX served_by_model ON served (model);
CREATE TABLE budgets (model TEXT PRIMARY KEY, content TEXT NOT NULL);
CREATE TABLE evaluations (
    model TEXT, number INTEGER, basis TEXT NOT NULL, content TEXT NOT NULL,
    PRIMARY KEY (model, number)
);
CREATE TABLE joint_evaluations (round INTEGER PRIMARY KEY, content TEXT NOT NULL);
CREATE TABLE rules (model TEXT PRIMARY KEY, content TEXT NOT NULL, first INTEGER NOT NULL);
CREATE TABLE verdicts (
    model TEXT, number INTEGER, content TEXT NOT NULL, PRIMARY KEY (model, number)
);
CREATE TABLE schedules (
    id INTEGER PRIMARY KEY AUTOINCREMENT, request TEXT NOT NULL, person TEXT NOT NULL, next REAL,
    last_round INTEGER, outcome TEXT
);
CREATE TABLE rounds (
    id INTEGER PRIMARY KEY, snapshot TEXT, hold_back REAL, salt TEXT, error TEXT
)
"""
_ADD_SERVING_TABLES = """
ALTER TABLE champions ADD COLUMN voted_out TEXT NOT NULL DEFAULT '[]';
CREATE TABLE thresholds (
    model TEXT, number INTEGER, threshold REAL NOT NULL, PRIMARY KEY (model, number)
);
CREATE TABLE deployed_snapshots (model TEXT PRIMARY KEY, digest TEXT NOT NULL);
CREATE TABLE payment_keys (model TEXT PRIMARY KEY, start_times TEXT NOT NULL);
CREATE TABLE default_model (id INTEGER PRIMARY KEY, model TEXT NOT NULL)
"""
_ADD_ROUND_FALLBACKS = """
ALTER TABLE rounds ADD COLUMN test_snapshot TEXT;
ALTER TABLE rounds ADD COLUMN skipped_snapshot TEXT;
ALTER TABLE rounds ADD COLUMN notice TEXT
"""
MIGRATIONS: tuple[Migration, ...] = (_VERSION_1, _ADD_SERVING_TABLES, _ADD_ROUND_FALLBACKS)


class NodeDatabase:
    """A connection that any thread can use. Every commit is durable."""

    def __init__(self, directory: NodeDirectory, consortium_id: str) -> None:
        """Open, create or migrate the database in `directory`.

        Raises:
            InvalidInputError: The database belongs to a consortium other than `consortium_id`.
                Agreements and rounds are stored by their ids, which are specific to one ledger.
            NewerFormatError: A later release wrote the database.
        """
        self._connection = open_database(directory.node_database, MIGRATIONS)
        self._connection.row_factory = sqlite3.Row
        self._lock = threading.RLock()
        self._is_in_transaction = False
        self.execute(
            "INSERT INTO consortium SELECT ? WHERE NOT EXISTS (SELECT * FROM consortium)",
            consortium_id,
        )
        if self.fetch_value("SELECT id FROM consortium") != consortium_id:
            self.close()
            raise InvalidInputError(
                f"{directory.path} belongs to another consortium.",
                "Use a separate directory for each consortium.",
            )

    def execute(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        """Run `sql` in the open transaction, or in one of its own, and return its rows."""
        with self.open_transaction():
            return self._connection.execute(sql, parameters).fetchall()

    def fetch_value(self, sql: str, *parameters: object) -> Any:
        """Return the first column of the first row of `sql`, or None if there is no row."""
        rows = self.execute(sql, *parameters)
        return rows[0][0] if rows else None

    def fetch_column(self, sql: str, *parameters: object) -> list[Any]:
        """Return the first column of every row of `sql`."""
        return [row[0] for row in self.execute(sql, *parameters)]

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Commit the block's statements together. A nested block joins the outer transaction."""
        with self._lock:
            if self._is_in_transaction:
                yield
                return
            self._is_in_transaction = True
            try:
                with self._connection:
                    yield
            finally:
                self._is_in_transaction = False

    def close(self) -> None:
        """Close the connection, after any transaction in another thread has ended."""
        with self._lock:
            self._connection.close()


class Repository:
    """The queries on one table of the node's database."""

    def __init__(self, database: NodeDatabase) -> None:
        self._database = database

    def open_transaction(self) -> AbstractContextManager[None]:
        """Commit the block's changes together, including those of other repositories."""
        return self._database.open_transaction()

    def _list_documents[Document: BaseModel](
        self, document_type: type[Document], sql: str, *parameters: object
    ) -> list[Document]:
        contents = self._database.fetch_column(sql, *parameters)
        return [document_type.model_validate_json(content) for content in contents]

    def _find_document[Document: BaseModel](
        self, document_type: type[Document], sql: str, *parameters: object
    ) -> Document | None:
        return next(iter(self._list_documents(document_type, sql, *parameters)), None)
