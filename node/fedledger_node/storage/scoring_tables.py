"""Repositories for the tables of the scoring database. Times are in Unix seconds."""

import math
import sqlite3
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

import polars as pl

from fedledger_node.data.time_outliers import MAX_FUTURE_SECONDS
from fedledger_node.data.times import SECONDS_PER_DAY
from fedledger_node.schemas.scoring import ScoringSettings
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.scoring_store import (
    MIGRATIONS,
    REPLACE_REPEATED_EVENT,
    Row,
    ScoringStore,
    execute_in_batches,
    reserve_decision_ids,
)
from fedledger_registry.storage.database import open_database

_DECISION_SCHEMA = pl.Schema(
    {
        "id": pl.Int64,
        "time": pl.Float64,
        "model": pl.String,
        "version": pl.Int64,
        "transaction": pl.String,
        "card": pl.String,
        "occurred": pl.Float64,
        "score": pl.Float64,
        "threshold": pl.Float64,
        "calibrated": pl.Float64,
        "shadow_version": pl.Int64,
        "shadow_score": pl.Float64,
        "fraud": pl.Int8,
        "known_at": pl.Float64,
        "features": pl.Binary,
    }
)
_FETCH_SIZE = 5_000

# Of two labels with the same time, the fraud label counts as the newer.
_NEWEST_LABEL = "FROM labels WHERE labels.token = d.token ORDER BY known DESC, fraud DESC LIMIT 1"
_SELECT_DECISIONS = f"""
SELECT id, time, model, version, lower(hex(token)), nullif(lower(hex(card)), ''),
    occurred, score, threshold, calibrated, shadow_version, shadow_score,
    (SELECT fraud {_NEWEST_LABEL}), (SELECT known {_NEWEST_LABEL}), features FROM decisions AS d
"""
_IS_FUTURE_DATED = f"occurred > time + {MAX_FUTURE_SECONDS}"
# SQLite aggregates without holding the GIL, so payments do not wait for this query.
_COUNT_BY_DAY = f"""
SELECT floor(min(coalesce(iif(:by_transaction_time, occurred, NULL), time), time, :now) / 86400),
    round(score, 6), score >= threshold, coalesce((SELECT fraud {_NEWEST_LABEL}), -1), count(*),
    total(:by_transaction_time AND {_IS_FUTURE_DATED}),
    min(iif(:by_transaction_time AND {_IS_FUTURE_DATED}, id, 1e999))
FROM decisions AS d WHERE id > :after_id AND time >= :start_time AND model = :model AND NOT EXISTS (
    SELECT 1 FROM decisions WHERE token = d.token AND model = d.model AND id < d.id
) GROUP BY 1, 2, 3, 4 ORDER BY 1 DESC
"""
_EVENT_TABLES = ("events", "archived_events")
_EVENT_COLUMNS = "time, value, since, until, mark"


class _Repository:
    def __init__(self, store: ScoringStore) -> None:
        self._store = store

    def open_transaction(self) -> AbstractContextManager[object]:
        """Commit the block's changes together, including those of other repositories."""
        return self._store.open_transaction()


class SettingsRepository(_Repository):
    """The table `settings`: each model's scoring settings."""

    def save(self, model: str, settings: ScoringSettings) -> None:
        """Insert or replace the `settings` of `model`."""
        with self._store.open_transaction() as connection:
            row = (model, settings.model_dump_json())
            connection.execute("REPLACE INTO settings VALUES (?, ?)", row)

    def get_all(self) -> dict[str, ScoringSettings]:
        """Return the settings by model name."""
        with self._store.open_reader() as connection:
            rows = connection.execute("SELECT model, content FROM settings").fetchall()
        return {model: ScoringSettings.model_validate_json(content) for model, content in rows}


class DecisionHeader(NamedTuple):
    """The columns of a decision that retention needs."""

    id: int
    logged_at: float
    model: str
    pseudonym: bytes


