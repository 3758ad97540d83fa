"""`fedledger node`."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedledger.cli.chain import load_key_file
from fedledger.cli.network import ParentOption, add_client_options, add_server_options
from fedledger.cli.options import (
    DataDirectoryOption,
    PasswordFileOption,
    build_file_option,
    read_password,
)
from fedledger_node.runtime.memory import NODE_ENVIRONMENT

if TYPE_CHECKING:
    from fedledger_registry.http.settings import ClientConfig, ServerConfig

app = typer.Typer()

_DASK_PANEL = "Training on Dask"


def _build_dask_file_option(flag: str, help_text: str) -> Any:
    return build_file_option(flag, help_text, rich_help_panel=_DASK_PANEL)


@app.command("node")
@add_server_options(8700)
@add_client_options
def start_node(
    server_config: ServerConfig,
    client_config: ClientConfig,
    data_directory: DataDirectoryOption,
    password_file: PasswordFileOption = None,
    source_keys: Annotated[
        list[str] | None,
        typer.Option("--source-key", help="Accept only data files signed by such a public key."),
    ] = None,
    ldap_settings_file: Annotated[
        Path | None, build_file_option("--ldap", "Enable LDAP sign-in with these TOML settings.")
    ] = None,
    signer_url: Annotated[
        str | None,
        typer.Option(
            "--signer-url",
            envvar="FEDLEDGER_SIGNER_URL",
            help="Sign through the external signer at this URL.",
        ),
    ] = None,
    signer_method: Annotated[
        str, typer.Option("--signer-method", help="The external signer's JSON-RPC method.")
    ] = "eth_signTypedData",
    signer_token_file: Annotated[
        Path | None, build_file_option("--signer-token-file", "The external signer's bearer token.")
    ] = None,
    payer_key_file: Annotated[
        Path | None,
        build_file_option(
            "--payer-key-file",
            "Pay for gas with this key, in hex or as a Web3 Secret Storage v3 keystore.",
        ),
    ] = None,
    payer_password_file: Annotated[
        Path | None, build_file_option("--payer-password-file", "The password of --payer-key-file.")
    ] = None,
    regional_hub_url: Annotated[
        str | None,
        typer.Option("--regional-hub", metavar="URL", help="Send sums through this regional hub."),
    ] = None,
    scheduler_address: Annotated[
        str | None,
        typer.Option(
            "--scheduler",
            metavar="ADDRESS",
            help="Train on this scheduler's workers. Any but a loopback address needs tls://.",
            rich_help_panel=_DASK_PANEL,
        ),
    ] = None,
    scheduler_ca: Annotated[
        Path | None, _build_dask_file_option("--scheduler-ca", "The cluster's own authority.")
    ] = None,
    scheduler_certificate: Annotated[
        Path | None,
        _build_dask_file_option("--scheduler-certificate", "Present this to the cluster."),
    ] = None,
    scheduler_key: Annotated[
        Path | None,
        _build_dask_file_option("--scheduler-key", "The key of --scheduler-certificate."),
    ] = None,
    only_issue_admin_token: Annotated[
        bool, typer.Option("--new-admin-token", help="Only write a new DIR/admin.token, and exit.")
    ] = False,
    parent: ParentOption = None,
) -> None:
    """Run a bank's node. At its first start it writes a token to DIR/admin.token."""
    os.environ.update(NODE_ENVIRONMENT | dict(os.environ))

    from fedledger_node.api.server import NodeSettings, issue_admin_token, run_node
    from fedledger_node.datasets.scheduler import SchedulerConfig
    from fedledger_registry.ledger.external_signer import ExternalSigner

    if only_issue_admin_token:
        token_file = issue_admin_token(data_directory)
        print(f"Wrote {token_file}. Earlier tokens stay valid until they are revoked.")
        return
    scheduler_tls_files = scheduler_ca, scheduler_certificate, scheduler_key
    if any(scheduler_tls_files) and not scheduler_address:
        raise typer.BadParameter("The scheduler's TLS files need --scheduler.")
    scheduler = (
        SchedulerConfig(scheduler_address, *scheduler_tls_files) if scheduler_address else None
    )
    password = read_password(password_file)
    connect_signer = None
    if signer_url:
        token = signer_token_file.read_text().strip() if signer_token_file else None
        connect_signer = partial(
            ExternalSigner,
            signer_url,
            client_config=client_config,
            token=token,
            method=signer_method,
        )
    settings = NodeSettings(
        data_directory,
        password,
        server_config=server_config,
        client_config=client_config,
        source_keys=source_keys or (),
        ldap_settings_file=ldap_settings_file,
        connect_signer=connect_signer,
        payer=load_key_file(payer_key_file, payer_password_file) if payer_key_file else None,
        regional_hub_url=regional_hub_url,
        scheduler=scheduler,
    )
    run_node(settings, parent=parent)
