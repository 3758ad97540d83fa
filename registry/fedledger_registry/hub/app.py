"""The hub's FastAPI application and its routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Path, Query, Request, Response, WebSocket
from fastapi.security import HTTPBearer
from starlette.requests import HTTPConnection

from fedledger_registry.artifacts.envelope import MAX_ENVELOPE_BYTES
from fedledger_registry.artifacts.store import ArtifactStore
from fedledger_registry.errors import ForbiddenError
from fedledger_registry.http.app import create_app
from fedledger_registry.http.bodies import STALL_TIMEOUT_SECONDS
from fedledger_registry.http.rate_limiter import get_client_address
from fedledger_registry.hub.connections import LimitedWebSocketProtocol, ServerConnection
from fedledger_registry.hub.messages import (
    DELEGATION_HEADER,
    MAX_VECTOR_BYTES,
    STEP_BYTES,
    Challenge,
    Copies,
    Proof,
    Pull,
    SessionToken,
    Status,
    build_pull_statement,
)
from fedledger_registry.hub.service import HubService
from fedledger_registry.hub.sessions import Session
from fedledger_registry.hub.transfers import BINARY_MEDIA_TYPE
from fedledger_registry.replay.entries import RoundStatus
from fedledger_registry.replay.state import State
from fedledger_registry.statements.signatures import is_authentic
from fedledger_registry.statements.signed import SignedStatement
from fedledger_registry.statements.values import Hex32

SERVER_OPTIONS: dict[str, Any] = {
    "ws": LimitedWebSocketProtocol,
    "ws_max_size": STEP_BYTES + MAX_VECTOR_BYTES,
    "ws_per_message_deflate": False,  # Masked vectors are incompressible.
    "ws_ping_interval": None,  # A bank does not respond to pings while it computes.
    "send_timeout": STALL_TIMEOUT_SECONDS,  # ASGI cannot abort a peer that stops reading.
}
"""The keyword arguments that `serve` needs for this application."""

MAX_MESSAGE_BYTES = 4096
_BINARY_BODY = {"content": {BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}

_central_router = APIRouter(prefix="/v1")
"""The routes that only the consortium's hub serves."""
_shared_router = APIRouter(prefix="/v1")
"""The routes that a regional hub serves too."""


def create_hub_app(hub: HubService) -> FastAPI:
    """Create the application for `hub`, which is a regional hub if it has no artifact store."""

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
        watcher = asyncio.create_task(hub.watch_ledger())
        yield
        watcher.cancel()
        hub.rounds.close()

    app = create_app(
        "Fedledger hub",
        max_body_bytes=MAX_MESSAGE_BYTES,
        max_body_bytes_by_path={"/v1/artifacts/": MAX_ENVELOPE_BYTES},
        lifespan=run_lifespan,
    )
    app.state.hub = hub
    if hub.store:
        app.include_router(_central_router)
    app.include_router(_shared_router)
    return app


# The dependencies are coroutines because FastAPI runs a plain function in a worker thread.
async def _get_hub(connection: HTTPConnection) -> HubService:
    hub: HubService = connection.app.state.hub
    return hub


async def _get_store(connection: HTTPConnection) -> ArtifactStore:
    store: ArtifactStore = connection.app.state.hub.store
    return store


async def _limit_anonymous_requests(connection: HTTPConnection) -> None:
    hub = await _get_hub(connection)
    hub.anonymous_limiter.consume(get_client_address(connection))


def _get_bearer_token(connection: HTTPConnection) -> str:
    return connection.headers.get("authorization", "").partition(" ")[2]


class _SessionScheme(HTTPBearer):
    async def __call__(self, connection: HTTPConnection) -> Session:  # type: ignore[override]
        hub = await _get_hub(connection)
        token = _get_bearer_token(connection)
        hub.admit_request(token, get_client_address(connection))
        return await hub.authenticate(token)


HubDependency = Annotated[HubService, Depends(_get_hub)]
StoreDependency = Annotated[ArtifactStore, Depends(_get_store)]
SessionDependency = Annotated[Session, Depends(_SessionScheme(scheme_name="session"))]
DigestParameter = Annotated[
    Hex32, Path(description="The SHA-256 of the artifact before encryption.")
]
StepParameter = Annotated[int, Query(ge=0, lt=2**63)]
TimeoutParameter = Annotated[float, Query(alias="seconds", ge=0, le=1e9)]
_ANONYMOUS = [Depends(_limit_anonymous_requests)]


@_central_router.get("/status", operation_id="status_v1_status_get")
async def get_status(hub: HubDependency) -> Status:
    """Return the hub's instance id. When `run` changes, members check their stored artifacts."""
    return Status(run=hub.instance_id)


