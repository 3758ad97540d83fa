"""Early stopping, and the step loop of averaged mode that uses it.

The validation rows are chosen by their hashes, so they do not depend on which bank holds them.
"""

from collections.abc import Callable, Iterator

import numpy as np

from fedledger_node.features.rows import Rows
from fedledger_node.federation.seam import Federation, Sensitivity, Summand
from fedledger_node.learning.deterministic_random import derive_salt, hash_rows
from fedledger_node.learning.family import (
    Params,
    Predictor,
    Progress,
    StoppingParams,
    WeightedParams,
    count_classes,
)
from fedledger_node.statistics.arrays import BoolArray, FloatArray, Int64Array

_LOSS_SCALE = 1 << 24
"""The fixed-point scale of the loss: the integer that stands for a squared error of one."""


def get_validation_mask(rows: Rows, params: StoppingParams, federation: Federation) -> BoolArray:
    """Return which `rows` are for validation, by their hashes. None are if `patience` is zero.

    The hash includes the bank's private seed. Otherwise a member could propose two values of
    `validation` that enclose a known row's hash, and get two rounds that differ in only that row.
    """
    if not params.patience:
        return np.zeros(len(rows.labels), np.bool_)
    seed = params.seed + federation.private_seed
    row_hashes = hash_rows(rows, int(derive_salt(seed, "validation")))
    return row_hashes < int(params.validation * 2**32)


def select_rows(rows: Rows, mask: BoolArray) -> Rows:
    """Return the `rows` for which `mask` is true, without a copy if it is true for all."""
    if mask.all():
        return rows
    return Rows(rows.features, rows.values.compress(mask, axis=1), rows.labels[mask])


class EarlyStopping:
    """Tracks the pooled Brier score, to which a row adds at most one."""

    def __init__(self, params: StoppingParams, federation: Federation, fraud_weight: float = 1):
        self._patience = params.patience
        self._federation = federation
        self._legitimate_weight = 1 / fraud_weight
        self._losses: list[int] = []

    @property
    def best_step(self) -> int:
        """The number of steps, counted from one, after which the loss was lowest."""
        return 1 + self._losses.index(min(self._losses))

    def should_stop(self, scores: FloatArray, labels: BoolArray) -> bool:
        """Record the loss after a step, using one sum.

        Args:
            scores: The model's scores for this bank's validation rows.
            labels: The labels of those rows.

        Returns:
            Whether `patience` steps have passed without a lower loss.
        """
        return self.record_loss(self._federation.sum(*self.compute_loss(scores, labels)))

    def compute_loss(self, scores: FloatArray, labels: BoolArray) -> Summand:
        """Return this bank's part of the loss, for a caller that adds it to its own exchange."""
        errors = np.clip(scores, 0, 1).astype(np.float64) - labels
        weights = np.where(labels, _LOSS_SCALE, _LOSS_SCALE * self._legitimate_weight)
        losses = errors * errors * weights
        return np.rint(losses).astype(np.int64).sum(keepdims=True), Sensitivity(_LOSS_SCALE)

    def record_loss(self, total: Int64Array) -> bool:
        """Record the `total` of `compute_loss`, and return what `should_stop` returns."""
        self._losses.append(int(total[0]))
        return len(self._losses) - self.best_step >= self._patience


def run_steps(
    iter_models: Callable[[Rows], Iterator[Predictor]],
    rows: Rows,
    params: Params,
    federation: Federation,
    progress: Progress,
) -> Predictor:
    """Run the steps of averaged mode, stopping early if `params` sets `patience`.

    Args:
        iter_models: Trains on the rows that it is given, and yields the model after each step.
        rows: This bank's rows, from which any validation rows are held out.
        params: The family's parameters.
        federation: The banks to pool the validation loss over.
        progress: Called after each step.

    Returns:
        The last model or, with early stopping, the one with the lowest validation loss.
    """
    early_stopping = None
    if isinstance(params, StoppingParams) and params.patience:
        fraud_weight = (
            params.get_fraud_weight(*count_classes(rows, federation))
            if isinstance(params, WeightedParams)
            else 1
        )
        early_stopping = EarlyStopping(params, federation, fraud_weight)
        is_validation = get_validation_mask(rows, params, federation)
        validation = select_rows(rows, is_validation)
        rows = select_rows(rows, ~is_validation)
    for step_count, model in enumerate(iter_models(rows), 1):
        progress(step_count, params.steps)
        should_stop = early_stopping and early_stopping.should_stop(
            model.scores(validation.values), validation.labels
        )
        if not early_stopping or early_stopping.best_step == step_count:
            best_model = model
        if should_stop:
            break
    return best_model
