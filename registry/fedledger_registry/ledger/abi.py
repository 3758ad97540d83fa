"""Converting statements to and from the contract's calls, events and errors, by the shipped ABI.

Every party decodes every statement, so this module uses web3's codec with types that it reads from
the ABI once. A contract object's `encode_abi` and `process_log` resolve them again for each call,
which takes several times as long. Logs are plain JSON, as the embedded chain's gateway sends them.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from eth_abi.exceptions import DecodingError
from eth_utils.abi import (
    filter_abi_by_type,
    function_abi_to_4byte_selector,
    get_abi_input_types,
)

from fedledger_registry.errors import FedledgerError, IntegrityError
from fedledger_registry.identity import PublicIdentity
from fedledger_registry.identity.ethereum import JSONBaseProvider, Web3
from fedledger_registry.ledger.protocol import SUBMIT_SELECTOR, Log
from fedledger_registry.ledger.rpc import create_web3
from fedledger_registry.replay.revert_reasons import build_revert_error
from fedledger_registry.statements.codec import CODECS
from fedledger_registry.statements.kinds import KINDS
from fedledger_registry.statements.signed import (
    Domain,
    LedgerRecord,
    SignedStatement,
    UnsignedStatement,
)

CONTRACT_FILE = Path(__file__).with_name("contract.json")
"""The contract's ABI and bytecode, which the build writes."""

_compiled_contract = json.loads(CONTRACT_FILE.read_bytes())
ABI = _compiled_contract["abi"]

_web3 = create_web3(JSONBaseProvider())  # It only encodes and decodes, and has no connection.
_contract = _web3.eth.contract(abi=ABI, bytecode=_compiled_contract["bytecode"])

_SUBMIT_TYPES = get_abi_input_types(_contract.functions.submit.abi)
_RECORDED_DATA_TYPES = get_abi_input_types(_contract.events.Recorded.abi)[1:]  # `head` is indexed.
_ERRORS_BY_SELECTOR = {
    function_abi_to_4byte_selector(error): error for error in filter_abi_by_type("error", ABI)
}

# The header word packs the type number, the expiry (40 bits), the nonce (32) and the signer (160).
_TYPE_SHIFT = 232
_EXPIRY_SHIFT = 192
_NONCE_SHIFT = 160


def encode_deployment(salt: str, hub_address: str, founders: Sequence[PublicIdentity]) -> bytes:
    """Return the bytecode that deploys a ledger for `salt`, `hub_address` and `founders`."""
    founder_tuples = [
        (
            founder.name,
            Web3.to_checksum_address(founder.address),
            bytes.fromhex(founder.exchange_key),
        )
        for founder in founders
    ]
    hub = Web3.to_checksum_address(hub_address)
    constructor = _contract.constructor(bytes.fromhex(salt), hub, founder_tuples)
    return bytes.fromhex(constructor.data_in_transaction.removeprefix("0x"))


def to_contract_struct(signed: SignedStatement) -> tuple[object, ...]:
    """Return the statement `signed` as the struct that the contract's `submit` takes."""
    unsigned = signed.payload
    signature = signed.signature
    codec = CODECS[type(unsigned.statement)]
    header = (
        codec.number << _TYPE_SHIFT
        | unsigned.expires << _EXPIRY_SHIFT
        | unsigned.nonce << _NONCE_SHIFT
        | int(unsigned.signer, 16)
    )
    words, texts = codec.encode(unsigned.statement)
    # In an ERC-2098 compact signature, the top bit of s holds the parity.
    vs = bytes([signature[32] | (signature[64] - 27) << 7]) + signature[33:64]
    return header, bytes.fromhex(unsigned.anchor), words, texts, signature[:32], vs


def encode_submit_call(batch: Sequence[tuple[object, ...]]) -> bytes:
    """Return the calldata that submits `batch`, a sequence of results of `to_contract_struct`."""
    return SUBMIT_SELECTOR + _web3.codec.encode(_SUBMIT_TYPES, [batch])


def get_log_head(log: Log) -> str:
    """Return the ledger's head after the statement in the `Recorded` event `log`."""
    return str(log["topics"][1][2:])


def decode_record(log: Log, domain: Domain) -> LedgerRecord:
    """Decode the `Recorded` event `log` of the ledger in `domain`, without verifying it.

    Raises:
        IntegrityError: The event's data is not a statement.
    """
    try:
        time, struct = _web3.codec.decode(_RECORDED_DATA_TYPES, bytes.fromhex(log["data"][2:]))
        header, anchor, words, texts, r, vs = struct
        statement = CODECS[KINDS[header >> _TYPE_SHIFT]].decode(words, texts)
    except (DecodingError, ValueError, IndexError) as error:
        raise IntegrityError("The chain sent an event that holds no statement.") from error
    signer = f"0x{header % 2**160:040x}"
    nonce = (header >> _NONCE_SHIFT) % 2**32
    expires = (header >> _EXPIRY_SHIFT) % 2**40
    unsigned = UnsignedStatement(domain, statement, signer, nonce, expires, anchor.hex())
    signature = r + bytes([vs[0] & 127]) + vs[1:] + bytes([27 + (vs[0] >> 7)])
    return LedgerRecord(
        SignedStatement(unsigned, signature), time, str(log["transactionHash"]).lower()
    )


def decode_revert_error(data: object) -> FedledgerError | None:
    """Return the contract's error in a JSON-RPC error's `data`, or `None` if it holds none.

    Some servers nest the revert data in an object, under `data` or `result`.
    """
    if isinstance(data, dict):
        return decode_revert_error(data.get("data") or data.get("result"))
    try:
        content = bytes.fromhex(str(data).removeprefix("0x"))
        error_abi = _ERRORS_BY_SELECTOR[content[:4]]
        values = _web3.codec.decode(get_abi_input_types(error_abi), content[4:])
        return build_revert_error(error_abi["name"], *(str(value).lower() for value in values))
    except DecodingError, ValueError, KeyError:
        return None
