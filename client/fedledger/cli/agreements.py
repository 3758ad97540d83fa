"""`fedledger agreement`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedledger.cli.options import (
    AgreementArgument,
    EpsilonOption,
    ModelArgument,
    TaskFileOption,
    parse_settings,
    read_task_text,
    with_option_group,
)
from fedledger.cli.remote import remote_command

if TYPE_CHECKING:
    from fedledger.client import Client
    from fedledger_node.schemas.agreements import AgreementRequest

app = typer.Typer(help="Manage the terms on which members train together.", no_args_is_help=True)


def _collect_terms(
    task_file: TaskFileOption = None,
    participants: Annotated[
        list[str] | None,
        typer.Option(
            "--participant", help="Include this member. The default is all active members."
        ),
    ] = None,
    families: Annotated[
        list[str] | None,
        typer.Option("--family", help="Allow this model family. The default is boosted_trees."),
    ] = None,
    modes: Annotated[
        list[str] | None,
        typer.Option("--mode", help="Allow this training mode. The default is joint."),
    ] = None,
    aggregations: Annotated[
        list[str] | None,
        typer.Option("--aggregation", help="Allow this robust aggregation rule, or homomorphic."),
    ] = None,
    require_homomorphic: Annotated[
        bool | None,
        typer.Option(
            "--require-homomorphic/--any-aggregation",
            help="Require homomorphic aggregation in every round.",
        ),
    ] = None,
    updates_visible: Annotated[
        bool | None,
        typer.Option(
            "--updates-visible/--updates-hidden",
            help="Allow plans that reveal each bank's update to the others. The default is hidden.",
        ),
    ] = None,
    membership_visible: Annotated[
        bool | None,
        typer.Option(
            "--membership-visible/--membership-hidden",
            help="Allow plans that show whether a known row was trained on. The default is visible "
            "only if the families and modes include such a plan.",
        ),
    ] = None,
    bounds: Annotated[
        list[str] | None,
        typer.Option(
            "--bound", metavar="KEY=MIN:MAX", help="Allow this range for a hyperparameter."
        ),
    ] = None,
    min_noise_multiplier: Annotated[
        float | None,
        typer.Option("--blur", help="Require at least this noise multiplier. The default is 1."),
    ] = None,
    epsilon: EpsilonOption = None,
    delta: Annotated[
        float | None,
        typer.Option("--delta", help="With --epsilon, use this delta. The default is 1e-7."),
    ] = None,
    colluder_count: Annotated[
        int | None,
        typer.Option(
            "--colluders",
            help="With --epsilon, tolerate this many colluding participants. The default is 1.",
        ),
    ] = None,
    rows_per_card: Annotated[
        int | None,
        typer.Option(
            "--rows-per-card",
            help="With --epsilon, protect whole cards, using at most this many rows of each.",
        ),
    ] = None,
    round_quorum: Annotated[
        int | None,
        typer.Option(
            "--round-quorum",
            help="Require this many banks in a round. The default is all participants.",
        ),
    ] = None,
    promotion_quorum: Annotated[
        int | None,
        typer.Option(
            "--promotion-quorum",
            help="Require this many votes to promote a version. The default is a majority.",
        ),
    ] = None,
    max_rounds: Annotated[
        int | None, typer.Option("--max-rounds", help="Allow this many rounds. The default is 100.")
    ] = None,
    max_rounds_on_same_rows: Annotated[
        int | None,
        typer.Option(
            "--max-rounds-on-same-rows",
            help="Let a bank use nearly the same rows in this many rounds, under all agreements.",
        ),
    ] = None,
    pull_audience: Annotated[
        str | None,
        typer.Option(
            "--pull", help="Let participants (the default) or all members download versions."
        ),
    ] = None,
    lifetime_days: Annotated[
        int | None,
        typer.Option(
            "--days",
            min=1,
            max=36_500,
            help="Let the agreement expire after this many days. The default is 365.",
        ),
    ] = None,
) -> dict[str, Any]:
    """Return the options as fields of `AgreementRequest`."""
    ranges = {}
    for name, value in parse_settings(bounds, "--bound").items():
        minimum, _, maximum = str(value).partition(":")
        ranges[name] = {"min": minimum, "max": maximum}
    return {
        "task": read_task_text(task_file) if task_file else None,
        "participants": participants,
        "families": families,
        "modes": modes,
        "aggregations": aggregations,
        "require_homomorphic": require_homomorphic,
        "updates_visible": updates_visible,
        "membership_visible": membership_visible,
        "bounds": ranges,
        "blur": min_noise_multiplier,
        "epsilon": epsilon,
        "delta": delta,
        "colluders": colluder_count,
        "rows_per_card": rows_per_card,
        "round_quorum": round_quorum,
        "promotion_quorum": promotion_quorum,
        "max_rounds": max_rounds,
        "max_rounds_on_same_rows": max_rounds_on_same_rows,
        "pull": pull_audience,
        "expires": datetime.now(UTC) + timedelta(days=lifetime_days) if lifetime_days else None,
    }


def _build_request(terms: dict[str, Any], **extra_fields: object) -> AgreementRequest:
    from fedledger_node.schemas.agreements import AgreementRequest

    if not (terms["task"] or extra_fields.get("amends")):
        raise typer.BadParameter("Name the task file.", param_hint="--task")
    return AgreementRequest.model_validate(terms | extra_fields)


@remote_command(app, "draft")
@with_option_group("terms", _collect_terms)
def draft_agreement(
    client: Client,
    terms: dict[str, Any],
    model: ModelArgument,
    amended_id: Annotated[
        int | None,
        typer.Option("--amends", help="Start from the terms of this agreement, and amend it."),
    ] = None,
    output_file: Annotated[
        Path | None,
        typer.Option(
            "--out", dir_okay=False, help="Save the draft to this file, for `agreement request`."
        ),
    ] = None,
) -> object:
    """Validate and show an agreement, without proposing it."""
    from fedledger_node.schemas.agreements import SavedDraft
    from fedledger_registry.storage.files import write_atomically

    draft = client.agreements.draft(_build_request(terms, model=model, amends=amended_id))
    if output_file:
        write_atomically(output_file, SavedDraft(request=draft.request).to_bytes())
    return f"Digest: {draft.digest}\n\n{draft.difference or draft.text}"


@remote_command(app, "request")
def propose_saved_draft(
    client: Client,
    draft_file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="The file from `agreement draft --out`.",
        ),
    ],
) -> object:
    """Ask the participants to sign a saved draft."""
    from fedledger_node.schemas.agreements import SavedDraft

    return client.agreements.propose(SavedDraft.load(draft_file).request)


@remote_command(app, "propose")
@with_option_group("terms", _collect_terms)
def propose_agreement(client: Client, terms: dict[str, Any], model: ModelArgument) -> object:
    """Draft an agreement and ask the participants to sign it, in one step."""
    return client.agreements.propose(_build_request(terms, model=model))


@remote_command(app, "amend")
@with_option_group("terms", _collect_terms)
def amend_agreement(
    client: Client, terms: dict[str, Any], agreement_id: AgreementArgument
) -> object:
    """Propose an amendment that changes the given terms. All participants must sign again."""
    return client.agreements.propose(_build_request(terms, amends=agreement_id))


@remote_command(app, "list", ["id", "model", "status", "proposer", "awaited", "rounds"])
def list_agreements(client: Client) -> object:
    """List the agreements."""
    return client.agreements.all()


@remote_command(app, "show")
def show_agreement(client: Client, agreement_id: AgreementArgument) -> object:
    """Show an agreement and its signatures."""
    return client.agreements.get(agreement_id)


@remote_command(app, "task")
def show_task(client: Client, agreement_id: AgreementArgument) -> object:
    """Print an agreement's task file."""
    return client.agreements.task(agreement_id)


