"""The population stability index (PSI), which measures how far a distribution has moved."""

from collections.abc import Sequence
from itertools import compress, pairwise

import numpy as np

from fedledger_node.features.rows import Matrix
from fedledger_node.model.file import Model
from fedledger_node.schemas.monitoring import DriftLevel, Shift
from fedledger_node.statistics.arrays import FloatArray

DECILES = tuple(np.arange(1, 10) / 10)
_MODERATE_PSI = 0.1
_LARGE_PSI = 0.25
_MIN_ROWS_PER_BIN = 40
"""Sampling noise alone gives a PSI of about bins / rows, which must stay well below 0.1."""


def compute_feature_drift(model: Model, expected: Matrix, observed: Matrix) -> list[Shift]:
    """Return the drift of each encoded column of `model` from `expected` to `observed`."""
    declared_categories = {spec.name: spec.categories for spec in model.pipeline.task.features}
    drifts = []
    for feature, before, after in zip(model.pipeline.features, expected, observed, strict=True):
        if category_count := feature.categories:
            codes = [f"code {code}" for code in range(category_count - 1)]
            bin_names = [*(declared_categories.get(feature.name) or codes), "other"]
            drifts.append(compute_category_drift(feature.name, before, after, bin_names))
        else:
            drifts.append(compute_numeric_drift(feature.name, before, after))
    return drifts


def compute_numeric_drift(
    name: str, expected: FloatArray, observed: FloatArray, quantiles: Sequence[float] = DECILES
) -> Shift:
    """Return the drift of the feature `name`, in bins at the `quantiles` of `expected`."""
    present = expected[~np.isnan(expected)]
    edges = np.unique(np.quantile(present, quantiles, method="lower")) if len(present) else present
    bin_names = ["any"]
    if len(edges):
        inner_names = [f"{low:.4g} to {high:.4g}" for low, high in pairwise(edges)]
        bin_names = [f"up to {edges[0]:.4g}", *inner_names, f"over {edges[-1]:.4g}"]

    def assign_bins(values: FloatArray) -> FloatArray:
        return np.where(np.isnan(values), np.nan, np.searchsorted(edges, values))

    return compute_category_drift(name, assign_bins(expected), assign_bins(observed), bin_names)


def compute_category_drift(
    name: str, expected: FloatArray, observed: FloatArray, bin_names: Sequence[str]
) -> Shift:
    """Return the drift of the feature `name`, whose values index `bin_names` or are NaN."""
    missing_bin = len(bin_names)
    bins = (np.fmin(values, missing_bin).astype(np.int64) for values in (expected, observed))
    counts = np.array([np.bincount(indices, minlength=missing_bin + 1) for indices in bins])
    is_occupied = counts.sum(0) > 0
    counts = counts[:, is_occupied]
    smoothed = counts + 0.5  # Keeps the logarithm finite.
    before, after = smoothed / smoothed.sum(1, keepdims=True)
    psi = float((after - before) @ np.log(after / before))
    level: DriftLevel = (
        "large" if psi >= _LARGE_PSI else "moderate" if psi >= _MODERATE_PSI else "stable"
    )
    has_enough_rows = counts.sum(1).min() >= _MIN_ROWS_PER_BIN * is_occupied.sum()
    return Shift(
        name=name,
        psi=psi,
        level=level if has_enough_rows else "too_few",
        bins=list(compress([*bin_names, "missing"], is_occupied)),
        expected=(counts[0] / len(expected)).tolist(),
        observed=(counts[1] / len(observed)).tolist(),
    )
