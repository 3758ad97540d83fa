"""The binary encoding of a statement's fields.

The contract receives a statement in its EIP-712 encoding: one 32-byte word for each fixed-size
field, and the strings separately. So there is no second encoding on which the contract and
`replay` could disagree. Verifying evidence needs this module, which is why it does not use
eth-account: that import takes longer than a typical verification.
"""

import re
from collections.abc import Sequence
from typing import Any

from fedledger_registry.errors import InvalidInputError
from fedledger_registry.statements.kinds import KINDS, Statement
from fedledger_registry.statements.values import decode_text, encode_text, keccak

HEADER_FIELDS = {"signer": "address", "nonce": "uint32", "expires": "uint40", "anchor": "bytes32"}
"""The names and Solidity types of the fields that begin every statement's EIP-712 type."""

_HEX_PATTERNS = {"address": re.compile("0x[0-9a-f]{40}"), "bytes32": re.compile("[0-9a-f]{64}")}


def format_type_string(type_name: str, members: dict[str, str]) -> str:
    """Return the EIP-712 `encodeType` string of `type_name`, given its members' types by name."""
    return f"{type_name}({','.join(f'{type_} {name}' for name, type_ in members.items())})"


def to_word(name: str, solidity_type: str, value: Any) -> bytes:
    """Encode the `value` of the field `name` as a 32-byte EVM word.

    Raises:
        InvalidInputError: `value` is not a canonical value of `solidity_type`.
    """
    if solidity_type in _HEX_PATTERNS:
        if isinstance(value, str) and _HEX_PATTERNS[solidity_type].fullmatch(value):
            return bytes.fromhex(value.removeprefix("0x")).rjust(32, b"\0")
    elif solidity_type == "bool":
        if isinstance(value, bool):
            return value.to_bytes(32)
    elif type(value) is not bool and isinstance(value, int):
        bit_count = int(solidity_type.removeprefix("uint"))
        if value >> bit_count == 0:
            return value.to_bytes(32)
    raise InvalidInputError(
        f"A statement's {name} is not a valid {solidity_type}.",
        "Use non-negative integers and lower-case hex digits.",
    )


def _from_word(solidity_type: str, word: bytes) -> object:
    if solidity_type == "address":
        return "0x" + word[12:].hex()
    if solidity_type == "bytes32":
        return word.hex()
    return any(word) if solidity_type == "bool" else int.from_bytes(word)


class StatementCodec:
    """The codec of one statement type, derived from its `eip712_type`.

    Attributes:
        kind: The statement class.
        number: The type's number in the contract.
        fixed: The Solidity type of each fixed-size field, by name.
        texts: The names of the string fields.
        members: The full EIP-712 struct: the header, the fixed-size fields, then the strings.
        type_string: The EIP-712 `encodeType` string of that struct.
        type_hash: The Keccak-256 hash of `type_string`.
    """

    def __init__(self, kind: type[Statement]) -> None:
        fields = {name: type_ for type_, name in re.findall(r"(\w+) (\w+)", kind.eip712_type)}
        self.kind = kind
        self.number = KINDS.index(kind)
        self.fixed_fields = {name: type_ for name, type_ in fields.items() if type_ != "string"}
        self.text_fields = [name for name, type_ in fields.items() if type_ == "string"]
        self.members = HEADER_FIELDS | self.fixed_fields | dict.fromkeys(self.text_fields, "string")
        self.type_string = format_type_string(kind.type_name, self.members)
        self.type_hash = keccak(self.type_string.encode())

    def encode(self, statement: Statement) -> tuple[bytes, list[bytes]]:
        """Return the concatenated words of `statement`'s fixed-size fields, and its strings."""
        values = vars(statement)
        words = b"".join(
            to_word(name, type_, values[name]) for name, type_ in self.fixed_fields.items()
        )
        return words, [encode_text(values[name]) for name in self.text_fields]

    def decode(self, words: bytes, texts: Sequence[bytes]) -> Statement:
        """Return the statement that `encode` turns into `words` and `texts`."""
        fixed_values = {
            name: _from_word(type_, words[32 * index : 32 * index + 32])
            for index, (name, type_) in enumerate(self.fixed_fields.items())
        }
        text_values = dict(zip(self.text_fields, map(decode_text, texts), strict=True))
        return self.kind(**fixed_values, **text_values)


CODECS = {kind: StatementCodec(kind) for kind in KINDS}
