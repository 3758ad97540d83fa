"""A quick version of `benchmarks.leakage`, on simulated rows.

Each attack is also run on a weakened protocol, where it must succeed.
"""

from functools import partial

import numpy as np
import pytest

from benchmarks.leakage import membership
from benchmarks.leakage.membership import CONTROL
from benchmarks.leakage.reconstruction import MIN_MATCHED_FEATURES, measure_reconstruction
from benchmarks.leakage.recording import MemberView, run_masked_round, run_simulated_round
from benchmarks.leakage.statistics import compute_member_statistics
from fedledger_node.features.rows import Feature, Rows
from fedledger_node.learning.trees.boosting import BoostingParams
from fedledger_node.learning.trees.forest import ForestParams
from tests.support.banks import run_banks
from tests.support.rows import take_rows

PARAMS = BoostingParams(trees=40, bins=48, cells=48, learning_rate=0.05)
create_opened_view = partial(MemberView, opens_histograms=True)


@pytest.fixture(scope="module")
def rows():
    """Return 3,000 rows of 20 features, of which 80 are frauds that differ in four features."""
    values = np.random.default_rng(0).normal(size=(20, 3000)).astype(np.float32)
    labels = np.arange(3000) < 80
    values[:4, labels] += 1
    return Rows(tuple(Feature(f"x{i}") for i in range(20)), values, labels)


def attack_folds(rows, params, create_view, repetition_count):
    def attack(owners, seed):
        view = run_simulated_round(take_rows(rows, owners != CONTROL), params, seed, create_view)
        return compute_member_statistics(view, rows)

    return membership.run_folds(attack, rows, repetition_count)


def test_membership_succeeds_against_opened_histograms(rows):
    plain, _ = membership.measure_membership(*attack_folds(rows, PARAMS, create_opened_view, 2))
    assert plain.value > 0.9


def test_member_learns_no_more_than_from_xgboost_file(rows):
    aucs = membership.measure_membership(*attack_folds(rows, PARAMS, MemberView, 2))
    baselines = membership.measure_membership(
        *membership.run_folds(
            lambda owners, _: membership.attack_xgboost(rows, owners, PARAMS.trees), rows, 2
        )
    )
    for auc, baseline in zip(aucs, baselines, strict=True):
        assert auc.value < baseline.value + 0.05


@pytest.mark.parametrize(
    "create_view, is_leaking", [(create_opened_view, True), (MemberView, False)]
)
def test_only_opened_histograms_allow_reconstruction(rows, create_view, is_leaking):
    params = BoostingParams(bins=48, cells=48, learning_rate=0.03, min_hessian=2.5)
    owners = next(membership.iter_owners(len(rows.labels), 1))
    view = run_simulated_round(take_rows(rows, owners > 0), params, 0, create_view)
    frauds = take_rows(rows, rows.labels)
    matches = measure_reconstruction(view, take_rows(rows, owners == 0), frauds)
    rebuilt_owners = owners[rows.labels][matches >= MIN_MATCHED_FEATURES]
    assert CONTROL not in rebuilt_owners
    member_count = np.count_nonzero(rebuilt_owners)  # The attacker's own rows have the owner 0.
    assert member_count >= 4 if is_leaking else member_count == 0


@pytest.mark.parametrize("is_seed_public", [True, False])
def test_private_seed_hides_which_trees_sample_a_row(rows, is_seed_public):
    def create_view(federation):
        federation.private_seed *= not is_seed_public
        return MemberView(federation)

    runs, owners = attack_folds(rows, ForestParams(trees=150, depth=1, bins=16), create_view, 1)
    scores = membership.stack_runs(runs)["sampling at roots"]
    auc = membership.compute_auc(scores, owners != CONTROL, owners == CONTROL).value
    assert auc > 0.75 if is_seed_public else auc < 0.62


def test_private_seed_is_unique_reproducible_and_zero_without_noise():
    def get_seeds(noise_multiplier):
        return run_banks(lambda _, federation: federation.private_seed, range(3), noise_multiplier)

    assert len(set(get_seeds(1.0))) == 3
    assert get_seeds(1.0) == get_seeds(1.0)
    assert get_seeds(0.0) == [0, 0, 0]


def test_masked_view_holds_the_other_banks_weighted_part(rows):
    bank_rows = [take_rows(rows, np.s_[bank::4]) for bank in range(4)]
    view = run_masked_round(bank_rows, BoostingParams(trees=1), 0, [1.0, 0.7, 0.8, 0.9])
    _, hessian = view.batches[0].root_totals[:, 0]
    row_count, fraud_count = view.totals[0][:2] / 16
    assert (row_count, fraud_count) == pytest.approx((750 * 2.4, 20 * 2.4), abs=4)
    assert hessian == pytest.approx(20 * 2.4, rel=0.2)
