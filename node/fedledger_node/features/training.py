"""Selecting the training rows: the holdout split, and under-sampling."""

import logging
from dataclasses import dataclass

import numpy as np
import polars as pl

from fedledger_node.data.columns import Fingerprints, compute_fingerprints, to_numbers
from fedledger_node.data.splits import select_latest_rows
from fedledger_node.features.pipeline import Pipeline
from fedledger_node.features.prepare import PreparedRows, describe_misdated_rows
from fedledger_node.features.rows import Matrix, Rows
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import COUNT, Federation
from fedledger_node.statistics.arrays import BoolArray
from fedledger_registry.errors import InvalidInputError, build_missing_extra_error

_NEAR_MISS_NEIGHBOUR_COUNT = 3
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HoldoutSplit:
    """The division of a bank's rows into a training set and a holdout set."""

    is_training: BoolArray
    is_holdout: BoolArray
    time_label_fingerprints: Fingerprints | None
    """The hash of each training row's time and label, or `None` if the task has no time. It is the
    same for tasks that differ in other columns."""
    training_labels: BoolArray


@dataclass(frozen=True)
class TrainingSample:
    """The encoded training rows after under-sampling."""

    rows: Rows
    negative_sampling_rate: float = 1.0
    """The fraction of all banks' legitimate rows that was kept, which is the same at every bank.
    The model's odds must be multiplied by it to undo the under-sampling."""


def require_label(task: Task, table: pl.DataFrame) -> None:
    """Raise `InvalidInputError` if the coerced `table` lacks the label column of `task`."""
    if task.label not in table.columns:
        raise InvalidInputError(
            f"The data set has no label column {task.label!r}.", "Map one, or add labels."
        )


def split_holdout(
    task: Task, table: pl.DataFrame, labels: BoolArray, is_trainable: BoolArray, fraction: float
) -> HoldoutSplit:
    """Split the trainable rows into a training set and a holdout set of the latest rows.

    Args:
        task: The task.
        table: The coerced table, of which only the time and label columns are read.
        labels: Each row's label.
        is_trainable: Whether each row's label is valid.
        fraction: The fraction of the trainable rows to hold out, or 0 for none.

    Raises:
        InvalidInputError: No training row would remain.
    """
    if warning := describe_misdated_rows(task, table):
        _logger.warning("%s", warning)
    is_latest = np.zeros(len(labels), np.bool_)
    # Without a time column the split is stratified, because the file may be sorted by label.
    strata = [is_trainable] if task.time else [is_trainable & ~labels, is_trainable & labels]
    for stratum in strata:
        if fraction and stratum.sum() > 1:
            stratum_table = table.select(task.time or task.label).filter(stratum)
            is_latest[stratum] = select_latest_rows(task, stratum_table, fraction)
    is_earlier = is_trainable & ~is_latest
    if is_latest.any() and not is_earlier.any():
        raise InvalidInputError(
            f"Holding out the latest {fraction:.0%} of the rows would leave none to train on.",
            "Check the time column, or hold out a smaller fraction.",
        )
    fingerprints = None
    if task.time:
        columns = [to_numbers(table[task.time]), labels * 1.0]
        fingerprints = compute_fingerprints(columns, table.height)[is_earlier]
    return HoldoutSplit(is_earlier, is_latest, fingerprints, labels[is_earlier])


def sample_training_rows(
    pipeline: Pipeline, prepared: PreparedRows, federation: Federation
) -> TrainingSample:
    """Encode the trainable rows, and under-sample them if the task sets `sampling`.

    Args:
        pipeline: The fitted pipeline.
        prepared: This bank's rows.
        federation: Sums the class counts over the banks.

    Raises:
        InvalidInputError: The method is NearMiss, and imbalanced-learn is not installed.
    """
    rows = prepared.training
    sampling = pipeline.task.sampling
    values = pipeline.transform(rows)
    labels = rows.labels
    if sampling is None:
        return TrainingSample(Rows(pipeline.features, values, labels))

    def count_across_banks(is_counted: BoolArray) -> int:
        return max(int(federation.sum(np.array([is_counted.sum()], np.int64), COUNT)[0]), 1)

    negative_count = count_across_banks(~labels)
    keep_rate = min(1.0, sampling.ratio * count_across_banks(labels) / negative_count)
    if sampling.method == "random":
        # The fingerprint is the random draw, so the sample is independent of who holds a row.
        is_kept = labels | ((rows.fingerprints >> np.uint64(11)) < keep_rate * 2.0**53)
    else:
        is_kept = _select_near_miss(values, labels, sampling.ratio)
        keep_rate = min(1.0, count_across_banks(is_kept & ~labels) / negative_count)
    sample = Rows(pipeline.features, values.compress(is_kept, axis=1), labels[is_kept])
    return TrainingSample(sample, keep_rate)


def _select_near_miss(values: Matrix, labels: BoolArray, ratio: float) -> BoolArray:
    """Select the bank's frauds and the legitimate rows that are closest to them (NearMiss-1)."""
    try:
        from imblearn.under_sampling import NearMiss
    except ImportError:
        raise build_missing_extra_error(
            "sampling", "NearMiss sampling needs imbalanced-learn."
        ) from None
    fraud_count = int(labels.sum())
    negative_target = round(ratio * fraud_count)
    if negative_target >= len(labels) - fraud_count:
        return np.ones_like(labels)
    is_kept = labels.copy()
    if negative_target:
        sampler = NearMiss(
            version=1,
            sampling_strategy={0: negative_target},
            n_neighbors=min(_NEAR_MISS_NEIGHBOUR_COUNT, fraud_count),
        )
        sampler.fit_resample(np.nan_to_num(values.T), labels.astype(np.int8))
        is_kept[sampler.sample_indices_] = True
    return is_kept
