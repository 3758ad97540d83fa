"""The gauges for versions that wait or are revoked, from a given serving status."""

from unittest.mock import MagicMock

from fedledger_node.monitoring.metrics import NodeMetrics
from fedledger_node.schemas.serving import ServingInfo, WaitingVersion


def make_status(model, **fields):
    defaults = {"version": 1, "digest": "0" * 64, "champion": 3, "pinned": None, "refused": []}
    return ServingInfo(model=model, **defaults | fields)


def test_waiting_and_revoked_versions_are_reported_by_model_and_reason():
    waiting = [WaitingVersion(version=number, reason="payments", detail="") for number in (3, 2)]
    selector = MagicMock()
    selector.list_statuses.return_value = [
        make_status("fraud", waiting=waiting, revoked=True),
        make_status("healthy"),
    ]
    names = ["ledger", "watcher", "deployments", "monitoring", "decisions", "readiness", "clock"]
    services = {name: MagicMock() for name in [*names, "threads", "is_round_running"]}
    services["ledger"].state.published_round_count = 0
    lines = NodeMetrics(selector=selector, **services).render_text().decode().splitlines()
    assert {
        "fedledger_waiting_swaps 1.0",
        'fedledger_waiting_versions{model="fraud",reason="payments"} 2.0',
        'fedledger_waiting_versions{model="fraud",reason="file"} 0.0',
        'fedledger_waiting_versions{model="healthy",reason="payments"} 0.0',
        'fedledger_served_version_revoked{model="fraud"} 1.0',
        'fedledger_served_version_revoked{model="healthy"} 0.0',
    } <= set(lines)
