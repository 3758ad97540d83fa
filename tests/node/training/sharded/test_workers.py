"""Training on two Dask workers matches training in a single process."""

import gc

import numpy as np
import polars as pl
import psutil
import pytest
from distributed import Client

from fedledger_node.federation.seam import Alone
from fedledger_node.learning.families import FAMILIES
from fedledger_node.rounds.row_history import compute_row_sets
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_node.training.sharded import cluster, partitioning
from fedledger_registry.errors import ConflictError, InvalidInputError
from tests.node.training.sharded.helpers import (
    HOLDOUT_FRACTION,
    TOKEN_STEP,
    add_late_labels,
    get_table,
    make_deadline,
    make_history_step,
    make_task,
    open_datasets,
    register_rows,
)
from tests.support.banks import MemoryHub, run_banks
from tests.support.cluster import DaskProcesses
from tests.support.waiting import wait_until

SHARDABLE_FAMILIES = [name for name, family in FAMILIES.items() if family.shardable]
CARD_TASK = make_task(make_history_step("card"))
TREES_PLAN = Plan.create("boosted_trees", "joint", {"trees": 6, "min_hessian": 1})


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as processes:
        yield processes.start(worker_count=2)


@pytest.fixture(scope="module")
def stores(dask, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stores")
    with (
        open_datasets(directory / "local") as local,
        open_datasets(directory / "sharded", dask.scheduler) as sharded,
    ):
        register_rows(directory, "rows", get_table(), local, sharded)
        yield local, sharded


def assert_same_model(stores, task, plan=TREES_PLAN, name="rows"):
    local, sharded = stores
    snapshot = local.prepare_snapshot(name, task, HOLDOUT_FRACTION)
    dataset = sharded.find_shards(name, task, HOLDOUT_FRACTION, plan)
    steps = []
    model = dataset.train(plan, Alone(), lambda *step: steps.append(step), make_deadline())
    assert model.to_bytes() == train_model(plan, task, snapshot.prepared, Alone()).to_bytes()
    # The differencing check compares these fingerprints.
    sharded_sets = compute_row_sets(dataset, None, make_deadline())
    for kind, expected in compute_row_sets(snapshot, None, 0).items():
        assert np.array_equal(sharded_sets[kind].rows, expected.rows)
        assert np.array_equal(sharded_sets[kind].frauds, expected.frauds)
    return steps


@pytest.mark.parametrize("family", SHARDABLE_FAMILIES)
def test_each_shardable_family_matches_the_single_process_model(stores, family):
    parameters = {"depth": 5} | ({} if family == "decision_tree" else {"trees": 8})
    assert_same_model(stores, CARD_TASK, Plan.create(family, "joint", parameters))


def test_early_stopping_and_class_weights_match_and_progress_is_reported(stores):
    parameters = {"trees": 200, "patience": 1, "learning_rate": 1, "class_weight": "balanced"}
    steps = assert_same_model(stores, CARD_TASK, Plan.create("boosted_trees", "joint", parameters))
    assert steps[0] == (1, 200) and steps[-1][0] < 199


@pytest.mark.parametrize(
    "task",
    [
        make_task(),
        make_task(time=None),
        make_task(
            TOKEN_STEP, make_history_step("token", "channel"), make_history_step("card", name="all")
        ),
        make_task(
            make_history_step("card"),
            make_history_step("category", name="by_category"),
            make_history_step("channel", name="by_channel"),
        ),
        make_task(sampling={"method": "random", "ratio": 5}),
        make_task(
            make_history_step("card"),
            make_history_step("category", name="by_category"),
            {
                "step": "pca",
                "name": "p",
                "of": ["amount", "by_category_since_last"],
                "components": 1,
            },
            features=["p_1"],
        ),
    ],
    ids=["no history", "no time", "tokens", "three keys", "under-sampled", "pca"],
)
def test_each_task_matches_the_single_process_model(stores, task, monkeypatch):
    monkeypatch.setattr(partitioning, "PARTITION_ROWS", 4_000)
    assert_same_model(stores, task)


def test_late_labels_and_label_delay_match_the_single_process_model(stores, tmp_path):
    fraud_history = make_history_step("card", name="known") | {
        "statistics": ["count", "frauds"],
        "delay": "1d",
    }
    delayed_task = make_task(
        fraud_history, features=["known_frauds_3d"], id="ref", label_delay="2d"
    )
    register_rows(tmp_path, "late", get_table(), *stores)
    add_late_labels(tmp_path, "late", delayed_task, *stores)
    assert_same_model(stores, delayed_task, name="late")


def test_worker_without_rows_does_not_change_the_model(stores, tmp_path):
    register_rows(tmp_path, "single card", get_table().with_columns(card=pl.lit("a")), *stores)
    assert_same_model(stores, CARD_TASK, name="single card")


def test_noisy_vectors_at_the_hub_match_those_of_a_single_process(stores):
    """This shows that noise is added once, and that a replay works on any number of workers."""
    local, sharded = stores
    prepared = local.prepare_snapshot("rows", CARD_TASK, HOLDOUT_FRACTION).prepared

    def train_in_process(federation):
        return train_model(TREES_PLAN, CARD_TASK, prepared, federation)

    def train_on_dask(federation):
        return sharded.find_shards("rows", CARD_TASK, HOLDOUT_FRACTION).train(
            TREES_PLAN, federation, lambda *_: None, make_deadline()
        )

    hubs = [MemoryHub(3, record=True), MemoryHub(3, record=True)]
    for hub, program in zip(hubs, (train_in_process, train_on_dask), strict=True):
        run_banks(
            lambda run, federation: run(federation),
            [program, program, train_in_process],
            noise_multiplier=1,
            hub=hub,
        )
    expected, actual = ([np.array(sent).tobytes() for sent in hub.received[-20:]] for hub in hubs)
    assert len(expected) == 20 and expected == actual


def test_training_error_on_workers_propagates_to_the_node(stores, tmp_path):
    register_rows(tmp_path, "legitimate", get_table().with_columns(is_fraud=0), stores[1])
    with pytest.raises(InvalidInputError, match="hold no frauds"):
        stores[1].find_shards("legitimate", CARD_TASK, 0).train(
            TREES_PLAN, Alone(), print, make_deadline()
        )


def test_invalid_cell_is_reported_with_its_row_number_in_the_data_set(stores, tmp_path):
    address = pl.when(pl.col("ref") == 700).then(pl.lit("none")).otherwise(pl.lit("192.0.2.1"))
    register_rows(tmp_path, "addresses", get_table().with_columns(channel=address), stores[1])
    prefix_task = make_task({"step": "ip_prefix", "of": "channel"})
    with pytest.raises(InvalidInputError, match="Row 701, column 'channel'"):
        stores[1].find_shards("addresses", prefix_task, HOLDOUT_FRACTION).distribute(
            make_deadline()
        )


def test_workers_cache_two_data_sets_and_free_them_when_the_node_closes(dask, tmp_path, request):
    with Client(dask.scheduler.address, set_as_default=False, timeout=120) as client:

        def get_actor_keys():
            return {key for keys in client.has_what().values() for key in keys}

        other_keys = get_actor_keys()
        with open_datasets(tmp_path / "node", dask.scheduler) as datasets:
            register_rows(tmp_path, "rows", get_table()[:500], datasets)
            gc.disable()  # Reference counting alone must free the rows.
            request.addfinalizer(gc.enable)
            for holdout_fraction in (0.1, 0.2, 0.3):
                datasets.find_shards("rows", make_task(), holdout_fraction).distribute(
                    make_deadline()
                )
            wait_until(lambda: len(get_actor_keys() - other_keys) == 2 * len(dask.workers), 120)
        wait_until(lambda: get_actor_keys() <= other_keys, 120)


def test_workers_of_another_release_are_rejected(stores, monkeypatch):
    monkeypatch.setattr(cluster, "version", lambda name: "0.0.0")
    with pytest.raises(ConflictError, match="Install the same release"):
        stores[1].find_shards("rows", CARD_TASK, 0.4).distribute(make_deadline())


def test_cluster_listens_only_on_loopback(dask, stores):
    stores[1].find_shards("rows", CARD_TASK, HOLDOUT_FRACTION).distribute(make_deadline())
    processes = [psutil.Process(child.pid) for child in (dask.scheduler_process, *dask.workers)]
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
