"""The training program that every bank on a roster runs on its own rows."""

from fedledger_node.features.encoders import BinEncoder
from fedledger_node.features.fitting import fit_pipeline
from fedledger_node.features.pipeline import Pipeline, compute_feature_values
from fedledger_node.features.prepare import PreparedRows
from fedledger_node.features.rows import Rows
from fedledger_node.features.task import Task
from fedledger_node.features.training import sample_training_rows
from fedledger_node.federation.quantiles import estimate_distributions
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.averaging.robust import get_robust_rule
from fedledger_node.learning.averaging.unions import fit_by_merging
from fedledger_node.learning.averaging.vectors import fit_by_averaging
from fedledger_node.learning.families import get_family
from fedledger_node.learning.family import Predictor, Progress, United, ignore_progress
from fedledger_node.learning.predictors import log_odds_of
from fedledger_node.model.ensemble import EnsemblePredictor
from fedledger_node.model.file import Model
from fedledger_node.training.plan import Plan
from fedledger_registry.errors import InvalidInputError

# The numeric features share this many one-hot bins, because each bin takes four bytes a row.
_TOTAL_BINS = 192
_MIN_BINS_PER_FEATURE = 8
_MAX_BINS_PER_FEATURE = 48


def train_model(
    plan: Plan,
    task: Task,
    prepared: PreparedRows,
    federation: Federation,
    progress: Progress = ignore_progress,
    start: Model | None = None,
) -> Model:
    """Fit a pipeline and a predictor together with the other banks.

    Args:
        plan: The family, mode and parameters to train with.
        task: The task that defines the features.
        prepared: This bank's rows, prepared for `task`.
        federation: The banks of the round.
        progress: Called with the number of finished steps and the total number.
        start: A model from which to continue averaging. Its pipeline is reused.

    Returns:
        The trained model, whose bytes are identical at every bank.

    Raises:
        InvalidInputError: `start` is of another family, or the rows give no valid model.
    """
    family = get_family(plan.family)
    if start is None:
        initial = None
        pipeline = fit_pipeline(task, prepared, federation, family.encodings)
        if family.encodings.numbers == "bins":
            pipeline = _fit_class_balanced_bins(pipeline, prepared, federation)
    else:
        pipeline, initial = unpack_start_model(start, plan)
    training = sample_training_rows(pipeline, prepared, federation)
    log_odds_shift = log_odds_of(training.negative_sampling_rate)
    aggregation = family.averaged if plan.mode == "averaged" else None
    if isinstance(aggregation, United) and not aggregation.additive:
        # A forest can be shifted only while its trees have equal weights, so before the merge.
        predictor = fit_by_merging(
            aggregation, training.rows, plan.params, federation, progress, initial, log_odds_shift
        )
    else:
        if initial is not None and log_odds_shift:
            initial = initial.shifted(-log_odds_shift)
        predictor = _fit_predictor(plan, training.rows, federation, progress, initial)
        if log_odds_shift:
            predictor = predictor.shifted(log_odds_shift)
    # This bank must not sign a model that fails to load, whatever the other banks sent.
    type(predictor).load(predictor.arrays(), pipeline.features)
    return Model(plan.family, pipeline, predictor)


def unpack_start_model(start: Model, plan: Plan) -> tuple[Pipeline, Predictor]:
    """Return the pipeline and the predictor of `start`, the model from which `plan` continues.

    Raises:
        InvalidInputError: `start` is an ensemble, or is not of the family of `plan`.
    """
    if start.family != plan.family or not isinstance(start.pipeline, Pipeline):
        raise InvalidInputError(
            f"The start version is not of the family {plan.family}.",
            "Name another version, or its family.",
        )
    assert not isinstance(start.predictor, EnsemblePredictor)
    return start.pipeline, start.predictor


def _fit_predictor(
    plan: Plan, rows: Rows, federation: Federation, progress: Progress, initial: Predictor | None
) -> Predictor:
    family = get_family(plan.family)
    if plan.mode == "joint" or family.averaged is None:
        return family.fit(rows, plan.params, federation, progress)
    if isinstance(family.averaged, United):
        return fit_by_merging(family.averaged, rows, plan.params, federation, progress, initial)
    rule = get_robust_rule(plan.robust_rule) if plan.robust_rule else None
    return fit_by_averaging(family.averaged, rows, plan.params, federation, progress, initial, rule)


def _fit_class_balanced_bins(
    pipeline: Pipeline, prepared: PreparedRows, federation: Federation
) -> Pipeline:
    """Refit the bin edges with equal weight on both classes, for a family that sees only bins.

    Plain quantiles would put most frauds into a few bins. A feature whose encoding or bin count
    the task sets is left unchanged.
    """
    task = pipeline.task
    rows = prepared.training
    encoders = list(pipeline.encoders)
    indices = [
        i
        for i, spec in enumerate(task.features)
        if isinstance(encoders[i], BinEncoder)
        and not spec.model_dump(include={"encode", "bins"}, exclude_defaults=True)
    ]
    columns = compute_feature_values(task, rows, pipeline.buckets, pipeline.projections)
    bin_count = _TOTAL_BINS // max(len(indices), 1)
    bin_count = min(max(bin_count, _MIN_BINS_PER_FEATURE), _MAX_BINS_PER_FEATURE)
    distributions = estimate_distributions(
        [columns[i] for i in indices], federation, labels=rows.labels
    )
    for i, distribution in zip(indices, distributions, strict=True):
        encoders[i] = BinEncoder(
            encoding="bins", edges=distribution.compute_bin_edges(bin_count).tolist()
        )
    return pipeline.with_encoders(encoders)
