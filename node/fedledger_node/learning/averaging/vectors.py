"""Averaged mode for a parameter vector: federated averaging, or a robust rule."""

from collections.abc import Callable, Iterator

import numpy as np

from fedledger_node.features.rows import Rows
from fedledger_node.federation.gather import all_gather
from fedledger_node.federation.quantiles import SIGNIFICANCE_SIGMAS
from fedledger_node.federation.seam import COUNT, UNBOUNDED, Federation
from fedledger_node.learning.averaging.robust import MIN_UPDATES, RobustRule
from fedledger_node.learning.family import (
    Averaged,
    Learner,
    Params,
    Predictor,
    Progress,
    make_zero_weight_error,
)
from fedledger_node.learning.stopping import run_steps, select_rows
from fedledger_node.learning.sums import FIXED_POINT_SCALE, sum_floats, to_fixed_point
from fedledger_node.statistics.arrays import Doubles, Int64Array
from fedledger_node.statistics.jit import kernel
from fedledger_registry.errors import IntegrityError, InvalidInputError

_Aggregate = Callable[[Doubles, Doubles], Doubles]
"""Computes the next global vector from the current one and this bank's local vector."""

MIN_VISIBLE_CLASS_ROWS = 10
"""The minimum number of rows of a class that may contribute to an update that members see."""

MIN_PACKED_PARAMETERS = 1 << 15
"""Below this many parameters, the extra sum that packing needs costs more than it saves."""


def fit_by_averaging(
    strategy: Averaged,
    rows: Rows,
    params: Params,
    federation: Federation,
    progress: Progress,
    start: Predictor | None = None,
    rule: RobustRule | None = None,
) -> Predictor:
    """Train by federated averaging: each step aggregates the banks' changes to a global vector.

    Args:
        strategy: How the family builds its local learner.
        rows: This bank's training rows.
        params: The family's parameters.
        federation: The banks of the round.
        progress: Called after each step.
        start: The model to continue from, if any.
        rule: A robust rule, which needs visible updates, or None for the mean weighted by rows.

    Returns:
        The global model, which is the same at every bank.

    Raises:
        InvalidInputError: If too few banks can train, or this bank's update is not finite.
        IntegrityError: If a bank sends an update of the wrong length.
    """

    def iter_models(training_rows: Rows) -> Iterator[Predictor]:
        learner = strategy.learner(
            _drop_small_classes(training_rows) if rule else training_rows, params, federation, start
        )
        aggregate = (
            _make_robust_aggregator(rule, learner, federation)
            if rule
            else _make_weighted_aggregator(learner, federation)
        )
        vector = learner.initial
        for step in range(params.steps):
            local_vector = learner.improve(vector, step) if learner.weight else vector
            vector = aggregate(vector, local_vector)
            yield learner.predictor(vector)

    return run_steps(iter_models, rows, params, federation, progress)


def _drop_small_classes(rows: Rows) -> Rows:
    """Drop any class with so few rows that their values could be read from a visible update."""
    class_sizes = np.bincount(rows.labels, minlength=2)
    return select_rows(rows, (class_sizes >= MIN_VISIBLE_CLASS_ROWS)[rows.labels.astype(np.intp)])


def _make_weighted_aggregator(learner: Learner, federation: Federation) -> _Aggregate:
    weight = learner.weight
    sensitivity = COUNT
    if learner.row_bound is None and federation.noise:
        # An exact sum lacks the banks' secret weights, so its divisor must be exact too. To keep
        # the row count hidden, the bank keeps only its two leading bits.
        dropped_bits = max(weight.bit_length() - 2, 0)
        weight = weight >> dropped_bits << dropped_bits
        sensitivity = UNBOUNDED
    row_count = int(federation.sum(np.array([weight], np.int64), sensitivity)[0])
    if row_count <= SIGNIFICANCE_SIGMAS * federation.noise:
        raise make_zero_weight_error()

    def aggregate(vector: Doubles, local_vector: Doubles) -> Doubles:
        if learner.row_bound is None and len(vector) >= MIN_PACKED_PARAMETERS:
            return _average_packed(vector, local_vector, weight / row_count, federation)
        weighted_change = weight * (local_vector - vector)
        return vector + sum_floats(weighted_change, learner.row_bound, federation) / row_count

    return aggregate


