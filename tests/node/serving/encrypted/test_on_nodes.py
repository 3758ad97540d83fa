"""Homomorphic rounds and encrypted scoring at real nodes, through the client and the command."""

import numpy as np
import polars as pl
import pytest

from fedledger import Client
from fedledger_node.model.file import Model
from fedledger_node.schemas.encrypted import MAX_BODY_BYTES
from fedledger_node.serving.encrypted.service import (
    MAX_KEY_SETS_PER_PERSON,
    MAX_REQUESTS_PER_MINUTE,
)
from fedledger_registry import errors
from fedledger_registry.errors import RateLimitError
from fedledger_registry.http.client import HttpClient
from tests.support.command import run_fedledger

PLAN = {"family": "logistic_regression", "mode": "averaged", "aggregation": "homomorphic"}


def issue_token(nodes, person, *roles):
    return nodes.clients[1].access.issue(person, list(roles)).token


def make_client(nodes, person, *roles):
    return Client(nodes.running.nodes[1].url, issue_token(nodes, person, *roles))


@pytest.fixture(scope="module")
def served(nodes):
    """The model name, model and agreement of a homomorphic round whose version bank 2 serves."""
    terms = {"families": ["logistic_regression", "boosted_trees"], "modes": ["joint", "averaged"]}
    agreement = nodes.create_agreement(**terms, aggregations=["homomorphic"])
    name = agreement.policy.model
    version = nodes.train(agreement, {}, **PLAN).version
    content = nodes.clients[1].models.download(name, version)
    nodes.clients[1].serving.pin(name, version)
    return name, Model.from_bytes(content), agreement


def test_homomorphic_round_needs_the_aggregation_in_the_agreement(nodes):
    with pytest.raises(errors.ConflictError, match="does not allow the aggregation 'homomorphic'"):
        nodes.start(nodes.create_agreement(), aggregation="homomorphic")


def test_encrypted_score_command_matches_plaintext_scores(nodes, served, tmp_path):
    name, model, _ = served
    table = nodes.simulation.banks[0][:3000]
    input_path = tmp_path / "rows.csv"
    output_path = tmp_path / "out.csv"
    table.write_csv(input_path)
    run_fedledger(
        "encrypted", "score", name, input_path, "--out", output_path, *nodes.get_command_options(1)
    )
    assert np.allclose(pl.read_csv(output_path)["score"], model.scores(table), rtol=1e-3, atol=0)


def test_model_info_for_a_scorer_contains_no_weights(nodes, served):
    name, model, _ = served
    model_info = make_client(nodes, "shop", "scorer").encrypted.offer(name).model_dump_json()
    assert not any(str(weight)[:9] in model_info for weight in model.predictor.vector if weight)


def test_pipeline_with_a_category_key_requires_the_trainer_role(nodes):
    task = nodes.simulation.task
    hashed_features = tuple(spec.model_copy(update={"categories": ()}) for spec in task.features)
    hashed_task = task.model_copy(update={"features": hashed_features}).to_toml()
    agreement = nodes.create_agreement(task=hashed_task, families=["logistic_regression"])
    name = agreement.policy.model
    version = nodes.train(agreement, {"iterations": 1}, family="logistic_regression").version
    nodes.clients[1].models.download(name, version)
    nodes.clients[1].serving.pin(name, version)
    with pytest.raises(errors.ForbiddenError, match="category key"):
        make_client(nodes, "shop", "scorer").encrypted.open(name)
    trainer = make_client(nodes, "analyst", "scorer", "trainer")
    assert trainer.encrypted.open(name).pipeline.task.needs_key


def test_key_sets_are_private_to_their_owner_and_resent_after_eviction(nodes, served):
    name, model, _ = served
    table = nodes.simulation.banks[0][:2]
    scorer = make_client(nodes, "key owner", "scorer")
    first, *_, last = [scorer.encrypted.open(name) for _ in range(MAX_KEY_SETS_PER_PERSON + 1)]
    evicted_id = first._keys
    cached_id = last._keys
    for encrypted_model in last, first:
        assert np.allclose(encrypted_model.scores(table), model.scores(table), rtol=1e-3, atol=0)
    assert first._keys != evicted_id and last._keys == cached_id
    other_client = HttpClient(
        nodes.running.nodes[1].url, token=issue_token(nodes, "other", "scorer")
    )
    with pytest.raises(errors.NotFoundError, match="no such keys"):
        other_client.request(
            "POST", f"/v1/encrypted/{name}/scores?layout=rows&keys={cached_id}", b""
        )


def test_key_uploads_have_size_and_rate_limits(nodes, served):
    name = served[0]
    http = HttpClient(nodes.running.nodes[1].url, token=issue_token(nodes, "uploader", "scorer"))
    target = f"/v1/encrypted/{name}/keys?digest={nodes.clients[1].serving.get(name).digest}"
    with pytest.raises(errors.TooLargeError):
        http.request("POST", target, bytes(MAX_BODY_BYTES + 1))
    for _ in range(MAX_REQUESTS_PER_MINUTE["keys"] - 1):
        with pytest.raises(errors.InvalidInputError, match="The keys have 3 bytes"):
            http.request("POST", target, b"key")
    with pytest.raises(RateLimitError, match="10 requests a minute"):
        http.request("POST", target, bytes(8 << 20))


def test_changing_the_served_version_invalidates_keys_and_trees_are_rejected(nodes, served):
    name, _, agreement = served
    encrypted_model = nodes.clients[1].encrypted.open(name)
    version = nodes.train(agreement).version
    nodes.clients[1].models.download(name, version)
    nodes.clients[1].serving.pin(name, version)
    try:
        with pytest.raises(errors.NotFoundError, match="another version"):
            encrypted_model.scores(nodes.simulation.banks[0][:1])
        with pytest.raises(errors.ConflictError, match="activation=polynomial"):
            nodes.clients[1].encrypted.open(name)
    finally:
        nodes.clients[1].serving.pin(name, encrypted_model.offer.version)