@_central_router.post(
    "/challenges", operation_id="issue_challenge_v1_challenges_post", dependencies=_ANONYMOUS
)
async def issue_challenge(hub: HubDependency) -> Challenge:
    """Issue a challenge. Record SHA-256(challenge ‖ secret) on the ledger, then open a session."""
    return Challenge(consortium=hub.state.domain.consortium, challenge=hub.challenges.issue().hex())


@_central_router.post(
    "/sessions",
    operation_id="open_session_v1_sessions_post",
    status_code=201,
    dependencies=_ANONYMOUS,
)
async def open_session(hub: HubDependency, proof: Proof) -> SessionToken:
    """Exchange the secret of a recorded challenge response for a bearer token."""
    token = await hub.sign_in(proof)
    return SessionToken(token=token, lifetime_seconds=hub.sessions.lifetime_seconds)


@_central_router.put(
    "/artifacts/{digest}",
    operation_id="push_artifact_v1_artifacts__digest__put",
    status_code=204,
    openapi_extra={"requestBody": _BINARY_BODY},
)
async def push_artifact(
    hub: HubDependency,
    store: StoreDependency,
    session: SessionDependency,
    digest: DigestParameter,
    request: Request,
) -> None:
    """Store the caller's copy of an artifact, replacing its previous copy."""
    name = session.member.name
    await hub.transfers.receive_upload(name, request, partial(store.put, digest, name))


@_central_router.delete(
    "/artifacts/{digest}",
    operation_id="delete_artifact_v1_artifacts__digest__delete",
    status_code=204,
)
def delete_artifact(
    store: StoreDependency, session: SessionDependency, digest: DigestParameter
) -> None:
    """Delete the caller's copy of an artifact, if it has one."""
    store.delete(digest, session.member.name)


@_central_router.get("/artifacts/{digest}", operation_id="list_copies_v1_artifacts__digest__get")
def list_copies(
    store: StoreDependency, session: SessionDependency, digest: DigestParameter
) -> Copies:
    """List the members whose copy of an artifact the caller may pull."""
    return Copies(senders=store.list_senders(digest, session.member.name))


@_central_router.post(
    "/pulls/{digest}",
    operation_id="pull_artifact_v1_pulls__digest__post",
    response_class=Response,
    responses={200: _BINARY_BODY},
)
async def pull_artifact(
    hub: HubDependency,
    store: StoreDependency,
    session: SessionDependency,
    digest: DigestParameter,
    pull: Pull,
    request: Request,
) -> Response:
    """Return one member's copy of an artifact to a recipient that has signed the request."""
    member = session.member
    token = _get_bearer_token(request)
    statement = build_pull_statement(hub.state.domain, member.address, token, digest, pull.sender)
    if not is_authentic(SignedStatement(statement, bytes.fromhex(pull.signature))):
        raise ForbiddenError(f"The pull request is not signed by {member.name}.")
    return hub.transfers.create_download(
        member.name, partial(store.get, digest, pull.sender, member.name)
    )


@_central_router.websocket("/rounds/{round_id}/sum")
async def aggregate_vectors(
    websocket: WebSocket,
    hub: HubDependency,
    round_id: int,
    step: StepParameter = 0,
    timeout: TimeoutParameter = 1e9,
) -> None:
    """Aggregate the vectors of a bank that authenticates with a session."""
    token = _get_bearer_token(websocket)
    member = hub.admit_request(token, get_client_address(websocket)).member
    async with hub.websocket_limiter.open(websocket, [member.name]) as connection:
        session = await hub.authenticate(token)
        await _serve_round(connection, hub, [session], round_id, step, timeout)


@_shared_router.websocket("/rounds/{round_id}/part", dependencies=_ANONYMOUS)
async def aggregate_partial_sums(
    websocket: WebSocket,
    hub: HubDependency,
    round_id: Annotated[int, Path(ge=0, lt=2**32)],
    step: StepParameter = 0,
    timeout: TimeoutParameter = 1e9,
) -> None:
    """Aggregate vectors that represent the banks whose delegation tokens are in the headers."""
    tokens = hub.verify_delegation_tokens(round_id, websocket.headers.getlist(DELEGATION_HEADER))
    # Anyone can sign a token, so all signers that are not yet known as members share one limit.
    names = {
        member.name if member else "" for member in map(hub.state.find_member_by_address, tokens)
    }
    async with hub.websocket_limiter.open(websocket, names) as connection:
        sessions = await hub.authenticate_delegators(tokens)
        await _serve_round(connection, hub, sessions, round_id, step, timeout)


async def _serve_round(
    connection: ServerConnection,
    hub: HubService,
    sessions: list[Session],
    round_id: int,
    step: int,
    timeout: float,
) -> None:
    def is_roster_final(state: State) -> bool:
        return (
            round_id not in state.rounds
            or state.get_round(round_id).recorded_status != RoundStatus.JOINING
        )

    await hub.wait_for_state(is_roster_final)
    async with connection.accept():
        await hub.rounds.serve_connection(connection, sessions, hub.state, round_id, step, timeout)
