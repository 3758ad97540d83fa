"""A request that fails leaves the node's stored and in-memory state unchanged.

Every mutating route in the OpenAPI document needs a request in one of the two tables.
"""

import re
import sqlite3
from contextlib import closing, contextmanager
from http import HTTPStatus
from types import SimpleNamespace

import numpy as np
import pytest
import urllib3
import xgboost

from fedledger import AgreementRequest, Budget, LocalRequest, RoundRequest
from fedledger_node.features.task import Task
from fedledger_node.schemas.evaluations import VotingRule
from fedledger_node.storage.directory import DATABASE_SUFFIX, NodeDirectory
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import NotFoundError
from fedledger_registry.hub.client import HubClient
from fedledger_registry.identity import Identity
from fedledger_registry.statements import kinds
from tests.support.chain_proxy import run_chain_proxy
from tests.support.processes import MODEL, Processes
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS, wait_until

AMOUNT_TASK = Task.model_validate(
    {"label": "is_fraud", "columns": {"amount": "number"}, "features": ["amount"]}
).with_key()
UNKNOWN_MODEL = {"model": "unknown"}
VERSION_PATH = "/v1/models/{model}/versions/{number}"
PATH_VALUES = {"model": MODEL, "number": 1, "agreement": 2, "round": 1, "decision": 1}
LOG_ROUTES = {"GET /v1/audit", "GET /v1/statements"}
"""Every bank's sign-ins at the hub add statements in the background."""
VOLATILE_FIELD_PATTERN = re.compile(rb'"(since|statements|trouble)":("(\\.|[^"])*"|\w+)')


def build_request(body=None, query="", token=None, **path_values):
    """Describe a request. `body` is JSON, bytes, or a function of the `scenario` fixture."""
    return SimpleNamespace(body=body, query=query, token=token, path_values=path_values)


def upload_invalid_rows(scenario):
    """Upload a readable and a truncated file, and return the request that registers both."""
    files = {"first.csv": b"amount,is_fraud\n1,0\n2,1\n", "second.parquet": b"PAR1"}
    for name, content in files.items():
        scenario.node.upload("rows", name, content)
    return {"batch": "rows", "files": list(files)}


SIGNING_REQUESTS = {
    "POST /v1/agreements": build_request({"model": "new", "task": AMOUNT_TASK.to_toml()}),
    "PUT /v1/agreements/{agreement}/signature": build_request(
        {"dataset": "other", "hold_back": 0.5}
    ),
    "POST /v1/agreements/{agreement}/withdrawal": build_request(),
    "POST /v1/applications": build_request({"name": "bank-9"}),
    "POST /v1/motions": build_request({"action": "suspend", "member": "bank-3"}),
    "POST /v1/node/departure": build_request({"name": "bank-1"}),
    "POST /v1/node/rotation": build_request({}),
    "POST /v1/rounds": build_request({"agreement": 1, "parameters": {"trees": 3}}),
    "POST /v1/model-files/{model}": build_request(lambda scenario: scenario.unregistered_file),
    "POST /v1/models/{model}/imports": build_request(
        {"batch": "model", "file": "model.json", "task": AMOUNT_TASK.to_toml()}
    ),
    "POST /v1/models/{model}/versions": build_request(
        {"agreement": 1, "dataset": "rows", "parameters": {"trees": 4}}
    ),
    f"PUT {VERSION_PATH}/hyperparameters": build_request(number=2),
    f"POST {VERSION_PATH}/trial": build_request(
        {"agreement": 1, "dataset": "rows"}, model="shared"
    ),
    "POST /v1/models/{model}/votes": build_request({"action": "promote", "version": 1}),
    "POST /v1/models/{model}/evidence": build_request({"version": 1}),
}
"""Requests that sign a statement. Apart from the application, they succeed on a working ledger."""

