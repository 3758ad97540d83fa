"""Signing in against a real OpenLDAP server."""

import os
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime

import pytest

from fedledger_node.access.service import AccessControl
from fedledger_node.access.sign_in import (
    FAILURE_WINDOW_SECONDS,
    MAX_FAILURES_PER_NAME,
    SignInSettings,
)
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry import errors
from fedledger_registry.http import rate_limiter
from fedledger_registry.http.client import HttpClient
from tests.node.access.example import read_access_database_bytes, run_example_node
from tests.support.certificates import make_certificates
from tests.support.slapd import BASE_DN, build_group_dn, run_slapd

PASSWORDS = {"Ada": "analytical engine", "grace": "nanosecond", "mallory": "no group"}
GROUPS = {"analysts": ["Ada", "grace"], "risk": ["grace"]}
GROUPS_BY_ROLE = {
    "trainer": [build_group_dn("analysts")],
    "approver": ["CN=Risk, DC=bank, DC=test"],
}


@pytest.fixture(scope="module")
def slapd(tmp_path_factory):
    with run_slapd(tmp_path_factory.mktemp("slapd"), PASSWORDS, GROUPS) as slapd:
        yield slapd


@pytest.fixture
def sign_in(slapd, tmp_path):
    def sign_in(name="ada", password=PASSWORDS["Ada"], server=slapd, **overrides):
        settings = SignInSettings(**server.get_settings(**overrides), groups=GROUPS_BY_ROLE)
        with closing(AccessControl(NodeDirectory(tmp_path), settings)) as access:
            return access.ldap.sign_in(name, password, "127.0.0.1")

    return sign_in


def test_groups_map_to_roles_in_short_lived_token(slapd, tmp_path):
    with run_example_node(
        tmp_path, SignInSettings(**slapd.get_settings(), groups=GROUPS_BY_ROLE)
    ) as (url, access):
        client = HttpClient(url)
        with pytest.raises(errors.UnauthenticatedError):
            client.request_json("POST", "/v1/sign-in", {"name": "nanosecond", "password": "grace"})
        issued = client.request_json(
            "POST", "/v1/sign-in", {"name": "Grace", "password": "nanosecond"}
        )
        assert issued["roles"] == ["approver", "trainer"]
        assert 0 < datetime.fromisoformat(issued["expires_at"]).timestamp() - time.time() <= 3600
        assert HttpClient(url, token=issued["token"]).request_json("POST", "/approver") == "grace"
        sign_in_entries = [
            (entry.person, entry.status) for entry in access.audit.list_entries()[1:]
        ]
        assert sign_in_entries == [("grace", 200), (None, 401)]
    assert b"nanosecond" not in read_access_database_bytes(tmp_path)


def test_ldaps_sign_in_normalizes_user_name(slapd, sign_in):
    issued = sign_in(" ADA ", url=slapd.tls_url)
    assert (issued.person, issued.roles) == ("ada", ["trainer"])


@pytest.mark.parametrize("password", ["wrong", "", PASSWORDS["Ada"] + "\0x", PASSWORDS["grace"]])
def test_wrong_or_empty_password_is_rejected(sign_in, password):
    with pytest.raises(errors.UnauthenticatedError):
        sign_in(password=password)


def test_fixture_server_accepts_unauthenticated_bind(slapd):
    import ldap

    connection = ldap.initialize(slapd.url)
    assert connection.simple_bind_s(f"uid=Ada,{BASE_DN}", "")[0] == ldap.RES_BIND


@pytest.mark.parametrize("name", ["*", "ad*", "ada)(uid=*", "\\61da", "ada\0", "(", "nobody"])
def test_filter_metacharacters_in_name_are_escaped(sign_in, name):
    with pytest.raises(errors.UnauthenticatedError, match="name or the password"):
        sign_in(name)


def test_user_without_mapped_group_is_forbidden(sign_in):
    with pytest.raises(errors.ForbiddenError, match="no group"):
        sign_in("mallory", PASSWORDS["mallory"])


@pytest.mark.parametrize("url_attribute", ["url", "tls_url"])
def test_untrusted_certificate_is_rejected(slapd, sign_in, tmp_path, url_attribute):
    assert sign_in(url=getattr(slapd, url_attribute)).person == "ada"
    for ca in (make_certificates(tmp_path).ca, None, tmp_path / "missing.pem"):
        with pytest.raises(errors.UnavailableError, match="certificate is trusted"):
            sign_in(url=getattr(slapd, url_attribute), ca=ca)


def test_certificate_for_other_host_is_rejected(sign_in, tmp_path):
    with (
        run_slapd(tmp_path, PASSWORDS, GROUPS, tls_hosts=["elsewhere.test"]) as other_server,
        pytest.raises(errors.UnavailableError),
    ):
        sign_in(server=other_server)


def query_in_subprocess(slapd, prelude="", **environment):
    """Query `slapd` in a new process that runs `prelude` first, and return its stderr."""
    code = f"""{prelude}
from fedledger_registry.ldap.settings import LdapSettings
from fedledger_registry.ldap.client import LdapClient
LdapClient(LdapSettings(url="{slapd.url}", base="{BASE_DN}")).has_key("x")"""
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return process.stderr


def test_environment_cannot_disable_certificate_verification(slapd):
    assert "certificate is trusted" in query_in_subprocess(slapd, LDAPTLS_REQCERT="never")


def test_missing_ldap_extra_names_install_command(slapd):
    prelude = "import sys; sys.modules['ldap'] = None"
    assert 'pip install ".[ldap]"' in query_in_subprocess(slapd, prelude).splitlines()[-1]


def test_only_failed_attempts_count_toward_name_rate_limit(slapd, tmp_path, monkeypatch):
    settings = SignInSettings(**slapd.get_settings(), groups=GROUPS_BY_ROLE)
    with closing(AccessControl(NodeDirectory(tmp_path), settings)) as access:
        for index in range(MAX_FAILURES_PER_NAME):
            access.ldap.sign_in("ada", PASSWORDS["Ada"], "shared address")
            with pytest.raises(errors.UnauthenticatedError):
                access.ldap.sign_in("ADA", "wrong", f"address {index}")
        with pytest.raises(errors.RateLimitError, match="Try again in"):
            access.ldap.sign_in("ada", PASSWORDS["Ada"], "shared address")
        assert access.ldap.sign_in("grace", PASSWORDS["grace"], "shared address").person == "grace"
        window_end = time.monotonic() + FAILURE_WINDOW_SECONDS
        monkeypatch.setattr(rate_limiter.time, "monotonic", lambda: window_end)
        assert access.ldap.sign_in("ada", PASSWORDS["Ada"], "shared address").person == "ada"
