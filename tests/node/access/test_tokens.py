"""Tokens, roles and the audit log, through the REST API."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from fedledger_node.access import audit
from fedledger_node.access.audit import MAX_ANONYMOUS_ENTRIES_PER_MINUTE, AuditLog
from fedledger_node.access.service import AccessControl
from fedledger_node.schemas.access import Role
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry import errors
from fedledger_registry.http.client import HttpClient
from tests.node.access.example import read_access_database_bytes, run_example_node


class ExampleNode:
    def __init__(self, directory, url, access):
        self.directory = directory
        self.url = url
        self.access = access
        access.create_admin_token()
        self.admin = HttpClient(url, token=(directory / "admin.token").read_text().strip())

    def issue_token(self, *roles, person="Ada"):
        issued = self.admin.request_json("POST", "/v1/tokens", {"person": person, "roles": roles})
        return issued, HttpClient(self.url, token=issued["token"])

    def list_audit_entries(self, **query):
        return self.admin.request_json("GET", "/v1/audit", query=query)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    directory = tmp_path_factory.mktemp("node")
    with run_example_node(directory) as (url, access):
        yield ExampleNode(directory, url, access)


def get_status(client, method, path, body=None):
    try:
        client.request_json(method, path, body)
    except errors.FedledgerError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("role", "granted_roles"),
    [
        ("viewer", {"viewer"}),
        ("scorer", {"scorer"}),
        ("trainer", {"viewer", "trainer"}),
        ("approver", {"viewer", "approver"}),
        ("admin", set(Role)),
    ],
)
def test_role_grants_only_its_routes(node, role, granted_roles):
    _, client = node.issue_token(role)
    for required_role in Role:
        assert get_status(client, "POST", f"/{required_role}") == (
            200 if required_role in granted_roles else 403
        )
    if role != "admin":
        assert get_status(client, "POST", "/v1/tokens", {"person": "x", "roles": ["admin"]}) == 403
        assert get_status(client, "DELETE", "/v1/tokens/x") == 403
        assert get_status(client, "GET", "/v1/tokens") == 403
        assert get_status(client, "GET", "/v1/audit") == 403


@pytest.mark.parametrize("token", [None, "", "flt_guess"])
def test_all_routes_except_sign_in_require_and_declare_token(node, token):
    client = HttpClient(node.url, token=token)
    paths = client.request_json("GET", "/openapi.json")["paths"]
    routes = {(method, path) for path in paths for method in paths[path]}
    routes.remove(("post", "/v1/sign-in"))
    assert len(routes) == 11
    for method, path in routes:
        assert paths[path][method]["security"] == [{"token": []}]
        assert get_status(client, method.upper(), path) == 401


def test_person_name_is_normalized(node):
    name_variants = ("Ada Byron", " ADA  BYRON ")
    clients = [node.issue_token("trainer", person=person)[1] for person in name_variants]
    assert [client.request_json("POST", "/trainer") for client in clients] == ["ada byron"] * 2


def test_revocation_and_sign_out_take_effect_immediately(node):
    issued, revoked = node.issue_token("viewer")
    _, signed_out = node.issue_token("viewer")
    assert (
        get_status(revoked, "POST", "/viewer") == get_status(signed_out, "POST", "/viewer") == 200
    )
    assert node.admin.request_json("DELETE", f"/v1/tokens/{issued['id']}")["revoked_at"]
    signed_out.request_json("DELETE", "/v1/sign-in")
    assert (
        get_status(revoked, "POST", "/viewer") == get_status(signed_out, "POST", "/viewer") == 401
    )


def test_expired_token_is_rejected(node):
    issued = node.access.tokens.issue("ada", [Role.VIEWER], issued_by="test", lifetime=0)
    with pytest.raises(errors.UnauthenticatedError, match="expired"):
        node.access.tokens.verify(issued.token)


@pytest.mark.parametrize(
    "overrides",
    [
        {"person": " "},
        {"person": "a\nb"},
        {"roles": []},
        {"roles": ["root"]},
        {"lifetime_seconds": 0},
        {"expires": 1},
    ],
)
def test_invalid_request_issues_no_token(node, overrides):
    tokens_before = node.access.tokens.list_all()
    body = {"person": "a", "roles": ["viewer"]} | overrides
    assert get_status(node.admin, "POST", "/v1/tokens", body) == 422
    assert node.access.tokens.list_all() == tokens_before


def test_secret_in_request_path_is_redacted(node):
    issued, _ = node.issue_token("viewer")
    for secret in (issued["token"], "4111-1111-1111-1111"):
        assert get_status(node.admin, "DELETE", f"/v1/tokens/{secret}") == 404
        assert node.list_audit_entries(limit=1)[0]["action"] == "DELETE /v1/tokens/[hidden]"
        assert secret.encode() not in read_access_database_bytes(node.directory)
        assert secret.encode() not in node.admin.request("GET", "/v1/tokens")


def test_audit_log_records_writes_and_rejections_but_not_reads(node):
    issued, client = node.issue_token("scorer", "trainer", person="Grace")
    for method, path in (("POST", "/scorer"), ("POST", "/trainer"), ("GET", "/v1/audit")):
        get_status(client, method, path)
    get_status(HttpClient(node.url), "POST", "/scorer")
    entries = node.list_audit_entries(limit=4)
    assert [(entry["person"], entry["action"], entry["status"]) for entry in entries] == [
        (None, "POST /scorer", 401),
        ("grace", "GET /v1/audit", 403),
        ("grace", "POST /trainer", 200),
        ("admin", "POST /v1/tokens", 201),
    ]
    assert entries[3]["detail"] == f"token {issued['id']} for grace as scorer, trainer"
    assert node.list_audit_entries(person="Grace", before=entries[1]["number"]) == [entries[2]]


@pytest.mark.parametrize("sql", ["DELETE FROM audit", "UPDATE audit SET person = 'x'"])
def test_audit_log_is_append_only(node, sql):
    with (
        closing(sqlite3.connect(node.directory / "access.sqlite")) as database,
        pytest.raises(sqlite3.IntegrityError, match="append-only"),
    ):
        database.execute(sql)


def test_anonymous_entries_over_limit_are_summarized(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "time", SimpleNamespace(monotonic=lambda: 0.0))
    with closing(AuditLog(NodeDirectory(tmp_path))) as log:
        for _ in range(MAX_ANONYMOUS_ENTRIES_PER_MINUTE + 500):
            log.record("GET /", person=None, status=401)
        entries = log.list_entries(limit=1000)
    assert len(entries) == MAX_ANONYMOUS_ENTRIES_PER_MINUTE + 1
    assert entries[0].detail.startswith("500 more")


def test_first_admin_token_is_private_and_issued_once(tmp_path):
    directory = NodeDirectory(tmp_path)
    token_file = directory.admin_token_file
    with closing(AccessControl(directory)) as access:
        assert access.create_admin_token()
    assert (
        token_file.stat().st_mode & 0o777
        == directory.access_database.stat().st_mode & 0o777
        == 0o600
    )
    with closing(AccessControl(directory)) as access:
        access.tokens.revoke(access.tokens.verify(token_file.read_text().strip()).token_id)
        assert not access.create_admin_token()
        assert access.create_admin_token(force=True)
        assert access.tokens.verify(token_file.read_text().strip()).roles == {Role.ADMIN}


def test_sign_in_without_ldap_is_rejected(node):
    with pytest.raises(errors.ConflictError, match="no LDAP directory"):
        node.admin.request_json("POST", "/v1/sign-in", {"name": "ada", "password": "x"})


@pytest.mark.parametrize(
    ("detail", "expected"),
    [
        ("threshold=0.4111111111111111, shadow=2", None),
        ("threshold=0.00012345678901234567", None),
        ("holding back 0.30000000000000004.", None),
        ("dataset=4111111111111111, threshold=0.5", "dataset=[hidden], threshold=0.5"),
        ("dataset=v1.4111111111111111", "dataset=v1.[hidden]"),
        ("dataset=1.4111 1111 1111 1111", "dataset=1.[hidden]"),
    ],
)
def test_audit_detail_keeps_floats_and_hides_card_numbers(node, detail, expected):
    node.access.audit.record("change", person="ada", detail=detail)
    assert node.list_audit_entries(limit=1)[0]["detail"] == (expected or detail)
