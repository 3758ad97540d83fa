"""A fixed-window rate limiter."""

import math
import threading
import time
from collections import OrderedDict
from typing import Self

from starlette.requests import HTTPConnection

from fedledger_registry.errors import RateLimitError

_MAX_KEYS = 100_000


class RateLimiter:
    """A thread-safe limit on the attempts per key, in a window that starts at the key's first.

    An attempt is counted before it is made, so concurrent attempts cannot exceed the limit. While
    `_MAX_KEYS` windows are open, new keys are rejected, which bounds memory and evicts no count.
    """

    def __init__(
        self,
        max_attempts: int,
        window_seconds: float,
        cause: str = "There were too many failed sign-ins.",
    ) -> None:
        """Allow `max_attempts` per key in `window_seconds`. `cause` is the error's message."""
        self._max_attempts = max_attempts
        self._window_seconds = window_seconds
        self._cause = cause
        self._windows: OrderedDict[str, tuple[float, int]] = OrderedDict()
        """The end time and attempt count of each key's window, oldest first."""
        self._lock = threading.Lock()

    @classmethod
    def per_minute(cls, max_attempts: int, description: str) -> Self:
        """Allow `max_attempts` per minute of `description`, such as "requests from one member"."""
        cause = f"This is over the limit of {max_attempts:,} {description} in a minute."
        return cls(max_attempts, 60, cause)

    def consume(self, key: str) -> None:
        """Count one attempt for `key`.

        Raises:
            RateLimitError: `key` has no attempts left in its window.
        """
        with self._lock:
            now = time.monotonic()
            windows = self._windows
            while windows and next(iter(windows.values()))[0] <= now:
                windows.popitem(last=False)
            ends_at, count = windows.get(key, (now + self._window_seconds, 0))
            if count >= self._max_attempts or (key not in windows and len(windows) >= _MAX_KEYS):
                remedy = f"Try again in {math.ceil(ends_at - now)} seconds."
                raise RateLimitError(self._cause, remedy)
            windows[key] = ends_at, count + 1

    def refund(self, key: str) -> None:
        """Undo one attempt of `key`, for example after a successful sign-in."""
        with self._lock:
            ends_at, count = self._windows.get(key, (0.0, 0))
            if count:
                self._windows[key] = ends_at, count - 1


def get_client_address(connection: HTTPConnection) -> str:
    """Return the IP address of the client, which is the rate-limit key of an anonymous caller."""
    return connection.client.host if connection.client else ""
