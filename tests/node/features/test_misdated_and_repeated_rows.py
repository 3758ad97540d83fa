"""Rows that are dated too late, rows that repeat a transaction, and the drafted id column."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from fedledger_node.data.coercion import coerce_records, coerce_table
from fedledger_node.features.prepare import prepare
from fedledger_node.features.preview import build_preview
from fedledger_node.features.task import Task
from fedledger_node.features.task_inference import infer_task
from fedledger_node.features.training import split_holdout

START = datetime(2024, 1, 1, tzinfo=UTC)
FAR_FUTURE = datetime(2162, 1, 1, tzinfo=UTC)
ROW_COUNT = 600
COUNT_STEP = {"step": "history", "name": "card", "by": ["card"], "statistics": ["count"]}


def make_task(time_kind="timestamp", **fields):
    return Task(
        label="fraud",
        time="time",
        columns={"time": time_kind, "card": "identifier", "amount": "number"},
        steps=[COUNT_STEP | {"windows": ["1d"]}],
        features=["amount", "card_count_1d"],
        **fields,
    )


def make_table():
    """Return ten rows on each of 60 days."""
    generator = np.random.default_rng(0)
    times = [START + timedelta(days=index / 10) for index in range(ROW_COUNT)]
    return pl.DataFrame(
        {
            "time": times,
            "known_at": times,
            "card": generator.choice(["a", "b", "c"], ROW_COUNT),
            "amount": generator.uniform(1, 99, ROW_COUNT),
            "fraud": generator.random(ROW_COUNT) < 0.1,
        }
    )


@pytest.mark.parametrize("time_kind", ["timestamp", "number"])
@pytest.mark.parametrize(
    ("column", "wrong_time"),
    [("time", FAR_FUTURE), ("time", START.replace(year=2025)), ("known_at", FAR_FUTURE)],
)
def test_misdated_row_is_set_aside_and_label_delay_still_applies(time_kind, column, wrong_time):
    task = make_task(time_kind, label_delay="30d", label_time="known_at")
    table = make_table()
    table[41, column] = wrong_time
    if time_kind == "number":
        table = table.with_columns(pl.col("time", "known_at").dt.epoch("s"))
    expected = np.arange(ROW_COUNT) <= 300
    expected[41] = False
    np.testing.assert_array_equal(prepare(task, table).trainable, expected)
    assert any("Row 42 is set aside" in warning for warning in build_preview(task, table).warnings)


def test_future_row_stays_out_of_the_holdout_and_is_named_in_the_log(caplog):
    task = make_task()
    table = make_table()
    table[41, "time"] = FAR_FUTURE
    prepared = prepare(task, table)
    split = split_holdout(task, coerce_table(task, table), prepared.labels, prepared.trainable, 0.2)
    assert np.flatnonzero(~split.is_training & ~split.is_holdout).tolist() == [41]
    assert "Row 42 is set aside" in caplog.text and "column 'time'" in caplog.text


def test_history_counts_a_repeated_id_once_and_identical_payments_each():
    task = make_task(id="ref")
    table = make_table().head(2)[[0, 0, 0, 0, 0, 1]].with_columns(card=pl.lit("a"))
    table = table.with_columns(ref=pl.Series(["x", "x", "y", None, None, "z"]))
    assert prepare(task, table).get_input("card_count_1d").tolist() == [0, 0, 0, 0, 0, 4]
    assert prepare(task, table[5], table[:5]).get_input("card_count_1d").tolist() == [4]
    assert prepare(make_task(), table).get_input("card_count_1d")[5] == 5


@pytest.mark.parametrize(
    ("name", "distinct_count", "is_id"),
    [
        ("trans_num", ROW_COUNT, True),
        ("TransactionID", ROW_COUNT - 5, True),
        ("ref", ROW_COUNT, True),
        ("id", 50, False),
        ("customer_id", ROW_COUNT, False),
        ("index", ROW_COUNT, False),
    ],
)
def test_inference_drafts_the_id_column(name, distinct_count, is_id):
    ids = np.random.default_rng(1).permutation(ROW_COUNT) % distinct_count
    table = make_table().with_columns(pl.Series(name, ids))
    task, _ = infer_task(table, "fraud", "time", "card")
    assert task.id == (name if is_id else None)
    assert name not in task.columns


def test_json_nan_is_a_missing_value_in_every_kind_of_column():
    columns = {kind: kind for kind in ("category", "identifier", "timestamp", "number")}
    task = Task(label="fraud", id="ref", columns=columns, features=["number"])
    table = coerce_records(task, [dict.fromkeys([*columns, "fraud", "ref"], float("nan"))])
    assert table.row(0) == (None,) * 6
