"""Without noise, joint training matches scikit-learn on the pooled rows."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.svm import LinearSVC

from fedledger_node.features.encoders import BinEncoder
from fedledger_node.features.rows import Feature, Rows
from fedledger_node.learning.families import FAMILIES
from fedledger_node.learning.family import ignore_progress
from tests.support.banks import run_banks
from tests.support.rows import partition_rows


def make_numeric_rows(row_count):
    """Return rows with correlated, heavy-tailed features of different scales."""
    rng = np.random.default_rng(row_count)
    values = rng.normal(size=(6, 6)) @ rng.standard_t(4, (6, row_count)) / 2
    labels = rng.logistic(size=row_count) < values[0] - values[1] + np.sin(values[2]) - 4
    values[3] = 20 * values[3] + 5
    return Rows(tuple(Feature(f"x{i}") for i in range(6)), values.astype(np.float32), labels)


def fit_jointly(name, rows, **parameters):
    family = FAMILIES[name]
    params = family.params(**parameters)
    return run_banks(
        lambda bank_rows, federation: family.fit(bank_rows, params, federation, ignore_progress),
        partition_rows(rows, 3),
    )[0]


def to_matrix(rows):
    return rows.values.T.astype(np.float64)


@pytest.mark.parametrize("row_count, weight, l2", [(3000, 1, 1), (3000, 7, 30), (90_000, 1, 1)])
def test_logistic_regression_matches_scikit_learn(row_count, weight, l2):
    rows = make_numeric_rows(row_count)
    model = fit_jointly("logistic_regression", rows, class_weight=weight, l2=l2)
    reference = LogisticRegression(
        C=1 / l2, class_weight={False: 1, True: weight}, solver="newton-cholesky", tol=1e-12
    ).fit(to_matrix(rows), rows.labels)
    assert model.vector == pytest.approx(np.append(reference.coef_, reference.intercept_), abs=1e-4)
    assert (
        np.abs(model.scores(rows.values) - reference.predict_proba(to_matrix(rows))[:, 1]).max()
        < 1e-4
    )


@pytest.mark.parametrize("weight", [1, 5])
def test_linear_svm_matches_scikit_learn(weight):
    rows = make_numeric_rows(3000)
    model = fit_jointly("svm", rows, kernel="linear", class_weight=weight)
    reference = LinearSVC(class_weight={False: 1, True: weight}, dual=False, tol=1e-12)
    reference.fit(to_matrix(rows), rows.labels)
    assert model.vector == pytest.approx(np.append(reference.coef_, reference.intercept_), abs=1e-4)


def test_naive_bayes_matches_gaussian_nb():
    rows = make_numeric_rows(3000)
    reference = GaussianNB(var_smoothing=0).fit(to_matrix(rows), rows.labels)
    model = fit_jointly("naive_bayes", rows).scores(rows.values)
    assert np.abs(model - reference.predict_proba(to_matrix(rows))[:, 1]).max() < 1e-4


@pytest.mark.parametrize("as_bins", [False, True])
def test_naive_bayes_matches_categorical_nb(as_bins):
    numeric_rows = make_numeric_rows(3000)
    codes = np.clip(np.floor(numeric_rows.values[:3]) + 2, 0, 4)
    rows = Rows(tuple(Feature(name, 5) for name in "abc"), codes, numeric_rows.labels)
    reference = (
        CategoricalNB().fit(to_matrix(rows), rows.labels).predict_proba(to_matrix(rows))[:, 1]
    )
    if as_bins:
        bins = BinEncoder(encoding="bins", edges=(1, 2, 3, 4))
        features = tuple(feature for name in "abc" for feature in bins.get_encoded_features(name))
        one_hot = codes[:, None] == np.arange(5)[:, None]
        rows = Rows(features, one_hot.reshape(15, -1).astype(np.float32), numeric_rows.labels)
    assert np.abs(fit_jointly("naive_bayes", rows).scores(rows.values) - reference).max() < 1e-4


def test_rbf_kernel_separates_ring_and_linear_kernel_does_not():
    values = np.random.default_rng(0).normal(size=(2, 3000)).astype(np.float32)
    rows = Rows((Feature("x"), Feature("y")), values, np.abs(np.hypot(*values) - 1.5) < 0.2)

    def compute_precision(**parameters):
        scores = fit_jointly("svm", rows, **parameters).scores(values)
        return average_precision_score(rows.labels, scores)

    assert compute_precision(gamma=4) > 0.9 > 0.3 > compute_precision(kernel="linear")


@pytest.mark.parametrize("name", ["svm", "knn", "naive_bayes"])
def test_small_scale_feature_is_learned_under_noise(name):
    values = np.random.default_rng(0).normal(size=(5, 3000)).astype(np.float32)
    values[0] /= 1000
    rows = Rows(tuple(map(Feature, "abcde")), values, values[0] > 0.001)
    family = FAMILIES[name]
    models = run_banks(
        lambda bank_rows, federation: family.fit(
            bank_rows, family.params(), federation, ignore_progress
        ),
        partition_rows(rows, 3),
        1,
    )
    assert average_precision_score(rows.labels, models[0].scores(values)) > 0.9
