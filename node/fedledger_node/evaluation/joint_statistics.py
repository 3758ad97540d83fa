"""The statistics that a bank adds to the joint evaluation's sum, and the metrics that they give.

Every metric is a ratio of two totals, so noise with a mean of zero leaves it unbiased. No
statistic counts rows by score, because a member could recognize a row in a sparse bin.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedledger_node.evaluation.budget import RowMetadata, evaluate_at_budget
from fedledger_node.statistics.arrays import Doubles
from fedledger_node.statistics.ranking import ClassCounts, assign_bins, find_fraud_thresholds

NOISE_SCALES = {
    "frauds": 16.0,
    "legitimate": 16.0,
    "minority_class": 32.0,
    "alerts": 16.0,
    "average_precision": 10.0,
    "roc_auc": 3.0,
    "caught": 16.0,
    "average_precision_gain": 2.2,
    "roc_auc_gain": 2.2,
    "caught_gain": 8.0,
}
"""Each statistic's noise in rows, at `blur=1`. The gains get the least, since they need the most
precision. `benchmarks.joint_evaluation` measures the resulting intervals and membership leakage."""

SENSITIVITIES = {
    "frauds": 1.0,
    "legitimate": 1.0,
    "minority_class": 1.0,
    "alerts": 1.0,
    "average_precision": 22.0,
    "roc_auc": 1.0,
    "caught": 1.0,
}
"""The most that one row changes each statistic of a fixed model, for differential privacy.

A legitimate row lowers the precision at the k-th fraud by at most 1 / (k + 1). The sum of those
terms is below 22 for up to 2^31 frauds.
"""

SQUARED_L2_SENSITIVITY = len(SENSITIVITIES) - 1
"""In units of `SENSITIVITIES`. A row changes only one of `frauds` and `legitimate`."""

_AVERAGE_PRECISION_OFFSET = 0.5
"""Centering the numerator reduces the effect of the noise on the fraud count."""


class Ratio(NamedTuple):
    """A metric that equals `offset + (numerator - subtrahend) / denominator`, by statistic name."""

    numerator: str
    denominator: str
    offset: float = 0.0
    subtrahend: str | None = None

    def get_numerator(self, statistics: Mapping[str, float]) -> float:
        """Return the numerator minus the subtrahend in `statistics`."""
        return statistics[self.numerator] - (statistics[self.subtrahend] if self.subtrahend else 0)


GLOBAL_METRICS = {
    "average_precision": Ratio("average_precision", "frauds", _AVERAGE_PRECISION_OFFSET),
    "roc_auc": Ratio("roc_auc", "minority_class", 1.0),
    "precision": Ratio("caught", "alerts"),
    "recall": Ratio("caught", "frauds"),
}
BASELINE_METRICS = {
    name: ratio._replace(subtrahend=f"{ratio.numerator}_gain")
    for name, ratio in GLOBAL_METRICS.items()
}
GAIN_METRICS = {
    "average_precision": Ratio("average_precision_gain", "frauds"),
    "roc_auc": Ratio("roc_auc_gain", "minority_class"),
}


def compute_statistics(
    rows: RowMetadata, global_scores: Doubles, baseline_scores: Doubles | None, alerts_per_day: int
) -> dict[str, float]:
    """Return one bank's statistics. The gains are included only if there are `baseline_scores`."""
    fraud_count = int(rows.labels.sum())
    legitimate_count = len(rows.labels) - fraud_count
    minority_count = min(fraud_count, legitimate_count)

    def compute_numerators(scores: Doubles) -> dict[str, float]:
        average_precision, roc_auc = _compute_ranking_metrics(rows, scores)
        at_budget = evaluate_at_budget(RowMetadata(rows.labels, rows.days), scores, alerts_per_day)
        return {
            "average_precision": fraud_count * (average_precision - _AVERAGE_PRECISION_OFFSET),
            "roc_auc": minority_count * (roc_auc - 1),
            "caught": at_budget.caught,
        }

    numerators = compute_numerators(global_scores)
    statistics = numerators | {
        "frauds": fraud_count,
        "legitimate": legitimate_count,
        "minority_class": minority_count,
        "alerts": int(np.bincount(rows.days).clip(max=alerts_per_day).sum()),
    }
    if baseline_scores is not None:
        for name, value in compute_numerators(baseline_scores).items():
            statistics[f"{name}_gain"] = numerators[name] - value
    return statistics


def _compute_ranking_metrics(rows: RowMetadata, scores: Doubles) -> list[float]:
    """Return the average precision and the ROC AUC. An undefined one is 0, and has no weight."""
    if not rows.labels.any():
        return [0.0, 0.0]
    thresholds = find_fraud_thresholds(scores, rows.labels)
    bins = assign_bins(scores, thresholds)
    counts = ClassCounts.from_bins(bins, rows.labels, (2 * len(thresholds) + 1,))
    return [float(value) for value in np.nan_to_num(counts.compute_metrics())]
