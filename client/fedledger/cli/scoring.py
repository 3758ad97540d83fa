"""`fedledger scoring`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.options import LimitOption, ModelArgument, drop_unset
from fedledger.cli.remote import remote_command

if TYPE_CHECKING:
    from fedledger.client import Client

app = typer.Typer(
    help="Manage online scoring: settings, decisions and labels.", no_args_is_help=True
)

_DECISION_COLUMNS = ["id", "time", "model", "version", "score", "decision", "shadow_score", "fraud"]

TransactionOption = Annotated[
    str | None,
    typer.Option(
        "--transaction", help="Select the transaction with this value in the task's id column."
    ),
]


@remote_command(app, "show")
def show_settings(client: Client, model: ModelArgument) -> object:
    """Show a model's threshold, calibration, shadow version and data set."""
    return client.scoring.settings(model)


@remote_command(app, "set")
def update_settings(
    client: Client,
    model: ModelArgument,
    threshold: Annotated[
        float | None, typer.Option("--threshold", help="Raise an alert at or above this score.")
    ] = None,
    shadow_version: Annotated[
        int | None, typer.Option("--shadow", help="Also score with this version, only for the log.")
    ] = None,
    dataset: Annotated[
        str | None,
        typer.Option("--dataset", help="Take the history rows and the mapping from this data set."),
    ] = None,
    retention_days: Annotated[
        int | None, typer.Option("--keep-days", help="Keep logged decisions for this many days.")
    ] = None,
    calibration_file: Annotated[
        Path | None,
        typer.Option(
            "--calibration",
            help="Read the calibration from this JSON file, with the keys version, scores and "
            "probabilities.",
        ),
    ] = None,
    cleared_settings: Annotated[
        list[str] | None,
        typer.Option("--clear", help="Unset this setting: shadow, dataset or calibration."),
    ] = None,
) -> object:
    """Change the given scoring settings, and keep the others."""
    from fedledger_node.schemas.scoring import Calibration

    calibration = calibration_file and Calibration.model_validate_json(
        calibration_file.read_bytes()
    )
    changes = drop_unset(
        {
            "threshold": threshold,
            "shadow": shadow_version,
            "dataset": dataset,
            "calibration": calibration,
            "keep_days": retention_days,
        }
    )
    return client.scoring.configure(model, **dict.fromkeys(cleared_settings or []) | changes)


@remote_command(app, "decisions", _DECISION_COLUMNS)
def list_decisions(
    client: Client,
    model: Annotated[
        str | None, typer.Option("--model", help="List only this model's decisions.")
    ] = None,
    transaction: TransactionOption = None,
    limit: LimitOption = 20,
) -> object:
    """List logged decisions, newest first."""
    return client.scoring.decisions(model, transaction=transaction, limit=limit, newest=True)


@remote_command(app, "explain")
def explain_decision(
    client: Client,
    decision_id: Annotated[
        int, typer.Argument(metavar="DECISION", help="The decision's id in the log.")
    ],
    attribution_count: Annotated[
        int, typer.Option("--reasons", help="Show this many of the top feature attributions.")
    ] = 5,
) -> object:
    """Show which version made a decision, and which features contributed most."""
    return client.scoring.explain(decision_id, attribution_count)


@remote_command(app, "label")
def label_transaction(
    client: Client,
    is_fraud: Annotated[
        bool,
        typer.Option(
            "--fraud/--genuine",
            show_default=False,
            help="Label the transaction as fraud or as legitimate.",
        ),
    ],
    decision_id: Annotated[
        int | None,
        typer.Option("--decision", help="Select the transaction of the decision with this id."),
    ] = None,
    transaction: TransactionOption = None,
) -> object:
    """Record the true label of a scored transaction."""
    from fedledger_registry.errors import NotFoundError

    result = client.scoring.label(
        [{"decision": decision_id, "transaction": transaction, "fraud": is_fraud}]
    )
    if result.unmatched:
        raise NotFoundError("The log has no such decision or transaction.")
    return result
