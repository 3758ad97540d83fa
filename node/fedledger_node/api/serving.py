"""Routes for the versions that this bank serves. None of them needs the chain or the hub."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from fedledger_node.api.parameters import APPROVER, VIEWER
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.schemas.base import PositiveId
from fedledger_node.schemas.models import VoteRequest
from fedledger_node.schemas.serving import ChangeOptions, PinRequest, ServingChange, ServingInfo
from fedledger_node.serving.actions import ServingActions
from fedledger_node.serving.selection import VersionSelector


def _collect_change_options(
    dry_run: Annotated[bool, Query(description="Return the result, and change nothing.")] = False,
    expect: Annotated[
        int | None,
        Query(ge=0, lt=2**32, description="Fail unless this version, or 0 for none, will serve."),
    ] = None,
) -> ChangeOptions:
    return ChangeOptions(dry_run, expect)


_Options = Annotated[ChangeOptions, Depends(_collect_change_options)]
_OptionalVersion = Annotated[
    int | None, Query(ge=1, lt=2**32, description="The version that the request applies to.")
]


def create_router(
    watcher: LedgerWatcher, selector: VersionSelector, actions: ServingActions
) -> APIRouter:
    """Return the routes under `/v1/serving`."""
    router = APIRouter(prefix="/v1/serving", tags=["serving"])

    @router.get("", name="list_served", dependencies=VIEWER)
    def list_served() -> list[ServingInfo]:
        """List the serving status of each model that is served, has had a vote or has a pin."""
        watcher.try_sync()
        selector.refresh()
        return selector.list_statuses()

    @router.get("/{model}", name="get_served", dependencies=VIEWER)
    def get_served(model: str) -> ServingInfo:
        """Return the model's served, champion, pinned, refused and waiting versions."""
        watcher.try_sync()
        selector.refresh()
        return selector.describe_model(model)

    @router.get("/{model}/history", name="list_changes", dependencies=VIEWER)
    def list_changes(
        model: str, limit: Annotated[int, Query(gt=0, le=10_000)] = 100
    ) -> list[ServingChange]:
        """List the changes of the served version, newest first."""
        selector.refresh()
        return selector.list_changes(model, limit)

    @router.put("/{model}/pin", name="pin", dependencies=APPROVER)
    def pin_version(model: str, request: PinRequest, options: _Options) -> ServingInfo:
        """Serve this version regardless of promotions. Its proposer can pin only a champion."""
        return actions.pin_version(
            model, request.version, request.threshold, request.force, options
        )

    @router.delete("/{model}/pin", name="unpin", dependencies=APPROVER)
    def unpin_version(
        model: str, options: _Options, version: _OptionalVersion = None
    ) -> ServingInfo:
        """Remove a pin or a stop, and follow the champion again."""
        return actions.unpin_version(model, version, options)

    @router.post("/{model}/accept", name="accept", dependencies=APPROVER)
    def accept_version(model: str, request: PinRequest, options: _Options) -> ServingInfo:
        """Let a waiting version take over now. Later promotions still apply."""
        return actions.accept_version(
            model, request.version, request.threshold, request.force, options
        )

    @router.put("/{model}/refusals/{number}", name="refuse", dependencies=APPROVER)
    def refuse_version(model: str, number: PositiveId, options: _Options) -> ServingInfo:
        """Never serve this version, even if it is the champion."""
        return actions.refuse_version(model, number, options)

    @router.delete("/{model}/refusals/{number}", name="allow", dependencies=APPROVER)
    def allow_version(model: str, number: PositiveId, options: _Options) -> ServingInfo:
        """Allow a refused version to be served again."""
        return actions.allow_version(model, number, options)

    @router.post("/{model}/rollback", name="roll_back", dependencies=APPROVER)
    def roll_back(model: str, options: _Options, version: _OptionalVersion = None) -> ServingInfo:
        """Refuse the served version, and immediately serve the one before it."""
        return actions.roll_back(model, version, options)

    @router.post("/{model}/stop", name="stop", dependencies=APPROVER)
    def stop_serving(
        model: str,
        options: _Options,
        version: Annotated[int, Query(ge=1, lt=2**32, description="The served version.")],
    ) -> ServingInfo:
        """Serve no version, and refuse the model's payments, until a pin or an unpin."""
        return actions.stop_serving(model, version, options)

    @router.put("/{model}/default", name="set_default", dependencies=APPROVER)
    def set_default_model(model: str, options: _Options) -> ServingInfo:
        """Score the requests that name no model with this one."""
        return actions.set_default_model(model, options)

    @router.post("/{model}/vote-preview", name="preview_vote", dependencies=APPROVER)
    def preview_vote(model: str, request: VoteRequest) -> ServingInfo:
        """Return what this bank would serve if the vote carried. No vote is cast."""
        watcher.try_sync()
        return actions.preview_vote(model, request.action, request.version)

    return router
