"""Cross-fitted membership inference: a fraud is a member in some runs and a control in others."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

from benchmarks.leakage.recording import BANK_COUNT
from benchmarks.leakage.statistics import REFERENCE_PREFIX, Statistics, compute_model_statistics
from fedledger_node.features.rows import Rows
from tests.support.rows import take_rows

FOLD_COUNT = 4
CONTROL = -1
"""The owner of a row that no bank holds."""

_BOOTSTRAP_COUNT = 60


class Auc(NamedTuple):
    """An AUC, its standard error over the distinct frauds, and the statistic that reached it."""

    value: float
    standard_error: float
    statistic: str = ""

    def __str__(self) -> str:
        return f"{self.value:.3f} ± {self.standard_error:.3f} {self.statistic}".strip()


def iter_owners(row_count: int, repetition_count: int) -> Iterator[np.ndarray]:
    """Yield each row's bank for every run. A row is a `CONTROL` in one run of each repetition."""
    for repetition in range(repetition_count):
        rng = np.random.default_rng(repetition)
        folds, banks = (rng.integers(0, count, row_count) for count in (FOLD_COUNT, BANK_COUNT))
        for control_fold in range(FOLD_COUNT):
            yield np.where(folds == control_fold, CONTROL, banks)


def compute_auc(scores: np.ndarray, is_member: np.ndarray, is_control: np.ndarray) -> Auc:
    """Return the AUC of `scores`, of shape (runs, frauds), with a bootstrap over the frauds."""
    rng = np.random.default_rng(0)
    count = scores.shape[1]
    samples = [np.arange(count), *rng.integers(0, count, (_BOOTSTRAP_COUNT, count))]
    aucs = [_compute_rank_auc(scores[:, i], is_member[:, i], is_control[:, i]) for i in samples]
    return Auc(aucs[0], float(np.std(aucs[1:])))


def _compute_rank_auc(scores: np.ndarray, is_member: np.ndarray, is_control: np.ndarray) -> float:
    member_count = is_member.sum()
    ranks = rankdata(np.concatenate([scores[is_member], scores[is_control]]))
    return float((ranks[:member_count].mean() - (member_count + 1) / 2) / is_control.sum())


def find_best_auc(statistics: Statistics, is_member: np.ndarray, is_control: np.ndarray) -> Auc:
    """Return the AUC of the best of `statistics` and of their cross-validated combination."""
    is_scored = is_member | is_control
    features = np.stack([values[is_scored] for values in statistics.values()], axis=1)
    features = np.arcsinh(features / (np.abs(features).mean(axis=0) + 1e-12))
    combined = np.zeros(is_scored.shape)
    combined[is_scored] = cross_val_predict(
        LogisticRegression(solver="newton-cholesky"),
        features,
        is_member[is_scored],
        groups=np.nonzero(is_scored)[1],
        cv=GroupKFold(),
        method="decision_function",
    )
    statistics = statistics | {"combination": combined}
    name = max(statistics, key=lambda k: _compute_rank_auc(statistics[k], is_member, is_control))
    return compute_auc(statistics[name], is_member, is_control)._replace(statistic=f"({name})")


def stack_runs(runs: list[Statistics]) -> Statistics:
    """Return each statistic in the shape (runs, frauds), less its mean in each run."""
    stacked = {name: np.array([run[name] for run in runs]) for name in runs[0]}
    return {name: values - values.mean(axis=1, keepdims=True) for name, values in stacked.items()}


def measure_membership(
    runs: list[Statistics], owners: np.ndarray, is_member: np.ndarray | None = None
) -> tuple[Auc, Auc]:
    """Return the AUC of the plain attack, and of the attack with reference models.

    The reference models of a run are the runs of the other repetitions, of which the attacker
    knows whether they trained on the row.

    Args:
        runs: The frauds' statistics in each run of `iter_owners`.
        owners: The frauds' owners in each run.
        is_member: The frauds to score against the controls, if not all that a bank holds.
    """
    is_control = owners == CONTROL
    is_member = ~is_control if is_member is None else is_member
    statistics = stack_runs(runs)
    plain = {k: values for k, values in statistics.items() if not k.startswith(REFERENCE_PREFIX)}
    repetitions = np.arange(len(runs)) // FOLD_COUNT
    is_reference = (repetitions[:, None] != repetitions).astype(float)
    calibrated = dict(statistics)
    for name, values in plain.items():
        mean_out, mean_in = (
            is_reference @ (values * mask) / np.maximum(is_reference @ mask, 1)
            for mask in (is_control, is_member)
        )
        calibrated[f"{name}, offline"] = values - mean_out
        gap = np.maximum(mean_in - mean_out, 0)
        calibrated[f"{name}, online"] = (values - (mean_in + mean_out) / 2) * gap
    return (
        find_best_auc(plain, is_member, is_control),
        find_best_auc(calibrated, is_member, is_control),
    )


def run_folds[Result](
    attack: Callable[[np.ndarray, int], Result], rows: Rows, repetition_count: int
) -> tuple[list[Result], np.ndarray]:
    """Call `attack` with each run's owners and index. Return the results and the frauds' owners."""
    owners = list(iter_owners(len(rows.labels), repetition_count))
    results = [attack(run_owners, index) for index, run_owners in enumerate(owners)]
    return results, np.array(owners)[:, rows.labels]


def attack_xgboost(rows: Rows, owners: np.ndarray, tree_count: int = 100, **settings) -> Statistics:
    """Return the frauds' statistics from the model file of XGBoost, trained on the pooled rows."""
    import xgboost

    trained = take_rows(rows, owners != CONTROL)
    settings = {"eta": 0.1, "max_depth": 6, "max_bin": 127, "nthread": 1} | settings
    matrix = xgboost.QuantileDMatrix(trained.values.T, trained.labels, max_bin=127, nthread=1)
    booster = xgboost.train(settings | {"objective": "binary:logistic"}, matrix, tree_count)
    candidates = xgboost.DMatrix(rows.values[:, rows.labels].T, nthread=1)
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    leaves = booster.predict(candidates, pred_leaf=True).astype(int).T
    covers = [np.take(tree["sum_hessian"], i) for tree, i in zip(trees, leaves, strict=True)]
    return compute_model_statistics(
        booster.predict(candidates, output_margin=True), np.log1p(covers).mean(axis=0)
    )
