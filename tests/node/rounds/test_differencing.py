"""The rules on differences between sets of rows, and on repeated rounds."""

from itertools import combinations, count, product

import numpy as np
import pytest

from fedledger_node.rounds.differencing import (
    MIN_DIFFERING_FRAUDS,
    FingerprintLog,
    RoundLimitError,
    RowsTooSimilarError,
    count_exposed_frauds,
)
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.fingerprints import FingerprintSet, FingerprintStore, SetKind

FINGERPRINTS = np.random.default_rng(0).integers(2**63, size=20_000, dtype=np.uint64)
LEGITIMATE, FRAUDS = FINGERPRINTS[:19_000], FINGERPRINTS[19_000:]


def make_set(legitimate, frauds):
    """Return the set of the rows that the NumPy indices `legitimate` and `frauds` select."""
    return FingerprintSet(np.r_[LEGITIMATE[legitimate], FRAUDS[frauds]], FRAUDS[frauds])


BASE_SET = make_set(np.s_[:2000], np.s_[:50])


class Bank:
    """Runs the checks of consecutive rounds, each with a snapshot of its own."""

    def __init__(self, path, consortium_id="first"):
        self.directory = NodeDirectory(path)
        self.log = FingerprintLog(FingerprintStore(self.directory), consortium_id)
        self.unsent_ids = set()
        self._round_ids = count(1)

    def use(self, training, *, limit=100, round_id=None, unrecorded_count=0, **other_sets):
        round_id = round_id or next(self._round_ids)
        sets = {SetKind(kind): rows for kind, rows in other_sets.items()}
        self.log.check_and_record(
            round_id,
            f"snapshot {training.name}",
            {SetKind.TRAINING_ROWS: training} | sets,
            round_limit=limit,
            has_sent_sums=lambda earlier_id: earlier_id not in self.unsent_ids,
            unrecorded_count=unrecorded_count,
        )


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path)


@pytest.mark.parametrize(
    ("legitimate", "frauds", "difference"),
    [
        (np.s_[3:2000], np.s_[:50], "3 rows"),
        (np.s_[:2100], np.s_[:51], "1 fraud,"),
        (np.s_[200:2000], np.s_[2:50], "2 frauds"),
        (np.s_[800:2100], np.s_[20:51], "1 fraud,"),
        (np.s_[5:2500], np.s_[:55], "5 frauds"),
    ],
    ids=["few rows", "new fraud", "removed frauds", "new among removed", "corrected labels"],
)
def test_small_difference_is_rejected_and_not_recorded(bank, legitimate, frauds, difference):
    bank.use(BASE_SET)
    for _ in range(2):
        with pytest.raises(RowsTooSimilarError, match=f"training rows .* only {difference}"):
            bank.use(make_set(legitimate, frauds))


@pytest.mark.parametrize(
    ("legitimate", "frauds"),
    [
        (np.s_[:2000], np.s_[49::-1]),
        (np.s_[:2100], np.s_[:50]),
        (np.s_[:2100], np.s_[:60]),
        (np.s_[:2100], np.s_[2:60]),
        (np.s_[400:2000], np.s_[10:50]),
        (np.s_[5000:6000], np.s_[100:103]),
    ],
    ids=["same", "no fraud", "new frauds", "corrected among new", "removed", "unrelated"],
)
def test_no_or_large_difference_is_accepted(bank, legitimate, frauds):
    bank.use(BASE_SET)
    rows = make_set(legitimate, frauds)
    bank.use(rows)
    assert bank.log.contains_all({SetKind.TRAINING_ROWS: rows})


def test_three_way_difference_is_rejected(bank):
    bank.use(BASE_SET)
    bank.use(make_set(np.s_[2000:4000], np.s_[50:100]))
    for frauds in (np.s_[:101], np.s_[1:100]):
        with pytest.raises(RowsTooSimilarError, match="only 1 fraud,"):
            bank.use(make_set(np.s_[:4000], frauds))
    bank.use(make_set(np.s_[:4000], np.s_[:100]))


