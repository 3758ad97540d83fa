"""Keeping a verified state synchronized with a chain."""

import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from fedledger_registry.errors import IntegrityError, UnavailableError
from fedledger_registry.ledger import abi
from fedledger_registry.ledger.checkpoint import Checkpoint
from fedledger_registry.ledger.connection import ChainConnection
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.ledger.protocol import Log
from fedledger_registry.replay.state import State, get_statement_count
from fedledger_registry.replay.transition import apply_accepted_record, compute_next_head
from fedledger_registry.storage.ledger_files import read_head_file, write_head_file

CHECKPOINT_INTERVAL = 256
"""The number of new statements after which the state is saved. It is also saved on close."""

_LONG_POLL_TIMEOUT = 1.0
_MIN_CLOCK_CORRECTION = 10.0
"""A smaller offset may only mean that a busy server has sent a stale `Date` header."""
_MAX_CLOCK_CORRECTION = 3600.0
"""It bounds how long a lying server can make an expired agreement or round seem open."""


class LedgerTimeoutError(UnavailableError):
    """The ledger did not reach the expected state before the timeout."""


class HistoryError(IntegrityError):
    """The chain no longer holds statements that it returned earlier."""

    def __init__(self, statement_count: int) -> None:
        """Report the `statement_count` statements that the chain should have."""
        super().__init__(
            f"The chain's history does not continue the {statement_count} statements seen before.",
            "Nothing is signed until it does. Check the chain's URL, and have its operator "
            "restore the newest backup. If that history is permanently lost, deploy a successor "
            "from the latest evidence: `fedledger deploy --succeed`.",
        )


