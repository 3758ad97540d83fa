"""Training of logistic regression and the SVM, in joint and averaged mode."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from fedledger_node.features.fitting import DENSE_ENCODINGS
from fedledger_node.features.rows import Feature, Rows
from fedledger_node.federation.seam import Alone, Federation
from fedledger_node.learning.deterministic_random import generate_normal, generate_uniform
from fedledger_node.learning.family import (
    Averaged,
    Family,
    Progress,
    WeightedParams,
    count_classes,
)
from fedledger_node.learning.feature_scaling import compute_feature_scales
from fedledger_node.learning.linear.model import MAX_TERMS, Basis, Linear
from fedledger_node.learning.linear.newton import LOGISTIC, Objective, make_squared_hinge, minimize
from fedledger_node.learning.predictors import log_odds_of
from fedledger_node.learning.sums import compute_clip_limits
from fedledger_node.statistics.arrays import Doubles
from fedledger_registry.errors import InvalidInputError, TooLargeError

# Margins are clipped to this limit for Platt scaling.
_PLATT_MARGIN_LIMIT = 4.0


class LinearParams(WeightedParams):
    """The parameters of logistic regression, which the SVM shares."""

    usual_bounds: ClassVar = {"iterations": (1, 100)}

    l2: float = Field(1.0, ge=1e-6, le=1e6, description="The penalty; scikit-learn's 1 / C.")
    iterations: int = Field(30, ge=1, le=1000, description="The maximum Newton iterations.")
    proximal: float = Field(0.0, ge=0, le=1e6, description="The FedProx proximal coefficient.")


class SvmParams(LinearParams):
    """The parameters of the support vector machine."""

    usual_bounds: ClassVar = LinearParams.usual_bounds | {"components": (1, 1024)}

    kernel: Literal["rbf", "linear"] = "rbf"
    components: int = Field(256, ge=1, le=MAX_TERMS, description="Random Fourier features.")
    gamma: float = Field(1.0, gt=0, le=1e3, description="The RBF kernel's inverse width.")


def fit_linear_model(
    rows: Rows, params: LinearParams, federation: Federation, progress: Progress
) -> Linear:
    """Fit logistic regression or, given `SvmParams`, an SVM in joint mode.

    Args:
        rows: This bank's training rows.
        params: The family's parameters.
        federation: The banks of the round.
        progress: Called after each Newton iteration.

    Returns:
        The fitted model, which is the same at every bank.

    Raises:
        TooLargeError: If there are more than `MAX_TERMS` encoded features.
        InvalidInputError: If the pooled rows lack a class.
    """
    objective, start = _build_objective(rows, params, federation, None)
    vector = minimize(objective, start.vector, params.iterations, federation, progress)
    return _calibrate_model(objective, vector, federation)


@dataclass(frozen=True)
class _LinearLearner:
    """A `Learner` whose vector ends with the slope and offset, which calibrate an SVM."""

    objective: Objective
    params: LinearParams
    initial: Doubles
    weight: int
    row_bound = None

    def improve(self, vector: Doubles, step: int) -> Doubles:
        global_vector = vector[:-2]
        proximal = self.params.proximal
        penalty = self.objective.penalty + proximal
        anchor = global_vector * proximal / penalty if proximal else 0.0
        objective = replace(self.objective, penalty=penalty, anchor=anchor)
        local_vector = minimize(objective, global_vector, self.params.iterations, Alone())
        return _flatten_model(_calibrate_model(objective, local_vector, Alone()))

    def predictor(self, vector: Doubles) -> Linear:
        return Linear(self.objective.basis, vector[:-2], *vector[-2:].tolist())


def _make_learner(
    rows: Rows, params: LinearParams, federation: Federation, start: Linear | None
) -> _LinearLearner:
    objective, start = _build_objective(rows, params, federation, start)
    has_both_classes = rows.labels.any() and not rows.labels.all()
    return _LinearLearner(
        objective, params, _flatten_model(start), len(rows.labels) if has_both_classes else 0
    )


def _flatten_model(model: Linear) -> Doubles:
    return np.append(model.vector, [model.slope, model.offset])


def _build_objective(
    rows: Rows, params: LinearParams, federation: Federation, start: Linear | None
) -> tuple[Objective, Linear]:
    """Return the objective and the initial model, which is `start` if one is given."""
    if len(rows.features) > MAX_TERMS:
        raise TooLargeError(
            f"The task has {len(rows.features):,} encoded features; "
            f"a linear model takes {MAX_TERMS:,} at most.",
            "Use fewer features or bins.",
        )
    component_count = (
        params.components if isinstance(params, SvmParams) and params.kernel == "rbf" else 0
    )
    if start and len(start.basis.phases) != component_count:
        raise InvalidInputError(
            "The start version has another kernel or number of components: "
            f"{len(start.basis.phases)} Fourier features, not {component_count}.",
            "Set kernel and components to the values of that version's round.",
        )
    row_count, fraud_count = count_classes(rows, federation)
    fraud_weight = params.get_fraud_weight(row_count, fraud_count)
    basis = start.basis if start else _build_basis(rows, params, row_count, federation)
    penalty = np.full(len(basis.bounds) + 1, params.l2)
    if isinstance(params, SvmParams):
        loss = make_squared_hinge(2 if federation.noise else 1024)
        bias = 0.0
        if len(basis.phases):
            # This compensates for the factor sqrt(2 / n), which the cosine terms omit.
            penalty[:-1] *= len(basis.phases) / 2
    else:
        loss = LOGISTIC
        bias = log_odds_of(fraud_weight * fraud_count / (row_count - fraud_count))
        penalty[-1] = 0
    start = start or Linear(basis, np.append(np.zeros(len(basis.bounds)), bias))
    return Objective(rows, basis, loss, penalty, fraud_weight=fraud_weight), start


def _build_basis(rows: Rows, params: LinearParams, row_count: int, federation: Federation) -> Basis:
    limits = compute_clip_limits(rows.values, row_count, federation)
    if not isinstance(params, SvmParams) or params.kernel == "linear":
        return Basis.from_limits(limits)
    scales = compute_feature_scales(rows, limits, federation) * math.sqrt(2 * params.gamma)
    return Basis(
        limits,
        generate_normal((params.components, len(limits)), params.seed, "frequencies") * scales,
        generate_uniform((params.components,), params.seed, "phases") * (2 * math.pi),
    )


def _calibrate_model(objective: Objective, vector: Doubles, federation: Federation) -> Linear:
    """Return the model for `vector`, with Platt scaling (1999) of an SVM's margins."""
    if objective.loss is LOGISTIC:
        return Linear(objective.basis, vector)
    margins = objective.basis.compute_margins(objective.rows.values, vector, single_precision=True)
    rows = Rows((Feature("margin"),), margins.astype(np.float32)[None], objective.rows.labels)
    platt_objective = Objective(
        rows,
        Basis.from_limits(np.array([_PLATT_MARGIN_LIMIT])),
        LOGISTIC,
        penalty=np.ones(2),
        anchor=np.array([2.0, 0.0]),
        fraud_weight=objective.fraud_weight,
    )
    slope, offset = minimize(platt_objective, np.array([2.0, 0.0]), 10, federation).tolist()
    return Linear(objective.basis, vector, slope, offset)


LOGISTIC_REGRESSION = Family(
    LinearParams,
    fit_linear_model,
    replace(DENSE_ENCODINGS, numbers="bins", cycles="bins"),
    Averaged(_make_learner),
    membership_visible_modes=("joint", "averaged"),
)
SVM = Family(
    SvmParams,
    fit_linear_model,
    replace(DENSE_ENCODINGS, scale="log"),
    Averaged(_make_learner),
    membership_visible_modes=("joint", "averaged"),
)
