"""Scheduled rounds on real nodes."""

from datetime import UTC, datetime, timedelta

import pytest

from fedledger import RoundRequest, ScheduleRequest
from fedledger_registry.errors import ConflictError
from fedledger_registry.identity import Identity
from tests.support.command import run_fedledger, run_fedledger_json
from tests.support.processes import Processes
from tests.support.waiting import wait_until


def add_schedule(client, agreement_id, interval, parameters=None, **options):
    round_request = RoundRequest(agreement=agreement_id, parameters=parameters or {"trees": 2})
    request = ScheduleRequest(round=round_request, every_seconds=interval, **options)
    return client.schedules.add(request).id


def fetch_schedule(client, schedule_id):
    return next(schedule for schedule in client.schedules.all() if schedule.id == schedule_id)


def test_schedule_obeys_agreement_and_waits_for_new_rows(nodes):
    agreement = nodes.create_agreement(max_rounds=2, participants=["bank-1"])
    client = nodes.clients[0]
    with pytest.raises(ConflictError, match="blur from 1"):
        add_schedule(client, agreement.id, interval=1, parameters={"blur": 0})
    schedule_id = add_schedule(client, agreement.id, interval=1)
    wait_until(lambda: "no new rows" in (fetch_schedule(client, schedule_id).outcome or ""))
    assert client.agreements.get(agreement.id).rounds == 1

    nodes.register(0, "subset", nodes.simulation.banks[0].slice(500))
    client.agreements.sign(agreement.id, "subset")
    wait_until(lambda: fetch_schedule(client, schedule_id).next is None)
    assert "no rounds left" in fetch_schedule(client, schedule_id).outcome
    assert client.agreements.get(agreement.id).rounds == 2
    client.schedules.remove(schedule_id)


def test_cli_adds_and_removes_schedule(nodes):
    agreement = nodes.create_agreement()
    first_time = datetime.now(UTC) + timedelta(days=1)
    node_options = nodes.get_command_options()
    options = ["--every-hours", 168, "--first", first_time.isoformat(), *node_options]
    added = run_fedledger_json("schedule", "add", agreement.id, *options)
    assert added["request"]["every_seconds"] == 7 * 86_400
    assert added["last_round"] is None
    run_fedledger("schedule", "remove", added["id"], *node_options)
    assert added["id"] not in [schedule.id for schedule in nodes.clients[0].schedules.all()]


def test_missed_runs_are_coalesced_and_not_repeated_after_restart(tmp_path):
    with Processes(tmp_path) as processes:
        processes.create_consortium([Identity()])
        client = processes.clients["bank-1"]
        first_time = datetime.now(UTC) - timedelta(hours=5.5)
        overdue_id = add_schedule(client, 1, interval=3600, first=first_time, only_new_rows=False)
        client.rounds.follow(wait_until(lambda: fetch_schedule(client, overdue_id).last_round))
        processes.kill("bank-1")

        client = processes.start("bank-1")
        # Once a second schedule has an outcome, the restarted node has processed all due ones.
        second_id = add_schedule(client, 1, interval=3600)
        wait_until(lambda: fetch_schedule(client, second_id).outcome)
        assert len(client.rounds.newest()) == 1
        assert fetch_schedule(client, overdue_id).next.timestamp() == pytest.approx(
            first_time.timestamp() + 6 * 3600, abs=0.01
        )
