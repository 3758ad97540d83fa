"""The events of each card or other key: from the bank's data set, and from scored transactions."""

import math
import statistics
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass
from itertools import batched, pairwise, starmap
from pathlib import Path

import numpy as np

from fedledger_node.data.documents import parse_duration
from fedledger_node.features import online_history_kernels
from fedledger_node.features.frame import StepFrame
from fedledger_node.features.online_history_kernels import (
    EVENT_ID,
    NO_EVENTS,
    REPORTED_AT,
    TIME,
    WITHDRAWN_AT,
)
from fedledger_node.features.steps.history import HistoryStep
from fedledger_node.serving.pseudonymizer import Pseudonymizer
from fedledger_node.statistics.arrays import Doubles
from fedledger_node.storage.scoring_store import Row
from fedledger_node.storage.scoring_tables import EventRepository
from fedledger_registry.storage.files import detect_disk_full

IN_MEMORY_LATENESS_SECONDS = 7 * 86_400
"""Events stay in memory this much longer than the windows need. A later transaction reads the
archive."""

_RECENT_EVENT_COUNT = 1_001
_KEYS_PER_LOCK = 50
_YIELD_SECONDS = 0.001
_ROWS_PER_WRITE = 1 << 16
_KEYS_PER_TRANSACTION = 5_000


class SnapshotEvents:
    """A data set's events by key, in a memory-mapped temporary file that is paged in on demand."""

    def __init__(self) -> None:
        """Create an empty set of events."""
        self._events = NO_EVENTS
        self._slices: dict[bytes, slice] = {}

    def load(
        self,
        step: HistoryStep,
        frame: StepFrame,
        pseudonymizer: Pseudonymizer,
        temporary_directory: Path,
    ) -> None:
        """Store the rows of `frame` as events, grouped by key and sorted by time.

        Args:
            step: The history step, which names the key columns and the value column.
            frame: The data set's rows.
            pseudonymizer: Hashes the keys.
            temporary_directory: The directory of the memory-mapped file.

        Raises:
            DiskFullError: The disk has no space for that file.
        """
        keys = step.compute_group_keys(frame)
        order = np.lexsort((frame.time, keys))[np.count_nonzero(keys < 0) :]
        if not len(order):
            return
        values = frame.get_numbers(step.of) if step.of else np.full(frame.row_count, np.nan)
        columns = (frame.time, values, *frame.fraud_intervals)
        directory = temporary_directory
        with detect_disk_full(directory), tempfile.TemporaryFile(dir=directory) as file:
            # On a full disk, a write through the memory map would end the process with SIGBUS.
            for start in range(0, len(order), _ROWS_PER_WRITE):
                rows = order[start : start + _ROWS_PER_WRITE]
                file.write(np.stack([column[rows] for column in columns], 1, dtype=np.float64).data)
            file.flush()
            self._events = np.asarray(np.memmap(file, np.float64, "r+", shape=(len(order), 4)))
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        key_columns = [frame.get_text(name) for name in step.by]
        key_values = (
            [column.names[code] for code in column.codes[order[starts]]] for column in key_columns
        )
        pseudonyms = map(pseudonymizer.hash_values, *key_values, strict=True)
        slices = starmap(slice, pairwise([*starts.tolist(), len(order)]))
        self._slices = dict(zip(pseudonyms, slices, strict=True))

    def get_events(self, key: bytes) -> Doubles:
        """Return the events of the pseudonym `key`, one in each row."""
        rows = self._slices.get(key)
        return self._events[rows] if rows else NO_EVENTS


@dataclass(slots=True)
class PendingBatch:
    """The events that one request adds to one store. Its rows see each other, as in a file.

    Other requests see them only after the request's decisions are logged.
    """

    rows: list[tuple[bytes, Doubles] | None]
    """Each transaction's key and event, or None if it has no key."""
    events_before: dict[bytes, Doubles]
    """The events of each key in memory when the request was scored."""
    events_after: dict[bytes, Doubles]
    """`events_before` with the request's events."""
    visible_events: dict[bytes, Doubles]
    """`events_after` with the archived events that the request's windows cover."""


