"""Measure whether a member can tell that a known fraud was trained on, for the non-tree families.

    FEDLEDGER_DATA=DIRECTORY python -m benchmarks.leakage_families [FAMILY[:MODE[:RULE]]...]

Five banks share three quarters of ULB's distinct rows, and the first is the attacker. It follows
the protocol, and scores each fraud from the totals that it receives and from the model. The result
is the AUC between the other banks' frauds and the frauds that no bank holds, for the best single
statistic or their cross-validated combination. With reference models, the attacker subtracts each
statistic's mean over the runs of other repetitions that lack the row. `xgboost` is the baseline:
the model file of pooled XGBoost. Every figure is a lower bound on what can be learned.

ULB's rows come from Worldline and the ULB Machine Learning Group.
"""

import argparse
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict

from benchmarks import inputs
from benchmarks.running import print_table
from fedledger.cli.options import parse_settings
from fedledger_node.data.reading import read_table
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.features.rows import Rows
from fedledger_node.features.task import Task
from fedledger_node.federation import coarse_quantiles
from fedledger_node.federation.float_grid import FANOUT, to_floats
from fedledger_node.federation.seam import PUBLIC, Alone
from fedledger_node.learning import bayes, sums
from fedledger_node.learning.averaging import unions, vectors
from fedledger_node.learning.linear import newton
from fedledger_node.learning.neighbours import training as neighbours
from fedledger_node.model.file import Model
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from tests.node.learning.banks import run_visible
from tests.support.banks import run_banks

BANK_COUNT = 5
FOLD_COUNT = 4
OTHER_BANK_COUNT = BANK_COUNT - 1
DEFAULT_CASES = [
    "xgboost",
    "naive_bayes",
    "naive_bayes:averaged",
    *(
        f"{family}:{mode}"
        for family in ("logistic_regression", "svm", "knn")
        for mode in ("joint", "averaged")
    ),
    "logistic_regression:averaged:median",
    "neural_network",
]

type Statistics = dict[str, np.ndarray]
"""By name, a number for each candidate row that should be higher if the row was trained on."""


