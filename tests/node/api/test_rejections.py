"""Requests that a running node rejects."""

from datetime import UTC, datetime

import pytest

from fedledger import AgreementRequest, RoundRequest
from fedledger_node.schemas.members import MotionRequest
from fedledger_node.schemas.monitoring import ScheduleRequest
from fedledger_registry.errors import ConflictError, InvalidInputError, NotFoundError

ADDRESS = "0x" + "12" * 20


def test_leaving_under_other_name_is_rejected(nodes):
    with pytest.raises(ConflictError, match=f"is {nodes.running.nodes[0].name}, not outsider"):
        nodes.clients[0].members.leave("outsider")


def test_admission_without_application_is_rejected(nodes):
    public_identity = {"member": "outsider", "address": ADDRESS, "exchange_key": "ab" * 32}
    with pytest.raises(NotFoundError, match="No open application"):
        nodes.clients[0].members.vote(MotionRequest(action="admit", **public_identity))


def test_hub_url_with_password_is_rejected(nodes):
    url = nodes.running.nodes[0].url.replace("//", "//ada:secret@")
    with pytest.raises(ConflictError, match="must hold no password"):
        nodes.clients[0].members.vote(MotionRequest(action="replace_hub", address=ADDRESS, url=url))


def test_first_agreement_without_task_is_rejected(nodes):
    with pytest.raises(InvalidInputError, match="needs a task"):
        nodes.clients[0].agreements.draft(AgreementRequest(model="taskless"))


def test_schedule_starting_outside_agreement_term_is_rejected(nodes):
    round_request = RoundRequest(agreement=nodes.create_agreement().id)
    for year in (1960, 2900):
        first_time = datetime(year, 1, 1, tzinfo=UTC)
        with pytest.raises(InvalidInputError, match=r"first=.* must lie between"):
            nodes.clients[0].schedules.add(
                ScheduleRequest(round=round_request, every_seconds=60, first=first_time)
            )
