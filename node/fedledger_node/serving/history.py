"""Computing a task's history steps for live transactions, and loading the events that they need."""

import math
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.data.columns import Column
from fedledger_node.data.documents import parse_duration
from fedledger_node.data.manifest import Snapshot
from fedledger_node.data.times import SECONDS_PER_DAY
from fedledger_node.datasets.service import DatasetService
from fedledger_node.features import online_history_kernels
from fedledger_node.features.frame import StepFrame
from fedledger_node.features.online_history_kernels import NO_EVENTS, NO_WINDOW
from fedledger_node.features.repeats import find_repeats
from fedledger_node.features.steps.base import run_step
from fedledger_node.features.steps.history import HistoryStep
from fedledger_node.features.task import Task
from fedledger_node.schemas.scoring import KEEP_DAYS
from fedledger_node.serving.event_store import EventStore, PendingBatch, SnapshotEvents
from fedledger_node.serving.pseudonymizer import Pseudonymizer, derive_event_id
from fedledger_node.storage.scoring_tables import EventRepository
from fedledger_registry.errors import ConflictError, InvalidInputError

type PendingBatches = dict[EventStore, PendingBatch]


class OnlineHistoryFeature:
    """Computes one history step from a data set's events and from the events scored since."""

    def __init__(
        self,
        step: HistoryStep,
        event_store: EventStore,
        snapshot_events: SnapshotEvents,
        pseudonymizer: Pseudonymizer,
    ) -> None:
        self._step = step
        self._event_store = event_store
        self._snapshot_events = snapshot_events
        self._pseudonymizer = pseudonymizer
        windows = [window for window in [*step.windows, None] if step.get_statistic_indices(window)]
        outputs_by_window = [step.get_statistic_indices(window) for window in windows]
        self._column_names = [name for outputs in outputs_by_window for name in outputs]
        self._kernel_arguments = (
            float(parse_duration(step.delay or "0s")),
            np.array(
                [parse_duration(window) if window else NO_WINDOW for window in windows], np.float64
            ),
            np.cumsum([0, *map(len, outputs_by_window)]),
            np.array([index for outputs in outputs_by_window for index in outputs.values()]),
        )
        event_store.register_step(step)
        self._load_kernels()

    def compute_columns(
        self, frame: StepFrame, event_ids: list[int], pending: PendingBatches
    ) -> dict[str, Column]:
        """Return the step's output columns for `frame`.

        Args:
            frame: The request's rows.
            event_ids: Each row's event id.
            pending: Receives the rows' events. The event store is not changed.
        """
        batch = pending.get(self._event_store)
        if batch is None:
            batch = pending[self._event_store] = self._build_batch(frame, event_ids)
        results = np.empty((frame.row_count, len(self._column_names)), np.float32)
        for index, row in enumerate(batch.rows):
            if row is None:
                results[index] = np.nan
            else:
                key, event = row
                online_history_kernels.compute_event_statistics(
                    self._snapshot_events.get_events(key),
                    batch.visible_events[key],
                    event,
                    *self._kernel_arguments,
                    results[index],
                )
        return dict(zip(self._column_names, results.T, strict=True))

    def _load_kernels(self) -> None:
        """Run the compiled functions once, so that no payment waits for them to load."""
        event = np.zeros(5)
        results = np.empty(len(self._column_names), np.float32)
        scored = online_history_kernels.upsert_event(NO_EVENTS, event)
        online_history_kernels.compute_event_statistics(
            NO_EVENTS, scored, event, *self._kernel_arguments, results
        )

    def _build_batch(self, frame: StepFrame, event_ids: list[int]) -> PendingBatch:
        step = self._step
        row_count = frame.row_count
        values = frame.get_numbers(step.of).tolist() if step.of else [math.nan] * row_count
        fraud_starts = fraud_ends = [math.inf] * row_count
        if frame.has_fraud_reports:
            fraud_starts, fraud_ends = (column.tolist() for column in frame.fraud_intervals)
        key_tuples = zip(*[frame.get_text(name).to_strings() for name in step.by], strict=True)
        rows = zip(frame.time.tolist(), values, fraud_starts, fraud_ends, event_ids, strict=True)
        hash_values = self._pseudonymizer.hash_values
        return self._event_store.build_batch(
            [
                None
                if None in key_values
                else (hash_values(*key_values), np.array(row, np.float64))
                for key_values, row in zip(key_tuples, rows, strict=True)
            ]
        )


