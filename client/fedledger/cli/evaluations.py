"""`fedledger evaluation`."""

from typing import TYPE_CHECKING, Annotated

import typer

from fedledger.cli.options import ModelArgument, VersionArgument, drop_unset
from fedledger.cli.remote import remote_command
from fedledger.output import escape_unprintable, print_table

if TYPE_CHECKING:
    from fedledger.client import Client
    from fedledger_node.schemas.evaluations import Estimate, Evaluation, JointEvaluation

app = typer.Typer(help="Test versions on held-back rows, and vote by a rule.", no_args_is_help=True)


def _format_estimate(estimate: Estimate, sign: str = "") -> str:
    """Format `estimate` with its interval. `sign` is the sign option of the format spec."""
    return f"{estimate.value:{sign}.3f} ({estimate.low:{sign}.3f} to {estimate.high:{sign}.3f})"


def _print_evaluation(evaluation: Evaluation) -> None:
    holdout = evaluation.held_back
    alert_count = evaluation.budget.alerts_per_day
    period = "a day" if holdout.days else "in all"
    summary = (
        f"{holdout.rows:,} held-back rows of {holdout.dataset}, with {holdout.frauds:,} frauds."
    )
    print(escape_unprintable(summary))
    print(f"The last four columns are at {alert_count:,} alerts {period}.\n")
    rows = []
    for name, performance, gain in (
        (f"version {evaluation.version}", evaluation.candidate, None),
        ("own model", evaluation.own, evaluation.over_own),
        ("champion", evaluation.champion, evaluation.over_champion),
    ):
        if performance:
            at_budget = performance.at_budget
            rates = (
                at_budget.precision,
                at_budget.recall,
                at_budget.card_precision,
                at_budget.value_caught,
            )
            rows.append(
                [
                    name,
                    _format_estimate(performance.average_precision),
                    _format_estimate(performance.roc_auc),
                    *("" if rate is None else f"{rate:.3f}" for rate in rates),
                ]
            )
        if gain:
            rows.append(
                [
                    "  gain over it",
                    _format_estimate(gain.average_precision, "+"),
                    _format_estimate(gain.roc_auc, "+"),
                ]
            )
    budget_columns = ["precision", "recall", "card precision", "value caught"]
    print_table(["", "average precision", "ROC AUC", *budget_columns], rows)


def _print_joint_evaluation(evaluation: JointEvaluation) -> None:
    print(
        f"About {evaluation.rows:,} held-back rows at {evaluation.banks} banks, with about "
        f"{evaluation.frauds:,} frauds.\n"
    )
    rows = []
    for name, performance in (("together", evaluation.together), ("each alone", evaluation.alone)):
        if performance:
            cells = []
            for metric in ("average_precision", "roc_auc", "precision", "recall"):
                value = getattr(performance, metric)
                margin = performance.margins.get(metric)
                suffix = "" if margin is None else f" ±{margin:g}"
                cells.append("-" if value is None else f"{round(value, 3):g}{suffix}")
            rows.append([name, *cells])
    if gain := evaluation.gain:
        estimates = gain.average_precision, gain.roc_auc
        rows.append(["gain", *(_format_estimate(estimate, "+") for estimate in estimates)])
    print_table(["", "average precision", "ROC AUC", "precision", "recall"], rows)
    if evaluation.reason:
        print(f"\n{evaluation.reason}")


@remote_command(app, "run", print_text=_print_evaluation)
def run_evaluation(
    client: Client,
    model: ModelArgument,
    version: VersionArgument,
    own_version: Annotated[
        int | None,
        typer.Option(
            "--own",
            help="Use this local version as the bank's own model. The default is XGBoost, trained "
            "on the bank's rows alone.",
        ),
    ] = None,
) -> object:
    """Compare a version with the bank's own model and the champion."""
    return client.evaluations.run(model, version, own_version)


@remote_command(app, "show", print_text=_print_evaluation)
def show_evaluation(client: Client, model: ModelArgument, version: VersionArgument) -> object:
    """Show a version's latest evaluation."""
    return client.evaluations.get(model, version)


@remote_command(app, "joint", print_text=_print_joint_evaluation)
def show_joint_evaluation(client: Client, model: ModelArgument, version: VersionArgument) -> object:
    """Show a version's metrics over all banks, if its round was proposed with --evaluate."""
    return client.evaluations.joint(model, version)


@remote_command(app, "budget")
def show_or_update_budget(
    client: Client,
    model: ModelArgument,
    alerts_per_day: Annotated[
        int | None,
        typer.Option(
            "--alerts-per-day", help="Set the number of alerts that analysts can review in a day."
        ),
    ] = None,
    amount_column: Annotated[
        str | None,
        typer.Option("--amount", help="Set the column that holds a transaction's value."),
    ] = None,
) -> object:
    """Show the alert budget, or change it."""
    from fedledger_node.schemas.evaluations import Budget

    budget = client.evaluations.budget(model)
    changes = drop_unset({"alerts_per_day": alerts_per_day, "amount": amount_column})
    if not changes:
        return budget
    return client.evaluations.set_budget(model, Budget(**dict(budget) | changes))


@remote_command(app, "calibrate")
def apply_calibration(client: Client, model: ModelArgument, version: VersionArgument) -> object:
    """Fit the served version's calibration and threshold to the current budget and rows."""
    return client.evaluations.calibrate(model, version)


@remote_command(app, "set-rule")
def set_voting_rule(
    client: Client,
    model: ModelArgument,
    metric: Annotated[
        str, typer.Option("--metric", help="Compare by average_precision or roc_auc.")
    ] = "average_precision",
    tolerance: Annotated[
        float,
        typer.Option("--tolerance", help="Pass a version whose metric is at most this much lower."),
    ] = 0.01,
    min_frauds: Annotated[
        int,
        typer.Option(
            "--min-frauds", help="Require at least this many frauds in the held-back rows."
        ),
    ] = 10,
    automatic: Annotated[
        bool, typer.Option("--automatic/--no-automatic", help="Let the node vote automatically.")
    ] = True,
    revoke: Annotated[
        bool,
        typer.Option(
            "--revoke/--no-revoke",
            help="Vote to revoke a version whose whole interval is below the tolerance.",
        ),
    ] = False,
) -> object:
    """Make the node test each candidate, and reject a vote for one that fails."""
    from fedledger_node.schemas.evaluations import VotingRule

    rule = VotingRule.model_validate(
        {
            "metric": metric,
            "tolerance": tolerance,
            "min_frauds": min_frauds,
            "automatic": automatic,
            "revoke": revoke,
        }
    )
    return client.evaluations.set_rule(model, rule)


@remote_command(app, "rule")
def show_voting_rule(client: Client, model: ModelArgument) -> object:
    """Show the voting rule."""
    return client.evaluations.rule(model)


@remote_command(app, "remove-rule")
def remove_voting_rule(client: Client, model: ModelArgument) -> object:
    """Remove the voting rule, so that only people vote."""
    return client.evaluations.remove_rule(model)


@remote_command(app, "verdicts", ["version", "passed", "vote", "reason"])
def list_verdicts(client: Client, model: ModelArgument) -> object:
    """List the voting rule's result for each candidate."""
    return client.evaluations.verdicts(model)
