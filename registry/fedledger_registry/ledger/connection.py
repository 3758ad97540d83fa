"""Reading logs from a chain and sending transactions to it. The caller verifies the results."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from fedledger_registry.errors import InvalidInputError, UnavailableError
from fedledger_registry.identity import KeySigner
from fedledger_registry.identity.ethereum import (
    BadFunctionCallOutput,
    TxParams,
    Web3,
)
from fedledger_registry.ledger import abi
from fedledger_registry.ledger.protocol import (
    EXECUTION_REVERTED,
    GATEWAY_CLIENT_VERSION,
    RECORDED_TOPIC,
    Log,
)
from fedledger_registry.ledger.rpc import RpcError, RpcProvider, create_web3
from fedledger_registry.retry import Backoff, retry_call
from fedledger_registry.statements.values import keccak

_GATEWAY_GAS_LIMIT = 30_000_000
"""The gas limit of a block on the embedded chain."""

_POLL_INTERVAL = 0.2
_RECEIPT_BACKOFF = Backoff(0.01, _POLL_INTERVAL)
_RECEIPT_TIMEOUT = 120.0
_RESEND_INTERVAL = 5.0
_LOG_RANGE_LIMIT = 5_000
_SUCCESSES_BEFORE_WIDENING = 4

_GAS_HEADROOM = 1_000_000
"""Added to a call's estimate, because an earlier transaction in the same block can raise its cost.

For example, a round's last result also publishes the version.
"""

_GANACHE_GAS_LIMIT = 15_000_000
"""Replaces estimates, which are slow on Ganache for large batches. Shanghai is its last fork."""

_GAS_PER_CALLDATA_BYTE = 80
_FEE_ERROR_PATTERN = re.compile("fee|gas ?price|underpriced|funds|balance", re.IGNORECASE)

type Receipt = dict[str, Any]
"""A transaction's receipt, as plain JSON."""


@dataclass(frozen=True)
class LogBatch:
    """The result of one search for new statements."""

    last_block: int
    """The last block that was searched."""
    logs: list[Log]
    head: str | None
    """A head that the contract had during the search. It may be `None` before any statement."""


@dataclass
class _PendingTransaction:
    """A transaction that was sent, with the hashes of all its versions. At most one is mined."""

    fields: dict[str, Any]
    raw: bytes
    hashes: list[str]
    sent_at: float = field(default_factory=time.monotonic)
    replacement_error: RpcError | None = None


class _NotMinedError(Exception):
    """The transaction has no receipt yet."""


