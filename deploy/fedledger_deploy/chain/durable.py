"""Anvil with a journal and a snapshot, so that no acknowledged transaction is lost in a crash."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from fedledger_deploy.chain.anvil import INVALID_INPUT, Anvil, RpcRejectionError
from fedledger_deploy.storage.chain_directory import ChainDirectory
from fedledger_deploy.storage.chain_journal import ChainJournal, JournalBlock
from fedledger_deploy.storage.chain_snapshot import (
    ChainSnapshot,
    ChainState,
    RpcObject,
    SnapshotError,
)
from fedledger_registry.errors import IntegrityError, UnavailableError
from fedledger_registry.ledger.protocol import EXECUTION_REVERTED, SUBMIT_SELECTOR, is_statement_log
from fedledger_registry.storage.cache_database import discard_cache

# A snapshot is saved whenever either interval is reached, which bounds the replay at a start.
SNAPSHOT_INTERVAL_BLOCKS = 250
SNAPSHOT_INTERVAL_STATEMENTS = 1_500

_CALL_FIELDS = ("from", "to", "gas", "input", "accessList")
_logger = logging.getLogger(__name__)


class DurableChain:
    """The embedded chain. Its journal is the source of truth, and its snapshot is a cache.

    Calls block and must come from one thread, so no caller can read a block before it is on disk.
    """

    def __init__(self, directory: Path, max_ledgers: int = 1) -> None:
        """Start Anvil, and restore the chain from its snapshot and journal.

        Args:
            directory: The data directory, which is created if it does not exist.
            max_ledgers: The maximum number of contracts that can be deployed.

        Raises:
            ConflictError: Another chain is running on `directory`.
            NewerFormatError: A later release wrote the journal or the snapshot.
            IntegrityError: The journal is corrupt, or is older than the snapshot.
        """
        self._files = ChainDirectory(directory)
        self._files.create()
        self._max_ledgers = max_ledgers
        self._journal = ChainJournal(self._files.journal_path)
        try:
            try:
                self._start()
            except SnapshotError:
                self.rebuild_snapshot()
        except BaseException:
            self.close()
            raise

    @property
    def is_running(self) -> bool:
        """Whether Anvil is still running."""
        return self._anvil.is_running

    def call(self, method: str, *params: object) -> Any:
        """Call Anvil's read-only JSON-RPC `method` with `params`, and return the result."""
        return self._anvil.call(method, *params)

    def get_receipt(self, block_number: int) -> RpcObject | None:
        """Return the receipt in the block `block_number`, or `None` if the block is empty."""
        if block_number <= self.snapshot_block_number:
            return self.snapshot.get_receipt(block_number)
        return self._recent_receipts[block_number]

    def estimate_gas(self, transaction: RpcObject) -> str:
        """Return the gas, in hex, that the unsigned `transaction` would need if it were mined now.

        Anvil's own estimate uses the latest block's timestamp, which is stale on an idle chain.

        Raises:
            RpcRejectionError: The transaction is invalid or would revert.
        """
        block_overrides = {"time": hex(self._get_next_timestamp())}
        return str(self.call("eth_estimateGas", transaction, "latest", {}, block_overrides))

    def submit_transaction(self, raw_transaction: str) -> RpcObject:
        """Mine a transaction in its own block, and write the block to the journal.

        Args:
            raw_transaction: The signed transaction, in hex.

        Returns:
            The transaction's receipt.

        Raises:
            RpcRejectionError: The transaction is invalid, or neither deploys nor extends a ledger.
            UnavailableError: The journal cannot be written. The chain then stops.
        """
        timestamp = self._get_next_timestamp()
        transaction_hash = self.call("eth_sendRawTransaction", raw_transaction)
        try:
            self._check_admission(transaction_hash, timestamp)
        except RpcRejectionError:
            self.call("anvil_dropAllTransactions")
            raise
        block, receipt = self._mine_block(transaction_hash, raw_transaction, timestamp)
        try:
            self._journal.append(block)
        except OSError as error:
            self._anvil.close()  # It now holds a block that is not in the journal.
            raise UnavailableError(
                f"The chain cannot write its journal: {error.strerror}.",
                "Free some disk space, and start the chain again.",
            ) from error
        self._record_block(block, receipt)
        if receipt is None:
            raise RpcRejectionError(INVALID_INPUT, "the transaction was not mined")
        return receipt

    def rebuild_snapshot(self) -> None:
        """Delete a corrupt snapshot, and rebuild it by replaying the whole journal."""
        self._stop()
        discard_cache(self._files.snapshot_path)
        try:
            self._start()
        except BaseException:
            self._stop()  # A partially replayed chain must not serve reads or accept transactions.
            raise

    def close(self) -> None:
        """Stop Anvil, and close the snapshot and the journal."""
        self._stop()
        with suppress(OSError):  # Closing flushes, which fails again after a failed write.
            self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self.block_number = 0
        """The number of the latest block."""
        self.snapshot_block_number = -1
        """The number of the snapshot's last block, or -1 if there is no snapshot."""
        self.heads: dict[str, str | None] = {}
        """The ledger head of each contract address, or `None` before its first statement."""
        self._block_timestamp = 0
        self._statements_since_snapshot = 0
        self._recent_receipts: dict[int, RpcObject | None] = {0: None}
        self.snapshot = ChainSnapshot(self._files.snapshot_path)
        state = self.snapshot.load_state()
        self._anvil = _restore_anvil(state) if state else Anvil()
        if state:
            self.block_number = self.snapshot_block_number = state.block_number
            self.heads = state.heads
            self._block_timestamp = state.time
            self._recent_receipts = {}
        for block in self._journal.read_blocks(state.journal_position if state else None):
            self._record_block(block, self._replay_block(block))

    def _stop(self) -> None:
        # `_start` may have failed before it set either attribute.
        if hasattr(self, "_anvil"):
            self._anvil.close()
        if hasattr(self, "snapshot"):
            self.snapshot.close()

    def _get_next_timestamp(self) -> int:
        return max(self._block_timestamp, int(time.time()))

    def _check_admission(self, transaction_hash: str, timestamp: int) -> None:
        """Reject a pending transaction unless, at `timestamp`, it deploys or extends a ledger.

        This prevents a client that has only the bearer token from filling the disk.
        """
        transaction = self.call("eth_getTransactionByHash", transaction_hash)
        expected_nonce = self.call("eth_getTransactionCount", transaction["from"], "latest")
        if transaction["nonce"] != expected_nonce:
            raise RpcRejectionError(
                INVALID_INPUT,
                f"the transaction's nonce is {int(transaction['nonce'], 16)}, but its sender's "
                f"next nonce is {int(expected_nonce, 16)}",
            )
        if transaction["to"] is None:
            if len(self.heads) >= self._max_ledgers:
                raise RpcRejectionError(
                    INVALID_INPUT,
                    f"the chain has reached its limit of {self._max_ledgers} ledgers; to deploy "
                    f"another, start it with --ledgers {len(self.heads) + 1}",
                )
        elif not (
            transaction["to"] in self.heads
            and transaction["input"].startswith("0x" + SUBMIT_SELECTOR.hex())
        ):
            raise RpcRejectionError(INVALID_INPUT, "only statements for a ledger are accepted")
        # `submit` reverts unless it records at least one statement.
        call = {name: transaction[name] for name in _CALL_FIELDS if name in transaction}
        response = self._anvil.send_request(
            "eth_call", call, "latest", {}, {"time": hex(timestamp)}
        )
        if error := response.get("error"):
            raise RpcRejectionError(**error | {"code": EXECUTION_REVERTED})

    def _mine_block(
        self, transaction_hash: str, raw_transaction: str, timestamp: int
    ) -> tuple[JournalBlock, RpcObject | None]:
        self.call("evm_mine", timestamp)
        if receipt := self.call("eth_getTransactionReceipt", transaction_hash):
            return JournalBlock(timestamp, receipt["blockHash"], raw_transaction), receipt
        # If it stayed in the pool, it could be mined in a later block whose journal line lacks it.
        self.call("anvil_dropAllTransactions")
        empty_block = self.call("eth_getBlockByNumber", "latest", False)
        return JournalBlock(timestamp, empty_block["hash"], raw_transaction), None

    def _replay_block(self, block: JournalBlock) -> RpcObject | None:
        """Mine `block` again, verify its hash, and return its receipt."""
        with suppress(RpcRejectionError):
            transaction_hash = self.call("eth_sendRawTransaction", block.transaction)
            mined_block, receipt = self._mine_block(transaction_hash, block.transaction, block.time)
            if mined_block == block:
                return receipt
        raise IntegrityError(
            f"Block {self.block_number + 1} of the journal does not replay to the same hash.",
            "Use the release of Anvil that wrote it, or restore the journal from a backup.",
        )

    def _record_block(self, block: JournalBlock, receipt: RpcObject | None) -> None:
        """Update the in-memory state for a journaled block, and save a snapshot if one is due."""
        self.block_number += 1
        self._block_timestamp = block.time
        self._recent_receipts[self.block_number] = receipt
        if receipt and receipt["contractAddress"]:
            self.heads[receipt["contractAddress"]] = None
        for log in filter(is_statement_log, receipt["logs"] if receipt else ()):
            self.heads[log["address"]] = log["topics"][1]
            self._statements_since_snapshot += 1
        if (
            self.block_number % SNAPSHOT_INTERVAL_BLOCKS == 0
            or self._statements_since_snapshot >= SNAPSHOT_INTERVAL_STATEMENTS
        ):
            # Reset even if the snapshot fails, or every following block would retry it.
            self._statements_since_snapshot = 0
            self._save_snapshot(block)

    def _save_snapshot(self, last_block: JournalBlock) -> None:
        """Save a snapshot, and switch to a new Anvil process that is restored from it.

        The switch proves that the snapshot loads, and frees the memory of the old blocks.
        """
        state = ChainState(
            block_number=self.block_number,
            block_hash=last_block.block_hash,
            time=last_block.time,
            heads=self.heads,
            anvil_state=self._anvil.dump_state(),
            journal_position=self._journal.position,
        )
        blocks = [
            (self.call("eth_getBlockByNumber", hex(block_number), True), receipt)
            for block_number, receipt in self._recent_receipts.items()
        ]
        new_anvil = None
        try:
            new_anvil = _restore_anvil(state)
            self.snapshot.save(state, blocks)
        except (OSError, SnapshotError, UnavailableError) as error:
            _logger.warning("No snapshot was saved, so the next start is slower: %s", error)
            if new_anvil:
                new_anvil.close()
            return
        self._anvil.close()
        self._anvil = new_anvil
        self.snapshot_block_number = self.block_number
        self._recent_receipts = {}


def _restore_anvil(state: ChainState) -> Anvil:
    anvil = Anvil()
    with suppress(RpcRejectionError):
        anvil.call("anvil_loadState", state.anvil_state)
        if anvil.call("eth_getBlockByNumber", "latest", False)["hash"] == state.block_hash:
            return anvil
    anvil.close()
    raise SnapshotError(f"Anvil cannot load the state of block {state.block_number}.")
