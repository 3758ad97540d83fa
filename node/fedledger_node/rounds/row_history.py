"""The rows of the bank's earlier rounds, rebuilt after a restore or an upgrade where necessary."""

import logging
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from fedledger_node.consortium.agreements import AgreementStore, SignedAgreement
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.data.manifest import Snapshot
from fedledger_node.datasets.service import DatasetService, PreparedSnapshot
from fedledger_node.features.prepare import PreparedRows
from fedledger_node.rounds.differencing import FingerprintLog, RowSets
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.files import load_operator_override
from fedledger_node.storage.fingerprints import FingerprintSet, FingerprintStore, SetKind
from fedledger_node.storage.training_tables import RoundRepository, RowSelection, TrainingData
from fedledger_node.training.plan import Plan
from fedledger_node.training.sharded.dataset import ShardedDataset
from fedledger_registry.errors import (
    ConflictError,
    ForbiddenError,
    IntegrityError,
    InvalidInputError,
    NotFoundError,
)
from fedledger_registry.replay.entries import Round, RoundStatus
from fedledger_registry.replay.state import State

UNUSABLE_SNAPSHOT_ERRORS = (NotFoundError, IntegrityError, ForbiddenError, InvalidInputError)
"""An earlier snapshot was erased or damaged, lost its source key, or does not match the task."""

_logger = logging.getLogger(__name__)


class UnrecordedRoundError(ConflictError):
    """The bank joined a round whose rows the node does not know, as after a restore."""

    def __init__(self, round_id: int) -> None:
        super().__init__(
            f"This node has no record of the rows that the bank used in round {round_id}, so it "
            "cannot check whether a new round's sums would reveal individual rows.",
            "Register the same files as then, or clearly newer ones, and run: fedledger node vouch",
        )


def is_round_checked(round_: Round) -> bool:
    """Return whether the rules of `differencing` apply to `round_`, whose plan must be valid.

    Private rounds are exempt: their noise bounds the leak, and a decline would depend on the data.
    """
    if len(round_.participants) == 1 or round_.budget:
        return False
    return not Plan.from_bytes(round_.plan.encode()).members


def compute_row_sets(
    data: PreparedSnapshot | ShardedDataset, holdout: PreparedRows | None, deadline: float
) -> RowSets:
    """Return the fingerprints of the training rows in `data`, and of `holdout` if there is one.

    Raises:
        ClusterError: The Dask workers did not respond by `deadline`, on the monotonic clock.
    """
    if isinstance(data, ShardedDataset):
        rows = data.fetch_fingerprints(deadline)
        frauds = data.fetch_fraud_fingerprints(deadline)
    else:
        rows = data.prepared.training.fingerprints
        frauds = rows[data.training_labels]
    sets = {SetKind.TRAINING_ROWS: FingerprintSet(rows, frauds)}
    if (times := data.time_label_fingerprints) is not None:
        sets[SetKind.TRAINING_TIMES] = FingerprintSet(times, times[data.training_labels])
    if holdout is not None:
        rows = holdout.fingerprints
        sets[SetKind.HOLDOUT_ROWS] = FingerprintSet(rows, rows[holdout.labels])
    return sets


class _EarlierRound(NamedTuple):
    """What determines the sets of an earlier round."""

    agreement_id: int
    data: TrainingData
    has_holdout: bool


