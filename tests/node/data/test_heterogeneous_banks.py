"""The model is independent of the banks' column order, categories and timing."""

import queue
import threading
from types import SimpleNamespace

import polars as pl

from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_registry.hub.aggregation import Aggregator
from fedledger_registry.hub.messages import VectorHeader
from fedledger_registry.selection import NO_SELECTION
from tests.support.banks import run_banks
from tests.support.rows import make_rows

COLUMNS = {"amount": "number", "shop": "category"}
TASK = Task(format=1, label="fraud", features=[*COLUMNS], columns=COLUMNS).with_key("7" * 64)
PLAN = Plan.create("boosted_trees", "joint", {"trees": 3, "depth": 3})


class OrderedHub:
    """Wraps the hub's aggregator so that the banks' vectors arrive in a fixed order."""

    def __init__(self, order):
        self._order = order
        self._aggregator = Aggregator(map(str, order))
        self._semaphores = [
            threading.Semaphore(bank_index == order[0]) for bank_index in range(len(order))
        ]

    def connect(self, bank_index):
        responses = queue.Queue()
        next_bank = self._order[self._order.index(bank_index) - 2]

        def exchange(vector, shape=NO_SELECTION):
            assert self._semaphores[bank_index].acquire(timeout=300)
            message = VectorHeader(self._aggregator.step, shape).encode() + vector.tobytes()
            self._aggregator.add(
                str(bank_index), message, SimpleNamespace(send_total=responses.put)
            )
            self._semaphores[next_bank].release()
            return responses.get(timeout=300)[1:].copy()

        return SimpleNamespace(exchange=exchange, select=exchange)

    def close(self):
        pass


def make_bank_tables():
    """Return three tables whose sets of shops are disjoint."""
    rows = make_rows(3000)
    table = pl.DataFrame({"amount": rows.values[0], "shop": rows.values[2], "fraud": rows.labels})
    return [table.filter(pl.col("shop") % 3 == bank) for bank in range(3)]


def train_bank_models(tables, **options):
    models = run_banks(
        lambda table, federation: train_model(PLAN, TASK, prepare(TASK, table), federation),
        tables,
        **options,
    )
    (content,) = {model.to_bytes() for model in models}
    return content


def test_disjoint_categories_and_column_orders_give_pooled_model():
    tables = make_bank_tables()
    reordered = [
        tables[0],
        tables[1]["fraud", "shop", "amount"],
        tables[2]["shop", "amount", "fraud"],
    ]
    assert train_bank_models(reordered) == train_bank_models([pl.concat(tables)])


def test_model_is_independent_of_update_arrival_order():
    orders = ([0, 1, 2], [2, 1, 0])
    assert (
        len(
            {
                train_bank_models(make_bank_tables(), noise_multiplier=1.0, hub=OrderedHub(order))
                for order in orders
            }
        )
        == 1
    )
