"""Drafting, signing, amending and withdrawing from agreements on running nodes."""

import pytest

from fedledger import AgreementRequest
from fedledger_registry.errors import ConflictError, ForbiddenError, InvalidInputError
from tests.support.command import run_fedledger, run_fedledger_json


def test_saved_draft_is_proposed_with_displayed_digest(nodes, tmp_path):
    task_file = tmp_path / "task"
    draft_file = tmp_path / "draft"
    agreement_count = len(nodes.clients[0].agreements.all())
    task_file.write_text(nodes.simulation.task.to_toml())
    terms = ["--mode", "averaged", "--aggregation", "median", "--updates-visible", "--blur", 0]
    options = ["--task", task_file, "--out", draft_file, *nodes.get_command_options()]

    draft_text = run_fedledger("agreement", "draft", "d", *terms, *options).stdout

    assert "VISIBLE" in draft_text and "EXACT" in draft_text
    assert "category_key" not in draft_text
    assert len(nodes.clients[0].agreements.all()) == agreement_count
    proposed = run_fedledger_json("agreement", "request", draft_file, *nodes.get_command_options())
    assert f"Digest: {proposed['digest']}" in draft_text
    assert proposed["policy"]["aggregations"] == ["median"]


def test_signing_requires_reviewed_digest(nodes):
    reviewed = nodes.propose()
    other = nodes.propose()
    agreements = nodes.clients[1].agreements
    with pytest.raises(ConflictError, match="not the one given"):
        agreements.sign(other.id, "rows", reviewed.digest)
    assert not agreements.get(other.id).signatures
    assert reviewed.digest in agreements.text(reviewed.id)
    assert list(agreements.sign(reviewed.id, "rows", reviewed.digest).signatures) == ["bank-2"]


def test_amendment_changes_only_given_terms_after_all_signatures(nodes):
    original = nodes.create_agreement(max_rounds=7, blur=2)
    agreements = nodes.clients[2].agreements
    amendment = nodes.clients[1].agreements.propose(
        AgreementRequest(amends=original.id, max_rounds=9)
    )

    assert amendment.policy == original.policy.model_copy(update={"max_rounds": 9})
    diff_lines = agreements.difference(amendment.id).splitlines()[2:]
    assert [line for line in diff_lines if line[0] in "+-"] == [
        "-At most 7 rounds may be proposed.",
        "+At most 9 rounds may be proposed.",
    ]
    for client in nodes.clients:
        assert agreements.get(original.id).status == "in_force"
        client.agreements.sign(amendment.id, "rows")
    assert agreements.get(original.id).status == "amended"
    assert agreements.get(amendment.id).status == "in_force"
    with pytest.raises(InvalidInputError, match="amends none"):
        agreements.difference(original.id)


def test_single_withdrawal_ends_agreement(nodes):
    agreement = nodes.create_agreement(participants=["bank-1", "bank-2", "bank-3"])
    with pytest.raises(ForbiddenError, match="not a participant"):
        nodes.clients[3].agreements.withdraw(agreement.id)
    assert "cannot get the task" in nodes.clients[3].agreements.text(agreement.id)

    assert nodes.clients[2].agreements.withdraw(agreement.id).withdrawn == ["bank-3"]
    with pytest.raises(ConflictError, match="not in force"):
        nodes.start(agreement)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"bounds": {"min_hesian": {"min": 50, "max": 99}}}, "no parameter 'min_hesian'"),
        ({"modes": ["jiont"]}, "no mode 'jiont'. Choose from joint, averaged"),
        ({"aggregations": ["medain"]}, "no aggregation 'medain'"),
    ],
)
def test_misspelled_term_is_rejected(nodes, terms, cause):
    with pytest.raises(InvalidInputError, match=cause):
        nodes.propose(**terms)


def test_masked_round_with_two_banks_is_rejected(nodes):
    agreement = nodes.create_agreement(participants=["bank-1", "bank-2"])
    with pytest.raises(ConflictError, match="With two banks"):
        nodes.start(agreement)