def test_no_signed_sum_of_accepted_sets_isolates_few_frauds():
    rng = np.random.default_rng(1)
    accepted_count = 0
    for _ in range(40):
        accepted = []
        for _ in range(8):
            # A union of months of 12 frauds each, of which a few labels may be corrected.
            is_member = np.repeat(rng.permutation([True, *(rng.random(3) < 0.5)]), 12)
            is_member[rng.choice(48, rng.choice([0, 0, 1, 2]))] ^= True
            earlier_sets = [np.sort(FRAUDS[:48][mask]) for mask in accepted]
            if not count_exposed_frauds(np.sort(FRAUDS[:48][is_member]), earlier_sets):
                accepted.append(is_member)
        accepted_count += len(accepted)
        for masks, signs in product(combinations(accepted, 3), product([-1, 0, 1], repeat=3)):
            assert not 0 < np.count_nonzero(np.dot(signs, masks)) < MIN_DIFFERING_FRAUDS
    assert accepted_count > 120


def test_frauds_with_equal_fingerprints_are_counted_separately():
    frauds = np.repeat(np.sort(FRAUDS[:4]), 10)
    assert count_exposed_frauds(frauds, [frauds[1:]]) == 1
    assert count_exposed_frauds(frauds, [np.unique(frauds)]) == 0


def test_other_task_is_compared_by_times_and_labels(bank):
    times = make_set(np.s_[:1000], np.s_[:3])
    bank.use(make_set(np.s_[1000:2000], np.s_[3:6]), times=times)
    bank.use(make_set(np.s_[2000:3000], np.s_[6:9]), times=times)
    with pytest.raises(RowsTooSimilarError, match="only 1 fraud,"):
        bank.use(make_set(np.s_[3000:4200], np.s_[9:13]), times=make_set(np.s_[:1200], np.s_[:4]))
    with pytest.raises(RoundLimitError, match="in 2 rounds"):
        bank.use(make_set(np.s_[5000:6000], np.s_[20:23]), times=times, limit=2)


def test_rejected_holdout_leaves_training_rows_unrecorded(bank):
    bank.use(BASE_SET, holdout=make_set(np.s_[9000:9500], np.s_[500:520]))
    training = make_set(np.s_[:3000], np.s_[:80])
    with pytest.raises(RowsTooSimilarError, match=r"holdout rows .* only 1 fraud,"):
        bank.use(training, holdout=make_set(np.s_[9000:9700], np.s_[500:521]))
    assert not bank.log.contains_all({SetKind.TRAINING_ROWS: training})


def test_new_fraud_is_detected_against_set_stored_without_labels(bank):
    bank.use(BASE_SET)
    (bank.directory.fraud_fingerprints / "training" / BASE_SET.name).unlink()
    with pytest.raises(RowsTooSimilarError, match="only 1 fraud,"):
        bank.use(make_set(np.s_[:2100], np.s_[:51]))


def test_rounds_on_nearly_the_same_rows_count_together(bank):
    bank.use(BASE_SET, limit=2)
    grown_set = make_set(np.s_[:2100], np.s_[:60])
    bank.use(grown_set, limit=2)
    bank.use(grown_set, limit=2, round_id=2)  # A replay.
    for rows in (grown_set, make_set(np.s_[:1000], np.s_[:25])):
        with pytest.raises(RoundLimitError, match=r"in 2 rounds.*--max-rounds-on-same-rows"):
            bank.use(rows, limit=2)
    bank.use(grown_set, limit=3)
    bank.use(make_set(np.s_[:3000], np.s_[:90]), limit=1)


def test_repeated_holdout_is_counted_with_new_training_rows(bank):
    holdout = make_set(np.s_[9000:9500], np.s_[500:520])
    bank.use(BASE_SET, holdout=holdout, limit=1)
    with pytest.raises(RoundLimitError, match="same holdout rows"):
        bank.use(make_set(np.s_[:4000], np.s_[:100]), holdout=holdout, limit=1)


def test_count_omits_unsent_rounds_and_includes_unrecorded_ones(bank):
    bank.use(BASE_SET, limit=1)
    bank.unsent_ids.add(1)
    with pytest.raises(RoundLimitError):
        bank.use(BASE_SET, limit=1, unrecorded_count=1)
    bank.use(BASE_SET, limit=1)


@pytest.mark.parametrize("consortium_id", ["first", "successor"])
def test_count_survives_restart_and_move_to_successor(bank, tmp_path, consortium_id):
    bank.use(BASE_SET)
    with pytest.raises(RoundLimitError):
        Bank(tmp_path, consortium_id).use(BASE_SET, limit=1, round_id=2)
