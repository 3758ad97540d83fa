"""Simulated holdout sets and sums, for the joint evaluation's tests and its benchmark."""

import math
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr
from sklearn.metrics import average_precision_score, roc_auc_score

from fedledger_node.evaluation.budget import RowMetadata
from fedledger_node.evaluation.joint import evaluate_jointly
from fedledger_node.federation.keys import MAX_WEIGHT_DEVIATION

ALERTS_PER_DAY = 10
_DAY_COUNT = 6


class Holdout(NamedTuple):
    """One bank's holdout rows, with the scores of the global model and of its own."""

    labels: np.ndarray
    days: np.ndarray
    global_scores: np.ndarray
    baseline_scores: np.ndarray

    def take(self, indices):
        return Holdout(*(column[indices] for column in self))


def simulate_holdout(rng, fraud_count, baseline_error=0.5, legitimate_per_fraud=50):
    """Return rows whose baseline margins have more error than their global ones.

    The default `baseline_error` gives a gain in average precision of about 0.03.
    """
    labels = np.arange(fraud_count * (1 + legitimate_per_fraud)) < fraud_count
    signal = rng.normal(size=len(labels)) + labels * rng.normal(3.4, 1.0, len(labels)) - 6
    global_error, own_error = rng.normal(size=(2, len(labels)))
    return Holdout(
        labels,
        rng.integers(_DAY_COUNT, size=len(labels)),
        expit(signal + 0.35 * global_error),
        expit(signal + baseline_error * own_error),
    )


def compute_exact_gain(holdouts, metric=average_precision_score):
    """Return the mean of the banks' gains in `metric`, weighted by their frauds."""
    gains = [
        metric(bank.labels, bank.global_scores) - metric(bank.labels, bank.baseline_scores)
        for bank in holdouts
    ]
    return np.average(gains, weights=[bank.labels.sum() for bank in holdouts])


def run_joint_evaluation(holdouts, rng, blur=1.0):
    """Return each bank's result, from sums with uniform noise shares and secret bank weights."""
    bank_count = len(holdouts)
    share_deviation = blur / math.sqrt(bank_count - 1)
    weight_range = 1 - MAX_WEIGHT_DEVIATION, 1 + MAX_WEIGHT_DEVIATION
    weights = rng.uniform(*weight_range, bank_count) if blur else np.ones(bank_count)
    generators = rng.spawn(bank_count)
    vectors = [None] * bank_count
    barrier = Barrier(bank_count, timeout=120)

    def evaluate_bank(index):
        def sum_vector(vector, sensitivity):
            limit = math.sqrt(3) * share_deviation * sensitivity.low
            noise = generators[index].uniform(-limit, limit, len(vector))
            vectors[index] = np.rint(weights[index] * vector + noise).astype(np.int64)
            barrier.wait()
            total = sum(vectors)
            barrier.wait()
            return total

        noise = share_deviation * math.sqrt(bank_count)
        federation = SimpleNamespace(bank_count=bank_count, noise=noise, sum=sum_vector)
        return _evaluate_holdout(holdouts[index], federation)

    with ThreadPoolExecutor(bank_count) as pool:
        return list(pool.map(evaluate_bank, range(bank_count)))


def capture_sent_values(holdout, totals=None):
    """Return what a bank adds to each sum, in units of the other banks' noise at `blur=1`.

    `totals` replaces the first sum's result, which is by default the bank's own vector.
    """
    sent = []

    def sum_vector(vector, sensitivity):
        sent.append(vector / sensitivity.low)
        return vector if totals is None or len(sent) > 1 else totals * sensitivity.low

    _evaluate_holdout(holdout, SimpleNamespace(bank_count=3, noise=1.0, sum=sum_vector))
    return sent


def measure_informed_membership(holdouts, row_count, blur=1.0):
    """Return the AUC with which the best test detects each of the first bank's first rows.

    The attacker knows all other rows, all models and all weights, so only the noise hides the
    row. The noise is taken as Gaussian, for which this AUC has a closed form.
    """
    totals = sum(capture_sent_values(bank)[0] for bank in holdouts)
    holdout = holdouts[0]
    with_row = np.concatenate(capture_sent_values(holdout, totals))
    indices = np.arange(len(holdout.labels))
    distances = [
        np.linalg.norm(
            with_row - np.concatenate(capture_sent_values(holdout.take(indices != index), totals))
        )
        for index in range(row_count)
    ]
    return ndtr(np.array(distances) / (blur * math.sqrt(2)))


def measure_reference_membership(rng, fraud_counts, trial_count):
    """Return the AUC with which a member recognizes a known fraud from totals without any noise.

    This bounds what repeated rounds with one model can reveal by averaging the noise away. The
    attacker knows the row's two scores and the distribution of the other rows, and uses the linear
    discriminant, which it fits on reference holdout sets.
    """

    def compute_totals(holdouts):
        return sum(capture_sent_values(bank)[0] for bank in holdouts)

    def simulate_banks():
        return [simulate_holdout(rng, rng.poisson(count)) for count in fraud_counts]

    def insert_row(holdout, row):
        return Holdout(*map(np.concatenate, zip(holdout, row, strict=True)))

    references = [simulate_banks() for _ in range(trial_count)]
    reference_totals = np.array([compute_totals(banks) for banks in references])
    precision_matrix = np.linalg.pinv(np.cov(reference_totals.T))
    scores = []
    for _ in range(trial_count):
        row = simulate_holdout(rng, 1).take([0])
        effects = [
            compute_totals([insert_row(banks[0], row)]) - compute_totals(banks[:1])
            for banks in references[:5]
        ]
        direction = precision_matrix @ np.mean(effects, 0)
        direction /= math.sqrt(direction @ np.mean(effects, 0))
        banks = simulate_banks()
        pair = [insert_row(banks[0], row), *banks[1:]], banks
        scores += [(compute_totals(case) - reference_totals.mean(0)) @ direction for case in pair]
    return roc_auc_score([True, False] * trial_count, scores)


def _evaluate_holdout(holdout, federation):
    rows = RowMetadata(holdout.labels, holdout.days)
    scores = holdout.global_scores, holdout.baseline_scores
    return evaluate_jointly(1, rows, *scores, ALERTS_PER_DAY, federation)
