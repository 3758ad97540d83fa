"""JIT warm-up, so that a round does not wait for Numba."""

from functools import cache

import numpy as np

from fedledger_node.data.columns import Column, TextColumn
from fedledger_node.data.schema import TableSchema
from fedledger_node.features.frame import StepFrame
from fedledger_node.features.rows import Feature, Rows
from fedledger_node.features.steps.history import HistoryStep
from fedledger_node.federation.keys import RoundKeys
from fedledger_node.federation.secure_aggregation import Masked
from fedledger_node.learning.family import ignore_progress
from fedledger_node.learning.trees.boosting import BoostingParams, fit_boosted_trees
from fedledger_node.statistics.arrays import UInt64Array
from fedledger_registry.selection import SelectionShape, reduce_total


class _EchoTransport:
    def exchange(self, vector: UInt64Array) -> UInt64Array:
        return vector

    def select(self, vector: UInt64Array, shape: SelectionShape) -> UInt64Array:
        return reduce_total(vector, shape)


@cache
def warm_up_kernels() -> None:
    """Compile the kernels for history features and boosted trees, or load them from the cache.

    It runs no Polars query, so the process can still be forked afterwards.
    """
    _compute_history_features()
    _train_one_tree()


def _compute_history_features() -> None:
    schema = TableSchema(time="time", columns={"time": "number", "card": "identifier"})
    columns: dict[str, Column] = {
        "time": np.zeros(2),
        "card": TextColumn(names=["a"], codes=np.zeros(2, np.int32)),
    }
    step = HistoryStep(
        step="history", name="h", by=("card",), statistics=("count", "since_last"), windows=("1h",)
    )
    step.apply(StepFrame(schema, columns, 2, None))


def _train_one_tree() -> None:
    # The bank's two pairwise masks have the same key and opposite signs, so they cancel.
    key = bytes(32)
    federation = Masked(RoundKeys(0, {-1: key, 1: key}, key, key), _EchoTransport(), 1)
    values = np.arange(400, dtype=np.float32).reshape(2, -1)
    rows = Rows((Feature("a"), Feature("b")), values, values[0] > 100)
    fit_boosted_trees(rows, BoostingParams(trees=1), federation, ignore_progress).scores(values)
