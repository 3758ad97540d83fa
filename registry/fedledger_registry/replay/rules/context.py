"""The context that every rule receives, and the checks that several rules share."""

import re
from dataclasses import dataclass

from fedledger_registry.replay.revert_reasons import require
from fedledger_registry.replay.state import State, get_statement_count
from fedledger_registry.statements.kinds import Statement
from fedledger_registry.statements.signed import LedgerRecord
from fedledger_registry.statements.values import NAME_PATTERN

RECENT_HEAD_COUNT = 128
"""The number of heads before the current one that the contract accepts as an anchor."""


@dataclass(frozen=True)
class RuleContext:
    """The statement being applied, and the state that it modifies.

    A rule makes all its checks before its first modification, so a rejection changes nothing.
    """

    state: State
    record: LedgerRecord
    member: int
    """The signer's member id, or 0 for an applicant."""

    @property
    def now(self) -> int:
        """The statement's block timestamp."""
        return self.record.time

    def cast_vote(self, eligible_voters: frozenset[int], quorum: int) -> tuple[int, ...]:
        """Count the statement as the signer's vote.

        Args:
            eligible_voters: The ids of the members whose votes count.
            quorum: The number of votes at which the proposal passes.

        Returns:
            The sorted ids of the voters if the proposal passes, otherwise an empty tuple.

        Raises:
            ConflictError: The signer has voted before, and the proposal still lacks its quorum.
        """
        open_votes = self.state.open_votes
        proposal = self.record.statement
        previous_voters = open_votes.get(proposal, frozenset())
        voters = (previous_voters | {self.member}) & eligible_voters
        if len(voters) >= quorum:
            for other in list(open_votes):
                if other == proposal or _is_from_earlier_epoch(other, proposal):
                    del open_votes[other]
            return tuple(sorted(voters))
        # This check comes second because a repeated vote can reach a quorum that has decreased.
        require(self.member not in previous_voters, "AlreadyVoted", self.member)
        open_votes[proposal] = previous_voters | {self.member}
        return ()


def _is_from_earlier_epoch(vote: Statement, reference: Statement) -> bool:
    """Return whether both concern the same model, or membership, and `vote` has a lower epoch."""
    fields = vars(vote)
    reference_fields = vars(reference)
    has_same_subject = fields.get("model") == reference_fields.get("model")
    return bool(has_same_subject and fields["epoch"] < reference_fields["epoch"])


def require_valid_name(name: str) -> None:
    """Reject the statement unless `name` is a valid member or model name."""
    require(re.fullmatch(NAME_PATTERN, name), "BadName")


def require_current_epoch(vote_epoch: int, current_epoch: int) -> None:
    """Reject the statement unless `vote_epoch` equals `current_epoch`."""
    require(vote_epoch == current_epoch, "StaleVote", vote_epoch, current_epoch)


def require_recent_head(state: State, head: str) -> None:
    """Reject the statement unless `head` is the current head of `state` or a recent one."""
    is_recent = len(state.records) - get_statement_count(head) <= RECENT_HEAD_COUNT
    require(is_recent and state.has_head(head), "UnknownHead")
