"""Online history features, compared with those computed from a table. No node runs."""

import random
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.records import RecordReader
from fedledger_node.features.frame import StepFrame
from fedledger_node.features.online_history_kernels import TIME
from fedledger_node.features.prepare import StepRunner, prepare
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Alone
from fedledger_node.learning.family import ignore_progress
from fedledger_node.learning.trees.boosting import BoostingParams, fit_boosted_trees
from fedledger_node.learning.trees.scoring import SMALL_BATCH_ROWS
from fedledger_node.serving import event_store as event_store_module
from fedledger_node.serving.event_store import (
    IN_MEMORY_LATENESS_SECONDS,
    EventStore,
    SnapshotEvents,
)
from fedledger_node.serving.history import OnlineHistoryFeature
from fedledger_node.serving.pseudonymizer import Pseudonymizer
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.scoring_store import ScoringStore
from fedledger_node.storage.scoring_tables import EventRepository
from fedledger_registry.storage.files import DiskFullError
from tests.support.disk import limit_file_size
from tests.support.rows import make_rows

STATISTICS = ["count", "sum", "mean", "max", "ratio", "frauds", "fraud_rate"]
WINDOWS = ["3s", "9s"]
STEP = {"step": "history", "name": "h", "by": ["card"], "of": "amount", "delay": "2s"}
TASK = Task(
    label="fraud",
    time="time",
    columns={"time": "number", "card": "identifier", "amount": "number"},
    steps=[STEP | {"statistics": [*STATISTICS, "since_last", "previous"], "windows": WINDOWS}],
    features=[
        *(f"h_{statistic}_{window}" for statistic in STATISTICS for window in WINDOWS),
        "h_since_last",
        "h_previous",
    ],
)
SCHEMA = {"time": pl.Float64, "card": pl.String, "amount": pl.Float64, "fraud": pl.Boolean}
READER = RecordReader(TASK, Mapping())
STEP_RUNNER = StepRunner(TASK)
PSEUDONYMIZER = Pseudonymizer(bytes(32))
TRANSACTIONS = st.fixed_dictionaries(
    {
        "time": st.integers(0, 30).map(float),
        "card": st.sampled_from(["a", "a", "b", None]),
        "amount": st.none() | st.integers(-500, 5000).map(lambda cents: cents / 100),
        "fraud": st.booleans(),
    }
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("history")


@pytest.fixture(scope="module")
def store(directory):
    with closing(ScoringStore(NodeDirectory(directory))) as store:
        yield store


def load_event_store(store, history_id):
    return EventStore("model", history_id, EventRepository(store), store.lock)


class OnlineHistory:
    """The history step of `TASK` as scoring runs it, with `snapshot_rows` as its data set."""

    def __init__(self, directory, store, history_id, snapshot_rows=()):
        self.store = store
        self.event_store = load_event_store(store, history_id)
        (step,) = TASK.steps
        snapshot_events = SnapshotEvents()
        if snapshot_rows:
            table = coerce_table(TASK, pl.DataFrame(snapshot_rows, SCHEMA))
            frame = StepFrame.from_table(TASK, table, None)
            snapshot_events.load(step, frame, PSEUDONYMIZER, directory)
        self.feature = OnlineHistoryFeature(step, self.event_store, snapshot_events, PSEUDONYMIZER)

    def process_request(self, records, event_ids, persist=False):
        """Return the features of `records`, and add their events to the history."""
        frame = StepFrame(TASK, READER.to_columns(READER.read(records)), len(records), None)
        pending = {}
        features, _ = STEP_RUNNER.run(
            frame,
            len(records),
            lambda _, frame: self.feature.compute_columns(frame, event_ids, pending),
        )
        batch = pending[self.event_store]
        if persist:
            self._persist_events(filter(None, batch.rows))
        self.event_store.commit_batch(batch)
        return features

    def _persist_events(self, rows):
        # The store flushes events only together with a decision.
        decision_row = (self.store.next_id, 0.0, "model", 1, b"pseudonym", None, None, 0.1, 0.5)
        event_rows = [(self.event_store.history_id, key, *event.tolist()) for key, event in rows]
        self.store.append([(*decision_row, None, None, None, b"features")], event_rows)


def make_payment(time, card="a"):
    return {"time": float(time), "card": card, "amount": 5.0}


def count_events_in_memory(event_store):
    return sum(map(len, event_store.events_by_key.values()))


@settings(max_examples=80)
@given(
    st.lists(
        TRANSACTIONS, min_size=2, max_size=16, unique_by=lambda row: (row["time"], row["amount"])
    ),
    st.data(),
)
def test_late_and_repeated_transactions_match_batch_features(directory, store, rows, data):
    row_indices = st.integers(0, len(rows) - 1)
    snapshot_size = data.draw(row_indices)
    history = OnlineHistory(directory, store, 1, rows[:snapshot_size])
    known_indices = set(range(snapshot_size))
    requests = st.lists(st.lists(row_indices, min_size=1, max_size=4), min_size=1, max_size=6)
    for request in data.draw(requests):
        actual = history.process_request([rows[index] for index in request], request)
        known_indices |= set(request)
        order = sorted(known_indices)
        expected = prepare(TASK, pl.DataFrame([rows[index] for index in order], SCHEMA)).values
        positions = [order.index(index) for index in request]
        np.testing.assert_array_equal(actual, expected[:, positions])


def test_repeated_transaction_with_another_time_replaces_its_event(directory, store):
    history = OnlineHistory(directory, store, 2)
    history.process_request([make_payment(10)], [7])
    count_index = STEP_RUNNER.input_names.index("h_count_9s")
    assert history.process_request([make_payment(14)], [7])[count_index] == 0
    assert history.process_request([make_payment(18)], [8])[count_index] == 1


def test_pruning_archives_expired_events_and_ignores_a_mistyped_year(directory, store):
    history = OnlineHistory(directory, store, 3)
    old_payments = [make_payment(time, "idle") for time in range(50)]
    recent_payments = [make_payment(10 * IN_MEMORY_LATENESS_SECONDS + time) for time in range(1100)]
    history.process_request(old_payments, list(range(50)), persist=True)
    history.process_request(recent_payments, list(range(50, 1150)), persist=True)
    history.process_request([make_payment(9e10)], [2000], persist=True)
    history.event_store.prune_if_due(keep_seconds=1e9)
    for event_store in (history.event_store, load_event_store(store, 3)):
        idle_events, active_events = sorted(event_store.events_by_key.values(), key=len)
        assert (idle_events[:, TIME].tolist(), len(active_events)) == ([49], 1101)


@pytest.mark.parametrize("seed", range(4))
def test_live_features_equal_offline_across_archiving_restarts_and_labels(
    directory, store, monkeypatch, seed
):
    monkeypatch.setattr(event_store_module, "_RECENT_EVENT_COUNT", 5)
    monkeypatch.setattr(event_store_module, "IN_MEMORY_LATENESS_SECONDS", 3)
    generator = random.Random(seed)
    history_id = 100 + seed
    history = OnlineHistory(directory, store, history_id)
    rows = []

    def draw_row_index(now):
        kind = generator.choices(["new", "identical", "late", "future", "retry"], [8, 2, 3, 1, 3])[
            0
        ]
        if kind == "retry" and rows:
            return generator.randrange(len(rows))
        time = {"late": generator.randint(0, now), "future": now + 10**10}.get(kind, now)
        row = make_payment(time, generator.choice("aabc")) | {"amount": generator.randrange(9) / 4}
        rows.append((rows[-1] if kind == "identical" and rows else row) | {"fraud": False})
        return len(rows) - 1

    labelled_indices = set()
    for now in range(0, 120, 2):
        request = [draw_row_index(now) for _ in range(generator.randint(1, 3))]
        event_ids = [1_000 * history_id + index for index in request]
        actual = history.process_request(
            [rows[index] for index in request], event_ids, persist=True
        )
        labels = pl.Series("fraud", [index in labelled_indices for index in range(len(rows))])
        expected = prepare(TASK, pl.DataFrame(rows, SCHEMA).with_columns(labels)).values
        np.testing.assert_array_equal(actual, expected[:, request])

        history.event_store.prune_if_due(keep_seconds=1e9)
        if generator.random() < 0.3:
            labelled_indices.add(index := generator.randrange(len(rows)))
            report = (1_000 * history_id + index, -np.inf, np.inf)
            for _, key in EventRepository(store).set_fraud_interval(*report):
                history.event_store.set_fraud_interval(key, *report)
        if generator.random() < 0.1:
            history = OnlineHistory(directory, store, history_id)
    assert count_events_in_memory(history.event_store) < len(rows), "nothing was archived"


def test_longer_window_loads_archived_events_until_their_retention_ends(directory, store):
    history = OnlineHistory(directory, store, 4)
    day = 86_400
    payments = [make_payment(time) for time in (0, 60 * day, 70 * day, 80 * day)]
    payments += [make_payment(100 * day + time, "b") for time in range(1100)]
    history.process_request(payments, list(range(len(payments))), persist=True)
    history.event_store.prune_if_due(keep_seconds=50 * day)
    assert count_events_in_memory(history.event_store) == 1101

    history.event_store.register_step(TASK.steps[0].model_copy(update={"windows": ("200d",)}))
    for event_store in (history.event_store, load_event_store(store, 4)):
        events = event_store.events_by_key[PSEUDONYMIZER.hash_values("a")]
        assert (events[:, TIME] / day).tolist() == [60, 70, 80]


def test_loading_a_data_set_on_a_full_disk_raises_an_error(directory, store):
    rows = [make_payment(time) | {"fraud": False} for time in range(10)]
    with pytest.raises(DiskFullError), limit_file_size(0):
        OnlineHistory(directory, store, 5, rows)


def test_tree_scores_are_bit_identical_for_small_and_large_batches():
    rows = make_rows()
    trees = fit_boosted_trees(rows, BoostingParams(trees=20), Alone(), ignore_progress)
    features = rows.values[:, : 20 * SMALL_BATCH_ROWS].copy()
    features[2, ::7] = np.nan
    batches = np.split(features, 20, axis=1)
    batch_scores = [trees.scores(np.ascontiguousarray(batch)) for batch in batches]
    np.testing.assert_array_equal(np.concatenate(batch_scores), trees.scores(features))
