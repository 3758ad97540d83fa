"""The hub's ranking of candidates, and its handling of any header."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedledger_registry import errors
from fedledger_registry.hub.aggregation import Aggregator
from fedledger_registry.hub.messages import VectorHeader
from fedledger_registry.selection import SelectionShape, select_winners
from fedledger_registry.storage.aggregate_log import AggregateLog
from tests.registry.hub.test_aggregation import ROSTER, send

# Two groups of two candidates, of which the second and the first win, followed by a plain element.
SHAPE = SelectionShape(group_count=2, group_size=2)
ELEMENTS = [1, 5, 1, 1, 1, 1, 2, 4, 1, 3, 1, 2, 7]
RESPONSE = [0, 1, 15, 3, 3, 0, 6, 3, 3, 21]


def encode_header(step, shape):
    return int.from_bytes(VectorHeader(step, shape).encode(), "little")


@given(arrays(np.int64, (3, 3, 6), elements=st.integers(1, 1000)), st.sampled_from([1, -1]))
def test_winner_is_first_candidate_of_highest_exact_rank(candidates, sign):
    candidates[:, 0] *= sign
    for group, winner in zip(candidates, select_winners(candidates).tolist(), strict=True):
        ranks = [Fraction(s * s, a * b) for s, a, b in group.T.tolist()]
        index = ranks.index(max(ranks))
        assert winner == [index, *group[:, index]]


def test_members_receive_only_winners_and_a_restarted_hub_replays_them(tmp_path):
    aggregator = Aggregator(ROSTER, log=AggregateLog(tmp_path / "log"))
    message = [encode_header(0, SHAPE), *ELEMENTS]
    assert [send(aggregator, member, *message) for member in ROSTER] == [[RESPONSE]] * 3
    aggregator.close()

    restarted = Aggregator(ROSTER, log=AggregateLog(tmp_path / "log"))
    assert send(restarted, "b", *message) == [RESPONSE]
    with pytest.raises(errors.ConflictError, match="elements"):
        send(restarted, "b", 0, *ELEMENTS)
    restarted.close()


@pytest.mark.parametrize("other_shape", [SelectionShape(), SelectionShape(1, 2)])
@pytest.mark.parametrize("is_first", [False, True])
def test_member_cannot_open_candidates_by_sending_another_shape(other_shape, is_first):
    first_shape, second_shape = (other_shape, SHAPE) if is_first else (SHAPE, other_shape)
    aggregator = Aggregator(ROSTER)
    totals = send(aggregator, "a", encode_header(0, first_shape), *ELEMENTS)
    for member in "bc":
        with pytest.raises(errors.ConflictError, match="group_count"):
            send(aggregator, member, encode_header(0, second_shape), *ELEMENTS)
    assert totals == []


@settings(max_examples=300)
@given(
    st.tuples(*[st.integers(0, 4) | st.integers(0, 2**20 - 1)] * 2),
    st.lists(st.integers(0, 2**64 - 1) | st.sampled_from([0, 2**63]), max_size=40),
)
def test_any_selection_is_rejected_or_gets_a_response_no_longer_than_itself(shape, elements):
    shape = SelectionShape(*shape)
    try:
        (response,) = send(Aggregator(["a"]), "a", encode_header(0, shape), *elements)
    except errors.InvalidInputError:
        assert shape.group_size < 2 or not 0 < shape.request_length <= len(elements)
    else:
        assert len(response) - 1 == shape.get_response_length(len(elements)) <= len(elements)
        assert all(
            index < shape.group_size for index in response[1 : 1 + shape.response_length : 4]
        )


@given(st.binary(max_size=80))
def test_any_bytes_are_answered_or_rejected_with_a_clear_error(message):
    aggregator = Aggregator(["a"])
    listener = type("Listener", (), {"send_total": lambda self, total: None})()
    try:
        aggregator.add("a", message, listener)
    except errors.InvalidInputError, errors.ConflictError:
        assert aggregator.step == 0
    else:
        assert aggregator.step == 1


@given(st.integers(0, 2**64 - 1))
def test_header_round_trips(element):
    assert encode_header(*VectorHeader.decode(element)) == element


@pytest.mark.parametrize("header", [(2**24, (0, 0)), (0, (2**20, 2)), (0, (1, 2**20))])
def test_header_over_its_limits_is_rejected(header):
    with pytest.raises(errors.TooLargeError):
        encode_header(header[0], SelectionShape(*header[1]))