class EventStore:
    """The scored events by key, for all history steps that have the same `by` and `of`.

    Memory holds the events that current transactions need, and always each key's last ones. The
    others are in an archive on disk.

    Attributes:
        model: The model whose versions share the events.
        history_id: The id under which the events are stored.
        events_by_key: Each key's events in memory. An array is replaced, never modified, so
            readers need no lock.
    """

    def __init__(
        self, model: str, history_id: int, repository: EventRepository, lock: threading.Lock
    ) -> None:
        """Load the stored events. `lock` is the scoring store's, which guards all changes."""
        self.model = model
        self.history_id = history_id
        self._repository = repository
        self._lock = lock
        self.events_by_key: dict[bytes, Doubles] = {
            key: np.array(rows, np.float64) for key, rows in repository.iterate_by_key(history_id)
        }
        self._horizon = repository.get_horizon(history_id)
        """A transaction whose windows start after this time needs no archived event."""
        self._lookback_seconds = 0.0
        self._recent_times: deque[float] = deque(maxlen=_RECENT_EVENT_COUNT)
        self._added_count = 0
        """The number of events that were added since the last pruning."""
        self._retained_count = sum(map(len, self.events_by_key.values()))
        """The number of events that remained after the last pruning."""

    def register_step(self, step: HistoryStep) -> None:
        """Keep the events that `step` needs in memory, and load those of them that are archived.

        It must not run concurrently with `prune_if_due`.
        """
        longest_window = max(map(parse_duration, step.windows), default=0)
        lookback_seconds = longest_window + parse_duration(step.delay or "0s")
        if lookback_seconds <= self._lookback_seconds:
            return
        self._lookback_seconds = lookback_seconds
        last_times = [events.item(-1, TIME) for events in self.events_by_key.copy().values()]
        now = time.time()
        min_time = max((last for last in last_times if last <= now), default=now) - lookback_seconds
        if min_time < self._horizon:
            for key, rows in self._repository.restore_archived(self.history_id, min_time):
                with self._lock:
                    events = self.events_by_key.get(key, NO_EVENTS)
                    self.events_by_key[key] = _merge_archived_events(rows, events)
            self._horizon = min_time

    def build_batch(self, rows: list[tuple[bytes, Doubles] | None]) -> PendingBatch:
        """Combine a request's `rows` of (key, event) with their keys' events. Nothing changes."""
        events_before: dict[bytes, Doubles] = {}
        events_after: dict[bytes, Doubles] = {}
        late_ranges: dict[bytes, tuple[float, float]] = {}
        for key, event in filter(None, rows):
            if key not in events_before:
                events_before[key] = events_after[key] = self.events_by_key.get(key, NO_EVENTS)
            events_after[key] = online_history_kernels.upsert_event(events_after[key], event)
            end = event.item(TIME)
            if (start := end - self._lookback_seconds) <= self._horizon:
                earliest, latest = late_ranges.get(key, (start, end))
                late_ranges[key] = min(earliest, start), max(latest, end)
        visible_events = events_after
        if late_ranges:
            archived = self._repository.read_archived(self.history_id, late_ranges)
            visible_events = events_after | {
                key: _merge_archived_events(archived_rows, events_after[key])
                for key, archived_rows in archived.items()
            }
        return PendingBatch(rows, events_before, events_after, visible_events)

    def commit_batch(self, batch: PendingBatch) -> None:
        """Add the events of `batch`, which are in the journal. The caller holds the lock."""
        events_by_key = self.events_by_key
        for key, event in filter(None, batch.rows):
            events = events_by_key.get(key, NO_EVENTS)
            if events is batch.events_before[key]:
                events_by_key[key] = batch.events_after[key]
            elif events is not batch.events_after[key]:  # Another thread has changed the key.
                events_by_key[key] = online_history_kernels.upsert_event(events, event)
            self._recent_times.append(event.item(TIME))
            self._added_count += 1

    def set_fraud_interval(self, key: bytes, event_id: int, start: float, end: float) -> None:
        """Set the interval in which the event `event_id` of `key` counts as fraud."""
        with self._lock:
            if key in self.events_by_key:
                events = self.events_by_key[key].copy()
                events[events[:, EVENT_ID] == event_id, REPORTED_AT : WITHDRAWN_AT + 1] = start, end
                self.events_by_key[key] = events

    def prune_if_due(self, keep_seconds: float) -> None:
        """Archive the events outside every window, once the store has grown by half.

        The current time is the median of the recent events' times that are not in the future, so
        that neither mistyped years nor a fast clock have an effect.

        Args:
            keep_seconds: The age at which an archived event is deleted.
        """
        if self._added_count < max(_RECENT_EVENT_COUNT, self._retained_count // 2):
            return
        with self._lock:
            recent_times = list(self._recent_times)
            keys = list(self.events_by_key)
            self._added_count = self._retained_count = 0
        clock_time = time.time()
        if not (past_times := [recent for recent in recent_times if recent <= clock_time]):
            return
        now = statistics.median(past_times)
        min_time = now - self._lookback_seconds - IN_MEMORY_LATENESS_SECONDS
        self._horizon = max(self._horizon, min_time)
        self._repository.set_horizon(self.history_id, self._horizon)
        for batch in batched(keys, _KEYS_PER_TRANSACTION, strict=False):
            expired = {key: self._select_expired(key, min_time) for key in batch}
            references = [
                (event_id, key) for key in batch for event_id in expired[key][:, EVENT_ID].tolist()
            ]
            # The archive is written first, so that a request finds each event in one of the two.
            with self._repository.open_transaction():
                self._repository.archive(self.history_id, references)
                self._repository.delete_archived(self.history_id, batch, now - keep_seconds)
            for locked_keys in batched(batch, _KEYS_PER_LOCK, strict=False):
                with self._lock:
                    for key in locked_keys:
                        self._drop_events(key, expired[key])
                time.sleep(_YIELD_SECONDS)  # Lets waiting payments acquire the lock.

    def _select_expired(self, key: bytes, min_time: float) -> Doubles:
        """Return the events of `key` before `min_time`, except for the latest of them."""
        events = self.events_by_key[key]
        last_index, _ = online_history_kernels.find_window_rows(events, math.inf, min_time)
        return events[:last_index]

    def _drop_events(self, key: bytes, expired: Doubles) -> None:
        events = self.events_by_key[key]
        count = len(expired)
        # If a request has changed those events meanwhile, they stay until the next pruning.
        if count and events[:count].tobytes() == expired.tobytes():
            events = self.events_by_key[key] = events[count:].copy()
        self._retained_count += len(events)


def _merge_archived_events(archived_rows: list[Row], events: Doubles) -> Doubles:
    """Return the union of `archived_rows` and `events` in time order. A repeat counts once."""
    archived = np.array(archived_rows, np.float64).reshape(-1, events.shape[1])
    is_repeat = np.isin(events[:, EVENT_ID], archived[:, EVENT_ID])
    merged = np.concatenate([archived, events[~is_repeat]])
    merged = merged[np.argsort(merged[:, TIME], kind="stable")]
    for event in events[is_repeat]:
        merged = online_history_kernels.upsert_event(merged, event)
    return merged
