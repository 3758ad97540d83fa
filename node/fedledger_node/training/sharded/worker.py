"""The Dask actor that holds one shard of a bank's rows and runs the training program on it."""

import asyncio
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise

import numpy as np

from fedledger_node.data.columns import Fingerprints
from fedledger_node.features.prepare import PreparedRows
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Candidates, Sensitivity, Summand
from fedledger_node.statistics.arrays import Int64Array
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_node.training.sharded.errors import WorkerFailure
from fedledger_node.training.sharded.partitioning import (
    ParquetChunks,
    PartitionFeatures,
    PartitionStore,
    merge_partitions,
)
from fedledger_node.training.warm_up import warm_up_kernels
from fedledger_registry.errors import FedledgerError


@dataclass(frozen=True)
class SumRequest:
    """One worker's input to the next sum or selection, over the worker's own rows.

    Attributes:
        summands: The values to add. A plain sum has exactly one.
        candidates: The candidates of a selection, or None for a plain sum.
        progress: The program's latest finished and total step counts, if it has reported any.
    """

    summands: Sequence[Summand]
    candidates: Candidates | None
    progress: tuple[int, int] | None


RunEvent = SumRequest | WorkerFailure | bytes
"""The next event of a training run: a sum to compute, a failure, or the finished model file."""


class ShardActor:
    """One worker's rows and training runs, for the task whose JSON is `task_json`.

    The methods never block the worker's event loop, so several rounds can run concurrently.
    """

    def __init__(self, task_json: bytes) -> None:
        self._task = Task.model_validate_json(task_json)
        self._partitions = PartitionStore(self._task)
        self._runs: dict[str, _TrainingRun] = {}
        self._training_rows: PreparedRows
        # Dask deletes the actor when its node disconnects. A finalizer must not block the event
        # loop, so it cancels the runs without joining them. Each ends at its next sum.
        weakref.finalize(self, _cancel_runs, self._runs)

    async def get_version(self) -> str:
        """Return the release of Fedledger that is installed on this worker."""
        return version("fedledger")

    async def add_chunks(self, chunks: ParquetChunks) -> None:
        """Append each of the `chunks` to its partition."""
        self._partitions.add_chunks(chunks)

    async def pop_features(self, names: Sequence[str]) -> PartitionFeatures | WorkerFailure | None:
        """Remove one partition and return its features `names`, or None if none is left."""
        return await asyncio.to_thread(_catch_failure, lambda: self._partitions.pop_features(names))

    async def prepare_rows(self, training_bitmap: bytes) -> WorkerFailure | None:
        """Prepare all partitions, keeping the rows whose bit is set in `training_bitmap`.

        The bitmap has one bit for each row of the whole table.
        """
        return await asyncio.to_thread(_catch_failure, lambda: self._prepare_rows(training_bitmap))

    async def get_fingerprints(self) -> Fingerprints:
        """Return the fingerprints of this shard's training rows."""
        return self._training_rows.fingerprints

    async def get_fraud_fingerprints(self) -> Fingerprints:
        """Return the fingerprints of the frauds among this shard's training rows."""
        return self._training_rows.fingerprints[self._training_rows.labels]

    async def start_run(
        self, run_id: str, plan: bytes, bank_count: int, noise: float, private_seed: int
    ) -> RunEvent:
        """Start training.

        Args:
            run_id: The name of the run in later calls.
            plan: The serialized plan.
            bank_count: The number of banks in the node's federation.
            noise: The noise of the node's federation.
            private_seed: The private seed of the node's federation.

        Returns:
            The first event of the run.
        """
        run = self._runs[run_id] = _TrainingRun(bank_count, noise, private_seed)
        # The thread must not refer to `self`, which would keep the actor from being finalized.
        task = self._task
        rows = self._training_rows
        return await run.start(
            lambda: train_model(
                Plan.from_bytes(plan), task, rows, run, run.report_progress
            ).to_bytes()
        )

    async def resume_run(self, run_id: str, totals: list[Int64Array]) -> RunEvent:
        """Give the run `run_id` the `totals` of its pending sum, and return its next event."""
        return await self._runs[run_id].resume(totals)

    async def stop_run(self, run_id: str) -> None:
        """Cancel the run `run_id`, if it exists, and join its thread."""
        if run := self._runs.pop(run_id, None):
            run.cancel()
            await run.join()

    def _prepare_rows(self, training_bitmap: bytes) -> None:
        is_training = np.unpackbits(np.frombuffer(training_bitmap, np.uint8)).view(np.bool_)
        partitions = [rows.training for _, rows in self._partitions.drain_prepared(is_training)]
        offsets = np.cumsum([0, *map(len, partitions)])
        # Popping frees each partition as soon as it has been copied.
        indexed = ((np.arange(start, end), partitions.pop(0)) for start, end in pairwise(offsets))
        self._training_rows = merge_partitions(indexed, int(offsets[-1]))
        warm_up_kernels()


class _RunCancelledError(FedledgerError):
    """Unwinds the training program of a cancelled run."""


class _TrainingRun:
    """A thread that runs the training program, and the `Federation` that the program sums over.

    Each sum becomes a `SumRequest`, and blocks the thread until the node sends the totals.
    """

    def __init__(self, bank_count: int, noise: float, private_seed: int) -> None:
        self.bank_count = bank_count
        self.noise = noise
        self.private_seed = private_seed
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[RunEvent] = asyncio.Queue()
        self._totals: queue.SimpleQueue[list[Int64Array] | None] = queue.SimpleQueue()
        self._progress: tuple[int, int] | None = None
        self._thread: threading.Thread

    async def start(self, program: Callable[[], bytes]) -> RunEvent:
        self._thread = threading.Thread(
            target=lambda: self._emit_event(_catch_failure(program)), daemon=True
        )
        self._thread.start()
        return await self._events.get()

    async def resume(self, totals: list[Int64Array]) -> RunEvent:
        self._totals.put(totals)
        return await self._events.get()

    def cancel(self) -> None:
        self._totals.put(None)

    async def join(self) -> None:
        await asyncio.to_thread(self._thread.join)

    def report_progress(self, completed_steps: int, total_steps: int) -> None:
        self._progress = completed_steps, total_steps

    def sum(self, words: Int64Array, sensitivity: Sensitivity) -> Int64Array:
        return self._wait_for_totals(SumRequest([(words, sensitivity)], None, self._progress))[0]

    def select(
        self, candidates: Candidates, summands: Sequence[Summand] = ()
    ) -> tuple[Int64Array, list[Int64Array]]:
        *totals, winners = self._wait_for_totals(SumRequest(summands, candidates, self._progress))
        return winners, totals

    def _wait_for_totals(self, request: SumRequest) -> list[Int64Array]:
        self._emit_event(request)
        if (totals := self._totals.get()) is None:
            raise _RunCancelledError("The node stopped the round.")
        # Numba would compile the kernels again for a read-only or non-contiguous array.
        return [np.require(array, requirements=["C", "W"]) for array in totals]

    def _emit_event(self, event: RunEvent) -> None:
        with suppress(RuntimeError):  # The event loop is closed if the worker is shutting down.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


def _catch_failure[Result](function: Callable[[], Result]) -> Result | WorkerFailure:
    try:
        return function()
    except BaseException as error:  # A Polars panic does not derive from `Exception`.
        return WorkerFailure.from_exception(error)


def _cancel_runs(runs: dict[str, _TrainingRun]) -> None:
    for run in runs.values():
        run.cancel()
