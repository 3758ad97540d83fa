"""Scoring through a real node, whose chain and hub are stopped once it has its versions."""

import io
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import urllib3

from fedledger import LocalRequest, load_model
from fedledger.demo.simulator import simulate
from fedledger_node.features.task import Task
from fedledger_registry.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
)
from fedledger_registry.identity import Identity
from tests.support.command import run_fedledger, run_fedledger_json
from tests.support.disk import limit_file_size
from tests.support.metrics import get_sample_values
from tests.support.processes import Processes
from tests.support.waiting import wait_until

BANK = "bank-1"
MODEL = "own"
MAPPING = '[columns]\ncard = "PAN"\namount = { column = "Cents", scale = 0.01 }\n'


@dataclass
class ScoringNode:
    """A node with four local versions of `MODEL`, whose files are also in `directory`."""

    processes: Processes
    directory: Path
    test_rows: pl.DataFrame
    """The rows to score, in the column format of `MAPPING`."""
    approver_token: str

    @property
    def client(self):
        return self.processes.clients[BANK]

    def pin_version(self, number, **options):
        with self.processes.create_client(BANK, self.approver_token) as approver:
            approver.serving.pin(MODEL, number, **options)

    def restart(self):
        self.processes.kill(BANK)
        self.processes.start(BANK)

    def get_readiness(self):
        response = urllib3.request("GET", f"{self.client._http.url}/ready", retries=False)
        return response.status, response.json().get("reason")

    def compute_expected_scores(self, number, rows):
        model = load_model(self.directory / f"{number}.fedledger", self.directory / "mapping.toml")
        return model.predict_proba(rows, pl.read_parquet(self.directory / "history.parquet"))[:, 1]

    def make_payment(self, card, transaction_id, day=1):
        fields = {"PAN": card, "ref": transaction_id, "time": f"2026-03-{day:02} 10:00:00"}
        return to_records(self.test_rows.head(1))[0] | fields


def to_records(table):
    return json.loads(table.drop("is_fraud").write_json())


def to_bank_format(table, first_id):
    """Return `table` with card numbers, amounts in cents, and ids counted from `first_id`."""
    pan = pl.col("card").str.slice(5).cast(pl.Int64) + 4_000_123_400_000_000
    table = table.with_columns(PAN=pan, Cents=(pl.col("amount") * 100).round().cast(pl.Int64))
    return table.drop("card", "amount").sort("time").with_row_index("ref", first_id)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scoring")
    simulation = simulate(1, cards=300, days=30, seed=5)
    to_bank_format(simulation.banks[0], 0).write_parquet(directory / "history.parquet")
    (directory / "mapping.toml").write_text(MAPPING)
    document = simulation.task.to_document() | {"id": "ref"}
    fraud_count_step = {"statistics": ["frauds"], "windows": ["9d"], "delay": "1d"}
    document["steps"] += [{"step": "history", "name": "past", "by": ["card"]} | fraud_count_step]
    fraud_count_document = document | {"features": [*document["features"], "past_frauds_9d"]}
    with Processes(directory) as processes:
        processes.create_consortium([Identity()])
        client = processes.clients[BANK]
        client.datasets.register("own", [directory / "history.parquet"], MAPPING)
        versions = [
            (document, 9),
            (document, 4),
            (fraud_count_document, 2),
            (simulation.task.to_document(), 2),
        ]
        for number, (task, tree_count) in enumerate(versions, 1):
            toml = Task.model_validate(task).to_toml()
            client.local.train(
                MODEL, LocalRequest(dataset="own", task=toml, parameters={"trees": tree_count})
            )
            (directory / f"{number}.fedledger").write_bytes(client.models.download(MODEL, number))
        approver_token = client.access.issue("risk officer", ["approver"]).token
        node = ScoringNode(
            processes, directory, to_bank_format(simulation.later[0], 10**6), approver_token
        )
        with pytest.raises(NotFoundError, match="serves no model"):
            client.scoring.score([{}])
        assert node.get_readiness() == (503, "no_model")
        refusals = get_sample_values(client, "fedledger_refused_payments_total")
        assert sorted(refusals) == [0, 0, 0, 0, 1]
        assert get_sample_values(client, "fedledger_waiting_swaps") == [0]
        node.pin_version(1)
        with pytest.raises(ConflictError, match="Several data sets"):
            client.scoring.score([{}])
        client.scoring.configure(MODEL, dataset="own")
        processes.kill("hub")
        processes.chain.close()
        yield node


def get_scores(response):
    return [result.score for result in response.results]


