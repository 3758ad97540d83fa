"""The joint evaluation's intervals and leakage, over simulated sums with noise and bank weights."""

import json
from contextlib import closing

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.evaluation_tables import JointEvaluationRepository
from fedledger_node.storage.node_database import NodeDatabase
from tests.support.joint_evaluation import (
    compute_exact_gain,
    measure_informed_membership,
    run_joint_evaluation,
    simulate_holdout,
)


def simulate_banks(fraud_counts, baseline_errors=None):
    rng = np.random.default_rng(0)
    errors = baseline_errors or [0.5] * len(fraud_counts)
    return [simulate_holdout(rng, *bank, 10) for bank in zip(fraud_counts, errors, strict=True)]


def run_with_seed(holdouts, seed=0, blur=1.0):
    first, *others = run_joint_evaluation(holdouts, np.random.default_rng(seed), blur)
    assert others == [first] * len(others)
    return first


def compute_exact_metric(holdouts, metric):
    values = [metric(bank.labels, bank.global_scores) for bank in holdouts]
    return np.average(values, weights=[bank.labels.sum() for bank in holdouts])


@pytest.mark.parametrize(
    ("fraud_counts", "baseline_errors"),
    [([100, 100, 100], None), ([1200, 600, 200], [0.35, 0.6, 1.2])],
    ids=["noise dominates", "bank weights dominate"],
)
def test_gain_is_unbiased_and_its_interval_covers_the_exact_gain(fraud_counts, baseline_errors):
    holdouts = simulate_banks(fraud_counts, baseline_errors)
    results = [run_with_seed(holdouts, seed) for seed in range(100)]
    gains = [result.gain.average_precision for result in results if result.gain]
    exact = compute_exact_gain(holdouts)

    assert sum(gain.low <= exact <= gain.high for gain in gains) >= 90
    assert np.mean([gain.value for gain in gains]) == pytest.approx(exact, abs=0.003)
    assert np.mean([gain.high - gain.value for gain in gains]) < 0.025
    assert all(gain.value == round(gain.value, 3) for gain in gains)
    exact_precision = compute_exact_metric(holdouts, average_precision_score)
    covered_count = sum(
        abs(together.average_precision - exact_precision) <= together.margins["average_precision"]
        for together in (result.together for result in results)
        if together.average_precision is not None
    )
    assert covered_count >= 90


def test_metrics_without_noise_match_scikit_learn_and_ignore_a_bank_without_frauds():
    holdouts = simulate_banks([40, 10, 25])
    without_frauds = holdouts[0].take(~holdouts[0].labels)
    result = run_with_seed([*holdouts, without_frauds], blur=0)

    assert (result.frauds, result.reason) == (75, None)
    for name, metric in (
        ("average_precision", average_precision_score),
        ("roc_auc", roc_auc_score),
    ):
        exact = compute_exact_metric(holdouts, metric)
        gain = compute_exact_gain(holdouts, metric)
        assert getattr(result.together, name) == pytest.approx(exact, abs=0.0006)
        assert getattr(result.alone, name) == pytest.approx(exact - gain, abs=0.0006)
        assert getattr(result.gain, name).value == pytest.approx(gain, abs=0.0006)


@pytest.mark.parametrize(("fraud_count", "blur"), [(30, 1), (100, 4)])
def test_gain_is_omitted_with_a_reason_if_the_noise_is_too_large(fraud_count, blur):
    result = run_with_seed(simulate_banks([fraud_count] * 3), blur=blur)
    assert (result.gain, result.alone, result.together.average_precision) == (None, None, None)
    assert "no gain, because its 95% interval would be wider than ±0.03" in result.reason


def test_noise_hides_a_fraud_from_a_member_who_knows_all_other_rows():
    holdouts = simulate_banks([100] * 3)
    assert measure_informed_membership(holdouts, 100).mean() <= 0.55
    assert measure_informed_membership(holdouts, 100, blur=0.05).mean() > 0.9


def test_evaluation_stored_by_release_1_opens_with_a_reason_instead_of_a_gain(tmp_path):
    performance = {"average_precision": 0.71, "roc_auc": 0.9, "precision": 0.2, "recall": 0.8}
    performance["curve"] = {"recall": [0.5, 1.0], "precision": [0.9, 0.1]}
    stored = {"round": 3, "banks": 3, "rows": 900, "frauds": 40, "noise": 1.2}
    stored |= {"together": performance, "alone": performance}
    with closing(NodeDatabase(NodeDirectory(tmp_path), "consortium")) as database:
        database.execute("INSERT INTO joint_evaluations VALUES (3, ?)", json.dumps(stored))
        evaluation = JointEvaluationRepository(database).find(3)

    assert evaluation.model_dump(exclude_unset=True, exclude={"reason"}) == stored
    assert evaluation.gain is None and "release 0.1.0" in evaluation.reason
