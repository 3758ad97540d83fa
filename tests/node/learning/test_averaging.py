"""Averaged mode: weighted means, robust rules, model unions and warm starts."""

import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from fedledger_node.features.rows import Feature, Rows
from fedledger_node.federation.seam import Alone
from fedledger_node.learning import network as network_package
from fedledger_node.learning.averaging import robust
from fedledger_node.learning.averaging.unions import fit_by_merging
from fedledger_node.learning.averaging.vectors import MIN_PACKED_PARAMETERS, fit_by_averaging
from fedledger_node.learning.families import FAMILIES
from fedledger_node.learning.family import Averaged, Params, ignore_progress
from fedledger_node.learning.neighbours import model as neighbours
from fedledger_registry.errors import InvalidInputError
from tests.node.learning.banks import run_visible
from tests.support.banks import MemoryHub, run_banks
from tests.support.rows import take_rows

LOGISTIC = FAMILIES["logistic_regression"]


@dataclass
class ConstantLearner:
    """A learner whose local training always returns `target`."""

    weight: int
    target: list[float]
    row_bound = None

    @property
    def initial(self):
        return np.zeros(len(self.target))

    def improve(self, vector, step):
        return np.array(self.target)

    def predictor(self, vector):
        return vector.tolist()


def aggregate_learners(learners, rule=None, **options):
    def run_bank(learner, federation):
        family = Averaged(lambda *_: learner)
        return fit_by_averaging(family, TEST_ROWS, Params(), federation, ignore_progress, rule=rule)

    return (run_visible if rule else run_banks)(run_bank, learners, **options)


def make_linear_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(8, row_count)).astype(np.float32)
    labels = rng.logistic(size=row_count) < 2 * values[0] - 2 * values[1] + values[2] - 5
    return Rows(tuple(Feature(f"x{i}") for i in range(8)), values, labels)


BANKS = [make_linear_rows(1500, seed) for seed in range(5)]
TEST_ROWS = make_linear_rows(4000, 9)


def compute_precision(predictor):
    return average_precision_score(TEST_ROWS.labels, predictor.scores(TEST_ROWS.values))


def test_mean_is_weighted_by_row_count():
    learners = [
        ConstantLearner(100, [1, 0]),
        ConstantLearner(300, [0, 2]),
        ConstantLearner(0, [99, 99]),
    ]
    assert aggregate_learners(learners) == [[0.25, 1.5]] * 3


@pytest.mark.parametrize(
    "size, scale", [(MIN_PACKED_PARAMETERS, 1e-3), (MIN_PACKED_PARAMETERS + 1, 1e6)]
)
def test_packing_halves_long_vector_and_preserves_mean(size, scale):
    targets = np.random.default_rng(0).normal(0, scale, (3, size))
    weights = [100, 10**7, 300]
    targets[:, :4] = np.abs(targets).max() * np.array([1, -1, -1, 1])
    hub = MemoryHub(3, record=True)
    first, *others = aggregate_learners(
        [*map(ConstantLearner, weights, targets, strict=True)], hub=hub
    )
    assert others == [first] * 2 and len(hub.received[-1][0]) < size / 2 + 4
    assert np.abs(first - np.average(targets, 0, weights)).max() < 1e-7 * scale


@pytest.mark.parametrize("invalid_value", [np.nan, -np.inf])
def test_non_finite_packed_update_is_rejected(invalid_value):
    target = [0.0] * MIN_PACKED_PARAMETERS
    with pytest.raises(InvalidInputError, match="NaN, infinity"):
        aggregate_learners(
            [
                ConstantLearner(10, [*target, 1]),
                ConstantLearner(10, [invalid_value, *target]),
                ConstantLearner(10, [*target, 1]),
            ]
        )


@pytest.mark.parametrize("rule", [None, robust.compute_median])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e300])
def test_non_finite_update_is_never_sent(rule, invalid_value):
    hub = MemoryHub(3, record=True)
    with pytest.raises(InvalidInputError, match="NaN, infinity"):
        aggregate_learners(
            [
                ConstantLearner(10, [1, 1]),
                ConstantLearner(10, [1, 1]),
                ConstantLearner(10, [1, invalid_value]),
            ],
            rule,
            hub=hub,
        )
    # The hub may have received only the roster key exchange and the row count.
    assert len(hub.received) <= (1 if rule else 2)


@pytest.mark.parametrize("rule", [None, robust.compute_median])
def test_all_zero_weights_are_rejected(rule):
    with pytest.raises(InvalidInputError, match="all weights are zero"):
        aggregate_learners([ConstantLearner(0, [1, 1])] * 3, rule, noise_multiplier=1)


