"""`fedledger chain`, `key` and `deploy`: the steps that produce a consortium file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.network import ParentOption, add_client_options, add_server_options
from fedledger.cli.options import PasswordFileOption, build_file_option, read_password
from fedledger_node.storage.directory import NodeDirectory

if TYPE_CHECKING:
    from fedledger_registry.http.settings import ClientConfig, ServerConfig
    from fedledger_registry.identity import KeySigner

app = typer.Typer()

_DEFAULT_CONSORTIUM_FILE = NodeDirectory(Path()).consortium_file


@app.command("chain")
@add_server_options(8545)
def serve_chain(
    server_config: ServerConfig,
    data_directory: Annotated[
        Path, typer.Option("--dir", help="The directory for the journal and the token.")
    ],
    max_ledgers: Annotated[
        int, typer.Option("--ledgers", min=1, help="The maximum number of consortia on the chain.")
    ] = 1,
    parent: ParentOption = None,
) -> None:
    """Run the embedded chain. Clients need the token in DIR/token."""
    from fedledger_deploy.chain.gateway import run_chain

    run_chain(data_directory, server_config, max_ledgers=max_ledgers, parent=parent)


@app.command("key")
def create_keys(
    keystore: Annotated[
        Path,
        typer.Argument(
            metavar="KEYSTORE", help="The keystore. It is created if missing.", dir_okay=False
        ),
    ],
    name: Annotated[str, typer.Option("--name", help="The member's name, which never changes.")],
    password_file: PasswordFileOption = None,
    signer_address: Annotated[
        str | None,
        typer.Option(
            "--signer-address", help="Use the signing key with this address in an external signer."
        ),
    ] = None,
    import_key_file: Annotated[
        Path | None,
        build_file_option(
            "--import-key-file", "Use the signing key in this Web3 Secret Storage v3 keystore."
        ),
    ] = None,
    import_password_file: Annotated[
        Path | None,
        build_file_option(
            "--import-password-file", "The password of --import-key-file. Default: a prompt."
        ),
    ] = None,
) -> None:
    """Create a member's or a hub's keys, and print the public card that `deploy` takes."""
    from pydantic import ValidationError

    from fedledger_registry.errors import ConflictError, InvalidInputError
    from fedledger_registry.identity import Identity, KeySigner, load_identity, save_identity
    from fedledger_registry.identity.keystore import AbsentSigner

    if signer_address and import_key_file:
        raise typer.BadParameter("Give --signer-address or --import-key-file, not both.")
    if import_password_file and not import_key_file:
        raise typer.BadParameter("--import-password-file needs --import-key-file.")
    external_signer = AbsentSigner(signer_address.lower()) if signer_address else None
    imported_signer = None
    if import_key_file and import_password_file:
        imported_signer = load_key_file(import_key_file, import_password_file)
    elif import_key_file:
        prompt = f"Password of {import_key_file}"
        import_password = typer.prompt(prompt, hide_input=True, err=True)
        imported_signer = KeySigner.load(import_key_file, import_password)
    identity = Identity(external_signer or imported_signer or KeySigner())
    try:
        identity.to_public(name)
    except ValidationError as error:
        raise InvalidInputError.from_validation_error("The card", error) from None
    password = read_password(password_file, confirm=not keystore.exists())
    if keystore.exists():
        identity = load_identity(keystore, password, external_signer)
        if imported_signer and imported_signer.address != identity.address:
            raise ConflictError(
                f"{keystore} already holds the signing key {identity.address}.",
                "Import the key into a new keystore.",
            )
    else:
        save_identity(keystore, identity, password)
    print(identity.to_public(name).model_dump_json())


@app.command("deploy")
@add_client_options
def deploy_consortium(
    client_config: ClientConfig,
    rpc_url: Annotated[str, typer.Option("--rpc", help="The chain's URL, as members reach it.")],
    hub_url: Annotated[str, typer.Option("--hub-url", help="The hub's URL, as members reach it.")],
    founder_cards: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FOUNDERS", help="The founders' cards.", exists=True, dir_okay=False
        ),
    ] = None,
    hub_card: Annotated[Path | None, build_file_option("--hub-card", "The hub's card.")] = None,
    evidence_file: Annotated[
        Path | None,
        build_file_option(
            "--succeed",
            "Instead of cards: succeed this ledger, with its active members and its hub.",
            metavar="EVIDENCE",
        ),
    ] = None,
    output_file: Annotated[
        Path, typer.Option("--out", help="The consortium file to write.")
    ] = _DEFAULT_CONSORTIUM_FILE,
    rpc_token_file: Annotated[
        Path | None, build_file_option("--rpc-token-file", "The embedded chain's token.")
    ] = None,
    payer_key_file: Annotated[
        Path | None,
        build_file_option(
            "--payer-key-file",
            "If gas is not free, a funded key: in hex, or a Web3 Secret Storage v3 keystore.",
        ),
    ] = None,
    payer_password_file: Annotated[
        Path | None, build_file_option("--payer-password-file", "The password of --payer-key-file.")
    ] = None,
) -> None:
    """Deploy a consortium on a chain, and write the file that the hub and the nodes start from."""
    from fedledger_deploy.contracts.deployment import deploy, get_successor_parameters
    from fedledger_registry.errors import ConflictError
    from fedledger_registry.identity import PublicIdentity

    if output_file.exists():
        raise ConflictError(
            f"{output_file} exists, and may be a consortium's only file.", "Change --out."
        )
    if evidence_file and not (founder_cards or hub_card):
        cards, hub_address, predecessor = get_successor_parameters(evidence_file.read_bytes())
    elif founder_cards and hub_card and not evidence_file:
        cards = [PublicIdentity.load(path) for path in founder_cards]
        hub_address = PublicIdentity.load(hub_card).address
        predecessor = None
    else:
        raise typer.BadParameter("Give the founders' cards and --hub-card, or else --succeed.")
    consortium = deploy(
        rpc_url,
        cards,
        hub_url,
        hub_address,
        predecessor=predecessor,
        rpc_token=rpc_token_file.read_text().strip() if rpc_token_file else None,
        client_config=client_config,
        payer=load_key_file(payer_key_file, payer_password_file) if payer_key_file else None,
    )
    consortium.save(output_file)
    print(f"Founded the consortium {consortium.id}")
    if predecessor:
        print(f"It continues the consortium {predecessor.id} from the head {predecessor.head}")
    print(f"Give {output_file} to each member and to the hub.")


def load_key_file(key_file: Path, password_file: Path | None) -> KeySigner:
    """Return the key in `key_file`, decrypted with the first line of `password_file`, if given."""
    from fedledger_registry.identity import KeySigner

    # Another tool set this password, so its leading and trailing spaces are kept.
    password = password_file.read_text().partition("\n")[0] if password_file else None
    return KeySigner.load(key_file, password)
