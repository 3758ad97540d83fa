"""The messages that members and the hub exchange over HTTP and WebSocket.

A binary WebSocket message is a `VectorHeader` followed by the vector, all as little-endian uint64
values. A text message from the hub is a problem document.
"""

from typing import Annotated, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from fedledger_registry.canonical import encode_canonical_json
from fedledger_registry.errors import TooLargeError
from fedledger_registry.selection import NO_SELECTION, SelectionShape
from fedledger_registry.statements.kinds import Answer
from fedledger_registry.statements.signed import Domain, UnsignedStatement
from fedledger_registry.statements.values import ZERO_DIGEST, Address, Hex32, Name

type Vector = NDArray[np.uint64]

VECTOR_DTYPE = np.dtype("<u8")
STEP_BYTES = VECTOR_DTYPE.itemsize
MAX_VECTOR_BYTES = 64 << 20

DELEGATION_HEADER = "fedledger-mandate"
MAX_DELEGATION_TOKENS = 100
"""The limit for one connection. Each token is a header, and a handshake has at most 128."""

ChallengeHex = Annotated[str, Field(pattern=r"^[0-9a-f]{80}$")]

_STEP_BITS = 24
_SHAPE_BITS = 20


class VectorHeader(NamedTuple):
    """Element 0 of a binary message. From the lowest bit: the step, group count and group size.

    A plain sum and every response have no shape, so their header is the step number.
    """

    step: int
    shape: SelectionShape = NO_SELECTION

    @classmethod
    def decode(cls, element: int) -> Self:
        """Return the header that the uint64 `element` encodes."""
        shape, step = divmod(element, 1 << _STEP_BITS)
        group_size, group_count = divmod(shape, 1 << _SHAPE_BITS)
        return cls(step, SelectionShape(group_count, group_size))

    def encode(self) -> bytes:
        """Return the header as it is sent.

        Raises:
            TooLargeError: A field exceeds its bits.
        """
        if self.step >> _STEP_BITS or max(self.shape) >> _SHAPE_BITS:
            raise TooLargeError(
                f"A round has fewer than {1 << _STEP_BITS:,} steps, and a selection fewer than "
                f"{1 << _SHAPE_BITS:,} groups and candidates in a group; this is {self}."
            )
        shape = self.shape.group_size << _SHAPE_BITS | self.shape.group_count
        return (shape << _STEP_BITS | self.step).to_bytes(STEP_BYTES, "little")


# The names of the subclasses are OpenAPI component names.
class _HubMessage(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Status(_HubMessage):
    """The identity of the running hub process."""

    run: Hex32 = Field(description="A random id, generated each time the hub starts.")


class Challenge(_HubMessage):
    """A challenge that a member must respond to on the ledger to get a session."""

    consortium: Hex32
    challenge: ChallengeHex


class Proof(_HubMessage):
    """The secret from which a challenge response on the ledger was hashed."""

    address: Address
    challenge: ChallengeHex
    secret: Hex32 = Field(repr=False)


class SessionToken(_HubMessage):
    """The bearer token of a new session."""

    token: str = Field(repr=False, pattern=r"^[A-Za-z0-9_-]{43}$")
    lifetime_seconds: float


class Copies(_HubMessage):
    """The stored copies of an artifact."""

    senders: list[Name] = Field(description="The members whose copy the caller may pull.")


class Pull(_HubMessage):
    """A signed request for the copy of an artifact that `sender` stored."""

    sender: Name
    signature: str = Field(pattern=r"^[0-9a-f]{130}$")


def build_pull_statement(
    domain: Domain, signer: str, token: str, digest: str, sender: str
) -> UnsignedStatement:
    """Build the statement that a member signs to pull one copy of an artifact in one session.

    Args:
        domain: The consortium's signing domain.
        signer: The address of the member that pulls.
        token: The session's bearer token.
        digest: The artifact's digest.
        sender: The name of the member that stored the copy.
    """
    return _build_off_chain_statement(domain, signer, {"pull": digest, "sender": sender}, token)


def build_delegation_statement(domain: Domain, signer: str, round_id: int) -> UnsignedStatement:
    """Build the statement by which `signer` lets a regional hub send its vectors in one round."""
    return _build_off_chain_statement(domain, signer, {"mandate": round_id}, "")


def _build_off_chain_statement(
    domain: Domain, signer: str, claims: dict[str, str | int], token: str
) -> UnsignedStatement:
    """Encode `claims` as a ledger statement, which is the format that external signers accept.

    The statement has expired and names no ledger head, so no chain would record it.
    """
    response = Answer.from_challenge(encode_canonical_json(claims), token.encode())
    return UnsignedStatement(domain, response, signer, 0, 0, ZERO_DIGEST)
