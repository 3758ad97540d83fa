"""The CKKS context that client and node derive from a scheme, and their wire format.

A message holds only residues and seeds, each residue in as many bytes as its prime needs. The
scheme therefore determines the length of every message.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedledger_node.federation import seal_bindings as seal
from fedledger_node.federation.seal_bindings import SEED_BYTES, api
from fedledger_node.schemas.encrypted import MAX_MODULUS_BITS, Layout, Scheme
from fedledger_node.statistics.arrays import UInt64Array
from fedledger_registry.errors import InvalidInputError

_SCALE = struct.Struct("<d")


@dataclass(frozen=True)
class CkksPublicKeys:
    """A client's public SEAL keys, with which the node can evaluate but not decrypt.

    Attributes:
        public_key: The key for encryption.
        relinearization_keys: The keys for squaring, or None for a model without hidden layers.
        galois_keys: The keys for rotation, or None if a row takes a single slot.
    """

    public_key: Any
    relinearization_keys: Any
    galois_keys: Any


class CkksContext:
    """The SEAL objects for `scheme`, and the serialization of keys and ciphertexts under it.

    Each `parse_` method raises `InvalidInputError` for a wrong length or a residue out of range.

    Attributes:
        levels: The modulus level of the inputs, followed by the level after each hidden layer.
    """

    def __init__(self, scheme: Scheme) -> None:
        if sum(scheme.prime_bits) > MAX_MODULUS_BITS[scheme.degree]:
            raise InvalidInputError(
                f"The encryption parameters are invalid: {sum(scheme.prime_bits)} modulus bits at "
                f"degree {scheme.degree} give less than 128-bit security.",
                "Upgrade the node.",
            )
        self.scheme = scheme
        self.seal_context = seal.create_context(scheme.degree, scheme.prime_bits)
        self.encoder = api.CKKSEncoder(self.seal_context)
        self.evaluator = api.Evaluator(self.seal_context)
        self.levels = [self.seal_context.first_context_data()]
        for _ in range(scheme.hidden_layers):
            self.levels.append(self.levels[-1].next_context_data())
        self._key_level = self.seal_context.key_context_data()
        self._ciphertexts_per_key = len(scheme.prime_bits) - 1
        # The row layout rotates by each power of two of units.
        steps = (
            scheme.get_rows_per_request(Layout.ROWS) << i
            for i in range(scheme.positions.bit_length() - 1)
        )
        self._galois_elements = sorted(pow(3, step, 2 * scheme.degree) for step in steps)

    def encode(self, values: NDArray[Any] | float, level: Any, scale: float) -> Any:
        """Return a plaintext at `level` and `scale`. A scalar `values` fills every slot."""
        plaintext = api.Plaintext()
        self.encoder.encode(np.asarray(values).tolist(), level.parms_id(), scale, plaintext)
        return plaintext

    @property
    def key_bytes(self) -> int:
        """The size of a client's serialized public keys."""
        switching_key_count = bool(self.scheme.hidden_layers) + len(self._galois_elements)
        ciphertext_count = 1 + self._ciphertexts_per_key * switching_key_count
        return ciphertext_count * self._get_seeded_size(self._key_level)

    def serialize_keys(self, key_generator: Any) -> bytes:
        """Generate the public keys with SEAL's `key_generator`, and return their bytes."""
        # A public key is an encryption of zero. The bindings give a seeded one only in this form.
        encryptor = api.Encryptor(self.seal_context, key_generator.secret_key())
        payloads = [seal.serialize(encryptor.encrypt_zero_symmetric(self._key_level.parms_id()))]
        if self.scheme.hidden_layers:
            relinearization_keys = key_generator.create_relin_keys()
            payloads += seal.unpack_switching_keys(seal.serialize(relinearization_keys))
        if self._galois_elements:
            galois_keys = key_generator.create_galois_keys(self._galois_elements)
            payloads += seal.unpack_switching_keys(seal.serialize(galois_keys))
        return b"".join(_to_wire_format(payload, self._key_level) for payload in payloads)

    def parse_keys(self, content: bytes) -> CkksPublicKeys:
        """Return the keys in `content`, which `serialize_keys` wrote."""
        _check_length(content, self.key_bytes, "The keys")
        payloads = self._parse_seeded(content, self._key_level, 1.0)

        def load_switching_keys(key_type: Any, table_size: int, indices: list[int]) -> Any:
            keys = {
                index: [next(payloads) for _ in range(self._ciphertexts_per_key)]
                for index in indices
            }
            payload = seal.pack_switching_keys(self._key_level, table_size, keys)
            return seal.load_into(key_type(), self.seal_context, payload) if keys else None

        galois_indices = [element // 2 for element in self._galois_elements]
        return CkksPublicKeys(
            seal.load_into(api.PublicKey(), self.seal_context, next(payloads)),
            load_switching_keys(api.RelinKeys, 1, [0] if self.scheme.hidden_layers else []),
            load_switching_keys(api.GaloisKeys, self.scheme.degree, galois_indices),
        )

    def get_request_size(self, layout: Layout) -> int:
        """Return the size in bytes of a scoring request in `layout`."""
        ciphertext_count = self.scheme.get_ciphertexts_per_request(layout)
        return ciphertext_count * self._get_seeded_size(self.levels[0])

    def serialize_input(self, seeded_ciphertext: Any) -> bytes:
        """Return the bytes of a fresh `seeded_ciphertext`, which is one input of a request."""
        return _to_wire_format(seal.serialize(seeded_ciphertext), self.levels[0])

    def parse_inputs(self, content: bytes, layout: Layout) -> list[Any]:
        """Return the ciphertexts in `content`, which is a request in `layout`."""
        _check_length(content, self.get_request_size(layout), "The ciphertexts")
        payloads = self._parse_seeded(content, self.levels[0], 2.0**self.scheme.input_bits)
        return [seal.load_into(api.Ciphertext(), self.seal_context, data) for data in payloads]

    @property
    def result_bytes(self) -> int:
        """The size of a serialized result."""
        return _SCALE.size + 2 * self._get_polynomial_size(self.levels[-1])

    def serialize_result(self, result: Any) -> bytes:
        """Return the bytes of the ciphertext `result`: its scale, then its residues."""
        return _SCALE.pack(result.scale) + _to_wire_format(seal.serialize(result), self.levels[-1])

    def parse_result(self, content: bytes) -> Any:
        """Return the ciphertext in `content`, which `serialize_result` wrote."""
        _check_length(content, self.result_bytes, "The encrypted scores")
        level = self.levels[-1]
        residues = self._parse_residues(memoryview(content)[_SCALE.size :], level, 2)
        payload = seal.pack_ciphertext(level, residues, *_SCALE.unpack_from(content))
        return seal.load_into(api.Ciphertext(), self.seal_context, payload)

    def _get_polynomial_size(self, level: Any) -> int:
        return self.scheme.degree * sum(_get_residue_sizes(level))

    def _get_seeded_size(self, level: Any) -> int:
        return self._get_polynomial_size(level) + SEED_BYTES

    def _parse_residues(
        self, content: memoryview, level: Any, polynomial_count: int
    ) -> UInt64Array:
        """Return the residues in `content`, in the shape (polynomials, primes, degree)."""
        sizes = _get_residue_sizes(level)
        degree = self.scheme.degree
        residue_bytes = np.zeros((polynomial_count, len(sizes), degree, 8), np.uint8)
        offset = 0
        for i, size in enumerate(sizes):
            block = np.frombuffer(content, np.uint8, polynomial_count * degree * size, offset)
            residue_bytes[:, i, :, :size] = block.reshape(polynomial_count, degree, size)
            offset += len(block)
        return residue_bytes.view(np.uint64)[..., 0]

    def _parse_seeded(self, content: bytes, level: Any, scale: float) -> Iterator[bytes]:
        """Yield the SEAL payload of each seeded ciphertext in `content`."""
        size = self._get_seeded_size(level)
        for start in range(0, len(content), size):
            record = memoryview(content)[start : start + size]
            seed = bytes(record[-SEED_BYTES:])
            yield seal.pack_ciphertext(level, self._parse_residues(record, level, 1), scale, seed)


def _to_wire_format(payload: memoryview, level: Any) -> bytes:
    """Return a ciphertext's residues without their leading zero bytes, followed by any seed."""
    residues, seed = seal.unpack_ciphertext(payload)
    residue_bytes = residues.view(np.uint8).reshape(*residues.shape, 8)
    sizes = _get_residue_sizes(level)
    blocks = (residue_bytes[:, i, :, :size].tobytes() for i, size in enumerate(sizes))
    return b"".join([*blocks, seed])


def _get_residue_sizes(level: Any) -> list[int]:
    """Return the bytes that a residue takes for each prime of `level`."""
    return [(prime.bit_length() + 7) // 8 for prime in seal.get_primes(level)]


def _check_length(content: bytes, expected: int, subject: str) -> None:
    if len(content) != expected:
        raise InvalidInputError(
            f"{subject} have {len(content):,} bytes; for this model they must have {expected:,}.",
            "Use a client of the node's release.",
        )
