"""Average precision and ROC AUC, computed from class counts by score."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedledger_node.statistics.arrays import BoolArray, Doubles, FloatArray, Int64Array


@dataclass(frozen=True)
class ClassCounts:
    """Row counts in score bins, by descending score along the last axis. A bin's rows are tied."""

    frauds: Doubles
    legitimate: Doubles

    @classmethod
    def from_bins(cls, bins: Int64Array, labels: BoolArray, shape: tuple[int, ...]) -> Self:
        """Count each row in its entry of `bins`, a flat index into arrays of `shape`."""
        counts = np.bincount(2 * bins + labels, minlength=2 * int(np.prod(shape)))
        both_classes = counts.astype(np.float64)
        return cls(both_classes[1::2].reshape(shape), both_classes[::2].reshape(shape))

    def compute_metrics(self) -> Doubles:
        """Return average precision and ROC AUC along a new first axis; NaN without both classes."""
        true_positives = self.frauds.cumsum(-1)
        false_positives = self.legitimate.cumsum(-1)
        fraud_count = true_positives[..., -1]
        legitimate_count = false_positives[..., -1]
        alert_counts = np.maximum(true_positives + false_positives, np.finfo(float).tiny)
        precision = true_positives / alert_counts
        misordered_pairs = (self.frauds * (false_positives - self.legitimate / 2)).sum(-1)
        with np.errstate(invalid="ignore"):
            average_precision = (self.frauds * precision).sum(-1) / fraud_count
            roc_auc = 1 - misordered_pairs / (fraud_count * legitimate_count)
        return np.array([average_precision, roc_auc])


def compute_average_precision(scores: FloatArray, labels: BoolArray) -> float:
    """Return the average precision of `scores` for the fraud `labels`."""
    thresholds = find_fraud_thresholds(scores, labels)
    bins = assign_bins(scores, thresholds)
    counts = ClassCounts.from_bins(bins, labels, (2 * len(thresholds) + 1,))
    return float(counts.compute_metrics()[0])


def find_fraud_thresholds(scores: FloatArray, labels: BoolArray) -> FloatArray:
    """Return the frauds' distinct negated scores, in ascending order.

    Between two of them, the order of the legitimate rows changes neither metric, so only the
    frauds' scores need sorting.
    """
    return np.unique(-scores[labels])


def assign_bins(scores: FloatArray, thresholds: FloatArray) -> Int64Array:
    """Return each score's bin: odd at one of the negated `thresholds`, and even between two."""
    negated = -scores
    indices = np.searchsorted(thresholds, negated)
    return np.asarray(2 * indices + (thresholds.take(indices, mode="clip") == negated), np.int64)


def downsample[Scalar: np.generic](values: NDArray[Scalar], max_count: int) -> NDArray[Scalar]:
    """Return at most `max_count` evenly spaced `values`, including the first and the last."""
    indices = np.linspace(0, len(values) - 1, min(len(values), max_count)).round()
    return values.take(indices.astype(np.int64))
