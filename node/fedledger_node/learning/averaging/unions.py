"""Averaged mode for trees and prototypes: a weighted union of the banks' local models."""

from collections.abc import Iterator

import numpy as np

from fedledger_node.features.rows import Rows
from fedledger_node.federation.gather import all_gather, all_gather_bytes
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.deterministic_random import derive_salt
from fedledger_node.learning.family import (
    Params,
    Predictor,
    Progress,
    United,
    count_classes,
    make_zero_weight_error,
)
from fedledger_node.learning.predictors import (
    derive_warm_start_seed,
    deserialize_arrays,
    serialize_arrays,
)
from fedledger_node.learning.stopping import run_steps
from fedledger_registry.errors import IntegrityError


def fit_by_merging(
    strategy: United,
    rows: Rows,
    params: Params,
    federation: Federation,
    progress: Progress,
    start: Predictor | None = None,
    shift: float = 0,
) -> Predictor:
    """Train by merging every bank's new local model into the union at each step.

    Args:
        strategy: How the family fits and merges local models.
        rows: This bank's training rows. Their count is the weight of its model.
        params: The family's parameters.
        federation: The banks of the round, whose updates must be visible.
        progress: Called after each step.
        start: The model to continue from, if any.
        shift: Added to the log-odds of each new local model.

    Returns:
        The merged model, which is the same at every bank.

    Raises:
        InvalidInputError: If no bank can fit a model, or a bank's model is malformed.
        IntegrityError: If a bank sends an invalid weight.
    """

    def iter_models(training_rows: Rows) -> Iterator[Predictor]:
        count_classes(training_rows, federation)
        model = start
        earlier_steps = int(start is not None)
        seed = derive_warm_start_seed(params.seed, start)
        for step in range(params.steps):
            step_params = params.model_copy(update={"seed": int(derive_salt(seed, "step", step))})
            local_model = _fit_local_model(strategy, training_rows, step_params, model)
            models, weights = _exchange_models(strategy, local_model, training_rows, federation)
            if shift:
                models = [bank_model.shifted(shift) for bank_model in models]
            if model is not None:
                # Unless the models are additive, every step has the same weight, and the warm-start
                # model counts as one step.
                step_weight = 1 if strategy.additive else 1 / (earlier_steps + step + 1)
                current_weight = 1 if strategy.additive else 1 - step_weight
                weights = [current_weight, *(step_weight * weight for weight in weights)]
                models = [model, *models]
            model = strategy.union(models, weights)
            yield model

    return run_steps(iter_models, rows, params, federation, progress)


def _fit_local_model(
    strategy: United, rows: Rows, params: Params, model: Predictor | None
) -> Predictor | None:
    if strategy.needs_both_classes and (rows.labels.all() or not rows.labels.any()):
        return None
    return strategy.fit(rows, params, model)


def _exchange_models(
    strategy: United, local_model: Predictor | None, rows: Rows, federation: Federation
) -> tuple[list[Predictor], list[float]]:
    """Return the banks' validated local models, and each one's fraction of those banks' rows."""
    content = b""
    if local_model is not None:
        # Validate first, so that a malformed model is never sent.
        strategy.predictor.load(local_model.arrays(), rows.features)
        content = serialize_arrays(local_model.arrays())
    row_counts = all_gather(np.array([len(rows.labels) if content else 0], np.int64), federation)
    contents = all_gather_bytes(content, federation)
    if any(len(count) != 1 or count[0] < 0 for count in row_counts):
        raise IntegrityError("A bank sent a weight that is not a single non-negative row count.")
    weights = {bank: int(count[0]) for bank, count in enumerate(row_counts) if count[0]}
    if not weights:
        raise make_zero_weight_error()
    local_models = [
        strategy.predictor.load(deserialize_arrays(contents[bank], "a bank's model"), rows.features)
        for bank in weights
    ]
    return local_models, [weight / sum(weights.values()) for weight in weights.values()]
