"""Robust aggregation rules, which keep a minority of banks from controlling the result.

Each bank has the same weight, since the row count that it claims cannot be verified. Updates are
the rows of a matrix. Sums use `cumsum`, which adds in a fixed order and so gives the same bits at
every bank.
"""

from collections.abc import Callable

import numpy as np

from fedledger_node.statistics.arrays import Doubles
from fedledger_registry.errors import InvalidInputError

RobustRule = Callable[[Doubles], Doubles]

MIN_UPDATES = 3


def compute_median(updates: Doubles) -> Doubles:
    """Return the median of each parameter over `updates`."""
    return _trim_and_average(updates, (len(updates) - 1) // 2)


def compute_trimmed_mean(updates: Doubles) -> Doubles:
    """Return each parameter's mean without its highest and lowest fifth (at least one of each)."""
    return _trim_and_average(updates, max(len(updates) // 5, 1))


def compute_multi_krum(updates: Doubles) -> Doubles:
    """Return the mean of the `updates` closest to their neighbours (Blanchard et al., 2017)."""
    faulty_count = max((len(updates) - 3) // 2, 1)
    neighbour_count = max(len(updates) - faulty_count - 2, 1)
    distances = np.sort([_compute_squared_norms(updates - update) for update in updates], axis=1)
    scores = distances[:, 1 : 1 + neighbour_count].cumsum(axis=1)[:, -1]
    return _compute_mean(updates[np.argsort(scores, kind="stable")[:-faulty_count]])


def compute_norm_clipped_mean(updates: Doubles) -> Doubles:
    """Return the mean of `updates`, after clipping each to the median L2 norm."""
    norms = np.sqrt(_compute_squared_norms(updates))
    max_norm = compute_median(norms[:, None])[0]
    factors = np.divide(max_norm, norms, out=np.ones(len(updates)), where=norms > max_norm)
    return _compute_mean(updates * factors[:, None])


ROBUST_RULES: dict[str, RobustRule] = {
    "median": compute_median,
    "trimmed_mean": compute_trimmed_mean,
    "multi_krum": compute_multi_krum,
    "norm_clipping": compute_norm_clipped_mean,
}
"""The keys are values in signed plans and policies, and must not change."""


def get_robust_rule(name: str) -> RobustRule:
    """Return the robust rule called `name`.

    Raises:
        InvalidInputError: If there is no such rule.
    """
    if name not in ROBUST_RULES:
        raise InvalidInputError(
            f"There is no aggregation {name!r}.", f"Choose from {', '.join(ROBUST_RULES)}."
        )
    return ROBUST_RULES[name]


def _trim_and_average(updates: Doubles, trim_count: int) -> Doubles:
    return _compute_mean(np.sort(updates, axis=0)[trim_count : len(updates) - trim_count])


def _compute_mean(updates: Doubles) -> Doubles:
    mean: Doubles = updates.cumsum(axis=0)[-1] / len(updates)
    return mean


def _compute_squared_norms(updates: Doubles) -> Doubles:
    return (updates * updates).cumsum(axis=1)[:, -1]
