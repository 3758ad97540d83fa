"""Requests whose fields are each valid, but contradict each other."""

import pytest

from fedledger_node.schemas.agreements import SignatureRequest
from fedledger_node.schemas.local import TaskRequest
from fedledger_node.schemas.members import MotionRequest
from fedledger_node.schemas.scoring import Calibration, Outcome
from fedledger_registry.errors import InvalidArgumentError

CALIBRATION_FIELDS = {"version": 1, "scores": [0, 1], "probabilities": [0, 1]}


@pytest.mark.parametrize(
    ("request_type", "fields", "cause"),
    [
        (SignatureRequest, {"dataset": "a", "test_dataset": "a"}, "differs from dataset"),
        (SignatureRequest, {"dataset": "a", "test_dataset": "b", "hold_back": 0.2}, "set either"),
        (MotionRequest, {"action": "admit", "member": "north"}, "address, exchange_key, member"),
        (MotionRequest, {"action": "suspend"}, "suspend takes exactly member"),
        (Calibration, CALIBRATION_FIELDS | {"scores": [0, 0.5, 1]}, "differ in length"),
        (Calibration, CALIBRATION_FIELDS | {"scores": [0.5, 0.5]}, "scores must rise"),
        (Calibration, CALIBRATION_FIELDS | {"probabilities": [1, 0]}, "must not fall"),
        (Outcome, {"fraud": True}, "either decision or transaction"),
        (Outcome, {"fraud": True, "decision": 1, "transaction": "a"}, "either decision or"),
        (TaskRequest, {}, "either a task or an agreement"),
        (TaskRequest, {"task": "", "agreement": 1}, "either a task or an agreement"),
    ],
)
def test_contradictory_fields_are_rejected(request_type, fields, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        request_type(**fields)
