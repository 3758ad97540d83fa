"""`fedledger deploy validator` and `deploy besu`: generating the files of a Besu network."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command("deploy validator")
def create_validator(
    key_file: Annotated[
        Path,
        typer.Argument(
            metavar="KEY_FILE", help="The private key. It is created if missing.", dir_okay=False
        ),
    ],
    name: Annotated[str, typer.Option("--name", help="The bank's name.")],
    ip: Annotated[str, typer.Option("--ip", help="The IP address that the other validators see.")],
    port: Annotated[int, typer.Option("--port", help="The peer-to-peer port.")] = 30303,
) -> None:
    """Create a Besu validator's key, and print the public card that `deploy besu` takes."""
    from fedledger_deploy.network.besu import Validator

    print(Validator.from_key_file(key_file, name, ip, port).model_dump_json())


@app.command("deploy besu")
def write_besu_network(
    validator_cards: Annotated[
        list[Path],
        typer.Argument(
            metavar="VALIDATORS", help="The validators' cards.", exists=True, dir_okay=False
        ),
    ],
    chain_id: Annotated[
        int,
        typer.Option(
            "--chain-id", min=1, max=2**31 - 1, help="An id that none of your other chains has."
        ),
    ],
    block_seconds: Annotated[
        int, typer.Option("--block-seconds", min=1, max=60, help="The interval between blocks.")
    ] = 2,
    output_directory: Annotated[
        Path, typer.Option("--out", file_okay=False, help="A new or empty directory.")
    ] = Path("network"),
) -> None:
    """Write the genesis and configuration of a Besu QBFT network."""
    from fedledger_deploy.network.besu import Validator, write_network

    cards = [Validator.load(path) for path in validator_cards]
    digest = write_network(output_directory, cards, chain_id, block_seconds)
    print(f"Wrote {output_directory}. The SHA-256 of its genesis must be the same at every bank:")
    print(digest)