class Attacker:
    """One bank's view of a round, and the statistics that it computes from that view.

    The bank adds no noise, which is equivalent to subtracting its own noise from each total.
    """

    def __init__(self, federation: Any, labels: np.ndarray, candidates: PreparedRows) -> None:
        self._labels = labels
        self._candidates = candidates
        self._sums: list[tuple[np.ndarray, np.ndarray, float]] = []
        self._calls: list[tuple[Callable[..., Statistics], int, tuple[Any, ...], Any]] = []
        compute_sum = federation.sum

        def record_sum(values: np.ndarray, sensitivity: Any) -> np.ndarray:
            total = compute_sum(values, PUBLIC if sensitivity.low else sensitivity)
            self._sums.append((values.copy(), total - values, sensitivity.low * federation.noise))
            return total

        federation.sum = record_sum

    def record_call(self, attack: Callable[..., Statistics], arguments: Any, result: Any) -> None:
        """Keep a finished call of the training program, for `attack` to analyse afterwards."""
        self._calls.append((attack, len(self._sums), arguments, result))

    def compute_statistics(self, model: Model) -> Statistics:
        """Return every statistic, added up over the calls that it applies to."""
        self._rows = Rows(
            model.pipeline.features,
            model.pipeline.transform(self._candidates),
            self._candidates.labels,
        )
        statistics: Statistics = defaultdict(float)
        statistics["model"] = self._compute_log_odds(model.predictor)
        statistics |= self._attack_limits()
        for attack, sum_count, arguments, result in self._calls:
            for name, values in attack(self, self._sums[:sum_count], result, *arguments).items():
                statistics[name] = statistics[name] + values
        return statistics

    def attack_grid(self, totals, _, search, series_ids, starts, width) -> Statistics:
        """Look for each candidate in the cells of the search for bin edges."""
        columns = self._candidates.values[: len(search._sorted_values)]  # The hour may be omitted.
        class_count = len(search._sorted_values) // len(columns)
        boundaries = to_floats(starts[:, None] + width * np.arange(FANOUT + 1))
        values = columns[series_ids // class_count].T[:, :, None]
        is_inside = (boundaries[:, :-1] <= values) & (values < boundaries[:, 1:])
        is_inside &= (series_ids % class_count == class_count - 1)[:, None]
        contributions = is_inside.reshape(len(is_inside), -1)
        _, others, noise = totals[-1]
        mean = others.mean(axis=1, keepdims=True)
        excess = (others - mean) / (noise * noise + np.maximum(mean, 0) + 1)
        statistics = _match_counts(f"grid {width}", contributions, *totals[-1])
        return statistics | {f"grid {width} against siblings": contributions @ excess.ravel()}

    def _attack_limits(self) -> Statistics:
        """Look for each candidate's extreme values in the counts that choose clipping limits."""
        values = self._rows.values
        shape = sums.count_exceeding_values(values).shape
        totals = next((totals for totals in self._sums if totals[0].shape == shape), None)
        if totals is None:
            return {}
        # Only the octave of a value matters, and whether it is a power of two.
        mantissas, exponents = np.frexp(np.abs(values.T))
        rounded = np.ldexp(np.where(mantissas > 0.5, np.float32(0.75), mantissas), exponents)
        distinct, indices = np.unique(rounded, return_inverse=True)
        contributions = sums.count_exceeding_values(distinct[:, None]).astype(np.bool_)[indices]
        return _match_counts("limits", contributions.reshape(values.shape[1], -1), *totals)

    def attack_newton(self, totals, _, objective, vector, *__) -> Statistics:
        """Look for each candidate in one iteration's gradient and Hessian."""
        if objective.rows.features != self._rows.features:
            return {}  # This is the Platt scaling of an SVM.
        terms = objective.basis.compute_terms(self._rows.values, np.arange(len(self._rows.labels)))
        terms = np.vstack([terms, np.ones(terms.shape[1])])
        residuals = objective.loss.compute_residuals(vector @ terms)
        curvatures = objective.loss.compute_curvatures(residuals) / objective.loss.max_curvature
        terms /= objective.bounds[:, None]
        (own_gradient, gradient, _), (own_lower, lower, noise) = totals[-3:-1]
        hessian, own_hessian = (_to_symmetric(values, len(terms)) for values in (lower, own_lower))
        noise = noise / sums.FIXED_POINT_SCALE + 0.1
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        rotated = eigenvectors.T @ terms
        whitened = eigenvectors @ (rotated / (np.abs(eigenvalues) + noise * 10)[:, None])
        excess = hessian - OTHER_BANK_COUNT * own_hessian
        weights = 1 / (noise * noise + np.abs(hessian))

        def apply_form(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return curvatures * (rows * (matrix @ rows)).sum(axis=0)

        return {
            "gradient": -residuals * (gradient @ whitened),
            "gradient against own": residuals
            * ((OTHER_BANK_COUNT * own_gradient - gradient) @ whitened),
            "Hessian": apply_form(hessian, whitened),
            "Hessian against own": apply_form(excess, whitened),
            "Hessian entries": apply_form(hessian * weights, terms),
            "Hessian entries against own": apply_form(excess * weights, terms),
            "curvature": curvatures,
        }

    def attack_clusters(self, totals, result, space, row_indices, centres, *_) -> Statistics:
        """Compare each candidate with the centroid that one Lloyd iteration would move it into."""
        if not len(centres) or not self._labels[row_indices].any():
            return {}
        points = sums.clip_features(
            self._rows.values, np.arange(len(self._rows.labels)), space.limits
        )
        points = points.T * space.scales
        old, new = (
            ((points[:, None] - positions * space.scales) ** 2).sum(axis=2)
            for positions in (centres, result[0] if len(result[0]) else centres)
        )
        contributions = old.argmin(axis=1)[:, None] == np.arange(len(centres))
        statistics = _match_counts("cluster sizes", contributions, *totals[-2])
        return statistics | {"centroid distance": -np.log(new.min(axis=1))}

    def attack_average(self, totals, result, learner, vector, local_vector) -> Statistics:
        """Compare the effect of the other banks' update on each candidate with that of its own."""
        others = vector + (BANK_COUNT * (result - vector) - (local_vector - vector)) / (
            OTHER_BANK_COUNT
        )
        if isinstance(learner, bayes._BayesLearner):
            contributions = np.array(
                [
                    bayes.compute_statistics(
                        Rows(self._rows.features, values[:, None], np.ones(1, np.bool_)),
                        learner._limits,
                    )
                    for values in self._rows.values.T
                ]
            )
            contributions *= learner._is_sent
            unit = sums.FIXED_POINT_SCALE / np.asarray(learner.row_bound)
            own, other_totals, noise = totals[-1]
            return _match_counts(
                "class counts", contributions, own / unit, other_totals / unit, noise / unit
            )
        before, own, after = (
            self._compute_log_odds(learner.predictor(parameters))
            for parameters in (vector, local_vector, others)
        )
        return {
            "trajectory": after,
            "update against own": after - own,
            "weighted update against own": (after - own) / (1 + np.exp(before)),
        }

    def attack_updates(self, totals, _, learner, vector, __) -> Statistics:
        """Score each candidate with every bank's visible update."""
        own, others, _ = totals[-1]
        updates = (own + others).reshape(BANK_COUNT, -1) / sums.FIXED_POINT_SCALE
        return self.attack_models(totals, ([learner.predictor(vector + row) for row in updates],))

    def attack_models(self, _, result, *__) -> Statistics:
        """Score each candidate with every bank's visible model."""
        log_odds = np.array([self._compute_log_odds(model) for model in result[0]])
        statistics = {"best bank": log_odds[1:].max(axis=0) - np.median(log_odds, axis=0)}
        if hasattr(result[0][0], "centres"):
            points = self._rows.values.T[:, None]
            distances = [
                (((points - model.centres) * model.scales) ** 2).sum(axis=2).min(axis=1)
                for model in result[0]
            ]
            statistics["nearest bank"] = np.log(np.median(distances, 0) / np.min(distances[1:], 0))
        return statistics

    def _compute_log_odds(self, predictor: Any) -> np.ndarray:
        scores = np.clip(predictor.scores(self._rows.values), 1e-12, 1 - 1e-12)
        return np.log(scores / (1 - scores))


def _match_counts(name, contributions, own, others, noise) -> Statistics:
    """Return matched filters for the candidates' `contributions` to a sum of counts.

    The first compares the other banks' counts with the attacker's own. The second needs reference
    models to tell which counts are high.
    """
    variance = noise * noise + np.maximum(others, 0).ravel() + 1
    excess = (others - OTHER_BANK_COUNT * own).ravel()
    own_variance = OTHER_BANK_COUNT * np.maximum(others, 0).ravel()
    return {
        f"{name} against own": contributions @ (excess / (variance + own_variance)),
        name: contributions @ np.log(variance),
    }


def _to_symmetric(lower: np.ndarray, size: int) -> np.ndarray:
    matrix = np.zeros((size, size))
    matrix[np.tri(size, dtype=np.bool_)] = lower / sums.FIXED_POINT_SCALE
    return matrix + np.tril(matrix, -1).T


def attack_round(
    plan: Plan, task: Task, bank_rows: list[PreparedRows], candidates: PreparedRows, seed: int
) -> Statistics:
    """Train `plan` on `bank_rows`, and return the first bank's statistics of the `candidates`."""
    current = threading.local()

    def observe(owner: Any, name: str, attack: Callable[..., Statistics]) -> Any:
        function = getattr(owner, name)

        def record(*arguments: Any) -> Any:
            result = function(*arguments)
            is_local = any(isinstance(argument, Alone) for argument in arguments)
            if current.attacker and not is_local:
                current.attacker.record_call(attack, arguments, result)
            return result

        return patch.object(owner, name, record)

    def observe_aggregator(name: str) -> Any:
        make_aggregator = getattr(vectors, name)

        def make_observed(*arguments: Any) -> Any:
            aggregate = make_aggregator(*arguments)

            def record(vector: np.ndarray, local_vector: np.ndarray) -> np.ndarray:
                result = aggregate(vector, local_vector)
                if current.attacker:
                    call = (arguments[-2], vector, local_vector)
                    current.attacker.record_call(attack, call, result)
                return result

            return record

        attack = Attacker.attack_updates if "robust" in name else Attacker.attack_average
        return patch.object(vectors, name, make_observed)

    def train_bank(rows: PreparedRows, federation: Any) -> Any:
        current.attacker = None
        if rows is bank_rows[0]:
            current.attacker = Attacker(federation, rows.labels, candidates)
        return current.attacker, train_model(plan, task, rows, federation)

    with (
        observe(coarse_quantiles._Search, "_count_children", Attacker.attack_grid),
        observe(newton, "_search_line", Attacker.attack_newton),
        observe(neighbours, "_update_centres", Attacker.attack_clusters),
        observe(unions, "_exchange_models", Attacker.attack_models),
        observe_aggregator("_make_weighted_aggregator"),
        observe_aggregator("_make_robust_aggregator"),
    ):
        run_program = run_visible if plan.updates_visible else run_banks
        attacker, model = run_program(train_bank, bank_rows, plan.params.blur, seed=seed)[0]
    return attacker.compute_statistics(model)


def attack_xgboost(bank_rows: list[PreparedRows], candidates: PreparedRows, _: int) -> Statistics:
    """Return the candidates' margins under XGBoost, trained on the pooled `bank_rows`."""
    import xgboost

    values = np.hstack([rows.values for rows in bank_rows]).T
    labels = np.concatenate([rows.labels for rows in bank_rows])
    parameters = {"objective": "binary:logistic", "eta": 0.1, "max_depth": 6, "max_bin": 127}
    booster = xgboost.train(parameters, xgboost.QuantileDMatrix(values, labels, max_bin=127), 100)
    return {"model": booster.inplace_predict(candidates.values.T, predict_type="margin")}


def measure_membership(
    attack: Callable[[list[PreparedRows], PreparedRows, int], Statistics],
    rows: PreparedRows,
    repetition_count: int,
) -> list[dict[str, float]]:
    """Run `attack` on each fold of each repetition, with a new division of `rows` among the banks.

    Args:
        attack: Maps the banks' rows, the candidates and a seed to the candidates' statistics.
        rows: Distinct rows, whose frauds are the candidates.
        repetition_count: The number of divisions into folds, at least 2.

    Returns:
        The AUC of each statistic and of their combination, without and with reference models.
    """
    candidates = rows.take(rows.labels)
    runs = []
    owner_lists = []
    for repetition, control_fold in product(range(repetition_count), range(FOLD_COUNT)):
        rng = np.random.default_rng(repetition)
        folds, banks = (rng.integers(0, count, len(rows)) for count in (FOLD_COUNT, BANK_COUNT))
        owners = np.where(folds == control_fold, -1, banks)
        bank_rows = [rows.take(owners == bank) for bank in range(BANK_COUNT)]
        runs.append(attack(bank_rows, candidates, len(runs)))
        owner_lists.append(owners[rows.labels])
    names = sorted(set.intersection(*map(set, runs)))
    owners = np.reshape(owner_lists, (repetition_count, FOLD_COUNT, -1))
    plain = np.array([[run[name] for name in names] for run in runs]).transpose(0, 2, 1)
    plain -= plain.mean(axis=1, keepdims=True)
    plain /= plain.std(axis=1, keepdims=True) + 1e-12
    plain = plain.reshape(*owners.shape, len(names))
    excluded = (plain * (owners < 0)[..., None]).sum(axis=1, keepdims=True)
    calibrated = plain - (excluded.sum(axis=0) - excluded) / (repetition_count - 1)

    is_scored = owners != 0
    is_member = owners[is_scored] > 0
    candidate_ids = np.nonzero(is_scored)[2]
    results = []
    for statistics in (plain[is_scored], calibrated[is_scored]):
        combined = cross_val_predict(
            LogisticRegression(max_iter=1000),
            statistics,
            is_member,
            groups=candidate_ids,
            cv=GroupKFold(),
            method="decision_function",
        )
        columns = zip([*names, "combination"], [*statistics.T, combined], strict=True)
        results.append({name: roc_auc_score(is_member, values) for name, values in columns})
    return results


def attack_rounds(plan: Plan, task: Task, round_count: int, bank_rows, candidates, seed: int):
    """Return the sum of each statistic over `round_count` rounds on the same rows."""
    rounds = [
        attack_round(plan, task, bank_rows, candidates, seed * round_count + index)
        for index in range(round_count)
    ]
    return {name: sum(run.get(name, 0) for run in rounds) for name in rounds[0]}


def iter_table_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    """Measure each case in `options`, and yield its strongest statistics."""
    task = Task.load(inputs.EXAMPLES_DIRECTORY / "ulb.toml").with_key("0" * 64)
    table = read_table(inputs.get_public_data_path("ulb.parquet"), schema=task)
    value_columns = [name for name in table.columns if name != task.time]
    rows = prepare(task, table.unique(value_columns, maintain_order=True))
    for case in options.cases:
        family, mode, rule = [*case.split(":"), None, None][:3]
        attack: Any = attack_xgboost
        if family != "xgboost":
            plan = Plan.create(family, mode or "joint", parse_settings(options.set), rule)
            attack = partial(attack_rounds, plan, task, options.rounds)
        cells = [case]
        for aucs in measure_membership(attack, rows, options.repetitions):
            names = sorted(aucs, key=aucs.__getitem__, reverse=True)[: options.statistics]
            cells.append(", ".join(f"{aucs[name]:.3f} ({name})" for name in names))
        yield cells


def main() -> None:
    """Measure the cases named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--repetitions", type=int, default=3, choices=range(2, 100), metavar="N")
    parser.add_argument("--rounds", type=int, default=1, help="rounds on the same rows")
    parser.add_argument("--statistics", type=int, default=1, help="statistics to show")
    print_table(["case", "AUC", "with reference models"], iter_table_rows(parser.parse_args()))


if __name__ == "__main__":
    main()
