"""Routes for models, their versions, the votes on them and their evidence."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic_core import from_json

from fedledger_node.api.parameters import (
    APPROVER,
    BINARY_MEDIA_TYPE,
    TRAINER,
    VIEWER,
    PageSize,
    get_page_numbers,
)
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.governance.evidence import export_version_evidence
from fedledger_node.governance.rules import VotingRuleService
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.schemas.base import Entry
from fedledger_node.schemas.models import (
    DecisionInfo,
    EvidenceRequest,
    ModelInfo,
    VersionInfo,
    VoteInfo,
    VoteRequest,
)
from fedledger_node.versions.lifecycle import VersionVoting, get_open_votes, get_version_status
from fedledger_node.versions.replication import ArtifactReplicator
from fedledger_node.versions.store import VersionStore
from fedledger_registry.errors import ConflictError, NotFoundError
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.replay.entries import Version
from fedledger_registry.replay.state import State


def create_version_router(
    ledger: Ledger, watcher: LedgerWatcher, versions: VersionStore, replicator: ArtifactReplicator
) -> APIRouter:
    """Return the routes under `/v1/models` that list and transfer versions."""
    router = APIRouter(prefix="/v1/models", tags=["models"])

    @router.get("", name="list_models", dependencies=VIEWER)
    def list_models() -> list[ModelInfo]:
        """List the models on the ledger."""
        return [
            ModelInfo(name=model.name, versions=model.version_count, champion=model.champion)
            for model in watcher.fetch_latest_state().models.values()
        ]

    @router.get("/{model}/versions", name="list_versions", dependencies=VIEWER)
    def list_versions(
        model: str,
        before: Annotated[int | None, Query(gt=0, description="A version's number.")] = None,
        limit: PageSize = 100,
    ) -> list[VersionInfo]:
        """List the model's versions, newest first."""
        state = watcher.fetch_latest_state()
        numbers = get_page_numbers(state.get_model(model).version_count, before, limit)
        page = (state.get_version(model, number) for number in numbers)
        return [describe_version(state, versions, version) for version in page]

    @router.get("/{model}/versions/{number}", name="get_version", dependencies=VIEWER)
    def get_version(model: str, number: int) -> VersionInfo:
        """Return one version."""
        state = watcher.fetch_latest_state()
        return describe_version(state, versions, state.get_version(model, number))

    @router.post("/{model}/versions/{number}/pull", name="pull_version", dependencies=TRAINER)
    def pull_version(model: str, number: int) -> VersionInfo:
        """Download the file from the hub again, and verify it against the digest on the chain."""
        versions.pull(watcher.fetch_latest_state().get_version(model, number))
        return describe_version(ledger.state, versions, ledger.state.get_version(model, number))

    @router.post("/{model}/versions/{number}/push", name="push_version", dependencies=TRAINER)
    def push_version(model: str, number: int) -> VersionInfo:
        """Upload the file to the hub again, encrypted for the members who may pull it now."""
        version = watcher.fetch_latest_state().get_version(model, number)
        if not replicator.push(version):
            raise ConflictError(
                f"This node may not distribute version {number} of {model!r}.",
                "Only a global version that is not revoked can be pushed, by a bank that trained "
                "or pulled it.",
            )
        return describe_version(ledger.state, versions, version)

    @router.get(
        "/{model}/versions/{number}/file",
        name="download_version",
        dependencies=TRAINER,
        response_class=Response,
    )
    def download_version(model: str, number: int) -> Response:
        """Return the model file, verified against the digest on the chain."""
        state = ledger.state
        if (model, number) not in state.versions:  # A known version's digest never changes.
            state = watcher.fetch_latest_state()
        content = versions.read_file(state.get_version(model, number))
        return Response(content, media_type=BINARY_MEDIA_TYPE)

    return router


def create_vote_router(
    session: ConsortiumSession,
    watcher: LedgerWatcher,
    versions: VersionStore,
    voting: VersionVoting,
    rules: VotingRuleService,
) -> APIRouter:
    """Return the routes under `/v1/models/{model}` for votes, champions and evidence."""
    router = APIRouter(prefix="/v1/models/{model}", tags=["decisions"])

    @router.post("/votes", name="vote", dependencies=APPROVER)
    def cast_vote(model: str, request: VoteRequest) -> VoteInfo:
        """Cast this bank's vote. You cannot promote your own proposal, or against the rule."""
        state = session.ledger.sync()
        if request.action == "promote":
            rules.require_passing(state, state.get_version(model, request.version))
        voters, has_quorum = voting.cast_vote(state, request.action, model, request.version)
        champion = session.ledger.state.get_model(model).champion
        return VoteInfo(**dict(request), voters=voters, carried=has_quorum, champion=champion)

    @router.get("/decisions", name="list_decisions", dependencies=VIEWER)
    def list_champion_changes(model: str) -> list[DecisionInfo]:
        """List every change of the champion, oldest first."""
        state = watcher.fetch_latest_state()
        return [
            DecisionInfo(
                action=change.action,
                champion=change.champion,
                agreement=change.agreement,
                voters=state.get_member_names(change.voters),
                **dict(Entry.from_record(change.record)),
            )
            for change in state.list_champion_changes(model)
        ]

    @router.get("/champion", name="get_champion", dependencies=VIEWER)
    def get_champion(
        model: str,
        at: Annotated[datetime | None, Query(description="UTC, unless it names an offset.")] = None,
    ) -> VersionInfo:
        """Return the current champion, or the champion at a past time."""
        state = watcher.fetch_latest_state()
        time = at.replace(tzinfo=at.tzinfo or UTC).timestamp() if at else math.inf
        if version := state.champion_at(model, time):
            return describe_version(state, versions, version)
        raise NotFoundError(f"The model {model!r} {'had' if at else 'has'} no champion.")

    @router.post(
        "/evidence", name="export_evidence", dependencies=APPROVER, response_class=Response
    )
    def export_evidence(model: str, request: EvidenceRequest) -> Response:
        """Return a file for `fedledger verify`. A majority of the nodes must be up to attest it."""
        content = export_version_evidence(session, versions, model, request)
        return Response(content, media_type=BINARY_MEDIA_TYPE)

    return router


def describe_version(state: State, versions: VersionStore, version: Version) -> VersionInfo:
    """Return the API's description of `version`, with the member names and votes in `state`.

    `versions` determines whether this node holds the version's file.
    """
    hyperparameters = None
    with suppress(ValueError):  # They are empty, or another member recorded invalid JSON.
        content = version.hyperparameters.encode(errors="replace")
        hyperparameters = from_json(content, allow_inf_nan=False)
    members = state.members
    return VersionInfo(
        model=version.model,
        number=version.number,
        digest=version.digest,
        published=Entry.from_record(version.publication_record),
        round=version.round,
        agreement=version.agreement,
        status=get_version_status(version),
        author=members[version.author].name if version.author else None,
        held=versions.has_file(version),
        pulls={
            members[member_id].name: Entry.from_record(record)
            for member_id, record in version.pulls.items()
        },
        votes=get_open_votes(state, version),
        hyperparameters=hyperparameters,
        reports={members[member_id].name: helped for member_id, helped in version.reports.items()},
    )
