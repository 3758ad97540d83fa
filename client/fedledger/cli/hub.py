"""The `fedledger hub` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.network import ParentOption, add_client_options, add_server_options
from fedledger.cli.options import build_file_option

if TYPE_CHECKING:
    from fedledger_registry.http.settings import ClientConfig, ServerConfig

app = typer.Typer()


@app.command("hub")
@add_server_options(8600)
@add_client_options
def serve_hub(
    server_config: ServerConfig,
    client_config: ClientConfig,
    consortium_file: Annotated[
        Path, typer.Option("--consortium", help="The file that `fedledger deploy` wrote.")
    ],
    data_directory: Annotated[
        Path | None,
        typer.Option("--dir", file_okay=False, help="The directory for artifacts and totals."),
    ] = None,
    upstream_url: Annotated[
        str | None,
        typer.Option(
            "--upstream", metavar="URL", help="Run as a regional hub that forwards sums to URL."
        ),
    ] = None,
    quota_mib: Annotated[
        int, typer.Option("--quota", min=1, help="MiB of artifacts for each member.")
    ] = 4096,
    s3_file: Annotated[
        Path | None, build_file_option("--s3", "TOML settings of a bucket for the artifacts.")
    ] = None,
    ldap_file: Annotated[
        Path | None,
        build_file_option("--ldap", "TOML settings of an LDAP directory that must list each key."),
    ] = None,
    parent: ParentOption = None,
) -> None:
    """Run the hub, which adds masked vectors and stores encrypted artifacts."""
    if bool(data_directory) == bool(upstream_url):
        cause = "Give --dir for the consortium's hub, or --upstream for a regional one."
        raise typer.BadParameter(cause, param_hint="--dir")
    if s3_file and upstream_url:
        raise typer.BadParameter("A regional hub stores nothing.", param_hint="--s3")

    from fedledger_registry.hub.run import run_hub

    run_hub(
        consortium_file,
        data_directory,
        server_config,
        client_config,
        quota_bytes=quota_mib << 20,
        s3_file=s3_file,
        ldap_file=ldap_file,
        upstream=upstream_url,
        parent=parent,
    )
