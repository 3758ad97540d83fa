"""Compare the Numba kernels with their own source, run by the Python interpreter.

Numba checks no bounds and infers its own numeric types. The interpreter raises on an index that is
out of range, and shows whether compilation changed a result.
"""

import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from fedledger_node.features import online_history_kernels
from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from tests.support.banks import run_banks
from tests.support.rows import make_rows

STATISTICS = ["count", "sum", "mean", "max", "ratio", "frauds", "fraud_rate"]
NUMERIC_COLUMNS = ["amount", "nullable", "lat", "lon", "to_lat", "to_lon"]
HISTORY = {"name": "h", "by": ["card"], "of": "nullable", "windows": ["9s"], "delay": "1s"}
TASK = Task(
    label="fraud",
    time="at",
    columns=dict.fromkeys([*NUMERIC_COLUMNS, "at"], "number")
    | {"card": "identifier", "shop": "category"},
    steps=[
        {"step": "history", "statistics": [*STATISTICS, "since_last", "previous"], **HISTORY},
        {"step": "distance", "name": "km", "of": ["lat", "lon"], "to": ["to_lat", "to_lon"]},
        {"step": "pca", "name": "p", "of": ["lat", "lon", "to_lat"], "components": 1},
    ],
    features=[
        *("amount", "nullable", "shop", "km", "p_1", "h_max_9s", "h_previous", "h_fraud_rate_9s"),
        {"name": "to_lon", "encode": "cyclic", "period": 90},
    ],
).with_key("7" * 64)
PLANS = {
    "boosted": ("boosted_trees", "joint", {"trees": 3, "cells": 6, "min_hessian": 1}),
    "forest": ("random_forest", "joint", {"trees": 2, "depth": 3, "bins": 8}),
    "logistic": ("logistic_regression", "joint", {"iterations": 2}),
    "averaged": ("svm", "averaged", {"iterations": 1, "components": 4}),
}


def make_table(row_count=900):
    rows = make_rows(row_count)
    rng = np.random.default_rng(0)
    numbers = [*rows.values[:2], *rng.uniform(-80, 80, (4, row_count))]
    return pl.DataFrame(
        dict(zip(NUMERIC_COLUMNS, numbers, strict=True))
        | {"shop": rows.values[2].astype(str), "fraud": rows.labels}
        | {"at": rng.integers(0, 200, row_count), "card": rng.choice(list("abcdefgh_"), row_count)}
    ).with_columns(pl.col("nullable").fill_nan(None), pl.col("card").replace("_", None))


def compute_online_history():
    """Compute history features for events that are late, duplicated, or also stored."""
    rng = np.random.default_rng(0)
    recent_events = online_history_kernels.NO_EVENTS
    features = np.empty((60, 9), np.float32)
    events = [
        np.array([rng.integers(12), rng.choice([1, 2, np.nan]), since, np.inf, event_id])
        for since, event_id in zip(
            rng.choice([3, np.inf], 70), rng.integers(25, size=70), strict=True
        )
    ]
    stored = np.array(sorted(events[60:], key=lambda event: event[online_history_kernels.TIME]))
    windows = (
        np.array([4, online_history_kernels.NO_WINDOW]),
        np.array([0, 7, 9]),
        np.array([*range(7), 0, 1]),
    )
    for event, event_features in zip(events, features, strict=False):
        online_history_kernels.compute_event_statistics(
            stored, recent_events, event, 1.0, *windows, event_features
        )
        recent_events = online_history_kernels.upsert_event(recent_events, event)
    return features


def compute_results():
    rows = make_table()
    parts = [prepare(TASK, rows[bank::3]) for bank in range(3)]
    results = {"history": compute_online_history()}
    for name, plan in PLANS.items():
        model, *_ = run_banks(
            lambda bank_rows, federation, plan=plan: train_model(
                Plan.create(*plan), TASK, bank_rows, federation
            ),
            parts,
            noise_multiplier=1,
        )
        results[name] = np.concatenate([model.scores(rows), model.scores(rows[:5])])
    return results


@pytest.fixture(scope="module")
def compiled_and_interpreted(tmp_path_factory):
    file = tmp_path_factory.mktemp("interpreted") / "results.npz"
    command = [
        sys.executable,
        "-W",
        "ignore::RuntimeWarning",
        "-m",
        "tests.node.learning.test_interpreted",
        file,
    ]
    subprocess.run(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True, timeout=400)
    return compute_results(), dict(np.load(file))


@pytest.mark.parametrize("name", ["history", *PLANS])
def test_interpreted_kernels_match_compiled_kernels(compiled_and_interpreted, name):
    compiled, interpreted = (results[name] for results in compiled_and_interpreted)
    assert len(np.unique(compiled)) > 10
    np.testing.assert_allclose(interpreted, compiled, rtol=1e-5)


if __name__ == "__main__":
    np.savez(sys.argv[1], **compute_results())
