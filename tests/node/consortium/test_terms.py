"""The inherited and derived terms of a draft, and their text."""

import pytest

from fedledger_node.consortium.agreement_text import format_policy
from fedledger_node.consortium.terms import add_derived_terms, get_inherited_terms
from fedledger_registry.replay.policy import DEFAULT_MAX_ROUNDS_ON_SAME_ROWS
from tests.node.learning.banks import make_policy

BOUNDS = {"cells": {"min": 64, "max": 127}, "depth": {"min": 1, "max": 4}}


def test_amendment_drops_only_default_bounds_of_released_policy():
    released = make_policy(bounds=BOUNDS)
    assert list(get_inherited_terms(released)["bounds"]) == ["depth"]
    assert get_inherited_terms(add_derived_terms(released))["bounds"] == BOUNDS


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({}, True),
        ({"families": ["svm", "decision_tree"]}, True),
        ({"families": ["svm", "ensemble"]}, False),
        ({"modes": ["averaged"]}, False),
        ({"participants": ["a"]}, False),
        ({"epsilon": 1, "delta": 1e-7, "colluders": 1}, False),
    ],
)
def test_hub_ranks_splits_only_if_joint_tree_round_is_allowed(terms, expected):
    policy = add_derived_terms(make_policy(**terms))
    assert policy.hub_ranks_splits is expected
    assert ("operator must NOT be a participant" in format_policy(policy)) is expected


@pytest.mark.parametrize(
    ("terms", "clause"),
    [({"blur": 0}, "nothing is blinded"), ({"aggregations": ["homomorphic"]}, "NOT encrypted")],
)
def test_text_names_further_disclosure_to_hub(terms, clause):
    assert clause in format_policy(add_derived_terms(make_policy(**terms)))
    assert clause not in format_policy(add_derived_terms(make_policy()))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"max_rounds": 5000, "hub_ranks_splits": None}, 20),
        ({"max_rounds": 5000, "hub_ranks_splits": True}, DEFAULT_MAX_ROUNDS_ON_SAME_ROWS),
        ({"max_rounds": 2}, 2),
        ({"max_rounds": 2, "max_rounds_on_same_rows": 500}, 500),
    ],
)
def test_only_explicit_term_raises_round_limit(terms, expected):
    assert f"same rows in at most {expected} rounds" in format_policy(make_policy(**terms))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"families": ["naive_bayes", "boosted_trees"]}, None),
        ({"families": ["neural_network"]}, True),
        ({"families": ["neural_network"], "membership_visible": False}, False),
        ({"families": ["neural_network"], "participants": ["a"]}, None),
        ({"families": ["neural_network"], "epsilon": 1, "delta": 1e-7, "colluders": 1}, None),
    ],
)
def test_membership_is_visible_only_if_requested_family_needs_it(terms, expected):
    policy = add_derived_terms(make_policy(**terms))
    assert policy.membership_visible is expected
    assert ("show this: neural_network in joint mode" in format_policy(policy)) is bool(expected)


@pytest.mark.parametrize(("given", "expected"), [(True, None), (False, False)])
def test_amendment_inherits_only_refusal_of_visible_membership(given, expected):
    terms = get_inherited_terms(make_policy(membership_visible=given))
    assert terms.get("membership_visible") is expected
