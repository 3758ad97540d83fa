"""The value types of statement fields. Each value has exactly one valid encoding."""

from typing import Annotated

from Crypto.Hash import keccak as _keccak
from pydantic import StringConstraints

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9 ._-]{0,63}$"

Address = Annotated[str, StringConstraints(pattern=r"^0x[0-9a-fA-F]{40}$", to_lower=True)]
"""`0x` and 40 lower-case hex digits."""

Hex32 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
"""A digest, key or ledger head: 64 lower-case hex digits."""

Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
"""A member's or a model's name. It is restricted to ASCII to rule out homoglyph attacks."""

ZERO_ADDRESS = "0x" + "0" * 40
ZERO_DIGEST = "0" * 64


def keccak(content: bytes) -> bytes:
    """Return the Keccak-256 hash of `content`."""
    return _keccak.new(data=content, digest_bits=256).digest()


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, restoring any invalid bytes that `decode_text` escaped."""
    return text.encode(errors="surrogateescape")


def decode_text(content: bytes) -> str:
    """Decode `content` losslessly, since the contract accepts any bytes as a string."""
    return content.decode(errors="surrogateescape")
