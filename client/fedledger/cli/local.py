"""The `fedledger model` commands for a bank's local versions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedledger.cli.options import (
    DEFAULT_FAMILY,
    DEFAULT_MODE,
    FamilyOption,
    ModelArgument,
    SettingsOption,
    TaskFileOption,
    VersionArgument,
    parse_settings,
    read_task_text,
    with_option_group,
)
from fedledger.cli.remote import remote_command

if TYPE_CHECKING:
    from fedledger.client import Client

app = typer.Typer()

DatasetOption = Annotated[str, typer.Option("--dataset", help="Train on this data set.")]


def _collect_task_source(
    task_file: TaskFileOption = None,
    agreement_id: Annotated[
        int | None,
        typer.Option("--agreement", help="Use this agreement's task, instead of --task."),
    ] = None,
) -> dict[str, Any]:
    """Return the field of `TaskRequest` that specifies the task."""
    if (task_file is None) == (agreement_id is None):
        raise typer.BadParameter("Give either --task or --agreement.")
    if task_file is None:
        return {"agreement": agreement_id}
    return {"task": read_task_text(task_file)}


@remote_command(app, "train")
@with_option_group("task_source", _collect_task_source)
def train_local_version(
    client: Client,
    task_source: dict[str, Any],
    model: ModelArgument,
    dataset: DatasetOption,
    family: FamilyOption = DEFAULT_FAMILY,
    mode: Annotated[
        str, typer.Option("--mode", help="Use the trainer of this mode: joint or averaged.")
    ] = DEFAULT_MODE,
    settings: SettingsOption = None,
    search_count: Annotated[
        int,
        typer.Option(
            "--search", help="Try this many hyperparameter sets, validating each on the later rows."
        ),
    ] = 0,
) -> object:
    """Train on this bank's rows alone, and register the version."""
    from fedledger_node.schemas.local import LocalRequest

    request = LocalRequest(
        dataset=dataset,
        family=family,
        mode=mode,
        parameters=parse_settings(settings),
        search=search_count,
        **task_source,
    )
    return client.local.train(model, request)


@remote_command(app, "import")
@with_option_group("task_source", _collect_task_source)
def import_xgboost_model(
    client: Client,
    task_source: dict[str, Any],
    model: ModelArgument,
    xgboost_file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", exists=True, dir_okay=False, help="The XGBoost model: JSON or UBJSON."
        ),
    ],
) -> object:
    """Register an existing XGBoost model as a local version."""
    return client.local.import_xgboost(model, xgboost_file, **task_source)


@remote_command(app, "register")
def register_model_file(
    client: Client,
    model: ModelArgument,
    model_file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", exists=True, dir_okay=False, help="The Fedledger model file."
        ),
    ],
) -> object:
    """Register an existing Fedledger model file as a local version."""
    return client.local.register(model, model_file.read_bytes())


@remote_command(app, "share")
def share_hyperparameters(client: Client, model: ModelArgument, version: VersionArgument) -> object:
    """Publish the hyperparameters of one of this bank's versions, for other members to try."""
    return client.local.share(model, version)


@remote_command(app, "try")
@with_option_group("task_source", _collect_task_source)
def try_shared_hyperparameters(
    client: Client,
    task_source: dict[str, Any],
    model: ModelArgument,
    version: VersionArgument,
    dataset: DatasetOption,
) -> object:
    """Retrain with another member's hyperparameters, and report whether they helped."""
    from fedledger_node.schemas.local import TrialRequest

    return client.local.try_shared(model, version, TrialRequest(dataset=dataset, **task_source))


@remote_command(app, "trial")
def show_trial(client: Client, model: ModelArgument, version: VersionArgument) -> object:
    """Show how another member's hyperparameters performed at this bank."""
    return client.local.trial(model, version)