class Follower:
    """The read side of `Ledger`: it fetches events and verifies them by replay."""

    def __init__(
        self,
        consortium: Consortium,
        connection: ChainConnection,
        head_file: Path | None,
        checkpoint_file: Path | None,
    ) -> None:
        """Follow `consortium` over `connection`. Both files are optional: see `Ledger`."""
        self.consortium = consortium
        self._connection = connection
        self._state = State(consortium)
        self._head_file = head_file
        stored_head = read_head_file(head_file) if head_file else None
        self._checkpoint = Checkpoint(checkpoint_file, consortium) if checkpoint_file else None
        restored = self._checkpoint.load() if self._checkpoint else None
        state, complete_block = restored or (self._state, consortium.deployment_block)
        self._verified_state = state
        """The newest state. A restored one becomes `state` only once the chain has confirmed it."""
        self._complete_block = complete_block
        """A block up to which `_verified_state` certainly has every statement."""
        self._searched_block = complete_block
        self._required_head = max(
            stored_head or self._state.head, state.head, key=get_statement_count
        )
        """The newest head ever seen, which the chain's history must contain."""
        self._state_changed = threading.Condition()
        self._is_polling = False
        self._is_contract_found = False
        self._has_diverged = False

    @property
    def state(self) -> State:
        """The last state seen, without a call to the chain. It is an immutable snapshot."""
        return self._state

    def get_time(self) -> int:
        """Return the later of the local time and the ledger's, which stops on an idle chain.

        A local clock that is fast is corrected by the chain's, by up to an hour. A slow one is not,
        since a server could then make this party sign statements that stay valid for longer.
        """
        offset = self.get_clock_offset() or 0.0
        correction = min(offset, _MAX_CLOCK_CORRECTION) if offset >= _MIN_CLOCK_CORRECTION else 0.0
        return max(int(time.time() - correction), self._state.time)

    def get_clock_offset(self) -> float | None:
        """Return the seconds by which the local clock is ahead of the chain's server, if known."""
        return self._connection.rpc.get_clock_offset()

    def sync(self) -> State:
        """Fetch and verify the new statements, and return the resulting state.

        Raises:
            HistoryError: The chain has lost history.
            IntegrityError: The chain sent an invalid statement.
            UnavailableError: The chain cannot be reached, or does not hold the contract.
        """
        return self._fetch(0.0)

    def follow(self, previous: State, timeout: float) -> State:
        """Return the first state after `previous`, or `previous` itself after `timeout` seconds.

        Of the threads that call this, one polls the chain and the others wait for its result.
        """
        deadline = time.monotonic() + timeout
        if self._has_diverged:  # Otherwise only the polling thread would get the `HistoryError`.
            self.sync()
        while self._state is previous and (remaining := deadline - time.monotonic()) > 0:
            with self._state_changed:
                if self._is_polling:
                    self._state_changed.wait_for(
                        lambda: self._state is not previous or not self._is_polling, remaining
                    )
                    continue
                self._is_polling = True
            try:
                self._fetch(min(remaining, _LONG_POLL_TIMEOUT) if self._is_contract_found else 0.0)
            finally:
                with self._state_changed:
                    self._is_polling = False
                    self._state_changed.notify_all()
        return self._state

    def wait[T](
        self, predicate: Callable[[State], T | None], timeout: float, description: str = ""
    ) -> T:
        """Wait until a condition on the state holds.

        Args:
            predicate: Called for each new state and once a second, so it may depend on the time.
            timeout: The seconds to wait, at most.
            description: A noun phrase for the expected result, for the error message.

        Returns:
            The first true value that `predicate` returns.

        Raises:
            LedgerTimeoutError: `predicate` returned no true value within `timeout`.
        """
        deadline = time.monotonic() + timeout
        state = self._state
        while not (result := predicate(state)):
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                expected = description or "the expected state"
                raise LedgerTimeoutError(
                    f"The ledger did not show {expected} in {timeout:g} seconds."
                )
            state = self.follow(state, min(remaining, _LONG_POLL_TIMEOUT))
        return result

    def close(self) -> None:
        """Close the connection and save the checkpoint."""
        self._connection.rpc.close()
        with self._state_changed:
            checkpoint = self._checkpoint
            self._checkpoint = None
            if checkpoint:
                if self._verified_state.records.added:
                    checkpoint.save(self._verified_state, self._complete_block)
                checkpoint.close()

    def _fetch(self, timeout: float) -> State:
        with self._state_changed:
            after_block = self._searched_block
            known_head = self._verified_state.head
            required_count = get_statement_count(self._required_head)
        try:
            if not self._is_contract_found:
                self._find_contract(required_count)
            contract = self.consortium.contract
            batch = self._connection.fetch_logs(contract, after_block, known_head, timeout)
            with self._state_changed:
                state, complete_block = self._replay_logs(batch.logs)
                chain_head = batch.head or state.heads[0]
                if not (
                    get_statement_count(chain_head) >= required_count
                    and state.has_head(chain_head)
                    and state.has_head(self._required_head)
                ):
                    raise HistoryError(required_count)
                state = self._publish_state(state, complete_block)
                # A chain may lose blocks that held no statement, and reuse their numbers.
                if batch.last_block < after_block:
                    self._searched_block = batch.last_block
                else:
                    self._searched_block = max(self._searched_block, batch.last_block)
                self._has_diverged = False
                return state
        except HistoryError:
            self._searched_block = self._complete_block
            self._has_diverged = True
            raise

    def _find_contract(self, required_count: int) -> None:
        consortium = self.consortium
        is_same_chain = self._connection.chain_id == consortium.chain_id
        self._is_contract_found = is_same_chain and self._connection.has_code(consortium.contract)
        if self._is_contract_found:
            return
        if required_count:
            raise HistoryError(required_count)
        raise UnavailableError(
            f"The chain does not hold the consortium {consortium.id}.",
            "Check the RPC URL, and that the chain was started on its own directory.",
        )

    def _apply_receipt_logs(self, logs: list[Log]) -> State:
        """Apply a receipt's events, which saves a request unless unseen statements precede them."""
        with self._state_changed:
            if logs and get_statement_count(abi.get_log_head(logs[0])) <= len(self._state.heads):
                return self._publish_state(*self._replay_logs(logs))
        return self.sync()

    def _replay_logs(self, logs: Iterable[Log]) -> tuple[State, int]:
        """Return the verified state after `logs`, and the block up to which it is complete."""
        state = self._verified_state
        complete_block = self._complete_block
        for log in logs:
            head = abi.get_log_head(log)
            if state.has_head(head):
                continue
            record = abi.decode_record(log, state.domain)
            if head != compute_next_head(state, record):
                raise HistoryError(
                    max(len(state.records), get_statement_count(self._required_head))
                )
            if state is self._verified_state:
                state = state.copy()
            apply_accepted_record(state, record)
            complete_block = int(log["blockNumber"], 16) - 1  # The block may hold more statements.
        return state, complete_block

    def _publish_state(self, state: State, complete_block: int) -> State:
        """Make `state` the current one, persist it if that is due, and wake the waiting threads."""
        if state is not self._state:
            if self._checkpoint and len(state.records.added) >= CHECKPOINT_INTERVAL:
                state = self._checkpoint.save(state, complete_block)
            self._state = self._verified_state = state
            self._complete_block = complete_block
            self._required_head = state.head
            self._state_changed.notify_all()
            if self._head_file:
                write_head_file(self._head_file, state.head)
        return state
