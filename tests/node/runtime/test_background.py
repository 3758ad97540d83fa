import logging
import threading
from contextlib import closing

from fedledger_node.runtime.background import BackgroundThreads, RetryQueue
from fedledger_registry.errors import UnavailableError
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS, wait_until


def run_failing_task(errors, **options):
    """Run a periodic task that raises each of `errors` in turn, or returns for a None.

    Returns the task's `last_error` after each call.
    """
    remaining_errors = iter(errors)
    last_errors = []
    has_task = threading.Event()
    finished = threading.Event()

    def raise_next_error():
        has_task.wait()
        last_errors.append(task.last_error)
        if len(last_errors) > len(errors):
            finished.set()
            threads.stopping.wait()
        elif error := next(remaining_errors):
            raise error

    threads = BackgroundThreads()
    task = threads.run_periodically(
        "failing", raise_next_error, interval=0, error_interval=0, **options
    )
    has_task.set()
    wait_until(finished.is_set)
    threads.close(DEFAULT_TIMEOUT_SECONDS)
    return last_errors[1:]


def test_close_interrupts_and_joins_threads(caplog):
    threads = BackgroundThreads()
    interrupted = threading.Event()
    workers = []

    def wait_for(event):
        workers.append(threading.current_thread())
        event.wait()

    threads.start("waits for stopping", lambda: wait_for(threads.stopping))
    threads.start("waits for interrupt", lambda: wait_for(interrupted))
    threads.run_periodically(
        "periodic",
        lambda: workers.append(threading.current_thread()),
        interval=3600,
        error_interval=3600,
    )
    wait_until(lambda: len(workers) == 3)
    assert all(worker.is_alive() for worker in workers)

    threads.close(DEFAULT_TIMEOUT_SECONDS, interrupt=interrupted.set)
    assert [worker.is_alive() for worker in workers] == [False] * 3
    assert caplog.messages == []


def test_no_thread_starts_after_close():
    threads = BackgroundThreads()
    threads.close()
    called = threading.Event()
    threads.start("late", called.set)
    threads.close(DEFAULT_TIMEOUT_SECONDS)
    assert not called.is_set()


def test_close_names_thread_that_does_not_stop(caplog):
    threads = BackgroundThreads()
    released = threading.Event()
    threads.start("blocked", released.wait)
    threads.close(timeout=0)
    released.set()
    threads.close(DEFAULT_TIMEOUT_SECONDS)
    assert caplog.messages == ["The thread 'blocked' did not stop within 0 s."]


def test_periodic_task_is_retried_and_repeated_error_is_logged_once(caplog):
    offline = UnavailableError("Offline.")
    last_errors = run_failing_task([offline, offline, offline, None, offline, ValueError("Bug.")])
    assert last_errors == ["Offline.", "Offline.", "Offline.", None, "Offline.", "Bug."]
    assert caplog.messages == ["Offline.", "Offline.", "Bug."]
    assert [bool(record.exc_info) for record in caplog.records] == [False, False, True]


def test_periodic_task_can_log_only_unexpected_errors(caplog):
    errors = [UnavailableError("Offline."), ValueError("Bug.")]
    assert run_failing_task(errors, log_expected_errors=False) == ["Offline.", "Bug."]
    assert caplog.messages == ["Bug."]


def test_periodic_task_waits_for_error_interval_after_error():
    call_count = 0

    def fail_first_call():
        nonlocal call_count
        call_count += 1
        if call_count == 1:
            raise UnavailableError("Offline.")

    with closing(BackgroundThreads()) as threads:
        threads.run_periodically("failing", fail_first_call, interval=3600, error_interval=0)
        wait_until(lambda: call_count > 1)
    assert call_count == 2


def test_retry_queue_processes_by_priority_and_drops_no_item():
    processed = []
    queue = RetryQueue("The item", processed.append)
    for index in range(5):
        queue.add(index, priority=index)
    queue.process_due(time_limit=0)
    queue.add("new", priority=9)
    queue.add("not due", delay=3600, priority=10)
    queue.process_due(time_limit=0)
    assert processed == [4, "new"]
    queue.process_due()
    assert processed == [4, "new", 3, 2, 1, 0]


def test_retry_queue_retries_failed_item_after_other_items(caplog):
    failure_count = 2
    caplog.set_level(logging.INFO, "fedledger_node")
    attempts = []

    def process(key):
        attempts.append(key)
        if key == "failing" and attempts.count(key) <= failure_count:
            raise UnavailableError("Offline.")

    def is_retried():
        queue.process_due()
        return attempts.count("failing") > failure_count

    queue = RetryQueue("The item", process)
    queue.add("failing", priority=1)
    queue.add("other")
    wait_until(is_retried)
    assert attempts == ["failing", "other", *["failing"] * failure_count]
    assert caplog.messages == ["The item failing will be retried: Offline."] * failure_count
