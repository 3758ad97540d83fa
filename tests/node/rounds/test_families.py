"""Averaging, robust rules and ensembles on a real chain, hub and nodes."""

import numpy as np
import pytest

from fedledger import LocalRequest
from fedledger_node.model.file import Model
from fedledger_registry.errors import ConflictError, InvalidInputError, NotFoundError
from tests.support.command import run_fedledger_json

ALL_MODES = ["joint", "averaged"]


def download_model(nodes, agreement, version):
    return Model.from_bytes(nodes.clients[-1].models.download(agreement.model, version))


def test_each_version_in_series_starts_from_previous(nodes):
    agreement = nodes.create_agreement(families=["logistic_regression"], modes=ALL_MODES)
    plan = ["--family", "logistic_regression", "--mode", "averaged", "--set", "proximal=10"]
    last_round = run_fedledger_json(
        "round", "propose", agreement.id, *plan, "--versions", 3, *nodes.get_command_options()
    )
    rounds = [nodes.clients[0].rounds.get(last_round["id"] - offset) for offset in (2, 1, 0)]
    assert [(round_info.plan.get("start"), round_info.version) for round_info in rounds] == [
        (None, 1),
        (1, 2),
        (2, 3),
    ]
    weight_norms = [
        np.abs(download_model(nodes, agreement, version).predictor.vector[:-1]).sum()
        for version in (1, 2, 3)
    ]
    assert weight_norms[0] < weight_norms[1] < weight_norms[2]
    assert rounds[0].usage.processor_seconds > 0
    assert rounds[0].usage.peak_bytes > 2**20


def test_robust_rule_requires_visible_updates(nodes):
    terms = {"families": ["naive_bayes"], "modes": ALL_MODES, "aggregations": ["median"]}
    plan = {"family": "naive_bayes", "mode": "averaged", "aggregation": "median"}
    agreement = nodes.create_agreement(**terms, updates_visible=True)
    assert nodes.train(agreement, {}, **plan).version == 1
    with pytest.raises((ConflictError, InvalidInputError), match="visible"):
        nodes.start(nodes.create_agreement(**terms), {}, **plan)


def test_two_bank_roster_requires_visible_updates(nodes):
    terms = {"participants": ["bank-1", "bank-2"], "families": ["naive_bayes"], "modes": ALL_MODES}
    agreement = nodes.create_agreement(**terms, updates_visible=True)
    assert nodes.train(agreement, {}, family="naive_bayes").roster == ["bank-1", "bank-2"]
    with pytest.raises((ConflictError, InvalidInputError), match=r"3 banks|visible"):
        nodes.train(nodes.create_agreement(**terms), {}, family="naive_bayes")


def test_ensemble_is_published_as_version(nodes):
    agreement = nodes.create_agreement(
        families=["boosted_trees", "naive_bayes", "ensemble"], modes=ALL_MODES
    )
    nodes.train(agreement)
    nodes.train(agreement, {}, family="naive_bayes")
    options = ["--family", "ensemble", "--member", 1, "--member", 2, *nodes.get_command_options()]
    assert run_fedledger_json("round", "propose", agreement.id, *options)["version"] == 3
    test_rows = nodes.simulation.later[0]
    tree_scores, bayes_scores, ensemble_scores = (
        download_model(nodes, agreement, version).scores(test_rows) for version in (1, 2, 3)
    )
    assert ensemble_scores == pytest.approx((tree_scores + bayes_scores) / 2)

    for plan, error_type, message in [
        ({"family": "ensemble", "members": (1, 9)}, NotFoundError, "version 9"),
        ({"family": "ensemble", "members": (1, 3)}, InvalidInputError, "member of another"),
        ({"family": "naive_bayes", "mode": "averaged", "start": 1}, InvalidInputError, "family"),
    ]:
        with pytest.raises(error_type, match=message):
            nodes.start(agreement, {}, **plan)
    assert nodes.clients[0].agreements.get(agreement.id).rounds == 3


def test_warm_start_rejects_ineligible_versions(nodes):
    terms = {"families": ["naive_bayes"], "modes": ALL_MODES}
    plan = {"family": "naive_bayes", "mode": "averaged"}
    participants = ["bank-1", "bank-2", "bank-3"]
    original = nodes.create_agreement(**terms, participants=participants)
    client = nodes.clients[0]
    model = original.model
    assert nodes.train(original, {}, **plan).version == 1

    def assert_rejected(agreement, start, message):
        with pytest.raises(ConflictError, match=message):
            nodes.start(agreement, {}, **plan, start=start)

    client.local.train(
        model, LocalRequest(dataset="rows", family="naive_bayes", agreement=original.id)
    )
    assert_rejected(original, 2, "one bank's own")
    task = nodes.simulation.task
    other_task = task.model_copy(update={"features": task.features[:-1]}).to_toml()
    task_amendment = nodes.create_agreement(
        **terms, amends=original.id, model=model, participants=participants, task=other_task
    )
    assert_rejected(task_amendment, 1, "another task")
    pull_amendment = nodes.create_agreement(
        **terms,
        amends=task_amendment.id,
        model=model,
        participants=participants,
        pull="members",
    )
    assert_rejected(pull_amendment, 1, "members that its own agreement leaves out")
    for voter in nodes.clients[:2]:
        voter.models.revoke(model, 1)
    assert_rejected(pull_amendment, 1, "is revoked")
    assert client.agreements.get(pull_amendment.id).rounds == 0
