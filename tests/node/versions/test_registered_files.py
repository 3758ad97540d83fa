"""Registering a model file, and loading a version in the caller's process."""

import numpy as np
import pytest

from fedledger import LocalRequest, load_model
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import InvalidInputError, NotFoundError
from tests.support.command import run_fedledger_json


def test_registered_file_keeps_its_digest_and_scores(nodes, tmp_path):
    agreement = nodes.create_agreement()
    client = nodes.clients[0]
    nodes.train(agreement)
    content = client.models.download(agreement.model, 1)
    name = f"{agreement.model}-copy"
    (file := tmp_path / "model.fedledger").write_bytes(content)

    version = client.local.register(name, content)

    assert (version.number, version.author) == (1, "bank-1")
    assert version.digest == compute_sha256(content)
    rows = nodes.simulation.later[0]
    scores = client.models.load(name, 1).predict_proba(rows)
    np.testing.assert_array_equal(scores, load_model(file).predict_proba(rows))
    output = run_fedledger_json(
        "model", "register", f"{name}-2", file, *nodes.get_command_options()
    )
    assert output["digest"] == version.digest


def test_default_version_loads_only_after_promotion(nodes):
    agreement = nodes.create_agreement()
    client = nodes.clients[1]
    digest = nodes.train(agreement).digest
    with pytest.raises(NotFoundError):
        client.models.load(agreement.model)
    assert any(voter.models.promote(agreement.model, 1).carried for voter in nodes.clients[1:])
    assert compute_sha256(client.models.load(agreement.model).model.to_bytes()) == digest


def test_non_model_file_is_rejected(nodes):
    with pytest.raises(InvalidInputError, match="not a Fedledger model file"):
        nodes.clients[0].local.register("no-model", b"text")
    assert "no-model" not in [model.name for model in nodes.clients[0].models.all()]


def test_new_name_with_trailing_space_is_rejected_by_every_route(nodes):
    client = nodes.clients[0]
    request = LocalRequest(
        dataset="rows", task=nodes.simulation.task.to_toml(), parameters={"trees": 1}
    )
    client.local.train("twin", request)
    content = client.models.download("twin", 1)
    for create in (
        lambda: client.local.register("twin ", content),
        lambda: client.local.train("twin ", request),
        lambda: nodes.propose(model="twin "),
        lambda: nodes.register(0, "rows ", nodes.simulation.banks[0]),
        lambda: client.members.apply("bank-2 "),
    ):
        with pytest.raises(InvalidInputError, match="trailing or repeated spaces"):
            create()
    assert "twin " not in [model.name for model in client.models.all()]
