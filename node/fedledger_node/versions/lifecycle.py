"""A version's status, and the votes to promote, roll back or revoke it."""

from fedledger_node.consortium.proposers import ProposerLog, get_proposal_key
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.schemas.models import VoteAction
from fedledger_registry.replay.entries import Version
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import Promote, Revoke, RollBack, VersionVote

_VOTE_TYPES: dict[VoteAction, type[VersionVote]] = {
    "promote": Promote,
    "roll_back": RollBack,
    "revoke": Revoke,
}


class VersionVoting:
    """Casts this bank's votes on versions."""

    def __init__(self, session: ConsortiumSession, proposers: ProposerLog) -> None:
        self._session = session
        self._proposers = proposers

    def cast_vote(
        self, evaluated_state: State, action: VoteAction, model: str, number: int
    ) -> tuple[list[str], bool]:
        """Vote on version `number` of `model`.

        Args:
            evaluated_state: The state in which the version was assessed. The ledger rejects the
                vote if the champion has changed since.
            action: The vote's type.
            model: The model's name.
            number: The version's number.

        Returns:
            The names of the members who have cast this vote, and whether it reached its quorum.

        Raises:
            ForbiddenError: The caller votes to promote a version that the caller proposed.
            ConflictError: The ledger rejects the vote.
        """
        statement = evaluated_state.vote(_VOTE_TYPES[action], model, number)
        if action == "promote":
            version = evaluated_state.get_version(model, number)
            self._proposers.require_different_caller(get_proposal_key(evaluated_state, version))
        state = self._session.ledger.sync()  # Others may have voted during the evaluation.
        voters, has_quorum = self._session.submit_vote(state, statement)
        return state.get_member_names(voters), has_quorum


def get_open_votes(state: State, version: Version) -> dict[str, list[str]]:
    """Return the voters' names for each action on `version` that has votes but no quorum."""
    return {
        action: state.get_member_names(voters)
        for action, vote_type in _VOTE_TYPES.items()
        if (voters := state.open_votes.get(state.vote(vote_type, version.model, version.number)))
    }


def get_version_status(version: Version) -> str:
    """Return the status of `version` as the API reports it."""
    if version.revocation_record:
        return "revoked"
    return "local" if version.author else version.champion_status or "candidate"
