"""Features of tables with very few rows, columns or values."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from pydantic import ValidationError

from fedledger_node.features.encoders import CyclicEncoder, NumberEncoder
from fedledger_node.features.prepare import prepare
from fedledger_node.features.pseudonymization import load_key
from fedledger_node.features.task import Task
from fedledger_node.features.task_inference import infer_task
from fedledger_node.features.training import split_holdout
from fedledger_registry.errors import InvalidInputError

WITH_TIME = {"time": "t", "columns": {"t": "number", "x": "number"}}


def make_task(**overrides):
    defaults = {"label": "y", "columns": {"x": "number"}, "features": ["x"]}
    return Task.model_validate(defaults | overrides).with_key("1" * 64)


def test_holdout_split_fails_if_all_times_are_equal():
    table = pl.DataFrame({"t": [5, 5, 5], "x": [1, 2, 3]})
    with pytest.raises(InvalidInputError, match="none to train on"):
        split_holdout(
            make_task(**WITH_TIME), table, np.array([False, True, False]), np.ones(3, bool), 0.3
        )


@pytest.mark.parametrize(("as_of", "trainable"), [(3_700, [True, False]), (3_800, [True, True])])
def test_row_is_trainable_once_label_delay_has_elapsed(as_of, trainable):
    table = pl.DataFrame({"t": [100, 200], "x": [1, 2], "y": [0, 1]})
    prepared = prepare(make_task(**WITH_TIME, label_delay="1h"), table, as_of=as_of)
    assert prepared.trainable.tolist() == trainable


def test_inference_fails_with_only_identifier_columns():
    with pytest.raises(InvalidInputError, match="No column can serve as a feature"):
        infer_task(pl.DataFrame({"id": [1, 2, 3], "y": [0, 1, 0]}), "y")


def test_inferred_history_without_amount_has_only_counts():
    table = pl.DataFrame({"t": [1, 2, 3], "holder": ["a", "b", "a"], "y": [0, 1, 0]})
    task, _ = infer_task(table, "y", "t", "holder")
    names = {feature.name for feature in task.features}
    assert names == {"hour", "card_count_1h", "card_count_1d", "card_count_7d", "card_since_last"}


def test_match_step_compares_numbers():
    steps = [{"step": "match", "name": "same", "of": ["x", "z"]}]
    task = make_task(columns={"x": "number", "z": "number"}, steps=steps, features=["same"])
    table = pl.DataFrame({"x": [1.5, 2, None], "z": [1.5, 3, 3]})
    np.testing.assert_array_equal(prepare(task, table).get_input("same"), [1, 0, np.nan])


def test_history_with_composite_key_separates_sparse_pairs():
    step = {"step": "history", "name": "pair", "by": ["a", "b"], "statistics": ["since_last"]}
    columns = {"t": "number", "a": "category", "b": "category"}
    task = make_task(time="t", columns=columns, steps=[step], features=["pair_since_last"])
    table = pl.DataFrame(
        {"t": [0, 1, 2, 3, 14, 25], "a": [*"pqrsp", None], "b": [*"wxyzw", "w"]},
    )
    since_last = prepare(task, table).get_input("pair_since_last")
    np.testing.assert_array_equal(since_last, [np.nan] * 4 + [14, np.nan])


def test_single_row_hour_is_correct_after_unaligned_dst_transition():
    # At 03:31 UTC, Newfoundland's clocks went from 00:01 to 01:01.
    steps = [{"step": "time_part", "name": "hour", "of": "t", "part": "hour"}]
    task = make_task(
        columns={"t": "timestamp"}, time_zone="America/St_Johns", steps=steps, features=["hour"]
    )
    table = pl.DataFrame({"t": [datetime(2010, 3, 14, 3, 35, tzinfo=UTC)]})
    assert prepare(task, table).get_input("hour").tolist() == [1]


@pytest.mark.parametrize(("filled", "expected_missing"), [(False, np.nan), (True, 0)])
def test_cyclic_encoder_imputes_origin_only_if_filled(filled, expected_missing):
    out = np.empty((2, 2), np.float32)
    CyclicEncoder(encoding="cyclic", period=24, filled=filled).encode(np.float32([6, np.nan]), out)
    np.testing.assert_allclose(out, [[1, expected_missing], [0, expected_missing]], atol=1e-6)


def test_number_encoder_requires_one_rank_per_knot():
    with pytest.raises(ValidationError, match="knots and ranks differ in length"):
        NumberEncoder(encoding="number", knots=(1, 2), ranks=(0.5,))


@pytest.mark.parametrize("content", [b"", b"a" * 63, b"g" * 64, b"\xff" * 32], ids=range(4))
def test_pseudonymization_key_must_be_64_hex_digits(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(InvalidInputError, match="must hold 64 hex digits"):
        load_key(tmp_path / "key")