def test_scores_match_score_command_across_a_crash_and_repeated_transactions(node):
    node.pin_version(1)
    directory = node.directory
    records = to_records(node.test_rows)
    actual_scores = []
    node.test_rows.write_parquet(directory / "test.parquet")
    options = ["--history", directory / "history.parquet", "--mapping", directory / "mapping.toml"]
    output = run_fedledger(
        "score", directory / "1.fedledger", directory / "test.parquet", *options
    ).stdout
    for index, record in enumerate(records[:600]):
        if index == 300:
            node.restart()
        if index % 10 == 9:
            node.client.scoring.score([records[index - 5]])
        response = node.client.scoring.score([record])
        actual_scores += get_scores(response)
    assert len(node.client.scoring.decisions(transaction=records[299]["ref"])) == 1
    actual_scores += get_scores(node.client.scoring.score(records[:599:-1]))[::-1]
    np.testing.assert_allclose(actual_scores, pl.read_csv(io.StringIO(output))["score"], atol=1e-12)
    model = load_model(directory / "1.fedledger", directory / "mapping.toml")
    scores_without_history = model.predict_proba(node.test_rows, node.test_rows.clear())[:, 1]
    assert not np.allclose(actual_scores, scores_without_history)


def test_version_swaps_under_load_cause_no_failed_or_inconsistent_response(node):
    rows = node.test_rows.unique("PAN", keep="first", maintain_order=True).head(40)
    records = to_records(rows)
    stop = threading.Event()
    digests = {}
    for number in (1, 2):
        node.pin_version(number)
        digests[number] = node.client.scoring.score(records).digest
    expected = {digests[number]: node.compute_expected_scores(number, rows) for number in digests}

    def score_until_stopped():
        seen_digests = set()
        request_count = 0
        with node.processes.create_client(BANK, node.directory / BANK / "admin.token") as client:
            while not stop.is_set():
                index = request_count % len(records)
                request_count += 1
                response = client.scoring.score([records[index]])
                expected_score = expected[response.digest][index]
                assert get_scores(response) == pytest.approx([expected_score], abs=1e-12)
                seen_digests.add(response.digest)
        return seen_digests

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(score_until_stopped) for _ in range(2)]
        try:
            for swap in range(100):
                node.pin_version(1 + swap % 2)
                assert node.client.scoring.score(records[:1]).digest == digests[1 + swap % 2]
        finally:
            stop.set()
    assert all(future.result() == set(expected) for future in futures)


def test_decision_log_records_versions_reasons_and_persisted_settings(node):
    node.pin_version(1)
    curve = {"version": 1, "scores": [0, 1], "probabilities": [0.1, 0.3]}
    node.client.scoring.configure(MODEL, threshold=0.0, shadow=2, calibration=curve)
    node.restart()
    row = node.test_rows.head(1)
    (result,) = node.client.scoring.score(to_records(row), reasons=2).results
    assert (result.decision, len(result.reasons)) == ("alert", 2)
    assert result.calibrated == pytest.approx(0.1 + 0.2 * result.score)

    node.pin_version(2)
    assert node.client.scoring.score(to_records(row)).results[0].calibrated is None
    logged = node.client.scoring.explain(result.id, 2)
    assert (logged.version, logged.shadow_version, logged.reasons) == (1, 2, result.reasons)
    assert [logged.score, logged.shadow_score] == [
        node.compute_expected_scores(number, row)[0] for number in (1, 2)
    ]
    assert logged.features["amount"] == pytest.approx(row["Cents"][0] / 100)

    node.pin_version(1)
    node.client.serving.refuse(MODEL, 2)

    def get_logged_shadow_version():
        (result,) = node.client.scoring.score(to_records(row)).results
        return node.client.scoring.explain(result.id).shadow_version

    wait_until(lambda: get_logged_shadow_version() is None)
    node.client.serving.allow(MODEL, 2)
    settings = node.client.scoring.configure(MODEL, threshold=1, shadow=None, calibration=None)
    assert settings.dataset == "own"
    assert node.client.scoring.score(to_records(row)).results[0].decision == "pass"


def test_late_label_updates_decision_log_and_fraud_history(node):
    node.pin_version(3)

    def get_fraud_count(day):
        (result,) = node.client.scoring.score([node.make_payment(77, f"l{day}", day)]).results
        return node.client.scoring.explain(result.id).features["past_frauds_9d"]

    assert get_fraud_count(1) == 0
    label = {"transaction": "l1", "fraud": True, "known_at": "2026-03-04T00:00:00Z"}
    added = node.client.scoring.label([label | {"transaction": "unknown"}, label])
    assert (added.matched, added.unmatched) == (1, [0])
    assert [get_fraud_count(day) for day in (1, 3, 5)] == [0, 0, 1]
    first, repeat = node.client.scoring.decisions(transaction="l1")
    assert first.fraud and repeat.fraud and first.transaction == repeat.transaction

    with pytest.raises(InvalidInputError, match="known_at of label 1 is in the future"):
        node.client.scoring.label([label | {"known_at": "2926-03-04T00:00:00Z"}])
    correction = {"decision": first.id, "fraud": False, "known_at": "2026-03-07T00:00:00Z"}
    node.client.scoring.label([correction])
    node.restart()
    assert [get_fraud_count(day) for day in (6, 8)] == [1, 0]
    assert node.client.scoring.explain(first.id).fraud is False


