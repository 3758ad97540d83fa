"""Rounds of boosted trees on a real chain, hub and nodes."""

import os
import re
import signal
from contextlib import suppress

import polars as pl
import pytest

from fedledger import AgreementRequest, Client, RoundRequest
from fedledger.demo.simulator import simulate
from fedledger_node.model.file import Model
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import (
    ConflictError,
    ForbiddenError,
    IntegrityError,
    InvalidInputError,
    NotFoundError,
    UnauthenticatedError,
    UnavailableError,
)
from tests.support.nodes import run_nodes
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS, wait_until

FIRST_THREE_BANKS = ["bank-1", "bank-2", "bank-3"]
AMOUNT_ONLY_TASK = """
label = "is_fraud"
time = "time"
features = ["amount"]
columns = { time = "timestamp", amount = "number" }
"""


def test_round_publishes_one_model_that_every_bank_holds(nodes):
    agreement = nodes.create_agreement()
    published = nodes.train(agreement)

    assert (agreement.status, agreement.awaited) == ("in_force", [])
    assert len(published.roster) == len(set(published.contributions.values())) == 4
    for client in nodes.clients:
        assert compute_sha256(client.models.download(agreement.model, 1)) == published.digest
    model = Model.from_bytes(nodes.clients[0].models.download(agreement.model, 1))
    test_rows = pl.concat(nodes.simulation.later)
    scores = model.scores(test_rows)
    is_fraud = test_rows["is_fraud"].to_numpy() == 1
    assert scores[is_fraud].mean() > 1.3 * scores[~is_fraud].mean()


def test_concurrent_rounds_publish_separate_versions(nodes):
    agreement = nodes.create_agreement()
    round_ids = [nodes.start(agreement, {"trees": 20, "seed": seed}).id for seed in (1, 2)]
    assert {nodes.clients[1].rounds.follow(round_id).version for round_id in round_ids} == {1, 2}
    versions = nodes.clients[2].models.versions(agreement.model)
    assert [version.number for version in versions] == [2, 1]


def test_member_outside_roster_pulls_only_if_agreement_allows_it(nodes):
    shared = nodes.create_agreement(participants=FIRST_THREE_BANKS, pull="members")
    restricted = nodes.create_agreement(participants=FIRST_THREE_BANKS)
    digest = nodes.train(shared).digest
    nodes.train(restricted)
    outsider_models = nodes.clients[3].models

    wait_until(lambda: outsider_models.version(shared.model, 1).held)
    assert compute_sha256(outsider_models.download(shared.model, 1)) == digest
    with pytest.raises(ForbiddenError, match="No agreement lets"):
        outsider_models.download(restricted.model, 1)


def test_corrupt_model_file_is_rejected_and_pulled_again(nodes):
    agreement = nodes.create_agreement()
    digest = nodes.train(agreement).digest
    models = nodes.clients[2].models
    (nodes.directory / "bank-3" / "models" / f"{digest}.fedledger").write_bytes(b"corrupt")

    with pytest.raises(IntegrityError, match="does not match the digest"):
        models.download(agreement.model, 1)

    def try_pull():
        with suppress(NotFoundError):  # The first bank may not have uploaded it to the hub yet.
            return models.pull(agreement.model, 1)
        return None

    wait_until(try_pull)
    assert compute_sha256(models.download(agreement.model, 1)) == digest


@pytest.mark.parametrize(
    ("plan", "error_type", "message"),
    [
        ({"parameters": {"trees": -1}}, InvalidInputError, "trees"),
        ({"parameters": {"tres": 5}}, InvalidInputError, "no parameter 'tres'"),
        ({"parameters": {"blur": 0}}, ConflictError, "blur from 1"),
        ({"parameters": {"min_hessian": 0.1}}, ConflictError, "min_hessian from 5"),
        ({"parameters": {"depth": 13}}, ConflictError, "depth from 1 to 12"),
        ({"family": "unknown"}, InvalidInputError, "no family 'unknown'"),
    ],
)
def test_invalid_plan_is_rejected_without_using_a_round(nodes, plan, error_type, message):
    agreement = nodes.create_agreement()
    with pytest.raises(error_type, match=message):
        nodes.clients[0].rounds.propose(RoundRequest(agreement=agreement.id, **plan))
    assert nodes.clients[0].agreements.get(agreement.id).rounds == 0


def test_round_requires_signature_of_every_participant(nodes):
    agreement = nodes.propose()
    nodes.clients[0].agreements.sign(agreement.id, "rows")
    with pytest.raises(ConflictError, match="force"):
        nodes.start(agreement)


@pytest.mark.parametrize(
    ("transform", "column"),
    [
        (lambda table: table.drop("amount"), "amount"),
        (lambda table: table.drop("is_fraud"), "is_fraud"),
        (lambda table: table.with_columns(is_fraud=pl.int_range(pl.len()) % 3), "is_fraud"),
    ],
    ids=["missing feature", "missing label", "three classes"],
)
def test_signing_rejects_dataset_that_does_not_match_task(nodes, transform, column):
    agreement = nodes.propose()
    client = nodes.clients[1]
    nodes.register(1, "mismatched", transform(nodes.simulation.banks[1]))
    with pytest.raises(InvalidInputError, match=column):
        client.agreements.sign(agreement.id, "mismatched")
    assert not client.agreements.get(agreement.id).signatures


