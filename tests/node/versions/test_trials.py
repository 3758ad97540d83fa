"""A trial reports that shared hyperparameters helped only if their gain is beyond chance."""

import numpy as np

from fedledger.demo.simulator import simulate
from fedledger_node.features.prepare import prepare
from fedledger_node.local.search import ValidationSplit
from fedledger_node.training.plan import Plan


def test_gain_within_chance_does_not_count_as_help():
    simulation = simulate(1, cards=800, days=20)
    task = simulation.task.with_key()
    rows = prepare(task, simulation.banks[0])
    is_later = np.arange(len(rows)) > 0.6 * len(rows)
    groups = np.arange(is_later.sum()) % 500
    split = ValidationSplit(task, rows.take(~is_later), rows.take(is_later), groups)
    stump, first, second = (
        Plan.create("boosted_trees", "joint", parameters)
        for parameters in ({"trees": 1, "depth": 1}, {"trees": 20}, {"trees": 21})
    )

    trials = [split.compare_plans(first, second), split.compare_plans(second, first)]

    assert any(trial.shared.average_precision > trial.own.average_precision for trial in trials)
    assert not any(trial.helped for trial in trials)
    assert split.compare_plans(stump, first).helped
