"""Applying for membership, leaving, and voting on members, their keys and the hub."""

from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.schemas.members import MembershipAction, MotionInfo, MotionRequest
from fedledger_registry.errors import ConflictError, NotFoundError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.names import require_distinct_name
from fedledger_registry.replay.state import State
from fedledger_registry.statements import kinds

_ACTIONS: dict[type[kinds.Statement], MembershipAction] = {
    kinds.Admit: "admit",
    kinds.Suspend: "suspend",
    kinds.Reinstate: "reinstate",
    kinds.Remove: "remove",
    kinds.ReplaceKeys: "replace_keys",
    kinds.ReplaceHub: "replace_hub",
}


def submit_application(session: ConsortiumSession, name: str) -> None:
    """Apply for membership under `name`, with the session's keys."""
    _require_distinct_member_name(session.ledger.sync(), name)
    session.submit(kinds.Apply(name, session.identity.exchange_key))


def leave_consortium(session: ConsortiumSession, name: str) -> None:
    """Leave the consortium permanently.

    Raises:
        ConflictError: `name`, which confirms the request, is not this member's name.
    """
    own_name = session.ledger.sync().members[session.member_id].name
    if name != own_name:
        raise ConflictError(f"This node is {own_name}, not {name}.", "Check the node's address.")
    session.submit(kinds.Leave())


def vote_on_motion(session: ConsortiumSession, motion: MotionRequest) -> MotionInfo:
    """Cast this bank's vote for `motion`, and return the motion with its voters.

    Raises:
        NotFoundError: The motion names an unknown member or application.
        ConflictError: The ledger rejects the vote, or the new hub's URL holds credentials.
    """
    state = session.ledger.sync()
    statement = _build_statement(state, motion)
    voters, has_quorum = session.submit_vote(state, statement)
    return _describe_motion(state, statement, voters, has_quorum=has_quorum)


def list_open_motions(state: State) -> list[MotionInfo]:
    """Return the motions of the current epoch that have votes but no quorum."""
    return [
        _describe_motion(state, statement, voters, has_quorum=False)
        for statement, voters in state.open_votes.items()
        if type(statement) in _ACTIONS and vars(statement)["epoch"] == state.epoch
    ]


def _require_distinct_member_name(state: State, name: str) -> None:
    require_distinct_name("member", name, [member.name for member in state.members.values()])


def _build_statement(state: State, motion: MotionRequest) -> kinds.Statement:
    name = motion.member or ""
    address = motion.address or ""
    exchange_key = motion.exchange_key or ""
    if motion.action == "admit":
        if state.applications.get(address) != kinds.Apply(name, exchange_key):
            raise NotFoundError(
                f"No open application matches the name and the keys in the card of {name}.",
                "Have the bank apply, and compare its card with the list of applications.",
            )
        _require_distinct_member_name(state, name)
        return kinds.Admit(address, state.epoch)
    if motion.action == "replace_hub":
        url = (motion.url or "").rstrip("/")
        if "@" in url:
            raise ConflictError(
                "The hub's URL is stored on the chain, so it must hold no password."
            )
        HttpClient(url, name="hub").require_secure_transport()
        return kinds.ReplaceHub(address, url, state.epoch)
    member_id = state.get_member_by_name(name).id
    if motion.action == "replace_keys":
        return kinds.ReplaceKeys(member_id, address, exchange_key, state.epoch)
    types = {"suspend": kinds.Suspend, "reinstate": kinds.Reinstate, "remove": kinds.Remove}
    return types[motion.action](member_id, state.epoch)


def _describe_motion(
    state: State, statement: kinds.Statement, voters: frozenset[int], *, has_quorum: bool
) -> MotionInfo:
    fields = vars(statement)
    name = state.members[fields["member"]].name if "member" in fields else None
    address = fields.get("account")
    exchange_key = fields.get("exchange_key")
    if isinstance(statement, kinds.Admit):
        application = state.applications[statement.applicant]
        name = application.name
        address = statement.applicant
        exchange_key = application.exchange_key
    return MotionInfo(
        action=_ACTIONS[type(statement)],
        member=name,
        address=address,
        exchange_key=exchange_key,
        url=ascii(fields["url"])[1:-1] if "url" in fields else None,
        voters=state.get_member_names(voters),
        needed=state.majority,
        carried=has_quorum,
    )