@remote_command(app, "sign")
def sign_agreement(
    client: Client,
    agreement_id: AgreementArgument,
    dataset: Annotated[
        str, typer.Option("--dataset", help="Train on this data set under the agreement.")
    ],
    digest: Annotated[
        str | None,
        typer.Option(
            "--digest", help="Sign only if the policy has this digest, which you reviewed."
        ),
    ] = None,
    holdout_fraction: Annotated[
        float | None,
        typer.Option(
            "--hold-back",
            help="Hold out this fraction of the latest rows for testing; 0 holds out none. The "
            "default is the bank's previous choice, or 0.2. A private agreement allows only 0.",
        ),
    ] = None,
    test_dataset: Annotated[
        str | None,
        typer.Option(
            "--test-dataset", help="Test on this data set of later rows, instead of --hold-back."
        ),
    ] = None,
) -> object:
    """Sign an agreement. The node then automatically joins every round that the terms allow."""
    return client.agreements.sign(
        agreement_id, dataset, digest, hold_back=holdout_fraction, test_dataset=test_dataset
    )


@remote_command(app, "text")
def show_text(client: Client, agreement_id: AgreementArgument) -> object:
    """Print an agreement's terms as prose, with its digest and its task."""
    return client.agreements.text(agreement_id)


@remote_command(app, "diff")
def show_diff(
    client: Client,
    agreement_id: AgreementArgument,
    base_id: Annotated[
        int | None,
        typer.Option(
            "--against", help="Compare with this agreement. The default is the one that it amends."
        ),
    ] = None,
) -> object:
    """Show how an agreement differs from another."""
    return client.agreements.difference(agreement_id, base_id)


@remote_command(app, "withdraw")
def withdraw_from_agreement(client: Client, agreement_id: AgreementArgument) -> object:
    """End an agreement or decline a proposed one. This bank gives up its vote on the model."""
    return client.agreements.withdraw(agreement_id)