class ChainConnection:
    """A thread-safe connection to a chain through one RPC server."""

    def __init__(self, rpc: RpcProvider, payer: KeySigner | None = None) -> None:
        """Use the provider `rpc`, and pay for gas from `payer`.

        Without a payer, transactions come from a new, unfunded account and offer no fee.
        """
        self.rpc = rpc
        self.web3 = create_web3(rpc)
        self._has_payer = payer is not None
        self._sender = payer or KeySigner()
        self._sender_address = Web3.to_checksum_address(self._sender.address)
        self._next_nonce: int | None = None if payer else 0
        self._send_lock = threading.Lock()
        self._log_range = _LOG_RANGE_LIMIT
        self._log_success_count = 0
        self._get_contract = cache(self._create_contract)

    @cached_property
    def chain_id(self) -> int:
        """The chain's EIP-155 id."""
        return self.web3.eth.chain_id

    @cached_property
    def _client_version(self) -> str:
        try:
            return str(self.web3.client_version)
        except RpcError:
            return ""

    @property
    def _is_gateway(self) -> bool:
        return self._client_version == GATEWAY_CLIENT_VERSION

    def has_code(self, address: str) -> bool:
        """Return whether a contract is deployed at `address`."""
        return bool(self.web3.eth.get_code(Web3.to_checksum_address(address)))

    def call(self, contract: str, data: bytes) -> None:
        """Simulate a call to `contract` with `data`, and raise `RpcError` if it reverts."""
        self.web3.eth.call({"to": Web3.to_checksum_address(contract), "data": data})

    def fetch_logs(
        self, contract: str, after_block: int, known_head: str, timeout: float = 0.0
    ) -> LogBatch:
        """Fetch the `Recorded` events of new blocks.

        Args:
            contract: The ledger's address.
            after_block: The last block that was searched before.
            known_head: The caller's head. If the contract still has it, no logs are requested.
            timeout: The seconds to wait, at most, if there is no new block.

        Returns:
            The events in chain order, with the contract's head.
        """
        if self._is_gateway:
            return self._poll_gateway(contract, after_block, timeout)
        last_block = self.web3.eth.block_number
        if timeout and last_block == after_block:
            time.sleep(min(timeout, _POLL_INTERVAL))
            last_block = self.web3.eth.block_number
        head = self._fetch_head(contract)
        if head == known_head:
            return LogBatch(last_block, [], head)
        # The number is read again, so that the search covers every event that leads to `head`.
        last_block = self.web3.eth.block_number
        logs = self._fetch_log_range(contract, after_block + 1, last_block)
        return LogBatch(last_block, logs, head)

    def transact(self, to: str | None, data: bytes, gas: int | None = None) -> Receipt:
        """Send a transaction and wait until it is mined.

        Args:
            to: The contract to call, or `None` to create one.
            data: The calldata or the creation code.
            gas: The gas limit. By default it is estimated.

        Returns:
            The receipt, whose `status` is `0x0` if the transaction reverted.

        Raises:
            RpcError: The chain rejected the transaction.
            InvalidInputError: The chain charges for gas, and there is no payer.
            UnavailableError: The chain cannot be reached, or did not mine it in time.
        """
        fields: dict[str, Any] = {"data": data, "chainId": self.chain_id}
        if to:
            fields["to"] = Web3.to_checksum_address(to)
        if self._is_gateway:
            # Gas is free and each transaction has its own block, so no estimate is needed.
            return self._transact_on_gateway(fields | {"gas": _GATEWAY_GAS_LIMIT, "gasPrice": 0})
        fields["gas"] = gas or self._estimate_gas(to, data)
        fields |= self._estimate_fees() if self._has_payer else {"gasPrice": 0}
        with self._send_lock:
            fields["nonce"] = self._take_nonce()
            raw = self._sender.sign_transaction(fields)
            self._send_first(raw)
            self._next_nonce = fields["nonce"] + 1
        try:
            return self._wait_for_receipt(_PendingTransaction(fields, raw, [_compute_hash(raw)]))
        except UnavailableError:
            with self._send_lock:
                self._next_nonce = None  # If the chain dropped it, no later nonce would be mined.
            raise

    def _create_contract(self, address: str) -> Any:
        return self.web3.eth.contract(Web3.to_checksum_address(address), abi=abi.ABI)

    def _fetch_head(self, contract: str) -> str | None:
        try:
            return str(self._get_contract(contract).functions.head().call().hex())
        except BadFunctionCallOutput:  # The chain no longer holds the contract.
            return None

    def _poll_gateway(self, contract: str, after_block: int, timeout: float) -> LogBatch:
        logs: list[Log] = []
        while True:
            page = self.rpc("fedledger_follow", contract, after_block, timeout)
            logs += page["logs"]
            if not page["more"]:
                return LogBatch(page["block"], logs, page["head"] and page["head"][2:])
            after_block = page["block"]

    def _fetch_log_range(self, contract: str, from_block: int, last_block: int) -> list[Log]:
        """Page through the blocks, halving the range on an error and doubling it after successes.

        Servers limit the range or the number of results, and each reports that differently.
        """
        logs: list[Log] = []
        log_filter = {"address": contract, "topics": [RECORDED_TOPIC]}
        working_range = self._log_range
        while from_block <= last_block:
            to_block = min(last_block, from_block + self._log_range - 1)
            block_range = {"fromBlock": hex(from_block), "toBlock": hex(to_block)}
            try:
                logs += self.rpc("eth_getLogs", log_filter | block_range)
            except RpcError as error:
                if error.is_transient or to_block == from_block:
                    self._log_range = working_range  # The range did not cause the error.
                    raise
                self._log_range = (to_block - from_block + 1) // 2
                self._log_success_count = 0
                continue
            from_block = to_block + 1
            working_range = self._log_range
            self._log_success_count += 1
            if self._log_success_count % _SUCCESSES_BEFORE_WIDENING == 0:
                self._log_range = min(2 * self._log_range, _LOG_RANGE_LIMIT)
        return logs

    def _estimate_gas(self, to: str | None, data: bytes) -> int:
        request: TxParams = {"from": self._sender_address, "data": data}
        if to is None:
            return self.web3.eth.estimate_gas(request)
        if self._client_version.startswith("Ganache"):
            return _GANACHE_GAS_LIMIT
        request["to"] = Web3.to_checksum_address(to)
        try:
            return self.web3.eth.estimate_gas(request) + _GAS_HEADROOM
        except RpcError as error:
            if not error.is_revert:
                raise
        # The estimate used the last block's time. `CloseRoster` may be valid only in the next one.
        return _GAS_PER_CALLDATA_BYTE * len(data) + _GAS_HEADROOM

    def _estimate_fees(self) -> dict[str, int]:
        """Return a transaction's fee fields. EIP-1559 fees suffice even if the base fee doubles."""
        if self._client_version.startswith("Ganache"):
            # Its miner fails on concurrent EIP-1559 transactions, so it gets legacy ones.
            return {"gasPrice": self.web3.eth.gas_price}
        base_fee = self.web3.eth.fee_history(1, "latest", [])["baseFeePerGas"][-1]
        # Besu can require a minimum gas price above the base fee, and reports it as `gas_price`.
        priority_fee = max(self.web3.eth.max_priority_fee, self.web3.eth.gas_price - base_fee)
        return {"maxFeePerGas": 2 * base_fee + priority_fee, "maxPriorityFeePerGas": priority_fee}

    def _take_nonce(self) -> int:
        """Return the next nonce, and forget it until the caller knows that the chain took it."""
        nonce = self._next_nonce
        self._next_nonce = None
        if nonce is None:
            return self.web3.eth.get_transaction_count(self._sender_address, "pending")
        return nonce

    def _transact_on_gateway(self, fields: dict[str, Any]) -> Receipt:
        with self._send_lock:
            nonce = self._take_nonce()
            raw = self._sender.sign_transaction(fields | {"nonce": nonce})
            try:
                receipt: Receipt = self.rpc("eth_sendRawTransactionSync", Web3.to_hex(raw))
            except RpcError as error:
                if error.code != EXECUTION_REVERTED:
                    raise
                return {"status": "0x0", "logs": []}
            self._next_nonce = nonce + 1
            return receipt

    def _send_first(self, raw: bytes) -> None:
        try:
            self.web3.eth.send_raw_transaction(raw)
        except RpcError as error:
            # Some servers report a revert or a duplicate as an error, although they accepted it.
            with suppress(RpcError):
                if self.rpc("eth_getTransactionByHash", _compute_hash(raw)):
                    return
            if not self._has_payer and _FEE_ERROR_PATTERN.search(error.message):
                raise InvalidInputError(
                    f"{error.cause} It charges for gas.",
                    "Give the key of a funded account with --payer-key-file.",
                ) from error
            raise

    def _wait_for_receipt(self, pending: _PendingTransaction) -> Receipt:
        try:
            return retry_call(
                lambda: self._poll_receipt(pending),
                # An `RpcError` means that the server is starting, or knows a resent transaction.
                retry_on=(_NotMinedError, RpcError),
                backoff=_RECEIPT_BACKOFF,
                timeout=_RECEIPT_TIMEOUT,
            )
        except _NotMinedError, RpcError:
            cause = f"The chain has not mined {pending.hashes[0]} in {_RECEIPT_TIMEOUT:g} seconds."
            if pending.replacement_error:
                cause += f" Raising its fees failed. {pending.replacement_error.cause}"
            raise UnavailableError(
                cause, "It may still be mined, so check the ledger before you retry."
            ) from None

    def _poll_receipt(self, pending: _PendingTransaction) -> Receipt:
        for transaction_hash in pending.hashes:
            if receipt := self.rpc("eth_getTransactionReceipt", transaction_hash):
                return dict(receipt)
        if time.monotonic() > pending.sent_at + _RESEND_INTERVAL:
            pending.sent_at = time.monotonic()
            if not (self._has_payer and self._replace_if_underpriced(pending)):
                # A server that restarts loses its transaction pool.
                self.web3.eth.send_raw_transaction(pending.raw)
        raise _NotMinedError

    def _replace_if_underpriced(self, pending: _PendingTransaction) -> bool:
        """Replace `pending` if the chain's fees have risen above its own, and return whether so.

        Fees follow the chain's, so they do not escalate while the chain is merely stalled.
        """
        fees = self._estimate_fees()
        if all(fee <= pending.fields[name] for name, fee in fees.items()):
            return False
        # A transaction pool accepts a replacement only if both fees rise by at least 10%.
        fields = pending.fields | {
            name: max(fee, pending.fields[name] * 9 // 8 + 1) for name, fee in fees.items()
        }
        raw = self._sender.sign_transaction(fields)
        # The hash is recorded first, since a server may accept the replacement despite an error.
        if (transaction_hash := _compute_hash(raw)) not in pending.hashes:
            pending.hashes.append(transaction_hash)
        try:
            self.web3.eth.send_raw_transaction(raw)
        except RpcError as error:
            pending.replacement_error = error
            return False
        pending.fields = fields
        pending.raw = raw
        pending.replacement_error = None
        return True


def _compute_hash(raw_transaction: bytes) -> str:
    return "0x" + keccak(raw_transaction).hex()
