"""The JSON-RPC reads of blocks, receipts and logs. Anvil holds only those after the snapshot."""

import re
from collections.abc import Iterator
from typing import Any

from fedledger_deploy.chain.anvil import (
    INVALID_INPUT,
    INVALID_PARAMS,
    LIMIT_EXCEEDED,
    RpcRejectionError,
)
from fedledger_deploy.chain.durable import DurableChain
from fedledger_deploy.storage.chain_snapshot import RpcObject
from fedledger_registry.ledger.protocol import is_statement_log

PAGE_LOG_COUNT = 500
"""A page of `fedledger_follow` ends with the block in which it reaches this many logs."""

MAX_LOG_BLOCKS = 5_000
"""The limit on the blocks that one request searches for logs."""

MAX_LOG_BYTES = 8 << 20
"""The limit on the total length of the logs' hex-encoded data in one response."""

_MAX_TOPICS = 4
_HASH_PATTERN = re.compile("0x[0-9a-fA-F]{64}")
_BLOCK_NUMBER_PATTERN = re.compile("0x[0-9a-fA-F]{1,15}")
_PAGE_LOG_FIELDS = ("topics", "data", "blockNumber", "transactionHash")


def get_statement_page(chain: DurableChain, contract: str, after_block: int) -> RpcObject:
    """Build the result of `fedledger_follow`: one page of a contract's `Recorded` logs.

    Args:
        chain: The chain to read.
        contract: The ledger contract's address.
        after_block: The last block that the client has already read.

    Returns:
        The `logs`, the last `block` that was searched, whether there are `more` blocks, and the
        contract's current `head`.
    """
    contract = contract.lower()
    after_block = max(after_block, 0)
    last_block = min(chain.block_number, after_block + MAX_LOG_BLOCKS)
    logs: list[RpcObject] = []
    data_size = 0
    for block_number in range(after_block + 1, last_block + 1):
        for log in _get_block_logs(chain, block_number):
            if log["address"] == contract and is_statement_log(log):
                logs.append({name: log[name] for name in _PAGE_LOG_FIELDS})
                data_size += len(log["data"])
        if len(logs) >= PAGE_LOG_COUNT or data_size >= MAX_LOG_BYTES:
            last_block = block_number
            break
    return {
        "block": last_block,
        "more": last_block < chain.block_number,
        "logs": logs,
        "head": chain.heads.get(contract),
    }


def execute_read(chain: DurableChain, method: str, params: list[Any]) -> object:
    """Execute a read-only JSON-RPC call, from the snapshot if it concerns a block stored there.

    Args:
        chain: The chain to read.
        method: The JSON-RPC method.
        params: The client's parameters, which have not been validated.

    Returns:
        The JSON-RPC result.

    Raises:
        RpcRejectionError: The parameters are invalid, or the result would exceed a limit.
        SnapshotError: The snapshot is corrupt.
    """
    match method, params:
        case "eth_getLogs", _:
            return list(_filter_logs(chain, params))
        case "eth_getBlockByNumber" | "eth_getBlockByHash", [str(block_id), *full_transactions]:
            if block := _find_snapshot_block(chain, block_id):
                hashes = [transaction["hash"] for transaction in block["transactions"]]
                return block if any(full_transactions) else block | {"transactions": hashes}
        case "eth_getTransactionByHash" | "eth_getTransactionReceipt", [str(transaction_hash)]:
            block = _find_snapshot_block(chain, transaction_hash)
            for transaction in block["transactions"] if block else ():
                if transaction["hash"] == transaction_hash.lower():
                    if method == "eth_getTransactionByHash":
                        return transaction
                    return chain.get_receipt(int(transaction["blockNumber"], 16))
    return chain.call(method, *params)


def _find_snapshot_block(chain: DurableChain, block_id: str) -> RpcObject | None:
    """Return the snapshot's block for a tag, a number, or a block or transaction hash."""
    if _HASH_PATTERN.fullmatch(block_id):
        block_number = chain.snapshot.find_block_number(block_id)
    else:
        block_number = _parse_block_number(chain, block_id)
    if block_number is None or block_number > chain.snapshot_block_number:
        return None
    return chain.snapshot.get_block(block_number)


def _parse_block_number(chain: DurableChain, block_id: object) -> int:
    if block_id in (None, "latest", "pending", "safe", "finalized"):
        return chain.block_number
    if block_id == "earliest":
        return 0
    if isinstance(block_id, str) and _BLOCK_NUMBER_PATTERN.fullmatch(block_id):
        return int(block_id, 16)
    raise RpcRejectionError(INVALID_PARAMS, "a block must be a tag or a hexadecimal number")


def _filter_logs(chain: DurableChain, params: list[Any]) -> Iterator[RpcObject]:
    query = params[0] if len(params) == 1 else None
    if not (isinstance(query, dict) and isinstance(topics := query.get("topics") or [], list)):
        raise RpcRejectionError(
            INVALID_PARAMS, "eth_getLogs takes one filter object, whose topics are a list"
        )
    block_numbers = _parse_block_range(chain, query)
    # One surplus topic is enough to match no log, so any further ones are ignored.
    filters = [_parse_filter(value) for value in (query.get("address"), *topics[: _MAX_TOPICS + 1])]
    data_size = 0
    for block_number in block_numbers:
        for log in _get_block_logs(chain, block_number):
            if not _matches_filters(log, filters):
                continue
            data_size += len(log["data"])
            if data_size > MAX_LOG_BYTES:
                raise RpcRejectionError(
                    LIMIT_EXCEEDED, f"the logs exceed the limit of {MAX_LOG_BYTES:,} bytes"
                )
            yield log


def _parse_block_range(chain: DurableChain, query: dict[str, Any]) -> range:
    from_block = query.get("fromBlock")
    to_block = query.get("toBlock")
    if block_hash := query.get("blockHash"):
        block = execute_read(chain, "eth_getBlockByHash", [block_hash, False])
        if not isinstance(block, dict):
            raise RpcRejectionError(INVALID_INPUT, "no block has the filter's blockHash")
        from_block = to_block = block["number"]
    first_block = _parse_block_number(chain, from_block)
    last_block = min(_parse_block_number(chain, to_block), chain.block_number)
    if last_block - first_block >= MAX_LOG_BLOCKS:
        raise RpcRejectionError(
            LIMIT_EXCEEDED, f"the block range exceeds the limit of {MAX_LOG_BLOCKS:,} blocks"
        )
    return range(first_block, last_block + 1)


def _parse_filter(value: object) -> set[str]:
    """Return the values that an address or topic filter accepts. An empty set accepts all."""
    alternatives = value if isinstance(value, list) else [value]
    return set() if None in alternatives else {str(item).lower() for item in alternatives}


def _matches_filters(log: RpcObject, filters: list[set[str]]) -> bool:
    values = [log["address"], *log["topics"]]
    return len(filters) <= len(values) and all(
        not accepted or value in accepted for accepted, value in zip(filters, values, strict=False)
    )


def _get_block_logs(chain: DurableChain, block_number: int) -> list[RpcObject]:
    receipt = chain.get_receipt(block_number)
    return list(receipt["logs"]) if receipt else []
