"""The protocol of one bank in one round: validate, join, train and submit the result.

After a restart the same steps run again, and the round's journal makes them send the same bytes.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import psutil

from fedledger_node.consortium.agreements import AgreementStore, SignedAgreement
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.federation.gather import AllGatherFederation
from fedledger_node.federation.keys import (
    AggregationTransport,
    derive_public_key,
    exchange_round_keys,
)
from fedledger_node.federation.seam import Alone
from fedledger_node.federation.secure_aggregation import Masked
from fedledger_node.model.file import Model
from fedledger_node.rounds.executor import RoundExecutor
from fedledger_node.rounds.inputs import RoundInputs, RoundInputSelector
from fedledger_node.rounds.long_term_keys import derive_roster_weight, get_long_term_secret
from fedledger_node.rounds.retry_policy import RoundRetryPolicy
from fedledger_node.rounds.row_history import is_round_checked
from fedledger_node.runtime.background import BackgroundThreads
from fedledger_node.schemas.rounds import Progress, Usage
from fedledger_node.storage.files import UsageStore
from fedledger_node.storage.round_journal import CannotResumeError, RoundJournal
from fedledger_node.storage.training_tables import RoundRepository
from fedledger_node.training.plan import HOMOMORPHIC, DifferentReleaseError, Plan
from fedledger_node.training.sharded.errors import ClusterError
from fedledger_node.versions.lineage import VersionLineage
from fedledger_node.versions.store import VersionStore
from fedledger_registry.canonical import compute_sha256, encode_canonical_json
from fedledger_registry.errors import ConflictError, IntegrityError, UnavailableError
from fedledger_registry.hub.aggregation_client import AggregationClient
from fedledger_registry.replay.entries import Round, RoundStatus
from fedledger_registry.replay.policy import MIN_SECURE_ROSTER_SIZE
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import CloseRoster, DeclineReason, Join, Push
from fedledger_registry.storage.files import DiskFullError

MIN_COUNTED_ROWS = 100
"""A bank with fewer rows does not count towards `MIN_SECURE_ROSTER_SIZE`."""

_MEMORY_SAMPLE_SECONDS = 0.05
_ROSTER_GRACE_SECONDS = 2


class _PreparedRound(NamedTuple):
    """The state that is stored before the bank joins, and that a restart recovers."""

    inputs: RoundInputs
    secret: bytes
    salt: str


class Participation:
    """One bank's part in `round_`. One thread calls `run`, and any thread can call `cancel`.

    Attributes:
        progress: The progress of the training, or None before it starts.
    """

    def __init__(
        self,
        round_: Round,
        journal: RoundJournal,
        *,
        session: ConsortiumSession,
        agreements: AgreementStore,
        versions: VersionStore,
        lineage: VersionLineage,
        selector: RoundInputSelector,
        executor: RoundExecutor,
        repository: RoundRepository,
        usage_store: UsageStore,
    ) -> None:
        self._round = round_
        self._journal = journal
        self._session = session
        self._agreements = agreements
        self._versions = versions
        self._lineage = lineage
        self._selector = selector
        self._executor = executor
        self._repository = repository
        self._usage_store = usage_store
        self._cancelled = threading.Event()
        self._retries = RoundRetryPolicy(session, round_.id, self._cancelled)
        self._connection: AggregationClient | None = None
        self._phase_failure_reason = DeclineReason.OUTSIDE_AGREEMENT
        self.progress: Progress | None = None

    def run(self) -> None:
        """Take part until the result is on the ledger or the round has ended without this bank.

        Raises:
            Exception: The bank cannot continue. `get_decline_reason` maps it to a ledger code.
        """
        round_id = self._round.id
        signed, plan = self._validate_plan()
        source_model = self._retries.call(
            lambda: self._lineage.load_source_model(self._round.agreement, signed.task, plan)
        )

        # All causes that depend on the rows share one code, which thus says little about them.
        self._phase_failure_reason = DeclineReason.NO_DATA
        inputs, secret, salt = self._try_resume(signed, plan) or self._start(signed, plan)
        if (
            inputs.smallest_row_count < MIN_COUNTED_ROWS
            and is_round_checked(self._round)
            and not signed.policy.updates_visible
        ):
            self._retries.call(partial(self._wait_for_other_banks, inputs.smallest_row_count))

        self._phase_failure_reason = DeclineReason.TRAINING_FAILED
        member_id = self._session.member_id
        join = Join(round_id, derive_public_key(secret).hex(), inputs.commitment)
        self._retries.submit_idempotently(join, lambda round_: member_id in round_.joins)
        self._retries.call(self._wait_for_roster)
        if self._round.get_status(self._session.ledger.get_time()) is not RoundStatus.TRAINING:
            return
        if self._round.joins[member_id] != join:
            raise CannotResumeError("it joined under another key")

        with self._measure_usage():
            train = partial(self._train, inputs, secret, source_model)
            model, contribution = self._retries.call(train, retry_on=(DiskFullError,))
            content = model.to_bytes()
        digest = self._retries.call(lambda: self._versions.save_file(content))
        result = Push(round_id, compute_sha256(bytes.fromhex(salt) + contribution), digest)
        self._retries.submit_idempotently(result, lambda round_: member_id in round_.results)

    def cancel(self) -> None:
        """Make `run` raise at its next wait, sum or progress report."""
        self._cancelled.set()
        if connection := self._connection:
            connection.cancel()

    def get_decline_reason(self, error: Exception) -> DeclineReason:
        """Return the ledger's reason code for an `error` that `run` raised."""
        if isinstance(error, DifferentReleaseError):
            return DeclineReason.DIFFERENT_RELEASE
        if isinstance(error, CannotResumeError):
            return DeclineReason.CANNOT_RESUME
        if isinstance(error, ClusterError):
            return DeclineReason.CLUSTER_UNAVAILABLE
        if isinstance(error, DiskFullError):
            return DeclineReason.OTHER
        if self._phase_failure_reason is DeclineReason.TRAINING_FAILED:
            if isinstance(error, IntegrityError):
                return DeclineReason.TOTALS_ALTERED
            if isinstance(error, UnavailableError):
                return DeclineReason.HUB_UNAVAILABLE
        return self._phase_failure_reason

    def _validate_plan(self) -> tuple[SignedAgreement, Plan]:
        signed = self._agreements.find_signed(self._round.agreement)
        if signed is None:
            raise ConflictError(
                f"This node has no signed copy of agreement {self._round.agreement}.",
                "Sign it again, to name a data set.",
            )
        plan = Plan.from_proposal(self._round.plan)
        plan.check_hub_disclosure(signed.policy, self._round.agreement)
        plan.check_against(signed.policy)
        if plan.budget_units != self._round.budget:
            raise ConflictError(
                "The ledger did not charge the budget that the plan spends: it charged "
                f"{self._round.budget} units instead of {plan.budget_units}."
            )
        return signed, plan

    def _start(self, signed: SignedAgreement, plan: Plan) -> _PreparedRound:
        """Select the bank's rows, and store what a restart needs to resume the round."""
        self._retries.call(self._journal.erase)  # An earlier seed must not be used with new rows.
        select_inputs = partial(self._selector.select_inputs, self._round, plan, signed)
        inputs = self._retries.call(select_inputs, retry_on=(DiskFullError,))
        salt = secrets.token_hex(32)

        def store_round() -> bytes:
            self._repository.save(self._round.id, inputs.selection, salt, inputs.fallback)
            return self._journal.create(get_long_term_secret(self._session.identity))

        return _PreparedRound(inputs, self._retries.call(store_round), salt)

    def _try_resume(self, signed: SignedAgreement, plan: Plan) -> _PreparedRound | None:
        """Return the round as an earlier process stored it, or None if it can start again.

        That process's join may still be pending, so a stored round is used even without a join on
        the ledger.

        Raises:
            CannotResumeError: The bank has joined, and the stored state is missing or unsafe.
        """
        join = self._round.joins.get(self._session.member_id)
        try:
            secret = self._journal.resume(get_long_term_secret(self._session.identity))
            selection = self._repository.find_selection(self._round.id)
            salt = self._repository.find_salt(self._round.id)
            is_other_key = join and join.round_key != derive_public_key(secret).hex()
            if not (selection and salt) or is_other_key:
                raise CannotResumeError(
                    "its directory was copied or restored, or its keys replaced"
                )
        except CannotResumeError:
            if join:
                raise
            return None
        prepare = partial(self._selector.prepare_inputs, self._round, plan, signed, selection)
        return _PreparedRound(self._retries.call(prepare, retry_on=(DiskFullError,)), secret, salt)

    def _wait_for_other_banks(self, row_count: int) -> None:
        """Wait until enough other banks have joined to hide each other without this one.

        Every bank with too few rows waits like this, so the first banks to join all have enough.

        Raises:
            ConflictError: Too few other banks can still join.
        """
        ledger = self._session.ledger
        own_ids = {self._session.member_id}

        def has_enough_banks(state: State) -> bool:
            self._raise_if_cancelled()
            round_ = state.get_round(self._round.id)
            if len(round_.joins.keys() - own_ids) >= MIN_SECURE_ROSTER_SIZE:
                return True
            candidate_ids = round_.participants - round_.declines.keys() - own_ids
            is_joining = round_.get_status(ledger.get_time()) is RoundStatus.JOINING
            if len(candidate_ids) < MIN_SECURE_ROSTER_SIZE or not is_joining:
                raise ConflictError(
                    f"This bank has only {row_count} training or holdout rows, and it takes "
                    f"{MIN_COUNTED_ROWS} to hide another bank's part of a sum. So it joins only "
                    f"after {MIN_SECURE_ROSTER_SIZE} other banks, and fewer did.",
                    "Register more rows, or amend the agreement to add a participant.",
                )
            return False

        timeout = self._round.deadline - ledger.get_time() + _ROSTER_GRACE_SECONDS
        ledger.wait(has_enough_banks, timeout, "the other banks' joins")

    def _wait_for_roster(self) -> None:
        """Wait until the roster is final or the round has ended."""
        ledger = self._session.ledger
        round_id = self._round.id

        def has_joining_ended(state: State) -> bool:
            self._raise_if_cancelled()
            self._round = state.get_round(round_id)
            return self._round.get_status(ledger.get_time()) is not RoundStatus.JOINING

        timeout = self._round.deadline - ledger.get_time() + _ROSTER_GRACE_SECONDS
        ledger.wait(has_joining_ended, timeout, "the roster")
        if not self._round.abort(ledger.get_time()):
            # If only the local clock has passed the join deadline, a chain whose clock lags could
            # still admit another bank. Closing the roster on the ledger prevents that.
            self._retries.submit_idempotently(
                CloseRoster(round_id),
                lambda round_: round_.recorded_status is not RoundStatus.JOINING,
            )
            self._round = ledger.state.get_round(round_id)

    def _train(
        self, inputs: RoundInputs, secret: bytes, source_model: Model | None
    ) -> tuple[Model, bytes]:
        """Return the model, and the bytes that identify this bank's contribution to it."""
        round_ = self._round
        plan = inputs.plan
        if source_model and plan.members:
            return source_model, source_model.to_bytes()
        execute = partial(
            self._executor.execute,
            inputs,
            secret=secret,
            source_model=source_model,
            progress=self._report_progress,
        )
        if len(round_.participants) == 1:
            model = execute(Alone())
            return model, model.to_bytes()
        names = self._session.ledger.state.get_member_names(round_.roster)
        round_keys = [bytes.fromhex(round_.joins[member].round_key) for member in round_.roster]
        context = encode_canonical_json(
            [self._session.ledger.consortium.id, round_.id, round_.plan]
        )
        with self._session.hub.relay(round_.id, round_.deadline) as connection:
            self._connection = connection
            self._raise_if_cancelled()
            keys = exchange_round_keys(secret, round_keys, context, connection)
            transport: AggregationTransport = connection
            if plan.aggregation == HOMOMORPHIC:
                from fedledger_node.federation.homomorphic import Encrypting

                transport = Encrypting(keys, connection)
            policy = inputs.signed.policy
            blur = plan.params.blur
            # A private round's noise is calibrated to unweighted rows.
            weight = 1.0 if plan.budget else derive_roster_weight(self._session.identity, names)
            federation = (
                AllGatherFederation(keys, transport, blur, policy, self._record_vector, weight)
                if policy.updates_visible
                else Masked(keys, transport, blur, self._record_vector, weight)
            )
            model = execute(federation)
        return model, federation.contribution

    def _record_vector(self, sum_number: int, digest: bytes) -> None:
        self._retries.call(lambda: self._journal.record(sum_number, digest))

    def _report_progress(self, completed_count: int, total_count: int) -> None:
        self._raise_if_cancelled()
        self.progress = Progress(done=completed_count, total=total_count)

    def _raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise UnavailableError("The node is shutting down.")

    @contextmanager
    def _measure_usage(self) -> Iterator[None]:
        """Store the CPU time and peak memory of the whole process, since libraries use threads."""
        process = psutil.Process()
        start_cpu_time = time.process_time()
        peak_bytes = 0

        def sample_memory() -> None:
            nonlocal peak_bytes
            peak_bytes = max(peak_bytes, process.memory_info().rss)

        with closing(BackgroundThreads()) as threads:
            interval = _MEMORY_SAMPLE_SECONDS
            threads.run_periodically(
                "memory sampler", sample_memory, interval=interval, error_interval=interval
            )
            yield
        sample_memory()
        usage = Usage(processor_seconds=time.process_time() - start_cpu_time, peak_bytes=peak_bytes)
        with suppress(DiskFullError):  # A round must not fail for lack of space for its statistics.
            self._usage_store.save(self._round.id, usage)