LOCAL_REQUESTS = {
    "POST /v1/agreements/drafts": build_request({"amends": 1, "participants": ["nobody"]}),
    "PUT /v1/uploads/{batch}/{name}": build_request(b"text", batch="new", name=".hidden"),
    "PUT /v1/datasets/{name}": build_request(upload_invalid_rows, name="rows"),
    "POST /v1/datasets/{name}/labels": build_request(
        lambda scenario: upload_invalid_rows(scenario) | {"task": AMOUNT_TASK.to_toml()},
        name="rows",
    ),
    f"POST {VERSION_PATH}/pull": build_request(number=2),
    f"POST {VERSION_PATH}/push": build_request(number=2),
    f"POST {VERSION_PATH}/evaluation": build_request({"own": 1}),
    f"POST {VERSION_PATH}/own-model": build_request(number=99),
    f"POST {VERSION_PATH}/calibration": build_request(number=2),
    "PUT /v1/models/{model}/budget": build_request({"alerts_per_day": 3, "amount": "category"}),
    "PUT /v1/models/{model}/rule": build_request({}, model="shared"),
    "DELETE /v1/models/{model}/rule": build_request(model="shared"),
    "PUT /v1/serving/{model}/pin": build_request({"version": 99}),
    "DELETE /v1/serving/{model}/pin": build_request(**UNKNOWN_MODEL),
    "PUT /v1/serving/{model}/refusals/{number}": build_request(number=99),
    "DELETE /v1/serving/{model}/refusals/{number}": build_request(number=99),
    "POST /v1/serving/{model}/rollback": build_request(query="?version=2"),
    "POST /v1/serving/{model}/accept": build_request({"version": 99, "threshold": 0.1}),
    "POST /v1/serving/{model}/stop": build_request(query="?version=2"),
    "PUT /v1/serving/{model}/default": build_request(**UNKNOWN_MODEL),
    "POST /v1/serving/{model}/vote-preview": build_request({"action": "promote", "version": 99}),
    "PATCH /v1/scoring/{model}": build_request({"threshold": 0.1, "dataset": "unknown"}),
    "POST /v1/score": build_request({"model": MODEL, "transactions": [{"amount": "text"}]}),
    "POST /v1/labels": build_request({"labels": [{"decision": 1, "fraud": True}, {}]}),
    "POST /v1/encrypted/{model}/keys": build_request(b"keys", query=f"?digest={'0' * 64}"),
    "POST /v1/encrypted/{model}/scores": build_request(b"rows", query="?keys=none&layout=rows"),
    "POST /v1/schedules": build_request({"round": {"agreement": 2}, "every_seconds": 3600}),
    "DELETE /v1/schedules/{schedule}": build_request(schedule=99),
    "POST /v1/tokens": build_request({"person": "ana", "roles": ["viewer"]}, token="invalid"),
    "DELETE /v1/tokens/{token_id}": build_request(token_id="unknown"),
    "POST /v1/sign-in": build_request({"name": "ana", "password": "wrong"}),
    "DELETE /v1/sign-in": build_request(token="invalid"),
}
"""Requests whose success needs no statement, each with input that makes it fail."""

EXPECTED_STATUSES = {
    "suspended": {HTTPStatus.FORBIDDEN, HTTPStatus.CONFLICT},
    "reverted": {HTTPStatus.CONFLICT},
    "unreachable": {HTTPStatus.SERVICE_UNAVAILABLE},
}


def get_routes(url, methods):
    paths = urllib3.request("GET", url + "/openapi.json").json()["paths"]
    routes = ((method.upper(), path) for path, operations in paths.items() for method in operations)
    return [f"{method} {path}" for method, path in routes if method in methods]


