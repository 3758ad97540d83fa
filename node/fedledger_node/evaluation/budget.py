"""Metrics, calibration and the threshold for a bank that reviews a fixed number of alerts a day."""

from dataclasses import dataclass

import numpy as np

from fedledger_node.data.times import SECONDS_PER_DAY
from fedledger_node.schemas.evaluations import AtBudget, Calibration
from fedledger_node.statistics.arrays import BoolArray, Doubles, FloatArray, Int64Array
from fedledger_node.statistics.ranking import downsample

_MAX_CALIBRATION_POINTS = 256


@dataclass(frozen=True)
class RowMetadata:
    """The columns of the evaluated rows other than their features."""

    labels: BoolArray
    days: Int64Array
    """Each row's day, numbered consecutively from zero in time order."""
    cards: Int64Array | None = None
    """Each row's card, numbered from zero. A row without a card has a number of its own."""
    amounts: Doubles | None = None
    uncovered_days: float = 0.0
    """The parts of the first and the last day that lie outside the rows' period, in days."""

    @property
    def day_count(self) -> int:
        """The number of distinct days."""
        return int(self.days.max()) + 1

    def compute_max_alerts(self, alerts_per_day: int) -> int:
        """Return the alert budget for the rows' period, in which a partial day counts in part."""
        return round(alerts_per_day * (self.day_count - self.uncovered_days))


def compute_uncovered_days(seconds_of_day: Doubles, days: Int64Array) -> float:
    """Return `RowMetadata.uncovered_days` for rows at the times `seconds_of_day` on `days`."""
    if not np.ptp(seconds_of_day):  # The times are dates, so every day is complete.
        return 0.0
    start = seconds_of_day[days == 0].min()
    end = seconds_of_day[days == days.max()].max()
    return float(start + SECONDS_PER_DAY - end) / SECONDS_PER_DAY


def evaluate_at_budget(rows: RowMetadata, scores: FloatArray, alerts_per_day: int) -> AtBudget:
    """Return the metrics of reviewing each day's `alerts_per_day` highest `scores`.

    Of two equal scores, the earlier row is reviewed first.
    """
    order = np.lexsort((-scores, rows.days))
    indices_by_day = np.split(order, np.cumsum(np.bincount(rows.days))[:-1])
    alerts = np.concatenate([indices[:alerts_per_day] for indices in indices_by_day])
    true_positives = alerts[rows.labels[alerts]]
    amount_recall = None
    if rows.amounts is not None:
        amounts = np.abs(np.nan_to_num(rows.amounts))  # Some exports write debits as negative.
        if fraud_amount := amounts[rows.labels].sum():
            amount_recall = min(amounts[true_positives].sum() / fraud_amount, 1)
    return AtBudget(
        alerts=len(alerts),
        caught=len(true_positives),
        precision=len(true_positives) / len(alerts),
        recall=len(true_positives) / max(int(rows.labels.sum()), 1),
        card_precision=_compute_card_precision(rows, indices_by_day, alerts_per_day),
        value_caught=amount_recall,
    )


def fit_calibration(scores: FloatArray, labels: BoolArray, max_alerts: int) -> Calibration:
    """Fit the fraud probability of `scores` by isotonic regression, and choose a threshold.

    Args:
        scores: Each row's score.
        labels: Whether each row is a fraud.
        max_alerts: The alert budget for all of these rows.

    Returns:
        A curve with one point at the mean score of each step of the regression, and the lowest
        threshold that gives at most `max_alerts` alerts on these rows.
    """
    from scipy.optimize import isotonic_regression

    distinct_scores, inverse, counts = np.unique(scores, return_inverse=True, return_counts=True)
    fit = isotonic_regression(np.bincount(inverse, labels) / counts, weights=counts)
    step_starts = fit.blocks[:-1]
    step_scores = np.add.reduceat(distinct_scores * counts, step_starts) / fit.weights
    step_scores = step_scores.clip(
        distinct_scores[step_starts], distinct_scores[fit.blocks[1:] - 1]
    )
    step_scores = downsample(step_scores, _MAX_CALIBRATION_POINTS)
    probabilities = downsample(fit.x[step_starts], _MAX_CALIBRATION_POINTS).clip(0, 1)
    if len(step_scores) < 2:
        step_scores = np.array([0.0, 1.0])
        probabilities = probabilities.repeat(2)
    thresholds_within_budget = distinct_scores[counts[::-1].cumsum()[::-1] <= max_alerts]
    return Calibration(
        scores=step_scores.tolist(),
        probabilities=probabilities.tolist(),
        threshold=next(iter(thresholds_within_budget), distinct_scores[-1]),
        brier_before=np.mean((scores - labels) ** 2),
        brier_after=np.mean((np.interp(scores, step_scores, probabilities) - labels) ** 2),
    )


def _compute_card_precision(
    rows: RowMetadata, indices_by_day: list[Int64Array], cards_per_day: int
) -> float | None:
    """Average the daily precision over cards. A detected card is blocked and not reviewed again."""
    if rows.cards is None:
        return None
    is_blocked = np.zeros(rows.cards.max() + 1, np.bool_)
    daily_precisions = []
    for day_indices in indices_by_day:
        indices = day_indices[~is_blocked[rows.cards[day_indices]]]
        cards = rows.cards[indices]
        reviewed = cards[np.sort(np.unique(cards, return_index=True)[1])[:cards_per_day]]
        detected = np.intersect1d(reviewed, cards[rows.labels[indices]])
        is_blocked[detected] = True
        if len(reviewed):
            daily_precisions.append(len(detected) / len(reviewed))
    return float(np.mean(daily_precisions))
