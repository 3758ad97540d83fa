"""A real OpenLDAP server on loopback, with its configuration and data in a temporary directory."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from fedledger_registry.retry import Backoff, retry_call
from tests.support.certificates import make_certificates

BASE_DN = "dc=bank,dc=test"
SERVICE_ACCOUNT_DN = f"cn=searcher,{BASE_DN}"
_SCHEMAS = Path("/etc/ldap/schema")


@dataclass(frozen=True)
class Slapd:
    url: str
    tls_url: str
    ca: Path
    password_file: Path

    def get_settings(self, **overrides):
        """Return the fields of `LdapSettings` for this server, with `overrides` applied."""
        account = {"bind_dn": SERVICE_ACCOUNT_DN, "bind_password_file": self.password_file}
        return {"url": self.url, "base": BASE_DN, "ca": self.ca} | account | overrides


def build_group_dn(name):
    return f"cn={name},{BASE_DN}"


@contextmanager
def run_slapd(directory, passwords=None, groups=None, keys=(), tls_hosts=("127.0.0.1",)):
    """Yield a running `Slapd`.

    Args:
        directory: The directory for its configuration and data.
        passwords: Each user's password, by user name.
        groups: Each group's user names, by group name.
        keys: The member addresses to list.
        tls_hosts: The hosts for which its certificate is valid.
    """
    ldap = pytest.importorskip("ldap", reason="the ldap extra is not installed")
    program = shutil.which("slapd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program or not _SCHEMAS.is_dir():
        pytest.skip("Debian's slapd is not installed")
    tls = make_certificates(directory, tls_hosts)
    (directory / "data").mkdir()
    (directory / "password").write_text("searching\n")
    # Like many real servers, this one treats a name with an empty password as an anonymous bind.
    (directory / "slapd.conf").write_text(f"""
include {_SCHEMAS}/core.schema
include {_SCHEMAS}/cosine.schema
include {_SCHEMAS}/inetorgperson.schema
modulepath /usr/lib/ldap
moduleload back_mdb
moduleload memberof
allow bind_anon_dn
TLSCertificateFile {tls.server_certificate}
TLSCertificateKeyFile {tls.server_key}
database mdb
suffix "{BASE_DN}"
rootdn "{SERVICE_ACCOUNT_DN}"
rootpw searching
directory {directory / "data"}
dbnosync
overlay memberof
""")
    with (
        socket.create_server(("127.0.0.1", 0)) as plain_socket,
        socket.create_server(("127.0.0.1", 0)) as tls_socket,
    ):
        url = f"ldap://127.0.0.1:{plain_socket.getsockname()[1]}"
        tls_url = f"ldaps://127.0.0.1:{tls_socket.getsockname()[1]}"
    command = [program, "-d", "0", "-f", directory / "slapd.conf", "-h", f"{url} {tls_url}"]
    with subprocess.Popen(command) as server:
        try:
            connection = _connect(ldap, url, server)
            for dn, entry in _iter_entries(passwords or {}, groups or {}, keys):
                attributes = [(key, list(map(str.encode, values))) for key, values in entry.items()]
                connection.add_s(dn, attributes)
            connection.unbind_s()
            yield Slapd(url, tls_url, tls.ca, directory / "password")
        finally:
            server.kill()


def _connect(ldap, url, server):
    def bind():
        assert server.poll() is None, "slapd exited"
        connection = ldap.initialize(url)
        connection.simple_bind_s(SERVICE_ACCOUNT_DN, "searching")
        return connection

    return retry_call(bind, retry_on=ldap.SERVER_DOWN, backoff=Backoff(0.02, 0.2), timeout=120)


def _iter_entries(passwords, groups, keys):
    yield BASE_DN, {"objectClass": ["domain"], "dc": ["bank"]}
    for name, password in passwords.items():
        entry = {key: [name] for key in ("uid", "cn", "sn")} | {"userPassword": [password]}
        yield f"uid={name},{BASE_DN}", {"objectClass": ["inetOrgPerson"]} | entry
    for name, members in groups.items():
        member_dns = [f"uid={member},{BASE_DN}" for member in members]
        yield (
            build_group_dn(name),
            {"objectClass": ["groupOfNames"], "cn": [name], "member": member_dns},
        )
    for index, key in enumerate(keys):
        entry = {"objectClass": ["organization"], "o": [f"bank{index}"], "description": [key]}
        yield f"o=bank{index},{BASE_DN}", entry
