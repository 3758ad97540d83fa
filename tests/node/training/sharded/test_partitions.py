"""Batched reading and partitioned preparation match the whole table. No cluster is needed."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger_node.data import batches
from fedledger_node.datasets.scheduler import SchedulerConfig
from fedledger_node.features.fitting import fit_pipeline
from fedledger_node.federation.seam import Alone
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_node.training.plan import Plan
from fedledger_node.training.sharded import partitioning
from fedledger_node.training.sharded.eligibility import (
    get_unshardable_reason,
    select_partition_passes,
)
from fedledger_registry.errors import IntegrityError, InvalidInputError
from tests.node.training.sharded.helpers import (
    HOLDOUT_FRACTION,
    TOKEN_STEP,
    add_late_labels,
    get_table,
    make_history_step,
    make_task,
    open_datasets,
    register_rows,
)


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 3_000)
    monkeypatch.setattr(partitioning, "PARTITION_ROWS", 3_000)


@pytest.fixture
def stores(tmp_path, small_partitions):
    """An unpartitioned and a partitioned store. Nothing connects to the latter's scheduler."""
    unused_scheduler = SchedulerConfig("tcp://127.0.0.1:1")
    with (
        open_datasets(tmp_path / "local") as local,
        open_datasets(tmp_path / "partitioned", unused_scheduler) as partitioned,
    ):
        yield local, partitioned


def assert_same_rows(whole, partitioned, task):
    assert np.array_equal(whole.is_holdout, partitioned.is_holdout)
    assert np.array_equal(whole.time_label_fingerprints, partitioned.time_label_fingerprints)
    for name in ("labels", "trainable", "fingerprints"):
        assert np.array_equal(getattr(whole.prepared, name), getattr(partitioned.prepared, name))
    pipeline = fit_pipeline(task, whole.prepared, Alone())
    assert pipeline == fit_pipeline(task, partitioned.prepared, Alone())
    matrices = (pipeline.transform(snapshot.prepared) for snapshot in (whole, partitioned))
    assert np.array_equal(*matrices, equal_nan=True)


def test_partitioned_preparation_matches_whole_table_with_late_labels(stores, tmp_path):
    fraud_history = make_history_step("card") | {"statistics": ["count", "frauds"], "delay": "1d"}
    delayed_task = make_task(
        fraud_history, features=["history_frauds_3d"], id="ref", label_delay="2d"
    )
    register_rows(tmp_path, "rows", get_table(), *stores)
    add_late_labels(tmp_path, "rows", delayed_task, *stores)
    whole, partitioned = (
        datasets.prepare_snapshot("rows", delayed_task, HOLDOUT_FRACTION) for datasets in stores
    )
    assert_same_rows(whole, partitioned, delayed_task)
    holdout_tables = (
        datasets.read_table(whole.snapshot, delayed_task, whole.is_holdout) for datasets in stores
    )
    assert pl.DataFrame.equals(*holdout_tables)


def test_partitioned_preparation_is_independent_of_row_order_and_partition_size(
    stores, tmp_path, monkeypatch
):
    two_key_task = make_task(
        make_history_step("card"),
        make_history_step("category", name="by_category"),
        label_delay="1d",
    )

    @settings(max_examples=6)
    @given(st.integers(0, 99), st.integers(150, 700), st.integers(150, 700))
    def check_rows_match(seed, batch_rows, partition_rows):
        monkeypatch.setattr(batches, "BATCH_ROWS", batch_rows)
        monkeypatch.setattr(partitioning, "PARTITION_ROWS", partition_rows)
        register_rows(tmp_path, "rows", get_table().sample(600, shuffle=True, seed=seed), *stores)
        assert_same_rows(
            *(
                datasets.prepare_snapshot("rows", two_key_task, HOLDOUT_FRACTION)
                for datasets in stores
            ),
            two_key_task,
        )

    check_rows_match()


def test_decimal_mark_detected_in_a_later_batch_applies_to_all_batches(tmp_path, small_partitions):
    """By itself, "1,250" is ambiguous. The leading zero of the last cell keeps the column text."""
    amounts = ["1,250"] * (get_table().height - 1) + ["01,5"]
    get_table().with_columns(amount=pl.Series(amounts)).write_parquet(tmp_path / "rows.parquet")
    store = SnapshotStore(tmp_path / "store")
    digest = store.add(tmp_path / "rows.parquet").digest
    batched = pl.concat(store.iter_batches(digest, make_task()))
    assert batched["amount"][0] == 1.25 and batched.equals(store.load_table(digest, make_task()))


