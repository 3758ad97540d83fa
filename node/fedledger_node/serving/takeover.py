"""The checks that a version passes before it replaces the served one."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum

from fedledger_node.data.coercion import resolve_record_keys
from fedledger_node.data.documents import parse_duration
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.records import RecordReader
from fedledger_node.data.schema import ColumnKind, TableSchema
from fedledger_node.datasets.service import DatasetService
from fedledger_node.features.steps.history import HistoryStep
from fedledger_node.features.task import Task
from fedledger_node.schemas.serving import WaitingReason, WaitingVersion
from fedledger_node.serving.deployment import Deployment, DeploymentCache
from fedledger_node.serving.served import LoadedModel, ServedVersions
from fedledger_node.serving.sources import DataSource, DataSources
from fedledger_node.serving.thresholds import (
    ReferenceScores,
    compute_reference_scores,
    translate_threshold,
)
from fedledger_node.serving.traffic import KEY_SETTLING_DAYS, TrafficMonitor
from fedledger_node.storage.serving_tables import ThresholdRepository
from fedledger_registry.errors import FedledgerError, InvalidInputError, NotFoundError

_MAX_HISTORY_GAP_SECONDS = 86_400
_logger = logging.getLogger(__name__)


class Waiver(IntEnum):
    """The failed checks that an approver's request overrides. No level waives a failed load."""

    NONE = 0
    UNVERIFIED = 1
    """The node cannot show that the version behaves like the served one."""
    REFUSED_PAYMENTS = 2
    """In addition, the version would refuse payments that are answered now."""


@dataclass
class Takeover:
    """The result of checking one version.

    Attributes:
        blocker: The first failed check that is not waived. The other fields are then incomplete.
        loaded: The version and its model.
        deployment: The version, ready to score. It is None if the model expects no payments.
        warnings: The descriptions of the failed checks that were waived.
    """

    blocker: WaitingVersion | None = None
    loaded: LoadedModel | None = None
    deployment: Deployment | None = None
    warnings: list[str] = field(default_factory=list)


class _CheckFailedError(FedledgerError):
    """A check failed that `waiver` or a higher level overrides."""

    def __init__(self, cause: str, remedy: str, waiver: Waiver = Waiver.UNVERIFIED) -> None:
        super().__init__(cause, remedy)
        self.waiver = waiver


