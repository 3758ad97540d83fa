"""The protocol values that the ledger client and the embedded chain share.

This module must not import web3, which would delay the chain's start by about a second.
"""

from collections.abc import Mapping
from typing import Any

from fedledger_registry.statements.values import keccak

type Log = Mapping[str, Any]
"""An event log, as plain JSON."""

GATEWAY_CLIENT_VERSION = "fedledger-gateway/1"
"""The embedded chain's `web3_clientVersion`, which enables long polls and synchronous sends."""

EXECUTION_REVERTED = 3
"""The JSON-RPC error code for a call or transaction that the contract reverts."""

_SIGNED_STRUCT = "(uint256,bytes32,bytes,bytes[],bytes32,bytes32)"

SUBMIT_SELECTOR = keccak(f"submit({_SIGNED_STRUCT}[])".encode())[:4]
"""The selector of the function that records statements."""

RECORDED_TOPIC = "0x" + keccak(f"Recorded(bytes32,uint40,{_SIGNED_STRUCT})".encode()).hex()
"""The first topic, in hex, of the event that the contract emits for each statement."""


def is_statement_log(log: Log) -> bool:
    """Return whether `log` is a `Recorded` event."""
    return len(log["topics"]) == 2 and log["topics"][0] == RECORDED_TOPIC
