"""Attesting to the ledger head in the evidence that another member exports."""

from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.runtime.background import RetryQueue
from fedledger_node.runtime.ledger_watcher import LedgerCursor
from fedledger_registry.evidence.export import SEAL_REQUEST_SECONDS, seals_awaiting
from fedledger_registry.replay.rules.membership import MAX_CLOCK_SKEW
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import Seal


class EvidenceAttester:
    """Countersigns an attestation if, in the verified history, its head was current at its date."""

    def __init__(self, session: ConsortiumSession) -> None:
        self._session = session
        self._cursor = LedgerCursor()
        self._queue = RetryQueue("The attestation", self._countersign)

    def on_ledger_update(self, state: State) -> None:
        """Queue the unexpired attestations that are new in `state`, and sign those that are due."""
        min_date = self._session.ledger.get_time() - SEAL_REQUEST_SECONDS
        records = self._cursor.list_new_records(state, min_block_time=min_date - MAX_CLOCK_SKEW)
        for record in records:
            if isinstance(record.statement, Seal) and record.statement.date > min_date:
                self._queue.add(record.statement)
        self._cursor = LedgerCursor.from_state(state)
        self._queue.process_due()

    def _countersign(self, attestation: Seal) -> None:
        ledger = self._session.ledger
        member = self._session.member
        if not (member and member.is_active):
            return
        if attestation in seals_awaiting(ledger.state, member.id, ledger.get_time()):
            self._session.submit(attestation)
