"""`fedledger data`: commands on local files, and commands on a node's data sets."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.options import JsonOption, MappingOption, build_file_option, read_task_text
from fedledger.cli.remote import remote_command
from fedledger.output import escape_unprintable, print_table

if TYPE_CHECKING:
    from fedledger.client import Client
    from fedledger_node.data.mapping import Mapping

app = typer.Typer(help="Inspect, sign, mask and register a bank's data.", no_args_is_help=True)

_MAX_FRAUD_RATE_ROWS = 8

DataFilesArgument = Annotated[
    list[Path], typer.Argument(metavar="FILES", help="The CSV, Parquet, JSON Lines or xlsx files.")
]
UploadFilesArgument = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILES", exists=True, help="The files, or a directory of Parquet parts."
    ),
]
DatasetArgument = Annotated[str, typer.Argument(metavar="NAME", help="The data set's name.")]
UploadMappingOption = Annotated[
    Path | None,
    build_file_option(
        "--mapping",
        "Map the files' columns to the task's with this TOML file. By default, the data set's "
        "previous mapping applies.",
    ),
]
NewKeyOption = Annotated[
    bool, typer.Option("--new-key", help="Generate the key first, and save it at --key.")
]


@app.command("inspect")
def inspect_files(
    files: DataFilesArgument,
    label_column: Annotated[
        str, typer.Option("--label", help="Read from this column whether a row is fraud.")
    ],
    time_column: Annotated[
        str | None,
        typer.Option(
            "--time", help="Read each row's time from this column of timestamps or seconds."
        ),
    ] = None,
    card_column: Annotated[
        str | None,
        typer.Option(
            "--card",
            help="Read the card from this column. With --time, this adds card history features.",
        ),
    ] = None,
    output_file: Annotated[
        Path | None, typer.Option("--out", help="Write the drafted task to this file.")
    ] = None,
    mapping_file: MappingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Profile the columns of the files, and draft a task."""
    from fedledger_node.data.profile import profile_table
    from fedledger_node.data.reading import read_table
    from fedledger_node.features.prepare import prepare
    from fedledger_node.features.task_inference import draft_task
    from fedledger_registry.storage.files import write_atomically

    if output_file:
        _reject_existing_file(output_file)
    table = read_table(files, _load_mapping(mapping_file))
    profile = profile_table(table, label_column, time_column, card_column)
    task, notes = draft_task(profile)
    prepare(task, table)  # A draft that cannot read its own data must fail here, not in a round.
    if output_file:
        write_atomically(output_file, task.to_toml().encode())
    feature_names = [feature.name for feature in task.features]
    if as_json:
        typer.echo(json.dumps(asdict(profile) | {"features": feature_names}))
        return

    fraud_rate = profile.frauds / max(profile.rows - profile.unlabelled, 1)
    _print_line(
        f"{profile.rows:,} rows: {profile.frauds:,} frauds ({fraud_rate:.2%}), "
        f"{profile.unlabelled:,} without a label."
    )
    usage_by_column = {note.column: note.reason for note in notes}
    _print_spaced_table(
        ["Column", "Type", "Missing", "Distinct", "Use"],
        (
            (
                column.name,
                column.kind,
                f"{column.missing:,}",
                f"{column.distinct:,}",
                usage_by_column.get(column.name, "feature"),
            )
            for column in profile.columns
        ),
    )
    for column in profile.columns:
        if rates := column.fraud_rates[:_MAX_FRAUD_RATE_ROWS]:
            _print_spaced_table(
                [f"{column.name} ({len(rates)} of {len(column.fraud_rates)})", "Rows", "Fraud"],
                (
                    (category, f"{row_count:,}", f"{rate:.2%}")
                    for category, row_count, rate in rates
                ),
            )
    _print_line(f"\nFeatures: {', '.join(feature_names)}")
    if output_file:
        _print_line(f"Wrote {output_file}. It holds the category key; share it with members only.")
    else:
        _print_line("--out saves the task.")


@app.command("sign")
def sign_files(
    files: DataFilesArgument,
    key_file: Annotated[
        Path,
        typer.Option("--key", help="Sign with the source system's Ed25519 key in this PEM file."),
    ],
    generate_key: NewKeyOption = False,
) -> None:
    """Sign exported files, so that a node can verify that they are unaltered."""
    from fedledger_node.data import signatures

    for path in files:
        signatures.compute_file_digest(path)  # Fails on a missing file before a key is generated.
    if generate_key:
        private_key = signatures.create_source_key(key_file)
    else:
        private_key = signatures.load_source_key(key_file)
    for path in files:
        signature = signatures.sign_file(path, private_key)
        _print_line(f"Wrote {signatures.get_signature_path(path)}.")
    _print_line(f"Source key, for the node's settings: {signature.source_key}")


