"""A hashed name gets a code only if many distinct cards have it."""

import numpy as np
import polars as pl
import pytest

from fedledger_node.data.splits import partition_table
from fedledger_node.features.fitting import fit_pipeline
from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Alone
from fedledger_node.training.sharded import partitioning
from tests.support.banks import run_banks

TASK = Task(
    label="y", card="card", columns={"card": "identifier", "city": "category"}, features=["city"]
).with_key("7" * 64)

# Each of 60 cards has 5 rows in "large", 9 have 20 in "small", and one has 500 in "single".
TABLE = pl.DataFrame(
    [
        {"card": f"{city} {card}", "city": city, "y": False}
        for city, card_count, row_count in (("large", 60, 5), ("small", 9, 20), ("single", 1, 500))
        for card in range(card_count)
        for _ in range(row_count)
    ]
)


def get_coded_cities(pipeline):
    codes = pipeline.transform(prepare(pipeline.task, TABLE))[0]
    return set(TABLE["city"].filter(codes < len(pipeline.buckets["city"])))


@pytest.mark.parametrize(("bank_count", "blur"), [(1, 0), (3, 0), (5, 1), (5, 2)])
def test_name_of_few_cards_gets_no_code(bank_count, blur):
    parts = [prepare(TASK, part) for part in partition_table(TABLE, bank_count, "card")]
    pipelines = run_banks(
        lambda rows, federation: fit_pipeline(TASK, rows, federation), parts, blur
    )
    assert get_coded_cities(pipelines[0]) == {"large"}


def test_partitions_count_each_card_once(monkeypatch):
    monkeypatch.setattr(partitioning, "PARTITION_ROWS", 100)
    table = partitioning.BatchedTable(TASK, 0, TABLE.height, lambda: TABLE.iter_slices(300))
    prepared, _ = table.prepare_in_process()
    assert len(np.unique(prepared.card_codes)) == 70
    assert get_coded_cities(fit_pipeline(TASK, prepared, Alone())) == {"large"}


def test_task_without_card_column_counts_rows():
    task = TASK.model_copy(update={"card": None})
    pipeline = fit_pipeline(task, prepare(task, TABLE), Alone())
    assert get_coded_cities(pipeline) == {"large", "small", "single"}
