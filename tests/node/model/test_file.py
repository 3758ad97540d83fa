import json
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy

from fedledger.demo.simulator import simulate
from fedledger_node.features.prepare import prepare
from fedledger_node.federation.seam import Alone
from fedledger_node.model.file import Model
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_registry.errors import InvalidInputError


@pytest.fixture(scope="module")
def simulation():
    return simulate(1, cards=600, days=20)


@pytest.fixture(scope="module")
def model(simulation):
    plan = Plan.create("boosted_trees", "joint", {"trees": 5})
    return train_model(
        plan, simulation.task, prepare(simulation.task, simulation.banks[0]), Alone()
    )


def test_round_trip_preserves_bytes_and_scores(simulation, model):
    restored = Model.from_bytes(model.to_bytes())
    assert restored.to_bytes() == model.to_bytes()
    assert np.array_equal(restored.scores(simulation.later[0]), model.scores(simulation.later[0]))


def test_pickle_is_rejected_without_executing(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "ran",)

    with pytest.raises(InvalidInputError, match="not a Fedledger model"):
        Model.from_bytes(pickle.dumps(MkdirPayload()))
    assert not (tmp_path / "ran").exists()


def test_truncated_file_is_rejected(model):
    with pytest.raises(InvalidInputError, match="damaged"):
        Model.from_bytes(model.to_bytes()[:-9])


@pytest.mark.parametrize("overrides", [{"format": 2}, {"predictor": "oracle"}])
def test_file_from_a_newer_release_asks_for_an_upgrade(model, overrides):
    arrays = safetensors.numpy.load(model.to_bytes())
    manifest = json.loads(arrays["manifest"].tobytes()) | overrides
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with pytest.raises(InvalidInputError, match="Upgrade"):
        Model.from_bytes(safetensors.numpy.save(arrays))
