"""The rules on the rows that a bank adds to sums.

The difference of two rounds' results reveals the rows in which they differ, and the mean of many
rounds on the same rows has little noise. So a set of rows must equal an earlier one or be far from
all of them, and can be used only a limited number of times.
"""

import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedledger_node.data.columns import Fingerprints, count_differing_rows
from fedledger_node.statistics.arrays import BoolArray
from fedledger_node.storage.fingerprints import (
    FingerprintSet,
    FingerprintStore,
    RoundRecord,
    SetKind,
)
from fedledger_registry.errors import ConflictError

MIN_DIFFERING_ROWS = 100
MIN_DIFFERING_FRAUDS = 10
"""Frauds are rare and dominate the gradients, so legitimate rows do not hide a single one."""
SAME_ROWS_FRACTION = 0.9
"""An earlier round counts as a repetition if it used this fraction of a set's rows or frauds."""

_OVERLAP_SAMPLE_SIZE = 4096
_RESIDUAL_TOLERANCE = 1e-6

type RowSets = Mapping[SetKind, FingerprintSet]
"""The sets of rows that a bank adds to the sums of one round."""


class RowsTooSimilarError(ConflictError):
    """A set of rows differs from those of earlier rounds, but in too few rows or frauds."""

    def __init__(self, kind: SetKind, difference: str) -> None:
        role = "holdout" if kind is SetKind.HOLDOUT_ROWS else "training"
        super().__init__(
            f"This bank's {role} rows differ from those of earlier rounds in only {difference}, "
            "which the difference between the rounds would reveal.",
            f"Register the same rows as before, or wait until at least {MIN_DIFFERING_ROWS} rows "
            f"differ and {MIN_DIFFERING_FRAUDS} frauds are new.",
        )


class RoundLimitError(ConflictError):
    """Nearly the same rows have been in as many rounds as the agreement allows."""

    def __init__(self, role: str, round_count: int, limit: int) -> None:
        super().__init__(
            f"This bank has used nearly the same {role} rows in {round_count} rounds, counted over "
            f"all agreements, and this agreement allows {limit}. More rounds would average the "
            "noise away.",
            f"Register data in which more than {1 - SAME_ROWS_FRACTION:.0%} of the rows and of "
            "the frauds are new, or amend the agreement with a higher --max-rounds-on-same-rows.",
        )


