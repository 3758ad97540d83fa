"""The training program of a round with differential privacy, and the checks that it relies on."""

from dataclasses import replace

import numpy as np
import polars as pl

from fedledger_node.data.columns import compute_fingerprints, to_column
from fedledger_node.differential_privacy.accountant import PrivacyAccountant, compute_total_rho
from fedledger_node.differential_privacy.additive import AdditiveModel
from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.differential_privacy.network import PrivateMlp
from fedledger_node.differential_privacy.programs import get_private_program
from fedledger_node.features.encoders import BinEncoder, CategoryEncoder, Encoder
from fedledger_node.features.fitting import fit_pipeline
from fedledger_node.features.pipeline import Pipeline, get_pca_steps
from fedledger_node.features.prepare import PreparedRows
from fedledger_node.features.rows import Rows
from fedledger_node.features.steps.base import Step
from fedledger_node.features.steps.encrypt import EncryptStep, TokenStep
from fedledger_node.features.steps.history import HistoryStep
from fedledger_node.features.task import FeatureSpec, Task
from fedledger_node.federation.keys import Keystream
from fedledger_node.federation.seam import COUNT, Alone, Federation
from fedledger_node.learning.family import Progress, ignore_progress
from fedledger_node.learning.linear.model import Basis, Linear
from fedledger_node.learning.network.model import BATCH_NORM_EPSILON, Network
from fedledger_node.model.file import Model
from fedledger_node.statistics.arrays import BoolArray, Doubles
from fedledger_node.training.plan import Plan
from fedledger_registry.errors import ConflictError
from fedledger_registry.replay.policy import Policy
from fedledger_registry.statements.kinds import TOTAL_BUDGET

_CATEGORY_BUDGET_FRACTION = 0.05  # Spent on finding the frequent values of hashed categories.
_CATEGORY_SUM_COUNT = 2


def check_private_task(policy: Policy, task: Task) -> None:
    """Check that `task` has a bounded sensitivity, if `policy` sets a privacy budget.

    The protected transaction or card must not influence the features of any other row.

    Raises:
        ConflictError: A step, feature or setting of `task` breaks that condition.
        InvalidInputError: The extra for differential privacy is not installed.
    """
    if not (policy.epsilon and policy.delta):
        return
    # This call reports a missing extra before any budget is spent.
    compute_total_rho(policy.epsilon, policy.delta)
    violations = []
    column_kinds = dict(task.columns)
    card_column = task.card if policy.rows_per_card else None
    for step in task.steps:
        if isinstance(step, HistoryStep) and card_column not in step.by:
            violations.append(f"the step {step.name!r} computes a row's features from other rows")
        outputs = step.get_output_columns(column_kinds)
        column_kinds |= outputs
        if card_column in outputs and not _is_injective_on(step, card_column):
            card_column = None  # After this step, several cards may have the same value in it.
    violations += [f"the step {step.name!r} is fitted to the rows" for step in get_pca_steps(task)]
    violations += [
        f"the feature {spec.name!r} sets its own encoding"
        for spec in task.features
        if spec != FeatureSpec(name=spec.name, categories=spec.categories)
    ]
    violations += [f"it sets {key}" for key in ("sampling", "label_delay") if getattr(task, key)]
    if policy.rows_per_card and not task.card:
        violations.append("it names no card column")
    if violations:
        raise ConflictError(
            f"This task cannot be trained with differential privacy: {violations[0]}.",
            "Change the task. History by card is allowed if the agreement sets rows_per_card.",
        )


def _is_injective_on(step: Step, column: str | None) -> bool:
    """Return whether `step` maps distinct values of `column` to distinct outputs."""
    return isinstance(step, TokenStep | EncryptStep) and step.of == column


def remove_history_steps(task: Task) -> Task:
    """Return `task` without history steps and their features, as per-transaction privacy needs."""
    removed = {
        name
        for step in task.steps
        if isinstance(step, HistoryStep)
        for name in step.get_output_columns({})
    }
    steps = tuple(step for step in task.steps if not isinstance(step, HistoryStep))
    features = tuple(spec for spec in task.features if spec.name not in removed)
    return Task.model_validate(
        task.model_copy(update={"steps": steps, "features": features}).to_document()
    )


def limit_rows_per_card(prepared: PreparedRows, cards: pl.Series, max_rows: int) -> BoolArray:
    """Select a limited number of trainable rows of each card.

    The selection for a card depends only on that card's rows.

    Args:
        prepared: The bank's rows.
        cards: The card of each row.
        max_rows: The maximum number of rows to select for each card.

    Returns:
        A mask over all rows of `prepared`.
    """
    rows = pl.DataFrame(
        {"card": compute_fingerprints([to_column(cards)], len(cards)), "row": prepared.fingerprints}
    ).filter(prepared.trainable)
    is_within_limit = rows.select(pl.col("row").rank("ordinal").over("card") <= max_rows)["row"]
    is_selected = prepared.trainable.copy()
    is_selected[prepared.trainable] = is_within_limit
    return is_selected


