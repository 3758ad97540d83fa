"""Gradient-boosted trees in joint mode."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import make_classification
from sklearn.metrics import average_precision_score

from fedledger_node.features.rows import Feature, Rows
from fedledger_node.learning.trees.boosting import BoostingParams, fit_boosted_trees
from fedledger_node.learning.trees.ensemble import Trees
from fedledger_node.statistics import portable
from fedledger_registry.errors import InvalidInputError
from tests.support.banks import MemoryHub, run_banks
from tests.support.rows import FEATURES, make_rows, partition_rows, take_rows

ROWS = make_rows()
TEST_ROWS = make_rows(seed=1)


def train_banks(parts, noise_multiplier=0.0, **settings):
    params = BoostingParams(**{"trees": 20, "learning_rate": 0.3} | settings)
    return run_banks(
        lambda rows, federation: fit_boosted_trees(rows, params, federation, lambda *_: None),
        parts,
        noise_multiplier,
    )


def get_array_bytes(trees):
    return {name: array.tobytes() for name, array in trees.arrays().items()}


def compute_precision(trees):
    return average_precision_score(TEST_ROWS.labels, trees.scores(TEST_ROWS.values))


@settings(max_examples=6)
@given(bank_count=st.integers(3, 6), seed=st.integers(0, 99))
def test_noiseless_model_is_independent_of_row_partition(bank_count, seed):
    pooled = get_array_bytes(train_banks([ROWS], trees=5, seed=seed)[0])
    assert all(
        get_array_bytes(model) == pooled
        for model in train_banks(partition_rows(ROWS, bank_count, seed), trees=5, seed=seed)
    )


def test_noisy_model_is_identical_at_banks_and_matches_pooled_xgboost():
    models = train_banks(partition_rows(ROWS, 5), noise_multiplier=1.0)
    assert all(get_array_bytes(model) == get_array_bytes(models[0]) for model in models)

    def to_dmatrix(rows):
        types = ["c" if feature.categories else "q" for feature in FEATURES]
        return xgboost.DMatrix(rows.values.T, rows.labels, feature_types=types)

    params = {"objective": "binary:logistic", "nthread": 1, "min_child_weight": 5}
    reference = xgboost.train(params, to_dmatrix(ROWS), 20).predict(to_dmatrix(TEST_ROWS))
    assert (
        compute_precision(models[0]) > average_precision_score(TEST_ROWS.labels, reference) - 0.02
    )


def test_noise_preserves_most_precision_with_few_frauds_and_many_features():
    values, labels = make_classification(
        150_000, 20, n_informative=10, weights=[0.995], flip_y=0, random_state=13
    )
    features = tuple(Feature(f"x{i}") for i in range(20))
    rows = Rows(features, np.ascontiguousarray(values.T, np.float32), labels == 1)
    parts = partition_rows(take_rows(rows, slice(50_000)), 5)
    test_rows = take_rows(rows, slice(50_000, None))
    exact, noisy = (
        average_precision_score(
            test_rows.labels,
            train_banks(parts, noise_multiplier, trees=100, learning_rate=0.1)[0].scores(
                test_rows.values
            ),
        )
        for noise_multiplier in (0.0, 1.0)
    )
    assert noisy > exact - 0.09


def test_scores_are_calibrated():
    assert train_banks([ROWS])[0].scores(TEST_ROWS.values).mean() == pytest.approx(
        ROWS.labels.mean(), 0.1
    )


def test_one_split_finds_non_contiguous_category_set():
    shop = np.arange(6000, dtype=np.float32)[None] % 12
    rows = Rows((Feature("shop", 12),), shop, np.isin(shop[0], [1, 4, 9]))
    stump = train_banks([rows], trees=1, depth=1)[0]
    assert np.flatnonzero(stump.scores(shop[:, :12].copy()) > 0.25).tolist() == [1, 4, 9]


@pytest.mark.parametrize("side", [np.less, np.greater])
def test_missing_values_go_to_side_with_same_label(side):
    values = np.tile(np.array([[-2, -1, 1, 2, np.nan]], np.float32), 1000)
    rows = Rows((Feature("x"),), values, side(values[0], 0) | np.isnan(values[0]))
    scores = train_banks([rows], trees=1, depth=1)[0].scores(values)
    assert scores[rows.labels].min() > scores[~rows.labels].max()


def test_duplicated_rows_do_not_bias_sampling():
    values = np.repeat(np.arange(10, dtype=np.float32), 20_000)[None]
    labels = np.random.default_rng(0).random(values.size) < (values[0] + 1) / 500
    trees = train_banks([Rows((Feature("x"),), values, labels)], trees=30)[0]
    rates = labels.reshape(10, -1).mean(axis=1)
    assert trees.scores(values[:, ::20_000].copy()) == pytest.approx(rates, rel=0.15)


def test_banks_without_frauds_or_rows_can_participate():
    parts = [take_rows(ROWS, ~ROWS.labels), take_rows(ROWS, ROWS.labels), take_rows(ROWS, slice(0))]
    assert get_array_bytes(train_banks(parts)[0]) == get_array_bytes(train_banks([ROWS])[0])


@pytest.mark.parametrize("noise_multiplier", [0.0, 1.0])
def test_training_without_frauds_raises_clear_error(noise_multiplier):
    with pytest.raises(InvalidInputError, match="no frauds"):
        train_banks(partition_rows(take_rows(ROWS, ~ROWS.labels), 3), noise_multiplier)


def test_early_stopping_is_independent_of_row_partition():
    settings = {"trees": 200, "patience": 5, "validation": 0.3}
    stopped = train_banks([ROWS], **settings)[0]
    assert 3 < len(stopped.roots) < 60
    assert get_array_bytes(train_banks(partition_rows(ROWS, 3), **settings)[0]) == get_array_bytes(
        stopped
    )


def test_class_weight_multiplies_odds():
    plain, weighted = (
        train_banks([ROWS], class_weight=weight)[0].sum_leaves(TEST_ROWS.values)
        for weight in (1, 4)
    )
    assert np.median(weighted - plain) == pytest.approx(math.log(4), abs=0.4)


def test_too_few_frauds_to_split_raises_clear_error():
    with pytest.raises(InvalidInputError, match="No tree could split"):
        train_banks([take_rows(ROWS, slice(40))])


def test_deep_tree_single_row_score_matches_batch_score():
    trees = train_banks([ROWS], depth=10, trees=3, min_hessian=0.01)[0]
    assert max(span.stop - span.start for span in trees.get_tree_slices()) > 256
    batch = np.tile(TEST_ROWS.values, 3)
    scores = trees.scores(batch)
    for row in (0, 8191, 8192, 17_999):
        assert trees.scores(batch[:, [row]].copy())[0] == scores[row]


@pytest.mark.parametrize(
    "name, index, value",
    [
        ("left", 0, 0),
        ("left", 0, 10**6),
        ("left", 0, 2),
        ("feature", 0, 4),
        ("feature", 0, -2),
        ("roots", 1, 0),
        ("value", 3, np.nan),
        ("threshold", 0, np.inf),
        ("cover", 0, 0),
        ("categories", 0, 255),
    ],
)
def test_malformed_arrays_are_rejected(name, index, value):
    trees = train_banks([ROWS], trees=2)[0]
    assert get_array_bytes(Trees.load(trees.arrays(), FEATURES)) == get_array_bytes(trees)
    changed = trees.arrays()[name].copy()
    changed[index] = value
    with pytest.raises(InvalidInputError, match="malformed"):
        Trees.load(replace(trees, **{name: changed}).arrays(), FEATURES)


@given(st.floats(-50, 50))
def test_portable_exp_is_accurate(x):
    assert portable.exp(x) == pytest.approx(math.exp(x), rel=1e-12)


def test_ensemble_uses_more_thresholds_than_one_tree_has_cells():
    trees = train_banks([ROWS], cells=4)[0]

    def count_thresholds(nodes):
        return len(np.unique(trees.threshold[nodes][trees.feature[nodes] == 0]))

    assert max(map(count_thresholds, trees.get_tree_slices())) <= 5
    assert count_thresholds(slice(None)) > 20


def count_exchanges(**settings):
    hub = MemoryHub(3, record=True)
    params = BoostingParams(**settings)
    run_banks(
        lambda rows, federation: fit_boosted_trees(rows, params, federation, lambda *_: None),
        partition_rows(ROWS, 3),
        1.0,
        hub=hub,
    )
    return len(hub.received)


def test_default_round_takes_about_one_round_trip_for_each_tree():
    assert 100 < count_exchanges() <= 125


def test_pipeline_of_one_takes_a_round_trip_for_each_level():
    assert count_exchanges(trees=11, depth=2, pipeline=1) - count_exchanges(trees=1, depth=2) == 40


def test_pipelined_trees_are_about_as_accurate_as_sequential_trees():
    pipelined, sequential = (
        compute_precision(train_banks([ROWS], trees=30, learning_rate=0.1, pipeline=width)[0])
        for width in (8, 1)
    )
    assert pipelined > sequential - 0.01


def test_rows_with_one_constant_feature_raise_clear_error():
    rows = Rows((Feature("x"),), np.zeros((1, len(ROWS.labels)), np.float32), ROWS.labels)
    with pytest.raises(InvalidInputError, match="No tree could split"):
        train_banks(partition_rows(rows, 3))


@pytest.mark.parametrize("seed", range(3))
def test_winners_forged_by_hub_cannot_forge_leaves(seed):
    forged_words = np.random.default_rng(seed).integers(0, 2**64, 10_000, np.uint64)

    def wrap_transport(keys, transport):
        def select(vector, shape):
            response = transport.select(vector, shape)
            winners = response[: shape.response_length].reshape(shape.group_count, -1)
            winners[:, 1:] = forged_words[: 3 * shape.group_count].reshape(-1, 3) >> 10 * seed
            return response

        return SimpleNamespace(exchange=transport.exchange, select=select)

    params = BoostingParams(trees=10)
    models = run_banks(
        lambda rows, federation: fit_boosted_trees(rows, params, federation, lambda *_: None),
        partition_rows(ROWS, 3),
        1.0,
        wrap_transport=wrap_transport,
    )
    assert all(get_array_bytes(model) == get_array_bytes(models[0]) for model in models)
    # The leaves come from checked sums, so the scores stay calibrated.
    scores = models[0].scores(TEST_ROWS.values)
    assert scores.mean() == pytest.approx(ROWS.labels.mean(), 0.3)
