"""Loss functions, and Newton's method over federated sums.

Each iteration takes three sums: the gradient, the Hessian and a line search. The totals are
processed only with `+ - * /` and square roots, which give the same bits on every CPU.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedledger_node.features.rows import Rows
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.family import Progress, ignore_progress
from fedledger_node.learning.linear.model import Basis
from fedledger_node.learning.predictors import sigmoid
from fedledger_node.learning.sums import iter_blocks, sum_floats
from fedledger_node.statistics.arrays import Doubles
from fedledger_node.statistics.jit import kernel

_STEP_SIZES = np.array([0, 1 / 16, 1 / 4, 1 / 2, 1, 2, 4])
# The limit at each bank. Sampling the Hessian changes the iterates, but not the optimum.
_MAX_HESSIAN_ROWS = 16_384
# The bound on the change of one row's margin in a noisy line search.
_MAX_MARGIN_CHANGE = 2.0
_TOLERANCE = 1e-6
# A row adds to many entries of the Hessian, most of which few other rows share, so they get this
# multiple of the noise. An inexact Hessian slows convergence, but does not move the optimum.
_HESSIAN_NOISE_FACTOR = 16


@dataclass(frozen=True)
class Loss:
    """A loss, as a function of the signed margin, which is positive for a correct prediction."""

    compute_residuals: Callable[[Doubles], Doubles]
    """Maps margins to the negative first derivative, which is between 0 and `max_residual`."""
    compute_curvatures: Callable[[Doubles], Doubles]
    """Maps residuals to the second derivative, which is between 0 and `max_curvature`."""
    max_residual: float
    max_curvature: float


LOGISTIC = Loss(
    lambda margins: sigmoid(-margins), lambda residuals: residuals * (1 - residuals), 1, 1 / 4
)


def make_squared_hinge(max_slack: float) -> Loss:
    """Return the squared hinge loss, made linear beyond `max_slack` to bound a row's gradient."""
    return Loss(
        lambda margins: 2 * np.clip(1 - margins, 0, max_slack),
        lambda residuals: np.where(residuals > 0, 2.0, 0.0),
        max_residual=2 * max_slack,
        max_curvature=2,
    )


@dataclass(frozen=True)
class Objective:
    """The function to minimize: the rows' weighted losses + `penalty * (vector - anchor)^2 / 2`."""

    rows: Rows
    basis: Basis
    loss: Loss
    penalty: Doubles
    anchor: Doubles | float = 0.0
    fraud_weight: float = 1.0

    @cached_property
    def signs(self) -> Doubles:
        """1 for each fraud and -1 for each legitimate row."""
        return np.where(self.rows.labels, 1.0, -1.0)

    @cached_property
    def weights(self) -> Doubles:
        """The class weight of each row."""
        return np.where(self.rows.labels, self.fraud_weight, 1.0)

    @cached_property
    def bounds(self) -> Doubles:
        """The maximum magnitude of each term, including the constant term of the bias."""
        return np.append(self.basis.bounds, 1.0)

    def compute_signed_margins(self, vector: Doubles) -> Doubles:
        """Return each row's margin under `vector`, positive where the prediction is correct."""
        return self.signs * self.basis.compute_margins(
            self.rows.values, vector, single_precision=True
        )


def minimize(
    objective: Objective,
    vector: Doubles,
    max_iterations: int,
    federation: Federation,
    progress: Progress = ignore_progress,
) -> Doubles:
    """Minimize `objective` over all banks' rows.

    It stops early when the Newton direction is negligible, or when two iterations in a row give no
    decrease that can be distinguished from noise.

    Args:
        objective: This bank's part of the function.
        vector: The initial weights and bias.
        max_iterations: The maximum number of Newton iterations.
        federation: The banks to sum over.
        progress: Called after each iteration.

    Returns:
        The fitted weights and bias.
    """
    margins = objective.compute_signed_margins(vector)
    stalled_iterations = 0
    for iteration in range(max_iterations):
        residuals = objective.loss.compute_residuals(margins)
        gradient = _compute_gradient(objective, residuals, federation)
        gradient += objective.penalty * (vector - objective.anchor)
        hessian = _compute_hessian(objective, residuals, iteration, federation)
        direction = _compute_direction(objective, gradient, hessian, federation.noise)
        if np.abs(direction).max() < _TOLERANCE:
            break
        margin_changes = objective.compute_signed_margins(direction)
        step_size, is_significant = _search_line(
            objective, vector, direction, margins, margin_changes, federation
        )
        vector = vector + step_size * direction
        margins = margins + step_size * margin_changes
        progress(iteration + 1, max_iterations)
        stalled_iterations = 0 if is_significant else stalled_iterations + 1
        if stalled_iterations == 2:
            break
    progress(max_iterations, max_iterations)
    return vector


def _compute_gradient(objective: Objective, residuals: Doubles, federation: Federation) -> Doubles:
    derivatives = -residuals * objective.signs * objective.weights
    local_gradient = np.append(np.zeros(len(objective.basis.bounds)), derivatives.sum())
    for block in iter_blocks(np.flatnonzero(derivatives)):
        terms = objective.basis.compute_terms(objective.rows.values, block, single_precision=True)
        local_gradient[:-1] += terms @ derivatives[block].astype(terms.dtype)
    return sum_floats(
        local_gradient,
        objective.loss.max_residual * objective.fraud_weight * objective.bounds,
        federation,
    )


