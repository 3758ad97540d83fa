"""Retrying through an unreachable chain or hub, or a full disk, while a round is open."""

import logging
import threading
import time
from collections.abc import Callable

from fedledger_node.consortium.session import ConsortiumSession
from fedledger_registry.errors import (
    ConflictError,
    FedledgerError,
    ForbiddenError,
    RateLimitError,
    UnavailableError,
)
from fedledger_registry.replay.entries import Round, RoundStatus
from fedledger_registry.retry import Backoff, retry_call
from fedledger_registry.statements.kinds import Statement

OPEN_STATUSES = (RoundStatus.JOINING, RoundStatus.TRAINING)
_TRANSIENT_ERRORS = (UnavailableError, RateLimitError)
_BACKOFF = Backoff(initial_delay=0.05, max_delay=0.5)
_logger = logging.getLogger(__name__)


class RoundRetryPolicy:
    """Retries transient errors while `round_id` awaits this bank and `cancelled` is not set."""

    def __init__(
        self, session: ConsortiumSession, round_id: int, cancelled: threading.Event
    ) -> None:
        self._session = session
        self._round_id = round_id
        self._cancelled = cancelled

    def call[Result](
        self,
        function: Callable[[], Result],
        retry_on: tuple[type[FedledgerError], ...] = _TRANSIENT_ERRORS,
    ) -> Result:
        """Return the result of `function`, retrying the errors in `retry_on`.

        Raises:
            FedledgerError: The last error, once the round no longer awaits this bank or
                `cancelled` is set.
        """
        logged_type: type[Exception] | None = None
        cpu_time = time.thread_time()

        def should_retry(error: Exception) -> bool:
            nonlocal logged_type, cpu_time
            if self._cancelled.is_set() or not self._is_bank_awaited():
                return False
            if type(error) is not logged_type:
                _logger.warning("Round %d waits: %s", self._round_id, error)
            logged_type = type(error)
            # Waiting as long as the attempt computed keeps retries below half of one core.
            self._cancelled.wait(time.thread_time() - cpu_time)
            cpu_time = time.thread_time()
            return True

        return retry_call(
            function,
            retry_on=retry_on,
            backoff=_BACKOFF,
            should_retry=should_retry,
            cancelled=self._cancelled,
        )

    def submit_idempotently(
        self, statement: Statement, is_recorded: Callable[[Round], bool]
    ) -> None:
        """Submit `statement`, unless an earlier attempt or process has recorded it.

        Args:
            statement: A statement about this round.
            is_recorded: Returns whether the given state of the round includes `statement`.

        Raises:
            FedledgerError: The ledger rejected `statement`, or `call` stopped retrying.
        """
        ledger = self._session.ledger

        def submit() -> None:
            try:
                if not is_recorded(ledger.state.get_round(self._round_id)):
                    self._session.submit(statement)
            except ForbiddenError, ConflictError:
                if not is_recorded(ledger.sync().get_round(self._round_id)):
                    raise

        self.call(submit)

    def _is_bank_awaited(self) -> bool:
        ledger = self._session.ledger
        round_ = ledger.state.get_round(self._round_id)
        status = round_.get_status(ledger.get_time())
        if status is RoundStatus.TRAINING:
            return self._session.member_id in round_.joins
        return status is RoundStatus.JOINING
