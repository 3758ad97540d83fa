"""Applying the serving policy: swapping versions, and reporting what is served and what waits."""

import logging
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from fedledger_node.access.audit import AuditLog, add_audit_detail
from fedledger_node.schemas.serving import ServingChange, ServingInfo, WaitingVersion
from fedledger_node.serving.deployment import FALLBACK_SOURCE_WARNING, DeploymentCache
from fedledger_node.serving.policy import Selection, ServingState, select_version
from fedledger_node.serving.served import LoadedModel, ServedVersions
from fedledger_node.serving.sources import DataSources
from fedledger_node.serving.takeover import Takeover, TakeoverChecker, Waiver
from fedledger_node.serving.traffic import TrafficMonitor
from fedledger_node.storage.serving_tables import DefaultModelRepository
from fedledger_registry.errors import InvalidInputError, NotFoundError
from fedledger_registry.replay.state import State

_RECHECK_INTERVAL_SECONDS = 60.0
_logger = logging.getLogger(__name__)


@dataclass
class SwapPlanner:
    """Checks the versions of one model for one decision, each at most once per waiver.

    Attributes:
        waivers: The waiver of each version that an approver has named.
        default_waiver: The waiver of the other versions.
        thresholds: The threshold of each version for which an approver has chosen one.
    """

    checker: TakeoverChecker
    model: str
    waivers: dict[int, Waiver] = field(default_factory=dict)
    default_waiver: Waiver = Waiver.NONE
    thresholds: dict[int, float] = field(default_factory=dict)
    _results: dict[tuple[int, Waiver], Takeover] = field(default_factory=dict)

    def check_version(self, number: int) -> Takeover:
        """Return the result of checking version `number`."""
        waiver = self.waivers.get(number, self.default_waiver)
        if (number, waiver) not in self._results:
            self._results[number, waiver] = self.checker.check_version(
                self.model, number, waiver, self.thresholds.get(number)
            )
        return self._results[number, waiver]

    def find_blocker(self, number: int) -> WaitingVersion | None:
        """Return why version `number` cannot take over, or None if it can."""
        return self.check_version(number).blocker

    def create_plan(self, state: ServingState) -> SwapPlan:
        """Return what the policy selects in `state`."""
        selection = select_version(state, self.find_blocker)
        number = selection.version
        is_reset = number in self.thresholds
        takeover = None
        if number and (number != state.served or is_reset):
            takeover = self.check_version(number)
        return SwapPlan(self.model, state, selection, takeover, is_reset)


class SwapPlan(NamedTuple):
    """A decision that has not been applied yet. `state.served` is the version served before it."""

    model: str
    state: ServingState
    selection: Selection
    takeover: Takeover | None
    """The prepared version, unless the served one continues or none is selected."""
    is_threshold_reset: bool


class _LastCheck(NamedTuple):
    vote_count: int
    change_counts: tuple[int, ...]
    time: float


