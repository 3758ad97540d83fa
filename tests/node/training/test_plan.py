"""Validation of plans against each family's capabilities and against the agreement."""

import subprocess
import sys

import pytest

from fedledger_node.learning.families import FAMILIES
from fedledger_node.schemas.rounds import RoundRequest
from fedledger_node.training.plan import DifferentReleaseError, Plan, get_default_bounds
from fedledger_registry.errors import ConflictError, InvalidInputError
from tests.node.learning.banks import make_policy

ALL_FAMILIES_AND_MODES = {"families": tuple(FAMILIES), "modes": ("joint", "averaged")}


@pytest.mark.parametrize("family", FAMILIES)
def test_default_parameters_satisfy_combined_default_bounds(family):
    terms = make_policy(
        **ALL_FAMILIES_AND_MODES,
        bounds=get_default_bounds(FAMILIES),
        updates_visible=True,
        membership_visible=True,
    )
    for mode in FAMILIES[family].modes:
        plan = Plan.create(family, mode, {})
        plan.check_against(terms)
        request = RoundRequest(agreement=1, **plan.model_dump(exclude={"format"}))
        assert (request.family, request.mode) == (family, mode)


@pytest.mark.parametrize(
    "family, mode, options, message",
    [
        ("svm", "joint", {"aggregation": "median"}, "aggregation belongs to averaged"),
        ("svm", "joint", {"start": 1}, "start belongs to averaged"),
        ("svm", "joint", {"parameters": {"steps": 3}}, "steps belongs to averaged"),
        ("svm", "averaged", {"aggregation": "vote"}, "Choose from median"),
        ("knn", "averaged", {"aggregation": "median"}, "merged into an ensemble"),
        ("svm", "joint", {"members": [1, 2]}, "Only the family 'ensemble'"),
        ("ensemble", "joint", {"members": [1]}, "two or more"),
        ("ensemble", "joint", {"members": [1, 1]}, "different"),
    ],
)
def test_inconsistent_plan_is_rejected(family, mode, options, message):
    with pytest.raises(InvalidInputError, match=message):
        Plan.create(family, mode, **{"parameters": {}} | options)


@pytest.mark.parametrize(
    "plan, terms, message",
    [
        (Plan.create("random_forest", "averaged", {}), {}, "updates are visible"),
        (Plan.create("svm", "averaged", {}, "median"), {"aggregations": ["median"]}, "are visible"),
        (Plan.create("svm", "averaged", {}, "median"), {"updates_visible": True}, "aggregation"),
        (Plan.create("svm", "averaged", {}), {"updates_visible": True}, "membership is visible"),
        (Plan.create("neural_network", "joint", {}), {}, "membership is visible"),
        (Plan.create("knn", "joint", {"prototype_rows": 2}), {}, "prototype_rows from 10"),
    ],
)
def test_plan_that_reveals_more_than_agreed_is_rejected(plan, terms, message):
    with pytest.raises(ConflictError, match=message):
        plan.check_against(make_policy(**ALL_FAMILIES_AND_MODES, **terms))


def test_unset_parameters_inherit_agreement_terms():
    policy = make_policy(blur=3, bounds={"trees": {"min": 1, "max": 7.5}})
    plan = Plan.create("boosted_trees", "joint", {}).inherit_defaults(policy, [])
    assert (plan.params.blur, plan.params.trees) == (3, 7)
    plan.check_against(policy)

    explicit = Plan.create("boosted_trees", "joint", {"blur": 1}).inherit_defaults(policy, ["blur"])
    with pytest.raises(ConflictError, match="blur from 3"):
        explicit.check_against(policy)


def test_released_plan_opens_but_cannot_start_a_round():
    content = '{"family":"boosted_trees","format":1,"mode":"joint","parameters":{"cells":64}}'
    assert Plan.from_bytes(content.encode()).params.cells == 64
    with pytest.raises(DifferentReleaseError, match=r"an earlier release.*Upgrade"):
        Plan.from_proposal(content)


def test_node_start_does_not_import_training_libraries():
    code = "import sys, fedledger_node.api.server; "
    code += "print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert not {b"sklearn", b"xgboost", b"jax"} & set(loaded.split())


@pytest.mark.parametrize("order", [1, -1])
def test_each_family_keeps_its_own_default_bounds(order):
    families = ["boosted_trees", "random_forest", "neural_network"][::order]
    bounds = get_default_bounds(families)
    assert bounds.keys().isdisjoint({"trees", "learning_rate"})
    policy = make_policy(families=families, bounds=bounds, hub_ranks_splits=True)
    large_plan = {"trees": 500, "depth": 10, "learning_rate": 0.05}
    Plan.create("boosted_trees", "joint", large_plan).check_against(policy)
    for family, name, value in (
        ("boosted_trees", "learning_rate", 0.001),
        ("random_forest", "trees", 500),
        ("random_forest", "row_share", 1),
    ):
        with pytest.raises(ConflictError, match=name):
            Plan.create(family, "joint", {name: value}).check_against(policy)
