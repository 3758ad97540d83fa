"""Killed and suspended workers and schedulers, on a cluster with TLS."""

import signal
import time
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from fedledger_node.federation.seam import Alone
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_node.training.sharded import cluster
from fedledger_node.training.sharded import dataset as dataset_module
from fedledger_node.training.sharded.errors import ClusterError
from tests.node.training.sharded.helpers import (
    HOLDOUT_FRACTION,
    get_table,
    make_deadline,
    make_history_step,
    make_task,
    open_datasets,
    register_rows,
)
from tests.support.certificates import make_certificates
from tests.support.cluster import DaskProcesses

pytestmark = pytest.mark.slow

TASK = make_task(make_history_step("card"))
PLAN = Plan.create("boosted_trees", "joint", {"trees": 6})


class RecordingFederation(Alone):
    """Records each vector, and calls `inject_fault` during the twentieth exchange."""

    def __init__(self, inject_fault=lambda: None):
        self.sent = []
        self._inject_fault = inject_fault

    def sum(self, vector, sensitivity):
        self.sent.append(vector.tolist())
        if len(self.sent) == 20:
            self._inject_fault()
        return vector

    def select(self, candidates, summands=()):
        self.sum(candidates.values, None)
        return super().select(candidates, summands)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dask")
    with DaskProcesses(directory, make_certificates(directory)) as processes:
        yield processes.start(worker_count=2)


@pytest.fixture
def datasets(dask, tmp_path):
    with open_datasets(tmp_path / "node", dask.scheduler) as datasets:
        register_rows(tmp_path, "rows", get_table(), datasets)
        yield datasets


def train_on_dask(datasets, federation, deadline=None):
    dataset = datasets.find_shards("rows", TASK, HOLDOUT_FRACTION)
    return dataset.train(PLAN, federation, lambda *_: None, deadline or make_deadline()).to_bytes()


def train_in_process(datasets, federation):
    return train_model(
        PLAN, TASK, datasets.prepare_snapshot("rows", TASK, HOLDOUT_FRACTION).prepared, federation
    ).to_bytes()


def test_training_survives_a_killed_worker_without_resending_a_sum(dask, datasets):
    dask.add_workers(2 - len(dask.workers))
    faulty = RecordingFederation(lambda: dask.kill(dask.workers[0]))
    reference = RecordingFederation()
    assert train_on_dask(datasets, faulty) == train_in_process(datasets, reference)
    assert faulty.sent == reference.sent and len(dask.workers) == 1


def test_suspended_worker_fails_the_round_at_its_deadline(dask, datasets):
    datasets.find_shards("rows", TASK, HOLDOUT_FRACTION).distribute(make_deadline())
    dask.workers[0].send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(ClusterError, match=r"in time|cannot be reached"):
            train_on_dask(datasets, Alone(), time.monotonic() + 1)
    finally:
        dask.workers[0].send_signal(signal.SIGCONT)
    assert train_on_dask(datasets, Alone()) == train_in_process(datasets, Alone())


def test_suspended_scheduler_fails_the_first_connection_at_its_deadline(dask, datasets):
    dask.scheduler_process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(ClusterError, match="cannot be reached"):
            train_on_dask(datasets, Alone(), time.monotonic() + 1)
    finally:
        dask.scheduler_process.send_signal(signal.SIGCONT)
    assert train_on_dask(datasets, Alone()) == train_in_process(datasets, Alone())


def test_killed_scheduler_is_reported_and_the_next_round_reconnects(dask, datasets, monkeypatch):
    def kill_cluster():
        patch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.5)
        for process in [dask.scheduler_process, *dask.workers]:
            dask.kill(process)

    try:
        with monkeypatch.context() as patch, pytest.raises(ClusterError, match="scheduler"):
            train_on_dask(datasets, RecordingFederation(kill_cluster))
    finally:
        dask.start(worker_count=1, port=urlsplit(dask.scheduler.address).port)
    assert train_on_dask(datasets, Alone()) == train_in_process(datasets, Alone())


def test_client_certificate_from_another_ca_is_rejected(dask, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(dataset_module, "MAX_ATTEMPTS", 1)
    foreign = make_certificates(tmp_path)
    scheduler = replace(
        dask.scheduler, certificate=foreign.client_certificate, key=foreign.client_key
    )
    with open_datasets(tmp_path / "node", scheduler) as datasets:
        register_rows(tmp_path, "rows", get_table(), datasets)
        with pytest.raises(ClusterError, match=r"cannot be reached.*certificates"):
            datasets.find_shards("rows", TASK, HOLDOUT_FRACTION).distribute(make_deadline())
