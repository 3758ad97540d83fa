"""A private neural network with one hidden layer, trained on clipped per-row gradients."""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from fedledger_node.differential_privacy.calibration import (
    CALIBRATION_BUDGET,
    LOG_ODDS_RANGE,
    fit_calibration,
)
from fedledger_node.differential_privacy.feature_selection import PrivateParams, select_features
from fedledger_node.differential_privacy.groups import BinGrouping, count_cells
from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.features.rows import Rows
from fedledger_node.federation.seam import Sensitivity
from fedledger_node.learning.deterministic_random import generate_uniform
from fedledger_node.learning.family import Progress
from fedledger_node.learning.predictors import log_odds_of, sigmoid
from fedledger_node.learning.trees.bins import BinnedRows
from fedledger_node.statistics.arrays import Doubles

_GRADIENT_SCALE = 1 << 16
_MOMENTUM = 0.8
_MAX_STEP_NORM = 0.2


class PrivateNetworkParams(PrivateParams):
    """The parameters of the private neural network."""

    steps: int = Field(100, ge=1, le=200, description="The number of gradient steps.")
    width: int = Field(16, ge=1, le=64)
    learning_rate: float = Field(2.5, gt=0, le=100, description="It decays linearly to zero.")
    clip: float = Field(3.0, gt=0, le=100, description="The maximum L2 norm of a row's gradient.")


@dataclass(frozen=True)
class PrivateMlp:
    """A network whose hidden units are the ReLU of one weight for the row's group on each axis."""

    bins: BinnedRows
    axes: list[BinGrouping]
    weights: list[Doubles]
    """For each axis, a matrix of shape (groups, hidden units)."""
    output: Doubles
    bias: float


def fit_private_network(
    rows: Rows, params: PrivateNetworkParams, mechanism: GaussianMechanism, progress: Progress
) -> PrivateMlp:
    """Fit the network by noisy full-batch gradient descent with momentum, and calibrate it.

    Every row is used in every step, so the guarantee does not rely on amplification by sampling.
    `PrivateProgram.fit` documents the arguments and errors.
    """
    from scipy.sparse import csr_array

    selection = select_features(rows, params, mechanism)
    allowance = mechanism.allocate(
        selection.remaining_budget - CALIBRATION_BUDGET, params.steps, squared_sensitivity=1
    )
    # Rows of one class in one cell have the same gradient.
    axis_sizes = [axis.size for axis in selection.axes]
    table = count_cells(selection.bins, selection.axes, rows.labels).reshape(2, *axis_sizes)
    labels, *groups = occupied_cells = np.nonzero(table)
    counts = table[occupied_cells]
    axis_offsets = np.cumsum([0, *axis_sizes])
    column_indices = (np.column_stack(groups) + axis_offsets[:-1]).ravel()
    row_offsets = np.arange(0, len(column_indices) + 1, len(axis_sizes))
    inputs = csr_array(
        (np.ones(len(column_indices)), column_indices, row_offsets), (len(counts), axis_offsets[-1])
    )

    parameter_count = (sum(axis_sizes) + 1) * params.width + 1
    vector = generate_uniform((parameter_count,), params.seed, "network") - 0.5
    vector[-1] = log_odds_of(selection.frauds / selection.legitimate)
    layers = vector[:-1].reshape(-1, params.width)
    weights = layers[:-1]
    output = layers[-1]

    def run_forward() -> tuple[Doubles, Doubles]:
        hidden = np.maximum(inputs @ weights, 0)
        return hidden, hidden @ output + vector[-1]

    # Rounding the bank's sum can change each element by one more.
    sensitivity = Sensitivity(_GRADIENT_SCALE + math.isqrt(parameter_count) + 2)
    velocity = np.zeros(parameter_count)
    for step in range(params.steps):
        hidden, margins = run_forward()
        errors = labels - sigmoid(margins)
        hidden_gradients = (hidden > 0) * output
        squared_norms = (
            len(axis_sizes) * (hidden_gradients * hidden_gradients).sum(axis=1)
            + (hidden * hidden).sum(axis=1)
            + 1
        )
        clipped_errors = (
            counts * errors / np.maximum(np.abs(errors) * np.sqrt(squared_norms), params.clip)
        )
        local_gradient = [
            (inputs.T @ (hidden_gradients * clipped_errors[:, None])).ravel(),
            clipped_errors @ hidden,
            [clipped_errors.sum()],
        ]
        total = allowance.sum(
            np.rint(np.concatenate(local_gradient) * _GRADIENT_SCALE).astype(np.int64), sensitivity
        )
        # The mean is per fraud, since frauds have the large gradients. Capping its norm keeps the
        # many legitimate rows from making the descent oscillate.
        mean = total / (_GRADIENT_SCALE * selection.frauds)
        norm = math.sqrt(math.fsum(mean * mean))
        velocity = _MOMENTUM * velocity + mean / max(norm / _MAX_STEP_NORM, 1)
        vector += velocity * (params.learning_rate * (1 - step / params.steps))
        progress(step + 1, params.steps)

    # Clipping reduces the frauds' gradients the most, which biases the scores downwards.
    margins = np.repeat(run_forward()[1], counts)
    classes = np.repeat(labels > 0, counts)
    slope, offset = fit_calibration(margins, classes, LOG_ODDS_RANGE, mechanism)
    weights_by_axis = np.split(weights, axis_offsets[1:-1])
    return PrivateMlp(
        selection.bins, selection.axes, weights_by_axis, output * slope, vector[-1] * slope + offset
    )
