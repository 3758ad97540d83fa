"""Platt scaling of a private model's margins, from one noisy histogram."""

import math

import numpy as np

from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.federation.seam import COUNT
from fedledger_node.learning.predictors import log_odds_of
from fedledger_node.statistics.arrays import BoolArray, Doubles
from fedledger_node.statistics.portable import exp

CALIBRATION_BUDGET = 0.06
"""The share of a round's budget that calibration spends."""
LOG_ODDS_RANGE = (-12.0, 4.0)
"""The margin range for a model whose margins are already close to log-odds."""

_BIN_COUNT = 16
_NEWTON_STEPS = 100
_SLOPE_RANGE = (0.25, 8.0)


def fit_calibration(
    margins: Doubles,
    labels: BoolArray,
    margin_range: tuple[float, float],
    mechanism: GaussianMechanism,
) -> tuple[float, float]:
    """Fit the linear map from margins to log-odds, spending `CALIBRATION_BUDGET`.

    Args:
        margins: The margin of each of this bank's rows.
        labels: Whether each row is a fraud.
        margin_range: The histogram's range, which must not be derived from this bank's rows.
        mechanism: The round's mechanism.

    Returns:
        A positive slope and an offset.
    """
    low = margin_range[0]
    width = max(margin_range[1] - margin_range[0], 1e-6) / _BIN_COUNT
    bins = ((margins - low) / width).clip(0, _BIN_COUNT - 1).astype(np.int64)
    allowance = mechanism.allocate(CALIBRATION_BUDGET, 1, squared_sensitivity=1)
    local_counts = np.bincount(labels * _BIN_COUNT + bins, minlength=2 * _BIN_COUNT).reshape(2, -1)
    legitimate, frauds = allowance.sum(local_counts, COUNT)
    # A bin that holds only noise would have a fraud rate near one half, so it is zeroed. A
    # pseudocount of one row of each class keeps the fit finite.
    is_significant = legitimate + frauds > 3 * allowance.noise
    legitimate, frauds = (
        np.maximum(class_counts, 0) * is_significant + 1 / _BIN_COUNT
        for class_counts in (legitimate, frauds)
    )
    counts = legitimate + frauds
    centres = low + width * (np.arange(_BIN_COUNT) + 0.5)

    slope = 1.0
    offset = log_odds_of(math.fsum(frauds) / math.fsum(legitimate)) - _compute_weighted_mean(
        centres, counts
    )
    # Newton's method, centred on the pivot at which slope and offset are uncorrelated.
    for _ in range(_NEWTON_STEPS):
        probability = 1 / (1 + exp(-(slope * centres + offset).clip(-30, 30)))
        residuals = frauds - counts * probability
        curvature = counts * probability * (1 - probability)
        pivot = _compute_weighted_mean(centres, curvature)
        centred = centres - pivot
        slope_step = math.fsum(residuals * centred) / (math.fsum(curvature * centred * centred) + 1)
        new_slope = min(
            max(slope + min(max(slope_step, -0.25), 0.25), _SLOPE_RANGE[0]), _SLOPE_RANGE[1]
        )
        offset_step = min(max(math.fsum(residuals) / (math.fsum(curvature) + 1), -1), 1)
        slope, offset = new_slope, offset + offset_step - (new_slope - slope) * pivot
    return slope, offset


def _compute_weighted_mean(values: Doubles, weights: Doubles) -> float:
    return math.fsum(values * weights) / math.fsum(weights)