def _compute_hessian(
    objective: Objective, residuals: Doubles, iteration: int, federation: Federation
) -> Doubles:
    """Return the lower triangle of the pooled Hessian of the loss.

    The terms are divided by their bounds, so that every entry gets the same noise.
    """
    curvature = objective.loss.compute_curvatures(residuals) * objective.weights
    max_curvature = objective.loss.max_curvature * objective.fraud_weight
    if np.count_nonzero(curvature) > _MAX_HESSIAN_ROWS:
        # Rows of low curvature are sampled and reweighted, but never beyond the sensitivity.
        min_curvature = min(
            curvature.sum() / _MAX_HESSIAN_ROWS, max_curvature if federation.noise else np.inf
        )
        is_sampled = (
            np.random.default_rng(iteration).random(len(residuals)) * min_curvature < curvature
        )
        curvature = np.where(is_sampled, np.maximum(curvature, min_curvature), 0)
    size = len(objective.bounds)
    hessian = np.zeros((size, size))
    for block in iter_blocks(np.flatnonzero(curvature)):
        terms = objective.basis.compute_terms(objective.rows.values, block, single_precision=True)
        terms = np.vstack([terms, np.ones(len(block), terms.dtype)])
        terms *= np.sqrt(curvature[block])
        hessian += terms @ terms.T
    hessian /= np.outer(objective.bounds, objective.bounds)
    lower = np.tri(size, dtype=np.bool_)
    noise_factor = _HESSIAN_NOISE_FACTOR if federation.noise else 1
    hessian[lower] = sum_floats(hessian[lower], max_curvature * noise_factor, federation)
    return hessian * lower


def _compute_direction(
    objective: Objective, gradient: Doubles, hessian: Doubles, noise: float
) -> Doubles:
    """Return the Newton direction, damped by the largest eigenvalue that noise alone would give."""
    bounds = objective.bounds
    max_curvature = objective.loss.max_curvature * objective.fraud_weight
    damping = 2 * math.sqrt(len(bounds)) * noise * _HESSIAN_NOISE_FACTOR * max_curvature
    while True:
        direction = -gradient / bounds
        matrix = hessian + np.diag(objective.penalty / (bounds * bounds) + damping)
        if _solve_cholesky(matrix, direction):
            return direction / bounds
        damping = max(2 * damping, 1e-7)


def _search_line(
    objective: Objective,
    vector: Doubles,
    direction: Doubles,
    margins: Doubles,
    margin_changes: Doubles,
    federation: Federation,
) -> tuple[float, bool]:
    """Return the step size that minimizes the objective, and whether it falls beyond the noise."""
    max_change = math.fsum(np.abs(direction) * objective.bounds)
    if federation.noise:
        max_change = min(max_change, _MAX_MARGIN_CHANGE)
    weighted_changes = np.clip(margin_changes, -max_change, max_change) * objective.weights
    local_slopes = [
        -(objective.loss.compute_residuals(margins + step_size * margin_changes) @ weighted_changes)
        for step_size in _STEP_SIZES
    ]
    bound = max_change * objective.loss.max_residual * objective.fraud_weight
    slopes = sum_floats(local_slopes, bound, federation)
    slopes += math.fsum(objective.penalty * (vector - objective.anchor) * direction)
    slopes += math.fsum(objective.penalty * direction * direction) * _STEP_SIZES
    is_significant = bool(slopes[0] < -2 * federation.noise * bound)
    if (slopes < 0).all():
        return float(_STEP_SIZES[-1]), is_significant
    upper = int((slopes >= 0).argmax())
    if not upper:
        return 0.0, False
    fraction = slopes[upper - 1] / (slopes[upper - 1] - slopes[upper])
    step_size = _STEP_SIZES[upper - 1] + fraction * (_STEP_SIZES[upper] - _STEP_SIZES[upper - 1])
    return float(step_size), is_significant


@kernel
def _solve_cholesky(lower: Doubles, vector: Doubles) -> bool:
    """Solve a symmetric linear system by Cholesky decomposition, in place.

    Args:
        lower: The lower triangle of the matrix, which is overwritten with its Cholesky factor.
        vector: The right-hand side, which is overwritten with the solution.

    Returns:
        False if the matrix is not positive definite.
    """
    size = len(vector)
    for i in range(size):
        for j in range(i + 1):
            remainder = lower[i, j]
            for k in range(j):
                remainder -= lower[i, k] * lower[j, k]
            if j < i:
                lower[i, j] = remainder / lower[j, j]
            elif remainder > 1e-12:
                lower[i, i] = math.sqrt(remainder)
            else:
                return False
        for k in range(i):
            vector[i] -= lower[i, k] * vector[k]
        vector[i] /= lower[i, i]
    for i in range(size - 1, -1, -1):
        for k in range(i + 1, size):
            vector[i] -= lower[k, i] * vector[k]
        vector[i] /= lower[i, i]
    return True
