"""The stages of a statement: bound to one consortium, signed, and recorded on the chain."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedledger_registry.statements.codec import CODECS, HEADER_FIELDS, format_type_string, to_word
from fedledger_registry.statements.kinds import Statement
from fedledger_registry.statements.values import keccak

_DOMAIN_MEMBERS = {
    "name": "string",
    "version": "string",
    "chainId": "uint256",
    "verifyingContract": "address",
    "salt": "bytes32",
}
_DOMAIN_NAME = "Fedledger"
_DOMAIN_VERSION = "1"

DOMAIN_TEXTS = (format_type_string("EIP712Domain", _DOMAIN_MEMBERS), _DOMAIN_NAME, _DOMAIN_VERSION)
"""The strings whose hashes begin the domain separator."""


@dataclass(frozen=True)
class Domain:
    """The EIP-712 domain.

    Its salt is the consortium id, because new local chains share chain ids and contract addresses.
    """

    consortium: str
    chain_id: int
    contract: str

    @cached_property
    def separator(self) -> bytes:
        """The EIP-712 domain separator."""
        return keccak(
            b"".join(keccak(text.encode()) for text in DOMAIN_TEXTS)
            + to_word("chain id", "uint256", self.chain_id)
            + to_word("contract", "address", self.contract)
            + to_word("consortium", "bytes32", self.consortium)
        )


@dataclass(frozen=True)
class UnsignedStatement:
    """A statement with its domain and header: everything that a signature covers."""

    domain: Domain
    statement: Statement
    signer: str
    nonce: int
    expires: int
    anchor: str
    """A recent head of the ledger. The statement is invalid on any other history."""

    @cached_property
    def digest(self) -> bytes:
        """The EIP-712 hash that is signed."""
        return keccak(b"\x19\x01" + self.domain.separator + self.hash_struct())

    def hash_struct(self) -> bytes:
        """Return the EIP-712 `hashStruct` of the header and the statement.

        Raises:
            InvalidInputError: A field's value does not fit its Solidity type.
        """
        codec = CODECS[type(self.statement)]
        header = (
            to_word(name, type_, getattr(self, name)) for name, type_ in HEADER_FIELDS.items()
        )
        words, texts = codec.encode(self.statement)
        return keccak(b"".join((codec.type_hash, *header, words, *map(keccak, texts))))

    def to_typed_data(self) -> dict[str, Any]:
        """Return the typed data that `eth_signTypedData` takes."""
        members = CODECS[type(self.statement)].members
        values = vars(self) | vars(self.statement)
        structs = {"EIP712Domain": _DOMAIN_MEMBERS, self.statement.type_name: members}
        return {
            "types": {
                type_name: [{"name": name, "type": type_} for name, type_ in struct.items()]
                for type_name, struct in structs.items()
            },
            "primaryType": self.statement.type_name,
            "domain": {
                "name": _DOMAIN_NAME,
                "version": _DOMAIN_VERSION,
                "chainId": self.domain.chain_id,
                "verifyingContract": self.domain.contract,
                "salt": "0x" + self.domain.consortium,
            },
            "message": {name: _to_json(type_, values[name]) for name, type_ in members.items()},
        }


def _to_json(solidity_type: str, value: Any) -> object:
    if solidity_type == "bytes32":
        return "0x" + value
    # Large integers are sent as strings, because a signer may parse JSON numbers as doubles.
    return str(value) if solidity_type == "uint256" else value


@dataclass(frozen=True)
class SignedStatement:
    """A statement and its EIP-712 signature, which may not have been verified yet."""

    payload: UnsignedStatement
    signature: bytes
    """The 65 bytes of r, s and v, with a low s and a v of 27 or 28."""


@dataclass(frozen=True)
class LedgerRecord:
    """A statement that the chain accepted. No signature covers `time` and `transaction`."""

    signed: SignedStatement
    time: int
    """The timestamp of the block."""
    transaction: str
    """The transaction's hash: `0x` and 64 hex digits."""

    @property
    def statement(self) -> Statement:
        """The recorded statement, without its header and signature."""
        return self.signed.payload.statement
