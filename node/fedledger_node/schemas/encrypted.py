"""Schemas of encrypted scoring. Keys and ciphertexts are sent as binary bodies, not as JSON."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field

from fedledger_node.schemas.base import ResponseModel

MAX_BODY_BYTES = 64 << 20
"""The maximum size of a key set, or of the ciphertexts in one request."""

MAX_MODULUS_BITS = {4096: 106, 8192: 214, 16384: 430}
"""By degree, the largest modulus with 128-bit security in the 2024 guidelines for homomorphic
encryption. SEAL's own check allows 109, 218 and 438 bits."""


class Layout(StrEnum):
    """The way in which input values are packed into the slots of ciphertexts."""

    ROWS = "rows"
    """Each ciphertext holds a few whole rows, for low latency."""
    COLUMNS = "columns"
    """Each ciphertext holds one feature of thousands of rows, for high throughput."""


class Scheme(ResponseModel):
    """The CKKS parameters for a model. They reveal its size and value range, but no weight."""

    degree: Literal[4096, 8192, 16384]
    prime_bits: tuple[Annotated[int, Field(ge=17, le=60)], ...] = Field(min_length=2, max_length=16)
    """The primes' bit lengths: those for the result, one per hidden layer, one for the keys."""
    input_bits: int = Field(ge=1, le=60)
    """The base-2 logarithm of the scale that encodes an input divided by its limit."""
    weight_bits: tuple[int, ...]
    hidden_layers: int = Field(ge=0, le=14)
    positions: int = Field(ge=1, le=8192)
    """The number of slots that one row occupies in the layout `rows`. A power of two."""
    limits: tuple[Annotated[float, Field(gt=0)], ...] = Field(min_length=1, max_length=8192)
    """The bound to which each input is clipped."""

    @property
    def padded_input_count(self) -> int:
        """The number of inputs, rounded up to a power of two."""
        return 1 << (len(self.limits) - 1).bit_length()

    def get_rows_per_request(self, layout: Layout) -> int:
        """Return the number of rows that fit in one request with `layout`."""
        return self.degree // 2 // (self.positions if layout is Layout.ROWS else 1)

    def get_ciphertexts_per_request(self, layout: Layout) -> int:
        """Return the number of ciphertexts in one request with `layout`.

        For a network with hidden layers, the layout `rows` includes rotated copies of the input,
        which saves the node from computing those rotations.
        """
        if layout is Layout.COLUMNS:
            return len(self.limits)
        return 1 << (self.padded_input_count.bit_length() - 1) // 2 if self.hidden_layers else 1


class Offer(ResponseModel):
    """The information that a client needs to encrypt rows for the served version."""

    model: str
    version: int
    digest: str
    pipeline: dict[str, Any]
    """The manifest of the fitted feature pipeline, which the client runs locally."""
    scheme: Scheme


class KeysInfo(ResponseModel):
    """The response to an upload of public keys."""

    keys: str
    """The key set's id for score requests, valid until eviction or a change of version."""
