"""The attacks of `benchmarks.leakage_families` detect a round that is known to leak."""

from functools import partial

import numpy as np
import polars as pl
import pytest

from benchmarks.leakage_families import attack_rounds, measure_membership
from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.training.plan import Plan


@pytest.mark.slow
def test_attack_recognizes_frauds_in_nearly_exact_hessians():
    table = pl.DataFrame(np.random.default_rng(0).normal(size=(600, 20)))
    task = Task(label="y", columns=dict.fromkeys(table.columns, "number"), features=table.columns)
    rows = prepare(task, table.with_columns(y=pl.arange(600) < 60))
    plan = Plan.create("logistic_regression", "joint", {"blur": 0.01, "iterations": 2})
    plain, _ = measure_membership(partial(attack_rounds, plan, task, 1), rows, 2)
    assert plain["combination"] > 0.8
