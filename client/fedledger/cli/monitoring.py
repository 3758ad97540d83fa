"""`fedledger monitor` and `fedledger schedule`."""

from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.options import (
    DEFAULT_FAMILY,
    DEFAULT_MODE,
    AggregationOption,
    AgreementArgument,
    FamilyOption,
    ModelArgument,
    SettingsOption,
    parse_settings,
)
from fedledger.cli.remote import remote_command
from fedledger.cli.rounds import BudgetOption, EvaluateOption, ModeOption

if TYPE_CHECKING:
    from fedledger.client import Client

app = typer.Typer(help="Monitor a served model.", no_args_is_help=True)
schedule_app = typer.Typer(help="Propose rounds at fixed intervals.", no_args_is_help=True)

_DAY_COUNT_COLUMNS = ["day", "decisions", "alerts", "labelled", "frauds", "caught", "mature"]

DaysOption = Annotated[int, typer.Option("--days", help="Cover this many of the most recent days.")]


@remote_command(app, "drift", ["name", "psi", "level"])
def show_drift(client: Client, model: ModelArgument, day_count: DaysOption = 7) -> object:
    """Show the drift of the score and of each feature from the bank's held-back rows."""
    drift = client.monitoring.drift(model, day_count)
    return [drift.score, *drift.features] if drift.score else []


@remote_command(
    app, "days", [*_DAY_COUNT_COLUMNS, "precision", "recall", "average_precision", "future_dated"]
)
def list_daily_metrics(client: Client, model: ModelArgument, day_count: DaysOption = 30) -> object:
    """List each day's alerts, and its metrics from the labels received so far."""
    return client.monitoring.days(model, day_count)


@remote_command(app, "metrics")
def show_prometheus_metrics(client: Client) -> object:
    """Print the node's Prometheus metrics."""
    return client.monitoring.metrics()


@remote_command(schedule_app, "add")
def add_schedule(
    client: Client,
    agreement_id: AgreementArgument,
    interval_hours: Annotated[
        float,
        typer.Option(
            "--every-hours",
            min=0,
            max=366 * 24,
            help="Propose a round at this interval. 168 is a week.",
        ),
    ],
    first_run_time: Annotated[
        str | None,
        typer.Option(
            "--first",
            metavar="TIME",
            help="Start at this ISO 8601 time, which needs an offset. The default is now.",
        ),
    ] = None,
    family: FamilyOption = DEFAULT_FAMILY,
    mode: ModeOption = DEFAULT_MODE,
    aggregation: AggregationOption = None,
    settings: SettingsOption = None,
    evaluate: EvaluateOption = False,
    budget_fraction: BudgetOption = None,
    only_new_rows: Annotated[
        bool,
        typer.Option(
            "--only-new-rows/--no-only-new-rows",
            help="Skip a run if the bank's data set is unchanged since the last round.",
        ),
    ] = True,
) -> object:
    """Make the node propose a round under an agreement periodically."""
    from fedledger_node.schemas.monitoring import ScheduleRequest
    from fedledger_node.schemas.rounds import RoundRequest

    round_request = RoundRequest(
        agreement=agreement_id,
        family=family,
        mode=mode,
        parameters=parse_settings(settings),
        aggregation=aggregation,
        evaluate=evaluate,
        budget=budget_fraction,
    )
    request = ScheduleRequest.model_validate(
        {
            "round": round_request,
            "every_seconds": round(interval_hours * 3600, 0),
            "first": first_run_time,
            "only_new_rows": only_new_rows,
        }
    )
    return client.schedules.add(request)


@remote_command(schedule_app, "list", ["id", "person", "next", "last_round", "outcome"])
def list_schedules(client: Client) -> object:
    """List the schedules, with the result of each one's last run."""
    return client.schedules.all()


@remote_command(schedule_app, "remove")
def remove_schedule(
    client: Client,
    schedule_id: Annotated[int, typer.Argument(metavar="SCHEDULE", help="The schedule's id.")],
) -> object:
    """Remove a schedule. A round that it has already proposed continues."""
    return client.schedules.remove(schedule_id)
