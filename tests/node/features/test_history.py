"""Property tests of history features, including that they never use future data."""

from collections import namedtuple

import numpy as np
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger_node.data.labels import attach_labels
from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task

WIDTH = 6
DELAY = 2
Event = namedtuple("Event", "index time card shop value")
TASK = Task.from_toml(f"""
    label = "y"
    time = "t"
    id = "id"
    features = [
        "h_count_6s", "h_sum_6s", "h_mean_6s", "h_max_6s", "h_ratio_6s", "h_since_last",
        "h_previous", "late_frauds_6s", "late_fraud_rate_6s",
    ]
    columns = {{ t = "number", card = "identifier", shop = "category", x = "number" }}
    [[steps]]
    step = "history"
    name = "h"
    by = ["card"]
    of = "x"
    statistics = ["count", "sum", "mean", "max", "ratio", "since_last", "previous"]
    windows = ["{WIDTH}s"]
    [[steps]]
    step = "history"
    name = "late"
    by = ["card", "shop"]
    statistics = ["frauds", "fraud_rate"]
    windows = ["{WIDTH}s"]
    delay = "{DELAY}s"
""")

times = st.integers(0, 20)
events = st.lists(
    st.tuples(
        times,
        st.sampled_from(["a", "a", "b", None]),
        st.sampled_from(["p", "p", "q"]),
        st.none() | st.integers(1, 9999).map(lambda cents: cents / 100),
    ),
    min_size=8,
    max_size=25,
)
reports = st.lists(st.tuples(st.integers(0, 24), st.booleans(), times), max_size=30)


def make_table(rows, labels):
    """Build a table from `rows` and `labels`, whose tuples start with the row's index."""
    schema = {"id": pl.String, "t": float, "card": str, "shop": str, "x": float}
    table = pl.DataFrame([(str(i), *row) for i, row in rows], schema, orient="row")
    late_labels = [(str(i), fraud, float(known)) for i, fraud, known in labels]
    schema = {"id": str, "label": bool, "known": float}
    return attach_labels(TASK, table, pl.DataFrame(late_labels, schema, orient="row"))


def compute_reference(rows, labels, row):
    now, card, shop, value = row
    if card is None:
        return [np.nan] * 9
    all_events = (Event(index, *fields) for index, fields in enumerate(rows))
    earlier = [event for event in all_events if event.card == card and event.time < now]
    window = [event for event in earlier if event.time >= now - WIDTH]
    values = [event.value for event in window if event.value is not None]
    mean = np.mean(values) if values else np.nan
    last_time = max((event.time for event in earlier), default=np.nan)
    last_values = [event.value for event in earlier if event.time == last_time and event.value]

    def is_reported_as_fraud(event):
        known = [(time, fraud) for i, fraud, time in labels if i == event.index and time <= now]
        since = min((time for time, fraud in known if fraud), default=None)
        return since is not None and not any(time > since and not fraud for time, fraud in known)

    delayed_window = [
        event for event in earlier if event.shop == shop and 0 < now - DELAY - event.time <= WIDTH
    ]
    fraud_count = sum(map(is_reported_as_fraud, delayed_window))
    return [
        len(window),
        sum(values),
        mean,
        max(values, default=np.nan),
        (value or np.nan) / mean,
        now - last_time,
        max(last_values, default=np.nan),
        fraud_count,
        fraud_count / len(delayed_window) if delayed_window else np.nan,
    ]


@settings(max_examples=100)
@given(events, reports)
def test_history_matches_reference_implementation(rows, labels):
    actual = prepare(TASK, make_table(enumerate(rows), labels)).values.T
    np.testing.assert_allclose(
        actual, [compute_reference(rows, labels, row) for row in rows], rtol=1e-6
    )


@settings(max_examples=100)
@given(events, reports, times)
def test_future_rows_and_labels_do_not_affect_features(rows, labels, now):
    past = [(i, row) for i, row in enumerate(rows) if row[0] <= now]
    past_result = prepare(TASK, make_table(past, [label for label in labels if label[2] <= now]))
    full_result = prepare(TASK, make_table(enumerate(rows), labels))
    np.testing.assert_array_equal(past_result.values, full_result.values[:, [i for i, _ in past]])


@settings(max_examples=40)
@given(events, reports)
def test_single_row_with_history_matches_batch(rows, labels):
    table = make_table(enumerate(rows), labels)
    history = table[1:].filter(pl.col("card").eq_missing(table["card"][0])).reverse()
    np.testing.assert_array_equal(
        prepare(TASK, table[:1], history).values, prepare(TASK, table).values[:, :1]
    )


@settings(max_examples=25)
@given(events, reports)
def test_row_in_both_table_and_history_counts_once(rows, labels):
    table = make_table(enumerate(rows), labels)
    unlabelled = table[3:].select(*TASK.columns)
    np.testing.assert_array_equal(
        prepare(TASK, unlabelled, table).values, prepare(TASK, table).values[:, 3:]
    )
