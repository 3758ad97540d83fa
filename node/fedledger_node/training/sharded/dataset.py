"""A snapshot's training rows on Dask workers, and the node's side of training on them.

The node adds the workers' partial sums and passes the result to the bank's own `Federation`. Noise
and masks are thus applied once, to exactly the values that a single process would compute.
"""

import logging
import secrets
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
from blake3 import blake3

from fedledger_node.data.columns import Fingerprints
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.family import Progress
from fedledger_node.model.file import Model
from fedledger_node.statistics.arrays import Int64Array
from fedledger_node.training.plan import Plan
from fedledger_node.training.sharded.errors import ClusterError
from fedledger_node.training.sharded.partitioning import (
    BatchedTable,
    ParquetChunks,
    PartitionFeatures,
)
from fedledger_node.training.sharded.worker import ShardActor, SumRequest
from fedledger_registry.errors import ConflictError, FedledgerError
from fedledger_registry.retry import Backoff, retry_call

if TYPE_CHECKING:
    from fedledger_node.training.sharded.cluster import ActorPool, DaskCluster

MAX_ATTEMPTS = 3
MAX_REPLAY_BYTES = 256 << 20
"""The maximum size of the totals that are kept to replay a run after a worker is lost."""

_RETRY_BACKOFF = Backoff(1.0, 1.0)  # The delay lets the scheduler detect a lost worker.
_log = logging.getLogger(__name__)


class SnapshotIdentity(Protocol):
    """The identifiers of the snapshot from which the rows were read."""

    @property
    def digest(self) -> str:
        """The snapshot's private content hash."""


class ShardedDataset:
    """The rows of `table`, distributed among the workers of `cluster` on first use.

    Each method takes a `deadline`, a value of `time.monotonic`, and returns shortly after it at
    the latest. It raises `ClusterError` if the cluster still fails after `MAX_ATTEMPTS` attempts.

    Attributes:
        snapshot: The snapshot from which `table` is read.
        holdout_fraction: The fraction of the rows that is excluded from training.
        time_label_fingerprints: The fingerprints of the training rows' times and labels, or None
            before the rows are distributed.
        training_labels: The training rows' labels in the same order, once they are distributed.
    """

    def __init__(
        self, cluster: DaskCluster, snapshot: SnapshotIdentity, table: BatchedTable
    ) -> None:
        self._cluster = cluster
        self._table = table
        self.snapshot = snapshot
        self.holdout_fraction = table.holdout_fraction
        self.time_label_fingerprints: Fingerprints | None = None
        self.training_labels = np.zeros(0, np.bool_)
        self._pool_lock = threading.Lock()
        self._pool: ActorPool | None = None

    def distribute(self, deadline: float) -> None:
        """Distribute the rows among the current workers, unless those already hold them."""
        self._run_with_retries(lambda pool: None, deadline)

    def fetch_fingerprints(self, deadline: float) -> Fingerprints:
        """Return the fingerprints of the training rows, in an unspecified order."""
        shard_fingerprints = self._run_with_retries(
            lambda pool: pool.call_all(ShardActor.get_fingerprints, deadline), deadline
        )
        return np.concatenate(shard_fingerprints)

    def fetch_fraud_fingerprints(self, deadline: float) -> Fingerprints:
        """Return the fingerprints of the frauds among the training rows, likewise."""
        shard_fingerprints = self._run_with_retries(
            lambda pool: pool.call_all(ShardActor.get_fraud_fingerprints, deadline), deadline
        )
        return np.concatenate(shard_fingerprints)

    def train(
        self, plan: Plan, federation: Federation, progress: Progress, deadline: float
    ) -> Model:
        """Run the training program on the workers.

        Args:
            plan: A plan that can be sharded.
            federation: The banks of the round. It receives each sum once, even across retries.
            progress: Called with the number of finished steps and the total number.
            deadline: The time at which to give up.

        Returns:
            The model that training in one process would give.

        Raises:
            FedledgerError: The program failed on a worker, or the workers diverged.
        """
        aggregator = Sharded(federation)

        def run_program(pool: ActorPool) -> Model:
            run_id = secrets.token_hex(8)
            settings = federation.bank_count, federation.noise, federation.private_seed
            arguments = run_id, plan.to_bytes(), *settings
            try:
                events = pool.call_all(ShardActor.start_run, deadline, *arguments)
                while requests := [event for event in events if isinstance(event, SumRequest)]:
                    if len(requests) < len(events):
                        raise _create_divergence_error()
                    if requests[0].progress:
                        progress(*requests[0].progress)
                    totals = aggregator.sum(requests)
                    events = pool.call_all(ShardActor.resume_run, deadline, run_id, totals)
            finally:
                pool.notify_all(ShardActor.stop_run, run_id)
            model_file = events[0]
            if not isinstance(model_file, bytes) or any(event != model_file for event in events):
                raise _create_divergence_error()
            return Model.from_bytes(model_file)

        return self._run_with_retries(run_program, deadline, aggregator.try_rewind)

    def _run_with_retries[Result](
        self,
        operation: Callable[[ActorPool], Result],
        deadline: float,
        try_reset: Callable[[], bool] = lambda: True,
    ) -> Result:
        """Run `operation`, redistributing the rows after a `ClusterError` if `try_reset` allows."""
        failure_count = 0

        def should_retry(error: Exception) -> bool:
            nonlocal failure_count
            failure_count += 1
            self._pool = None
            _log.warning("Attempt %d on the Dask cluster failed: %s", failure_count, str(error))
            # The traceback refers to the old pool, whose rows must go before the next are sent.
            traceback.clear_frames(error.__traceback__)
            return failure_count < MAX_ATTEMPTS and try_reset()

        return retry_call(
            lambda: operation(self._ensure_pool(deadline)),
            retry_on=ClusterError,
            backoff=_RETRY_BACKOFF,
            timeout=deadline - time.monotonic(),
            should_retry=should_retry,
        )

    def _ensure_pool(self, deadline: float) -> ActorPool:
        """Return a healthy pool on the current workers, distributing the rows if there is none."""
        if not self._pool_lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise ClusterError("The rows were not distributed to the Dask workers in time.")
        try:
            workers = self._cluster.list_workers(deadline)
            pool = self._pool
            if pool is None or not pool.is_healthy or workers != pool.workers:
                self._pool = pool = None  # Free the old rows before the new ones are sent.
                self._pool = pool = self._create_pool(workers, deadline)
            return pool
        finally:
            self._pool_lock.release()

    def _create_pool(self, workers: list[str], deadline: float) -> ActorPool:
        pool = self._cluster.create_pool(workers, self._table.task.to_canonical_json(), deadline)

        def send_chunks(worker_chunks: list[ParquetChunks]) -> None:
            pool.call_each(ShardActor.add_chunks, deadline, [[chunks] for chunks in worker_chunks])

        def collect_features(names: Sequence[str]) -> Iterator[PartitionFeatures]:
            while any(results := pool.call_all(ShardActor.pop_features, deadline, names)):
                yield from filter(None, results)

        split = self._table.distribute(len(workers), send_chunks, collect_features)
        pool.call_all(ShardActor.prepare_rows, deadline, np.packbits(split.is_training).tobytes())
        self.time_label_fingerprints = split.time_label_fingerprints
        self.training_labels = split.training_labels
        return pool


