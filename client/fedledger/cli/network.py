"""The command options for listening and for connecting to other services."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedledger.cli.options import Command, build_file_option, with_option_group

if TYPE_CHECKING:
    from fedledger_registry.http.settings import ClientConfig, ServerConfig


def _build_tls_option(flag: str, help_text: str, panel: str) -> Any:
    variable = "FEDLEDGER_" + flag.removeprefix("--").replace("-", "_").upper()
    return build_file_option(flag, help_text, envvar=variable, rich_help_panel=panel)


_SERVER_PANEL = "Listening"
_CLIENT_PANEL = "Connecting to other services"

HostOption = Annotated[
    str,
    typer.Option(
        "--host", help="Any but a loopback address needs TLS.", rich_help_panel=_SERVER_PANEL
    ),
]
PortOption = Annotated[
    int,
    typer.Option(
        "--port", min=0, max=65535, help="0 selects a free port.", rich_help_panel=_SERVER_PANEL
    ),
]
TlsCertificateOption = Annotated[
    Path | None, _build_tls_option("--tls-certificate", "Serve TLS with this PEM.", _SERVER_PANEL)
]
TlsKeyOption = Annotated[
    Path | None, _build_tls_option("--tls-key", "The key of --tls-certificate.", _SERVER_PANEL)
]
TlsClientCaOption = Annotated[
    Path | None,
    _build_tls_option(
        "--tls-client-ca", "Require client certificates from this authority.", _SERVER_PANEL
    ),
]
ParentOption = Annotated[
    int | None,
    typer.Option("--parent", metavar="PID", help="Stop when this parent process ends."),
]

CaOption = Annotated[
    Path | None,
    _build_tls_option("--ca", "Trust this authority instead of the system's.", _CLIENT_PANEL),
]
ClientCertificateOption = Annotated[
    Path | None,
    _build_tls_option(
        "--client-certificate", "Present this certificate to other services.", _CLIENT_PANEL
    ),
]
ClientKeyOption = Annotated[
    Path | None,
    _build_tls_option("--client-key", "The key of --client-certificate.", _CLIENT_PANEL),
]
ProxyOption = Annotated[
    str | None,
    typer.Option(
        "--proxy",
        envvar="FEDLEDGER_PROXY",
        help="Connect through this HTTP proxy.",
        rich_help_panel=_CLIENT_PANEL,
    ),
]


def _build_client_config(
    ca: CaOption = None,
    client_certificate: ClientCertificateOption = None,
    client_key: ClientKeyOption = None,
    proxy: ProxyOption = None,
) -> ClientConfig:
    from fedledger_registry.http.settings import ClientConfig

    return ClientConfig(ca, client_certificate, client_key, proxy)


add_client_options = with_option_group("client_config", _build_client_config)
"""A decorator that adds the client options to a command, and passes it a `ClientConfig`."""


def add_server_options(default_port: int) -> Callable[[Command], Command]:
    """Return a decorator that adds the server options and passes the command a `ServerConfig`."""

    def build_server_config(
        host: HostOption = "127.0.0.1",
        port: PortOption = default_port,
        tls_certificate: TlsCertificateOption = None,
        tls_key: TlsKeyOption = None,
        tls_client_ca: TlsClientCaOption = None,
    ) -> ServerConfig:
        from fedledger_registry.http.settings import ServerConfig

        return ServerConfig(host, port, tls_certificate, tls_key, tls_client_ca)

    return with_option_group("server_config", build_server_config)
