"""The evaluation metrics, compared with scikit-learn's and with worked examples."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from fedledger_node.evaluation.bootstrap import GROUP_COUNT, Bootstrap, build_curve
from fedledger_node.evaluation.budget import (
    RowMetadata,
    compute_uncovered_days,
    evaluate_at_budget,
    fit_calibration,
)
from fedledger_node.schemas.scoring import Calibration
from fedledger_node.statistics.ranking import compute_average_precision


def make_labels_and_scores(seed, row_count, fraud_rate=0.1, class_separation=2.0):
    rng = np.random.default_rng(seed)
    labels = np.append([True, False], rng.random(row_count - 2) < fraud_rate)
    return labels, 1 / (1 + np.exp(3 - rng.normal(size=row_count) - class_separation * labels))


def make_bootstrap(labels):
    return Bootstrap(labels, np.arange(len(labels)) % GROUP_COUNT)


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(2, 600), st.sampled_from([0, 1, 2, 15]))
def test_metrics_match_scikit_learn_with_and_without_ties(seed, row_count, digits):
    labels, scores = make_labels_and_scores(seed, row_count)
    scores = scores.round(digits)
    result = make_bootstrap(labels).evaluate(scores)
    expected_precision = metrics.average_precision_score(labels, scores)
    expected_auc = metrics.roc_auc_score(labels, scores)

    assert result.metrics == pytest.approx([expected_precision, expected_auc], abs=1e-12)
    assert compute_average_precision(scores, labels) == pytest.approx(expected_precision, abs=1e-12)
    precision, recall, _ = metrics.precision_recall_curve(labels, scores)
    curve = build_curve(result.counts)
    points = set(zip(curve.recall, curve.precision, strict=True))
    assert points <= set(zip(recall, precision, strict=True)) and curve.recall[-1] == 1
    fitted = fit_calibration(scores, labels, 5)
    # The scoring settings validate that the curve is monotonic.
    Calibration(version=1, scores=fitted.scores, probabilities=fitted.probabilities)
    assert fitted.brier_before == pytest.approx(metrics.brier_score_loss(labels, scores))


# At the second rate, the bootstrap downsamples its thresholds.
@pytest.mark.parametrize("fraud_rate", [0.05, 0.5])
def test_confidence_interval_matches_row_level_bootstrap(fraud_rate):
    labels, scores = make_labels_and_scores(1, 4000, fraud_rate)
    resamples = np.random.default_rng(2).integers(4000, size=(400, 4000))
    precisions = [compute_average_precision(scores[rows], labels[rows]) for rows in resamples]
    expected = np.quantile(precisions, [0.025, 0.975])
    result = make_bootstrap(labels).evaluate(scores)
    actual = result.compute_estimates()["average_precision"]

    assert [actual.low, actual.high] == pytest.approx(expected, abs=0.15 * np.ptp(expected))
    assert len(build_curve(result.counts).recall) <= 200


def test_intervals_cover_population_metrics_with_five_frauds():
    labels, scores = make_labels_and_scores(0, 200_000, 0.01, class_separation=3.5)
    expected = [compute_average_precision(scores, labels), metrics.roc_auc_score(labels, scores)]
    sample_labels = np.arange(500) < 5
    bootstrap = make_bootstrap(sample_labels)
    frauds, legitimate = scores[labels], scores[~labels]
    rng = np.random.default_rng(0)
    covered_counts = np.zeros(2)
    for _ in range(100):
        sample = np.append(rng.choice(frauds, 5), rng.choice(legitimate, 495))
        estimates = bootstrap.evaluate(sample).compute_estimates().values()
        covered_counts += [
            estimate.low <= value <= estimate.high
            for estimate, value in zip(estimates, expected, strict=True)
        ]
    assert covered_counts.min() >= 90


def test_paired_interval_detects_gain_when_separate_intervals_overlap():
    labels, scores = make_labels_and_scores(3, 4000, 0.05)
    bootstrap = make_bootstrap(labels)
    worse = bootstrap.evaluate(scores)
    better = bootstrap.evaluate(scores * np.where(labels, 1.05, 1))

    assert worse.compute_estimates()["roc_auc"].high > better.compute_estimates()["roc_auc"].low
    assert better.compute_gain_over(worse).roc_auc.low > 0


def test_metrics_at_budget_match_worked_example():
    #                  day 0: alerts 0, 1    day 1: alerts 4, 5
    scores = np.array([0.9, 0.8, 0.7, 0.1, 0.6, 0.5, 0.4, 0.3])
    labels = np.array([1, 0, 1, 0, 1, 0, 0, 1], bool)
    cards = np.array([0, 0, 1, 2, 0, 3, 2, 4])
    amounts = np.array([10.0, 5, 20, 5, 30, 5, np.nan, 40])
    result = evaluate_at_budget(RowMetadata(labels, np.arange(8) // 4, cards, amounts), scores, 2)

    assert (result.alerts, result.caught, result.precision, result.recall) == (4, 2, 0.5, 0.5)
    assert result.value_caught == 0.4
    # Day 0 reviews cards 0 and 1. Card 0 is then blocked, so day 1 reviews cards 3 and 2.
    assert result.card_precision == 0.5


def test_day_with_only_blocked_cards_does_not_lower_card_precision():
    rows = RowMetadata(np.array([True, True]), days=np.array([0, 1]), cards=np.array([0, 0]))
    assert evaluate_at_budget(rows, np.array([0.9, 0.8]), 1).card_precision == 1


@pytest.mark.parametrize(
    ("hours", "expected"),
    [([16, 20, 22], 25), ([18, 30, 54], 150), ([18, 102], 50), ([0, 24, 48], 300)],
    ids=["part of a day", "two partial days", "days without rows", "dates only"],
)
def test_partial_days_get_part_of_the_alert_budget(hours, expected):
    dates, seconds_of_day = np.divmod(3600.0 * np.array(hours), 86_400)
    days = np.unique(dates, return_inverse=True)[1]
    uncovered_days = compute_uncovered_days(seconds_of_day, days)
    rows = RowMetadata(np.ones(len(hours), bool), days, uncovered_days=uncovered_days)
    assert rows.compute_max_alerts(100) == expected


def test_calibration_lowers_brier_score_on_unseen_rows_and_threshold_meets_budget():
    labels, scores = make_labels_and_scores(4, 5000, 0.3)
    test_labels, test_scores = make_labels_and_scores(5, 5000, 0.3)
    fitted = fit_calibration(scores, labels, 120)
    calibrated = np.interp(test_scores, fitted.scores, fitted.probabilities)

    assert (scores >= fitted.threshold).sum() == 120
    assert calibrated.mean() == pytest.approx(test_labels.mean(), abs=0.02)
    uncalibrated_loss = metrics.brier_score_loss(test_labels, test_scores)
    assert metrics.brier_score_loss(test_labels, calibrated) < 0.8 * uncalibrated_loss
