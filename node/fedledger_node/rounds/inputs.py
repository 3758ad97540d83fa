"""Selecting and preparing the rows that a bank uses in a round."""

import logging
import time
from dataclasses import dataclass, replace
from itertools import islice, product

from fedledger_node.consortium.agreements import NoHoldoutError, SignedAgreement
from fedledger_node.datasets.service import DatasetService, PreparedSnapshot
from fedledger_node.evaluation.holdout import HoldoutSet
from fedledger_node.evaluation.service import EvaluationService
from fedledger_node.rounds.differencing import RowsTooSimilarError
from fedledger_node.rounds.row_history import (
    UNUSABLE_SNAPSHOT_ERRORS,
    RowHistory,
    compute_row_sets,
    is_round_checked,
)
from fedledger_node.storage.training_tables import Fallback, RowSelection
from fedledger_node.training.plan import Plan
from fedledger_node.training.sharded.dataset import ShardedDataset
from fedledger_registry.errors import ConflictError
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.replay.entries import Round

_MAX_FALLBACK_SNAPSHOTS = 3  # Each must be prepared before the round's join deadline.
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RoundInputs:
    """A round with its terms, and the rows that the bank uses in it."""

    round: Round
    plan: Plan
    signed: SignedAgreement
    selection: RowSelection
    data: PreparedSnapshot | ShardedDataset
    holdout: HoldoutSet | None
    """The rows for the joint evaluation, if the plan has one."""
    commitment: str
    """The commitment to the training rows with which the bank joins."""
    deadline: float
    """The round's deadline on the monotonic clock."""
    fallback: Fallback | None = None
    """Set if the bank uses earlier rows, because its newest ones changed too little."""

    @property
    def smallest_row_count(self) -> int:
        """The number of training rows, or of holdout rows if the round uses fewer of those."""
        row_count = len(self.data.training_labels)
        return min(row_count, len(self.holdout.rows)) if self.holdout else row_count


class RoundInputSelector:
    """Selects the newest rows that pass the differencing check, and records their use."""

    def __init__(
        self,
        ledger: Ledger,
        datasets: DatasetService,
        evaluations: EvaluationService,
        history: RowHistory,
    ) -> None:
        self._ledger = ledger
        self._datasets = datasets
        self._evaluations = evaluations
        self._history = history

    def select_inputs(self, round_: Round, plan: Plan, signed: SignedAgreement) -> RoundInputs:
        """Prepare the newest rows or, if they changed too little, those of an earlier round.

        Args:
            round_: The round on the ledger.
            plan: The round's validated plan.
            signed: The bank's copy of the round's agreement.

        Raises:
            ConflictError: The newest rows changed too little, and no earlier snapshot can
                replace them. For other errors, see `prepare_inputs`.
        """
        test_dataset = signed.test_dataset if plan.evaluate else None
        newest = RowSelection(
            self._datasets.get_newest_snapshot(signed.dataset).digest,
            signed.holdout_fraction,
            self._datasets.get_newest_snapshot(test_dataset).digest if test_dataset else None,
        )
        try:
            return self.prepare_inputs(round_, plan, signed, newest)
        except RowsTooSimilarError as error:
            for selection in self._list_fallbacks(signed, newest):
                try:
                    inputs = self.prepare_inputs(round_, plan, signed, selection)
                except (RowsTooSimilarError, NoHoldoutError, *UNUSABLE_SNAPSHOT_ERRORS):
                    continue
                notice = f"{error.cause} {_describe_fallback(selection, newest)}"
                _logger.warning("Round %d: %s", round_.id, notice)
                return replace(inputs, fallback=Fallback(newest.snapshot_digest, notice))
            cause = "The node has no earlier snapshot of this model or data set to use instead."
            raise ConflictError(f"{error.cause} {cause}", error.remedy) from None

    def prepare_inputs(
        self, round_: Round, plan: Plan, signed: SignedAgreement, selection: RowSelection
    ) -> RoundInputs:
        """Prepare and check the rows of `selection`. The other arguments are as in `select_inputs`.

        Raises:
            InvalidInputError: The rows do not match the task.
            NoHoldoutError: The plan has a joint evaluation, and the bank has no rows for it. If it
                contributed zeros, the other banks' rows would be more exposed in the sum.
            ConflictError: `RowHistory.check_and_record` rejects the rows.
        """
        deadline = time.monotonic() + round_.deadline - self._ledger.get_time()
        digest, fraction, test_digest = selection
        signed = replace(
            signed,
            holdout_fraction=fraction,
            snapshot_digest=digest,
            test_snapshot_digest=test_digest,
        )
        shards = self._datasets.find_shards(signed.dataset, signed.task, fraction, plan, digest)
        if shards:
            shards.distribute(deadline)
        data = shards or self._datasets.prepare_snapshot(
            signed.dataset, signed.task, fraction, digest
        )
        holdout = None
        if plan.evaluate:
            sources = [
                self._ledger.state.get_version(round_.model, number)
                for number in plan.source_versions
            ]
            holdout = self._evaluations.load_holdout(signed, sources, is_private=bool(plan.budget))
        if is_round_checked(round_):
            sets = compute_row_sets(data, holdout.rows if holdout else None, deadline)
            round_limit = signed.policy.effective_max_rounds_on_same_rows
            self._history.check_and_record(round_.id, digest, sets, round_limit, deadline)
        snapshot = self._datasets.get_snapshot(signed.dataset, digest)
        commitment = snapshot.compute_round_commitment(round_.id, fraction)
        return RoundInputs(round_, plan, signed, selection, data, holdout, commitment, deadline)

    def _list_fallbacks(self, signed: SignedAgreement, newest: RowSelection) -> list[RowSelection]:
        """Return combinations of earlier and newest rows, the newest training rows first."""
        selections = [newest, *self._history.iterate_earlier_selections(signed)]
        training_choices = dict.fromkeys(selection.training_data for selection in selections)
        test_choices = [newest.test_snapshot_digest]
        if signed.test_dataset and newest.test_snapshot_digest:
            test_digests = self._datasets.get_snapshot_digests(signed.test_dataset)
            test_choices = [
                digest
                for digest in dict.fromkeys(each.test_snapshot_digest for each in selections)
                if digest in test_digests
            ]
        combinations = product(
            islice(training_choices, 1 + _MAX_FALLBACK_SNAPSHOTS), test_choices[:2]
        )
        return [RowSelection(*data, test_digest) for data, test_digest in combinations][1:]


def _describe_fallback(selection: RowSelection, newest: RowSelection) -> str:
    replacements = []
    if selection.snapshot_digest != newest.snapshot_digest:
        replacements.append(f"snapshot {selection.snapshot_digest[:12]}")
    if selection.holdout_fraction != newest.holdout_fraction:
        replacements.append(f"hold_back={selection.holdout_fraction:g}")
    if (digest := selection.test_snapshot_digest) and digest != newest.test_snapshot_digest:
        replacements.append(f"test snapshot {digest[:12]}")
    return (
        f"So the bank uses its earlier {' and '.join(replacements)} in this round. The other "
        "members are not told."
    )
