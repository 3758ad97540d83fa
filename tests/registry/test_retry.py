import threading
import time

import pytest

from fedledger_registry.retry import Backoff, retry_call

BACKOFF = Backoff(initial_delay=1, max_delay=5)


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """Replace the clock with one that advances only by the recorded calls of `time.sleep`."""
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(delays))
    return delays


def fail_with(*errors):
    """Return a function that raises each of `errors` in turn, and then returns "result"."""
    remaining = list(errors)

    def call():
        if remaining:
            raise remaining.pop(0)
        return "result"

    return call


def test_delays_double_up_to_the_maximum(delays):
    assert retry_call(fail_with(*[OSError] * 5), retry_on=OSError, backoff=BACKOFF) == "result"
    assert delays == [1, 2, 4, 5, 5]


def test_delay_does_not_overflow_after_many_failures():
    assert BACKOFF.get_delay(1_000_000) == 5


@pytest.mark.parametrize("error_type", [KeyError, KeyboardInterrupt])
def test_other_exception_propagates_immediately(delays, error_type):
    with pytest.raises(error_type):
        retry_call(fail_with(OSError, error_type), retry_on=OSError, backoff=BACKOFF)
    assert delays == [1]


def test_should_retry_can_end_the_retries():
    with pytest.raises(OSError, match="permanent"):
        retry_call(
            fail_with(OSError("transient"), OSError("permanent")),
            retry_on=(OSError, ValueError),
            backoff=BACKOFF,
            should_retry=lambda error: str(error) == "transient",
        )


@pytest.mark.parametrize(("timeout", "expected_delays"), [(-1, []), (0, []), (6, [1, 2])])
def test_no_attempt_starts_after_timeout_and_last_error_is_raised(delays, timeout, expected_delays):
    errors = [OSError(index) for index in range(9)]
    with pytest.raises(OSError) as raised:
        retry_call(fail_with(*errors), retry_on=OSError, backoff=BACKOFF, timeout=timeout)
    assert delays == expected_delays
    assert raised.value is errors[len(expected_delays)]


def test_cancellation_interrupts_the_delay():
    cancelled = threading.Event()
    canceller = threading.Thread(target=cancelled.set)

    def fail_and_cancel():
        canceller.start()
        raise OSError("first attempt")

    with pytest.raises(OSError, match="first attempt"):
        retry_call(
            fail_and_cancel, retry_on=OSError, backoff=Backoff(3600, 3600), cancelled=cancelled
        )
    canceller.join()