class Node:
    """Sends raw requests to a running node, and reads its state."""

    def __init__(self, url, directory):
        self._url = url
        self.directory = directory
        self._token = directory.admin_token_file.read_text().strip()

    def send(self, route, request, scenario=None):
        method, path = route.split()
        body = request.body(scenario) if callable(request.body) else request.body
        return urllib3.request(
            method,
            self._url + path.format(**PATH_VALUES | request.path_values) + request.query,
            headers={"authorization": f"Bearer {request.token or self._token}"},
            retries=False,
            timeout=DEFAULT_TIMEOUT_SECONDS,
            **{"body" if isinstance(body, bytes) else "json": body},
        )

    def upload(self, batch, name, content):
        request = build_request(content, batch=batch, name=name)
        assert self.send("PUT /v1/uploads/{batch}/{name}", request).status == HTTPStatus.NO_CONTENT

    def read_stored_state(self):
        """Return each table's rows and each other file's digest, without the audit log.

        The copies of the ledger and the cache of baseline models are left out too. They are
        derived from other state, and no response depends on whether they exist.
        """
        directory = self.directory
        caches = directory.ledger_checkpoint, directory.last_head_file, directory.baseline_models
        state = {}
        for path in directory.path.rglob("*"):
            name = str(path.relative_to(directory.path))
            if path.is_dir() or path in caches or path.parent in caches:
                continue
            if path.suffix == DATABASE_SUFFIX:
                with closing(sqlite3.connect(path)) as database:
                    sql = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name != 'audit'"
                    for (table,) in database.execute(sql).fetchall():
                        rows = database.execute(f"SELECT * FROM {table}").fetchall()
                        state[f"{name}:{table}"] = rows
            elif DATABASE_SUFFIX not in path.name:
                state[name] = compute_sha256(path.read_bytes())
        return state

    def read_visible_state(self):
        """Return the response of every GET route under `/v1`, which shows the in-memory state."""
        responses = {}
        for route in get_routes(self._url, {"GET"}):
            if route.startswith("GET /v1/") and route not in LOG_ROUTES:
                content = self.send(route, build_request()).data
                responses[route] = VOLATILE_FIELD_PATTERN.sub(b"", content)
        return responses


def list_changed_keys(before, after):
    return sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """Bank 1 serves a version, has a rule and an amendment to sign, and uses a `ChainProxy`."""
    with Processes(tmp_path_factory.mktemp("failed-requests")) as processes:
        processes.create_consortium([Identity() for _ in range(3)])
        consortium = processes.banks.consortium
        proxy = processes.enter_context(run_chain_proxy(consortium.rpc_url, consortium.rpc_token))
        directory = NodeDirectory(processes.directory / "bank-1")
        processes.kill("bank-1")
        stored = type(consortium).load(directory.consortium_file)
        stored.model_copy(update={"rpc_url": proxy.url}).save(directory.consortium_file)
        client = processes.start("bank-1")
        node = Node(processes.get_url("bank-1"), directory)
        other_client = processes.clients["bank-2"]

        round_request = RoundRequest(agreement=1, parameters={"trees": 3})
        other_client.rounds.follow(other_client.rounds.propose(round_request).id)
        local_request = LocalRequest(dataset="rows", agreement=1, parameters={"trees": 2})
        client.local.train(MODEL, local_request)
        other_client.local.train("shared", local_request)
        other_client.local.share("shared", 1)
        task = processes.simulation.task.with_key().to_toml()
        other_client.agreements.propose(AgreementRequest(amends=1, task=task))
        client.datasets.register("other", [processes.directory / "rows.parquet"])
        client.serving.pin(MODEL, 1)
        client.evaluations.set_rule(MODEL, VotingRule(tolerance=1, min_frauds=1, automatic=False))
        wait_until(lambda: client.evaluations.verdicts(MODEL))
        client.evaluations.set_budget(MODEL, Budget(alerts_per_day=7))  # A vote evaluates again.

        amounts = np.arange(20.0)[:, None]
        matrix = xgboost.DMatrix(amounts, amounts > 9, feature_names=["amount"])
        booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, matrix, 2)
        node.upload("model", "model.json", bytes(booster.save_raw("json")))
        client.scoring.score(processes.simulation.later[0].head(1).to_dicts(), MODEL)
        wait_until(lambda: node.read_stored_state()["scoring/log.sqlite:decisions"])
        yield SimpleNamespace(
            banks=processes.banks,
            proxy=proxy,
            node=node,
            client=client,
            unregistered_file=other_client.models.download("shared", 1),
        )
        processes.kill("bank-1")


@contextmanager
def suspend_bank(banks):
    def cast_votes(vote_type):
        banks.cast_votes(vote_type(1, banks.ledger.sync().epoch), voters=[2, 3])

    cast_votes(kinds.Suspend)
    try:
        yield
    finally:
        cast_votes(kinds.Reinstate)