@pytest.mark.parametrize("name", ["logistic_regression", "decision_tree", "knn"])
def test_single_class_banks_cannot_be_averaged(name):
    family = FAMILIES[name]
    fit_averaged = fit_by_averaging if isinstance(family.averaged, Averaged) else fit_by_merging
    parts = [take_rows(rows, rows.labels == (i == 0)) for i, rows in enumerate(BANKS[:3])]
    with pytest.raises(InvalidInputError, match="all weights are zero"):
        run_visible(
            lambda bank_rows, federation: fit_averaged(
                family.averaged, bank_rows, family.params(), federation, ignore_progress
            ),
            parts,
        )


@pytest.mark.parametrize(
    "rule, expected",
    [("median", 3), ("trimmed_mean", 11 / 3), ("multi_krum", 3), ("norm_clipping", 12 / 5)],
)
def test_robust_rule_gives_known_result(rule, expected):
    updates = np.array([[6.0], [1], [100], [2], [3]])
    assert robust.ROBUST_RULES[rule](updates).tolist() == [pytest.approx(expected)]


def test_robust_rule_rejects_too_few_updates():
    with pytest.raises(InvalidInputError, match="3 banks"):
        aggregate_learners(
            [ConstantLearner(9, [1, 1]), ConstantLearner(9, [1, 1]), ConstantLearner(0, [1, 1])],
            robust.compute_median,
        )


def test_single_fraud_is_excluded_from_visible_update():
    """The sufficient statistics of a class with one row would reveal that row."""
    family = FAMILIES["naive_bayes"]
    visible_updates = []
    legitimate = take_rows(BANKS[0], ~BANKS[0].labels)
    single_fraud = replace(legitimate, labels=np.arange(len(legitimate.labels)) == 0)

    def record_updates(updates):
        visible_updates.append(updates)
        return robust.compute_median(updates)

    def run_bank(bank_rows, federation):
        return fit_by_averaging(
            family.averaged,
            bank_rows,
            family.params(),
            federation,
            ignore_progress,
            rule=record_updates,
        )

    run_visible(run_bank, [single_fraud, *BANKS[1:3]])
    frauds = visible_updates[0].reshape(3, 2, -1)[:, 1]
    assert not frauds[0].any() and frauds[1].any()


def run_with_poisoned_bank(scale, flip, rule):
    """Return the average precision when the last bank scales its update and may flip labels."""

    def run_bank(rows, federation):
        def make_learner(rows, *arguments):
            honest_learner = LOGISTIC.averaged.learner(rows, *arguments)
            if not is_poisoned:
                return honest_learner

            class ScaledLearner(type(honest_learner)):
                def improve(self, vector, step):
                    return vector + scale * (honest_learner.improve(vector, step) - vector)

            return ScaledLearner(**vars(honest_learner))

        is_poisoned = rows is BANKS[-1]
        rows = replace(rows, labels=rows.labels ^ (flip and is_poisoned))
        return fit_by_averaging(
            Averaged(make_learner),
            rows,
            LOGISTIC.params(steps=3),
            federation,
            ignore_progress,
            rule=rule,
        )

    return compute_precision(run_visible(run_bank, BANKS, noise_multiplier=1)[0])


@pytest.mark.parametrize("scale, flip", [(-10, False), (10, True)])
def test_robust_rules_resist_poisoning_that_breaks_the_mean(scale, flip):
    clean_precision = run_with_poisoned_bank(1, False, None)
    assert run_with_poisoned_bank(scale, flip, None) < 0.5 * clean_precision
    for rule in robust.ROBUST_RULES.values():
        assert run_with_poisoned_bank(scale, flip, rule) >= 0.95 * clean_precision, rule.__name__


def fit_network(progress=ignore_progress, start=None, **parameters):
    pytest.importorskip("jax")
    family = FAMILIES["neural_network"]
    params = family.params(
        **{"width": 16, "batch_size": 64, "steps": 6, "learning_rate": 0.003} | parameters
    )
    return run_banks(
        lambda bank_rows, federation: fit_by_averaging(
            family.averaged, bank_rows, params, federation, progress, start
        ),
        BANKS[:3],
    )[0]


def test_network_learns_with_polynomial_activation():
    model = fit_network(activation="polynomial", learning_rate=0.02)
    assert model.activation == "polynomial" and compute_precision(model) > 0.6


def test_fedprox_keeps_network_near_global_model():
    start = fit_network(steps=1)

    def measure_weight_change(proximal):
        weights = fit_network(start=start, steps=1, proximal=proximal).parameters["weights0"]
        return np.abs(weights - start.parameters["weights0"]).mean()

    assert measure_weight_change(100) < measure_weight_change(0) / 5