class TakeoverChecker:
    """Prepares a version for service, without changing what is served or anything on disk."""

    def __init__(
        self,
        served: ServedVersions,
        deployments: DeploymentCache,
        sources: DataSources,
        datasets: DatasetService,
        traffic: TrafficMonitor,
        thresholds: ThresholdRepository,
    ) -> None:
        self._served = served
        self._deployments = deployments
        self._sources = sources
        self._datasets = datasets
        self._traffic = traffic
        self._thresholds = thresholds

    def check_version(
        self, model: str, number: int, waiver: Waiver, threshold: float | None = None
    ) -> Takeover:
        """Check version `number` of `model`. The caller holds the deployments' lock.

        Args:
            model: The model's name.
            number: The version's number.
            waiver: The failed checks that become warnings.
            threshold: The version's threshold, if an approver has chosen it.
        """
        takeover = Takeover()
        is_active = threshold is not None or model in self._deployments.list_active_models()
        current = self._served.by_model.get(model)
        if current is None:  # An unverified version is better than refusing every payment.
            waiver = max(waiver, Waiver.UNVERIFIED)

        def handle_failure(error: _CheckFailedError) -> None:
            if error.waiver > waiver:
                raise error
            takeover.warnings.append(f"Version {number}: {error.cause}")

        reason: WaitingReason = "file"
        try:
            takeover.loaded = candidate = self._served.load_version(model, number)
            if not is_active:
                return takeover
            settings = self._deployments.get_settings(model)
            if threshold is not None:
                settings = settings.model_copy(update={"threshold": threshold, "refit": False})
            reason = "history"
            source = self._sources.list_sources(candidate, settings.dataset)[0]
            reason = "payments"
            if error := self._check_payments(current, candidate, source.mapping):
                handle_failure(error)
            reason = "history"
            if current and (error := self._check_history(current, candidate, source)):
                handle_failure(error)
            deployment = self._deployments.build(candidate, settings)
            reason = "threshold"
            if threshold is None:
                try:
                    fitted = self._fit_threshold(deployment)
                    settings = settings.model_copy(update={"threshold": fitted})
                except _CheckFailedError as threshold_error:
                    handle_failure(threshold_error)
            takeover.deployment = replace(deployment, settings=settings)
        except FedledgerError as failure:
            takeover.blocker = WaitingVersion(version=number, reason=reason, detail=str(failure))
        except Exception as failure:  # Another bank's file must not block this bank's approvers.
            _logger.exception("Checking version %d of %r failed.", number, model)
            detail = f"The check failed with {type(failure).__name__}. See the node's log."
            takeover.blocker = WaitingVersion(version=number, reason=reason, detail=detail)
        return takeover

    def _check_payments(
        self, current: LoadedModel | None, candidate: LoadedModel, mapping: Mapping
    ) -> _CheckFailedError | None:
        """Return the error if `candidate` may refuse a payment that `current` answers."""
        model = candidate.version.model
        task = candidate.model.scoring_task
        old_task = current.model.scoring_task if current else TableSchema(columns={})
        summary = self._traffic.get_observer(model).summarize()
        new_columns = {
            name: kind
            for name, kind in task.columns.items()
            if old_task.columns.get(name) != kind or old_task.time != name == task.time
        }

        def format_missing(keys: list[str]) -> str:
            added = {name: task.columns[name] for name in new_columns.keys() - old_task.columns}
            return ", ".join(map(repr, _list_missing_columns(added, mapping, keys)))

        if summary.present_keys is not None and (names := format_missing(summary.present_keys)):
            return _CheckFailedError(
                f"It reads {names}, which this bank's payments lack.",
                "Add that to every payment; its value may be null.",
                Waiver.REFUSED_PAYMENTS,
            )
        reader = RecordReader(task, mapping)
        is_same_schema = all(
            getattr(task, name) == getattr(old_task, name) for name in TableSchema.model_fields
        )
        try:
            for payment in [] if is_same_schema else summary.sample:
                if not format_missing(list(payment)):  # The keys are checked separately.
                    reader.read([payment])
        except InvalidInputError as error:
            return _CheckFailedError(
                f"It cannot read one of this bank's recent payments. {error.cause}",
                "Correct the payments or the mapping.",
                Waiver.REFUSED_PAYMENTS,
            )
        if summary.present_keys is not None and (names := format_missing(summary.settled_keys)):
            return _CheckFailedError(
                f"It reads {names}, which a payment of the last {KEY_SETTLING_DAYS} days lacked.",
                "Wait until then, or accept the version once every sender includes that.",
            )
        if new_columns and not summary.sample and self._traffic.has_answered(model):
            names = ", ".join(map(repr, new_columns))
            return _CheckFailedError(
                f"No payment has arrived since the node's start to show that it can read {names}.",
                "Wait for one, or accept the version.",
            )
        return None

    def _check_history(
        self, current: LoadedModel, candidate: LoadedModel, source: DataSource
    ) -> _CheckFailedError | None:
        """Return the error if a history step of `candidate` would miss earlier transactions."""
        kept_spans = _get_history_spans(current.model.scoring_task)
        uncovered_keys = [
            key
            for key, span in _get_history_spans(candidate.model.scoring_task).items()
            if span > kept_spans.get(key, -1)
        ]
        if not uncovered_keys:
            return None
        subject = f"Its history by {', '.join(map(repr, uncovered_keys[0][0]))}"
        remedy = "Register a data set with the latest transactions, or accept the version."
        if source.transactions is None:
            return _CheckFailedError(f"{subject} has no data set to start from.", remedy)
        created = source.transactions.created
        last_time = self._traffic.find_last_decision_time(current.version.model)
        if last_time and last_time - created.timestamp() > _MAX_HISTORY_GAP_SECONDS:
            return _CheckFailedError(
                f"{subject} would lack the payments since the data set's registration on "
                f"{created:%Y-%m-%d}.",
                remedy,
            )
        return None

    def _fit_threshold(self, deployment: Deployment) -> float:
        """Return the equivalent of the current threshold for the version of `deployment`."""
        candidate = deployment.served
        model = candidate.version.model
        if (known := self._thresholds.find(model, candidate.version.number)) is not None:
            return known
        threshold = deployment.settings.threshold
        try:
            reference = self._served.by_model.get(model)
            if reference is None:  # After a stop, the threshold is that of the last version.
                last_number = next(iter(self._served.history.list_numbers(model)), 0)
                if (last_threshold := self._thresholds.find(model, last_number)) is None:
                    return threshold
                threshold = last_threshold
                reference = self._served.load_version(model, last_number)
            if reference.version.digest == candidate.version.digest:
                return threshold
            dataset = deployment.settings.dataset
            old, new = (self._score_rows(loaded, dataset) for loaded in (reference, candidate))
        except FedledgerError as error:
            raise _CheckFailedError(
                f"Its alert rate at the threshold {threshold:g} is unknown. {error.cause}",
                "Register a data set that both versions can read, or accept the version.",
            ) from None
        return translate_threshold(threshold, old, new)

    def _score_rows(self, loaded: LoadedModel, dataset: str | None) -> ReferenceScores:
        """Score the first data source that `loaded` can read, or raise `NotFoundError`."""
        for source in self._sources.list_sources(loaded, dataset):
            if source.snapshot and source.transactions:
                with suppress(InvalidInputError):
                    return compute_reference_scores(
                        self._datasets, source.snapshot, source.transactions.rows, loaded.model
                    )
        raise NotFoundError(f"No data set has the columns of version {loaded.version.number}.")


def _list_missing_columns(
    columns: dict[str, ColumnKind], mapping: Mapping, keys: list[str]
) -> list[str]:
    """Return the names among `columns` that a payment with `keys` does not provide."""
    missing_names = []
    for name, kind in sorted(columns.items()):
        try:
            resolve_record_keys(TableSchema(columns={name: kind}), mapping, keys)
        except InvalidInputError:
            missing_names.append(name)
    return missing_names


def _get_history_spans(task: Task) -> dict[tuple[tuple[str, ...], str | None, str | None], float]:
    """Return the seconds of history that `task` reads, by key columns, value column and time."""
    spans: dict[tuple[tuple[str, ...], str | None, str | None], float] = {}
    for step in task.steps:
        if isinstance(step, HistoryStep):
            key = (step.by, step.of, task.time)
            window = max(map(parse_duration, step.windows), default=0)
            spans[key] = max(spans.get(key, 0), window + parse_duration(step.delay or "0s"))
    return spans
