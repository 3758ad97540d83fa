"""Evaluations, joint evaluations and calibration at real nodes."""

import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from fedledger import Budget, Client, LocalRequest
from fedledger_node.data.splits import select_latest_rows
from fedledger_node.model.file import Model
from fedledger_registry.errors import ConflictError, InvalidInputError, NotFoundError
from tests.support.command import run_fedledger, run_fedledger_json
from tests.support.waiting import wait_until

PARAMETERS = {"trees": 20}


@pytest.fixture(scope="module")
def agreement(nodes, large_simulation):
    agreement = nodes.create_agreement("large")
    nodes.train(agreement, PARAMETERS)
    return agreement


def score_holdout(large_simulation, bank_index, content):
    """Return the labels and scores of a bank's 20% holdout, computed without its node."""
    table = large_simulation.banks[bank_index]
    is_holdout = select_latest_rows(large_simulation.task, table, 0.2)
    labels = table["is_fraud"].to_numpy() == 1
    return labels[is_holdout], Model.from_bytes(content).scores(table)[is_holdout]


def test_evaluation_matches_scikit_learn_on_holdout_rows(nodes, large_simulation, agreement):
    client = nodes.clients[0]
    model = agreement.model
    evaluation = client.evaluations.run(model, 1)
    model_files = client.models.download(model, 1), client.evaluations.own_model(model, 1)

    performances = evaluation.candidate, evaluation.own
    for performance, content in zip(performances, model_files, strict=True):
        labels, scores = score_holdout(large_simulation, 0, content)
        precision = average_precision_score(labels, scores)
        assert performance.average_precision.value == pytest.approx(precision, abs=1e-12)
        assert performance.roc_auc.value == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert (evaluation.held_back.rows, evaluation.held_back.frauds) == (len(labels), labels.sum())
    assert evaluation.budget.amount == "amount" and evaluation.champion is None
    assert client.evaluations.all(model) == [client.evaluations.run(model, 1)] == [evaluation]
    output = run_fedledger("evaluation", "show", model, 1, *nodes.get_command_options()).stdout
    assert f"{precision:.3f}" in output


def test_holdout_labels_affect_no_trained_model(nodes, large_simulation):
    client = nodes.clients[1]
    table = large_simulation.banks[1]
    digests = []
    is_holdout = pl.Series(select_latest_rows(large_simulation.task, table, 0.2))
    flipped = table.with_columns(is_fraud=pl.col("is_fraud") ^ is_holdout.cast(pl.Int8))
    nodes.register(1, "flipped", flipped)
    agreement = nodes.propose(participants=["bank-1", "bank-2"], updates_visible=True, blur=0)
    nodes.clients[0].agreements.sign(agreement.id, "large")
    for dataset in ("large", "flipped"):
        client.agreements.sign(agreement.id, dataset)
        round_ = nodes.train(agreement, {"trees": 3, "blur": 0})
        request = LocalRequest(dataset=dataset, agreement=agreement.id, parameters={"trees": 3})
        local = client.local.train(agreement.model, request)
        baseline_file = client.evaluations.own_model(agreement.model, round_.version)
        digests.append((round_.digest, local.digest, baseline_file))

    assert digests[0] == digests[1]
    with pytest.raises(ConflictError, match="at least 3"):
        nodes.start(agreement, evaluate=True)


def test_trained_rows_are_excluded_and_test_dataset_uses_training_history(nodes, large_simulation):
    agreement = nodes.propose(participants=["bank-1"])
    client = nodes.clients[0]
    model = agreement.model
    rows = large_simulation.banks[0]
    client.agreements.sign(agreement.id, "large", hold_back=0)
    nodes.train(agreement, PARAMETERS)
    with pytest.raises(ConflictError, match="holds back no rows"):
        client.evaluations.run(model, 1)
    client.agreements.sign(agreement.id, "large", hold_back=0.2)
    with pytest.raises(ConflictError, match="were all trained on"):
        client.evaluations.run(model, 1)

    nodes.register(0, "later", later_rows := large_simulation.later[0])
    assert client.agreements.sign(agreement.id, "large", test_dataset="later").hold_back == 0
    scores = Model.from_bytes(client.models.download(model, 1)).scores(later_rows, rows)
    precision = client.evaluations.run(model, 1).candidate.average_precision.value
    assert precision == pytest.approx(average_precision_score(later_rows["is_fraud"], scores))

    nodes.register(0, "later", pl.concat([rows.tail(50), later_rows]))
    holdout = client.evaluations.run(model, 1).held_back
    assert (holdout.rows, holdout.left_out) == (later_rows.height, 50)


def test_joint_gain_is_identical_at_all_banks_and_near_the_exact_gain(nodes, large_simulation):
    agreement = nodes.propose()
    for client in nodes.clients:
        client.agreements.sign(agreement.id, "large", hold_back=0.6)
    nodes.train(agreement, PARAMETERS, evaluate=True)
    first, *others = (client.evaluations.joint(agreement.model, 1) for client in nodes.clients)
    evaluations = [client.evaluations.run(agreement.model, 1) for client in nodes.clients]
    exact = np.average(
        [evaluation.over_own.average_precision.value for evaluation in evaluations],
        weights=[evaluation.held_back.frauds for evaluation in evaluations],
    )

    assert others == [first] * 3 and first.noise > 1
    gain = first.gain.average_precision
    # The nodes' noise has no seed, so the test allows more than the 95% interval.
    assert gain.value == pytest.approx(exact, abs=2.5 * (gain.high - gain.value))
    output = run_fedledger("evaluation", "joint", agreement.model, 1, *nodes.get_command_options())
    assert f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})" in output.stdout


