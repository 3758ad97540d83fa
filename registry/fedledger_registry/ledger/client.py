"""The ledger client that the hub and the nodes use."""

import secrets
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from fedledger_registry.errors import ConflictError, RateLimitError, TooLargeError, UnavailableError
from fedledger_registry.http.settings import ClientConfig
from fedledger_registry.identity import KeySigner, Signer
from fedledger_registry.ledger import abi
from fedledger_registry.ledger.connection import ChainConnection, Receipt
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.ledger.follower import Follower
from fedledger_registry.ledger.protocol import is_statement_log
from fedledger_registry.ledger.rpc import RpcError, RpcProvider
from fedledger_registry.replay.state import State
from fedledger_registry.replay.transition import apply_record
from fedledger_registry.retry import Backoff, retry_call
from fedledger_registry.statements.kinds import Statement
from fedledger_registry.statements.signed import LedgerRecord, SignedStatement, UnsignedStatement

MAX_BATCH = 32
"""The maximum number of statements in one transaction."""

DELIVERY_TIMEOUT = 60.0
"""The seconds for which signed statements are resent while the chain is unavailable."""

DELIVERY_BACKOFF = Backoff(0.25, 0.25)

_STATEMENT_LIFETIME = 600
_SIGNING_ATTEMPTS = 6
_NONCE_JITTER = 32


class Ledger(Follower):
    """A thread-safe client that reads a consortium's ledger and submits statements to it."""

    def __init__(
        self,
        consortium: Consortium,
        client_config: ClientConfig | None = None,
        *,
        payer: KeySigner | None = None,
        witness: Path | None = None,
        checkpoint: Path | None = None,
    ) -> None:
        """Configure the client. Nothing is fetched before the first call.

        Args:
            consortium: The consortium file's content.
            client_config: The TLS and proxy settings for the chain.
            payer: A funded account, for a chain that charges for gas.
            witness: A file for the last head seen, so that lost history is detected after a
                restart too.
            checkpoint: A database for the replayed state, so that a start need not replay it.
        """
        rpc = RpcProvider(consortium.rpc_url, client_config, token=consortium.rpc_token)
        super().__init__(consortium, ChainConnection(rpc, payer), witness, checkpoint)
        self._last_nonces: dict[str, int] = {}
        self._nonce_lock = threading.Lock()
        self._closed = threading.Event()

    def submit(
        self,
        signer: Signer,
        *statements: Statement,
        before_send: Callable[[], None] | None = None,
    ) -> str:
        """Sign statements and record them atomically. Afterwards `state` contains them.

        If the chain becomes unavailable meanwhile, they are resent, and recorded only once.

        Args:
            signer: The member's signer.
            *statements: From 1 to `MAX_BATCH` statements.
            before_send: Called once, after the statements have passed the simulation and before
                they first leave this process. If it raises, nothing is sent.

        Returns:
            The hash of the transaction that recorded them.

        Raises:
            ConflictError: The ledger's state rules a statement out. None is recorded.
            ForbiddenError: The signer may not submit a statement. None is recorded.
            TooLargeError: There are no statements, or too many.
            HistoryError: The chain has lost history. Nothing is signed.
            UnavailableError: The outcome is unknown, so check the state before you retry.
        """
        if not 0 < len(statements) <= MAX_BATCH:
            raise TooLargeError(
                f"A transaction takes 1 to {MAX_BATCH} statements, not {len(statements)}."
            )
        for attempt in range(_SIGNING_ATTEMPTS):
            state = self.sync()
            batch = [self._sign(state, signer, statement) for statement in statements]
            self._simulate_batch(state, batch)
            if before_send and not attempt:
                before_send()
            transactions = self._deliver(batch, len(state.records))
            statements = tuple(
                signed.payload.statement
                for signed in batch
                if signed.payload.digest not in transactions
            )
            if not statements:
                return transactions[batch[-1].payload.digest]
            # Another transaction came first. Either the next simulation raises the conflict, or
            # only the nonce or the anchor became stale, which a new signature corrects. The jitter
            # separates this process's nonces from those of another process with the same key.
            with self._nonce_lock:
                self._last_nonces[signer.address] += secrets.randbelow(_NONCE_JITTER)
        raise self._fetch_revert_error(batch)

    def relay(self, *batch: SignedStatement) -> str:
        """Record the statements in `batch`, which are already signed.

        The contract skips those that are already recorded, and reverts if all of them are.

        Returns:
            The transaction's hash.

        Raises:
            FedledgerError: The contract reverted, or the chain is unavailable.
        """
        receipt = self._transact(batch)
        if not int(receipt["status"], 16):
            raise self._fetch_revert_error(batch)
        self.sync()
        return str(receipt["transactionHash"])

    def close(self) -> None:
        """Stop resending statements, save the checkpoint and close the connection."""
        self._closed.set()
        super().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sign(self, state: State, signer: Signer, statement: Statement) -> SignedStatement:
        address = signer.address
        with self._nonce_lock:
            nonce = max(state.get_next_nonce(address), self._last_nonces.get(address, 0) + 1)
            self._last_nonces[address] = nonce
        expires = self.get_time() + _STATEMENT_LIFETIME
        return signer.sign(
            UnsignedStatement(state.domain, statement, address, nonce, expires, state.head)
        )

    def _simulate_batch(self, state: State, batch: Sequence[SignedStatement]) -> None:
        """Raise the error with which the contract would revert `batch` in `state`, if any."""
        simulated_state = state.copy()
        now = self.get_time()
        for signed in batch:
            apply_record(simulated_state, LedgerRecord(signed, now, ""))

    def _deliver(self, batch: Sequence[SignedStatement], record_count: int) -> dict[bytes, str]:
        """Send `batch`, and return the transactions of the records after the first `record_count`.

        Resending is safe, because the contract records each signed statement only once.
        """
        may_be_recorded = False

        def send_batch() -> dict[bytes, str]:
            nonlocal may_be_recorded
            if may_be_recorded:
                transactions = _index_transactions(self.sync(), record_count)
                if batch[-1].payload.digest in transactions:
                    return transactions
            may_be_recorded = True
            logs = list(filter(is_statement_log, self._transact(batch)["logs"]))
            return _index_transactions(self._apply_receipt_logs(logs), record_count)

        return retry_call(
            send_batch,
            retry_on=(UnavailableError, RateLimitError),
            should_retry=lambda error: not isinstance(error, RpcError) or error.is_transient,
            backoff=DELIVERY_BACKOFF,
            timeout=DELIVERY_TIMEOUT,
            cancelled=self._closed,
        )

    def _transact(self, batch: Sequence[SignedStatement]) -> Receipt:
        return self._connection.transact(self.consortium.contract, _encode_batch(batch))

    def _fetch_revert_error(self, batch: Sequence[SignedStatement]) -> Exception:
        """Simulate `batch` on the chain, because a receipt does not hold the revert reason."""
        try:
            self._connection.call(self.consortium.contract, _encode_batch(batch))
        except RpcError as error:
            return abi.decode_revert_error(error.data) or error
        return ConflictError("The contract rejected the statements.", "Check the clock, and retry.")


def _encode_batch(batch: Sequence[SignedStatement]) -> bytes:
    return abi.encode_submit_call([abi.to_contract_struct(signed) for signed in batch])


def _index_transactions(state: State, start_index: int) -> dict[bytes, str]:
    """Map the statement digest of each record from `start_index` on to its transaction hash."""
    records = state.records[start_index:]
    return {record.signed.payload.digest: record.transaction for record in records}
