"""A private CA, with a certificate for a loopback server and one for a client."""

from dataclasses import dataclass
from pathlib import Path

import trustme

from fedledger_registry.http.settings import ClientConfig, ServerConfig


@dataclass(frozen=True)
class Certificates:
    ca: Path
    server_certificate: Path
    server_key: Path
    client_certificate: Path
    client_key: Path

    def get_server_config(self, mutual=True):
        """Return the server's settings. With `mutual`, it requires a client certificate."""
        client_ca = self.ca if mutual else None
        return ServerConfig(
            certificate=self.server_certificate, key=self.server_key, client_ca=client_ca
        )

    def get_client_config(self, proxy=None):
        """Return the settings of a client that trusts the CA and presents its certificate."""
        return ClientConfig(self.ca, self.client_certificate, self.client_key, proxy)


def make_certificates(directory, hosts=("127.0.0.1", "localhost")):
    """Write a new CA and its certificates to `directory`. The server's is valid for `hosts`."""
    directory.mkdir(parents=True, exist_ok=True)
    names = ("ca.pem", "server.pem", "server.key", "client.pem", "client.key")
    authority = trustme.CA()
    server = authority.issue_cert(*hosts)
    client = authority.issue_cert("client.test")
    contents = [authority.cert_pem]
    for leaf in (server, client):
        contents += [leaf.cert_chain_pems[0], leaf.private_key_pem]
    for name, content in zip(names, contents, strict=True):
        content.write_to_path(directory / name)
    return Certificates(*(directory / name for name in names))
