"""Waiting for something that another process or thread does."""

import inspect
import time

DEFAULT_TIMEOUT_SECONDS = 120


def wait_until(condition, timeout=DEFAULT_TIMEOUT_SECONDS, description=None):
    """Poll `condition`, and return its first true result.

    After `timeout` seconds, the test fails with the last result and with `description`, which
    defaults to the condition's source code.
    """
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() >= deadline:
            raise AssertionError(
                f"Waited {timeout:g} s for {description or _describe_function(condition)}; "
                f"the last result was {result!r}."
            )
        time.sleep(0.05)
    return result


def _describe_function(function):
    try:
        return f"`{' '.join(inspect.getsource(function).split())}`"
    except OSError, TypeError:  # A built-in or a partial has no source.
        return repr(function)
