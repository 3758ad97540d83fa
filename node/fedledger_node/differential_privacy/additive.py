"""Additive models, which have one weight for each group of bins of each selected feature."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedledger_node.differential_privacy.calibration import CALIBRATION_BUDGET, fit_calibration
from fedledger_node.differential_privacy.groups import BinGrouping, get_row_groups, release_counts
from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.features.rows import Rows
from fedledger_node.learning.trees.bins import BinnedRows
from fedledger_node.statistics.arrays import Doubles, Int64Array
from fedledger_node.statistics.portable import log


@dataclass(frozen=True)
class AdditiveModel:
    """A model whose margin is the bias plus the weight of the row's group on each axis."""

    bins: BinnedRows
    axes: list[BinGrouping]
    weights: list[Doubles]
    bias: float

    def compute_margins(self) -> Doubles:
        """Return the margin of each of this bank's rows."""
        margins = np.full(self.bins.by_feature.shape[1], self.bias)
        for axis, axis_weights in zip(self.axes, self.weights, strict=True):
            margins += axis_weights[get_row_groups(self.bins, axis)]
        return margins

    def calibrate(
        self, rows: Rows, margin_range: tuple[float, float], mechanism: GaussianMechanism
    ) -> Self:
        """Return a copy whose margins are log-odds, spending `CALIBRATION_BUDGET`.

        Args:
            rows: This bank's training rows.
            margin_range: The public range of the margins.
            mechanism: The round's mechanism.
        """
        slope, offset = fit_calibration(
            self.compute_margins(), rows.labels, margin_range, mechanism
        )
        weights = [axis_weights * slope for axis_weights in self.weights]
        return replace(self, weights=weights, bias=self.bias * slope + offset)


@dataclass(frozen=True)
class UnivariateEstimate:
    """The noisy fraud rate in each group of a single feature."""

    axis: BinGrouping
    fraud_rates: Doubles
    """The smoothed fraud rate of each group. It is near one half where noise dominates."""
    group_sizes: Int64Array
    weight: float
    """Roughly the number of frauds that the feature separates from the legitimate rows."""


def estimate_univariate(
    rows: Rows,
    bins: BinnedRows,
    axes: list[BinGrouping],
    mechanism: GaussianMechanism,
    budget_share: float,
) -> list[UnivariateEstimate]:
    """Release the class counts of each of `axes` separately.

    A contingency table holds only a few features, and with few frauds the best ones cannot be
    identified. Separate estimates can cover many features.

    Args:
        rows: This bank's training rows.
        bins: The same rows, quantized.
        axes: The features and their groups.
        mechanism: The round's mechanism.
        budget_share: The share of the round's budget to spend.

    Returns:
        One estimate for each axis.
    """
    noisy_counts, noise = release_counts(
        bins, [[axis] for axis in axes], rows.labels, mechanism, budget_share
    )
    estimates = []
    for axis, counts in zip(axes, noisy_counts, strict=True):
        legitimate, frauds = np.maximum(counts, 0)
        group_sizes = legitimate + frauds + 1
        weight = math.fsum((frauds + 1.0) * frauds / (group_sizes + 3 * noise)) + 1e-9
        estimates.append(
            UnivariateEstimate(
                axis, (frauds + noise) / (group_sizes + 2 * noise), group_sizes, weight
            )
        )
    return estimates


def fit_additive_model(
    rows: Rows,
    bins: BinnedRows,
    axes: list[BinGrouping],
    mechanism: GaussianMechanism,
    budget_share: float,
) -> tuple[AdditiveModel, list[UnivariateEstimate]]:
    """Fit the calibrated, weighted mean of the features' log fraud rates.

    Args:
        rows: This bank's training rows.
        bins: The same rows, quantized.
        axes: The features and their groups.
        mechanism: The round's mechanism.
        budget_share: The share of the round's budget to spend, including calibration.

    Returns:
        The model, and the estimates that it was built from.
    """
    estimates = estimate_univariate(rows, bins, axes, mechanism, budget_share - CALIBRATION_BUDGET)
    total_weight = math.fsum(estimate.weight for estimate in estimates)
    weights = [
        log(estimate.fraud_rates) * (estimate.weight / total_weight) for estimate in estimates
    ]
    margin_range = math.fsum(map(min, weights)), math.fsum(map(max, weights))
    model = AdditiveModel(bins, axes, weights, 0.0).calibrate(rows, margin_range, mechanism)
    return model, estimates