def test_late_label_for_an_id_duplicated_across_batches_is_rejected(stores, tmp_path):
    duplicate_id = pl.when(pl.col("ref") == 7_001).then(37).otherwise("ref").alias("ref")
    register_rows(tmp_path, "rows", get_table().with_columns(duplicate_id), stores[1])
    with pytest.raises(InvalidInputError, match=r"past row 6,000, row 1002.*names several rows"):
        add_late_labels(tmp_path, "rows", make_task(id="ref"), stores[1])


@pytest.mark.parametrize("amount_type, file_count", [(pl.Float64, 3), (pl.Int64, 1)])
def test_sequential_file_reading_matches_reading_all_files_at_once(
    tmp_path, amount_type, file_count
):
    paths = [tmp_path / f"part-{number}.parquet" for number in range(3)]
    for path, part in zip(paths, get_table()[:900].iter_slices(300), strict=True):
        part.cast({"amount": amount_type} if path == paths[1] else {}).write_parquet(path)
    whole = SnapshotStore(tmp_path / "a")
    sequential = SnapshotStore(tmp_path / "b", low_memory=True)
    digest = whole.add(paths).digest
    assert (sequential.add(paths).digest, sequential.get(digest).rows) == (digest, 900)
    assert len(list((tmp_path / "b" / digest).glob("*.parquet"))) == file_count
    assert sequential.load_table(digest, make_task()).equals(whole.load_table(digest, make_task()))


def test_corrupt_part_is_detected_and_repaired_by_a_store_without_dask(tmp_path):
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for path, part in zip(paths, get_table()[:600].iter_slices(300), strict=True):
        part.write_parquet(path)
    snapshot = SnapshotStore(tmp_path / "store", low_memory=True).add(paths)
    store = SnapshotStore(tmp_path / "store")
    second_part = tmp_path / "store" / snapshot.digest / "table-1.parquet"
    assert store.load_table(snapshot.digest, make_task()).height == 600
    second_part.write_bytes(b"PAR1")
    with pytest.raises(IntegrityError, match="changed on disk"):
        store.load_table(snapshot.digest, make_task())
    assert store.add(paths).commitment == snapshot.commitment
    assert store.load_table(snapshot.digest, make_task()).height == 600
    assert not second_part.exists()


@pytest.mark.parametrize(
    "steps, keys",
    [
        ([make_history_step("channel", "card")], ["card"]),
        (
            [make_history_step("card", "channel"), make_history_step("channel", name="other")],
            ["card", "channel"],
        ),
        ([TOKEN_STEP, make_history_step("token")], ["card"]),
        (
            [make_history_step("card"), make_history_step("channel", name="other")],
            ["card", "channel"],
        ),
        (
            [
                make_history_step("card"),
                make_history_step("channel", name="other") | {"of": "history_count_3d"},
            ],
            [],
        ),
        ([], ["card"]),
        ([{"step": "ip_prefix", "of": "channel"}, make_history_step("channel")], []),
    ],
)
def test_partition_keys_cover_every_history_step(steps, keys):
    # The task has a hashed feature, so the first pass is always by card.
    assert [
        partition_pass.key for partition_pass in select_partition_passes(make_task(*steps)) or ()
    ] == keys
    assert (get_unshardable_reason(make_task(*steps)) is None) == bool(keys)


@pytest.mark.parametrize(
    "plan, settings, reason",
    [
        (Plan.create("logistic_regression", "joint", {}), {}, "sums floating-point values"),
        (Plan.create("boosted_trees", "averaged", {}), {}, "averaged mode"),
        (Plan.create("boosted_trees", "joint", {}, budget=0.5), {}, "private round"),
        (
            Plan.create("boosted_trees", "joint", {}),
            {"sampling": {"method": "near_miss"}},
            "NearMiss",
        ),
    ],
)
def test_unshardable_plan_runs_in_the_node_and_logs_the_reason(
    stores, caplog, plan, settings, reason
):
    assert stores[1].find_shards("rows", make_task(**settings), HOLDOUT_FRACTION, plan) is None
    assert reason in caplog.text