class VersionSelector:
    """Keeps each model's served version in line with the policy. Any thread can use it.

    A version is prepared while its predecessor keeps scoring. The swap is then stored in one
    transaction, and only afterwards becomes visible to requests.
    """

    def __init__(
        self,
        served: ServedVersions,
        deployments: DeploymentCache,
        sources: DataSources,
        checker: TakeoverChecker,
        traffic: TrafficMonitor,
        default_model: DefaultModelRepository,
        audit: AuditLog,
    ) -> None:
        """Resume serving. Versions that wait are checked again at the first ledger update."""
        self._served = served
        self._deployments = deployments
        self._sources = sources
        self._checker = checker
        self._traffic = traffic
        self._default_repository = default_model
        self._audit = audit
        self._default_model = default_model.find()
        self._last_checks: dict[str, _LastCheck] = {}
        self._statuses: dict[str, ServingInfo] = {}
        for model in served.list_known_models():
            state = served.read_state(model)
            plan = SwapPlan(model, state, Selection(state.served, []), None, False)
            self._store_status(self._describe_selection(plan))

    def get_served(self, model: str) -> LoadedModel:
        """Return the served version of `model` without locking or I/O, or raise `NotFoundError`."""
        return self._served.get_served(model)

    def list_served_models(self) -> list[str]:
        """Return the models of which a version is served, without locking or I/O."""
        return list(self._served.by_model)

    def require_known_model(self, model: str) -> None:
        """Raise `NotFoundError` if the catalog has no version of `model`."""
        self._served.require_known_model(model)

    def get_default_model(self) -> str:
        """Return the model that scores the requests that name none, without locking or I/O.

        Raises:
            NotFoundError: No model is served.
            InvalidInputError: Several models are served, and none has been the default.
        """
        if model := self._find_default_model():
            return model
        if not (models := self.list_served_models()):
            raise NotFoundError("This node serves no model.", "Promote a version, or pin one.")
        raise InvalidInputError(
            "This node serves several models.",
            f"Set model to one of: {', '.join(sorted(models))}. "
            "Or choose one with `fedledger serving default`.",
        )

    def set_default_model(self, model: str) -> None:
        """Make `model` score the requests that name none."""
        self._default_repository.save(model)
        self._default_model = model

    def list_statuses(self) -> list[ServingInfo]:
        """Return the status of each model that is served, voted on or pinned, without any I/O."""
        return [self._complete_status(status) for _, status in sorted(self._statuses.items())]

    def describe_model(self, model: str) -> ServingInfo:
        """Return the status of `model`, or raise `NotFoundError` if it has no version."""
        self.require_known_model(model)
        status = self._statuses.get(model) or ServingInfo(
            model=model, version=None, digest=None, champion=None, pinned=None, refused=[]
        )
        return self._complete_status(status)

    def list_changes(self, model: str, limit: int) -> list[ServingChange]:
        """Return at most `limit` changes of the served version of `model`, newest first."""
        return self._served.history.list_changes(model, limit)

    def on_ledger_update(self, state: State | None) -> None:
        """Update the catalog from `state`, and select again wherever an input has changed."""
        self._served.update_catalog(state)
        errors = []
        for model in sorted({*self._statuses.copy(), *self._served.vote_counts.copy()}):
            try:
                self._reselect_if_due(model)
            except Exception as error:  # One model's failure must not delay the others' swaps.
                errors.append(error)
        if errors:
            raise errors[0]

    def refresh(self) -> None:
        """Apply the last seen ledger state now, instead of waiting for the background thread."""
        self.on_ledger_update(None)

    def create_planner(self, model: str) -> SwapPlanner:
        """Return a planner for one decision on `model`, to be used under the deployments' lock."""
        return SwapPlanner(self._checker, model)

    def describe_plan(self, plan: SwapPlan) -> ServingInfo:
        """Return the status that applying `plan` would give, with the checks that it waives."""
        status = self._complete_status(self._describe_selection(plan))
        if takeover := plan.takeover:
            changes: dict[str, object] = {"warnings": status.warnings + takeover.warnings}
            if takeover.deployment:
                changes["threshold"] = takeover.deployment.settings.threshold
            return status.model_copy(update=changes)
        return status

    def apply_plan(self, plan: SwapPlan, person: str | None) -> None:
        """Store and apply `plan`, for an approver or for the node if `person` is None.

        The caller holds the deployments' lock. Nothing changes if it raises.
        """
        model, state, selection, takeover, is_reset = plan
        history = self._served.history
        last_number = next((change.version for change in history.list_changes(model, 1)), None)
        is_swap = takeover is not None or selection.version != state.served
        deployment = takeover.deployment if takeover else None
        status = self._describe_selection(plan)
        new_default = self._find_default_to_record(model, selection.version)
        with history.open_transaction():
            self._served.save_choices(model, state)
            if new_default:
                self._default_repository.save(new_default)
            if selection.version != last_number:
                history.add(model, selection.version, person)
            if is_swap:
                self._deployments.save_swap(model, deployment, is_reset=is_reset)
        self._default_model = new_default or self._default_model
        if is_swap:
            if takeover and takeover.loaded:
                self._served.by_model[model] = takeover.loaded
            else:
                del self._served.by_model[model]
            self._deployments.publish(model, deployment)
        self._store_status(status)
        if person:
            self._last_checks.pop(model, None)
        if is_swap or person:
            self._report_decision(plan, person)

    def _find_default_model(self) -> str | None:
        if self._default_model:
            return self._default_model
        models = self.list_served_models()
        # A second model is recorded as served only after the default has been, so read that again.
        return models[0] if len(models) == 1 else self._default_model

    def _find_default_to_record(self, model: str, number: int | None) -> str | None:
        """Return the only served model if it has answered payments and will not stay so."""
        models = self.list_served_models()
        if self._default_model or len(models) != 1 or (model in models) == bool(number):
            return None
        return models[0] if self._traffic.has_answered(models[0]) else None

    def _create_check(self, model: str) -> _LastCheck:
        change_counts = (
            self._served.file_change_count,
            self._sources.change_count,
            self._traffic.get_observer(model).change_count,
            self._deployments.settings_change_count,
        )
        return _LastCheck(self._served.vote_counts[model], change_counts, time.monotonic())

    def _is_due(self, model: str) -> bool:
        last, current = self._last_checks.get(model), self._create_check(model)
        if last is None or last.vote_count != current.vote_count:
            return True
        return bool(self._statuses[model].waiting) and (
            last.change_counts != current.change_counts
            or current.time - last.time > _RECHECK_INTERVAL_SECONDS
        )

    def _reselect_if_due(self, model: str) -> None:
        if not self._is_due(model):
            return
        with self._deployments.lock:
            if self._is_due(model):
                check = self._create_check(model)
                plan = self.create_planner(model).create_plan(self._served.read_state(model))
                self.apply_plan(plan, None)
                self._last_checks[model] = check._replace(time=time.monotonic())

    def _describe_selection(self, plan: SwapPlan) -> ServingInfo:
        model, state, (number, waiting) = plan.model, plan.state, plan.selection
        warnings = []
        is_revoked = number in state.revoked or (model, number) in self._served.ignored_revocations
        remedy = "It is served until another version replaces it. Pin one, or stop serving."
        if is_revoked:
            warnings.append(f"Version {number} is revoked. {remedy}")
        elif number in state.champions.voted_out and number != state.pinned:
            warnings.append(f"Version {number} was voted out. {remedy}")
        former_champions = [
            former for former in state.champions.former if former not in state.revoked
        ]
        return ServingInfo(
            model=model,
            version=number,
            digest=self._served.get_version(model, number).digest if number else None,
            champion=state.champions.champion,
            former_champion=next(iter(former_champions), None),
            pinned=state.pinned,
            refused=sorted(state.refused),
            stopped=state.is_stopped,
            waiting=waiting,
            revoked=is_revoked,
            warnings=warnings,
        )

    def _complete_status(self, status: ServingInfo) -> ServingInfo:
        """Add the fields that can change without a selection."""
        model = status.model
        has_fallback_source = self._deployments.has_fallback_source(model, status.version)
        changes = {
            "threshold": self._deployments.get_settings(model).threshold,
            "default": model == self._find_default_model(),
            "warnings": status.warnings + [FALLBACK_SOURCE_WARNING] * has_fallback_source,
        }
        return status.model_copy(update=changes)

    def _store_status(self, status: ServingInfo) -> None:
        """Replace the status of a model, and log the problems that are new in it."""
        previous = self._statuses.get(status.model)
        self._statuses[status.model] = status
        for warning in status.warnings:
            if not previous or warning not in previous.warnings:
                _logger.error("Model %r: %s", status.model, warning)
        for waiting in status.waiting:
            if not previous or waiting not in previous.waiting:
                message = "Version %d of %r is waiting. %s"
                _logger.warning(message, waiting.version, status.model, waiting.detail)

    def _report_decision(self, plan: SwapPlan, person: str | None) -> None:
        number, previous_number = plan.selection.version, plan.state.served
        detail = f"{plan.model} is served by {format_version(number)}"
        if number:
            detail += f" at the threshold {self._deployments.get_settings(plan.model).threshold:g}"
        if number != previous_number:
            detail += f", instead of {format_version(previous_number)}"
        _logger.info("%s, as decided by %s.", detail, person or "the node")
        for warning in plan.takeover.warnings if plan.takeover else []:
            _logger.warning("Model %r: %s", plan.model, warning)
        if person:
            add_audit_detail(detail)
        else:
            self._audit.record("serve", person="the node", detail=detail)


def format_version(number: int | None) -> str:
    """Return "version N", or "no version" if `number` is None or 0."""
    return f"version {number}" if number else "no version"
