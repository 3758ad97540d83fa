"""A node whose clock is wrong."""

from functools import partial

import pytest

from tests.support.metrics import get_sample_values
from tests.support.waiting import wait_until
from tests.system.faults.harness import ROSTER
from tests.system.faults.node_patches import shift_clock


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "direction"), [(180, "ahead of"), (-180, "behind")])
def test_node_with_a_wrong_clock_joins_a_round_and_reports_the_offset(harness, offset, direction):
    harness.restart("bank-2", partial(shift_clock, offset))
    try:
        round_id = harness.propose_round(join_seconds=170, seconds=175)
        assert harness.finish_round(round_id).roster == ROSTER
        for name, expected_offset in {"bank-1": 0, "bank-2": offset}.items():
            offsets = get_sample_values(harness.clients[name], "fedledger_clock_offset_seconds")
            assert offsets == [pytest.approx(expected_offset, abs=20)]
        wait_until(lambda: f"seconds {direction} the consortium's" in harness.read_log("bank-2"))
    finally:
        harness.restart("bank-2")
