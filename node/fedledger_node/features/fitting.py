"""Fitting the feature pipeline to all banks' training rows by secure aggregation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedledger_node.features.encoders import (
    BinEncoder,
    CategoryEncoder,
    CyclicEncoder,
    Encoder,
    NumberEncoder,
    Projection,
    compute_signed_log,
)
from fedledger_node.features.pipeline import (
    Pipeline,
    SelectedBuckets,
    compute_feature_values,
    get_bucket_indices,
    get_pca_inputs,
    get_pca_steps,
)
from fedledger_node.features.prepare import PreparedRows
from fedledger_node.features.rows import MAX_CATEGORIES
from fedledger_node.features.steps.derive import PcaStep
from fedledger_node.features.task import CategoryEncoding, FeatureSpec, Imputation, Scaling, Task
from fedledger_node.federation.buckets import (
    BUCKET_SENSITIVITY,
    find_frequent_buckets,
    get_max_rows_per_card,
)
from fedledger_node.federation.float_grid import FeatureDistribution
from fedledger_node.federation.moments import (
    estimate_covariance,
    estimate_moments,
    get_clipping_ranges,
)
from fedledger_node.federation.quantiles import estimate_distributions
from fedledger_node.federation.seam import Federation, Sensitivity
from fedledger_node.statistics.arrays import Float32Array, Int64Array

_RANK_INTERVAL_COUNT = 64
_MAX_DENSE_KEYS_PER_ROW = 2  # Up to this many, counting in an array is faster than sorting.


@dataclass(frozen=True)
class Encodings:
    """A model family's default encodings. A feature's own setting in the task overrides them."""

    numbers: Literal["plain", "bins"] = "plain"
    scale: Scaling = "none"
    impute: Imputation = "none"
    categories: CategoryEncoding = "code"
    cycles: Literal["plain", "cyclic", "bins"] = "plain"


TREE_ENCODINGS = Encodings()
"""Unscaled numbers with their missing values, and categories as codes."""

DENSE_ENCODINGS = Encodings(
    scale="standard", impute="median", categories="one_hot", cycles="cyclic"
)
"""Encodings without missing values or category codes, for linear models and neural networks."""


def fit_pipeline(
    task: Task,
    prepared: PreparedRows,
    federation: Federation,
    defaults: Encodings = TREE_ENCODINGS,
    bucket_sensitivity: Sensitivity = BUCKET_SENSITIVITY,
) -> Pipeline:
    """Fit the category buckets, PCA projections and encoders to all banks' trainable rows.

    With `TREE_ENCODINGS` this takes two sums, or none if the task has no hashed category.

    Args:
        task: The agreed task.
        prepared: This bank's rows, from `prepare`.
        federation: Sums statistics over the banks.
        defaults: The encodings of features that set none in the task.
        bucket_sensitivity: The sensitivity to declare for the counts of hashed categories.

    Returns:
        The pipeline, which is identical at every bank.
    """
    rows = prepared.training
    buckets = _fit_buckets(task, rows, federation, bucket_sensitivity)
    projections = {
        step.name: fit_projection(step, get_pca_inputs(step, rows), federation)
        for step in get_pca_steps(task)
    }
    specs = [_apply_defaults(task, spec, defaults) for spec in task.features]
    encoders = [_build_stateless_encoder(spec, buckets) for spec in specs]
    if unfitted_indices := [index for index, encoder in enumerate(encoders) if encoder is None]:
        columns = compute_feature_values(task, rows, buckets, projections)
        fitted_encoders = _fit_numeric_encoders(
            [specs[index] for index in unfitted_indices],
            [columns[index] for index in unfitted_indices],
            federation,
        )
        for index, encoder in zip(unfitted_indices, fitted_encoders, strict=True):
            encoders[index] = encoder
    return Pipeline(
        format=1,
        task=task if task.needs_key else task.model_copy(update={"category_key": None}),
        buckets=buckets,
        projections=projections,
        encoders=tuple(filter(None, encoders)),
    )


def fit_projection(
    step: PcaStep, columns: Sequence[Float32Array], federation: Federation
) -> Projection:
    """Fit the PCA `step` to the input `columns` of all banks in `federation`."""
    from fedledger_node.statistics.portable import compute_eigenvectors

    bounds = get_clipping_ranges(estimate_distributions(columns, federation))
    moments = estimate_moments(columns, bounds, federation)
    covariance = estimate_covariance(columns, moments.bounds, moments.means, federation)
    scales = np.ones(len(columns))
    if step.standardise:
        scales = np.where(moments.deviations > 0, moments.deviations, 1)
    variances, vectors = compute_eigenvectors(covariance / np.outer(scales, scales))
    vectors = vectors[np.argsort(-variances, kind="stable")[: len(step.output_names)]]
    # An eigenvector's sign is arbitrary, so its largest loading is made positive.
    largest_loadings = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1)[:, None], axis=1)
    weights = vectors * np.sign(largest_loadings) / scales
    return Projection(means=moments.means.tolist(), weights=weights.tolist())


def _fit_buckets(
    task: Task, rows: PreparedRows, federation: Federation, sensitivity: Sensitivity
) -> SelectedBuckets:
    """Select the hash buckets of each hashed feature that the most cards have, over all banks."""
    names = [spec.name for spec in task.features if task.is_hashed(spec)]
    max_rows_per_card = get_max_rows_per_card(federation, sensitivity)
    local_counts = [
        (rows.buckets[name], _count_capped_rows(rows, name, max_rows_per_card)) for name in names
    ]
    selected = find_frequent_buckets(local_counts, MAX_CATEGORIES - 1, federation, sensitivity)
    return {name: tuple(buckets.tolist()) for name, buckets in zip(names, selected, strict=True)}


def _count_capped_rows(rows: PreparedRows, name: str, max_rows_per_card: int) -> Int64Array:
    """Count the rows of each value of the hashed feature `name`, with a limit for each card.

    A row without a card counts as a card of its own.
    """
    indices = get_bucket_indices(rows, name)
    value_count = len(rows.buckets[name]) + 1  # The last index is that of missing values.
    if rows.card_codes is None:
        return np.bincount(indices, minlength=value_count)[:-1]
    keys = (rows.card_codes + np.int64(1)) * value_count + indices
    if keys.max(initial=0) < _MAX_DENSE_KEYS_PER_ROW * len(keys):
        counts = np.bincount(keys)
        keys = np.flatnonzero(counts)
        counts = counts[keys]
    else:
        keys, counts = np.unique(keys, return_counts=True)
    counts = np.where(keys < value_count, counts, np.minimum(counts, max_rows_per_card))
    return np.bincount(keys % value_count, counts, value_count).astype(np.int64)[:-1]


def _apply_defaults(task: Task, spec: FeatureSpec, defaults: Encodings) -> FeatureSpec:
    period = task.get_period(spec)
    default_encoding: str = defaults.cycles if period else defaults.numbers
    if task.kinds[spec.name] == "category":
        default_encoding = "ordinal" if spec.scale else defaults.categories
    elif spec.scale:
        default_encoding = "plain"
    return spec.model_copy(
        update={
            "encode": spec.encode or default_encoding,
            "scale": spec.scale or defaults.scale,
            "impute": spec.impute or defaults.impute,
            "period": period,
        }
    )


def _build_stateless_encoder(spec: FeatureSpec, buckets: SelectedBuckets) -> Encoder | None:
    """Return the encoder for `spec`, or `None` if it must be fitted to statistics of the values."""
    if spec.encode == "code" or spec.encode == "one_hot":
        count = len(buckets.get(spec.name, spec.categories)) + 1
        return CategoryEncoder(encoding=spec.encode, count=count)
    if spec.encode == "cyclic" and spec.period:
        return CyclicEncoder(encoding="cyclic", period=spec.period, filled=spec.impute != "none")
    if spec.encode != "bins" and spec.scale == "none" and spec.impute in ("none", "zero"):
        return NumberEncoder(encoding="number", fill=0.0 if spec.impute == "zero" else None)
    return None


def _fit_numeric_encoders(
    specs: list[FeatureSpec], columns: list[Float32Array], federation: Federation
) -> list[Encoder]:
    distributions = estimate_distributions(columns, federation)
    bounds = get_clipping_ranges(distributions)
    # One call computes the moments of every column, followed by those of the log-scaled columns.
    log_indices = [index for index, spec in enumerate(specs) if spec.scale == "log"]
    log_bounds = [compute_signed_log(bounds[index].astype(np.float32)) for index in log_indices]
    moments = estimate_moments(
        [*columns, *(compute_signed_log(columns[index]) for index in log_indices)],
        np.vstack([bounds, *log_bounds]),
        federation,
    )

    def build_encoder(index: int, spec: FeatureSpec) -> Encoder:
        distribution = distributions[index]
        if spec.encode == "bins":
            return BinEncoder(
                encoding="bins", edges=distribution.compute_bin_edges(spec.bins).tolist()
            )
        fill_values = {
            "zero": 0.0,
            "mean": moments.means[index],
            "median": float(distribution.compute_quantiles([0.5])[0]),
        }
        is_log = index in log_indices
        fields: dict[str, object] = {
            "encoding": "number",
            "fill": fill_values.get(spec.impute or ""),
            "log": is_log,
        }
        if spec.scale == "rank":
            fields |= _compute_rank_fields(distribution)
        elif spec.scale == "min_max":
            minimum, maximum = bounds[index]
            fields |= {"centre": minimum, "spread": maximum - minimum or 1}
        elif spec.scale != "none":
            moment_index = len(specs) + log_indices.index(index) if is_log else index
            fields["centre"] = moments.means[moment_index]
            fields["spread"] = moments.deviations[moment_index] or 1
        return NumberEncoder.model_validate(fields)

    return [build_encoder(index, spec) for index, spec in enumerate(specs)]


def _compute_rank_fields(distribution: FeatureDistribution) -> dict[str, object]:
    """Return an encoder's `knots` and `ranks`. Tied quantiles get their average rank."""
    levels = np.arange(_RANK_INTERVAL_COUNT + 1) / _RANK_INTERVAL_COUNT
    knots, first_indices, counts = np.unique(
        distribution.compute_quantiles(levels), return_index=True, return_counts=True
    )
    ranks = (first_indices + (counts - 1) / 2) / _RANK_INTERVAL_COUNT
    return {"knots": knots.tolist(), "ranks": ranks.tolist()}