class Sharded:
    """Adds the workers' partial sums for `federation`, and records the totals for a replay."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._replay_log: list[tuple[bytes, list[Int64Array]]] = []  # Input hashes and totals.
        self._sum_count = 0
        self._total_bytes = 0

    def try_rewind(self) -> bool:
        """Restart at the first sum, and return whether the log still holds all earlier totals."""
        self._sum_count = 0
        return self._total_bytes <= MAX_REPLAY_BYTES

    def sum(self, requests: Sequence[SumRequest]) -> list[Int64Array]:
        """Return the totals over all banks for the workers' `requests`, and then any winners.

        A replayed sum is answered from the log, and does not reach the other banks.

        Raises:
            FedledgerError: The requests differ from each other in shape or sensitivity, or their
                sum differs from the one in the log.
            ConflictError: The values are not a sum over rows, so they cannot be added over shards.
        """
        first = requests[0]
        if any(_get_layout(request) != _get_layout(first) for request in requests):
            raise _create_divergence_error()
        sensitivities = [sensitivity for _, sensitivity in first.summands]
        if not all(sensitivity.low for sensitivity in sensitivities):
            raise ConflictError(
                "A training step sends values that are not a sum over rows, so it cannot be "
                "sharded."
            )
        # This wraps around as the sum in one process would. The federation checks the range.
        bank_sums = [
            np.add.reduce(parts, dtype=np.int64)
            for parts in zip(*map(_list_arrays, requests), strict=True)
        ]
        digest = blake3(b"".join(array.tobytes() for array in bank_sums)).digest()
        self._sum_count += 1
        if self._sum_count <= len(self._replay_log):
            logged_digest, totals = self._replay_log[self._sum_count - 1]
            if logged_digest != digest:
                raise _create_divergence_error()
            return totals
        summands = list(zip(bank_sums, sensitivities, strict=False))
        if first.candidates:
            candidates = replace(first.candidates, values=bank_sums[-1])
            winners, totals = self._federation.select(candidates, summands)
            totals = [*totals, winners]
        else:
            totals = [self._federation.sum(*summands[0])]
        self._total_bytes += sum(array.nbytes for array in totals)
        if self._total_bytes <= MAX_REPLAY_BYTES:
            self._replay_log.append((digest, [array.copy() for array in totals]))
        else:
            self._replay_log.clear()
        return totals


def _list_arrays(request: SumRequest) -> list[Int64Array]:
    arrays = [values for values, _ in request.summands]
    return [*arrays, request.candidates.values] if request.candidates else arrays


def _get_layout(request: SumRequest) -> list[object]:
    """Return what must be equal in all workers' requests."""
    shapes = [array.shape for array in _list_arrays(request)]
    return [*shapes, *(sensitivity for _, sensitivity in request.summands)]


def _create_divergence_error() -> FedledgerError:
    return FedledgerError(
        "The Dask workers did not all compute the same steps.",
        "Install the same release of Fedledger and its libraries on each.",
    )
