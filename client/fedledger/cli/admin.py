"""`fedledger doctor`, and `fedledger node backup`, `restore`, `vouch` and `erase`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.network import (
    TlsCertificateOption,
    TlsClientCaOption,
    TlsKeyOption,
    add_client_options,
)
from fedledger.cli.options import (
    DataDirectoryOption,
    JsonOption,
    PasswordFileOption,
    build_file_option,
    read_password,
)
from fedledger.output import escape_unprintable, print_result

if TYPE_CHECKING:
    from fedledger_registry.http.settings import ClientConfig

app = typer.Typer()


@app.command("node backup")
def back_up_node(
    archive: Annotated[
        Path, typer.Argument(metavar="ARCHIVE", dir_okay=False, help="The file to write.")
    ],
    data_directory: DataDirectoryOption,
    password_file: PasswordFileOption = None,
) -> None:
    """Copy a node's directory into one encrypted file. The node can be running."""
    from fedledger_node.admin.backup import create_backup

    summary = create_backup(data_directory, archive, read_password(password_file, confirm=True))
    print(f"Wrote {archive}: {summary}.")


@app.command("node restore")
def restore_node(
    archive: Annotated[
        Path, typer.Argument(metavar="ARCHIVE", exists=True, dir_okay=False, help="The backup.")
    ],
    data_directory: Annotated[
        Path | None, typer.Option("--dir", file_okay=False, help="A new or empty directory.")
    ] = None,
    password_file: PasswordFileOption = None,
    only_check: Annotated[
        bool, typer.Option("--check", help="Only check that the backup is intact.")
    ] = False,
    keep_tokens: Annotated[
        bool,
        typer.Option("--keep-tokens", help="Keep the backup's tokens, even those revoked since."),
    ] = False,
) -> None:
    """Create a node's directory from a backup."""
    if only_check == bool(data_directory):
        raise typer.BadParameter("Give either --dir or --check.", param_hint="--dir")

    from fedledger_node.admin.backup import check_backup, restore_backup
    from fedledger_node.storage.directory import NodeDirectory

    password = read_password(password_file)
    if data_directory is None:
        print(f"{archive} is intact: {check_backup(archive, password)}.")
        return
    summary = restore_backup(archive, data_directory, password, keep_tokens=keep_tokens)
    print(f"Restored {data_directory}: {summary}. Never run the earlier directory beside it.")
    if not keep_tokens:
        token_file = NodeDirectory(data_directory).admin_token_file
        print(f"Every earlier token is revoked. Issue new ones with {token_file}.")


@app.command("node vouch")
def waive_check(data_directory: DataDirectoryOption) -> None:
    """After a restore, confirm that the rows equal those of unrecorded rounds, or are far newer."""
    from fedledger_node.admin.backup import waive_differencing_check

    print(waive_differencing_check(data_directory))


@app.command("node erase")
@add_client_options
def erase_data(
    client_config: ClientConfig,
    data_directory: DataDirectoryOption,
    datasets: Annotated[
        list[str] | None,
        typer.Option("--dataset", help="Erase this data set, with all its snapshots."),
    ] = None,
    include_old: Annotated[
        bool, typer.Option("--old-snapshots", help="Erase all but each data set's newest snapshot.")
    ] = False,
    cards_file: Annotated[
        Path | None,
        build_file_option(
            "--cards", "Erase the decisions and scored history of the cards on this file's lines."
        ),
    ] = None,
    hub_digests: Annotated[
        list[str] | None,
        typer.Option("--hub-copy", metavar="DIGEST", help="Erase this member's copy at the hub."),
    ] = None,
    password_file: PasswordFileOption = None,
) -> None:
    """Delete data permanently. The node must be stopped."""
    if not (datasets or include_old or cards_file or hub_digests):
        raise typer.BadParameter("Give --dataset, --old-snapshots, --cards or --hub-copy.")

    from fedledger_node.admin.erasure import open_eraser

    with open_eraser(data_directory) as eraser:
        if datasets or include_old:
            print(eraser.erase_snapshots(datasets or (), include_old=include_old))
        if cards_file:
            print(eraser.erase_cards(cards_file))
        if hub_digests:
            print(eraser.erase_hub_copies(hub_digests, read_password(password_file), client_config))


@app.command("doctor")
@add_client_options
def run_doctor(
    client_config: ClientConfig,
    data_directory: Annotated[
        Path,
        typer.Option("--dir", exists=True, file_okay=False, help="A node's or a hub's directory."),
    ],
    hub_consortium_file: Annotated[
        Path | None,
        typer.Option("--consortium", help="The consortium file, if the directory is a hub's."),
    ] = None,
    password_file: Annotated[
        Path | None, build_file_option("--password-file", "Open the keystore with this password.")
    ] = None,
    host_names: Annotated[
        list[str] | None,
        typer.Option("--name", help="A host name that --tls-certificate must be valid for."),
    ] = None,
    min_free_mib: Annotated[
        int, typer.Option("--min-free", min=0, help="The free disk space to require, in MiB.")
    ] = 1024,
    as_json: JsonOption = False,
    tls_certificate: TlsCertificateOption = None,
    tls_key: TlsKeyOption = None,
    tls_client_ca: TlsClientCaOption = None,
) -> None:
    """Check the keys, clock, chain, hub, TLS, disk and permissions, and say what to fix."""
    from fedledger_node.admin.doctor import Doctor
    from fedledger_node.storage.directory import NodeDirectory
    from fedledger_registry.http.settings import ServerConfig

    findings = Doctor(
        NodeDirectory(data_directory),
        hub_consortium_file,
        password_file,
        ServerConfig(certificate=tls_certificate, key=tls_key, client_ca=tls_client_ca),
        client_config,
        host_names or (),
        min_free_bytes=min_free_mib << 20,
    ).run_checks()
    is_healthy = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_result({"ok": is_healthy, "findings": findings}, as_json)
    else:
        for finding in findings:
            line = f"{finding.status:8} {finding.check:12} {finding.detail} {finding.remedy}"
            print(escape_unprintable(line.rstrip()))
    if not is_healthy:
        raise typer.Exit(1)
