"""Repositories for data sets, agreements, rounds and schedules."""

import sqlite3
import time
from collections.abc import Iterable
from contextlib import closing
from datetime import UTC, datetime
from typing import NamedTuple

from fedledger_node.schemas.monitoring import ScheduleInfo, ScheduleRequest
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.node_database import MIGRATIONS, Repository
from fedledger_registry.errors import InvalidInputError, NewerFormatError


class DatasetRow(NamedTuple):
    """One assignment of a snapshot to a data set's name."""

    serial: int
    name: str
    snapshot_digest: str


class DatasetRepository(Repository):
    """The table `datasets`: the snapshots that each name has referred to."""

    def add(self, name: str, snapshot_digest: str) -> None:
        """Make `snapshot_digest` the newest snapshot of the data set `name`."""
        sql = "INSERT INTO datasets (name, snapshot, time) VALUES (?, ?, ?)"
        self._database.execute(sql, name, snapshot_digest, int(time.time()))

    def list_names(self) -> list[str]:
        """Return the data sets' names, sorted."""
        return self._database.fetch_column("SELECT DISTINCT name FROM datasets ORDER BY 1")

    def list_rows(self) -> list[DatasetRow]:
        """Return all rows, oldest first."""
        sql = "SELECT serial, name, snapshot FROM datasets ORDER BY serial"
        return [DatasetRow(*row) for row in self._database.execute(sql)]

    def find_newest_digest(self, name: str) -> str | None:
        """Return the digest of the newest snapshot of `name`, or None for an unknown name."""
        sql = "SELECT snapshot FROM datasets WHERE name = ? ORDER BY serial DESC LIMIT 1"
        digest: str | None = self._database.fetch_value(sql, name)
        return digest

    def delete(self, serials: Iterable[int]) -> None:
        """Delete the rows with these `serials` in one transaction."""
        with self.open_transaction():
            for serial in serials:
                self._database.execute("DELETE FROM datasets WHERE serial = ?", serial)


class TaskRepository(Repository):
    """The table `tasks`: the canonical JSON of each task that the bank proposed or signed."""

    def add(self, digest: str, content: bytes) -> None:
        """Store `content` under its `digest`, unless it is stored already."""
        self._database.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?)", digest, content)

    def delete(self, digest: str) -> None:
        """Delete the task with `digest`."""
        self._database.execute("DELETE FROM tasks WHERE digest = ?", digest)

    def find(self, digest: str) -> bytes | None:
        """Return the task with `digest`, or None."""
        sql = "SELECT content FROM tasks WHERE digest = ?"
        content: bytes | None = self._database.fetch_value(sql, digest)
        return content


class AgreementRow(NamedTuple):
    """The policy that the bank signed, and the data that it selected for the agreement."""

    policy: bytes
    dataset: str
    holdout_fraction: float
    test_dataset: str | None


class AgreementRepository(Repository):
    """The table `agreements`: the bank's own copy of each agreement that it signed."""

    def save(self, agreement_id: int, row: AgreementRow) -> None:
        """Insert or replace the `row` of `agreement_id`."""
        self._database.execute("REPLACE INTO agreements VALUES (?, ?, ?, ?, ?)", agreement_id, *row)

    def delete(self, agreement_id: int) -> None:
        """Delete the row of `agreement_id`."""
        self._database.execute("DELETE FROM agreements WHERE id = ?", agreement_id)

    def find(self, agreement_id: int) -> AgreementRow | None:
        """Return the row of `agreement_id`, or None."""
        sql = "SELECT policy, dataset, hold_back, test_dataset FROM agreements WHERE id = ?"
        rows = self._database.execute(sql, agreement_id)
        return AgreementRow(*rows[0]) if rows else None

    def get_all(self) -> dict[int, AgreementRow]:
        """Return all rows by agreement id, in descending order."""
        sql = "SELECT id, policy, dataset, hold_back, test_dataset FROM agreements ORDER BY id DESC"
        return {row["id"]: AgreementRow(*row[1:]) for row in self._database.execute(sql)}