def wait_until_connected(scenario):
    """Wait until the node follows the ledger again, and open its session at the hub."""
    wait_until(lambda: scenario.client.members.me().trouble is None)
    scenario.client.models.push(MODEL, 1)


def send_failing_requests(scenario, requests, expected_statuses):
    """Send `requests`, and return the stored items that each route changed, if any."""
    changes = {}
    before = scenario.node.read_stored_state()
    for route, request in requests.items():
        response = scenario.node.send(route, request, scenario)
        assert response.status in expected_statuses, (route, response.data)
        after = scenario.node.read_stored_state()
        if changed_keys := list_changed_keys(before, after):
            changes[route] = changed_keys
        before = after
    return changes


def test_every_mutating_route_has_a_failing_request(nodes):
    routes = get_routes(nodes.running.nodes[0].url, {"POST", "PUT", "PATCH", "DELETE"})
    assert sorted(routes) == sorted([*SIGNING_REQUESTS, *LOCAL_REQUESTS])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["reverted", "unreachable", "suspended"])
def test_request_that_fails_at_the_ledger_changes_nothing(scenario, fault):
    node = scenario.node
    wait_until_connected(scenario)
    is_suspended = fault == "suspended"
    with suspend_bank(scenario.banks) if is_suspended else scenario.proxy.inject_fault(fault):
        before = node.read_visible_state()
        changes = send_failing_requests(scenario, SIGNING_REQUESTS, EXPECTED_STATUSES[fault])
        changes |= send_failing_requests(scenario, LOCAL_REQUESTS, range(400, 504))
        assert list_changed_keys(before, node.read_visible_state()) == []

    # New keys whose statement has left the node are kept, since a server could still relay it.
    pending_keys = {"POST /v1/node/rotation": [node.directory.pending_keystore.name]}
    assert changes == (pending_keys if fault == "reverted" else {})
    with (
        pytest.raises(NotFoundError),
        HubClient(
            scenario.client.members.me().hub, scenario.banks.ledger, scenario.banks.members[1]
        ) as hub,
    ):
        hub.pull(AMOUNT_TASK.compute_digest())


@pytest.mark.slow
def test_pull_succeeds_if_only_its_acknowledgement_is_rejected(scenario):
    wait_until_connected(scenario)
    with scenario.proxy.inject_fault("reverted"):
        response = scenario.node.send(f"POST {VERSION_PATH}/pull", build_request())
    assert response.status == HTTPStatus.OK and response.json()["held"]


@pytest.mark.slow
def test_unconfirmed_request_takes_effect_only_once_it_is_recorded(scenario):
    node = scenario.node
    client = scenario.client
    wait_until_connected(scenario)

    def send_unconfirmed(route):
        before = node.read_visible_state()
        with scenario.proxy.inject_fault("unconfirmed"):
            response = node.send(route, SIGNING_REQUESTS[route], scenario)
        assert response.status == HTTPStatus.SERVICE_UNAVAILABLE
        assert b"was sent, but not confirmed" in response.data
        assert list_changed_keys(before, node.read_visible_state()) == []

    send_unconfirmed("PUT /v1/agreements/{agreement}/signature")
    assert client.evaluations.run(MODEL, 1).held_back.dataset == "rows"
    scenario.proxy.deliver_last_transaction()
    assert client.agreements.get(2).hold_back == 0.5
    assert client.evaluations.run(MODEL, 1).held_back.dataset == "other"

    send_unconfirmed("POST /v1/model-files/{model}")
    scenario.proxy.deliver_last_transaction()
    assert client.models.download(MODEL, 3) == scenario.unregistered_file

    old_address = client.members.me().address
    send_unconfirmed("POST /v1/node/rotation")
    scenario.proxy.deliver_last_transaction()
    identity = client.members.me()
    assert identity.member.address == identity.address != old_address


def test_second_signature_reports_and_audits_what_it_changed(nodes):
    agreement = nodes.create_agreement()
    client = nodes.clients[0]
    assert client.agreements.sign(agreement.id, "rows").changes == []

    changes = client.agreements.sign(agreement.id, "rows", hold_back=0.5).changes
    assert changes == ["hold_back changed from 0.2 to 0.5"]
    assert any(changes[0] in entry.detail for entry in client.access.audit(limit=5))
