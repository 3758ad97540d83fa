"""Private logistic regression, naive Bayes and SVM, each of which fits an `AdditiveModel`.

Each `fit_` function is a `PrivateProgram.fit`, which documents the arguments and errors.
"""

import numpy as np
from pydantic import Field

from fedledger_node.differential_privacy.additive import AdditiveModel, fit_additive_model
from fedledger_node.differential_privacy.calibration import CALIBRATION_BUDGET, LOG_ODDS_RANGE
from fedledger_node.differential_privacy.feature_selection import (
    FeatureSelection,
    PrivateParams,
    release_table,
    select_features,
)
from fedledger_node.differential_privacy.groups import get_row_groups, release_counts
from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.features.rows import Rows
from fedledger_node.federation.seam import Sensitivity
from fedledger_node.learning.family import Progress
from fedledger_node.learning.linear.newton import LOGISTIC, Loss, make_squared_hinge
from fedledger_node.learning.predictors import log_odds_of
from fedledger_node.statistics.arrays import Doubles, Int64Array
from fedledger_node.statistics.portable import exp, log

_COORDINATE_SWEEPS = 40
_UPDATE_SCALE = 1 << 20
_FRAUDS_PER_SHARD = 8
_SHARDS_PER_NOISE = 24
_MAX_SHARDS = 4096


class PrivateAveragingParams(PrivateParams):
    """The parameters of private logistic regression and the private SVM in averaged mode."""

    steps: int = Field(8, ge=1, le=200, description="The number of aggregation steps.")
    clip: float = Field(1.5, gt=0, le=100, description="The maximum L2 norm of an update.")


def fit_private_logistic(
    rows: Rows, params: PrivateParams, mechanism: GaussianMechanism, progress: Progress
) -> AdditiveModel:
    """Fit logistic regression to a noisy contingency table, by block coordinate descent."""
    selection = select_features(rows, params, mechanism)
    if selection.univariate_axes:
        return fit_additive_model(
            rows, selection.bins, selection.univariate_axes, mechanism, selection.remaining_budget
        )[0]
    table = release_table(rows, selection, mechanism)
    bias = log_odds_of(selection.frauds / selection.legitimate)
    weights = [np.zeros(axis.size) for axis in selection.axes]
    margins = np.full(len(table.frauds), bias)
    counts = table.legitimate + table.frauds
    l2 = 1 + table.noise / 4
    for sweep in range(_COORDINATE_SWEEPS):
        for groups, axis_weights in zip(table.groups, weights, strict=True):
            probability = 1 / (1 + exp(-margins.clip(-60, 60)))
            expected = probability * counts
            change = _compute_newton_step(
                groups, -expected + table.frauds, expected * (1 - probability), axis_weights, l2
            )
            axis_weights += change
            margins += change[groups]
        progress(sweep + 1, _COORDINATE_SWEEPS)
    return AdditiveModel(selection.bins, selection.axes, weights, bias)


def fit_private_bayes(
    rows: Rows, params: PrivateParams, mechanism: GaussianMechanism, progress: Progress
) -> AdditiveModel:
    """Fit naive Bayes to the noisy class counts of each selected feature."""
    selection = select_features(rows, params, mechanism)
    tables = [[axis] for axis in selection.axes]
    counts, noise = release_counts(
        selection.bins, tables, rows.labels, mechanism, selection.remaining_budget
    )
    prior_odds = selection.frauds / selection.legitimate
    # Smooth towards the base rate, with as many frauds as the noise could account for.
    pseudocounts = np.array([[1 / prior_odds], [1]]) * (1 + noise)
    smoothed = [np.maximum(axis_counts, 0) + pseudocounts for axis_counts in counts]
    weights = [log(frauds / legitimate / prior_odds) for legitimate, frauds in smoothed]
    return AdditiveModel(selection.bins, selection.axes, weights, log_odds_of(prior_odds))


