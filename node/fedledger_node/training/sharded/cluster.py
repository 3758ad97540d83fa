"""The node's connection to Dask. The scheduler assigns actors, and calls go directly to workers.

Every `deadline` here is a value of `time.monotonic`.
"""

import asyncio
import concurrent.futures
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Concatenate, Protocol

from fedledger_node.training.sharded.errors import ClusterError, WorkerFailure
from fedledger_node.training.sharded.worker import ShardActor
from fedledger_registry.errors import ConflictError, build_missing_extra_error

try:
    import distributed
except ImportError:
    raise build_missing_extra_error("dask", "Training on a cluster needs Dask.") from None

CONNECT_TIMEOUT_SECONDS = 10.0
_CLOSE_TIMEOUT_SECONDS = 2
_POLL_INTERVAL_SECONDS = 0.2
_dask: Any = distributed  # Most of the library has no type annotations.

type _ActorMethod[Result] = Callable[
    Concatenate[ShardActor, ...], Coroutine[Any, Any, Result | WorkerFailure]
]


class SchedulerEndpoint(Protocol):
    """The connection settings that a `DaskCluster` needs."""

    @property
    def address(self) -> str:
        """The scheduler's `tcp://` or `tls://` address."""

    @property
    def ca(self) -> Path | None:
        """The CA certificate of the cluster, or None without TLS."""

    @property
    def certificate(self) -> Path | None:
        """The node's client certificate."""

    @property
    def key(self) -> Path | None:
        """The private key of `certificate`."""

    def check_address_is_secure(self, address: str) -> None:
        """Raise `InvalidInputError` if rows must not be sent to the worker at `address`."""


