"""Drift reports, daily metrics, Prometheus metrics and the node's log."""

import json
import logging
import re
import sys
from functools import partial

import numpy as np
import polars as pl
import pytest
import urllib3
from sklearn.metrics import average_precision_score, precision_score, recall_score

from fedledger import Client
from fedledger_node.monitoring.drift import compute_category_drift, compute_numeric_drift
from fedledger_node.monitoring.logs import JsonFormatter
from tests.support.command import run_fedledger
from tests.support.metrics import ALERT_RULES_FILE, get_sample_values, run_promtool
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def scored_rows(nodes):
    """The model's name, and bank 1's test rows with ten times their distances and their results."""
    agreement = nodes.create_agreement()
    client = nodes.clients[0]
    nodes.train(agreement)
    token = client.access.issue("risk officer", ["approver"]).token
    with Client(nodes.running.nodes[0].url, token) as approver:
        approver.serving.pin(agreement.model, 1)
    client.scoring.configure(agreement.model, threshold=0.05)
    table = nodes.simulation.later[0].with_columns(pl.col("distance_km") * 10)
    rows = table.with_columns(pl.col("time").cast(pl.String)).drop("is_fraud").to_dicts()
    results = client.scoring.score(rows, agreement.model, idempotency_key="batch").results
    client.scoring.score(rows[:1], agreement.model, idempotency_key="batch")
    return agreement.model, table.hstack(pl.DataFrame([dict(result) for result in results]))


def test_drift_report_ranks_the_shifted_feature_first(nodes, scored_rows):
    model, table = scored_rows
    drift = nodes.clients[0].monitoring.drift(model)
    levels = {feature.name: feature.level for feature in drift.features}

    assert drift.decisions == table.height + 1 and "held-back" in drift.reference
    assert (drift.features[0].name, drift.features[0].level) == ("distance_km", "large")
    assert levels["hour"] == levels["category"] == levels["amount"] == "stable"
    output = run_fedledger("monitor", "drift", model, *nodes.get_command_options()).stdout
    assert "distance_km" in output


def test_daily_metrics_include_new_labels_and_match_scikit_learn(nodes, scored_rows):
    model, table = scored_rows
    client = nodes.clients[0]
    unlabelled_days = client.monitoring.days(model)
    # The transaction that was scored twice counts once.
    assert sum(day.decisions for day in unlabelled_days) == table.height
    assert not any(day.mature or day.recall for day in unlabelled_days)

    labels = table.select(decision="id", fraud=pl.col("is_fraud") == 1)
    client.scoring.label(labels.filter(table["decision"] == "alert").to_dicts())
    reviewed_days = client.monitoring.days(model)
    assert any(day.precision for day in reviewed_days)
    assert all(day.recall is None and day.average_precision is None for day in reviewed_days)

    client.scoring.label(labels.to_dicts())
    day = max(client.monitoring.days(model), key=lambda day: day.frauds)
    rows = table.filter(pl.col("time").dt.date() == day.day)
    frauds = rows["is_fraud"]
    alerts = rows["decision"] == "alert"
    assert day.mature and day.alerts == alerts.sum() > 0
    assert day.precision == pytest.approx(precision_score(frauds, alerts))
    assert day.recall == pytest.approx(recall_score(frauds, alerts))
    assert day.average_precision == pytest.approx(average_precision_score(frauds, rows["score"]))


def test_prometheus_metrics_count_decisions_and_contain_no_card_or_path(nodes, scored_rows):
    model, table = scored_rows
    url = nodes.running.nodes[0].url
    urllib3.request("GET", url + "/card-000001")

    get_values = partial(get_sample_values, nodes.clients[0])
    assert sum(get_values("fedledger_decisions_total", model=model)) == table.height + 1
    request_count_metric = "fedledger_request_seconds_count"
    assert get_values(request_count_metric, operation="score", status="200")[0] >= 2
    assert get_values(request_count_metric, operation="pin", status="200")
    assert get_values("fedledger_served_version", model=model) == [1]
    assert get_values("fedledger_ledger_up") == [1]
    assert wait_until(
        lambda: get_values("fedledger_feature_drift", model=model, feature="distance_km")
    )
    assert "card-0" not in nodes.clients[0].monitoring.metrics()
    assert urllib3.request("GET", url + "/health").json() == {"ok": True}
    wait_until(lambda: urllib3.request("GET", url + "/ready").json() == {"ok": True}, 300)


def test_metrics_pass_promtool_and_hold_every_series_of_the_alert_rules(nodes, scored_rows):
    model, _ = scored_rows
    client = nodes.clients[0]
    run_promtool("check", "metrics", stdin=client.monitoring.metrics())
    for name in set(re.findall(r"fedledger_\w+", ALERT_RULES_FILE.read_text())):
        wait_until(partial(get_sample_values, client, name), description=name)
    assert get_sample_values(client, "fedledger_waiting_versions", model=model) == [0] * 4
    assert get_sample_values(client, "fedledger_refused_payments_total", reason="unavailable") == [
        0
    ]
    assert len(get_sample_values(client, "fedledger_rounds")) == 4


def test_psi_matches_worked_example_and_handles_missing_values():
    before = np.repeat([0.0, 1], 5000)
    after = np.repeat([0.0, 1], [2000, 8000])
    expected = -0.3 * np.log(0.2 / 0.5) + 0.3 * np.log(0.8 / 0.5)
    assert compute_category_drift("x", before, after, "ab").psi == pytest.approx(expected, abs=1e-3)
    all_missing = compute_numeric_drift("x", np.arange(1000.0), np.full(1000, np.nan))
    assert all_missing.level == "large"
    assert (all_missing.bins[-1], all_missing.observed[-1]) == ("missing", 1)
    assert compute_numeric_drift("x", np.arange(1000.0), np.zeros(20)).level == "too_few"


def test_node_log_is_json_lines(nodes, scored_rows):
    lines = (nodes.directory / "bank-1.log").read_text().splitlines()
    entries = [json.loads(line) for line in lines if not line.startswith("node listening")]
    assert any(entry["message"].startswith("Signed Push") for entry in entries)


def test_log_formatter_redacts_secrets_and_exception_messages():
    try:
        float("Jane Doe")
    except ValueError:
        message = "flt_s3cret at https://me:s3cret@hub for 4111 1111 1111 1111\nround 12"
        record = logging.LogRecord("x", logging.ERROR, "", 0, message, (), sys.exc_info())
    line = JsonFormatter().format(record)

    assert not any(secret in line for secret in ("s3cret", "4111", "Jane", "\n"))
    assert json.loads(line)["error"] == "ValueError" and "round 12" in line
