"""A preview of what a task would disclose, computed on the bank's own rows without any network."""

from dataclasses import dataclass

import polars as pl

from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.profile import profile_table
from fedledger_node.data.schema import ColumnResolver
from fedledger_node.features.fitting import fit_pipeline
from fedledger_node.features.prepare import describe_misdated_rows, prepare
from fedledger_node.features.task import Task
from fedledger_node.features.training import sample_training_rows
from fedledger_node.federation.seam import Alone
from fedledger_registry.errors import ConflictError
from fedledger_registry.replay.policy import MIN_SECURE_ROSTER_SIZE, Policy


@dataclass(frozen=True)
class DisclosurePreview:
    """What a round would disclose. The field names are keys of `data preview --json`."""

    rows: int
    training_rows: int
    frauds: int
    unread: list[str]
    """The columns that the task does not read."""
    local: list[str]
    """The columns that are read, but that are disclosed only through derived features."""
    features: dict[str, str]
    """For each feature, what the aggregates and the model reveal about it."""
    recipients: dict[str, str]
    """For each party, what it receives."""
    warnings: list[str]


def build_preview(
    task: Task, table: pl.DataFrame, policy: Policy | None = None
) -> DisclosurePreview:
    """Describe what training on a table would disclose, and to whom.

    Args:
        task: The task.
        table: The bank's rows.
        policy: The agreement's policy. By default, the default terms are assumed.

    Raises:
        ConflictError: `policy` is for another task.
        InvalidInputError: `table` does not match the task.
    """
    if policy and policy.task != task.compute_digest():
        raise ConflictError("The agreement is about another task.", "Get its task from a member.")
    task = task.with_key()
    prepared = prepare(task, table)
    pipeline = fit_pipeline(task, prepared, Alone())
    labels = sample_training_rows(pipeline, prepared, Alone()).rows.labels
    resolver = ColumnResolver(table.columns, "The table")
    read_names = set(map(resolver.find, task.source_names))

    features = {}
    for spec in task.features:
        if spec.categories:
            features[spec.name] = f"the declared names: {', '.join(spec.categories)}"
        elif task.is_hashed(spec):
            count = len(pipeline.buckets[spec.name])
            features[spec.name] = f"keyed hashes of {count} names; a member can test a guess"
        else:
            features[spec.name] = "ranges of its values, with edges on a public grid"
    policy_warnings = _list_policy_warnings(policy) if policy else []
    return DisclosurePreview(
        rows=table.height,
        training_rows=len(labels),
        frauds=int(labels.sum()),
        unread=[name for name in table.columns if name not in read_names],
        local=[name for name in task.columns if name not in features],
        features=features,
        recipients=_describe_recipients(policy),
        warnings=_list_feature_warnings(task, table) + policy_warnings,
    )


def _list_feature_warnings(task: Task, table: pl.DataFrame) -> list[str]:
    """Warn of each feature that no step transforms and that `data inspect` would exclude.

    Rows that are dated too late get a warning too.
    """
    coerced = coerce_table(task, table)
    if task.label not in coerced.columns:
        coerced = coerced.with_columns(pl.lit(None, pl.Boolean).alias(task.label))
    kinds = task.columns | task.kinds
    transformed_names = {name for step in task.steps for name in step.get_output_columns(kinds)}
    untransformed_names = {spec.name for spec in task.features} - transformed_names
    warnings = [
        f"The feature '{column.name}' {column.objection}."
        for column in profile_table(coerced, task.label, task.time, task.card).columns
        if column.name in untransformed_names and column.objection
    ]
    if not task.card:
        warnings += [
            f"The task names no card column, so the hashed feature '{spec.name}' may keep a name "
            "that only one customer has. Name the column, or declare the categories."
            for spec in task.features
            if task.is_hashed(spec)
        ]
    misdated_rows = describe_misdated_rows(task, coerced)
    return [*warnings, misdated_rows] if misdated_rows else warnings


def _describe_recipients(policy: Policy | None) -> dict[str, str]:
    precision = "exact" if policy and not policy.blur else "noisy"
    if policy and policy.epsilon:
        precision = f"differentially private (epsilon {policy.epsilon:g})"
    model_readers = "All members" if policy and policy.pull == "members" else "The participants"
    return {
        "The chain": "the agreement, the plans, the model's digest, and salted hashes of the task, "
        "of this bank's data set and of what it contributed",
        "The hub": "masked vectors, which show their size and timing, the blinded gains of a "
        "tree's split candidates, and the encrypted model",
        "The banks of a round": f"{precision} totals over all of them: counts of rows and frauds, "
        "each feature's distribution, and the sums behind the model's splits or weights",
        f"{model_readers}, afterwards": "the model, with the task and the fitted features",
    }


def _list_policy_warnings(policy: Policy) -> list[str]:
    warnings = []
    if not policy.blur:
        warnings.append(
            "Rounds may run without noise (blur=0). Exact totals let a member read many features "
            "of single fraud rows."
        )
    if policy.updates_visible:
        warnings.append("Updates are visible: members see this bank's update, not only the sum.")
    if policy.membership_visible:
        warnings.append(
            "Membership is visible: a member that knows a row may tell that it was trained on."
        )
    if len(policy.participants) > 1 and policy.effective_round_quorum < MIN_SECURE_ROSTER_SIZE:
        warnings.append("With two banks in a round, each can subtract its own share from a total.")
    return warnings