class ProposerRepository(Repository):
    """The table `proposers`: the people at this bank who made each proposal."""

    def add(self, proposal_key: str, person: str) -> None:
        """Record that `person` made the proposal with `proposal_key`."""
        sql = "INSERT OR IGNORE INTO proposers VALUES (?, ?)"
        self._database.execute(sql, proposal_key, person)

    def delete(self, proposal_key: str, person: str) -> None:
        """Delete the record that `person` made the proposal with `proposal_key`."""
        sql = "DELETE FROM proposers WHERE proposal = ? AND person = ?"
        self._database.execute(sql, proposal_key, person)

    def contains(self, proposal_key: str, person: str) -> bool:
        """Return whether `person` made the proposal with `proposal_key`."""
        sql = "SELECT 1 FROM proposers WHERE proposal = ? AND person = ?"
        return bool(self._database.execute(sql, proposal_key, person))


class TrainingData(NamedTuple):
    """The rows that a model was trained on: a snapshot without its holdout."""

    snapshot_digest: str
    holdout_fraction: float


class RowSelection(NamedTuple):
    """The rows that the bank uses in a round."""

    snapshot_digest: str
    holdout_fraction: float
    test_snapshot_digest: str | None
    """The snapshot of the test data set, if the round's joint evaluation uses one."""

    @property
    def training_data(self) -> TrainingData:
        """The rows that the round trains on."""
        return TrainingData(self.snapshot_digest, self.holdout_fraction)


class Fallback(NamedTuple):
    """The fact that a round uses earlier rows, because the newest ones changed too little."""

    skipped_snapshot_digest: str
    notice: str
    """The explanation for the bank's own staff."""


class RoundRepository(Repository):
    """The table `rounds`: this bank's data, salt and error in each round."""

    _SELECT_SELECTIONS = (
        "SELECT id, snapshot, hold_back, test_snapshot FROM rounds WHERE snapshot IS NOT NULL"
    )

    def save(
        self, round_id: int, selection: RowSelection, salt: str, fallback: Fallback | None
    ) -> None:
        """Store the rows and the contribution `salt` of `round_id`, before the bank joins it."""
        sql = """REPLACE INTO rounds
            (id, snapshot, hold_back, test_snapshot, salt, skipped_snapshot, notice)
            VALUES (?, ?, ?, ?, ?, ?, ?)"""
        self._database.execute(sql, round_id, *selection, salt, *(fallback or (None, None)))

    def set_training_data(self, round_id: int, data: TrainingData) -> None:
        """Set the `data` of `round_id`, and keep the row's other columns."""
        sql = """INSERT INTO rounds (id, snapshot, hold_back) VALUES (?1, ?2, ?3)
            ON CONFLICT DO UPDATE SET snapshot = ?2, hold_back = ?3"""
        self._database.execute(sql, round_id, *data)

    def set_error(self, round_id: int, error: str) -> None:
        """Set the `error` for which the bank left `round_id`, and keep the row's other columns."""
        sql = "INSERT INTO rounds (id, error) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET error = ?2"
        self._database.execute(sql, round_id, error)

    def find_training_data(self, round_id: int) -> TrainingData | None:
        """Return the data that the bank used in `round_id`, or None."""
        selection = self.find_selection(round_id)
        return selection.training_data if selection else None

    def find_selection(self, round_id: int) -> RowSelection | None:
        """Return the rows that the bank selected for `round_id`, or None."""
        rows = self._database.execute(f"{self._SELECT_SELECTIONS} AND id = ?", round_id)
        return RowSelection(*rows[0][1:]) if rows else None

    def list_selections_newest_first(self) -> list[tuple[int, RowSelection]]:
        """Return each round's id with the rows that the bank selected for it."""
        rows = self._database.execute(f"{self._SELECT_SELECTIONS} ORDER BY id DESC")
        return [(row["id"], RowSelection(*row[1:])) for row in rows]

    def find_fallback(self, round_id: int) -> Fallback | None:
        """Return why the bank used earlier rows in `round_id`, or None if it used its newest."""
        sql = "SELECT skipped_snapshot, notice FROM rounds WHERE id = ? AND notice IS NOT NULL"
        rows = self._database.execute(sql, round_id)
        return Fallback(*rows[0]) if rows else None

    def find_salt(self, round_id: int) -> str | None:
        """Return the salt of the bank's contribution hash in `round_id`, or None."""
        sql = "SELECT salt FROM rounds WHERE id = ?"
        salt: str | None = self._database.fetch_value(sql, round_id)
        return salt

    def find_error(self, round_id: int) -> str | None:
        """Return the error for which the bank left `round_id`, or None."""
        sql = "SELECT error FROM rounds WHERE id = ?"
        error: str | None = self._database.fetch_value(sql, round_id)
        return error

    def find_last_failed_id(self) -> int | None:
        """Return the id of the newest round that the bank left with an error, or None."""
        sql = "SELECT max(id) FROM rounds WHERE error IS NOT NULL"
        round_id: int | None = self._database.fetch_value(sql)
        return round_id