def test_bank_uses_earlier_snapshot_if_too_few_rows_changed(nodes):
    agreement = nodes.create_agreement(blur=0)
    first = nodes.train(agreement, evaluate=True)
    nodes.register(1, "similar", nodes.simulation.banks[1].slice(3))
    nodes.clients[1].agreements.sign(agreement.id, "similar")

    second = nodes.train(agreement, evaluate=True)

    # The plan inherits blur=0, so equal digests show that the rows were the same.
    assert second.digest == first.digest
    # Three rows were removed, and one moved from the holdout set to the training set.
    assert re.search("only 4 rows.*earlier snapshot", nodes.clients[1].rounds.get(second.id).notice)
    assert second.notice is None
    assert nodes.clients[1].rounds.get(first.id).notice is None

    # Under another model, the bank has selected none of its earlier snapshots.
    other_agreement = nodes.create_agreement(task=AMOUNT_ONLY_TASK)
    nodes.clients[1].agreements.sign(other_agreement.id, "similar")
    round_id = nodes.start(other_agreement).id
    with pytest.raises(ConflictError, match=r"bank-2 \(no data\).*only 4.*no earlier snapshot"):
        nodes.clients[1].rounds.follow(round_id)
    assert "only 4" not in (nodes.clients[0].rounds.get(round_id).error or "")


@pytest.mark.slow
def test_bank_uses_earlier_test_snapshot_if_too_few_holdout_rows_changed(nodes):
    client = nodes.clients[0]
    agreement = nodes.create_agreement()
    nodes.register(0, "joint-test", nodes.simulation.later[0])
    client.agreements.sign(agreement.id, "rows", test_dataset="joint-test")
    nodes.train(agreement, evaluate=True)
    nodes.register(0, "joint-test", nodes.simulation.later[0].slice(2))

    notice = nodes.train(agreement, evaluate=True).notice

    assert re.search("holdout rows .* only 2 rows.*earlier test snapshot", notice)


def test_round_limit_holds_across_agreements_until_amended(nodes):
    for index, table in enumerate(simulate(4, seed=7, cards=400, days=30).banks):
        nodes.register(index, "limited", table)
    nodes.train(nodes.create_agreement("limited"))
    agreement = nodes.create_agreement("limited", max_rounds_on_same_rows=1)
    round_id = nodes.start(agreement).id
    with pytest.raises(ConflictError, match="max_rounds_on_same_rows"):
        nodes.clients[0].rounds.follow(round_id)
    errors = wait_until(
        lambda: [error for client in nodes.clients if (error := client.rounds.get(round_id).error)]
    )
    assert "in 1 rounds" in errors[0]

    request = AgreementRequest(amends=agreement.id, max_rounds_on_same_rows=2)
    amendment = nodes.clients[0].agreements.propose(request)
    for client in nodes.clients:
        client.agreements.sign(amendment.id, "limited")
    assert nodes.train(amendment).version == 1


def test_bank_with_few_rows_does_not_count_towards_three(nodes):
    nodes.register(2, "tiny", nodes.simulation.later[2].head(30))
    three_banks = nodes.create_agreement(participants=FIRST_THREE_BANKS)
    four_banks = nodes.create_agreement()
    for agreement in (three_banks, four_banks):
        nodes.clients[2].agreements.sign(agreement.id, "tiny")

    with pytest.raises(ConflictError, match=r"bank-3 \(no data\).*only 24 training"):
        nodes.clients[2].rounds.follow(nodes.start(three_banks).id)
    assert len(nodes.train(four_banks).roster) == 4


def test_node_rejects_invalid_token_and_path_as_file_name(nodes):
    with pytest.raises(UnauthenticatedError):
        Client(nodes.running.nodes[0].url, "invalid").members.all()
    http = nodes.clients[0]._http
    with pytest.raises(InvalidInputError, match="no directory"):
        http.request_json("PUT", "/v1/datasets/x", {"batch": "b", "files": ["../../keystore.json"]})
    with pytest.raises(InvalidInputError, match="no directory"):
        http.request_json("PUT", "/v1/datasets/x", {"batch": "..", "files": ["keystore.json"]})
    assert (nodes.directory / "bank-1" / "keystore.json").exists()


def train_with_quorum(nodes, agreement):
    """Run a round that waits out its join deadline, which is extended if a bank misses it."""
    for join_seconds in (8, 30):
        with suppress(ConflictError):
            return nodes.train(agreement, join_seconds=join_seconds)
    return nodes.train(agreement, join_seconds=DEFAULT_TIMEOUT_SECONDS)


def test_quorum_trains_without_offline_bank_and_offline_chain_is_reported(tmp_path):
    with run_nodes(tmp_path, banks=4) as nodes:
        agreement = nodes.create_agreement(round_quorum=3)
        client = nodes.clients[0]
        os.kill(nodes.running.nodes[3].pid, signal.SIGKILL)
        assert train_with_quorum(nodes, agreement).roster == FIRST_THREE_BANKS

        os.kill(nodes.running.chain_pid, signal.SIGKILL)
        with pytest.raises(UnavailableError, match=r"chain.*cannot be reached"):
            nodes.start(agreement)
        assert client.models.download(agreement.model, 1)
        assert "cannot be reached" in wait_until(lambda: client.members.me().trouble)
