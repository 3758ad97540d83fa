"""`fedledger model`. The commands for local versions are in `fedledger.cli.local`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli import local
from fedledger.cli.options import (
    AgreementArgument,
    BeforeOption,
    LimitOption,
    ModelArgument,
    VersionArgument,
    parse_settings,
)
from fedledger.cli.remote import remote_command
from fedledger.output import print_result, print_table

if TYPE_CHECKING:
    from fedledger.client import Client
    from fedledger.comparison import PlanResult
    from fedledger_node.schemas.rounds import RoundRequest

app = typer.Typer(help="Manage models and their versions.", no_args_is_help=True)
app.add_typer(local.app)


@remote_command(app, "list", ["name", "versions", "champion"])
def list_models(client: Client) -> object:
    """List the models."""
    return client.models.all()


@remote_command(app, "versions", ["number", "status", "round", "author", "held", "digest"])
def list_versions(
    client: Client, model: ModelArgument, limit: LimitOption = 100, before: BeforeOption = None
) -> object:
    """List a model's versions, newest first."""
    return client.models.versions(model, limit, before)


@remote_command(app, "show")
def show_version(client: Client, model: ModelArgument, version: VersionArgument) -> object:
    """Show a version."""
    return client.models.version(model, version)


@remote_command(app, "pull")
def pull_version(
    client: Client,
    model: ModelArgument,
    version: VersionArgument,
    output_file: Annotated[
        Path | None, typer.Option("--out", dir_okay=False, help="Save the model file at this path.")
    ] = None,
    force_download: Annotated[
        bool,
        typer.Option(
            "--again/--no-again", help="Download from the hub even if the node has the file."
        ),
    ] = False,
) -> object:
    """Download a version's file, and verify it against the digest on the chain."""
    from fedledger_registry.storage.files import write_atomically

    if force_download:
        client.models.pull(model, version)
    content = client.models.download(model, version)
    if output_file:
        write_atomically(output_file, content)
    return client.models.version(model, version)


@remote_command(app, "push")
def push_version(client: Client, model: ModelArgument, version: VersionArgument) -> object:
    """Upload a version to the hub again, for the members that may pull it."""
    return client.models.push(model, version)


@remote_command(app, "promote")
def promote_version(client: Client, model: ModelArgument, version: VersionArgument) -> object:
    """Vote to make a version the champion."""
    return client.models.promote(model, version)


@remote_command(app, "roll-back")
def roll_back_champion(
    client: Client,
    model: ModelArgument,
    target_version: Annotated[
        int, typer.Option("--to", help="Restore this former champion. 0 leaves no champion.")
    ],
) -> object:
    """Vote to restore a former champion for the whole consortium."""
    return client.models.roll_back(model, target_version)


@remote_command(app, "revoke")
def revoke_version(client: Client, model: ModelArgument, version: VersionArgument) -> object:
    """Vote to revoke a version permanently. The author of a local version decides alone."""
    return client.models.revoke(model, version)


@remote_command(app, "champion")
def show_champion(
    client: Client,
    model: ModelArgument,
    at_time: Annotated[
        str | None,
        typer.Option(
            "--at",
            metavar="TIME",
            help="Show the champion at this ISO 8601 time, in UTC unless it has an offset.",
        ),
    ] = None,
) -> object:
    """Show the champion, now or at a past time."""
    return client.models.champion(model, at_time)


@remote_command(app, "decisions", ["time", "action", "champion", "voters", "agreement"])
def list_champion_changes(client: Client, model: ModelArgument) -> object:
    """List every change of champion, and who voted for it."""
    return client.models.decisions(model)


@remote_command(app, "evidence")
def export_evidence(
    client: Client,
    model: ModelArgument,
    output_file: Annotated[
        Path, typer.Option("--out", dir_okay=False, help="Write the evidence to this file.")
    ],
    version: Annotated[
        int | None,
        typer.Option(
            "--version", help="Export the evidence for this version. The default is the champion."
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            "--seconds", help="Wait at most this long for the other members' attestations."
        ),
    ] = 60,
) -> object:
    """Export evidence that an auditor can check with `fedledger verify`."""
    from fedledger_registry.storage.files import write_atomically

    write_atomically(output_file, client.models.evidence(model, version, timeout))
    return {"evidence_file": str(output_file), "consortium": client.members.me().consortium}


