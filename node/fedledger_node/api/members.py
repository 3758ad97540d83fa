"""Routes for the node itself, the members and the votes on membership."""

from fastapi import APIRouter

from fedledger_node.api.parameters import ADMIN, APPROVER, VIEWER
from fedledger_node.consortium import membership
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.schemas.members import (
    ApplicationInfo,
    MemberInfo,
    MotionInfo,
    MotionRequest,
    NameRequest,
    NodeInfo,
    RotationRequest,
)
from fedledger_registry.replay.entries import Member


def create_router(session: ConsortiumSession, watcher: LedgerWatcher) -> APIRouter:
    """Return the routes under `/v1/node`, `/v1/members`, `/v1/applications` and `/v1/motions`."""
    router = APIRouter(prefix="/v1", tags=["members"])

    def build_node_info() -> NodeInfo:
        member = session.member
        return NodeInfo(
            consortium=session.ledger.consortium.id,
            address=session.identity.address,
            member=_describe_member(member) if member else None,
            hub=session.hub_url,
            statements=len(session.ledger.state.records),
            trouble=watcher.last_error,
        )

    @router.get("/node", name="describe_node", dependencies=VIEWER)
    def describe_node() -> NodeInfo:
        """Return the node's identity, its membership and the status of its ledger connection."""
        watcher.try_sync()
        return build_node_info()

    @router.post("/node/rotation", name="rotate_keys", dependencies=ADMIN)
    def rotate_keys(request: RotationRequest) -> NodeInfo:
        """Replace the keys. The old signing key is never accepted again, so take a new backup."""
        session.rotate_keys(request.address)
        return build_node_info()

    @router.post("/node/departure", name="leave", dependencies=ADMIN)
    def leave_consortium(request: NameRequest) -> NodeInfo:
        """Leave the consortium permanently. The node continues to serve the models it has."""
        membership.leave_consortium(session, request.name)
        return build_node_info()

    @router.get("/members", name="list_members", dependencies=VIEWER)
    def list_members() -> list[MemberInfo]:
        """List all current and former members."""
        return list(map(_describe_member, watcher.fetch_latest_state().members.values()))

    @router.post("/applications", name="apply", status_code=201, dependencies=ADMIN)
    def submit_application(request: NameRequest) -> ApplicationInfo:
        """Apply for membership with this node's keys."""
        membership.submit_application(session, request.name)
        return ApplicationInfo(**session.identity.to_public(request.name).model_dump())

    @router.get("/applications", name="list_applications", dependencies=VIEWER)
    def list_applications() -> list[ApplicationInfo]:
        """List the open applications. Anyone who can reach the chain can apply."""
        return [
            ApplicationInfo(address=address, **vars(application))
            for address, application in watcher.fetch_latest_state().applications.items()
        ]

    @router.post("/motions", name="vote", dependencies=APPROVER)
    def vote_on_motion(request: MotionRequest) -> MotionInfo:
        """Cast this bank's vote. A motion passes with a majority of the active members."""
        return membership.vote_on_motion(session, request)

    @router.get("/motions", name="list_motions", dependencies=VIEWER)
    def list_motions() -> list[MotionInfo]:
        """List the open motions. When one passes or a member leaves, all other votes expire."""
        return membership.list_open_motions(watcher.fetch_latest_state())

    return router


def _describe_member(member: Member) -> MemberInfo:
    return MemberInfo(
        name=member.name,
        address=member.address,
        exchange_key=member.exchange_key,
        standing=member.status,
    )
