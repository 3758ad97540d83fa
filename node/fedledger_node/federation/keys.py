"""Key agreement for a round, and the pseudorandom streams that the keys generate.

A bank derives all of its private keys for a round from one fresh secret.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
from cryptography.hazmat.primitives import hashes, keywrap
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedledger_node.statistics.arrays import UInt64Array
from fedledger_registry.errors import IntegrityError
from fedledger_registry.selection import SelectionShape

MAX_WEIGHT_DEVIATION = 0.3
"""A bank's secret weight is uniform within this distance of 1."""

_WRAPPED_KEY_LENGTH = 5  # A 32-byte key takes five uint64 elements under AES key wrap.
_CHUNK_LENGTH = 8192  # A mask of this many elements is still in the CPU cache when it is added.
_ZERO_CHUNK = memoryview(bytes(8 * _CHUNK_LENGTH))


class AggregationTransport(Protocol):
    """A connection to the hub, which adds one vector from each bank on the roster."""

    def exchange(self, vector: UInt64Array, /) -> UInt64Array:
        """Send `vector` and return the sum of all banks' vectors modulo 2^64."""

    def select(self, vector: UInt64Array, shape: SelectionShape, /) -> UInt64Array:
        """Like `exchange`, but the hub replaces each group of candidates by its winner."""


@dataclass(frozen=True)
class RoundKeys:
    """The keys with which one bank masks, authenticates and adds noise to its vectors.

    Attributes:
        roster_index: This bank's index in the roster.
        pairwise_keys: The key shared with each other bank, by that bank's roster index.
        roster_key: The key that all banks on the roster know and the hub does not.
        noise_key: The key that only this bank knows.
    """

    roster_index: int
    pairwise_keys: dict[int, bytes] = field(repr=False)
    roster_key: bytes = field(repr=False)
    noise_key: bytes = field(repr=False)

    @property
    def roster_size(self) -> int:
        """The number of banks on the roster, including this one."""
        return len(self.pairwise_keys) + 1


def derive_public_key(secret: bytes) -> bytes:
    """Return the X25519 public key with which the holder of `secret` joins a round."""
    return _derive_private_key(secret).public_key().public_bytes_raw()


def exchange_round_keys(
    secret: bytes, roster: Sequence[bytes], round_context: bytes, transport: AggregationTransport
) -> RoundKeys:
    """Derive the pairwise keys and distribute the first bank's roster key, in one exchange.

    Args:
        secret: This bank's fresh secret for the round.
        roster: The banks' public keys, in the order that the ledger recorded.
        round_context: Bytes that identify the round and its plan. All keys are bound to them.
        transport: The connection to the hub.

    Returns:
        This bank's keys for the round.

    Raises:
        IntegrityError: A public key in `roster` is invalid, or the roster key was altered.
    """
    roster_index = roster.index(derive_public_key(secret))
    private_key = _derive_private_key(secret)
    try:
        shared_secrets = {
            peer: private_key.exchange(X25519PublicKey.from_public_bytes(peer_key))
            for peer, peer_key in enumerate(roster)
            if peer != roster_index
        }
    except ValueError as error:
        raise IntegrityError("A bank joined the round with an unusable key.") from error
    context = round_context + b"".join(roster)

    def derive_peer_keys(label: bytes) -> dict[int, bytes]:
        return {peer: _derive_key(value, label + context) for peer, value in shared_secrets.items()}

    # The first bank fills each peer's slot with the wrapped roster key. The others send zeros.
    wrapping_keys = derive_peer_keys(b"wrap")
    slots = np.zeros((len(roster), _WRAPPED_KEY_LENGTH), np.uint64)
    if roster_index == 0:
        roster_key = _derive_key(secret, b"roster" + context)
        for peer, wrapping_key in wrapping_keys.items():
            slots[peer] = np.frombuffer(keywrap.aes_key_wrap(wrapping_key, roster_key), np.uint64)
        transport.exchange(slots.ravel())
    else:
        start = roster_index * _WRAPPED_KEY_LENGTH
        wrapped_key = transport.exchange(slots.ravel())[start : start + _WRAPPED_KEY_LENGTH]
        try:
            roster_key = keywrap.aes_key_unwrap(wrapping_keys[0], wrapped_key.tobytes())
        except keywrap.InvalidUnwrap as error:
            raise IntegrityError("The roster's key was altered in transit.") from error

    noise_key = _derive_key(secret, b"noise" + context)
    return RoundKeys(roster_index, derive_peer_keys(b"mask"), roster_key, noise_key)


def derive_bank_weight(long_term_secret: bytes, roster_id: bytes) -> float:
    """Return the secret factor by which a bank multiplies its part of every noisy total.

    Without it, the totals of two rosters that differ by one bank would give that bank's counts. It
    depends only on the arguments, so repeated rounds of one roster do not average it out.

    Args:
        long_term_secret: A secret that the bank keeps for as long as it is a member.
        roster_id: Bytes that identify the set of members on the roster.
    """
    key = _derive_key(long_term_secret, b"weight" + roster_id)
    return 1 + MAX_WEIGHT_DEVIATION * (int.from_bytes(key[:4]) / 2**31 - 1)


def _derive_private_key(secret: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive_key(secret, b"exchange"))


def _derive_key(material: bytes, label: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=None, info=b"fedledger round " + label).derive(material)


class Keystream:
    """A seekable generator of secret pseudorandom uint64 values: AES-256 in counter mode.

    Each pair of a key and a context gives an independent, reproducible stream.
    """

    def __init__(self, key: bytes) -> None:
        subkeys = hashlib.blake2b(key=key).digest()
        self._cipher = Cipher(algorithms.AES(subkeys[:32]), modes.CTR(bytes(16))).encryptor()
        self._counter_key = subkeys[32:]
        self._buffer = np.empty(_CHUNK_LENGTH, np.uint64)
        self._buffer_bytes = self._buffer.data.cast("B")

    def seek(self, context: bytes) -> Self:
        """Seek to the start of the stream for `context`, and return this generator."""
        # The counter is a keyed hash, so finding two overlapping streams requires the key.
        counter = hashlib.blake2s(context, key=self._counter_key, digest_size=16).digest()
        self._cipher.reset_nonce(counter)
        return self

    def read_uint64(self, count: int) -> UInt64Array:
        """Return the next `count` values of the stream."""
        values = np.empty(count, np.uint64)
        output = values.data.cast("B") if count else _ZERO_CHUNK[:0]
        for start in range(0, len(output), len(_ZERO_CHUNK)):
            self._cipher.update_into(_ZERO_CHUNK[: len(output) - start], output[start:])
        return values

    def apply_mask(self, operation: np.ufunc, vector: UInt64Array) -> None:
        """Combine the next values of the stream into `vector`, in place and modulo 2^64.

        Args:
            operation: `np.add` or `np.subtract`.
            vector: The values to mask.
        """
        for start in range(0, len(vector), _CHUNK_LENGTH):
            chunk = vector[start : start + _CHUNK_LENGTH]
            self._cipher.update_into(_ZERO_CHUNK[: chunk.nbytes], self._buffer_bytes)
            operation(chunk, self._buffer[: len(chunk)], chunk)