def fit_private_averaged_logistic(
    rows: Rows, params: PrivateAveragingParams, mechanism: GaussianMechanism, progress: Progress
) -> AdditiveModel:
    """Fit logistic regression by averaging clipped, noisy updates, and calibrate it."""
    selection = select_features(rows, params, mechanism)
    bias = log_odds_of(selection.frauds / selection.legitimate)
    model = _average_shard_updates(rows, selection, LOGISTIC, bias, params, mechanism, progress)
    return model.calibrate(rows, LOG_ODDS_RANGE, mechanism)


def fit_private_averaged_svm(
    rows: Rows, params: PrivateAveragingParams, mechanism: GaussianMechanism, progress: Progress
) -> AdditiveModel:
    """Fit a linear SVM by averaging clipped, noisy updates, and calibrate it."""
    selection = select_features(rows, params, mechanism)
    model = _average_shard_updates(
        rows, selection, make_squared_hinge(4), -1.0, params, mechanism, progress
    )
    return model.calibrate(rows, (-2, 2), mechanism)


def _average_shard_updates(
    rows: Rows,
    selection: FeatureSelection,
    loss: Loss,
    bias: float,
    params: PrivateAveragingParams,
    mechanism: GaussianMechanism,
    progress: Progress,
) -> AdditiveModel:
    """Train on many shards of each bank's rows, and average the shards' clipped updates.

    One row can reverse its shard's update, but cannot affect any other shard. With one update for
    each bank, the noise needed to hide it would dominate the average.
    """
    allowance = mechanism.allocate(
        selection.remaining_budget - CALIBRATION_BUDGET, params.steps, squared_sensitivity=1
    )
    # More frauds in a shard give better updates, but a mean over more shards has less noise.
    target_shards = max(
        selection.frauds // _FRAUDS_PER_SHARD, int(_SHARDS_PER_NOISE * allowance.noise)
    )
    shard_count = min(
        max(min(target_shards, selection.frauds) // allowance.bank_count, 1), _MAX_SHARDS
    )
    # Rows are assigned to shards by a secret random draw. A hash would put all equal rows in one
    # shard, and so separate frauds from the rest. With a public draw by position, one added row
    # would reassign all later rows.
    draws = mechanism.stream.read_uint64(len(rows.labels))
    row_shards = (draws % np.uint64(shard_count)).astype(np.int64)
    cells = [
        row_shards * axis.size + get_row_groups(selection.bins, axis) for axis in selection.axes
    ]
    weights = [np.zeros(axis.size) for axis in selection.axes]
    model = AdditiveModel(selection.bins, selection.axes, weights, bias)
    signs = 2.0 * rows.labels - 1
    for step in range(params.steps):
        margins = model.compute_margins()
        changes = []
        for axis_weights, row_cells in zip(weights, cells, strict=True):
            residuals = loss.compute_residuals(signs * margins)
            start = np.zeros(shard_count * len(axis_weights))
            change = _compute_newton_step(
                row_cells, signs * residuals, loss.compute_curvatures(residuals), start, 0.05
            )
            margins += change[row_cells]
            changes.append(change.reshape(shard_count, -1))
        updates = np.hstack(changes)
        norms = np.maximum(np.linalg.norm(updates, axis=1, keepdims=True), params.clip)
        # Rounding towards zero keeps an update within its norm bound.
        local_sum = (updates / norms * _UPDATE_SCALE).astype(np.int64).sum(axis=0)
        total = allowance.sum(local_sum, Sensitivity(2 * _UPDATE_SCALE + 1))
        mean = total / (shard_count * allowance.bank_count)
        for axis_weights, axis_mean in zip(
            weights, np.split(mean, np.cumsum([*map(len, weights)])), strict=False
        ):
            axis_weights += axis_mean * (params.clip / _UPDATE_SCALE)
        progress(step + 1, params.steps)
    return model


def _compute_newton_step(
    groups: Int64Array, residuals: Doubles, curvature: Doubles, weights: Doubles, l2: float
) -> Doubles:
    """Return the Newton step for the `weights` of one axis, clipped to plus or minus one."""
    residual_sums, curvature_sums = (
        np.bincount(groups, values, len(weights)) for values in (residuals, curvature)
    )
    return np.asarray(
        np.clip((residual_sums - l2 * weights) / (curvature_sums + l2), -1, 1), np.float64
    )
