"""Voting rules at real nodes, including their automatic votes against a poisoned version."""

import polars as pl
import pytest

from fedledger import Client, VotingRule
from fedledger_registry.errors import ConflictError
from tests.support.waiting import wait_until

PARAMETERS = {"trees": 20}


def create_approver_client(nodes, bank_index):
    token = nodes.clients[bank_index].access.issue("risk officer", ["approver"]).token
    return Client(nodes.running.nodes[bank_index].url, token)


def wait_for_verdict(client, model, version):
    def find_verdict():
        verdicts = client.evaluations.verdicts(model)
        return next((verdict for verdict in verdicts if verdict.version == version), None)

    return wait_until(find_verdict)


def test_poisoned_version_is_revoked_and_champion_is_unchanged(nodes, large_simulation):
    agreement = nodes.create_agreement("large")
    model = agreement.model
    honest_clients = [create_approver_client(nodes, index) for index in range(3)]
    nodes.train(agreement, PARAMETERS)
    for client in honest_clients:
        client.models.promote(model, 1)
        client.evaluations.set_rule(model, VotingRule(tolerance=0.05, revoke=True))
    honest_clients[0].evaluations.set_rule(model, VotingRule(tolerance=0.05))

    all_rows = pl.concat([*large_simulation.banks, *large_simulation.later])
    nodes.register(3, "poisoned", all_rows.with_columns(is_fraud=1 - pl.col("is_fraud")))
    nodes.clients[3].agreements.sign(agreement.id, "poisoned")
    assert nodes.train(agreement, PARAMETERS).version == 2
    assert not nodes.clients[3].models.promote(model, 2).carried

    verdicts = [wait_for_verdict(client, model, 2) for client in honest_clients]
    assert [verdict.passed for verdict in verdicts] == [False] * 3
    assert [verdict.vote for verdict in verdicts] == [None, "revoke", "revoke"]
    with pytest.raises(
        ConflictError, match=r"fails this bank's voting rule.*the champion, version 1"
    ):
        honest_clients[0].models.promote(model, 2)
    assert honest_clients[0].models.revoke(model, 2).carried
    for client in honest_clients:
        assert client.models.version(model, 2).status == "revoked"
        assert client.models.champion(model).number == client.serving.get(model).version == 1

    # Once bank 4 trains on correct labels again, the same rules promote a version automatically.
    nodes.clients[3].agreements.sign(agreement.id, "large")
    nodes.train(agreement, {"trees": 60})
    assert [wait_for_verdict(client, model, 3).vote for client in honest_clients] == ["promote"] * 3
    assert honest_clients[0].models.champion(model).number == 3
    entries = nodes.clients[0].access.audit(person="risk officer")
    assert any(entry.action == "vote by rule" and "Promote" in entry.detail for entry in entries)


def test_rule_does_not_vote_for_its_authors_proposal_or_with_too_few_frauds(
    nodes, large_simulation
):
    agreement = nodes.create_agreement("large", participants=["bank-1"])
    admin = nodes.clients[0]
    admin.evaluations.set_rule(agreement.model, VotingRule(tolerance=1))
    nodes.train(agreement)
    verdict = wait_for_verdict(admin, agreement.model, 1)
    assert verdict.passed and verdict.vote is None and "proposed this version" in verdict.reason

    approver = create_approver_client(nodes, 0)
    approver.evaluations.set_rule(agreement.model, VotingRule(tolerance=1, min_frauds=10_000))
    with pytest.raises(ConflictError, match="the rule needs 10000"):
        approver.models.promote(agreement.model, 1)
    approver.evaluations.remove_rule(agreement.model)
    assert approver.models.promote(agreement.model, 1).carried
