"""Proposing rounds, and taking part in each round under an agreement that the bank signed."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.rounds.participation import Participation
from fedledger_node.rounds.retry_policy import RoundRetryPolicy
from fedledger_node.runtime.background import BackgroundThreads
from fedledger_node.schemas.rounds import Progress, RoundRequest
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.round_journal import RoundJournal
from fedledger_node.storage.training_tables import RoundRepository
from fedledger_node.training.plan import Plan
from fedledger_node.versions.lineage import VersionLineage
from fedledger_registry.errors import ConflictError, FedledgerError
from fedledger_registry.replay.entries import Round
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import Decline, DeclineReason, ProposeRound
from fedledger_registry.storage.files import DiskFullError

MAX_CONCURRENT_ROUNDS = 4
"""A node declines any further round, so that no member can exhaust its resources."""

_logger = logging.getLogger(__name__)


class RoundProposer:
    """Validates and proposes rounds."""

    def __init__(
        self, session: ConsortiumSession, agreements: AgreementStore, lineage: VersionLineage
    ) -> None:
        self._session = session
        self._agreements = agreements
        self._lineage = lineage

    def build_plan(self, request: RoundRequest) -> Plan:
        """Return the plan that `request` describes.

        Raises:
            InvalidInputError: The plan's family, mode or parameters are invalid.
            ConflictError: The agreement does not allow the plan, or a source version is unusable.
        """
        state = self._session.ledger.sync()
        plan = Plan.create(**request.model_dump(exclude={"agreement", "join_seconds", "seconds"}))
        policy = state.policy(request.agreement)
        plan = plan.inherit_defaults(policy, request.parameters)
        plan.check_hub_disclosure(policy, request.agreement)
        plan.check_against(policy)
        if len(policy.participants) == 2 and not (policy.updates_visible or plan.members):
            raise ConflictError(
                "With two banks, each can subtract its own part from a sum and read the other's.",
                "Add a third participant, or agree on updates_visible.",
            )
        # An unusable source version must not consume one of the agreement's rounds.
        if plan.source_versions:
            task = self._agreements.fetch_task(request.agreement)
            self._lineage.load_source_model(request.agreement, task, plan)
        return plan

    def propose(self, request: RoundRequest) -> int:
        """Record the round that `request` describes on the ledger, and return its id.

        Raises:
            InvalidInputError: The plan's family, mode or parameters are invalid.
            ConflictError: The agreement does not allow the round, or a source version is unusable.
            UnavailableError: The chain is unreachable.
        """
        plan = self.build_plan(request)
        ledger = self._session.ledger
        now = ledger.get_time()
        expiry = ledger.state.get_agreement(request.agreement).terms.expiry
        deadline = min(now + request.seconds, expiry)
        join_deadline = min(now + request.join_seconds, deadline)
        plan_json = plan.to_bytes().decode()
        transaction = self._session.submit(
            ProposeRound(request.agreement, plan_json, join_deadline, deadline, plan.budget_units)
        )
        return ledger.state.get_round_by_transaction(transaction).id


class RoundRunner:
    """Runs each round that awaits this bank in its own thread, and declines it on an error."""

    def __init__(
        self,
        directory: NodeDirectory,
        session: ConsortiumSession,
        repository: RoundRepository,
        threads: BackgroundThreads,
        create_participation: Callable[[Round, RoundJournal], Participation],
    ) -> None:
        self._directory = directory
        self._session = session
        self._repository = repository
        self._threads = threads
        self._create_participation = create_participation
        self._seen_round_count = 0
        self._orphaned_journal_ids = RoundJournal.list_round_ids(directory)
        """The journals from before this start whose rounds have not been resumed."""
        self._unstored_errors: dict[int, str] = {}
        """The errors for which the disk had no space, by round id."""
        self._running: dict[int, Participation] = {}

    def is_round_running(self) -> bool:
        """Return whether this node is joining or training in any round."""
        return bool(self._running)

    def get_progress(self, round_id: int) -> Progress | None:
        """Return the progress of `round_id` if this node is training in it now."""
        participation = self._running.get(round_id)
        return participation.progress if participation else None

    def get_error(self, round_id: int) -> str | None:
        """Return why this bank left `round_id`, or None.

        The ledger records only a reason code, since the message could reveal the bank's data.
        """
        return self._unstored_errors.get(round_id) or self._repository.find_error(round_id)

    def get_notice(self, round_id: int) -> str | None:
        """Return why this bank used earlier rows in `round_id`, or None if it did not."""
        fallback = self._repository.find_fallback(round_id)
        return fallback.notice if fallback else None

    def on_ledger_update(self, state: State) -> None:
        """Start or resume the open rounds that are new in `state`, and erase unused journals."""
        if len(state.rounds) <= self._seen_round_count:
            return
        member = self._session.member
        for round_ in state.list_open_rounds(self._session.ledger.get_time()):
            awaited_ids = round_.participants - round_.results.keys() - round_.declines.keys()
            if round_.id > self._seen_round_count and member and member.id in awaited_ids:
                self._orphaned_journal_ids.discard(round_.id)
                self._start_round(round_, has_joined=member.id in round_.joins)
        self._seen_round_count = len(state.rounds)
        for round_id in sorted(self._orphaned_journal_ids):
            if round_id <= self._seen_round_count:
                RoundJournal(self._directory, round_id).erase()
                self._orphaned_journal_ids.remove(round_id)

    def cancel_all(self) -> None:
        """Interrupt the running rounds for a shutdown, after `threads.stopping` has been set.

        They are neither declined nor erased, so the node resumes them at its next start.
        """
        for participation in list(self._running.values()):
            participation.cancel()

    def _start_round(self, round_: Round, *, has_joined: bool) -> None:
        journal = RoundJournal(self._directory, round_.id)
        if has_joined or len(self._running) < MAX_CONCURRENT_ROUNDS:
            self._running[round_.id] = self._create_participation(round_, journal)
            function = partial(self._run_round, round_.id, journal)
        else:
            function = partial(self._reject_excess_round, round_.id, journal)
        self._threads.start(f"round {round_.id}", function)

    def _run_round(self, round_id: int, journal: RoundJournal) -> None:
        participation = self._running[round_id]
        decline_reason = None
        try:
            participation.run()
        except Exception as error:
            if self._threads.stopping.is_set():
                journal.close()  # The next start of the node resumes the round.
                return
            is_expected = isinstance(error, FedledgerError)
            if not is_expected:
                _logger.exception("Round %d failed", round_id)
            message = str(error) if is_expected else "The node failed; see its log."
            self._record_error(round_id, message)
            decline_reason = participation.get_decline_reason(error)
        finally:
            del self._running[round_id]
        journal.erase()
        if decline_reason is not None:
            self._decline(round_id, decline_reason)

    def _reject_excess_round(self, round_id: int, journal: RoundJournal) -> None:
        self._record_error(round_id, f"The node is in {MAX_CONCURRENT_ROUNDS} rounds already.")
        self._decline(round_id, DeclineReason.OTHER)
        journal.erase()

    def _record_error(self, round_id: int, message: str) -> None:
        try:
            self._repository.set_error(round_id, message)
        except DiskFullError:
            self._unstored_errors[round_id] = message
        _logger.warning("Leaving round %d: %s", round_id, message)

    def _decline(self, round_id: int, reason: DeclineReason) -> None:
        retries = RoundRetryPolicy(self._session, round_id, self._threads.stopping)
        with suppress(FedledgerError):  # The round has ended, or its deadline will end it.
            retries.submit_idempotently(
                Decline(round_id, reason), lambda round_: self._session.member_id in round_.declines
            )