def test_rejected_request_changes_no_state(node):
    scoring = node.client.scoring
    valid_payment = node.make_payment(88, "r1")
    scoring.score([node.make_payment(89, "r0")])
    newest_decisions = scoring.decisions(newest=True, limit=1)
    with pytest.raises(InvalidInputError, match=r"row 2, column 'Cents'.*not a number"):
        scoring.score([valid_payment, valid_payment | {"Cents": "not numeric"}])
    with pytest.raises(InvalidInputError, match="no transaction"):
        scoring.score([])
    with pytest.raises(TooLargeError, match="10,000"):
        scoring.score([{}] * 10_001)
    with pytest.raises(NotFoundError, match="no version of 'other'"):
        scoring.score([valid_payment], model="other")
    with pytest.raises(NotFoundError, match="no version 9"):
        scoring.configure(MODEL, shadow=9, threshold=0.25)
    with pytest.raises(UnauthenticatedError):
        node.processes.create_client(BANK, "flt_unknown").scoring.score([valid_payment])
    with pytest.raises(ForbiddenError):
        node.processes.create_client(BANK, node.approver_token).scoring.score([valid_payment])
    assert scoring.decisions(newest=True, limit=1) == newest_decisions
    assert scoring.settings(MODEL).threshold != 0.25


def test_raw_http_and_commands_work_and_identifiers_are_stored_as_pseudonyms(node):
    url = node.client._http.url
    token = node.directory / BANK / "admin.token"
    headers = {"authorization": f"Bearer {token.read_text().strip()}"}
    body = {"transactions": [node.make_payment(4000123499887766, "secret-reference")]}
    response = urllib3.request("POST", f"{url}/v1/score", json=body, headers=headers).json()
    assert response.keys() == {"model", "version", "digest", "threshold", "results"}
    invalid_response = urllib3.request("POST", f"{url}/v1/score", body=b"[" * 5, headers=headers)
    assert invalid_response.status == 422
    assert invalid_response.headers["content-type"] == "application/problem+json"

    options = ["--transaction", "secret-reference", "--node", url, "--token-file", token]
    run_fedledger("scoring", "label", "--fraud", *options)
    (logged,) = run_fedledger_json("scoring", "decisions", *options)
    assert (logged["id"], logged["fraud"]) == (response["results"][0]["id"], True)
    stored = b"".join(file.read_bytes() for file in (node.directory / BANK).rglob("*.sqlite*"))
    assert bytes.fromhex(logged["card"]) in stored
    assert b"40001234" not in stored and b"secret-reference" not in stored


@pytest.mark.parametrize(("version", "has_id"), [(1, True), (4, False)])
def test_live_features_equal_offline_for_repeats_retries_late_and_future_rows(
    node, version, has_id
):
    node.pin_version(version)
    model = load_model(node.directory / f"{version}.fedledger", node.directory / "mapping.toml")
    generator = random.Random(version)
    start = datetime(2026, 3, 1)
    requests = []
    sent_rows = []
    for step in range(30):
        is_retry = bool(requests) and generator.random() < 0.25
        if not is_retry:
            records = []
            for _ in range(generator.randint(1, 2)):
                hours = generator.choice([step, step, generator.randint(-400, step), 10**6 + step])
                payment = node.make_payment(1_000 * version + generator.randrange(2), "")
                payment |= {"time": str(start + timedelta(hours=hours)), "Cents": 100 + step}
                records += [payment] * generator.choice([1, 1, 5])
            records = [row | {"ref": f"p{step}-{index}"} for index, row in enumerate(records)]
            requests.append((None if has_id else f"key-{step}", records, len(sent_rows)))
        key, records, first_index = generator.choice(requests) if is_retry else requests[-1]
        if has_id or not is_retry:  # Only a file with ids can hold a retry.
            first_index = len(sent_rows)
            sent_rows += records
        results = node.client.scoring.score(records, idempotency_key=key).results
        decisions = node.client.scoring.decisions(after=results[0].id - 1)
        actual = pl.DataFrame([decision.features for decision in decisions]).cast(pl.Float32)
        table = pl.DataFrame(sent_rows)
        expected = np.asarray(model.features(table, table.clear()))
        np.testing.assert_array_equal(actual, expected[first_index : first_index + len(records)])


