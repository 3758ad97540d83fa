"""Comparing the node's clock with those of the chain and the hub."""

import logging
import time

from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.schemas.monitoring import MAX_CLOCK_SKEW_SECONDS

_logger = logging.getLogger(__name__)


class ClockMonitor:
    """Reports a wrong clock, from the responses that the node receives anyway."""

    def __init__(self, session: ConsortiumSession) -> None:
        self._session = session
        self._was_wrong = False

    def get_offset(self) -> float:
        """Return the seconds by which the local clock is ahead, or 0 if nothing shows an offset.

        The reference is the chain's server or, if that sends no `Date` header, the hub.
        """
        ledger = self._session.ledger
        offset = ledger.get_clock_offset()
        if offset is None:
            offset = self._session.hub.get_clock_offset() or 0.0
        # An idle chain's newest statement can be old, so it can only show that this clock is slow.
        lead = time.time() - ledger.state.time
        return min(offset, lead) if lead < 0 else offset

    def log_change(self) -> None:
        """Write a log line if the clock has become wrong, or right again, since the last call."""
        offset = self.get_offset()
        is_wrong = abs(offset) > MAX_CLOCK_SKEW_SECONDS
        if is_wrong and not self._was_wrong:
            _logger.warning(
                "This node's clock is %.0f seconds %s the consortium's. Decisions are logged with "
                "wrong times, and the node may miss rounds. Synchronize the clocks with NTP.",
                abs(offset),
                "ahead of" if offset > 0 else "behind",
            )
        elif self._was_wrong and not is_wrong:
            _logger.info("This node's clock agrees with the consortium's again.")
        self._was_wrong = is_wrong
