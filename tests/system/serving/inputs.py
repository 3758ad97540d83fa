"""The rows, tasks and payments of the serving tests."""

import json
from functools import cache

import polars as pl

from fedledger.demo.simulator import simulate
from fedledger_node.features.task import Task

SENT_COLUMN = "device_age"
"""A column that the bank's data set and its payments have, and that the first task lacks."""
UNSENT_COLUMN = "merchant_age"
"""A column that only the bank's data set has."""


@cache
def _get_simulation():
    return simulate(3, cards=450, days=20)


@cache
def get_rows(bank_index=0):
    row_number = pl.int_range(pl.len())
    extra_columns = {SENT_COLUMN: row_number % 7, UNSENT_COLUMN: row_number % 11}
    return _get_simulation().banks[bank_index].with_columns(**extra_columns)


def to_payments(table):
    return json.loads(table.drop("is_fraud", UNSENT_COLUMN).write_json())


def get_payment():
    return to_payments(get_rows().tail(1))[0]


def get_all_payments(card_prefix):
    """Return the data set's rows on new cards, so that their history is that of the data set."""
    return to_payments(get_rows().with_columns(card=card_prefix + pl.col("card")))


def create_task(extra_column=None, kind="number"):
    """Return the simulator's task, with `extra_column` as a further feature."""
    document = _get_simulation().task.to_document()
    if extra_column:
        document["columns"] = document["columns"] | {extra_column: kind}
        document["features"] = [*document["features"], extra_column]
    return Task.model_validate(document)
