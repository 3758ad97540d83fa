"""A bank's holdout rows, prepared so that any version can score them."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import numpy as np
import polars as pl

from fedledger_node.consortium.agreements import NoHoldoutError, SignedAgreement
from fedledger_node.data.columns import Fingerprints, compute_fingerprints
from fedledger_node.data.profile import find_amount_column
from fedledger_node.data.schema import normalize_name
from fedledger_node.data.times import SECONDS_PER_DAY
from fedledger_node.datasets.service import DatasetService
from fedledger_node.evaluation.bootstrap import GROUP_COUNT
from fedledger_node.evaluation.budget import RowMetadata, compute_uncovered_days
from fedledger_node.features.frame import StepFrame
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.features.rows import Matrix
from fedledger_node.features.task import Task
from fedledger_node.model.file import Model
from fedledger_node.statistics.arrays import Doubles, Int64Array
from fedledger_node.storage.training_tables import TrainingData
from fedledger_node.training.private import limit_rows_per_card
from fedledger_registry.errors import InvalidInputError, NotFoundError

_MIN_CARDS_FOR_GROUPING = 100


class HoldoutSet:
    """The labelled holdout rows of an agreement, without those that a version was trained on.

    Attributes:
        task: The agreement's task.
        training_data: The prepared snapshot that the bank trains on.
        dataset: The name of the data set that contains the holdout rows.
        snapshot: That data set's newest snapshot.
        rows: The prepared holdout rows.
        excluded_count: The number of holdout rows that were removed because they were trained on.
    """

    def __init__(
        self,
        datasets: DatasetService,
        signed: SignedAgreement,
        previous_training_data: Iterable[TrainingData] = (),
        *,
        is_private: bool = False,
    ) -> None:
        """Select and prepare the rows.

        Args:
            datasets: The bank's data sets.
            signed: The agreement, which names the data set and the holdout.
            previous_training_data: The data of the versions that will be evaluated.
            is_private: Whether the result is released under differential privacy. Then no row is
                excluded, since one training row could exclude all of its copies, and the rows of
                each card are limited as in training.

        Raises:
            NoHoldoutError: No labelled holdout row remains.
        """
        signed.require_holdout()
        self._datasets = datasets
        self._has_test_dataset = signed.test_dataset is not None
        self.task = task = signed.task
        self.training_data = datasets.prepare_snapshot(
            signed.dataset, task, signed.holdout_fraction, signed.snapshot_digest
        )
        self.dataset = signed.test_dataset or signed.dataset
        if self._has_test_dataset:
            self.snapshot = datasets.get_snapshot(self.dataset, signed.test_snapshot_digest)
            all_rows = self._prepare(task)
            self._row_mask = all_rows.trainable.copy()
        else:
            self.snapshot = self.training_data.snapshot
            all_rows = self.training_data.prepared
            self._row_mask = self.training_data.is_holdout.copy()
        if is_private and signed.policy.rows_per_card and task.card:
            cards = datasets.read_table(self.snapshot, task)[task.card]
            self._row_mask = limit_rows_per_card(all_rows, cards, signed.policy.rows_per_card)
        holdout_count = int(self._row_mask.sum())
        if not is_private:
            self._exclude_trained_rows(all_rows, set(previous_training_data))
        self.rows = all_rows.take(self._row_mask)
        self.excluded_count = holdout_count - len(self.rows)
        if not len(self.rows):
            cause = "were all trained on" if holdout_count else "have no labels that are old enough"
            raise NoHoldoutError(
                f"The held-back rows of {self.dataset!r} {cause}.", "Register later rows."
            )

    def build_matrix(self, model: Model) -> Matrix:
        """Return the rows' encoded features for `model`, whose task may be an earlier one."""
        task = model.pipeline.task
        is_same_task = task.to_document() == self.task.to_document() or (
            not task.needs_key
            and task.with_key(self.task.category_key).to_canonical_json()
            == self.task.to_canonical_json()
        )
        rows = self.rows if is_same_task else self._prepare(task).take(self._row_mask)
        return model.pipeline.transform(rows)

    def compute_scores(self, model: Model) -> Doubles:
        """Return the scores that `model` gives the rows."""
        return model.predictor.scores(self.build_matrix(model))

    def build_metadata(self, amount_column: str | None = None) -> RowMetadata:
        """Return the rows' labels, days and cards, and their values of `amount_column`."""
        frame = self._frame
        time_column = self.task.time
        times = frame.get_local_time(time_column) if time_column else np.zeros(frame.row_count)
        dates, seconds_of_day = np.divmod(times.astype(np.float64), SECONDS_PER_DAY)
        days = np.unique(dates, return_inverse=True)[1]
        return RowMetadata(
            labels=self.rows.labels,
            days=days,
            cards=self._card_indices,
            amounts=frame.get_numbers(amount_column) if amount_column else None,
            uncovered_days=compute_uncovered_days(seconds_of_day, days),
        )

    def assign_bootstrap_groups(self) -> Int64Array:
        """Return each row's group. A card's frauds are correlated, so its rows share a group."""
        cards = self._card_indices
        units = np.arange(len(self.rows))
        if cards is not None and len(np.unique(cards)) >= _MIN_CARDS_FOR_GROUPING:
            units = cards
        hashes = compute_fingerprints([units.astype(np.float64)], len(units))
        return (hashes % GROUP_COUNT).astype(np.int64)

    @cached_property
    def _frame(self) -> StepFrame:
        table = self._datasets.read_table(self.snapshot, self.task, self._row_mask)
        return StepFrame.from_table(self.task, table, self.task.category_key)

    @cached_property
    def _card_indices(self) -> Int64Array | None:
        if not self.task.card:
            return None
        cards = self._frame.get_text(self.task.card)
        # The order of the names varies between runs, so each card is numbered by its sorted rank.
        ranks = np.argsort(np.argsort(np.array(cards.names, str)))
        unique_indices = len(ranks) + np.arange(len(cards.codes))
        return np.where(cards.codes < 0, unique_indices, np.append(ranks, 0)[cards.codes])

    def _exclude_trained_rows(self, all_rows: PreparedRows, previous: set[TrainingData]) -> None:
        current = self.training_data
        trained_sets = [current.prepared] if self._has_test_dataset else []
        for data in previous - {TrainingData(current.snapshot.digest, current.holdout_fraction)}:
            with suppress(NotFoundError):  # The snapshot has been erased.
                trained_sets.append(self._datasets.prepare_uncached(*data, self.task).prepared)
        for trained in trained_sets:
            fingerprints = pl.Series(_compute_feature_fingerprints(all_rows))
            trained_fingerprints = pl.Series(_compute_feature_fingerprints(trained.training))
            self._row_mask &= ~fingerprints.is_in(trained_fingerprints.implode()).to_numpy()

    def _prepare(self, task: Task) -> PreparedRows:
        table = self._datasets.read_table(self.snapshot, task)
        history = None
        if self._has_test_dataset and any(step.step == "history" for step in task.steps):
            history = self._datasets.read_table(self.training_data.snapshot, task)
        return prepare(task, table, history)


def resolve_amount_column(task: Task, requested: str | None) -> str | None:
    """Return the task's name for the `requested` column or, without one, its likely amount column.

    Raises:
        InvalidInputError: `requested` is not a numeric column of `task`.
    """
    numeric_columns = {
        normalize_name(name): name for name, kind in task.columns.items() if kind == "number"
    }
    if requested is None:
        return find_amount_column(numeric_columns.values())
    if normalize_name(requested) not in numeric_columns:
        raise InvalidInputError(
            f"The task has no numeric column {requested!r} to take amounts from.",
            f"Set the budget with one of: {', '.join(numeric_columns.values())}.",
        )
    return numeric_columns[normalize_name(requested)]


def _compute_feature_fingerprints(rows: PreparedRows) -> Fingerprints:
    """Return the rows' fingerprints without their labels, which may have been corrected since."""
    return rows.fingerprints ^ compute_fingerprints([rows.labels.astype(np.float32)], len(rows))