class ScheduleRepository(Repository):
    """The table `schedules`. Times are in Unix seconds."""

    def add(self, request: ScheduleRequest, person: str, first_time: float) -> ScheduleInfo:
        """Insert and return the schedule `request` of `person`, which starts at `first_time`."""
        sql = "INSERT INTO schedules (request, person, next) VALUES (?, ?, ?) RETURNING *"
        (row,) = self._database.execute(sql, request.model_dump_json(), person, first_time)
        return _parse_schedule(row)

    def delete(self, schedule_id: int) -> ScheduleInfo | None:
        """Delete the schedule and return it, or return None for an unknown `schedule_id`."""
        rows = self._database.execute("DELETE FROM schedules WHERE id = ? RETURNING *", schedule_id)
        return _parse_schedule(rows[0]) if rows else None

    def list_all(self) -> list[ScheduleInfo]:
        """Return all schedules, oldest first."""
        rows = self._database.execute("SELECT * FROM schedules ORDER BY id")
        return [_parse_schedule(row) for row in rows]

    def list_due(self, now: float) -> list[tuple[ScheduleInfo, float]]:
        """Return each schedule that is due at `now`, with the time at which it became due."""
        rows = self._database.execute("SELECT * FROM schedules WHERE next <= ?", now)
        return [(_parse_schedule(row), row["next"]) for row in rows]

    def find_earliest_time(self) -> float | None:
        """Return the time at which the next schedule is due, or None if none will be."""
        earliest: float | None = self._database.fetch_value("SELECT min(next) FROM schedules")
        return earliest

    def set_next_time(self, schedule_id: int, next_time: float | None, outcome: str) -> None:
        """Set `next_time`, where None ends the schedule, and the current run's `outcome`."""
        sql = "UPDATE schedules SET next = ?, outcome = ? WHERE id = ?"
        self._database.execute(sql, next_time, outcome, schedule_id)

    def set_outcome(self, schedule_id: int, outcome: str, round_id: int | None = None) -> None:
        """Set the current run's `outcome`, and the `round_id` that it proposed, if any."""
        sql = "UPDATE schedules SET outcome = ?, last_round = coalesce(?, last_round) WHERE id = ?"
        self._database.execute(sql, outcome, round_id, schedule_id)


def _parse_schedule(row: sqlite3.Row) -> ScheduleInfo:
    return ScheduleInfo(
        id=row["id"],
        request=ScheduleRequest.model_validate_json(row["request"]),
        person=row["person"],
        next=row["next"] and datetime.fromtimestamp(row["next"], UTC),
        last_round=row["last_round"],
        outcome=row["outcome"],
    )


def read_recorded_round_ids(directory: NodeDirectory) -> set[int]:
    """Return the ids of the rounds whose data is recorded, without migrating the database.

    Raises:
        NewerFormatError: A later release wrote the database.
        InvalidInputError: The database cannot be read.
    """
    try:
        with closing(sqlite3.connect(directory.node_database)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise NewerFormatError(str(directory.node_database), version, len(MIGRATIONS))
            rows = connection.execute("SELECT id FROM rounds WHERE snapshot IS NOT NULL")
            return {row[0] for row in rows}
    except sqlite3.Error as error:
        cause = f"{directory.node_database} cannot be read: {error}."
        raise InvalidInputError(cause, "Check the file.") from error
