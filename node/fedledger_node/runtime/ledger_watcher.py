"""Following the ledger in the background, and reading what was appended to it."""

import bisect
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from fedledger_node.runtime.background import BackgroundThreads, PeriodicTask
from fedledger_registry.errors import FedledgerError, UnavailableError
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.replay.entries import Version
from fedledger_registry.replay.state import State
from fedledger_registry.statements.signed import LedgerRecord

SCANNED_VERSIONS_PER_SECOND = 50
_POLL_SECONDS = 1.0


class LedgerWatcher:
    """Passes each new ledger state to listeners, and reports whether the chain is reachable."""

    def __init__(self, ledger: Ledger, threads: BackgroundThreads) -> None:
        self._ledger = ledger
        self._threads = threads
        self._tasks: list[PeriodicTask] = []

    @property
    def last_error(self) -> str | None:
        """Why the first listener cannot follow the ledger now, or None if it can."""
        return self._tasks[0].last_error if self._tasks else None

    def add_listener(self, name: str, listener: Callable[[State], None]) -> None:
        """Call `listener` with each new state, and with the unchanged state once a second.

        Each listener has its own thread, called `name`, so a slow hub, signer or trial delays no
        other listener. Only the first listener's thread logs that the chain is unreachable.
        """

        def notify_and_wait() -> None:
            state = self._ledger.state
            listener(state)
            if not self._threads.stopping.is_set():
                self._ledger.follow(state, _POLL_SECONDS)

        task = self._threads.run_periodically(
            name,
            notify_and_wait,
            interval=0,
            error_interval=_POLL_SECONDS,
            log_expected_errors=not self._tasks,
        )
        self._tasks.append(task)

    def fetch_latest_state(self) -> State:
        """Return the chain's current state or, while the chain is unreachable, the last one seen.

        Raises:
            UnavailableError: The chain is unreachable and no state has been seen, so the only
                available state is an empty one.
        """
        try:
            if self.last_error is None or not self._ledger.state.records:
                return self._ledger.sync()
        except UnavailableError:
            if not self._ledger.state.records:
                raise
        return self._ledger.state

    def try_sync(self) -> None:
        """Fetch new statements if the chain is reachable, and ignore any failure."""
        if not self.last_error:
            with suppress(FedledgerError):
                self._ledger.sync()


@dataclass(frozen=True)
class LedgerCursor:
    """A position on the ledger. Reading from it takes time proportional to the new entries."""

    statement_count: int = 0
    version_count: int = 0

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Return the position at the end of `state`."""
        return cls(len(state.records), len(state.versions))

    def list_new_records(self, state: State, min_block_time: int = 0) -> list[LedgerRecord]:
        """Return the records of `state` after this position, from `min_block_time` on."""
        start = bisect.bisect_left(
            state.records, min_block_time, self.statement_count, key=lambda record: record.time
        )
        return state.records[start:]

    def list_new_versions(self, state: State) -> list[Version]:
        """Return the versions of `state` after this position."""
        indices = range(self.version_count, len(state.versions))
        return [state.versions.get_value_at(index) for index in indices]


class VersionScanner:
    """Visits every version at a rate that is independent of their count. It is not thread-safe."""

    def __init__(self) -> None:
        self._seen_count: int | None = None
        self._remaining_count = 0
        """The number of oldest versions that the scan has not returned yet."""
        self._next_batch_time = 0.0

    def restart(self) -> None:
        """Make the following calls of `take_due_versions` return all versions again."""
        self._seen_count = None

    def take_due_versions(self, state: State) -> list[Version]:
        """Return the versions that are new in `state`, and the next batch of older ones.

        A scan starts with the champions, and continues from the newest version to the oldest.
        """
        if not state.records:  # The ledger has not been read yet.
            return []
        if self._seen_count is None:
            models = [model for model in state.models.values() if model.champion]
            due = [state.get_version(model.name, model.champion or 0) for model in models]
            self._remaining_count = len(state.versions)
            self._next_batch_time = 0.0
        else:
            due = LedgerCursor(version_count=self._seen_count).list_new_versions(state)
        self._seen_count = len(state.versions)
        if self._remaining_count and time.monotonic() >= self._next_batch_time:
            indices = range(self._remaining_count - 1, -1, -1)[:SCANNED_VERSIONS_PER_SECOND]
            due += map(state.versions.get_value_at, indices)
            self._remaining_count = indices[-1]
            self._next_batch_time = time.monotonic() + 1
        return due