def test_identical_payments_without_an_id_count_separately_unless_a_key_marks_a_retry(node):
    node.pin_version(4)
    scoring = node.client.scoring
    for card, key, expected_count in [(61, None, 5), (62, "retried", 1)]:
        payment = node.make_payment(card, "unread")
        for _ in range(5):
            scoring.score([payment], idempotency_key=key)
        # The key is reused by mistake, which must not replace the earlier payment.
        later_payment = payment | {"time": "2026-03-01 10:00:01"}
        (result,) = scoring.score([later_payment], idempotency_key=key).results
        assert scoring.explain(result.id).features["card_count_1h"] == expected_count


def test_bare_nan_is_scored_as_a_missing_value(node):
    payment = node.make_payment(float("nan"), "nan") | {"channel": float("nan")}
    body = json.dumps({"transactions": [payment]}).encode()
    (result,) = json.loads(node.client._http.request("POST", "/v1/score", body))["results"]
    decision = node.client.scoring.explain(result["id"])
    assert decision.features["channel"] is None and decision.card is None


def test_future_dated_payment_is_named_and_displaces_no_day(node):
    node.pin_version(1)
    metric = "fedledger_future_dated_transactions_total"
    (count_before,) = get_sample_values(node.client, metric)
    payment = node.make_payment(63, "future") | {"time": "2162-03-01 10:00:00"}
    (result,) = node.client.scoring.score([payment]).results
    (day,) = node.client.monitoring.days(MODEL, 1)
    assert day.day <= datetime.now(UTC).date()
    assert day.future_dated >= 1 and day.first_future_dated <= result.id
    assert node.client.scoring.explain(day.first_future_dated).occurred > 4e9
    assert get_sample_values(node.client, metric) == [count_before + 1]


def test_full_disk_refuses_a_whole_batch_and_fails_readiness_but_not_metrics(node):
    node.pin_version(1)
    client = node.client
    batch = [node.make_payment(64, f"full-{index}") for index in range(1_000)]
    client.scoring.score([node.make_payment(65, "before")])
    (last_decision,) = client.scoring.decisions(newest=True, limit=1)
    pid = node.processes.get_pid(BANK)
    with limit_file_size(pid, 100_000), pytest.raises(UnavailableError, match="is full"):
        client.scoring.score(batch)
    client.scoring.score([node.make_payment(65, "between")])
    with limit_file_size(pid, 1):
        assert node.get_readiness() == (503, "disk")
        with pytest.raises(UnavailableError, match="decision log"):
            client.scoring.score(batch[:1])
        assert get_sample_values(client, "fedledger_ready") == [0]
        refusals = get_sample_values(
            client, "fedledger_refused_payments_total", reason="unavailable"
        )
        assert refusals == [2]
    assert node.get_readiness() == (200, None)

    def assert_batch_left_no_event(transaction_id):
        payment = node.make_payment(64, transaction_id) | {"time": "2026-03-01 10:00:01"}
        (result,) = node.client.scoring.score([payment]).results
        assert node.client.scoring.explain(result.id).features["card_count_1h"] == 0

    assert_batch_left_no_event("before-restart")
    node.restart()
    assert_batch_left_no_event("after-restart")
    assert len(node.client.scoring.decisions(after=last_decision.id)) == 3


def test_invalid_label_is_rejected_only_by_a_model_that_counts_frauds(node):
    payment = node.make_payment(98, "pending-label") | {"is_fraud": "pending"}
    file = node.directory / "pending.csv"
    pl.DataFrame([payment]).write_csv(file)
    model = node.directory / "4.fedledger"
    output = run_fedledger(
        "score", model, file, "--mapping", node.directory / "mapping.toml"
    ).stdout
    assert len(output.split()) == 2
    with pytest.raises(InvalidInputError, match="not a binary label"):
        node.compute_expected_scores(3, pl.DataFrame([payment]))
    node.pin_version(4)
    try:
        assert len(node.client.scoring.score([payment]).results) == 1
        with pytest.raises(ConflictError, match=r"recent payments.*not a binary label"):
            node.pin_version(1)
    finally:
        node.pin_version(1, force=True)


def test_node_is_not_ready_until_history_is_loaded(node):
    def get_probe_status(name):
        return urllib3.request("GET", f"{node.client._http.url}/{name}", retries=False).status

    snapshots = node.directory / BANK / "snapshots"
    moved_snapshots = node.directory / "moved-snapshots"
    node.client.scoring.configure(MODEL, dataset="own")
    snapshots.rename(moved_snapshots)
    try:
        node.restart()
        assert (get_probe_status("health"), get_probe_status("ready")) == (200, 503)
    finally:
        moved_snapshots.replace(snapshots)
    node.client.scoring.score([node.make_payment(99, "ready")])
    assert get_probe_status("ready") == 200
