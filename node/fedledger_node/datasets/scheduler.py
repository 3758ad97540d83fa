"""The settings with which a node connects to its bank's Dask scheduler."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from fedledger_registry.errors import InvalidInputError
from fedledger_registry.http.settings import ClientConfig, is_loopback


@dataclass(frozen=True)
class SchedulerConfig:
    """The address and the TLS files of a Dask scheduler.

    Dask runs any code that it receives, so an address beyond loopback requires mutual TLS.

    Attributes:
        address: `tls://HOST:PORT`, or `tcp://HOST:PORT` on loopback.
        ca: The cluster's own certificate authority. Dask checks no host names, and trusts every
            certificate that this authority signed.
        certificate: The node's client certificate.
        key: The private key of `certificate`, unless that file includes it.

    Raises:
        InvalidInputError: The address is malformed or insecure, or the TLS files do not suit it.
    """

    address: str
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None

    def __post_init__(self) -> None:
        try:
            url = urlsplit(self.address)
            is_well_formed = url.scheme in ("tcp", "tls") and url.hostname and url.port
        except ValueError:
            is_well_formed = False
        if not is_well_formed or url.path or "@" in url.netloc:
            raise InvalidInputError(
                "The scheduler's address is not valid.",
                "Write it as tls://HOST:PORT, or as tcp://127.0.0.1:PORT.",
            )
        self.check_address_is_secure(self.address)
        if url.scheme == "tcp" and (self.ca or self.certificate or self.key):
            raise InvalidInputError("The scheduler's TLS files need an address with tls://.")
        if url.scheme == "tls":
            if not (self.ca and self.certificate):
                raise InvalidInputError(
                    "A scheduler with TLS needs a CA certificate, and a certificate for this node.",
                    "Give --scheduler-ca, --scheduler-certificate and --scheduler-key.",
                )
            ClientConfig(self.ca, self.certificate, self.key).create_ssl_context()

    def check_address_is_secure(self, address: str) -> None:
        """Raise `InvalidInputError` if `address` neither uses TLS nor is on loopback."""
        url = urlsplit(address)
        if url.scheme != "tls" and not (url.scheme == "tcp" and is_loopback(url.hostname or "")):
            raise InvalidInputError(
                f"Connecting to Dask at {address} without TLS would expose the rows, and let "
                "others run code in this node.",
                "Run the cluster with TLS, or all of it on 127.0.0.1.",
            )