def test_bank_without_holdout_declines_joint_evaluation(nodes, large_simulation):
    agreement = nodes.create_agreement("large")
    nodes.clients[3].agreements.sign(agreement.id, "large", hold_back=0)
    with pytest.raises(ConflictError, match=r"bank-4 \(no data\)"):
        nodes.train(agreement, evaluate=True)


def test_calibration_uses_budget_set_after_the_evaluation(nodes, large_simulation, agreement):
    client = nodes.clients[2]
    model = agreement.model
    with pytest.raises(InvalidInputError, match="no numeric column"):
        client.evaluations.set_budget(model, Budget(amount="category"))
    with pytest.raises(NotFoundError, match="not evaluated"):
        client.evaluations.calibrate(model, 1)
    client.evaluations.run(model, 1)
    client.serving.pin(model, 1)
    client.evaluations.set_budget(model, Budget(alerts_per_day=10))
    client.evaluations.calibrate(model, 1)

    rows = large_simulation.later[2].head(5).with_columns(pl.col("time").cast(pl.String)).to_dicts()
    response = client.scoring.score(rows, model)
    _, scores = score_holdout(large_simulation, 2, client.models.download(model, 1))
    table = large_simulation.banks[2]
    times = table["time"].filter(select_latest_rows(large_simulation.task, table, 0.2))
    period_days = (times.max() - times.min()) / timedelta(days=1)
    # Many rows share a score, so the budget is only known to lie between two adjacent thresholds.
    next_lower_score = scores[scores < response.threshold].max()
    assert (scores > response.threshold).sum() <= 10 * period_days + 2
    assert (scores >= next_lower_score).sum() >= 10 * period_days - 2
    assert all(result.calibrated is not None for result in response.results)


def create_single_bank_agreement(nodes):
    """Return an agreement of bank 1 alone, its admin's client and an approver's client."""
    agreement = nodes.propose(participants=["bank-1"])
    client = nodes.clients[0]
    client.agreements.sign(agreement.id, "large")
    token = client.access.issue("risk officer", ["approver"]).token
    return agreement, client, Client(nodes.running.nodes[0].url, token)


def test_version_change_refits_threshold_and_manual_threshold_disables_refit(
    nodes, large_simulation
):
    agreement, client, approver = create_single_bank_agreement(nodes)
    model = agreement.model
    for tree_count in (20, 2):
        nodes.train(agreement, {"trees": tree_count})
    client.evaluations.set_budget(model, Budget(alerts_per_day=10))
    client.evaluations.run(model, 1)
    approver.serving.pin(model, 1)
    first_threshold = client.evaluations.calibrate(model, 1).threshold

    approver.serving.pin(model, 2)
    wait_until(lambda: client.scoring.settings(model).calibration.version == 2)
    second_threshold = client.scoring.settings(model).threshold
    assert second_threshold != first_threshold
    assert second_threshold == client.evaluations.run(model, 2).calibration.threshold
    assert client.scoring.configure(model, shadow=1).refit
    assert not client.scoring.configure(model, threshold=0.25).refit


def test_local_version_can_replace_the_baseline(nodes, large_simulation, agreement):
    client = nodes.clients[0]
    model = agreement.model
    request = LocalRequest(dataset="large", agreement=agreement.id, parameters={"trees": 2})
    local = client.local.train(model, request)
    options = ["--own", local.number, *nodes.get_command_options()]
    baseline = run_fedledger_json("evaluation", "run", model, 1, *options)["own"]
    labels, scores = score_holdout(large_simulation, 0, client.models.download(model, local.number))
    assert baseline["digest"] == local.digest
    precision = average_precision_score(labels, scores)
    assert baseline["average_precision"]["value"] == pytest.approx(precision)
    with pytest.raises(ConflictError, match="not one of this bank's own"):
        client.evaluations.run(model, 1, own=1)


def test_scoring_is_not_blocked_by_a_running_round(nodes, large_simulation):
    agreement, client, approver = create_single_bank_agreement(nodes)
    nodes.train(agreement)
    approver.serving.pin(agreement.model, 1)
    row = large_simulation.later[0].head(1).with_columns(pl.col("time").cast(pl.String)).to_dicts()
    client.scoring.score(row, agreement.model)

    round_id = nodes.start(agreement, {"trees": 600, "learning_rate": 0.03}).id
    observed_steps = set()
    while (round_ := client.rounds.get(round_id)).status in ("joining", "training"):
        assert client.scoring.score(row, agreement.model).version == 1
        if round_.progress and 0 < round_.progress.done < round_.progress.total:
            observed_steps.add(round_.progress.done)
    # If scoring blocked until the round ended, the loop would observe at most one step.
    assert round_.status == "published" and len(observed_steps) >= 3


def test_issuing_a_scorer_token_preloads_the_served_model(nodes, large_simulation, agreement):
    client = nodes.clients[3]
    data_directory = Path(nodes.running.nodes[3].token_file).parent

    def is_model_loaded():
        # A node stores a model's default settings when it first loads the model.
        with closing(sqlite3.connect(data_directory / "scoring" / "log.sqlite")) as database:
            return (agreement.model,) in database.execute("SELECT model FROM settings").fetchall()

    client.serving.pin(agreement.model, 1)
    issued = client.access.issue("payments", ["scorer"])
    wait_until(is_model_loaded)
    client.access.revoke(issued.id)