class DecisionCount(NamedTuple):
    """The number of alerts, or of passes, of one version."""

    model: str
    version: int
    decision: str
    decision_count: int
    future_dated_count: int
    last_id: int


class DecisionRepository(_Repository):
    """The table `decisions`. `ScoringStore.append` inserts its rows."""

    def read_table(
        self,
        *,
        model: str | None = None,
        version: int | None = None,
        pseudonym: bytes | None = None,
        after_id: int,
        limit: int,
        newest_first: bool = False,
    ) -> pl.DataFrame:
        """Return the decisions that match every given filter, each with its newest label.

        Args:
            model: The model's name, or None for all models.
            version: The version's number, or None for all versions.
            pseudonym: The transaction's pseudonym, or None for all transactions.
            after_id: Only decisions with a higher id are returned.
            limit: The maximum row count.
            newest_first: Whether to sort by descending instead of ascending id.
        """
        filters = {"model": model, "version": version, "token": pseudonym}
        filters = {column: value for column, value in filters.items() if value is not None}
        condition = " AND ".join(["id > ?", *(f"{column} = ?" for column in filters)])
        direction = "DESC" if newest_first else "ASC"
        sql = f"{_SELECT_DECISIONS} WHERE {condition} ORDER BY id {direction} LIMIT ?"
        parts = [pl.DataFrame(schema=_DECISION_SCHEMA)]
        with self._store.open_reader() as connection:
            cursor = connection.execute(sql, (after_id, *filters.values(), limit))
            while rows := cursor.fetchmany(_FETCH_SIZE):
                parts.append(pl.DataFrame(rows, _DECISION_SCHEMA, orient="row"))
        return pl.concat(parts).cast({"fraud": pl.Boolean})

    def find_pseudonyms(self, keys: Sequence[int | bytes]) -> list[bytes | None]:
        """Look up each decision id or transaction pseudonym in `keys`.

        Returns:
            For each key, the pseudonym of the logged transaction, or None if there is none.
        """
        pseudonyms = []
        with self._store.open_reader() as connection:
            for key in keys:
                column = "id" if isinstance(key, int) else "token"
                sql = f"SELECT token FROM decisions WHERE {column} = ? LIMIT 1"
                row = connection.execute(sql, (key,)).fetchone()
                pseudonyms.append(row[0] if row else None)
        return pseudonyms

    def find_last_id(self) -> int:
        """Return the id of the newest decision, or 0."""
        with self._store.open_reader() as connection:
            return _read_last_id(connection)

    def find_last_id_before(self, time: float) -> int:
        """Return the id of the last decision that was logged before `time`, or 0.

        If the clock was wrong for some decisions, the result may be too low, but never too high.
        """
        with self._store.open_reader() as connection:
            return _find_last_id_before(connection, time)

    def iterate_times_backwards(self, step_seconds: float) -> Iterator[tuple[float, float]]:
        """Walk back from the newest decision, by at least `step_seconds` at a time.

        Yields:
            The times at which two consecutive decisions were logged, the earlier one first.
        """
        sql = "SELECT time FROM decisions WHERE id <= ? ORDER BY id DESC LIMIT 1"
        time = self.find_newest_time() or 0.0
        with self._store.open_reader() as connection:
            while decision_id := _find_last_id_before(connection, time - step_seconds):
                (time,) = connection.execute(sql, (decision_id,)).fetchone()
                yield time, _read_time_from(connection, decision_id + 1)

    def count_by_version(self, after_id: int) -> list[DecisionCount]:
        """Count the alerts and the passes of each version among the decisions after `after_id`."""
        sql = f"""SELECT model, version, iif(score >= threshold, 'alert', 'pass'), count(*),
            count(*) FILTER (WHERE {_IS_FUTURE_DATED}), max(id)
            FROM decisions WHERE id > ? GROUP BY 1, 2, 3"""
        with self._store.open_reader() as connection:
            return [DecisionCount(*row) for row in connection.execute(sql, (after_id,))]

    def count_by_day(
        self, model: str, now: float, max_days: int, *, by_transaction_time: bool
    ) -> Iterator[tuple[float, list[Row]]]:
        """Count the first decision on each transaction, by day, score and label.

        Args:
            model: The model's name.
            now: The current time. No day after it is yielded.
            max_days: The number of days whose logged decisions are counted, including the current
                one, and the maximum number of days to yield.
            by_transaction_time: Whether a decision belongs to the day of its transaction, unless
                that is later than the day on which it was logged.

        Yields:
            The day, counted from 1970, and its rows of (score, is alert, label, count, count of
            future-dated transactions, lowest decision id of those or infinity), newest day first.
            The label is 1 for fraud, 0 for legitimate and -1 for unknown.
        """
        start_time = (now // SECONDS_PER_DAY - max_days + 1) * SECONDS_PER_DAY
        with self._store.open_reader() as connection:
            parameters = {
                "model": model,
                "now": now,
                "start_time": start_time,
                "after_id": _find_last_id_before(connection, start_time),
                "by_transaction_time": by_transaction_time,
            }
            days = groupby(connection.execute(_COUNT_BY_DAY, parameters), itemgetter(0))
            for day, rows in islice(days, max_days):
                yield day, [row[1:] for row in rows]

    def find_newest_time(self) -> float | None:
        """Return the time at which the newest decision was logged, or None."""
        with self._store.open_transaction() as connection:
            sql = "SELECT time FROM decisions ORDER BY id DESC LIMIT 1"
            row = connection.execute(sql).fetchone()
        return row[0] if row else None

    def list_headers(self, after_id: int, limit: int) -> list[DecisionHeader]:
        """Return the first `limit` decisions after `after_id`."""
        sql = "SELECT id, time, model, token FROM decisions WHERE id > ? ORDER BY id LIMIT ?"
        with self._store.open_transaction() as connection:
            return [DecisionHeader(*row) for row in connection.execute(sql, (after_id, limit))]

    def delete(self, decisions: Sequence[DecisionHeader]) -> None:
        """Delete `decisions`, and the labels of the transactions that then have no decision."""
        delete_orphaned_labels = """DELETE FROM labels WHERE token = ?1
            AND NOT EXISTS (SELECT 1 FROM decisions WHERE token = ?1)"""
        with self._store.open_transaction() as connection:
            ids = [(decision.id,) for decision in decisions]
            connection.executemany("DELETE FROM decisions WHERE id = ?", ids)
            pseudonyms = [(decision.pseudonym,) for decision in decisions]
            connection.executemany(delete_orphaned_labels, pseudonyms)


def _read_last_id(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT coalesce(max(id), 0) FROM decisions").fetchone()[0])


def _read_time_from(connection: sqlite3.Connection, min_id: int) -> float:
    """Return the time of the first decision with an id of at least `min_id`."""
    sql = "SELECT time FROM decisions WHERE id >= ? ORDER BY id LIMIT 1"
    return float(connection.execute(sql, (min_id,)).fetchone()[0])


def _find_last_id_before(connection: sqlite3.Connection, time: float) -> int:
    max_id = _read_last_id(connection)
    oldest_time = _read_time_from(connection, 0) if max_id else 0.0

    def is_after_boundary(decision_id: int) -> bool:
        # A time before the oldest decision's comes from a clock that was set back.
        return not oldest_time <= _read_time_from(connection, decision_id) < time

    return bisect_left(range(1, max_id + 1), True, key=is_after_boundary)


class LabelRepository(_Repository):
    """The table `labels`: every label that was reported for a scored transaction."""

    def add(self, pseudonym: bytes, known_at: float, is_fraud: bool) -> None:
        """Insert the label `is_fraud` of `pseudonym`, known since `known_at`, unless it exists."""
        with self._store.open_transaction() as connection:
            row = (pseudonym, known_at, is_fraud)
            connection.execute("INSERT OR IGNORE INTO labels VALUES (?, ?, ?)", row)

    def find_fraud_interval(self, pseudonym: bytes) -> tuple[float, float] | None:
        """Return the interval in which the transaction counts as fraud, or None.

        As in training, it lasts from the first fraud label until the first legitimate label after
        it, and its end is infinite if there is no such label.
        """
        sql = "SELECT min(known) FROM labels WHERE token = ? AND fraud = ? AND known > ?"
        with self._store.open_transaction() as connection:
            (start,) = connection.execute(sql, (pseudonym, True, -math.inf)).fetchone()
            if start is None:
                return None
            (end,) = connection.execute(sql, (pseudonym, False, start)).fetchone()
        return start, math.inf if end is None else end


class EventRepository(_Repository):
    """Scored transactions, as history steps see them.

    The table `events` mirrors the events in memory. Older ones are in `archived_events`, which is
    ordered by key. An event is a row of (time, value, fraud start, fraud end, event id), in which a
    NaN value is None.
    """

    def iterate_by_key(self, history_id: int) -> Iterator[tuple[bytes, list[Row]]]:
        """Yield each key of `history_id` with its events that are not archived, in time order."""
        sql = f"SELECT key, {_EVENT_COLUMNS} FROM events WHERE timeline = ? ORDER BY key, time"
        with self._store.open_reader() as connection:
            for key, rows in groupby(connection.execute(sql, (history_id,)), itemgetter(0)):
                yield key, [row[1:] for row in rows]

    def set_fraud_interval(
        self, event_id: int, start: float, end: float
    ) -> list[tuple[int, bytes]]:
        """Mark the events with `event_id` as fraud from `start` to `end`.

        Returns:
            The history id and the key of each updated event.
        """
        updated = []
        with self._store.open_transaction() as connection:
            for table in _EVENT_TABLES:
                sql = f"""UPDATE {table} SET since = ?, until = ? WHERE mark = ?
                    RETURNING timeline, key"""
                updated += connection.execute(sql, (start, end, event_id)).fetchall()
        return updated

    def archive(self, history_id: int, events: Sequence[tuple[float, bytes]]) -> None:
        """Move the `events` of `history_id`, each given as (event id, key), to the archive."""
        selection = f"""FROM events WHERE (mark, timeline, key)
            IN (SELECT column1, {history_id:d}, column2 FROM (VALUES {{}}))"""
        copy = f"INSERT INTO archived_events SELECT * {selection} {REPLACE_REPEATED_EVENT}"
        with self._store.open_transaction() as connection:
            execute_in_batches(connection, copy, events)
            execute_in_batches(connection, f"DELETE {selection}", events)

    def restore_archived(self, history_id: int, min_time: float) -> list[tuple[bytes, list[Row]]]:
        """Move the events from `min_time` on out of the archive, and return them by key.

        Each key's latest events before `min_time` are moved too, and it becomes the horizon.
        """
        selection = f"""FROM archived_events AS a WHERE timeline = :history_id
            AND time >= {_select_time_before(":min_time", "a.key")}"""
        parameters = {"history_id": history_id, "min_time": min_time}
        with self._store.open_transaction() as connection:
            sql = f"SELECT key, {_EVENT_COLUMNS} {selection} ORDER BY key, time"
            groups = groupby(connection.execute(sql, parameters), itemgetter(0))
            restored = [(key, [row[1:] for row in rows]) for key, rows in groups]
            connection.execute(f"INSERT OR IGNORE INTO events SELECT * {selection}", parameters)
            connection.execute(f"DELETE {selection}", parameters)
            self.set_horizon(history_id, min_time)
        return restored

    def read_archived(
        self, history_id: int, time_ranges: Mapping[bytes, tuple[float, float]]
    ) -> dict[bytes, list[Row]]:
        """Return each key's archived events in its half-open time range, and the latest before it.

        The call does not wait for a writer.
        """
        sql = f"""SELECT {_EVENT_COLUMNS} FROM archived_events WHERE timeline = :history_id
            AND key = :key AND time >= {_select_time_before(":start", ":key")} AND time < :end"""
        with self._store.open_reader(flush=False) as connection:
            return {
                key: connection.execute(
                    sql, {"history_id": history_id, "key": key, "start": start, "end": end}
                ).fetchall()
                for key, (start, end) in time_ranges.items()
            }

    def get_horizon(self, history_id: int) -> float:
        """Return the time after which no window needs the archive, or minus infinity."""
        sql = "SELECT coalesce(max(time), -1e999) FROM archive_horizons WHERE timeline = ?"
        with self._store.open_reader(flush=False) as connection:
            return float(connection.execute(sql, (history_id,)).fetchone()[0])

    def set_horizon(self, history_id: int, time: float) -> None:
        """Store the `time` that `get_horizon` returns for `history_id`."""
        with self._store.open_transaction() as connection:
            connection.execute("REPLACE INTO archive_horizons VALUES (?, ?)", (history_id, time))

    def delete_archived(self, history_id: int, keys: Sequence[bytes], end_time: float) -> None:
        """Delete the archived events of `keys` with a time before `end_time`."""
        sql = f"""DELETE FROM archived_events
            WHERE timeline = {history_id:d} AND key IN (VALUES {{}}) AND time < {end_time:f}"""
        with self._store.open_transaction() as connection:
            execute_in_batches(connection, sql, list(zip(keys)))


def _select_time_before(time: str, key: str) -> str:
    """Return SQL for the time of the last archived event of `key` before `time`, or else `time`."""
    return f"""(SELECT coalesce(max(time), {time}) FROM archived_events
        WHERE timeline = :history_id AND key = {key} AND time < {time})"""


class CardErasureResult(NamedTuple):
    """What `erase_cards` found and deleted."""

    matched_pseudonyms: set[bytes]
    decision_count: int
    event_count: int


def erase_cards(
    directory: NodeDirectory,
    card_pseudonyms: Collection[bytes],
    derive_event_id: Callable[[bytes], int],
) -> CardErasureResult:
    """Delete the decisions, labels and events of some cards from a stopped node's database.

    Args:
        directory: The node's data directory.
        card_pseudonyms: The pseudonyms of the cards.
        derive_event_id: Maps a transaction's pseudonym to the id of its events.
    """
    with closing(ScoringStore(directory)) as store:  # This moves the journals into the database.
        next_id = store.next_id
    reserve_decision_ids(directory, next_id)
    with closing(open_database(directory.scoring_database, MIGRATIONS)) as connection:
        connection.create_function("derive_event_id", 1, derive_event_id, deterministic=True)
        with connection:
            result = _delete_card_rows(connection, card_pseudonyms)
        # Deleted rows would remain in free pages and in the write-ahead log.
        connection.execute("VACUUM")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return result


def _delete_card_rows(
    connection: sqlite3.Connection, card_pseudonyms: Collection[bytes]
) -> CardErasureResult:
    connection.execute("CREATE TEMP TABLE cards (key BLOB PRIMARY KEY)")
    connection.executemany("INSERT INTO cards VALUES (?)", zip(card_pseudonyms))
    connection.execute(
        "CREATE TEMP TABLE payments AS SELECT token, card FROM decisions WHERE card IN cards"
    )
    matched = {card for (card,) in connection.execute("SELECT DISTINCT card FROM payments")}
    connection.execute("DELETE FROM labels WHERE token IN (SELECT token FROM payments)")
    decision_count = connection.execute(
        "DELETE FROM decisions WHERE card IN cards OR card IS NULL"
        " AND token IN (SELECT token FROM payments)"
    ).rowcount
    # A payment is also an event in the history of its merchant, and of any other key.
    event_keys = []
    for table in _EVENT_TABLES:
        event_keys += connection.execute(
            f"DELETE FROM {table} WHERE key IN cards"
            " OR mark IN (SELECT derive_event_id(token) FROM payments) RETURNING key"
        ).fetchall()
    matched.update(key for (key,) in event_keys)
    return CardErasureResult(matched, decision_count, len(event_keys))
