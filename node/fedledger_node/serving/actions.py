"""An approver's changes to what the bank serves. None of them needs the chain or the hub."""

import logging
from collections.abc import Callable
from dataclasses import replace

from fedledger_node.access.audit import add_audit_detail, get_calling_person
from fedledger_node.consortium.proposers import ProposerLog
from fedledger_node.schemas.models import VoteAction
from fedledger_node.schemas.serving import ChangeOptions, ServingInfo
from fedledger_node.serving.deployment import DeploymentCache
from fedledger_node.serving.policy import (
    ServingState,
    apply_refusal,
    apply_vote,
    find_rollback_target,
)
from fedledger_node.serving.selection import (
    SwapPlan,
    SwapPlanner,
    VersionSelector,
    format_version,
)
from fedledger_node.serving.served import ServedVersions
from fedledger_node.serving.takeover import Waiver
from fedledger_registry.errors import ConflictError

type _PlanBuilder = Callable[[ServingState, SwapPlanner], SwapPlan]

_logger = logging.getLogger(__name__)


class ServingActions:
    """Plans each action, and then previews or applies the plan.

    Every method takes the `model`'s name, returns its resulting status, and can be repeated without
    a further effect. If it raises, nothing has changed. It raises `NotFoundError` for an unknown
    model or version, and `ConflictError` if the result is not the one in `options.expect`.
    """

    def __init__(
        self,
        selector: VersionSelector,
        served: ServedVersions,
        deployments: DeploymentCache,
        proposers: ProposerLog,
    ) -> None:
        self._selector = selector
        self._served = served
        self._lock = deployments.lock
        self._proposers = proposers

    def pin_version(
        self, model: str, number: int, threshold: float | None, force: bool, options: ChangeOptions
    ) -> ServingInfo:
        """Serve version `number`, at any given `threshold`, whichever version is promoted.

        Raises:
            ConflictError: The version is revoked or refused, cannot be loaded with its history, or
                would refuse the bank's payments and `force` is not set.
            ForbiddenError: The caller proposed the version, and it is not a current or former
                champion.
        """

        def build_plan(state: ServingState, planner: SwapPlanner) -> SwapPlan:
            self._served.get_usable_version(model, number)
            if number not in state.champions.list_numbers():
                entry = self._served.catalog.get_entry(model, number)
                self._proposers.require_different_caller(entry.proposal_key)
            waiver = Waiver.REFUSED_PAYMENTS if force else Waiver.UNVERIFIED
            _require_takeover(state, planner, number, waiver, threshold)
            return planner.create_plan(replace(state, pinned=number, is_stopped=False))

        return self._run(model, number, f"pin version {number}", build_plan, options)

    def accept_version(
        self, model: str, number: int, threshold: float | None, force: bool, options: ChangeOptions
    ) -> ServingInfo:
        """Let the waiting version `number` take over, at any given `threshold`, without a pin.

        Raises:
            ConflictError: The version is neither waiting nor served, cannot be loaded with its
                history, or would refuse the bank's payments and `force` is not set.
        """

        def build_plan(state: ServingState, planner: SwapPlanner) -> SwapPlan:
            waiting = self._selector.describe_model(model).waiting
            if number not in [state.served, *(entry.version for entry in waiting)]:
                raise ConflictError(
                    f"Version {number} of {model!r} is not waiting to be served.", "Pin it instead."
                )
            waiver = Waiver.REFUSED_PAYMENTS if force else Waiver.UNVERIFIED
            _require_takeover(state, planner, number, waiver, threshold)
            return planner.create_plan(state)

        return self._run(model, number, f"accept version {number}", build_plan, options)

    def unpin_version(self, model: str, number: int | None, options: ChangeOptions) -> ServingInfo:
        """Remove a pin or a stop. The served version stays until the policy prefers another.

        Raises:
            ConflictError: `number` is given, and another version is pinned.
        """

        def build_plan(state: ServingState, planner: SwapPlanner) -> SwapPlan:
            if number and state.pinned not in (None, number):
                raise ConflictError(
                    f"Version {state.pinned} of {model!r} is pinned, not version {number}."
                )
            return planner.create_plan(replace(state, pinned=None, is_stopped=False))

        description = f"unpin version {number}" if number else "unpin"
        return self._run(model, number, description, build_plan, options)

    def refuse_version(self, model: str, number: int, options: ChangeOptions) -> ServingInfo:
        """Never serve version `number`.

        Raises:
            ConflictError: The version is served, and no other can replace it.
        """

        def build_plan(state: ServingState, planner: SwapPlanner) -> SwapPlan:
            refused_state = apply_refusal(state, number)
            for waiver in (Waiver.NONE, Waiver.UNVERIFIED):
                planner.default_waiver = waiver
                plan = planner.create_plan(refused_state)
                if plan.selection.version or not state.served:
                    return plan
            raise ConflictError(
                f"No version of {model!r} can replace version {number}, so payments would fail.",
                _get_stop_remedy(model, number),
            )

        return self._run(model, number, f"refuse version {number}", build_plan, options)

    def allow_version(self, model: str, number: int, options: ChangeOptions) -> ServingInfo:
        """Remove the refusal of version `number`."""

        def build_plan(state: ServingState, planner: SwapPlanner) -> SwapPlan:
            return planner.create_plan(replace(state, refused=state.refused - {number}))

        return self._run(model, number, f"allow version {number}", build_plan, options)

    def roll_back(self, model: str, number: int | None, options: ChangeOptions) -> ServingInfo:
        """Refuse the served version `number`, and return to the one that was served before it.

        Raises:
            ConflictError: Another version is served, no earlier version is usable, or `number` is
                None and the request may be a repetition.
        """

        def build_plan(state: ServingState, planner: SwapPlanner) -> SwapPlan:
            if number in state.refused:
                return planner.create_plan(state)
            current = self._served.get_served(model).version.number
            _require_served(model, state, number or current)
            if not number and next(iter(state.previously_served), None) in state.refused:
                raise ConflictError(
                    f"This bank has already gone back from version {state.previously_served[0]} "
                    f"of {model!r} to version {current}.",
                    f"To refuse version {current} too, name it in the request.",
                )
            planner.default_waiver = Waiver.UNVERIFIED
            target = find_rollback_target(state, planner.find_blocker)
            if target is None:
                raise ConflictError(
                    f"There is no earlier version of {model!r} to return to.",
                    _get_stop_remedy(model, current),
                )
            planner.default_waiver, planner.waivers[target] = Waiver.NONE, Waiver.UNVERIFIED
            unpinned_state = replace(apply_refusal(state, current), pinned=None)
            plan = planner.create_plan(unpinned_state)
            if plan.selection.version == target:
                return plan
            return planner.create_plan(replace(unpinned_state, pinned=target))

        description = f"roll back version {number}" if number else "roll back"
        return self._run(model, number, description, build_plan, options)

    def stop_serving(self, model: str, number: int, options: ChangeOptions) -> ServingInfo:
        """Stop the served version `number`, and refuse payments until a pin or an unpin.

        Raises:
            ConflictError: Another version is served.
        """

        def build_plan(state: ServingState, planner: SwapPlanner) -> SwapPlan:
            if state.served:
                _require_served(model, state, number)
            return planner.create_plan(replace(state, pinned=None, is_stopped=True))

        return self._run(model, number, f"stop version {number}", build_plan, options)

    def set_default_model(self, model: str, options: ChangeOptions) -> ServingInfo:
        """Make `model`, which must be served, score the requests that name no model."""
        self._selector.refresh()
        with self._lock:
            number = self._served.get_served(model).version.number
            _require_expected(model, number, options)
            detail = f"requests without a model go to version {number} of {model}"
            if options.dry_run:
                add_audit_detail(f"preview: {detail}")
            else:
                self._selector.set_default_model(model)
                add_audit_detail(detail)
                _logger.info("From now on, %s, as decided by %s.", detail, get_calling_person())
            return self._selector.describe_model(model).model_copy(update={"default": True})

    def preview_vote(self, model: str, action: VoteAction, number: int) -> ServingInfo:
        """Return the resulting status if a vote for `action` on version `number` carried."""

        def build_plan(state: ServingState, planner: SwapPlanner) -> SwapPlan:
            names_version = number or action != "roll_back"  # Only a rollback can be to none.
            if names_version and self._served.get_version(model, number).revocation_record:
                raise ConflictError(f"Version {number} of {model!r} is revoked.")
            return planner.create_plan(apply_vote(state, action, number))

        description = f"vote {action} on {format_version(number)}"
        return self._run(model, number, description, build_plan, ChangeOptions(dry_run=True))

    def _run(
        self,
        model: str,
        number: int | None,
        description: str,
        build_plan: _PlanBuilder,
        options: ChangeOptions,
    ) -> ServingInfo:
        if number:
            self._served.sync_if_unknown(model, number)
        self._selector.refresh()
        self._served.require_known_model(model)
        if number:
            self._served.get_version(model, number)
        with self._lock:
            plan = build_plan(self._served.read_state(model), self._selector.create_planner(model))
            _require_expected(model, plan.selection.version, options)
            if options.dry_run:
                add_audit_detail(f"preview: {description}")
            else:
                person = get_calling_person()
                add_audit_detail(description)
                self._selector.apply_plan(plan, person)
                _logger.info("Model %r: %s, requested by %s.", model, description, person)
            return self._selector.describe_plan(plan)


def _require_takeover(
    state: ServingState, planner: SwapPlanner, number: int, waiver: Waiver, threshold: float | None
) -> None:
    """Give `planner` the approver's terms for version `number`, and raise if it still fails."""
    planner.waivers[number] = waiver
    if threshold is not None:
        planner.thresholds[number] = threshold
    if number == state.served and threshold is None:
        return
    if blocker := planner.find_blocker(number):
        raise ConflictError(
            f"Version {number} of {planner.model!r} cannot be served. {blocker.detail}",
            "To serve it although payments will fail, set force."
            if blocker.reason == "payments"
            else "",
        )


def _require_served(model: str, state: ServingState, number: int) -> None:
    if state.served != number:
        raise ConflictError(
            f"This bank serves {format_version(state.served)} of {model!r}, not version {number}."
        )


def _require_expected(model: str, number: int | None, options: ChangeOptions) -> None:
    if options.expect is not None and options.expect != (number or 0):
        raise ConflictError(
            f"This bank would serve {format_version(number)} of {model!r}, and the request "
            f"expects {format_version(options.expect)}.",
            "Preview the change again.",
        )


def _get_stop_remedy(model: str, number: int) -> str:
    return f"Pin another version, or serve nothing with `fedledger serving stop {model} {number}`."