def _make_robust_aggregator(
    rule: RobustRule, learner: Learner, federation: Federation
) -> _Aggregate:
    def aggregate(vector: Doubles, local_vector: Doubles) -> Doubles:
        slots = all_gather(
            to_fixed_point(local_vector - vector if learner.weight else []), federation
        )
        updates = [update for update in slots if len(update)]
        if not updates:
            raise make_zero_weight_error()
        if any(len(update) != len(vector) for update in updates):
            raise IntegrityError(f"A bank sent an update whose length is not {len(vector)}.")
        if len(updates) < MIN_UPDATES:
            raise InvalidInputError(
                f"A robust rule needs the updates of {MIN_UPDATES} banks, and got {len(updates)}.",
                f"Use no rule, or add banks with {MIN_VISIBLE_CLASS_ROWS} rows of each class.",
            )
        return vector + rule(np.array(updates) / FIXED_POINT_SCALE)

    return aggregate


def _average_packed(
    vector: Doubles, local_vector: Doubles, weight_fraction: float, federation: Federation
) -> Doubles:
    """Return `vector` plus every bank's change, weighted by its `weight_fraction`, without noise.

    Two parameters share each int64 element, which halves what is masked and sent. A first sum
    bounds the total change. With five banks the result keeps 26 bits of that bound, more than the
    24 bits of the float32 in which a network trains.
    """
    local_bound = weight_fraction * _find_max_change(vector, local_vector)
    bound = (
        float(sum_floats([local_bound], None, federation)[0])
        + federation.bank_count / FIXED_POINT_SCALE
    )
    unit = bound * federation.bank_count / 2**29
    packed = np.empty((len(vector) + 1) // 2, np.int64)
    _pack_changes(vector, local_vector, weight_fraction / unit, packed)
    return _add_packed_changes(vector, federation.sum(packed, UNBOUNDED), unit)


@kernel
def _find_max_change(vector: Doubles, local_vector: Doubles) -> float:
    """Return the largest absolute difference between the vectors, or NaN if any is NaN.

    Magnitudes are compared by their bit patterns, among which those of NaN are the highest.
    """
    max_bits = np.int64(0)
    for i in range(len(vector)):
        max_bits = max(max_bits, np.float64(abs(local_vector[i] - vector[i])).view(np.int64))
    return float(np.int64(max_bits).view(np.float64))


@kernel
def _pack_changes(
    vector: Doubles, local_vector: Doubles, factor: float, packed: Int64Array
) -> None:
    """Write the changes, times `factor`, to `packed` as pairs of 32-bit integers."""
    for i in range(len(vector) // 2):
        low = np.int32(np.rint((local_vector[2 * i] - vector[2 * i]) * factor))
        high = np.int32(np.rint((local_vector[2 * i + 1] - vector[2 * i + 1]) * factor))
        packed[i] = (np.int64(high) << 32) + low
    if len(vector) % 2:
        packed[-1] = np.int64(np.rint((local_vector[-1] - vector[-1]) * factor))


@kernel
def _add_packed_changes(vector: Doubles, totals: Int64Array, unit: float) -> Doubles:
    """Return `vector` plus the changes that are packed in `totals`, each times `unit`."""
    result = np.empty(len(vector))
    for i in range(len(vector) // 2):
        low = np.int32(totals[i])
        high = np.int32((totals[i] + 2**31) >> 32)
        result[2 * i] = vector[2 * i] + low * unit
        result[2 * i + 1] = vector[2 * i + 1] + high * unit
    if len(vector) % 2:
        result[-1] = vector[-1] + totals[-1] * unit
    return result
