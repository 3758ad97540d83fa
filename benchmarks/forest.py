"""Time a jointly trained tree and forest against scikit-learn's on the pooled rows.

    FEDLEDGER_DATA=DIRECTORY python -m benchmarks.forest [--trees N]

Fedledger's time is a complete round of five nodes, from proposal to publication, with and without
noise (`blur`). scikit-learn gets the same features as precomputed arrays, all cores, and the same
depth, leaf size and number of trees. `--trees` defaults to 20, because scikit-learn needs minutes
for Fedledger's default of 100.

Sparkov's rows come from Brandon Harris's generator.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import polars as pl
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import average_precision_score
from sklearn.tree import DecisionTreeClassifier

from benchmarks import inputs
from benchmarks.families import BANK_COUNT
from benchmarks.running import get_process_tree, print_table, sum_cpu_seconds
from fedledger.demo.inputs import load_demo_inputs
from fedledger_node.features.prepare import prepare
from fedledger_node.learning.trees.forest import ForestParams, TreeParams
from fedledger_node.model.file import Model
from tests.support.nodes import Nodes, run_nodes


def time_call[T](function: Callable[[], T]) -> tuple[T, list[str]]:
    """Call `function`, and return its result and table cells for the wall-clock and CPU seconds.

    The CPU time includes all descendants of this process.
    """
    cpu_before = sum_cpu_seconds(get_process_tree(os.getpid()))
    start_time = time.perf_counter()
    result = function()
    wall_seconds = time.perf_counter() - start_time
    cpu_seconds = sum_cpu_seconds(get_process_tree(os.getpid())) - cpu_before
    return result, [f"{wall_seconds:.1f}", f"{cpu_seconds:.1f}"]


def iter_table_rows(nodes: Nodes, tree_count: int) -> Iterator[list[str]]:
    """Train on `nodes` and with scikit-learn, and yield a table row for each model."""
    demo_inputs = load_demo_inputs(inputs.get_sparkov_source(), BANK_COUNT)
    task = demo_inputs.task
    for bank_index, table in enumerate(demo_inputs.banks):
        nodes.register(bank_index, "sparkov", table)
    agreement = nodes.create_agreement(
        "sparkov", task=task.to_toml(), families=["decision_tree", "random_forest"], blur=0
    )
    nodes.train(agreement, {"trees": 2}, family="random_forest")  # Loads the compiled kernels.
    test_rows = prepare(task, demo_inputs.test)
    for family, parameters in [
        ("decision_tree", {"blur": 1}),
        ("decision_tree", {"blur": 0}),
        ("random_forest", {"blur": 1}),
        ("random_forest", {"trees": tree_count, "blur": 1}),
        ("random_forest", {"trees": tree_count, "blur": 0}),
    ]:
        round_, time_cells = time_call(partial(nodes.train, agreement, parameters, family=family))
        model = Model.from_bytes(nodes.clients[0].models.download(round_.model, round_.version))
        scores = inputs.compute_scores(model, test_rows)
        average_precision = average_precision_score(test_rows.labels, scores)
        setup = f"five banks, {parameters}"
        yield [family, setup, *time_cells, f"{average_precision:.3f}"]

    pooled_rows = prepare(task, pl.concat(demo_inputs.banks))
    training_features = model.pipeline.transform(pooled_rows).T
    test_features = model.pipeline.transform(test_rows).T
    tree_params = TreeParams()
    forest_params = ForestParams()
    estimators = {
        "decision_tree": DecisionTreeClassifier(
            max_depth=tree_params.depth, min_samples_leaf=tree_params.min_rows, random_state=0
        ),
        "random_forest": RandomForestClassifier(
            tree_count,
            max_depth=forest_params.depth,
            min_samples_leaf=forest_params.min_rows,
            max_features=forest_params.get_max_features(training_features.shape[1]),
            n_jobs=-1,
            random_state=0,
        ),
    }
    for family, estimator in estimators.items():
        _, time_cells = time_call(partial(estimator.fit, training_features, pooled_rows.labels))
        scores = estimator.predict_proba(test_features)[:, 1]
        average_precision = average_precision_score(test_rows.labels, scores)
        yield [family, "scikit-learn, pooled", *time_cells, f"{average_precision:.3f}"]


def main() -> None:
    """Start five nodes, and print the comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", type=int, default=20)
    tree_count = parser.parse_args().trees
    with (
        tempfile.TemporaryDirectory() as directory,
        run_nodes(Path(directory), BANK_COUNT) as nodes,
    ):
        header = ["family", "setup", "seconds", "CPU seconds", "average precision"]
        print_table(header, iter_table_rows(nodes, tree_count))


if __name__ == "__main__":
    main()
