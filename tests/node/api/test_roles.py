"""Every route in the OpenAPI document, with no token and with each role."""

import re

import pytest
import urllib3

ROLES = {"viewer", "scorer", "trainer", "approver", "admin"}
READERS = {"viewer", "trainer", "approver", "admin"}
TRAINERS = {"trainer", "admin"}
APPROVERS = {"approver", "admin"}
ADMINS = {"admin"}
SCORERS = {"scorer", "admin"}
PUBLIC = ROLES | {None}
VERSION_PATH = "/v1/models/{model}/versions/{number}"

ALLOWED_ROLES = {
    "GET /v1/node": READERS,
    "POST /v1/node/rotation": ADMINS,
    "POST /v1/node/departure": ADMINS,
    "GET /v1/members": READERS,
    "GET /v1/applications": READERS,
    "POST /v1/applications": ADMINS,
    "GET /v1/motions": READERS,
    "POST /v1/motions": APPROVERS,
    "PUT /v1/uploads/{batch}/{name}": TRAINERS,
    "GET /v1/datasets": READERS,
    "PUT /v1/datasets/{name}": TRAINERS,
    "POST /v1/datasets/{name}/labels": TRAINERS,
    "GET /v1/agreements": READERS,
    "POST /v1/agreements": TRAINERS,
    "POST /v1/agreements/drafts": TRAINERS,
    "GET /v1/agreements/{agreement}": READERS,
    "GET /v1/agreements/{agreement}/text": READERS,
    "GET /v1/agreements/{agreement}/difference": READERS,
    "GET /v1/agreements/{agreement}/task": TRAINERS,
    "PUT /v1/agreements/{agreement}/signature": APPROVERS,
    "POST /v1/agreements/{agreement}/withdrawal": APPROVERS,
    "GET /v1/rounds": READERS,
    "POST /v1/rounds": TRAINERS,
    "GET /v1/rounds/{round}": READERS,
    "GET /v1/models": READERS,
    "GET /v1/models/{model}/versions": READERS,
    "POST /v1/models/{model}/versions": TRAINERS,
    "POST /v1/model-files/{model}": TRAINERS,
    "POST /v1/models/{model}/imports": TRAINERS,
    f"GET {VERSION_PATH}": READERS,
    f"GET {VERSION_PATH}/file": TRAINERS,
    f"POST {VERSION_PATH}/pull": TRAINERS,
    f"POST {VERSION_PATH}/push": TRAINERS,
    f"PUT {VERSION_PATH}/hyperparameters": APPROVERS,
    f"GET {VERSION_PATH}/trial": READERS,
    f"POST {VERSION_PATH}/trial": TRAINERS,
    "POST /v1/models/{model}/votes": APPROVERS,
    "GET /v1/models/{model}/decisions": READERS,
    "GET /v1/models/{model}/champion": READERS,
    "POST /v1/models/{model}/evidence": APPROVERS,
    "GET /v1/serving": READERS,
    "GET /v1/serving/{model}": READERS,
    "GET /v1/serving/{model}/history": READERS,
    "PUT /v1/serving/{model}/pin": APPROVERS,
    "DELETE /v1/serving/{model}/pin": APPROVERS,
    "PUT /v1/serving/{model}/refusals/{number}": APPROVERS,
    "DELETE /v1/serving/{model}/refusals/{number}": APPROVERS,
    "POST /v1/serving/{model}/rollback": APPROVERS,
    "POST /v1/serving/{model}/accept": APPROVERS,
    "POST /v1/serving/{model}/stop": APPROVERS,
    "PUT /v1/serving/{model}/default": APPROVERS,
    "POST /v1/serving/{model}/vote-preview": APPROVERS,
    "POST /v1/score": SCORERS,
    "GET /v1/scoring/{model}": READERS,
    "PATCH /v1/scoring/{model}": APPROVERS,
    "GET /v1/decisions": READERS,
    "GET /v1/decisions/{decision}": READERS,
    "POST /v1/labels": TRAINERS,
    "GET /v1/models/{model}/evaluations": READERS,
    f"GET {VERSION_PATH}/evaluation": READERS,
    f"POST {VERSION_PATH}/evaluation": TRAINERS,
    f"GET {VERSION_PATH}/joint-evaluation": READERS,
    f"POST {VERSION_PATH}/own-model": TRAINERS,
    f"POST {VERSION_PATH}/calibration": APPROVERS,
    "GET /v1/models/{model}/budget": READERS,
    "PUT /v1/models/{model}/budget": APPROVERS,
    "GET /v1/models/{model}/rule": READERS,
    "PUT /v1/models/{model}/rule": APPROVERS,
    "DELETE /v1/models/{model}/rule": APPROVERS,
    "GET /v1/models/{model}/verdicts": READERS,
    "GET /v1/monitoring/{model}/drift": READERS,
    "GET /v1/monitoring/{model}/days": READERS,
    "GET /v1/schedules": READERS,
    "POST /v1/schedules": TRAINERS,
    "DELETE /v1/schedules/{schedule}": TRAINERS,
    "GET /metrics": READERS,
    "GET /health": PUBLIC,
    "GET /ready": PUBLIC,
    "GET /v1/encrypted/{model}": SCORERS,
    "POST /v1/encrypted/{model}/keys": SCORERS,
    "POST /v1/encrypted/{model}/scores": SCORERS,
    "GET /v1/tokens": ADMINS,
    "POST /v1/tokens": ADMINS,
    "DELETE /v1/tokens/{token_id}": ADMINS,
    "GET /v1/audit": ADMINS,
    "POST /v1/sign-in": PUBLIC,
    "GET /v1/sign-in": ROLES,
    "DELETE /v1/sign-in": ROLES,
    "GET /v1/statements": READERS,
}


@pytest.fixture(scope="module")
def routes(nodes):
    paths = urllib3.request("GET", nodes.running.nodes[0].url + "/openapi.json").json()["paths"]
    return [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]


def test_role_table_matches_openapi_routes(routes):
    assert set(routes) == set(ALLOWED_ROLES)


@pytest.mark.parametrize("role", [None, *sorted(ROLES)])
def test_route_accepts_only_its_allowed_roles(nodes, routes, role):
    headers = {}
    if role:
        headers["authorization"] = f"Bearer {nodes.clients[0].access.issue(role, [role]).token}"
    # Signing out revokes the token, so it runs last. The other requests change nothing, because
    # their path parameters do not exist and their body is invalid.
    for route in sorted(routes, key=lambda route: route == "DELETE /v1/sign-in"):
        method, path = route.split()
        url = nodes.running.nodes[0].url + re.sub(r"\{\w+\}", "999999", path)
        status = urllib3.request(method, url, json=[], headers=headers, retries=False).status
        if role in ALLOWED_ROLES[route]:
            assert status in (200, 204, 404, 422) or (route, status) == ("GET /ready", 503), route
        else:
            assert status == (403 if role else 401), route
