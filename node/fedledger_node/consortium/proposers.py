"""Separation of duties: the person who proposed a version cannot approve it."""

from contextlib import ExitStack

from fedledger_node.access.audit import CURRENT_CALLER
from fedledger_node.storage.training_tables import ProposerRepository
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import ForbiddenError
from fedledger_registry.replay.entries import Version
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import ProposeRound, RegisterLocal, Statement
from fedledger_registry.statements.values import encode_text


class ProposerLog:
    """Records which person at this bank proposed each round and each local version."""

    def __init__(self, repository: ProposerRepository) -> None:
        self._repository = repository

    def record(self, statement: Statement, rollback: ExitStack) -> None:
        """Record the current caller as the proposer, if `statement` proposes a version.

        Call it before the statement is sent, so that a crash cannot lose the proposer.
        Closing `rollback` deletes a record that this call has added.
        """
        caller = CURRENT_CALLER.get()
        if caller and isinstance(statement, ProposeRound | RegisterLocal):
            proposal_key = _hash_proposal(statement)
            if not self._repository.contains(proposal_key, caller.person):
                self._repository.add(proposal_key, caller.person)
                rollback.callback(self._repository.delete, proposal_key, caller.person)

    def require_different_caller(self, proposal_key: str) -> None:
        """Raise `ForbiddenError` if the current caller made the proposal with `proposal_key`."""
        caller = CURRENT_CALLER.get()
        if caller and self._repository.contains(proposal_key, caller.person):
            raise ForbiddenError(
                f"{caller.person} proposed this version, and so cannot approve it.",
                "Ask another approver.",
            )


def get_proposal_key(state: State, version: Version) -> str:
    """Return the key of the statement that proposed `version`."""
    record = (
        state.get_round(version.round).proposal_record
        if version.round
        else version.publication_record
    )
    return _hash_proposal(record.statement)


def _hash_proposal(statement: Statement) -> str:
    """Identify a proposal by its content, which is known before the ledger assigns its id."""
    return compute_sha256(encode_text("\0".join(map(str, vars(statement).values()))))
