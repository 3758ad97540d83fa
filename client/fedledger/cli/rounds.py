"""`fedledger round`."""

from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.options import (
    DEFAULT_FAMILY,
    DEFAULT_MODE,
    AggregationOption,
    AgreementArgument,
    BeforeOption,
    FamilyOption,
    LimitOption,
    SettingsOption,
    parse_settings,
)
from fedledger.cli.remote import remote_command

if TYPE_CHECKING:
    from fedledger.client import Client

app = typer.Typer(help="Train a model together.", no_args_is_help=True)

RoundArgument = Annotated[int, typer.Argument(metavar="ROUND", help="The round's id.")]
ModeOption = Annotated[str, typer.Option("--mode", help="Train in joint or averaged mode.")]
EvaluateOption = Annotated[
    bool,
    typer.Option(
        "--evaluate/--no-evaluate", help="Also evaluate the version over all banks' held-back rows."
    ),
]
BudgetOption = Annotated[
    float | None,
    typer.Option(
        "--budget", help="Spend this fraction, up to 1, of the agreement's privacy budget."
    ),
]


@remote_command(app, "propose")
def propose_round(
    client: Client,
    agreement_id: AgreementArgument,
    family: FamilyOption = DEFAULT_FAMILY,
    mode: ModeOption = DEFAULT_MODE,
    aggregation: AggregationOption = None,
    settings: SettingsOption = None,
    start_version: Annotated[
        int | None,
        typer.Option("--start", help="In averaged mode, continue training from this version."),
    ] = None,
    version_count: Annotated[
        int,
        typer.Option(
            "--versions",
            min=1,
            help="In averaged mode, publish this many versions, each continuing the previous.",
        ),
    ] = 1,
    member_versions: Annotated[
        list[int] | None,
        typer.Option("--member", help="With --family ensemble, include this version."),
    ] = None,
    evaluate: EvaluateOption = False,
    budget_fraction: BudgetOption = None,
    join_timeout: Annotated[
        int, typer.Option("--join-seconds", help="Give the banks this long to join.")
    ] = 120,
    round_timeout: Annotated[
        int, typer.Option("--seconds", help="Give the whole round this long to finish.")
    ] = 3600,
    wait: Annotated[
        bool, typer.Option("--wait/--no-wait", help="Show the round's progress until it ends.")
    ] = True,
) -> object:
    """Start a round under an agreement."""
    from fedledger.progress import add_round_progress_bar, create_progress
    from fedledger_node.schemas.rounds import RoundRequest

    if version_count > 1 and not wait:
        message = "With --versions above 1, each round must wait for the previous one."
        raise typer.BadParameter(message, param_hint="--no-wait")
    request = RoundRequest(
        agreement=agreement_id,
        family=family,
        mode=mode,
        parameters=parse_settings(settings),
        aggregation=aggregation,
        start=start_version,
        members=tuple(member_versions or ()),
        evaluate=evaluate,
        budget=budget_fraction,
        join_seconds=join_timeout,
        seconds=round_timeout,
    )
    if not wait:
        return client.rounds.propose(request)
    with create_progress() as progress:
        on_progress = add_round_progress_bar(progress, "Training")
        return client.rounds.series(request, version_count, on_progress)[-1]


@remote_command(app, "follow")
def follow_round(client: Client, round_id: RoundArgument) -> object:
    """Show a round's progress until it ends. The command fails if the round aborts."""
    from fedledger.progress import add_round_progress_bar, create_progress

    with create_progress() as progress:
        return client.rounds.follow(round_id, add_round_progress_bar(progress, f"Round {round_id}"))


@remote_command(app, "list", ["id", "model", "status", "proposer", "version", "cause"])
def list_rounds(client: Client, limit: LimitOption = 100, before: BeforeOption = None) -> object:
    """List the rounds, newest first."""
    return client.rounds.newest(limit, before)


@remote_command(app, "show")
def show_round(client: Client, round_id: RoundArgument) -> object:
    """Show a round."""
    return client.rounds.get(round_id)