class DaskCluster:
    """A client of `scheduler` that connects on first use, and again after a lost connection."""

    def __init__(self, scheduler: SchedulerEndpoint) -> None:
        self._scheduler = scheduler
        self._connect_lock = asyncio.Lock()
        self._client: Any = None
        # Dask's blocking calls never return if the scheduler hangs, so the client is asynchronous
        # and has its own event loop.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="dask", daemon=True)
        self._thread.start()

    def list_workers(self, deadline: float) -> list[str]:
        """Return the sorted addresses of the workers, waiting until `deadline` at most.

        Raises:
            ClusterError: The scheduler is unreachable, or has no workers.
            InvalidInputError: A worker is beyond loopback and has no TLS.
        """
        subject = f"The Dask scheduler at {self._scheduler.address}"
        future = asyncio.run_coroutine_threadsafe(self._fetch_workers(), self._loop)
        try:
            workers = future.result(min(deadline - time.monotonic(), 2 * CONNECT_TIMEOUT_SECONDS))
        except OSError, RuntimeError, concurrent.futures.CancelledError:
            future.cancel()
            tls_hint = ", and that the certificates are valid" if self._scheduler.ca else ""
            raise ClusterError(
                f"{subject} cannot be reached.", f"Check that it is running{tls_hint}."
            ) from None
        if not workers:
            raise ClusterError(f"{subject} has no workers.", "Start at least one worker.")
        for address in workers:
            self._scheduler.check_address_is_secure(address)
        return workers

    def create_pool(self, workers: list[str], task_json: bytes, deadline: float) -> ActorPool:
        """Start an actor for the task `task_json` on each of the `workers`, until `deadline`.

        Raises:
            ClusterError: A worker or the scheduler was lost, or did not respond in time.
            ConflictError: A worker runs another release of Fedledger.
        """
        pool = ActorPool(self._client, workers, task_json, deadline)
        node_version = version("fedledger")
        worker_versions = pool.call_all(ShardActor.get_version, deadline)
        for worker, worker_version in zip(workers, worker_versions, strict=True):
            if worker_version != node_version:
                raise ConflictError(
                    f"The Dask worker at {worker} runs Fedledger {worker_version}, and this node "
                    f"runs {node_version}.",
                    "Install the same release on both.",
                )
        return pool

    def close(self) -> None:
        """Disconnect from the scheduler, and join the event loop's thread."""
        if self._client:
            future = asyncio.run_coroutine_threadsafe(_close_client(self._client), self._loop)
            concurrent.futures.wait([future], _CLOSE_TIMEOUT_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _fetch_workers(self) -> list[str]:
        async with self._connect_lock:
            if self._client is None or self._client.status != "running":
                await self._connect()
        return sorted(await self._client.scheduler.ncores())

    async def _connect(self) -> None:
        scheduler = self._scheduler
        security = None
        if scheduler.ca:
            security = _dask.Security(
                require_encryption=True,
                tls_ca_file=str(scheduler.ca),
                tls_client_cert=str(scheduler.certificate),
                tls_client_key=scheduler.key and str(scheduler.key),
            )
        if self._client:
            await _close_client(self._client)
        self._client = _dask.Client(
            scheduler.address,
            asynchronous=True,
            timeout=CONNECT_TIMEOUT_SECONDS,
            security=security,
            set_as_default=False,
            direct_to_workers=True,
        )
        await self._client


async def _close_client(client: Any) -> None:
    with suppress(OSError):  # `TimeoutError` is an `OSError`.
        await asyncio.wait_for(client.close(), _CLOSE_TIMEOUT_SECONDS)


async def _release_actors(client: Any, futures: list[Any]) -> None:
    if client.status == "running":
        with suppress(OSError):
            await client.cancel(futures)


class ActorPool:
    """One `ShardActor` on each worker. Finalizing the pool deletes the actors and their rows.

    Attributes:
        workers: The addresses of the workers, in the order of the results of each call.
    """

    def __init__(self, client: Any, workers: list[str], task_json: bytes, deadline: float) -> None:
        self._client = client
        self.workers = workers
        self._futures: list[Any] = []
        # Dask's handles are in reference cycles, which would keep the rows until a full collection.
        weakref.finalize(self, client.loop.add_callback, _release_actors, client, self._futures)

        async def start_actors() -> list[Any]:
            self._futures += [
                client.submit(ShardActor, task_json, actor=True, workers=[worker])
                for worker in workers
            ]
            with client.as_current():
                return [await future for future in self._futures]

        async def start_unless_worker_leaves() -> list[Any]:
            # If a worker leaves before its actor starts, Dask waits for it instead of failing.
            starting = asyncio.ensure_future(start_actors())
            try:
                while not (await asyncio.wait([starting], timeout=1))[0]:
                    if not set(workers) <= set(await client.scheduler.ncores()):
                        raise OSError
                return starting.result()
            finally:
                starting.cancel()

        self._actors = _run_until_deadline(client, start_unless_worker_leaves, deadline)

    @property
    def is_healthy(self) -> bool:
        """Whether the scheduler still knows every actor."""
        return all(future.status == "finished" for future in self._futures)

    def call_all[Result](
        self, method: _ActorMethod[Result], deadline: float, *arguments: object
    ) -> list[Result]:
        """Call `method` with the same `arguments` on every actor, as `call_each` does."""
        return self.call_each(method, deadline, [arguments] * len(self.workers))

    def call_each[Result](
        self, method: _ActorMethod[Result], deadline: float, arguments: Sequence[Sequence[object]]
    ) -> list[Result]:
        """Call a method on every actor concurrently.

        Args:
            method: A method of `ShardActor`.
            deadline: The time at which to stop waiting.
            arguments: The positional arguments for each actor.

        Returns:
            The result of each actor.

        Raises:
            ClusterError: A worker or the scheduler was lost, or did not respond in time.
            FedledgerError: An actor returned a `WorkerFailure`.
        """

        async def collect_results() -> list[Any]:
            return [await future for future in self._submit(method, arguments)]

        results = _run_until_deadline(
            self._client, collect_results, deadline, lambda: self.is_healthy
        )
        for result in results:
            if isinstance(result, WorkerFailure):
                raise result.to_exception()
        return results

    def notify_all(self, method: _ActorMethod[None], *arguments: object) -> None:
        """Call `method` with `arguments` on every actor without waiting, unless one was lost."""
        if self.is_healthy:
            with suppress(RuntimeError):
                self._submit(method, [arguments] * len(self.workers))

    def _submit(self, method: _ActorMethod[Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        with self._client.as_current():
            return [
                getattr(actor, method.__name__)(*actor_arguments)
                for actor, actor_arguments in zip(self._actors, arguments, strict=True)
            ]


def _run_until_deadline[Result](
    client: Any,
    operation: Callable[[], Coroutine[Any, Any, Result]],
    deadline: float,
    is_healthy: Callable[[], bool] = lambda: True,
) -> Result:
    """Run `operation` on the event loop of `client`, and raise `ClusterError` if it cannot finish.

    The function polls, because Dask's own waits can continue after a worker or the scheduler died.
    """
    lost_error = ClusterError(
        "A Dask worker or the scheduler was lost.", "Check the cluster's logs."
    )
    if client.status != "running":
        raise lost_error
    future = asyncio.run_coroutine_threadsafe(operation(), client.loop.asyncio_loop)
    try:
        while not concurrent.futures.wait([future], _POLL_INTERVAL_SECONDS).done:
            if client.status != "running" or not is_healthy():
                raise lost_error
            if time.monotonic() > deadline:
                raise ClusterError("The Dask cluster did not respond in time.", "Check its load.")
        return future.result()
    except ClusterError:
        raise
    except (OSError, RuntimeError, concurrent.futures.CancelledError) as error:
        raise lost_error from error
    except Exception as error:
        raise ClusterError(
            f"The Dask cluster failed with {type(error).__name__}.",
            "Install this release of Fedledger on the scheduler and on every worker.",
        ) from error
    finally:
        future.cancel()