@app.command("mask")
def mask_files(
    files: DataFilesArgument,
    recipe_file: Annotated[
        Path, typer.Option("--recipe", help="Apply the masking steps in this TOML file.")
    ],
    output_file: Annotated[
        Path, typer.Option("--out", help="Write the masked rows to this .csv or .parquet file.")
    ],
    key_file: Annotated[
        Path | None,
        typer.Option("--key", help="Use the key in this file for tokens, encryption and noise."),
    ] = None,
    generate_key: NewKeyOption = False,
    mapping_file: MappingOption = None,
) -> None:
    """Write a copy of the files with fields removed, encrypted, coarsened or replaced."""
    import secrets

    from fedledger_node.data.formats import write_table
    from fedledger_node.data.profile import detect_personal_data
    from fedledger_node.data.reading import read_table
    from fedledger_node.features.pseudonymization import (
        PseudonymizationRecipe,
        load_key,
        pseudonymize_table,
    )
    from fedledger_registry.storage.files import write_atomically

    recipe = PseudonymizationRecipe.load(recipe_file)
    mapping = _load_mapping(mapping_file)
    if (recipe.needs_key or generate_key) and key_file is None:
        message = "The recipe needs a key file. --new-key generates one at that path."
        raise typer.BadParameter(message, param_hint="--key")
    _reject_existing_file(output_file)
    key = None
    if key_file and generate_key:
        _reject_existing_file(key_file)
        key = secrets.token_hex(32)
    elif key_file:
        key = load_key(key_file)
    table = read_table(files, mapping)
    masked_table = pseudonymize_table(recipe, table, key, mapping)
    if key_file and generate_key:
        write_atomically(key_file, f"{key}\n".encode())
    write_table(masked_table, output_file)
    _print_line(f"Wrote {masked_table.height:,} rows to {output_file}.")
    for column in masked_table:
        is_unchanged = column.name in table.columns and column.equals(table[column.name])
        if is_unchanged and (kind := detect_personal_data(column.name, column)):
            _print_line(f"'{column.name}' is not masked, and looks like personal data ({kind}).")


@app.command("preview")
def preview_disclosure(
    files: DataFilesArgument,
    task_file: Annotated[Path, typer.Option("--task", help="Read the task from this TOML file.")],
    agreement_file: Annotated[
        Path | None,
        typer.Option(
            "--agreement", help="Read the terms from this saved output of `agreement show --json`."
        ),
    ] = None,
    mapping_file: MappingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what would leave the bank under a task and an agreement. Nothing is sent."""
    from fedledger_node.data.reading import read_table
    from fedledger_node.features.preview import build_preview
    from fedledger_node.features.task import Task
    from fedledger_node.schemas.agreements import SavedAgreementPolicy

    policy = SavedAgreementPolicy.load(agreement_file).policy if agreement_file else None
    report = build_preview(
        Task.load(task_file), read_table(files, _load_mapping(mapping_file)), policy
    )
    if as_json:
        typer.echo(json.dumps(asdict(report)))
        return
    _print_line(
        f"{report.training_rows:,} of {report.rows:,} rows would train: {report.frauds:,} frauds."
    )
    _print_line(f"No row leaves. Never read: {', '.join(report.unread) or 'none'}.")
    _print_line(f"Used only inside the bank: {', '.join(report.local) or 'none'}.")
    _print_spaced_table(["Feature", "The totals and the model show"], report.features.items())
    _print_spaced_table(
        ["Recipient", "Receives" if policy else "Receives, under the default terms"],
        report.recipients.items(),
    )
    for warning in report.warnings:
        _print_line(f"\nWarning: {warning}")


@remote_command(app, "register")
def register_dataset(
    client: Client,
    dataset: DatasetArgument,
    files: UploadFilesArgument,
    mapping_file: UploadMappingOption = None,
) -> object:
    """Upload files to the node, as the newest snapshot of a data set."""
    return client.datasets.register(dataset, files, _read_mapping_text(mapping_file))


@remote_command(app, "labels")
def add_labels(
    client: Client,
    dataset: DatasetArgument,
    files: UploadFilesArgument,
    task_file: Annotated[
        Path,
        build_file_option("--task", "Read the id and label columns' names from this task file."),
    ],
    mapping_file: UploadMappingOption = None,
) -> object:
    """Add labels that arrived after a data set's transactions."""
    return client.datasets.add_labels(
        dataset, files, read_task_text(task_file), _read_mapping_text(mapping_file)
    )


@remote_command(app, "list", ["name", "rows", "files", "signed", "created"])
def list_datasets(client: Client) -> object:
    """List the node's data sets."""
    return client.datasets.all()


def _load_mapping(mapping_file: Path | None) -> Mapping:
    from fedledger_node.data.mapping import Mapping

    return Mapping.load(mapping_file) if mapping_file else Mapping()


def _read_mapping_text(mapping_file: Path | None) -> str | None:
    return _load_mapping(mapping_file).to_toml() if mapping_file else None


def _reject_existing_file(path: Path) -> None:
    from fedledger_registry.errors import InvalidInputError

    if path.exists():
        raise InvalidInputError(f"{path} exists already.", "Remove it, or choose another name.")


def _print_line(text: str) -> None:
    typer.echo(escape_unprintable(text))


def _print_spaced_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    print_table(header, rows)
