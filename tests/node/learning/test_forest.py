"""Decision trees and forests in joint mode, and the local tree models of averaged mode."""

import numpy as np
import pytest
import xgboost
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import average_precision_score
from sklearn.tree import DecisionTreeClassifier

from fedledger_node.features.rows import Feature, Rows
from fedledger_node.learning.trees import forest, library_trainers
from fedledger_node.learning.trees.boosting import BoostingParams
from fedledger_node.learning.trees.ensemble import Forest, Trees
from fedledger_node.learning.trees.forest import ForestParams, TreeParams
from fedledger_node.model.to_xgboost import serialize_trees
from tests.support.banks import run_banks
from tests.support.rows import FEATURES, make_rows, partition_rows

ROWS = make_rows()
TEST_ROWS = make_rows(seed=1)


def train_forest(parts, params, noise_multiplier=0.0):
    return run_banks(
        lambda rows, federation: forest.fit_forest(rows, params, federation, lambda *_: None),
        parts,
        noise_multiplier,
    )[0]


def compute_precision(scores):
    return average_precision_score(TEST_ROWS.labels, scores)


@pytest.mark.parametrize(
    "params, reference",
    [
        (TreeParams(depth=6), DecisionTreeClassifier()),
        (ForestParams(depth=6, trees=30), RandomForestClassifier(30)),
    ],
)
def test_five_banks_match_scikit_learn_on_pooled_rows(params, reference):
    reference.set_params(max_depth=6, min_samples_leaf=20, random_state=0)
    reference_scores = reference.fit(ROWS.values.T, ROWS.labels).predict_proba(TEST_ROWS.values.T)[
        :, 1
    ]
    model = train_forest(partition_rows(ROWS, 5), params)

    assert (
        compute_precision(model.scores(TEST_ROWS.values))
        > compute_precision(reference_scores) - 0.02
    )
    assert model.value.tobytes() == train_forest([ROWS], params).value.tobytes()
    assert len(Forest.load(model.arrays(), FEATURES).roots) == getattr(params, "trees", 1)


def test_leaf_holds_fraud_rate_and_pure_node_is_not_split():
    values = np.repeat(np.arange(4, dtype=np.float32), 100)[None]
    labels = (values[0] >= 2) | (values[0] == 0) & (np.arange(400) % 4 == 0)
    tree = train_forest([Rows((Feature("x"),), values, labels)], TreeParams())
    assert tree.scores(values[:, ::100].copy()).tolist() == [0.25, 0, 1, 1]
    assert len(tree.feature) == 5


def test_trees_are_batched_into_shared_sums():
    sum_calls = []

    def run_bank(rows, federation):
        original_sum = federation.sum
        federation.sum = lambda *arguments: sum_calls.append(1) or original_sum(*arguments)
        return forest.fit_forest(rows, ForestParams(trees=40, depth=5), federation, lambda *_: None)

    run_banks(run_bank, [ROWS])
    # One sum counts the rows, nine find the bins, and six are for five levels and the leaves.
    assert len(sum_calls) <= 1 + 9 + 6


def test_exported_forest_scores_match_in_xgboost():
    model = train_forest([ROWS], ForestParams(trees=10))
    booster = xgboost.Booster(
        {"nthread": 1}, model_file=bytearray(serialize_trees(model, FEATURES))
    )
    assert booster.inplace_predict(TEST_ROWS.values.T) == pytest.approx(
        model.scores(TEST_ROWS.values), abs=1e-6
    )


@pytest.mark.parametrize(
    "fit, params",
    [
        (library_trainers.fit_local_boosted_trees, BoostingParams(trees=30)),
        (library_trainers.fit_local_forest, ForestParams(trees=10)),
    ],
)
def test_local_model_is_accurate_and_thresholds_reveal_no_row_value(fit, params):
    model = fit(ROWS, params, None)
    type(model).load(model.arrays(), FEATURES)
    unbinned = library_trainers.train_booster(ROWS, BoostingParams(trees=30)).inplace_predict(
        TEST_ROWS.values.T
    )
    assert compute_precision(model.scores(TEST_ROWS.values)) > compute_precision(unbinned) - 0.03
    assert model.scores(TEST_ROWS.values).mean() == pytest.approx(TEST_ROWS.labels.mean(), rel=0.1)
    assert not np.isin(model.threshold[model.feature == 0], ROWS.values[0]).any()


def test_union_keeps_all_trees_and_averages_margins():
    params = BoostingParams(trees=4)
    parts = [
        library_trainers.fit_local_boosted_trees(rows, params, None)
        for rows in partition_rows(ROWS, 2)
    ]
    parts[1] = parts[1].shifted(3)
    merged = Trees.load(Trees.union(parts, [0.25, 0.75]).arrays(), FEATURES)

    expected = 0.25 * parts[0].sum_leaves(TEST_ROWS.values) + 0.75 * parts[1].sum_leaves(
        TEST_ROWS.values
    )
    assert len(merged.roots) == 8 and merged.sum_leaves(TEST_ROWS.values) == pytest.approx(
        expected, abs=1e-5
    )