class FingerprintLog:
    """Checks sets of rows against all that the bank has used. Any thread can use it."""

    def __init__(self, store: FingerprintStore, consortium_id: str) -> None:
        self._store = store
        self._consortium_id = consortium_id
        self._lock = threading.Lock()
        self._loaded_records: dict[tuple[str, int], RoundRecord] | None = None
        self._overlap_cache: dict[tuple[SetKind, str, str], bool] = {}

    def contains_all(self, sets: RowSets) -> bool:
        """Return whether each of `sets` has been used before."""
        return all(self._store.contains(kind, rows.name) for kind, rows in sets.items())

    def has_record(self, round_id: int) -> bool:
        """Return whether the sets of `round_id` are recorded."""
        with self._lock:
            return (self._consortium_id, round_id) in self._records

    def check_and_record(
        self,
        round_id: int,
        snapshot_digest: str,
        sets: RowSets,
        *,
        round_limit: int,
        has_sent_sums: Callable[[int], bool],
        unrecorded_count: int = 0,
    ) -> None:
        """Record that a round uses `sets`. If a check fails, nothing is recorded.

        Args:
            round_id: The round. Repeating the call for it, as a replay does, counts it once.
            snapshot_digest: The snapshot that the training rows come from.
            sets: The round's rows.
            round_limit: The most rounds on nearly the same rows, including this one.
            has_sent_sums: Returns whether the bank may have sent, or may yet send, a sum in the
                round with the given id. Other rounds are not counted.
            unrecorded_count: The number of rounds whose rows are unknown. They are all counted.

        Raises:
            RowsTooSimilarError: A set is close to, but differs from, those of earlier rounds.
            RoundLimitError: The round would exceed `round_limit`.
        """
        record = self._build_record(round_id, snapshot_digest, sets)
        with self._lock:
            if self._records.get((self._consortium_id, round_id)) == record:
                return
            for kind, rows in sets.items():
                if not self._store.contains(kind, rows.name):
                    self._check_difference(kind, rows, has_times=SetKind.TRAINING_TIMES in sets)
            for role, earlier_records in self._find_repetitions(record, sets).items():
                round_count = unrecorded_count + sum(
                    earlier.consortium != self._consortium_id
                    or (earlier.round != round_id and has_sent_sums(earlier.round))
                    for earlier in earlier_records
                )
                if round_count >= round_limit:
                    raise RoundLimitError(role, round_count, round_limit)
            self._save(record, sets)

    def record(self, round_id: int, snapshot_digest: str | None, sets: RowSets) -> None:
        """Record, without a check, the `sets` that `round_id` has already added to its sums."""
        with self._lock:
            self._save(self._build_record(round_id, snapshot_digest, sets), sets)

    @property
    def _records(self) -> dict[tuple[str, int], RoundRecord]:
        if self._loaded_records is None:
            records = self._store.list_records()
            self._loaded_records = {(record.consortium, record.round): record for record in records}
        return self._loaded_records

    def _build_record(self, round_id: int, digest: str | None, sets: RowSets) -> RoundRecord:
        names = {kind: rows.name for kind, rows in sets.items()}
        return RoundRecord(
            consortium=self._consortium_id, round=round_id, snapshot=digest, sets=names
        )

    def _save(self, record: RoundRecord, sets: RowSets) -> None:
        for kind, rows in sets.items():
            self._store.add_set(kind, rows)
        self._store.save_record(record)
        self._records[record.consortium, record.round] = record

    def _check_difference(self, kind: SetKind, new: FingerprintSet, *, has_times: bool) -> None:
        size = len(new.rows)
        similar_sizes = range(size - MIN_DIFFERING_ROWS + 1, size + MIN_DIFFERING_ROWS)
        for earlier_rows in self._store.iterate_rows_by_size(kind, similar_sizes):
            if (row_count := count_differing_rows(new.rows, earlier_rows)) < MIN_DIFFERING_ROWS:
                raise RowsTooSimilarError(kind, f"{row_count} row{'s' * (row_count > 1)}")

        earlier_frauds = list(self._store.iterate_frauds(kind))
        # Of a set without labels, only the frauds that it shares with the new set are known.
        for earlier_rows in self._store.iterate_unlabelled_rows(kind):
            if len(shared := new.frauds[_find_members(new.frauds, earlier_rows)]):
                earlier_frauds.append(shared)
        if kind is SetKind.TRAINING_ROWS and has_times:
            # A task with other columns changes every row fingerprint. The times decide then.
            earlier_frauds = [
                frauds for frauds in earlier_frauds if _find_members(new.frauds, frauds).any()
            ]
        if fraud_count := count_exposed_frauds(new.frauds, earlier_frauds):
            raise RowsTooSimilarError(kind, f"{fraud_count} fraud{'s' * (fraud_count > 1)}")

    def _find_repetitions(self, record: RoundRecord, sets: RowSets) -> dict[str, list[RoundRecord]]:
        """Return the records with nearly the same rows as `sets`, for each role of the rows."""

        def is_repetition(earlier: RoundRecord, kind: SetKind) -> bool:
            name = earlier.sets.get(kind)
            return kind in sets and name is not None and self._is_covered(kind, sets[kind], name)

        records = self._records.values()
        return {
            # The snapshot identifies the rows across tasks that have no time column.
            "training": [
                earlier
                for earlier in records
                if earlier.snapshot == record.snapshot
                or is_repetition(earlier, SetKind.TRAINING_ROWS)
                or is_repetition(earlier, SetKind.TRAINING_TIMES)
            ],
            "holdout": [
                earlier for earlier in records if is_repetition(earlier, SetKind.HOLDOUT_ROWS)
            ],
        }

    def _is_covered(self, kind: SetKind, new: FingerprintSet, earlier_name: str) -> bool:
        """Return whether the set `earlier_name` has nearly all rows or frauds of `new`."""
        key = (kind, new.name, earlier_name)
        if key not in self._overlap_cache:
            self._overlap_cache[key] = (
                new.name == earlier_name
                or _is_mostly_in(new.frauds, self._store.load_frauds(kind, earlier_name))
                or _is_mostly_in(new.rows, self._store.load_rows(kind, earlier_name))
            )
        return self._overlap_cache[key]