class HistoryLoader:
    """Creates the online history features of a task, and shares events between versions.

    Attributes:
        lock: Held while event stores are loaded, pruned or relabelled.
        event_stores: The loaded stores, by history id.
    """

    def __init__(
        self,
        datasets: DatasetService,
        agreements: AgreementStore,
        pseudonymizer: Pseudonymizer,
        repository: EventRepository,
        store_lock: threading.Lock,
        temporary_directory: Path,
    ) -> None:
        self._datasets = datasets
        self._agreements = agreements
        self._pseudonymizer = pseudonymizer
        self._repository = repository
        self._store_lock = store_lock
        self._temporary_directory = temporary_directory
        self.lock = threading.RLock()
        self.event_stores: dict[int, EventStore] = {}
        self._snapshot_events = WeakValueDictionary[tuple[object, ...], SnapshotEvents]()

    def find_dataset(self, model: str, task: Task) -> str | None:
        """Return the data set of the newest agreement on `model`, or else the only one for `task`.

        Raises:
            ConflictError: The task has a history step, and several data sets match it.
        """
        if signed := self._agreements.find_newest_signed(model):
            return signed.dataset
        matching = []
        for name in self._datasets.list_names():
            with suppress(InvalidInputError):
                self._datasets.get_transaction_snapshot(name).get_column_indices(task)
                matching.append(name)
        if len(matching) > 1 and any(isinstance(step, HistoryStep) for step in task.steps):
            raise ConflictError(
                f"Several data sets could hold the history for {model!r}: {', '.join(matching)}.",
                f"Choose one with `fedledger scoring set {model} --dataset NAME`.",
            )
        return matching[0] if len(matching) == 1 else None

    def load_features(
        self, model: str, task: Task, snapshot: Snapshot | None
    ) -> dict[int, OnlineHistoryFeature]:
        """Return a feature for each history step of `task`, by the step's `id()`.

        The caller holds `lock`.

        Args:
            model: The model's name. Only its own versions share scored events.
            task: The version's task.
            snapshot: The source of the events from before scoring began, or None.
        """

        @cache
        def read_frame() -> StepFrame:
            assert snapshot
            table = self._datasets.read_table(snapshot, task)
            frame = StepFrame.from_table(task, table, task.category_key)
            if repeats := find_repeats(task, table, frame):
                frame = StepFrame.from_table(task, table[repeats.kept_rows], task.category_key)
            return frame

        features = {}
        applied_step_count = 0
        for index, step in enumerate(task.steps):
            if not isinstance(step, HistoryStep):
                continue
            has_derived_input = _has_derived_input(task, index, step)
            event_store = self._get_event_store(model, task, index, step, has_derived_input)
            digest = snapshot.digest if snapshot else None
            cache_key = (event_store.history_id, digest, task.label, task.time_zone)
            if (events := self._snapshot_events.get(cache_key)) is None:
                events = SnapshotEvents()
                if snapshot:
                    if has_derived_input:
                        for earlier_step in task.steps[applied_step_count:index]:
                            run_step(earlier_step, read_frame())
                        applied_step_count = index
                    events.load(step, read_frame(), self._pseudonymizer, self._temporary_directory)
                self._snapshot_events[cache_key] = events
            features[id(step)] = OnlineHistoryFeature(
                step, event_store, events, self._pseudonymizer
            )
        return features

    def prune_event_stores(self, keep_days: dict[str, int]) -> None:
        """Archive expired events, and delete those older than their model's `keep_days`."""
        with self.lock:
            for event_store in self.event_stores.values():
                days = keep_days.get(event_store.model, KEEP_DAYS)
                event_store.prune_if_due(days * SECONDS_PER_DAY)

    def _get_event_store(
        self, model: str, task: Task, index: int, step: HistoryStep, has_derived_input: bool
    ) -> EventStore:
        # The hash of this definition is stored with the events, so it is part of the format.
        definition = ["timeline", model, task.time or "", step.of or "", *step.by]
        if has_derived_input:
            earlier_steps = task.steps[:index]
            definition += [other.model_dump_json(exclude_defaults=True) for other in earlier_steps]
            if any(other.keyed for other in earlier_steps):
                definition.append(task.category_key or "")
        history_id = derive_event_id(self._pseudonymizer.hash_values(*definition))
        if history_id not in self.event_stores:
            self.event_stores[history_id] = EventStore(
                model, history_id, self._repository, self._store_lock
            )
        return self.event_stores[history_id]


def _has_derived_input(task: Task, index: int, step: HistoryStep) -> bool:
    """Return whether a step before `index` creates or changes a column that `step` reads."""
    column_kinds = dict(task.columns)
    derived_names: set[str] = set()
    for earlier_step in task.steps[:index]:
        outputs = earlier_step.get_output_columns(column_kinds)
        column_kinds |= outputs
        derived_names |= outputs.keys()
    return not derived_names.isdisjoint(step.get_input_columns(task))
