"""Proposing rounds at fixed intervals."""

import math
import threading
import time

from fedledger_node.access.audit import AuditLog, add_audit_detail, get_calling_person
from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.datasets.service import DatasetService
from fedledger_node.rounds.service import RoundProposer
from fedledger_node.schemas.monitoring import ScheduleInfo, ScheduleRequest
from fedledger_node.storage.training_tables import RoundRepository, ScheduleRepository
from fedledger_registry.errors import (
    ConflictError,
    FedledgerError,
    InvalidInputError,
    NotFoundError,
)
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.replay.entries import AgreementStatus
from fedledger_registry.replay.state import State

MAX_SCHEDULES = 100


class ScheduleService:
    """Stores and runs schedules.

    A schedule's next time is stored before its round is proposed, so a crash can skip a run but
    never repeat one.
    """

    def __init__(
        self,
        ledger: Ledger,
        datasets: DatasetService,
        agreements: AgreementStore,
        proposer: RoundProposer,
        audit: AuditLog,
        repository: ScheduleRepository,
        rounds: RoundRepository,
    ) -> None:
        self._ledger = ledger
        self._datasets = datasets
        self._agreements = agreements
        self._proposer = proposer
        self._audit = audit
        self._repository = repository
        self._rounds = rounds
        self._lock = threading.Lock()
        self._earliest_due_time = 0.0

    def list_schedules(self) -> list[ScheduleInfo]:
        """Return all schedules, oldest first."""
        return self._repository.list_all()

    def add_schedule(self, request: ScheduleRequest) -> ScheduleInfo:
        """Store a schedule that proposes rounds in the caller's name, and return it.

        Raises:
            ConflictError: The agreement is unsigned, has ended or does not allow the plan, or the
                node has `MAX_SCHEDULES` schedules.
            InvalidInputError: The plan or the time of the first run is invalid.
        """
        agreement_id = request.round.agreement
        self._proposer.build_plan(request.round)
        state = self._ledger.state
        if reason := self._find_end_reason(state, agreement_id):
            raise ConflictError(reason)
        if not self._agreements.find_signed(agreement_id):
            raise ConflictError(f"This bank has not signed agreement {agreement_id}.")
        first_time = request.first.timestamp() if request.first else time.time()
        if not 0 < first_time < state.get_agreement(agreement_id).terms.expiry:
            raise InvalidInputError(
                f"first={request.first} must lie between 1970 and the agreement's expiry."
            )
        with self._lock:
            if len(self.list_schedules()) >= MAX_SCHEDULES:
                raise ConflictError(
                    f"A node can have at most {MAX_SCHEDULES} schedules.", "Remove one."
                )
            schedule = self._repository.add(request, get_calling_person(), first_time)
            self._earliest_due_time = 0.0
        add_audit_detail(f"schedule {schedule.id}")
        return schedule

    def remove_schedule(self, schedule_id: int) -> ScheduleInfo:
        """Delete and return the schedule `schedule_id`, or raise `NotFoundError`."""
        with self._lock:
            if schedule := self._repository.delete(schedule_id):
                return schedule
        raise NotFoundError(f"This node has no schedule {schedule_id}.")

    def on_ledger_update(self, _: State) -> None:
        """Run the schedules that are due.

        Raises:
            UnavailableError: The chain is unreachable. The schedules remain due.
        """
        if time.time() < self._earliest_due_time:
            return
        with self._lock:
            for schedule, due_time in self._repository.list_due(time.time()):
                self._run_schedule(schedule, due_time)
            self._earliest_due_time = self._repository.find_earliest_time() or math.inf

    def _run_schedule(self, schedule: ScheduleInfo, due_time: float) -> None:
        """Run `schedule` once, however many of its intervals have passed since `due_time`."""
        request = schedule.request
        state = self._ledger.sync()
        if end_reason := self._find_end_reason(state, request.round.agreement):
            self._repository.set_next_time(schedule.id, None, end_reason)
            return
        interval = request.every_seconds
        next_time = due_time + interval * (1 + (time.time() - due_time) // interval)
        skip_reason = self._find_skip_reason(state, request)
        outcome = skip_reason or "A round was being proposed."
        self._repository.set_next_time(schedule.id, next_time, outcome)
        if skip_reason:
            return
        try:
            with self._audit.act_on_behalf_of(schedule.person, f"schedule {schedule.id}"):
                round_id = self._proposer.propose(request.round)
            self._repository.set_outcome(schedule.id, f"Proposed round {round_id}.", round_id)
        except FedledgerError as error:
            self._repository.set_outcome(schedule.id, error.cause)

    def _find_end_reason(self, state: State, agreement_id: int) -> str | None:
        agreement = state.get_agreement(agreement_id)
        status = agreement.get_status(self._ledger.get_time())
        if status not in (AgreementStatus.PROPOSED, AgreementStatus.IN_FORCE):
            return f"Agreement {agreement_id} is {status}."
        if agreement.round_count >= agreement.terms.max_rounds:
            return f"Agreement {agreement_id} has no rounds left."
        return None

    def _find_skip_reason(self, state: State, request: ScheduleRequest) -> str | None:
        agreement_id = request.round.agreement
        for round_ in state.list_open_rounds(self._ledger.get_time()):
            if round_.agreement == agreement_id:
                return f"Skipped: round {round_.id} is still open."
        if request.only_new_rows and (signed := self._agreements.find_signed(agreement_id)):
            published_ids = (
                round_.id
                for round_ in state.rounds.iter_newest_first()
                if round_.agreement == agreement_id and round_.version
            )
            last_round_id = next(published_ids, 0)
            newest_digest = self._datasets.get_newest_snapshot(signed.dataset).digest
            last_data = self._rounds.find_training_data(last_round_id)
            fallback = self._rounds.find_fallback(last_round_id)
            if fallback and fallback.skipped_snapshot_digest == newest_digest:
                return f"Skipped: this bank's rows changed too little for round {last_round_id}."
            if last_data and last_data.snapshot_digest == newest_digest:
                return f"Skipped: this bank has no new rows since round {last_round_id}."
        return None
