"""Translating an alert threshold from one version's scores to another's."""

import math
from typing import NamedTuple

import numpy as np

from fedledger_node.data.columns import to_numbers
from fedledger_node.data.manifest import Snapshot
from fedledger_node.datasets.service import DatasetService
from fedledger_node.model.file import Model
from fedledger_node.statistics.arrays import Doubles

_MAX_SCORED_ROWS = 250_000
_MIN_COMPARED_ROWS = 10_000
_COMPARED_FRACTION = 0.2
_ALERT_TOLERANCE = 0.1
"""The relative change of the alert count up to which a threshold is kept."""
_MIN_ALERTS_FOR_RATE = 10


class ReferenceScores(NamedTuple):
    """A version's scores of the bank's latest rows, and the number of frauds among those rows."""

    scores: Doubles
    fraud_count: int


def compute_reference_scores(
    datasets: DatasetService, snapshot: Snapshot, row_count: int, model: Model
) -> ReferenceScores:
    """Score the latest rows of `snapshot`, which has `row_count` rows, with `model`.

    The latest rows are the most like today's payments, and by default were not trained on.

    Raises:
        InvalidInputError: The snapshot does not match the model's task.
    """
    task = model.pipeline.task
    table = datasets.read_table(snapshot, task, np.arange(row_count)[::-1] < _MAX_SCORED_ROWS)
    if task.time:
        table = table.sort(task.time, maintain_order=True)
    compared_count = max(_MIN_COMPARED_ROWS, int(table.height * _COMPARED_FRACTION))
    fraud_count = 0
    if task.label in table.columns:
        fraud_count = int((to_numbers(table[task.label].tail(compared_count)) == 1).sum())
    return ReferenceScores(model.scores(table)[-compared_count:], fraud_count)


def translate_threshold(threshold: float, old: ReferenceScores, new: ReferenceScores) -> float:
    """Return the threshold at which the `new` scores alert as often as the `old` at `threshold`.

    The result is `threshold` itself if the alert rates already agree within the tolerance. If the
    old version raised too few alerts to define a rate, the new one may raise up to one per fraud,
    so that a weak version does not silence its successor.
    """
    if threshold in (0.0, 1.0):  # These mean "always" and "never" for every version.
        return threshold
    old_alert_count = int((old.scores >= threshold).sum())
    minimum = maximum = old_alert_count * len(new.scores) / len(old.scores)
    if old_alert_count < _MIN_ALERTS_FOR_RATE:
        maximum = max(maximum, new.fraud_count)
    alert_count = int((new.scores >= threshold).sum())
    lower_bound = math.floor(minimum * (1 - _ALERT_TOLERANCE))
    if lower_bound <= alert_count <= math.ceil(maximum * (1 + _ALERT_TOLERANCE)):
        return threshold
    target_count = minimum if alert_count < minimum else maximum
    # Equal scores cannot be separated, so the attainable count nearest to the target is chosen.
    # Each threshold lies midway between two scores, so rounding cannot move a row across it.
    distinct_scores, counts = np.unique(new.scores, return_counts=True)
    bounds = np.concatenate([[0.0], distinct_scores, [1.0]])
    alert_counts = np.append(counts[::-1].cumsum()[::-1], 0)
    errors = np.abs(np.log1p(alert_counts) - math.log1p(target_count))
    index = int(errors.argmin())
    return float((bounds[index] + bounds[index + 1]) / 2)
