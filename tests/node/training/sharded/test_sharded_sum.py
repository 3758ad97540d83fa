"""The node's handling of the workers' partial sums and failures."""

import numpy as np
import pytest

from fedledger_node.federation.seam import COUNT, PUBLIC, UNBOUNDED, Alone, Sensitivity
from fedledger_node.training.sharded import dataset as dataset_module
from fedledger_node.training.sharded.dataset import Sharded
from fedledger_node.training.sharded.errors import WorkerFailure
from fedledger_node.training.sharded.worker import SumRequest
from fedledger_registry.errors import ConflictError, FedledgerError, TooLargeError
from tests.support.banks import run_banks


def make_requests(*vectors, sensitivity=COUNT):
    return [
        SumRequest([(np.array(vector, np.int64), sensitivity)], None, None) for vector in vectors
    ]


class CountingFederation(Alone):
    sum_count = 0

    def sum(self, vector, sensitivity):
        self.sum_count += 1
        return vector + 100


def test_replayed_sums_do_not_reach_the_federation():
    federation = CountingFederation()
    aggregator = Sharded(federation)
    assert aggregator.sum(make_requests([1, 2], [3, 4]))[0].tolist() == [104, 106]
    assert aggregator.try_rewind()
    assert aggregator.sum(make_requests([4, 6]))[0].tolist() == [104, 106]
    assert aggregator.sum(make_requests([7]))[0].tolist() == [107]
    assert federation.sum_count == 2


def test_replay_with_different_values_is_rejected():
    aggregator = Sharded(Alone())
    aggregator.sum(make_requests([1], [2]))
    aggregator.try_rewind()
    with pytest.raises(FedledgerError, match="same steps"):
        aggregator.sum(make_requests([4]))


def test_rewind_fails_after_the_replay_log_overflows(monkeypatch):
    monkeypatch.setattr(dataset_module, "MAX_REPLAY_BYTES", 16)
    aggregator = Sharded(Alone())
    assert [aggregator.sum(make_requests([step]))[0].item() for step in range(4)] == [0, 1, 2, 3]
    assert not aggregator.try_rewind()


@pytest.mark.parametrize(
    "mismatched", [make_requests([1]), make_requests([1, 2], sensitivity=Sensitivity(2))]
)
def test_requests_of_different_shape_or_sensitivity_are_rejected(mismatched):
    with pytest.raises(FedledgerError, match="same steps"):
        Sharded(Alone()).sum(make_requests([1, 2]) + mismatched)


@pytest.mark.parametrize("sensitivity", [PUBLIC, UNBOUNDED])
def test_values_that_are_not_row_sums_are_rejected(sensitivity):
    with pytest.raises(ConflictError, match="cannot be sharded"):
        Sharded(Alone()).sum(make_requests([1], [1], sensitivity=sensitivity))


def test_overflow_check_applies_to_the_sum_of_all_shards():
    def program(value, federation):
        return Sharded(federation).sum(make_requests([value], [value]))

    with pytest.raises(TooLargeError, match="overflow"):
        run_banks(program, [2**60] * 3)


def test_worker_failure_omits_the_message_of_a_foreign_exception():
    error = WorkerFailure.from_exception(ValueError("4111111111111111")).to_exception()
    assert "ValueError" in str(error) and "4111" not in str(error)


def test_worker_failure_preserves_the_type_cause_and_remedy_of_a_fedledger_error():
    original = TooLargeError("Too many rows.", "Divide them.")
    error = WorkerFailure.from_exception(original).to_exception()
    assert type(error) is TooLargeError
    assert (error.cause, error.remedy) == ("Too many rows.", "Divide them.")
