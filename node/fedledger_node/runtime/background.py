"""Background threads, periodic tasks and queued retries."""

import logging
import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from fedledger_registry.errors import FedledgerError
from fedledger_registry.retry import Backoff

JOIN_TIMEOUT_SECONDS = 3.0
_QUEUE_BACKOFF = Backoff(initial_delay=0.25, max_delay=60.0)
_logger = logging.getLogger(__name__)


@dataclass
class PeriodicTask:
    """The status of a function that `BackgroundThreads.run_periodically` calls."""

    last_error: str | None = None
    """The message of the last call's exception, or None if that call succeeded."""


class BackgroundThreads:
    """Starts threads, and joins them on `close`.

    Attributes:
        stopping: Set by `close`. A long-running function checks it or waits on it.
    """

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def start(self, name: str, function: Callable[[], None]) -> None:
        """Call `function` once in a new thread called `name`. After `close`, do nothing."""
        # A daemon thread cannot keep the process alive if it outlasts the join's timeout.
        thread = threading.Thread(target=function, name=name, daemon=True)
        with self._lock:
            if not self.stopping.is_set():
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                thread.start()

    def run_periodically(
        self,
        name: str,
        function: Callable[[], None],
        *,
        interval: float,
        error_interval: float,
        log_expected_errors: bool = True,
    ) -> PeriodicTask:
        """Call `function` repeatedly in a new thread, until `close`.

        An exception is logged unless the previous call raised one with the same message.

        Args:
            name: The thread's name.
            function: The work. Its first call is immediate.
            interval: The seconds to wait after a call that returned.
            error_interval: The seconds to wait after a call that raised.
            log_expected_errors: Whether to log a `FedledgerError` too.

        Returns:
            The task's status, which the thread updates.
        """
        task = PeriodicTask()

        def run() -> None:
            while not self.stopping.is_set():
                try:
                    function()
                    task.last_error = None
                except Exception as error:
                    is_expected = isinstance(error, FedledgerError)
                    is_new = str(error) != task.last_error and not self.stopping.is_set()
                    if is_new and (log_expected_errors or not is_expected):
                        _logger.warning("%s", error, exc_info=not is_expected)
                    task.last_error = str(error)
                self.stopping.wait(interval if task.last_error is None else error_interval)

        self.start(name, run)
        return task

    def close(
        self, timeout: float = JOIN_TIMEOUT_SECONDS, interrupt: Callable[[], None] | None = None
    ) -> None:
        """Set `stopping`, and join the threads.

        A thread inside a long library call cannot be interrupted. It is named in a warning, and
        ends with the process.

        Args:
            timeout: The total seconds to wait for all threads.
            interrupt: Called before the join, to wake threads that block on something else.
        """
        with self._lock:
            self.stopping.set()
        if interrupt:
            interrupt()
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                _logger.warning("The thread %r did not stop within %g s.", thread.name, timeout)


class _ScheduledAttempt(NamedTuple):
    due_time: float
    priority: float
    failure_count: int


class RetryQueue[Key: Hashable]:
    """Work items that are retried with backoff until they succeed. It is not thread-safe.

    Unlike `retry_call`, it does not block between attempts, so a failing item delays no other.
    """

    def __init__(self, description: str, process: Callable[[Key], None]) -> None:
        """Create an empty queue.

        Args:
            description: The text that precedes an item's key in log messages.
            process: Processes the item with the given key. Any exception schedules a retry.
        """
        self._description = description
        self._process = process
        self._attempts: dict[Key, _ScheduledAttempt] = {}
        self._earliest_due_time = math.inf

    def add(self, key: Key, *, delay: float = 0.0, priority: float = 0) -> None:
        """Schedule `key` in `delay` seconds, replacing any earlier schedule for it."""
        self._schedule(key, delay, priority, failure_count=0)

    def process_due(self, time_limit: float = math.inf) -> None:
        """Process the due items by descending priority, until `time_limit` seconds have passed."""
        if (start_time := time.monotonic()) < self._earliest_due_time:
            return
        for key, attempt in sorted(self._attempts.items(), key=lambda item: -item[1].priority):
            if attempt.due_time > time.monotonic():
                continue
            del self._attempts[key]
            failure_count = attempt.failure_count + 1
            try:
                self._process(key)
            except FedledgerError as error:
                _logger.info("%s %s will be retried: %s", self._description, key, error)
                delay = _QUEUE_BACKOFF.get_delay(failure_count)
                self._schedule(key, delay, attempt.priority, failure_count)
            except Exception:
                _logger.exception("%s %s failed", self._description, key)
                self._schedule(key, _QUEUE_BACKOFF.max_delay, attempt.priority, failure_count)
            if time.monotonic() - start_time >= time_limit:
                break
        due_times = (attempt.due_time for attempt in self._attempts.values())
        self._earliest_due_time = min(due_times, default=math.inf)

    def _schedule(self, key: Key, delay: float, priority: float, failure_count: int) -> None:
        due_time = time.monotonic() + delay
        self._attempts[key] = _ScheduledAttempt(due_time, priority, failure_count)
        self._earliest_due_time = min(self._earliest_due_time, due_time)
