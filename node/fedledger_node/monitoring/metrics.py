"""The Prometheus metrics that are read from the node's state during a scrape."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedledger_node.monitoring.clock import ClockMonitor
from fedledger_node.monitoring.readiness import ReadinessCheck
from fedledger_node.monitoring.requests import RequestMetrics
from fedledger_node.monitoring.service import MonitoringService
from fedledger_node.runtime.background import BackgroundThreads
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.schemas.monitoring import Drift
from fedledger_node.schemas.scoring import AlertDecision
from fedledger_node.schemas.serving import WAITING_REASONS
from fedledger_node.serving.deployment import DeploymentCache
from fedledger_node.serving.selection import VersionSelector
from fedledger_node.serving.served import LoadedModel
from fedledger_node.storage.scoring_tables import DecisionRepository
from fedledger_registry.errors import FedledgerError, NotFoundError, UnavailableError
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.replay.entries import RoundStatus

_DRIFT_INTERVAL_SECONDS = 300
_DRIFT_WINDOW_DAYS = 1
_logger = logging.getLogger(__name__)


class NodeMetrics(Collector):
    """The node's Prometheus registry and its collector.

    Attributes:
        requests: The metrics that `RequestTimingMiddleware` updates.
    """

    def __init__(
        self,
        ledger: Ledger,
        watcher: LedgerWatcher,
        selector: VersionSelector,
        deployments: DeploymentCache,
        monitoring: MonitoringService,
        decisions: DecisionRepository,
        readiness: ReadinessCheck,
        clock: ClockMonitor,
        threads: BackgroundThreads,
        is_round_running: Callable[[], bool],
    ) -> None:
        """Drift is computed in `threads`, but not while `is_round_running` returns True."""
        self._ledger = ledger
        self._watcher = watcher
        self._selector = selector
        self._deployments = deployments
        self._monitoring = monitoring
        self._decisions = decisions
        self._readiness = readiness
        self._clock = clock
        self._threads = threads
        self._is_round_running = is_round_running
        self._lock = threading.Lock()
        self._registry = CollectorRegistry()
        self.requests = RequestMetrics(self._registry)
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        self._last_counted_id = decisions.find_last_id()
        self._decision_counts = Counter[tuple[str, str, str]]()
        self._future_dated_counts = Counter[tuple[str]]()
        self._drifts: list[Drift] = []
        self._drift_models: set[str] = set()
        self._next_drift_time = 0.0
        """The monotonic time of the next drift update. It is infinite while one is running."""

    def render_text(self) -> bytes:
        """Return all metrics in Prometheus's text format, and start a drift update if it is due."""
        with self._lock:
            models = set(self._deployments.list_active_models())
            models &= set(self._selector.list_served_models())
            have_models_changed = models != self._drift_models and self._next_drift_time != math.inf
            is_due = have_models_changed or time.monotonic() >= self._next_drift_time
            if is_due and not self._is_round_running():
                self._next_drift_time = math.inf
                self._drift_models = models
                # A scrape must not wait for a data set to be read.
                self._threads.start("drift", self._update_drift)
            return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are read from the node's state."""
        is_ready = {(): not self._readiness.find_failure()}
        yield _build_gauge("fedledger_ready", "Whether a payment would be answered.", [], is_ready)
        yield _build_gauge(
            "fedledger_clock_offset_seconds",
            "How far the node's clock is ahead of the consortium's.",
            [],
            {(): self._clock.get_offset()},
        )
        served = {}
        for model in self._selector.list_served_models():
            with suppress(NotFoundError):
                served[model] = self._selector.get_served(model)
        yield from self._collect_decisions(served)
        yield from self._collect_serving(served)
        yield from self._collect_ledger()
        yield from self._collect_drift(served)

    def _collect_decisions(self, served: dict[str, LoadedModel]) -> Iterator[Metric]:
        timestamp_models = set()
        for model, loaded in served.items():
            for decision in get_args(AlertDecision):
                self._decision_counts[model, str(loaded.version.number), decision] += 0
            self._future_dated_counts[model,] += 0
            task = loaded.model.pipeline.task
            if task.columns.get(task.time or "") == "timestamp":
                timestamp_models.add(model)
        # On a full disk, the counts stay as they are and catch up once the journal is flushed.
        with suppress(UnavailableError):
            for row in self._decisions.count_by_version(self._last_counted_id):
                labels = row.model, str(row.version), row.decision
                self._decision_counts[labels] += row.decision_count
                if row.model in timestamp_models:
                    self._future_dated_counts[row.model,] += row.future_dated_count
                self._last_counted_id = max(self._last_counted_id, row.last_id)
        yield _build_counter(
            "fedledger_decisions",
            "Scored transactions.",
            ["model", "version", "decision"],
            self._decision_counts,
        )
        yield _build_counter(
            "fedledger_future_dated_transactions",
            "Scored transactions that were dated more than a day ahead of the node's clock.",
            ["model"],
            self._future_dated_counts,
        )

    def _collect_serving(self, served: dict[str, LoadedModel]) -> Iterator[Metric]:
        numbers = {(model,): loaded.version.number for model, loaded in served.items()}
        yield _build_gauge("fedledger_served_version", "The served version.", ["model"], numbers)
        statuses = self._selector.list_statuses()
        waiting_counts = {
            (status.model, reason): sum(waiting.reason == reason for waiting in status.waiting)
            for status in statuses
            for reason in WAITING_REASONS
        }
        yield _build_gauge(
            "fedledger_waiting_versions",
            "Versions that would take over if they passed a check.",
            ["model", "reason"],
            waiting_counts,
        )
        yield _build_gauge(
            "fedledger_waiting_swaps",
            "Models of which a version waits to take over.",
            [],
            {(): sum(bool(status.waiting) for status in statuses)},
        )
        yield _build_gauge(
            "fedledger_served_version_revoked",
            "Whether the served version is revoked, and no other can replace it.",
            ["model"],
            {(status.model,): status.revoked for status in statuses},
        )

    def _collect_ledger(self) -> Iterator[Metric]:
        state = self._ledger.state
        now = self._ledger.get_time()
        counts = Counter(round_.get_status(now) for round_ in state.list_open_rounds(now))
        counts[RoundStatus.PUBLISHED] = state.published_round_count
        counts[RoundStatus.ABORTED] = len(state.rounds) - counts.total()
        rounds = {(str(status),): counts[status] for status in RoundStatus}
        yield _build_gauge("fedledger_rounds", "Rounds on the ledger.", ["status"], rounds)
        is_up = {(): not self._watcher.last_error}
        yield _build_gauge("fedledger_ledger_up", "Whether the ledger can be read.", [], is_up)
        count = {(): len(state.records)}
        yield _build_gauge("fedledger_ledger_statements", "Verified statements.", [], count)

    def _collect_drift(self, served: dict[str, LoadedModel]) -> Iterator[Metric]:
        drifts = [drift for drift in self._drifts if drift.model in served]
        score_psi = {
            (drift.model,): drift.score.psi
            for drift in drifts
            if drift.score and drift.score.level != "too_few"
        }
        feature_psi = {
            (drift.model, feature.name): feature.psi
            for drift in drifts
            for feature in drift.features
            if feature.level != "too_few"
        }
        description = "Population stability index."
        yield _build_gauge("fedledger_score_drift", description, ["model"], score_psi)
        yield _build_gauge(
            "fedledger_feature_drift", description, ["model", "feature"], feature_psi
        )

    def _update_drift(self) -> None:
        drifts = []
        try:
            for model in self._drift_models:
                try:
                    drifts.append(self._monitoring.compute_drift(model, _DRIFT_WINDOW_DAYS))
                except FedledgerError as error:
                    _logger.warning("The drift of %r is unknown. %s", model, error)
        finally:
            self._drifts = drifts
            self._next_drift_time = time.monotonic() + (_DRIFT_INTERVAL_SECONDS if drifts else 0)


def _build_gauge(
    name: str, description: str, label_names: list[str], samples: Mapping[Any, float]
) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=label_names)
    for labels, value in samples.items():
        gauge.add_metric(labels, value)
    return gauge


def _build_counter(
    name: str, description: str, label_names: list[str], samples: Mapping[Any, int]
) -> Metric:
    counter = CounterMetricFamily(name, description, labels=label_names)
    for labels, value in samples.items():
        counter.add_metric(labels, value)
    return counter