class RowHistory:
    """Checks a round's rows against those of all earlier rounds that the bank joined."""

    def __init__(
        self,
        directory: NodeDirectory,
        session: ConsortiumSession,
        datasets: DatasetService,
        agreements: AgreementStore,
        rounds: RoundRepository,
    ) -> None:
        self._directory = directory
        self._session = session
        self._datasets = datasets
        self._agreements = agreements
        self._rounds = rounds
        self._log = FingerprintLog(FingerprintStore(directory), session.ledger.consortium.id)
        self._rebuild_lock = threading.Lock()
        self._is_log_complete = False

    def check_and_record(
        self, round_id: int, snapshot_digest: str, sets: RowSets, round_limit: int, deadline: float
    ) -> None:
        """Call `FingerprintLog.check_and_record`, after rebuilding the records that it lacks.

        Raises:
            RowsTooSimilarError: A set is close to, but differs from, those of earlier rounds.
            RoundLimitError: Nearly the same rows have been in `round_limit` rounds.
            UnrecordedRoundError: A set is new, and an earlier round's rows cannot be rebuilt.
        """
        with self._rebuild_lock:
            unrecorded_ids = [] if self._is_log_complete else self._rebuild_records(deadline)
            self._is_log_complete = not unrecorded_ids
        if unrecorded_ids and not self._log.contains_all(sets):
            raise UnrecordedRoundError(unrecorded_ids[-1])
        self._log.check_and_record(
            round_id,
            snapshot_digest,
            sets,
            round_limit=round_limit,
            has_sent_sums=self._has_sent_sums,
            unrecorded_count=sum(map(self._has_sent_sums, unrecorded_ids)),
        )

    def iterate_earlier_selections(self, signed: SignedAgreement) -> Iterator[RowSelection]:
        """Yield the rows of the checked rounds on the model or data set of `signed`, newest first.

        The bank has not selected any other rows for this agreement, so they are never used in it.
        """
        state = self._session.ledger.state
        dataset_digests = self._datasets.get_snapshot_digests(signed.dataset)
        for round_id, selection in self._rounds.list_selections_newest_first():
            if round_id > len(state.rounds) or not self._log.has_record(round_id):
                continue
            is_same_model = state.get_round(round_id).model == signed.policy.model
            if is_same_model or selection.snapshot_digest in dataset_digests:
                yield selection

    def _has_sent_sums(self, round_id: int) -> bool:
        """Return false only if the ledger shows that this bank never trains in `round_id`."""
        ledger = self._session.ledger
        if round_id > len(ledger.state.rounds):
            return True
        round_ = ledger.state.get_round(round_id)
        now = ledger.get_time()
        if self._session.member_id not in round_.joins:
            return round_.get_status(now) is RoundStatus.JOINING
        abort = round_.abort(now)
        if abort and abort.cause == "declined":
            # A bank that has not joined can abort a round only before the roster is final.
            return not round_.declines.keys().isdisjoint(round_.joins)
        return not (abort and abort.cause == "no_quorum")

    def _rebuild_records(self, deadline: float) -> list[int]:
        """Record the joined rounds that the log lacks, and return those whose rows are unknown."""
        state = self._session.ledger.state
        member_id = self._session.member_id
        stored_ids = {round_id for round_id, _ in self._rounds.list_selections_newest_first()}
        unknown_rounds = list_unrecorded_rounds(self._directory, stored_ids, state, member_id)
        # Release 0.1 stored these rounds' snapshots and row fingerprints, but not their frauds.
        stored_rounds = _filter_checked_rounds(
            state,
            member_id,
            (round_id for round_id in sorted(stored_ids) if not self._log.has_record(round_id)),
        )
        snapshots = self._datasets.list_snapshots() if unknown_rounds else []
        unrecorded_ids = []
        previous: tuple[_EarlierRound | None, RowSets] = (None, {})
        for round_ in (*stored_rounds, *unknown_rounds):
            signed = self._agreements.find_signed(round_.agreement)
            data = self._rounds.find_training_data(round_.id)
            if signed and not data:
                data = self._find_committed_data(round_, signed, snapshots)
            is_evaluated = Plan.from_bytes(round_.plan.encode()).evaluate
            sets: RowSets = {}
            if signed and data:
                has_holdout = is_evaluated and not signed.test_dataset
                earlier = _EarlierRound(round_.agreement, data, has_holdout)
                if earlier != previous[0]:
                    previous = (earlier, self._recompute_sets(earlier, signed, deadline))
                sets = previous[1]
            # The ledger has no commitment to a separate test data set.
            is_complete = bool(sets) and is_evaluated == (SetKind.HOLDOUT_ROWS in sets)
            if data and (is_complete or round_.id in stored_ids):
                self._log.record(round_.id, data.snapshot_digest, sets)
                self._rounds.set_training_data(round_.id, data)
            else:
                unrecorded_ids.append(round_.id)
        return unrecorded_ids

    def _find_committed_data(
        self, round_: Round, signed: SignedAgreement, snapshots: list[Snapshot]
    ) -> TrainingData | None:
        """Return the snapshot and holdout fraction that open the bank's commitment in `round_`."""
        commitment = round_.joins[self._session.member_id].snapshot
        fractions = {signed.holdout_fraction} | {
            selection.holdout_fraction
            for _, selection in self._rounds.list_selections_newest_first()
        }
        for snapshot in snapshots:
            if snapshot.commitment == commitment:  # Release 0.1 joined every round with this.
                return TrainingData(snapshot.digest, signed.holdout_fraction)
            for fraction in fractions:
                if snapshot.compute_round_commitment(round_.id, fraction) == commitment:
                    return TrainingData(snapshot.digest, fraction)
        return None

    def _recompute_sets(
        self, earlier: _EarlierRound, signed: SignedAgreement, deadline: float
    ) -> RowSets:
        """Return the sets of `earlier`, or none if its snapshot cannot be read."""
        digest, fraction = earlier.data
        try:
            if not earlier.has_holdout and (
                shards := self._datasets.find_shards(
                    signed.dataset, signed.task, fraction, digest=digest
                )
            ):
                return compute_row_sets(shards, None, deadline)
            data = self._datasets.prepare_uncached(digest, fraction, signed.task)
        except UNUSABLE_SNAPSHOT_ERRORS as error:
            _logger.info("The rows of snapshot %s cannot be rebuilt: %s", digest[:12], error)
            return {}
        holdout = data.prepared.take(data.is_holdout) if earlier.has_holdout else None
        return compute_row_sets(data, holdout, deadline)


def list_unrecorded_rounds(
    directory: NodeDirectory, recorded_ids: Collection[int], state: State, member_id: int
) -> list[Round]:
    """Return the non-private rounds that `member_id` added rows to and `recorded_ids` lacks.

    Rounds that the operator has waived with `fedledger node vouch` are omitted.

    Args:
        directory: The node's directory, which holds the operator's override.
        recorded_ids: The rounds whose training data the node's database records.
        state: The ledger's state.
        member_id: The bank's member id.
    """
    round_ids = range(load_operator_override(directory) + 1, len(state.rounds) + 1)
    missing_ids = (round_id for round_id in round_ids if round_id not in recorded_ids)
    return _filter_checked_rounds(state, member_id, missing_ids)


def _filter_checked_rounds(state: State, member_id: int, round_ids: Iterable[int]) -> list[Round]:
    rounds = (state.get_round(round_id) for round_id in round_ids if round_id <= len(state.rounds))
    return [round_ for round_ in rounds if member_id in round_.joins and is_round_checked(round_)]
