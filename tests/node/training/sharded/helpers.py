"""Simulated rows and tasks, and data set stores for one process and for a cluster."""

import time
from contextlib import closing, contextmanager
from functools import cache

import polars as pl

from fedledger.demo.simulator import simulate
from fedledger_node.datasets.service import DatasetService
from fedledger_node.features.task import Task
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.node_database import NodeDatabase
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_node.storage.training_tables import DatasetRepository

HOLDOUT_FRACTION = 0.2
TOKEN_STEP = {"step": "token", "of": "card", "name": "token"}


def make_history_step(*by, name="history"):
    aggregates = {"statistics": ["count", "since_last"], "windows": ["3d"]}
    return {"step": "history", "name": name, "by": list(by), **aggregates}


def make_task(*steps, features=(), **settings):
    """Return a task with hashed categories, `steps`, their count features and extra `features`."""
    columns = {"time": "timestamp", "card": "identifier", "amount": "number"}
    columns |= {"category": "category", "channel": "category", "distance_km": "number"}
    counts = [f"{step['name']}_count_3d" for step in steps if step["step"] == "history"]
    document = {
        "label": "is_fraud",
        "time": "time",
        "card": "card",
        "columns": columns,
        "steps": steps,
        "features": ["amount", "category", "channel", "distance_km", *counts, *features],
    }
    return Task.model_validate(document | settings).with_key("ab" * 32)


@cache
def get_table():
    """Return simulated rows with some missing cards, categories and labels."""
    rows = simulate(1, cards=600, days=30).banks[0].with_row_index("ref")
    null_intervals = {"card": 41, "category": 43, "is_fraud": 47}
    return rows.with_columns(
        pl.when(pl.col("ref") % interval > 0).then(name)
        for name, interval in null_intervals.items()
    )


@contextmanager
def open_datasets(directory, scheduler=None):
    directory.mkdir(parents=True, exist_ok=True)
    node_directory = NodeDirectory(directory)
    snapshots = SnapshotStore(node_directory.snapshots, low_memory=bool(scheduler))
    with (
        closing(NodeDatabase(node_directory, "0" * 64)) as database,
        closing(DatasetService(snapshots, DatasetRepository(database), scheduler)) as datasets,
    ):
        yield datasets


def register_rows(directory, name, rows, *stores):
    path = directory / f"{name}.parquet"
    rows.write_parquet(path)
    for datasets in stores:
        datasets.register(name, [path], None)


def add_late_labels(directory, name, task, *stores):
    path = directory / "late.parquet"
    rows = get_table().gather_every(37)
    labels = rows.select("ref", is_fraud=pl.col("ref") % 3 == 0, known_at="time")
    labels.with_columns(pl.col("known_at").dt.offset_by("2d")).write_parquet(path)
    for datasets in stores:
        datasets.add_labels(name, [path], task, None)


def make_deadline():
    return time.monotonic() + 300
