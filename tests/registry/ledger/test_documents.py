"""Tests of the policy and the consortium file."""

import json

import pytest

from fedledger_registry.errors import ConflictError, InvalidInputError, NotFoundError
from fedledger_registry.identity import Identity
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.replay.policy import Policy

TERMS = {
    "model": "fraud",
    "participants": ["a", "b", "c", "d"],
    "task": "ab" * 32,
    "expires": "2040-01-01T01:00:00.5+01:00",
    "bounds": {"depth": {"min": 1, "max": 8}},
}


def parse_policy(**terms):
    return Policy.from_bytes(json.dumps(TERMS | terms).encode())


def test_policy_defaults_are_restrictive():
    policy = parse_policy()
    assert (policy.blur, policy.updates_visible, policy.pull) == (1, False, "participants")
    assert (policy.effective_round_quorum, policy.effective_promotion_quorum) == (4, 3)


def test_equal_policies_have_the_same_bytes():
    assert (
        parse_policy(expires="2040-01-01T00:00:00Z", blur=1).to_bytes() == parse_policy().to_bytes()
    )


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"blurr": 0}, "blurr"),
        ({"blur": -1}, "blur"),
        ({"blur": 17}, "blur: .* 16"),
        ({"require_homomorphic": True}, "needs homomorphic among"),
        ({"participants": ["a", "a"]}, "listed twice"),
        ({"round_quorum": 2}, "needs updates_visible"),
        ({"promotion_quorum": 5}, "above the 4 participants"),
        ({"expires": "2040-01-01T00:00:00"}, "timezone"),
        ({"bounds": {"depth": {"min": 2, "max": 1}}}, "min is above max"),
        ({"format": 2}, "format version"),
    ],
)
def test_invalid_policy_is_rejected_with_its_cause(terms, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_policy(**terms)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (("svm", "joint", {}), "family 'svm'; it allows boosted_trees"),
        (("boosted_trees", "averaged", {}), "mode 'averaged'"),
        (("boosted_trees", "joint", {}, "median"), "aggregation 'median'"),
        (("boosted_trees", "joint", {"depth": 9}), "depth from 1 to 8, not 9"),
        (("boosted_trees", "joint", {"depth": float("nan")}), "depth"),
        (("boosted_trees", "joint", {"blur": 0}), "blur from 1"),
    ],
)
def test_plan_outside_the_policy_is_rejected(plan, message):
    parse_policy().check_plan("boosted_trees", "joint", {"depth": 8, "blur": 2})
    with pytest.raises(ConflictError, match=message):
        parse_policy().check_plan(*plan)


def test_consortium_file_round_trips_and_its_id_binds_the_founders(banks, tmp_path):
    path = tmp_path / "consortium.json"
    with pytest.raises(NotFoundError, match="no consortium file"):
        Consortium.load(path)
    consortium = banks.consortium.model_copy(update={"rpc_token": "a-secret"})
    consortium.save(path)
    assert Consortium.load(path) == consortium
    assert "a-secret" not in repr(consortium)
    path.write_text(path.read_text().replace(banks.members[1].address, Identity().address))
    with pytest.raises(InvalidInputError, match="not the hash of these founders"):
        Consortium.load(path)
