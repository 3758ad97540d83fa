import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger_registry import errors
from fedledger_registry.hub.aggregation import Aggregator
from fedledger_registry.storage.aggregate_log import AggregateLog

ROSTER = ["a", "b", "c"]


class RecordingListener(list):
    def send_total(self, total):
        self.append(total.tolist())


def send(aggregator, member, *values):
    totals = RecordingListener()
    aggregator.add(member, np.array(values, np.uint64).tobytes(), totals)
    return totals


@given(st.lists(st.tuples(*[st.integers(0, 2**64 - 1)] * 3), max_size=5), st.permutations("abc"))
def test_every_member_gets_sum_modulo_2_64_in_any_arrival_order(columns, order):
    aggregator = Aggregator(ROSTER)
    for step in range(3):
        totals = [
            send(aggregator, member, step, *(column[ROSTER.index(member)] for column in columns))
            for member in order
        ]
        assert totals == [[[step, *(sum(column) % 2**64 for column in columns)]]] * 3


def test_partial_sum_that_overlaps_received_vectors_is_rejected():
    aggregator = Aggregator(ROSTER)
    region = RecordingListener()
    send(aggregator, "a", 0, 1)
    with pytest.raises(errors.ConflictError, match="already includes a vector from a"):
        aggregator.add("b", np.array([0, 11], np.uint64).view(np.uint8), region, ["a"])
    aggregator.add("b", np.array([0, 110], np.uint64).view(np.uint8), region, ["c"])
    assert region == [[0, 111]]


def test_repeated_vector_is_added_once_and_gets_one_total():
    aggregator = Aggregator(ROSTER)
    first = send(aggregator, "a", 0, 1)
    repeated = send(aggregator, "a", 0, 1)
    assert aggregator.get_missing_members() == ["b", "c"]
    send(aggregator, "b", 0, 10)
    send(aggregator, "c", 0, 100)
    send(aggregator, "b", 1, 5)
    assert (first, repeated, send(aggregator, "c", 0, 100)) == ([], [[0, 111]], [[0, 111]])
    assert aggregator.get_missing_members() == ["a", "c"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ((3, 1), "step 3; the round is at step 5"),
        ((4, 1), "step 4"),
        ((6, 1), "step 6"),
        ((5, 1, 1), "2 elements"),
        ((), "a step and a vector"),
    ],
)
def test_rejected_vector_leaves_sum_unchanged(values, cause):
    aggregator = Aggregator(ROSTER, step=5)
    totals = send(aggregator, "a", 5, 1)
    with pytest.raises(errors.FedledgerError, match=cause):
        send(aggregator, "b", *values)
    send(aggregator, "b", 5, 1)
    send(aggregator, "c", 5, 1)
    assert totals == [[5, 3]]


def run_two_steps(path):
    aggregator = Aggregator(ROSTER, log=AggregateLog(path))
    for step in range(2):
        for member in ROSTER:
            totals = send(aggregator, member, step, 1 + step)
        assert totals == [[step, 3 + 3 * step]]
    return aggregator


def test_log_truncated_at_any_byte_resumes_after_last_complete_total(tmp_path):
    run_two_steps(path := tmp_path / "totals").close()
    content = path.read_bytes()
    for length in range(len(content) + 1):
        path.write_bytes(content[:length])
        aggregator = Aggregator(ROSTER, log=AggregateLog(path))
        assert aggregator.step == (length >= len(content) - 24) + (length == len(content))
        for step in range(2):
            assert [send(aggregator, member, step, 1 + step) for member in ROSTER] == [
                [[step, 3 + 3 * step]]
            ] * 3
        assert path.read_bytes() == content
        aggregator.discard()
        assert not path.exists()


def test_log_over_limit_is_deleted_and_round_continues(tmp_path, monkeypatch):
    monkeypatch.setattr("fedledger_registry.storage.aggregate_log.MAX_LOG_BYTES", 1024)
    aggregator = run_two_steps(tmp_path / "totals")
    assert not list(tmp_path.iterdir())
    assert send(aggregator, "a", 1, 2) == [[1, 6]]
    with pytest.raises(errors.ConflictError, match="has no total for step 0"):
        send(aggregator, "a", 0, 1)