def create_mechanism(
    policy: Policy, budget_units: int, federation: Federation, secret: bytes
) -> GaussianMechanism:
    """Create the Gaussian mechanism of a private round.

    Args:
        policy: The agreement's policy, which must set a privacy budget.
        budget_units: The budget that the ledger charged for the round.
        federation: The banks of the round.
        secret: This bank's seed. The same secret gives the same noise.

    Returns:
        A mechanism that can spend the round's whole budget.
    """
    assert policy.epsilon and policy.delta and policy.colluders
    accountant = PrivacyAccountant(policy.epsilon, policy.delta, budget_units / TOTAL_BUDGET)
    stream = Keystream(secret).seek(b"differential privacy")
    return GaussianMechanism(
        federation, accountant, stream, policy.colluders, policy.rows_per_card or 1
    )


def train_private_model(
    plan: Plan,
    task: Task,
    prepared: PreparedRows,
    mechanism: GaussianMechanism,
    progress: Progress = ignore_progress,
) -> Model:
    """Train a model with differential privacy, together with the other banks.

    Args:
        plan: The family, mode and parameters to train with.
        task: A task that passed `check_private_task`, so that fitting its pipeline needs sums only
            for hashed categories.
        prepared: This bank's rows, prepared for `task`.
        mechanism: The source of the round's noisy sums.
        progress: Called with the number of finished steps and the total number.

    Returns:
        The trained model, whose bytes are identical at every bank.

    Raises:
        InvalidInputError: The budget is too small for the rows to be distinguished from the noise.
    """
    hashed_count = sum(map(task.is_hashed, task.features))
    category_federation = (
        mechanism.allocate(
            _CATEGORY_BUDGET_FRACTION, _CATEGORY_SUM_COUNT, squared_sensitivity=hashed_count
        )
        if hashed_count
        else Alone()
    )
    pipeline = fit_pipeline(task, prepared, category_federation, bucket_sensitivity=COUNT)
    training = prepared.training
    rows = Rows(pipeline.features, pipeline.transform(training), training.labels)
    remaining_fraction = 1 - _CATEGORY_BUDGET_FRACTION * bool(hashed_count)
    mechanism = replace(mechanism, budget_fraction=mechanism.budget_fraction * remaining_fraction)
    fitted = get_private_program(plan.family, plan.mode).fit(rows, plan.params, mechanism, progress)
    if isinstance(fitted, AdditiveModel):
        return Model(plan.family, *_convert_to_linear(fitted, pipeline))
    if isinstance(fitted, PrivateMlp):
        return Model(plan.family, *_convert_to_network(fitted, pipeline))
    return Model(plan.family, pipeline, fitted)


def _convert_to_linear(fitted: AdditiveModel, pipeline: Pipeline) -> tuple[Pipeline, Linear]:
    """Express a private additive model as an ordinary linear model over one-hot features."""
    pipeline, weights, biases = _convert_to_one_hot(fitted, pipeline)
    coefficients = np.append(weights, biases + fitted.bias)
    return pipeline, Linear(Basis.from_limits(np.ones(len(weights))), coefficients)


def _convert_to_network(fitted: PrivateMlp, pipeline: Pipeline) -> tuple[Pipeline, Network]:
    """Express a private MLP as an ordinary network whose batch normalization only adds biases."""
    pipeline, weights, biases = _convert_to_one_hot(fitted, pipeline)
    ones = np.ones(len(biases))
    parameters = {
        "weights0": weights,
        "scale0": ones,
        "shift0": biases,
        "mean0": 0 * ones,
        "variance0": ones - BATCH_NORM_EPSILON,
        "output": fitted.output,
        "bias": np.array([fitted.bias]),
    }
    return pipeline, Network(parameters, np.ones(len(weights)), "relu")


def _convert_to_one_hot(
    fitted: AdditiveModel | PrivateMlp, pipeline: Pipeline
) -> tuple[Pipeline, Doubles, Doubles]:
    """Convert weights over groups of bins to weights over one-hot features.

    Returns:
        A pipeline with one feature for each category and each group of numeric bins, the weights
        in the shape (features, units), and the bias of each unit.
    """
    bin_weights_by_feature = {
        axis.feature_index: group_weights.reshape(axis.size, -1)[axis.groups]
        for axis, group_weights in zip(fitted.axes, fitted.weights, strict=True)
    }
    encoders: list[Encoder] = []
    weights = []
    biases = np.zeros(fitted.weights[0][0].size)
    features = zip(pipeline.features, fitted.bins.edges, strict=True)
    for index, (feature, edges) in enumerate(features):
        bin_weights = bin_weights_by_feature.get(index, np.zeros((len(edges) + 2, len(biases))))
        # Bin 0 holds missing values, which set no one-hot feature. Its weight moves to the bias.
        biases = biases + bin_weights[0]
        bin_weights = bin_weights[1:] - bin_weights[0]
        if feature.categories:
            encoders.append(CategoryEncoder(encoding="one_hot", count=feature.categories))
            weights.append(bin_weights)
        else:
            is_group_edge = np.diff(bin_weights, axis=0).any(axis=1)
            encoders.append(BinEncoder(encoding="bins", edges=edges[is_group_edge].tolist()))
            weights.append(bin_weights[np.append(True, is_group_edge)])
    return pipeline.with_encoders(encoders), np.concatenate(weights), biases
