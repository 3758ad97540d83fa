"""A fuzzed model file is rejected cleanly or, since it has no checksum, scores probabilities."""

import json
from functools import cache

import numpy as np
import polars as pl
import pytest

from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Alone
from fedledger_node.learning.families import FAMILIES
from fedledger_node.learning.predictors import deserialize_arrays, serialize_arrays
from fedledger_node.model.file import Model
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_registry.errors import InvalidInputError
from tests.support.rows import make_rows
from tests.system.limits.mutation import (
    mutate_arrays,
    mutate_bytes,
    mutate_document,
    run_fuzz_cases,
)

TASK = Task.from_toml("""
format = 1
label = "fraud"
time = "at"
card = "card"
time_zone = "Europe/Berlin"
features = [
    "amount", "nullable", "shop", "hour", "card_count_1d", "card_since_last", "mix_1",
    { name = "channel", categories = ["web", "till"] },
]
steps = [
    { step = "time_part", name = "hour", of = "at", part = "hour" },
    { step = "history", name = "card", by = ["card"], windows = ["1d"], statistics = [
        "count", "since_last",
    ] },
    { step = "pca", name = "mix", of = ["amount", "noise"], components = 1 },
]
[columns]
at = "timestamp"
card = "identifier"
amount = "number"
nullable = "number"
noise = "number"
shop = "category"
channel = "category"
""").with_key("7" * 64)

SMALL_PARAMETERS = {"trees": 3, "depth": 3, "components": 16, "prototypes": 8, "width": 4}
VARIANTS = {name: (name, {}) for name in FAMILIES if name != "neural_network"} | {
    "rbf": ("svm", {"kernel": "rbf"}),
    "neural_network": pytest.param(("neural_network", {"steps": 2}), marks=pytest.mark.slow),
}


@cache
def build_table():
    rows = make_rows(1500)
    amount, nullable, shop, noise = rows.values
    row_index = pl.int_range(pl.len())
    return (
        pl.DataFrame({"amount": amount, "nullable": nullable, "noise": noise, "fraud": rows.labels})
        .fill_nan(None)
        .with_columns(
            shop=pl.Series(shop),
            at=pl.from_epoch(1_767_225_600 + 900 * row_index),
            card=row_index % 40,
            channel=pl.when(row_index % 3 == 0).then(pl.lit("web")).otherwise(pl.lit("till")),
        )
    )


def train_small_model(family, parameters):
    if family == "neural_network":
        pytest.importorskip("jax")
    fields = FAMILIES[family].params.model_fields
    defaults = {name: value for name, value in SMALL_PARAMETERS.items() if name in fields}
    plan = Plan.create(family, next(iter(FAMILIES[family].modes)), defaults | parameters)
    return train_model(plan, TASK, prepare(TASK, build_table()), Alone())


def fuzz_model(model, case_count):
    content = model.to_bytes()
    arrays = deserialize_arrays(content, "a model")
    manifest = arrays.pop("manifest")
    document = json.loads(manifest.tobytes())
    rows = build_table().head(30)

    def run_case(rng):
        match rng.randrange(5):
            case 0:
                mutated = mutate_bytes(rng, content, rng.choice([None, 600]))
            case 1 | 2:
                mutated = serialize_arrays(mutate_arrays(rng, arrays) | {"manifest": manifest})
            case _:
                encoded = json.dumps(mutate_document(rng, document)).encode()
                mutated = serialize_arrays(arrays | {"manifest": np.frombuffer(encoded, np.uint8)})
        scores = Model.from_bytes(mutated).scores(rows)
        assert scores.shape == (30,) and ((scores >= 0) & (scores <= 1)).all()

    assert run_fuzz_cases(run_case, case_count).keys() == {"accepted", "rejected"}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_fuzzed_model_is_rejected_or_scores_probabilities(variant):
    fuzz_model(train_small_model(*variant), 50)


def test_fuzzed_ensemble_is_rejected_or_scores_probabilities():
    members = [train_small_model(family, {}) for family in ("decision_tree", "logistic_regression")]
    fuzz_model(Model.create_ensemble(members), 50)


def test_object_array_is_rejected():
    header = json.dumps({"manifest": {"dtype": "O", "shape": [1], "data_offsets": [0, 8]}}).encode()
    with pytest.raises(InvalidInputError, match="not a Fedledger model file"):
        Model.from_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
