"""The address, TLS and proxy settings of servers and clients."""

import ipaddress
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from fedledger_registry.errors import InvalidInputError


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address, without resolving it."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class ServerConfig:
    """The address and the TLS files of a service. Any address but loopback requires TLS."""

    host: str = "127.0.0.1"
    port: int = 0
    """Zero selects a free port."""
    certificate: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    """If set, every client must present a certificate that this CA signed."""

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise InvalidInputError(f"The port {self.port} is not between 0 and 65535.")
        if self.certificate is None and (self.key or self.client_ca):
            raise InvalidInputError("A TLS key or client authority needs a TLS certificate too.")
        if self.certificate is None and not is_loopback(self.host):
            raise InvalidInputError(
                f"Listening on {self.host!r} without TLS would expose credentials.",
                "Give a certificate and its key, or listen on 127.0.0.1.",
            )

    def create_ssl_context(self) -> ssl.SSLContext | None:
        """Create the server's SSL context, or return None if there is no certificate."""
        if self.certificate is None:
            return None
        # `create_default_context` could trust the system's CAs for client certificates.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
        return _load_tls_files(context, self.client_ca, self.certificate, self.key)


@dataclass(frozen=True)
class ClientConfig:
    """A client's trusted CA, its own certificate, and its proxy."""

    ca: Path | None = None
    """A private CA certificate, trusted instead of the system's."""
    certificate: Path | None = None
    key: Path | None = None
    proxy: str | None = field(default=None, repr=False)
    """`http://[user:password@]host:port`. By default the environment's, except for loopback."""

    def __post_init__(self) -> None:
        if self.key and self.certificate is None:
            raise InvalidInputError("A client key needs a client certificate too.")

    def create_ssl_context(self) -> ssl.SSLContext:
        """Create the client's SSL context, which verifies the server's certificate and name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.ca is None:
            context.load_default_certs()
        return _load_tls_files(context, self.ca, self.certificate, self.key)


def _load_tls_files(
    context: ssl.SSLContext, ca: Path | None, certificate: Path | None, key: Path | None
) -> ssl.SSLContext:
    try:
        if ca:
            context.load_verify_locations(ca)
        if certificate:
            # Without a password, OpenSSL would prompt for the password of an encrypted key.
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        files = ", ".join(str(path) for path in (ca, certificate, key) if path)
        raise InvalidInputError(
            f"The TLS files ({files}) cannot be used: {error.strerror}.",
            "Give PEM files, with an unencrypted key that belongs to the certificate.",
        ) from error
    return context
