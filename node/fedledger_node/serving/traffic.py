"""What a bank's answered payments look like, so that a version can be tested against them."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from fedledger_node.data.records import JsonRecord
from fedledger_node.data.schema import normalize_name
from fedledger_node.storage.scoring_tables import DecisionRepository
from fedledger_node.storage.serving_tables import PaymentKeyRepository

KEY_SETTLING_DAYS = 7
"""A key that some payment lacked is relied on once every payment has had it for this long."""

_SAMPLE_SIZE = 256
_MAX_KEY_COUNT = 4_000
_MAX_TEXT_LENGTH = 256


class TrafficSummary(NamedTuple):
    """The payments that one model has answered."""

    sample: list[JsonRecord]
    """Recent payments since the node's start. They are only ever held in memory."""
    present_keys: list[str] | None
    """The normalized keys that the latest payments all had, or None if no payment is recorded."""
    settled_keys: list[str]
    """Those of `present_keys` that no payment of the last `KEY_SETTLING_DAYS` lacked."""


class TrafficObserver:
    """Records the keys of one model's payments on disk, and samples their values in memory.

    Attributes:
        change_count: Increases when the keys change, and at the first payment since the start.
    """

    def __init__(self, model: str, repository: PaymentKeyRepository) -> None:
        self._model = model
        self._repository = repository
        self._lock = threading.Lock()
        self._unprocessed: dict[tuple[str, ...], JsonRecord] = {}
        """The latest payment with each tuple of keys, since the last `flush`."""
        self._sample = deque[JsonRecord](maxlen=_SAMPLE_SIZE)
        self._start_times = self._stored_start_times = repository.find(model)
        self._last_payment_time = 0.0
        self.change_count = 0

    def observe(self, transactions: Sequence[JsonRecord]) -> None:
        """Note answered `transactions`. This is on the request's path: it takes no lock."""
        for transaction in transactions:
            self._unprocessed[tuple(transaction)] = transaction

    def flush(self) -> None:
        """Process the observed payments, and store the keys if they have changed."""
        self._process_observed()
        with self._lock:
            if self._start_times is not None and self._start_times != self._stored_start_times:
                self._repository.save(self._model, self._start_times)
                self._stored_start_times = self._start_times

    def summarize(self) -> TrafficSummary:
        """Return the summary of all payments that have been observed."""
        self._process_observed()
        with self._lock:
            if self._start_times is None:
                return TrafficSummary([], None, [])
            # Days without payments are no evidence, so the period ends at the last payment.
            cutoff = max(self._last_payment_time - KEY_SETTLING_DAYS * 86_400, 0)
            if not self._sample:
                cutoff = time.time() - KEY_SETTLING_DAYS * 86_400
            settled_keys = [key for key, start in self._start_times.items() if start <= cutoff]
            return TrafficSummary(list(self._sample), list(self._start_times), settled_keys)

    def _process_observed(self) -> None:
        with self._lock:
            # `popitem` is atomic, so a payment that is observed meanwhile is not lost.
            payments = [self._unprocessed.popitem()[1] for _ in range(len(self._unprocessed))]
            if not payments:
                return
            payments = list(map(_truncate_payment, payments))
            self._last_payment_time = now = time.time()
            key_sets = [set(map(normalize_name, payment)) for payment in payments]
            previous = self._start_times
            self._start_times = {
                key: 0.0 if previous is None else previous.get(key, now)
                for key in set.intersection(*key_sets)
            }
            if self._start_times != previous or not self._sample:
                self.change_count += 1
            self._sample.extend(payments)


class TrafficMonitor:
    """The `TrafficObserver` of each model. Any thread can use it."""

    def __init__(self, keys: PaymentKeyRepository, decisions: DecisionRepository) -> None:
        self._keys = keys
        self._decisions = decisions
        self._observers: dict[str, TrafficObserver] = {}

    def get_observer(self, model: str) -> TrafficObserver:
        """Return the observer of `model`, which is created at the first call."""
        return self._observers.get(model) or self._observers.setdefault(
            model, TrafficObserver(model, self._keys)
        )

    def has_answered(self, model: str) -> bool:
        """Return whether `model` has answered a payment, even before keys were recorded."""
        has_keys = self.get_observer(model).summarize().present_keys is not None
        return has_keys or self.find_last_decision_time(model) is not None

    def find_last_decision_time(self, model: str) -> float | None:
        """Return the Unix time of the newest logged decision of `model`, or None."""
        table = self._decisions.read_table(model=model, after_id=0, limit=1, newest_first=True)
        return next(iter(table["time"]), None)

    def flush(self) -> None:
        """Flush every observer."""
        for observer in list(self._observers.values()):
            observer.flush()


def _truncate_payment(payment: JsonRecord) -> JsonRecord:
    """Return `payment` with a bounded size. A nested value stays one, since it is unreadable."""
    truncated: JsonRecord = {}
    for key, value in islice(payment.items(), _MAX_KEY_COUNT):
        if isinstance(value, str):
            truncated[key[:_MAX_TEXT_LENGTH]] = value[:_MAX_TEXT_LENGTH]
        else:
            truncated[key[:_MAX_TEXT_LENGTH]] = [] if isinstance(value, list | dict) else value
    return truncated
