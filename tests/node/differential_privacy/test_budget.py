"""Private agreements and rounds, on real nodes."""

import zipfile

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from fedledger_node.model.file import Model
from fedledger_node.training.private import remove_history_steps
from fedledger_registry.errors import ConflictError, InvalidInputError
from tests.support.command import run_fedledger, run_fedledger_json


@pytest.fixture
def task(nodes):
    return remove_history_steps(nodes.simulation.task).to_toml()


def test_rounds_spend_budget_and_evidence_reports_it(nodes, task, tmp_path):
    agreement = nodes.create_agreement(task=task, epsilon=60, families=["boosted_trees", "knn"])
    client = nodes.clients[0]
    assert (agreement.policy.delta, agreement.hold_back, agreement.budget_spent) == (1e-7, 0, 0)

    with pytest.raises(ConflictError, match="share of the privacy budget"):
        nodes.start(agreement)
    with pytest.raises(InvalidInputError, match="cannot be private"):
        nodes.start(agreement, {}, family="knn", budget=0.1)
    nodes.train(agreement, budget=0.6)
    with pytest.raises(ConflictError, match="only 400000 millionths"):
        nodes.start(agreement, budget=0.5)
    assert nodes.clients[3].agreements.get(agreement.id).budget_spent == 0.6

    (evidence := tmp_path / "evidence.zip").write_bytes(client.models.evidence(agreement.model, 1))
    assert "epsilon 60, delta 1e-07; 60.00% of it" in run_fedledger("verify", evidence).stdout
    assert "spent 60.00% of the privacy" in zipfile.Path(evidence, "model-card.md").read_text()


def test_private_network_trains_with_required_homomorphic_aggregation(nodes, task):
    terms = {"families": ["neural_network"], "modes": ["averaged"], "aggregations": ["homomorphic"]}
    agreement = nodes.create_agreement(task=task, epsilon=200, require_homomorphic=True, **terms)
    plan = {"family": "neural_network", "mode": "averaged", "budget": 0.5}
    with pytest.raises(ConflictError, match="requires that every sum"):
        nodes.start(agreement, {}, **plan)
    nodes.train(agreement, {"steps": 30}, aggregation="homomorphic", **plan)
    assert nodes.clients[2].agreements.get(agreement.id).budget_spent == 0.5

    model = Model.from_bytes(nodes.clients[0].models.download(agreement.model, 1))
    rows = pl.concat(nodes.simulation.banks)
    assert roc_auc_score(rows["is_fraud"], model.scores(rows)) > 0.65


def test_aborted_round_is_charged(nodes, task):
    agreement = nodes.create_agreement(task=task, epsilon=1)
    # The round aborts because no bank has a test data set.
    with pytest.raises(ConflictError, match="aborted"):
        nodes.train(agreement, budget=0.001, evaluate=True)
    assert nodes.clients[1].agreements.get(agreement.id).budget_spent == 0.001


def test_card_history_requires_card_level_privacy(nodes):
    with pytest.raises(ConflictError, match="features from other rows"):
        nodes.propose(epsilon=1)
    assert (
        nodes.train(nodes.create_agreement(epsilon=1000, rows_per_card=20), budget=1).version == 1
    )


def test_terms_that_break_guarantee_are_rejected(nodes, task):
    with pytest.raises(InvalidInputError, match="colluders must be fewer"):
        nodes.propose(task=task, epsilon=1, colluders=4)
    with pytest.raises(ConflictError, match="Leave out the budget"):
        nodes.start(nodes.create_agreement(), budget=1)
    with pytest.raises(ConflictError, match="would weaken the privacy guarantee"):
        nodes.clients[0].agreements.sign(
            nodes.propose(task=task, epsilon=1).id, "rows", hold_back=0.2
        )


def test_demo_trains_with_differential_privacy(tmp_path):
    result = run_fedledger_json("demo", "--epsilon", 4, "--banks", 3, "--dir", tmp_path)
    assert (
        "epsilon 4, delta 1e-07; 100.00%" in run_fedledger("verify", result["evidence_file"]).stdout
    )
    assert result["average_precision"]["global"] > 0.1  # One row in 70 is a fraud.
