"""The checks of `fedledger doctor` on TLS certificates: validity, trust and host names."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from fedledger_node.admin.machine_checks import Finding
from fedledger_registry.errors import UnavailableError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.settings import ClientConfig, ServerConfig

_EXPIRY_WARNING_PERIOD = timedelta(days=14)
# OpenSSL's X509_V_ERR codes.
_NAME_MISMATCH_CODES = {62, 64}
_VALIDITY_PERIOD_CODES = {9, 10}


def check_own_certificates(
    server_config: ServerConfig, client_config: ClientConfig, host_names: Sequence[str]
) -> Iterator[Finding]:
    """Check the configured certificate files, and an in-memory handshake for each host name.

    Args:
        server_config: The certificate that this node or hub serves, and the CA of its clients.
        client_config: The trusted CA, and the client certificate that this node or hub presents.
        host_names: The names for which the served certificate must be valid.
    """
    server_context = server_config.create_ssl_context()
    client_context = client_config.create_ssl_context()
    for path in dict.fromkeys([server_config.certificate, client_config.certificate]):
        if path:
            yield max(_check_file(path), key=_get_severity)
    for path in dict.fromkeys([server_config.client_ca, client_config.ca]):
        if path:  # A CA bundle can hold an expired authority beside the one in use.
            yield min(_check_file(path), key=_get_severity)
    for host_name in host_names:
        if server_context is None:
            remedy = "Give --tls-certificate and --tls-key."
            yield Finding("tls", "failed", f"There is no certificate for {host_name}.", remedy)
            continue
        try:
            _run_handshake(server_context, client_context, host_name)
            yield Finding("tls", "ok", f"{server_config.certificate} is trusted for {host_name}.")
        except ssl.SSLError as error:
            yield _describe_tls_error(str(server_config.certificate), error)


def check_peer_certificate(service: HttpClient) -> Iterator[Finding]:
    """Check the certificate of an HTTPS `service`. Another check reports an unreachable one."""
    if not service.url.startswith("https:"):
        return
    subject = f"The {service.name}'s certificate"
    try:
        with service.open_socket() as connection:
            assert isinstance(connection, ssl.SSLSocket)
            der_bytes = connection.getpeercert(binary_form=True) or b""
        yield _check_validity_period(subject, x509.load_der_x509_certificate(der_bytes))
    except UnavailableError as error:
        if isinstance(error.__cause__, ssl.SSLError):
            yield _describe_tls_error(subject, error.__cause__)


def _check_file(path: Path) -> Iterator[Finding]:
    for certificate in x509.load_pem_x509_certificates(path.read_bytes()):
        yield _check_validity_period(str(path), certificate)


def _check_validity_period(subject: str, certificate: x509.Certificate) -> Finding:
    now = datetime.now(UTC)
    start = certificate.not_valid_before_utc
    end = certificate.not_valid_after_utc
    if now < start:
        detail = f"{subject} is not valid before {start:%Y-%m-%d %H:%M} UTC."
        return Finding("tls", "failed", detail, "Check the clock.")
    if end < now:
        return Finding("tls", "failed", f"{subject} expired on {end:%Y-%m-%d}.", "Renew it.")
    detail = f"{subject} is valid until {end:%Y-%m-%d}."
    if end < now + _EXPIRY_WARNING_PERIOD:
        return Finding("tls", "warning", detail, "Renew it.")
    return Finding("tls", "ok", detail)


def _get_severity(finding: Finding) -> int:
    return ["ok", "warning", "failed"].index(finding.status)


def _describe_tls_error(subject: str, error: ssl.SSLError) -> Finding:
    if not isinstance(error, ssl.SSLCertVerificationError):
        remedy = "Check that the port uses TLS, and whether it needs --client-certificate."
        return Finding("tls", "failed", f"{subject} was not presented: {error.reason}.", remedy)
    remedy = "Give its authority with --ca."
    if error.verify_code in _NAME_MISMATCH_CODES:
        remedy = "Issue one for that name, or use a name that it lists."
    elif error.verify_code in _VALIDITY_PERIOD_CODES:
        remedy = "Renew it, or check the clock."
    return Finding("tls", "failed", f"{subject}: {error.verify_message.rstrip('.')}.", remedy)


def _run_handshake(
    server_context: ssl.SSLContext, client_context: ssl.SSLContext, host_name: str
) -> None:
    to_server = ssl.MemoryBIO()
    to_client = ssl.MemoryBIO()
    client = client_context.wrap_bio(to_client, to_server, server_hostname=host_name)
    server = server_context.wrap_bio(to_server, to_client, server_side=True)
    while True:
        with suppress(ssl.SSLWantReadError):
            return client.do_handshake()
        with suppress(ssl.SSLWantReadError):
            server.do_handshake()