def test_fedprox_keeps_linear_model_near_global_model():
    def measure_weight_norm(proximal):
        params = LOGISTIC.params(proximal=proximal)
        models = run_banks(
            lambda bank_rows, federation: fit_by_averaging(
                LOGISTIC.averaged, bank_rows, params, federation, ignore_progress
            ),
            BANKS,
        )
        return np.abs(models[0].vector[:-1]).sum()

    assert measure_weight_norm(1e4) < measure_weight_norm(0) / 20


def test_network_stops_early():
    steps = []
    model = fit_network(
        lambda step, _: steps.append(step), steps=200, patience=2, learning_rate=0.02
    )
    assert max(steps) < 50 and compute_precision(model) > 0.6


def fit_merged(name, progress=ignore_progress, start=None, **parameters):
    family = FAMILIES[name]
    params = family.params(**parameters)
    return run_visible(
        lambda bank_rows, federation: fit_by_merging(
            family.averaged, bank_rows, params, federation, progress, start
        ),
        BANKS[:3],
    )[0]


def test_averaged_boosting_stops_early_at_best_step():
    steps = []
    settings = {"trees": 3, "learning_rate": 1, "min_hessian": 0.1, "validation": 0.3}
    model = fit_merged(
        "boosted_trees", lambda step, _: steps.append(step), steps=50, patience=2, **settings
    )
    assert max(steps) < 50 and compute_precision(model) > 0.5
    assert len(model.roots) == (max(steps) - 2) * 3 * 3


def test_warm_started_forest_adds_different_trees():
    first = fit_merged("random_forest", trees=2)
    second = fit_merged("random_forest", start=first, trees=2)
    assert np.abs(second.scores(TEST_ROWS.values) - first.scores(TEST_ROWS.values)).max() > 0.01


def test_warm_start_rejects_svm_with_different_kernel():
    family = FAMILIES["svm"]
    start = family.fit(BANKS[0], family.params(kernel="linear"), Alone(), ignore_progress)
    with pytest.raises(InvalidInputError, match="another kernel"):
        fit_by_averaging(
            family.averaged, BANKS[0], family.params(), Alone(), ignore_progress, start
        )


def test_warm_start_rejects_network_of_different_shape():
    with pytest.raises(InvalidInputError, match="width"):
        fit_network(start=fit_network(steps=1), width=8)


def test_missing_jax_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.delitem(sys.modules, f"{network_package.__name__}.descent", raising=False)
    monkeypatch.delattr(network_package, "descent", raising=False)
    family = FAMILIES["neural_network"]
    with pytest.raises(InvalidInputError, match=r"pip install.*\[neural\]"):
        run_banks(
            lambda bank_rows, federation: family.fit(
                bank_rows, family.params(), federation, ignore_progress
            ),
            BANKS[:1],
        )


@pytest.mark.parametrize(
    "name", ["logistic_regression", "svm", "naive_bayes", "knn", "neural_network"]
)
def test_class_weight_increases_scores(name):
    family = FAMILIES[name]
    small_settings = {"components": 32} if name == "svm" else {}
    if name == "neural_network":
        pytest.importorskip("jax")
        small_settings = {"width": 16, "batch_size": 64, "steps": 6}

    def compute_mean_score(weight):
        params = family.params(class_weight=weight, **small_settings)
        models = run_banks(
            lambda bank_rows, federation: family.fit(
                bank_rows, params, federation, ignore_progress
            ),
            BANKS[:3],
            noise_multiplier=1,
        )
        return models[0].scores(TEST_ROWS.values).mean()

    assert compute_mean_score("balanced") > 1.5 * compute_mean_score(1)


def test_every_prototype_has_minimum_row_count():
    """A few outlying frauds would form their own cluster, whose centroid would reveal them."""
    rows = make_linear_rows(3000, 1)
    rows.values[:, np.flatnonzero(rows.labels)[:4]] = 30
    family = FAMILIES["knn"]
    model = run_banks(
        lambda bank_rows, federation: family.fit(
            bank_rows, family.params(), federation, ignore_progress
        ),
        [rows],
    )[0]
    differences = (rows.values.T[:, None] - model.centres) * model.scales
    assert np.bincount((differences * differences).sum(axis=2).argmin(axis=1)).min() >= 10
    assert model.centres.max() <= 4 * 30 / 10 + 2


def test_prototype_union_keeps_highest_weights_within_limit(monkeypatch):
    family = FAMILIES["knn"]
    old, new = (family.averaged.fit(rows, family.params(), None) for rows in BANKS[:2])
    monkeypatch.setattr(neighbours, "MAX_PROTOTYPES", len(new.rates))
    union = family.averaged.union([old, new], [0.25, 0.75])
    assert np.array_equal(union.centres, new.centres)
