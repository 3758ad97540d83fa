"""Ranking metrics with bootstrap confidence intervals, and the precision-recall curve."""

from dataclasses import dataclass

import numpy as np

from fedledger_node.schemas.evaluations import Curve, Estimate, Gain
from fedledger_node.statistics.arrays import BoolArray, Doubles, FloatArray, Int64Array
from fedledger_node.statistics.ranking import (
    ClassCounts,
    assign_bins,
    downsample,
    find_fraud_thresholds,
)

GROUP_COUNT = 500
_RESAMPLE_COUNT = 500
_MAX_RESAMPLED_THRESHOLDS = 1_024
_MAX_CURVE_POINTS = 200
_MIN_FRAUD_GROUPS_FOR_RESAMPLING = 30


@dataclass(frozen=True)
class BootstrapResult:
    """One model's average precision and ROC AUC, on all rows and in each resample."""

    counts: ClassCounts
    metrics: Doubles
    resampled_metrics: Doubles
    unseen_share: float
    """With few frauds, a 95% bound on the share of frauds unlike any in the sample. Otherwise 0."""

    def compute_estimates(self) -> dict[str, Estimate]:
        """Return each metric with its 95% interval, by the metric's name."""
        return _build_estimates(self.metrics, self.resampled_metrics, self.unseen_share, 0.0)

    def compute_gain_over(self, other: BootstrapResult) -> Gain:
        """Return the paired difference from `other`, which the same `Bootstrap` produced."""
        resampled_differences = self.resampled_metrics - other.resampled_metrics
        differences = self.metrics - other.metrics
        return Gain(**_build_estimates(differences, resampled_differences, self.unseen_share, -1.0))


class Bootstrap:
    """A bootstrap over groups of rows, which uses the same resamples for every model.

    A resample is a weight for each group, so all resamples together take one matrix product.
    """

    def __init__(self, labels: BoolArray, groups: Int64Array) -> None:
        """`groups` has each row's group, below `GROUP_COUNT`. Dependent rows share a group."""
        self._labels = labels
        self._groups = groups
        probabilities = np.full(GROUP_COUNT, 1 / GROUP_COUNT)
        weights = np.random.default_rng(0).multinomial(GROUP_COUNT, probabilities, _RESAMPLE_COUNT)
        self._weights = weights.astype(np.float64)
        # Resamples contain only the frauds that were seen, so a few of them vary too little.
        fraud_group_count = max(len(np.unique(groups[labels])), 1)
        has_few_frauds = fraud_group_count < _MIN_FRAUD_GROUPS_FOR_RESAMPLING
        self._unseen_share = 1 - 0.05 ** (1 / fraud_group_count) if has_few_frauds else 0.0

    def evaluate(self, scores: FloatArray) -> BootstrapResult:
        """Return the metrics of one model's `scores`."""
        thresholds = find_fraud_thresholds(scores, self._labels)
        bins = assign_bins(scores, thresholds)
        counts = ClassCounts.from_bins(bins, self._labels, (2 * len(thresholds) + 1,))
        metrics = counts.compute_metrics()

        if len(thresholds) > _MAX_RESAMPLED_THRESHOLDS:
            thresholds = downsample(thresholds, _MAX_RESAMPLED_THRESHOLDS)
            bins = assign_bins(scores, thresholds)
        bin_count = 2 * len(thresholds) + 1
        group_bins = self._groups * bin_count + bins
        by_group = ClassCounts.from_bins(group_bins, self._labels, (GROUP_COUNT, bin_count))
        coarse = ClassCounts(by_group.frauds.sum(0), by_group.legitimate.sum(0))
        resampled = ClassCounts(
            self._weights @ by_group.frauds, self._weights @ by_group.legitimate
        )
        # The shift removes the bias that the downsampled thresholds introduce.
        shift = (metrics - coarse.compute_metrics())[:, None]
        resampled_metrics = (resampled.compute_metrics() + shift).clip(0, 1)
        return BootstrapResult(counts, metrics, resampled_metrics, self._unseen_share)


def build_curve(counts: ClassCounts) -> Curve:
    """Return the precision-recall curve of `counts`, with points at bins that contain frauds."""
    true_positives = counts.frauds.cumsum()
    indices = downsample(np.flatnonzero(counts.frauds), _MAX_CURVE_POINTS)
    alert_counts = (true_positives + counts.legitimate.cumsum())[indices]
    return Curve(
        recall=(true_positives[indices] / true_positives[-1]).tolist(),
        precision=(true_positives[indices] / alert_counts).tolist(),
    )


def _build_estimates(
    metrics: Doubles, resampled_metrics: Doubles, unseen_share: float, minimum: float
) -> dict[str, Estimate]:
    """Return percentile intervals, widened in case `unseen_share` of frauds has `minimum` or 1."""
    lows, highs = np.nanquantile(resampled_metrics, [0.025, 0.975], axis=1)
    lows = np.minimum(lows, metrics + unseen_share * (minimum - metrics))
    highs = np.maximum(highs, metrics + unseen_share * (1 - metrics))
    return {
        name: Estimate(value=value, low=low, high=high)
        for name, value, low, high in zip(Gain.model_fields, metrics, lows, highs, strict=True)
    }
