"""Schemathesis on each route of a running node and hub, with credentials: no response is a 5xx."""

import json
import random
import re
from collections import Counter
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode

from fedledger_registry.errors import FedledgerError
from tests.support.chain import run_test_chain
from tests.support.hub import run_test_hub
from tests.support.nodes import run_nodes
from tests.support.waiting import wait_until
from tests.system.limits.mutation import CASE_MULTIPLIER, mutate_document

pytestmark = pytest.mark.slow

MIN_TIME = "0001-01-01T00:00:00+23:00"
MAX_TIME = "9999-12-31T23:59:59-23:00"


def fuzz_api(url, get_token, valid_values, example_count, constrain_case=lambda case: None):
    """Send `example_count` generated requests to each operation, and assert that none gets a 5xx.

    Generated values rarely identify an existing resource, so most cases take the parameters of the
    same name from `valid_values`. `constrain_case` may change a case before it is sent.
    """
    statuses = Counter()
    failures = {}
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    schema.config.generation.update(with_security_parameters=False)
    for result in schema.get_all_operations():
        operation = result.ok()
        strategies = [operation.as_strategy(mode) for mode in GenerationMode]

        @seed(8)
        @settings(
            max_examples=example_count * CASE_MULTIPLIER,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of(strategies), st.integers(0, 3))
        def send_case(case, valid_part_count):
            for part in (case.path_parameters, case.query, case.body)[:valid_part_count]:
                if isinstance(part, dict):
                    part.update(
                        {name: valid_values[name] for name in part.keys() & valid_values.keys()}
                    )
            constrain_case(case)
            headers = {"Authorization": f"Bearer {get_token(case)}"}
            response = case.call(headers=headers, timeout=300, allow_redirects=False)
            statuses[response.status_code] += 1
            # The generated requests can leave the node without a model, and so not ready.
            is_unready = case.operation.label == "GET /ready" and '"no_model"' in response.text
            if response.status_code >= 500 and not is_unready:
                details = (case.path_parameters, case.query, case.body, response.text)
                failures.setdefault(
                    (case.operation.label, response.text[:150]), ascii(details)[:900]
                )

        try:
            send_case()
        except Unsatisfiable:
            failures[operation.label] = "No case could be generated."
    print(sorted(statuses.items()))
    assert not failures, "\n".join(f"{key}: {details}" for key, details in failures.items())
    assert statuses[200] and statuses[422]
    assert statuses[401] + statuses[429] < statuses.total() / 3, (
        "Too many responses were 401 or 429."
    )


def test_hub_handles_generated_requests(tmp_path):
    with run_test_chain(tmp_path / "chain") as chain:
        banks = chain.deploy_consortium(3)
        with run_test_hub(banks, tmp_path / "hub") as hub, hub.create_client(1) as client:
            valid_values = {"digest": client.push(b"a model", [2]), "sender": "bank-1"}
            token = client._get_session_token()
            fuzz_api(hub.url, lambda case: token, valid_values, example_count=10)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """One of three nodes, with a champion and a few decisions. Its vote alone is no majority."""
    with run_nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        admin = nodes.clients[0]
        nodes.train(nodes.create_agreement(model="fraud", pull="members"))
        for client in nodes.clients[1:]:
            client.models.promote("fraud", 1)
        wait_until(lambda: any(served.version for served in admin.serving.all()), 300)
        transactions = json.loads(nodes.simulation.later[0].head(3).write_json())
        admin.scoring.score(transactions)
        assert admin._http.request_json("GET", "/ready") == {"ok": True}
        yield SimpleNamespace(admin=admin, transactions=transactions, task=nodes.simulation.task)


