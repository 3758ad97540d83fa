"""Joint evaluation metrics, released within the privacy budget."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from fedledger_node.differential_privacy.accountant import compute_total_rho
from fedledger_node.evaluation.budget import RowMetadata
from fedledger_node.evaluation.joint import evaluate_jointly
from fedledger_node.evaluation.joint_statistics import SQUARED_L2_SENSITIVITY
from fedledger_node.model.file import Model
from fedledger_node.training.private import remove_history_steps
from tests.support.command import run_fedledger_json


def capture_evaluation_vector(labels, days, scores):
    """Return the vector that a bank sends, in units of its declared sensitivity."""
    sent = []

    def sum_vector(vector, sensitivity):
        sent.append(vector / sensitivity.low)
        return vector

    rows = RowMetadata(labels, np.unique(days, return_inverse=True)[1])
    evaluate_jointly(
        1, rows, scores, None, 3, SimpleNamespace(bank_count=3, noise=1, sum=sum_vector)
    )
    (vector,) = sent
    return vector


@pytest.mark.parametrize("row_count", [1, 4])
def test_removing_rows_stays_within_declared_sensitivity(row_count):
    rng = np.random.default_rng(0)
    changes = []
    for fraud_rate in np.linspace(0, 1, 150):
        columns = rng.random(30) < fraud_rate, rng.integers(0, 4, 30), rng.integers(1, 6, 30) / 6
        removed = rng.choice(30, row_count, replace=False)
        remaining = (np.delete(column, removed) for column in columns)
        changes.append(capture_evaluation_vector(*columns) - capture_evaluation_vector(*remaining))
    assert np.abs(changes).max() <= row_count
    assert 3 < np.square(changes).sum(1).max() <= SQUARED_L2_SENSITIVITY * row_count**2


def test_legitimate_row_above_all_frauds_stays_within_declared_sensitivity():
    labels = np.arange(100_000) > 0
    columns = labels, np.zeros(len(labels)), np.linspace(1, 0, len(labels))
    remaining = (column[1:] for column in columns)
    change = capture_evaluation_vector(*columns) - capture_evaluation_vector(*remaining)
    assert np.abs(change).max() <= 1


def run_private_evaluation(nodes, test_tables, **terms):
    """Run a private round that evaluates on `test_tables`; return the model name and metrics."""
    agreement = nodes.propose(**terms)
    for bank, (client, table) in enumerate(zip(nodes.clients, test_tables, strict=True)):
        nodes.register(bank, name := f"test-{agreement.id}", table)
        client.agreements.sign(agreement.id, "rows", test_dataset=name)
    nodes.train(agreement, budget=0.5, evaluate=True)
    first, *others = (client.evaluations.joint(agreement.model, 1) for client in nodes.clients)
    assert others == [first] * 3 and first.alone is first.gain is None
    assert "no gain under differential privacy" in first.reason
    return agreement.model, first


def compute_expected_noise(epsilon):
    """Return the noise for a fifth of half the budget, with three honest banks out of four."""
    return np.sqrt(6 / (2 * compute_total_rho(epsilon, 1e-7) * 0.5 * 0.2) * 4 / 3)


def test_joint_metrics_are_charged_and_include_training_rows(nodes):
    test_tables = nodes.simulation.banks
    task = remove_history_steps(nodes.simulation.task).to_toml()
    name, joint = run_private_evaluation(nodes, test_tables, task=task, epsilon=1000)
    assert joint.noise == pytest.approx(compute_expected_noise(1000), rel=0.01)

    model = Model.from_bytes(nodes.clients[0].models.download(name, 1))
    assert joint.rows == pytest.approx(pl.concat(test_tables).height, rel=0.06)
    exact = np.average(
        [roc_auc_score(table["is_fraud"], model.scores(table)) for table in test_tables],
        weights=[table["is_fraud"].sum() for table in test_tables],
    )
    assert joint.together.roc_auc == pytest.approx(exact, abs=3 * joint.together.margins["roc_auc"])
    assert not run_fedledger_json("evaluation", "joint", name, 1, *nodes.get_command_options()).get(
        "alone"
    )


def test_card_level_privacy_limits_rows_and_scales_noise(nodes):
    test_tables = nodes.simulation.banks
    _, joint = run_private_evaluation(nodes, test_tables, epsilon=1000, rows_per_card=12)
    assert joint.noise == pytest.approx(12 * compute_expected_noise(1000), rel=0.01)
    retained_count = pl.concat(test_tables).group_by("card").len()["len"].clip(0, 12).sum()
    assert joint.rows == pytest.approx(retained_count, rel=0.06)
    assert retained_count < pl.concat(test_tables).height - 1000
