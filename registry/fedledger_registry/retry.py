"""Retrying a call with exponential backoff.

Every exchange of a round goes through `retry_call`, so a first attempt must cost almost nothing.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    """Delays, in seconds, that double from `initial_delay` up to `max_delay`."""

    initial_delay: float
    max_delay: float

    def get_delay(self, failure_count: int) -> float:
        """Return the delay that follows `failure_count` consecutive failures, counted from 1."""
        doublings = min(failure_count - 1, 64)
        return min(math.ldexp(self.initial_delay, doublings), self.max_delay)


def retry_call[Result](
    function: Callable[[], Result],
    *,
    retry_on: type[Exception] | tuple[type[Exception], ...],
    backoff: Backoff,
    timeout: float = math.inf,
    should_retry: Callable[[Exception], bool] = lambda _: True,
    cancelled: threading.Event | None = None,
) -> Result:
    """Call `function` until it returns.

    Args:
        function: The operation. It must be safe to repeat.
        retry_on: The exception types that are transient. Any other propagates at once.
        backoff: The delays between attempts.
        timeout: The seconds, from the first attempt, after which no further attempt starts.
        should_retry: Called with each transient exception. False ends the retries.
        cancelled: Setting this event interrupts the current delay and ends the retries.

    Returns:
        The result of the first attempt that does not raise.

    Raises:
        Exception: The exception of the last attempt, unchanged.
    """
    deadline = time.monotonic() + timeout
    failure_count = 0
    while True:
        try:
            return function()
        except retry_on as error:
            failure_count += 1
            delay = backoff.get_delay(failure_count)
            if not should_retry(error) or time.monotonic() + delay >= deadline:
                raise
            if cancelled is None:
                time.sleep(delay)
            elif cancelled.wait(delay):
                raise
