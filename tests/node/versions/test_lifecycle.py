"""A version's lifecycle on running nodes: approval, local training, import and evidence."""

import io
import zipfile
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import xgboost

from fedledger import Client, LocalRequest, RoundRequest, TrialRequest
from fedledger_node.features.task import Task
from fedledger_node.model.file import Model
from fedledger_registry.errors import ConflictError, ForbiddenError, NotFoundError
from fedledger_registry.evidence.verify import verify
from tests.support.command import run_fedledger, run_fedledger_json
from tests.support.waiting import wait_until


def create_user_client(nodes, name, *roles):
    """Return a client of the client node, with a new token for `name` that has `roles`."""
    return Client(nodes.running.nodes[0].url, nodes.clients[0].access.issue(name, roles).token)


def test_proposer_cannot_approve_own_version_with_any_token(nodes):
    agreement = nodes.create_agreement()
    ada = create_user_client(nodes, "Ada", "trainer")
    request = RoundRequest(agreement=agreement.id, parameters={"trees": 2})
    published_round = ada.rounds.follow(ada.rounds.propose(request).id)

    ada_as_admin = create_user_client(nodes, "ADA", "admin")
    for approve in (ada_as_admin.models.promote, ada_as_admin.serving.pin):
        with pytest.raises(ForbiddenError, match="ada proposed this version"):
            approve(agreement.model, 1)
    vote = create_user_client(nodes, "bo", "approver").models.promote(agreement.model, 1)

    assert (vote.voters, vote.carried) == (["bank-1"], False)
    assert nodes.clients[1].models.version(agreement.model, 1).votes == {"promote": ["bank-1"]}
    entry = nodes.clients[0].access.audit(person="ada")[-1]
    assert f"agreement={agreement.id}" in entry.detail
    assert published_round.proposed.transaction in entry.detail


def test_promotion_rollback_and_revocation_update_serving_and_evidence(nodes):
    agreement = nodes.create_agreement()
    client, *voters = nodes.clients
    model = agreement.model
    for trees in (1, 2, 3):
        nodes.train(agreement, {"trees": trees})

    def pass_vote(action, number):
        """Have all voters vote for `action`, and return the version that is served afterwards."""
        votes = [getattr(voter.models, action)(model, number) for voter in voters]
        assert [vote.carried for vote in votes] == [False, False, True]
        return client.serving.get(model).version

    assert [pass_vote("promote", number) for number in (1, 2, 3)] == [1, 2, 3]
    assert pass_vote("roll_back", 2) == 2
    statuses = [version.status for version in client.models.versions(model)]
    assert statuses == ["rolled_back", "champion", "superseded"]
    assert client.serving.refuse(model, 2).version == 1  # The members rolled back from version 3.
    assert client.serving.allow(model, 2).version == 2

    evidence = client.models.evidence(model)
    champion = client.models.champion(model)
    assert verify(evidence, nodes.running.consortium).models == {champion.digest}
    model_card = zipfile.ZipFile(io.BytesIO(evidence)).read("model-card.md").decode()
    assert "rolled back by `bank-2`, `bank-3`, `bank-4`. Champion: 2." in model_card

    client.serving.pin(model, 2)
    assert pass_vote("revoke", 2) == 1
    with pytest.raises(ConflictError, match="revoked"):
        client.serving.pin(model, 2)
    decisions = client.models.decisions(model)
    for time in (decisions[0].time - timedelta(seconds=1), None):
        with pytest.raises(NotFoundError, match="no champion"):
            client.models.champion(model, time)


def test_search_selects_best_candidate_and_peers_try_shared_hyperparameters(nodes):
    agreement = nodes.create_agreement(participants=["bank-1", "bank-2", "bank-3"])
    model = agreement.model
    author = nodes.clients[0]
    outsider = nodes.clients[3]
    request = LocalRequest(
        dataset="rows", agreement=agreement.id, parameters={"trees": 9}, search=4
    )

    version = author.local.train(model, request)

    precisions = [candidate.average_precision for candidate in version.search]
    assert len(precisions) == 4
    assert precisions[0] == max(precisions) > min(precisions)
    assert (version.number, version.author, version.hyperparameters) == (1, "bank-1", None)
    with pytest.raises(ForbiddenError):
        nodes.clients[1].models.download(model, 1)
    with pytest.raises(ConflictError, match="did not train"):
        nodes.clients[1].local.share(model, 1)

    shared = author.local.share(model, 1)
    assert shared.hyperparameters["parameters"] == version.search[0].parameters
    wait_until(lambda: author.models.version(model, 1).reports.keys() == {"bank-2", "bank-3"})
    trial = nodes.clients[1].local.trial(model, 1)
    assert (trial.shared.parameters["trees"], trial.own.parameters["trees"]) == (9, 100)
    difference = trial.shared.average_precision - trial.own.average_precision
    assert trial.gain.low < trial.gain.value == pytest.approx(difference)
    assert author.models.version(model, 1).reports["bank-2"] == (trial.gain.low > 0)

    # A bank outside the agreement runs a trial only on request. Its baseline is a decision stump.
    # One bank's rows have too few defrauded cards to show any gain beyond chance.
    nodes.register(3, "pooled", pl.concat(nodes.simulation.banks))
    data_fields = {"dataset": "pooled", "task": nodes.simulation.task.to_toml()}
    stump = LocalRequest(**data_fields, parameters={"trees": 1, "depth": 1})
    assert outsider.local.train(model, stump).number == 2
    assert outsider.local.try_shared(model, 1, TrialRequest(**data_fields)).helped
    assert author.models.version(model, 1).reports["bank-4"]


def test_imported_xgboost_model_keeps_its_scores(nodes, tmp_path):
    rows = nodes.simulation.banks[0]
    task = Task(label="is_fraud", columns={"amount": "number"}, features=["amount"])
    matrix = xgboost.DMatrix(rows.select("amount").to_numpy(), rows["is_fraud"].to_numpy())
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, matrix, 3)
    booster.save_model(tmp_path / "old.json")
    (tmp_path / "task.toml").write_text(task.to_toml())

    arguments = ["model", "import", "old", tmp_path / "old.json", "--task", tmp_path / "task.toml"]
    assert run_fedledger_json(*arguments, *nodes.get_command_options())["status"] == "local"

    model = Model.from_bytes(nodes.clients[0].models.download("old", 1))
    assert np.allclose(model.scores(rows), booster.predict(matrix), atol=1e-6)
    assert create_user_client(nodes, "bo", "approver").serving.pin("old", 1).version == 1
    assert nodes.clients[0].models.revoke("old", 1).carried
    assert nodes.clients[0].serving.get("old").revoked
    assert nodes.clients[0].serving.stop("old", 1).version is None


def test_demo_evidence_passes_verification(nodes, tmp_path):
    pl.concat(nodes.simulation.banks).write_parquet(tmp_path / "rows.parquet")
    data = ["--data", tmp_path / "rows.parquet", "--label", "is_fraud", "--time", "time"]
    demo = run_fedledger_json("demo", *data, "--banks", 3, "--set", "trees=3", "--dir", tmp_path)

    report = run_fedledger_json("verify", demo["evidence_file"], "--consortium", demo["consortium"])

    (version,) = report["versions"]
    assert (version["digest"], version["file_included"]) == (demo["digest"], True)
    assert report["champions"] == {"fraud": 1}
    assert report["pinned"]
    process = run_fedledger("verify", demo["evidence_file"], "--consortium", "0" * 64, code=1)
    assert "from the consortium" in process.stderr