def test_node_handles_mutations_of_valid_requests(node):
    """These reach code that generated requests seldom do, since those fail semantic checks."""
    http = node.admin._http
    plan = {"agreement": 1, "family": "decision_tree", "parameters": {"depth": 2}, "seconds": 600}
    terms = {
        "model": "other",
        "task": node.task.to_toml(),
        "participants": ["bank-1", "bank-2", "bank-3"],
    }
    terms |= {"blur": 1.0, "epsilon": 2.0, "delta": 1e-7, "max_rounds": 5, "round_quorum": 3}
    terms |= {"bounds": {"trees": {"min": 1, "max": 9}}, "promotion_quorum": 2, "colluders": 1}
    curve = {"version": 1, "scores": [0, 1], "probabilities": [0, 1]}
    label = {"transaction": "a", "fraud": True, "known_at": "2026-01-01T00:00:00Z"}
    requests = [
        ("POST /v1/score", {"transactions": node.transactions[:1], "model": "fraud", "reasons": 1}),
        ("POST /v1/score", {"transactions": node.transactions}),
        ("POST /v1/labels", {"labels": [label, {"decision": 1, "fraud": False}]}),
        ("POST /v1/labels", {"labels": [label | {"known_at": MIN_TIME}]}),
        ("PATCH /v1/scoring/fraud", {"threshold": 0.4, "calibration": curve, "dataset": "rows"}),
        ("POST /v1/agreements/drafts", terms),
        ("POST /v1/agreements/drafts", terms | {"expires": MAX_TIME}),
        ("POST /v1/agreements", terms | {"expires": "2100-01-01T00:00:00Z"}),
        ("PUT /v1/agreements/1/signature", {"dataset": "rows", "test_dataset": "none"}),
        ("POST /v1/rounds", plan | {"mode": "joint", "aggregation": "median", "members": [1]}),
        ("POST /v1/schedules", {"round": plan, "every_seconds": 10**7, "first": MAX_TIME}),
        (
            "POST /v1/models/own/versions",
            {"dataset": "rows", "agreement": 1, "family": "naive_bayes"},
        ),
        ("POST /v1/models/own/imports", {"batch": "a", "file": "b", "agreement": 1}),
        ("PUT /v1/datasets/more", {"batch": "a", "files": ["b"], "mapping": 'time_zone = "UTC"'}),
        ("POST /v1/datasets/rows/labels", {"batch": "a", "files": ["b"], "task": terms["task"]}),
        ("PUT /v1/models/fraud/budget", {"alerts_per_day": 5, "amount": "amount"}),
        ("PUT /v1/models/fraud/rule", {"min_frauds": 5, "tolerance": 0.1, "automatic": False}),
        ("PUT /v1/serving/fraud/pin", {"version": 1}),
        ("POST /v1/tokens", {"person": "bo", "roles": ["viewer"], "lifetime_seconds": 5}),
        ("POST /v1/sign-in", {"name": "bo", "password": "secret"}),
    ]
    routes_with_id = [
        (method.upper(), path.replace("{model}", "fraud"))
        for path, methods in http.request_json("GET", "/openapi.json")["paths"].items()
        for method in methods
        if re.search(r"\{(number|round|agreement|decision|schedule)\}", path)
    ]
    failures = {}

    def send_request(method, path, body):
        try:
            http.request(method, path, json.dumps(body).encode(), timeout=300)
        except FedledgerError as error:
            if error.status >= 500:
                failures.setdefault((method, path), f"{error} {json.dumps(body)[-400:]}")

    for number in (-(2**64), 2**64):
        for method, path in routes_with_id:
            send_request(method, re.sub(r"\{\w+\}", str(number), path), {})
    for route, body in requests:
        send_request(*route.split(), body)
        for rng in map(random.Random, range(12 * CASE_MULTIPLIER)):
            send_request(*route.split(), mutate_document(rng, body))
    for timestamp in (MIN_TIME, MAX_TIME):
        send_request("GET", f"/v1/models/fraud/champion?at={quote(timestamp)}", None)
    for collection in ("agreements", "rounds", "schedules", "decisions", "tokens", "audit"):
        send_request("GET", f"/v1/{collection}", None)
    assert not failures, "\n".join(f"{route}: {details}" for route, details in failures.items())


def test_node_handles_generated_requests(node):
    admin = node.admin
    hub_url = admin.members.me().hub
    token = admin.access.issue("tester", ["admin"]).token
    valid_values = {
        "model": "fraud",
        "name": "rows",
        "dataset": "rows",
        "transactions": node.transactions,
    }
    valid_values |= dict.fromkeys(["agreement", "round", "number", "version", "decision"], 1)
    valid_values |= {"task": node.task.to_toml(), "family": "decision_tree", "mode": "joint"}

    # A motion's `url` is the only request field that makes a node open a connection or a path.
    document = json.dumps(admin._http.request_json("GET", "/openapi.json")["components"])
    assert set(re.findall(r'"(\w*(?:url|uri|host|path|folder|directory))": \{', document)) == {
        "url"
    }

    def constrain_case(case):
        """Allow only the test hub's URL, no long poll or search, and no short round deadline."""
        overrides = {"url": hub_url, "wait": 0, "search": 0, "seconds": 300}
        for part in (case.query, case.body):
            for name, value in overrides.items():
                if isinstance(part, dict) and name in part:
                    part[name] = value

    def get_token(case):
        if case.operation.label == "DELETE /v1/sign-in":
            return admin.access.issue("temporary", ["viewer"]).token
        return token

    fuzz_api(
        admin._http.url, get_token, valid_values, example_count=5, constrain_case=constrain_case
    )