@remote_command(app, "compare")
def compare_plans(
    client: Client,
    context: typer.Context,
    agreement_id: AgreementArgument,
    plans: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PLAN",
            help="A family, optionally with settings, as in svm:gamma=2,mode=averaged. The "
            "default is each family that the agreement allows.",
        ),
    ] = None,
    plot_file: Annotated[
        Path | None,
        typer.Option("--plot", dir_okay=False, help="Write plots of the results to this SVG file."),
    ] = None,
) -> None:
    """Run each plan as a round, and compare the versions on this bank's held-back rows."""
    from fedledger import comparison
    from fedledger.progress import add_round_progress_bar, create_progress
    from fedledger_registry.errors import ConflictError
    from fedledger_registry.storage.files import write_atomically

    if plot_file and plot_file.suffix.lower() != ".svg":
        raise typer.BadParameter("The plots are SVG, so end the name in .svg.", param_hint="--plot")
    agreement = client.agreements.get(agreement_id)
    if agreement.policy is None or agreement.status != "in_force":
        raise ConflictError(
            f"Agreement {agreement_id} is not in force.", "Name an agreement that is in force."
        )
    if not (agreement.hold_back or agreement.test_dataset):
        raise ConflictError(
            f"This bank holds back no rows under agreement {agreement_id}, so it has no test set.",
            "Sign the agreement with --hold-back or --test-dataset.",
        )
    plans = plans or [family for family in agreement.policy.families if family != "ensemble"]
    default_mode = "joint" if "joint" in agreement.policy.modes else "averaged"
    requests = [_parse_plan(agreement_id, plan, default_mode) for plan in plans]
    with create_progress() as progress:
        results = comparison.compare(
            client, requests, lambda name: add_round_progress_bar(progress, name)
        )

    # The results are printed here, not returned, because a failed plan raises afterwards.
    if context.params["as_json"]:
        print_result(results, as_json=True)
    else:
        _print_comparison(results)
    if plot_file:
        write_atomically(plot_file, comparison.plots(results))
    if errors := [f"{result.name}: {result.error}" for result in results if result.error]:
        raise ConflictError("\n".join([f"{len(errors)} of {len(plans)} plans failed.", *errors]))


def _parse_plan(agreement_id: int, plan: str, default_mode: str) -> RoundRequest:
    """Parse `plan`, of the form `FAMILY[:KEY=VALUE,...]`, into a round request."""
    from fedledger_node.schemas.rounds import RoundRequest

    family, _, settings_text = plan.partition(":")
    settings = parse_settings(settings_text.split(",") if settings_text else None, "PLAN")
    aggregation = settings.pop("aggregation", None)
    return RoundRequest(
        agreement=agreement_id,
        family=family,
        mode=str(settings.pop("mode", "averaged" if aggregation else default_mode)),
        aggregation=None if aggregation is None else str(aggregation),
        parameters=settings,
    )


def _print_comparison(results: list[PlanResult]) -> None:
    from fedledger.comparison import format_metric

    if not results:
        return
    print_table(
        ["plan", "version", *results[0].get_metrics()],
        (
            [
                result.name,
                result.version,
                *(
                    None if value is None else format_metric(value)
                    for value in result.get_metrics().values()
                ),
            ]
            for result in results
        ),
    )
    if qualities := [(result.name, result.quality) for result in results if result.quality]:
        print(f"\nWith the bank's budget of {qualities[0][1].alerts_per_day:,} alerts a day:")
        print_table(
            ["plan", "frauds caught", "frauds missed", "false alerts", "legitimate passed"],
            ([name, *quality.confusion.model_dump().values()] for name, quality in qualities),
        )
