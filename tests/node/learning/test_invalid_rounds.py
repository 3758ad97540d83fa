"""Plans, rows and updates that make a round fail."""

from dataclasses import replace

import numpy as np
import pytest

from fedledger_node.features.rows import Feature, Rows
from fedledger_node.federation.gather import all_gather
from fedledger_node.federation.seam import UNBOUNDED, Alone
from fedledger_node.learning.families import FAMILIES
from fedledger_node.learning.family import ignore_progress
from fedledger_node.learning.linear.model import MAX_TERMS
from fedledger_node.training.plan import Plan
from fedledger_registry.errors import IntegrityError, InvalidInputError, TooLargeError
from tests.node.learning.banks import make_policy, run_visible
from tests.support.rows import make_rows


def fit_locally(name, rows, **parameters):
    return FAMILIES[name].fit(rows, FAMILIES[name].params(**parameters), Alone(), ignore_progress)


@pytest.mark.parametrize("options", [{"aggregation": "median"}, {"start": 1}])
def test_private_plan_rejects_robust_rule_and_warm_start(options):
    plan = Plan(family="neural_network", mode="averaged", parameters={}, budget=0.5, **options)
    with pytest.raises(InvalidInputError, match="A private round takes no"):
        plan.check_against(make_policy())


def test_joint_only_family_rejects_averaged_plan(monkeypatch):
    monkeypatch.setitem(FAMILIES, "added", replace(FAMILIES["naive_bayes"], averaged=None))
    assert Plan.create("added", "joint", {}).mode == "joint"
    with pytest.raises(InvalidInputError, match="added has no averaged mode"):
        Plan.create("added", "averaged", {})


def test_linear_model_rejects_too_many_features():
    features = tuple(Feature(f"x{index}") for index in range(MAX_TERMS + 1))
    rows = Rows(features, np.zeros((len(features), 2), np.float32), np.array([False, True]))
    with pytest.raises(TooLargeError, match="a linear model takes 2,048"):
        fit_locally("logistic_regression", rows)


def test_knn_requires_enough_frauds_for_one_prototype():
    rows = make_rows(200)
    rows = Rows(rows.features, rows.values, np.arange(200) < 12)
    with pytest.raises(InvalidInputError, match="too few rows for a prototype of 20"):
        fit_locally("knn", rows, prototype_rows=20)


def test_local_federation_gathers_its_own_update():
    assert [slot.tolist() for slot in all_gather(np.array([1, -2]), Alone())] == [[1, -2]]


@pytest.mark.parametrize("sizes", [[1, 0], [0, -1]])
def test_bank_detects_forged_update_size(sizes):
    def run_bank(vector, federation):
        if len(vector):
            return all_gather(vector, federation)
        return federation.sum(np.array(sizes), UNBOUNDED)

    with pytest.raises(IntegrityError, match="wrote into"):
        run_visible(run_bank, [np.array([1, 2]), np.array([], np.int64)])
