"""The requirements that every family must meet in each of its modes."""

import threading
from functools import cache

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from sklearn.metrics import average_precision_score

from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.learning import sums
from fedledger_node.learning.families import FAMILIES
from fedledger_node.model.file import Model
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_registry.errors import InvalidInputError
from tests.node.learning.banks import run_visible
from tests.support.banks import run_banks
from tests.support.rows import make_rows

TASK = Task.from_toml("""
format = 1
label = "fraud"
features = ["amount", "nullable", "shop", "noise"]
[columns]
amount = "number"
nullable = "number"
shop = "category"
noise = "number"
""").with_key("7" * 64)

SMALL_PARAMETERS = {"trees": 10, "components": 64, "prototypes": 32, "width": 16, "batch_size": 64}
CASES = [(name, mode) for name, family in FAMILIES.items() for mode in family.modes]

pytestmark = pytest.mark.parametrize("family, mode", CASES)


def make_table(row_count, seed):
    rows = make_rows(row_count, seed)
    amount, nullable, shop, noise = rows.values
    columns = {"amount": amount, "nullable": nullable, "noise": noise, "fraud": rows.labels}
    return pl.DataFrame(columns | {"shop": [f"shop {code:.0f}" for code in shop]}).fill_nan(None)


BANKS = [make_table(3000, 1), make_table(2000, 2), make_table(500, 3).filter(~pl.col("fraud"))]
"""The last bank has no frauds."""
TEST_ROWS = make_table(1500, 4)


def make_plan(family, mode):
    fields = FAMILIES[family].params.model_fields
    parameters = {name: value for name, value in SMALL_PARAMETERS.items() if name in fields}
    if family == "neural_network":
        pytest.importorskip("jax")
        parameters |= {"steps": 8, "learning_rate": 0.02}
    return Plan.create(family, mode, parameters)


def train_banks(family, mode, tables=BANKS, start=None, before_training=lambda bank_table: None):
    plan = make_plan(family, mode)

    def run_bank(bank_table, federation):
        before_training(bank_table)
        return train_model(plan, TASK, prepare(TASK, bank_table), federation, start=start)

    return (run_visible if plan.updates_visible else run_banks)(
        run_bank, tables, noise_multiplier=1
    )


@cache
def get_trained_models(family, mode):
    return train_banks(family, mode)


def assert_predictive(model):
    scores = model.scores(TEST_ROWS)
    labels = TEST_ROWS["fraud"].to_numpy()
    assert ((scores >= 0) & (scores <= 1)).all()
    assert average_precision_score(labels, scores) > 2 * labels.mean()
    assert scores.mean() == pytest.approx(labels.mean(), rel=0.4)


def test_banks_get_identical_predictive_model_when_one_has_no_frauds(family, mode):
    models = get_trained_models(family, mode)
    assert len({model.to_bytes() for model in models}) == 1
    assert_predictive(models[-1])


def test_model_file_round_trips(family, mode):
    model = get_trained_models(family, mode)[0]
    reloaded = Model.from_bytes(model.to_bytes())
    assert reloaded.to_bytes() == model.to_bytes()
    assert reloaded.scores(TEST_ROWS) == pytest.approx(model.scores(TEST_ROWS), abs=1e-12)


def test_single_row_score_matches_batch_score(family, mode):
    model = get_trained_models(family, mode)[0]
    single_scores = [model.scores(TEST_ROWS[i])[0] for i in range(0, 1500, 149)]
    assert single_scores == pytest.approx(model.scores(TEST_ROWS)[::149], abs=1e-9)
    assert len(model.predictor.scores(model.compute_features(TEST_ROWS)[:, :0].copy())) == 0


def test_missing_extreme_and_unseen_values_get_valid_scores(family, mode):
    edge_cases = {
        "amount": [None, 3e38, -3e38, 20.0, 20.0],
        "nullable": [None, -3e38, 0.0, 0.0, 0.0],
        "noise": [None, 0.0, 3e38, 0.0, 0.0],
        "shop": [None, "shop 1", "shop 1", "never seen", "nor this"],
    }
    scores = get_trained_models(family, mode)[0].scores(pl.DataFrame(edge_cases))
    assert ((scores >= 0) & (scores <= 1)).all()
    assert scores[-1] == pytest.approx(scores[-2], abs=1e-12)


def test_model_file_holds_no_training_row(family, mode):
    """The file holds no category name, and no raw or encoded row as float32 or float64."""
    model = get_trained_models(family, mode)[0]
    pooled = pl.concat(BANKS)
    assert b"shop 1" not in model.to_bytes()
    arrays = [
        array.ravel() for array in model.predictor.arrays().values() if array.dtype.kind == "f"
    ]
    stored = np.concatenate(arrays).astype(np.float32)
    raw = pooled.select("amount", "nullable", "noise").to_numpy().T.astype(np.float32)
    for values in (raw, model.compute_features(pooled)):
        continuous_columns = [column for column in values if len(np.unique(column)) > 1000]
        # One value of a row may match by chance.
        assert np.isin(continuous_columns, stored).sum(axis=0).max(initial=0) <= 1


def test_digests_match_despite_floating_point_differences(family, mode, monkeypatch):
    """At one bank, the results of BLAS, `exp`, `log` and `cos` are one ULP higher."""
    # Numba must load its kernels before NumPy is patched.
    get_trained_models(family, mode)
    thread_state = threading.local()

    def perturb(function):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            if (
                getattr(thread_state, "is_perturbed", False)
                and np.asarray(result).dtype.kind == "f"
            ):
                return np.nextafter(result, np.inf)
            return result

        return call

    for name in ("exp", "log", "cos", "matmul", "einsum"):
        monkeypatch.setattr(np, name, perturb(getattr(np, name)))
    to_fixed_point = sums.to_fixed_point
    monkeypatch.setattr(
        sums,
        "to_fixed_point",
        lambda values: to_fixed_point(values) + getattr(thread_state, "is_perturbed", 0),
    )

    def mark_bank(bank_table):
        thread_state.is_perturbed = bank_table is BANKS[1]

    assert (
        len({model.to_bytes() for model in train_banks(family, mode, before_training=mark_bank)})
        == 1
    )


def test_corrupt_arrays_are_rejected(family, mode):
    arrays = safetensors.numpy.load(get_trained_models(family, mode)[0].to_bytes())
    for name, array in arrays.items():
        changes = [np.append(array, array.dtype.type(1)), np.zeros(array.shape, np.int16)]
        if array.dtype.kind == "f" and array.size:
            changes.append(np.full_like(array, np.nan))
        for changed in changes:
            with pytest.raises(InvalidInputError):
                Model.from_bytes(safetensors.numpy.save(arrays | {name: changed}))
        with pytest.raises(InvalidInputError):
            Model.from_bytes(
                safetensors.numpy.save({key: arrays[key] for key in arrays if key != name})
            )


def test_training_without_frauds_raises_clear_error(family, mode):
    with pytest.raises(InvalidInputError, match="no frauds"):
        train_banks(family, mode, [bank_table.filter(~pl.col("fraud")) for bank_table in BANKS])


def test_averaging_continues_from_warm_start(family, mode):
    start = get_trained_models(family, mode)[0]
    models = train_banks(family, "averaged", BANKS[::-1], start)
    assert len({model.to_bytes() for model in models}) == 1
    assert models[0].pipeline == start.pipeline
    assert_predictive(models[0])