def count_exposed_frauds(frauds: Fingerprints, earlier_sets: Sequence[Fingerprints]) -> int:
    """Return the size of a too small group of frauds that differences of rounds would isolate.

    Args:
        frauds: The sorted fingerprints of the frauds in a new set of rows.
        earlier_sets: The same for each set that has been used.

    Returns:
        A count below `MIN_DIFFERING_FRAUDS`, or 0 if the new set can be used.
    """
    if not earlier_sets:
        return 0
    sets = [_number_duplicates(fingerprints) for fingerprints in (*earlier_sets, frauds)]
    earlier_frauds = np.unique(np.concatenate(sets[:-1]))
    new_count = int(np.count_nonzero(~_find_members(sets[-1], earlier_frauds)))
    if new_count >= MIN_DIFFERING_FRAUDS:
        return 0  # Every combination with the new set includes all of the new frauds.
    if 0 < new_count < len(frauds):
        return new_count  # Removed frauds have the opposite sign, so they do not hide new ones.
    for earlier in earlier_sets:
        if 0 < (differing_count := count_differing_rows(frauds, earlier)) < MIN_DIFFERING_FRAUDS:
            return differing_count
    if new_count or not len(frauds):
        return 0  # The set shares no fraud with an earlier one, so it is like a bank's first set.

    # Three or more rounds can be combined, as in (January and February) - January - February. The
    # least-squares residual is the part of the new set that no combination of the others cancels.
    membership = np.zeros((len(earlier_frauds), len(sets)), np.bool_)
    for index, fingerprints in enumerate(sets):
        membership[np.searchsorted(earlier_frauds, fingerprints), index] = True
    groups, group_sizes = np.unique(membership, axis=0, return_counts=True)
    weights = np.sqrt(group_sizes)
    weighted = groups * weights[:, None]
    coefficients = np.linalg.lstsq(weighted[:, :-1], weighted[:, -1])[0]
    residuals = np.abs(groups[:, -1] - groups[:, :-1] @ coefficients)
    if residuals.max() < _RESIDUAL_TOLERANCE:
        return 0
    exposed_count = int(group_sizes[residuals >= residuals.max() / 2].sum())
    return exposed_count if exposed_count < MIN_DIFFERING_FRAUDS else 0


def _number_duplicates(fingerprints: Fingerprints) -> Fingerprints:
    """Make sorted `fingerprints` distinct, by adding each one's index among its equals."""
    occurrences = np.arange(len(fingerprints)) - np.searchsorted(fingerprints, fingerprints)
    return fingerprints + occurrences.astype(np.uint64)


def _find_members(values: Fingerprints, sorted_set: Fingerprints) -> BoolArray:
    """Return whether each of `values` is in `sorted_set`."""
    return np.searchsorted(sorted_set, values) < np.searchsorted(sorted_set, values, "right")


def _is_mostly_in(values: Fingerprints, sorted_set: Fingerprints) -> bool:
    sample = values[:: len(values) // _OVERLAP_SAMPLE_SIZE + 1]
    return len(sample) > 0 and bool(_find_members(sample, sorted_set).mean() >= SAME_ROWS_FRACTION)
