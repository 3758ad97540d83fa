"""BFV encryption of masked vectors on their way to the hub.

A ciphertext is a vector of residues modulo one prime. The hub adds ciphertexts like any other
vectors, without overflow, and each bank reduces the total modulo the prime. The hub thus needs no
key, library or parser for them.
"""

from dataclasses import dataclass

import numpy as np

from fedledger_node.federation import seal_bindings as seal
from fedledger_node.federation.keys import AggregationTransport, Keystream, RoundKeys
from fedledger_node.federation.seal_bindings import api
from fedledger_node.federation.secure_aggregation import check_total_length
from fedledger_node.statistics.arrays import UInt64Array
from fedledger_registry.errors import ConflictError
from fedledger_registry.selection import SelectionShape

MAX_BANKS = 256

_DEGREE = 4096
# The elements in one exchange. Encrypted, they fill at most half of the hub's message limit.
_CHUNK_LENGTH = 1 << 20


@dataclass(frozen=True)
class _CoefficientPacking:
    """The layout of uint64 elements in plaintext coefficients, which add modulo 2^`plain_bits`.

    An element's low bits are at the bottom of one coefficient, with room for the banks' carries.
    Its high bits are at the top of the next coefficient, where their carry is discarded as in
    uint64 arithmetic. The encryption noise, at most 22 for each bank, stays below half of the
    prime divided by the plain modulus.

    Attributes:
        max_banks: The largest roster whose carries and noise fit.
        prime_bits: The bit length of the ciphertext modulus.
        plain_bits: The base-2 logarithm of the plain modulus.
        low_bits: The number of low bits of each element in a group. A group of n elements takes
            n + 1 coefficients.
    """

    max_banks: int
    prime_bits: int
    plain_bits: int
    low_bits: tuple[int, ...]

    def pack(self, vector: UInt64Array) -> UInt64Array:
        """Return `vector`, padded with zeros, in the shape (plaintexts, coefficients)."""
        group_size = len(self.low_bits)
        group_count = _DEGREE // (group_size + 1)
        padded = np.pad(vector, (0, -len(vector) % (group_size * group_count)))
        groups = padded.reshape(-1, group_size, group_count)
        packed = np.zeros((len(groups), group_size + 1, group_count), np.uint64)
        for i, low_bits in enumerate(self.low_bits):
            packed[:, i] |= groups[:, i] & (1 << low_bits) - 1
            packed[:, i + 1] = groups[:, i] >> low_bits << self._get_high_offset(low_bits)
        return packed.reshape(-1, _DEGREE)

    def unpack(self, coefficients: UInt64Array) -> UInt64Array:
        """Return the padded vector that a sum of packed plaintexts, `coefficients`, encodes."""
        packed = coefficients.reshape(len(coefficients), len(self.low_bits) + 1, -1)
        groups = np.empty_like(packed[:, 1:])
        high_offset = self.plain_bits
        for i, low_bits in enumerate(self.low_bits):
            low = packed[:, i] & (1 << high_offset) - 1
            high_offset = self._get_high_offset(low_bits)
            groups[:, i] = low + (packed[:, i + 1] >> high_offset << low_bits)
        return groups.ravel()

    def _get_high_offset(self, low_bits: int) -> int:
        """Return the bit of a coefficient at which an element's `64 - low_bits` high bits start."""
        return self.plain_bits - (64 - low_bits)


_PACKINGS = (
    _CoefficientPacking(max_banks=8, prime_bits=60, plain_bits=51, low_bits=(48, 32, 16)),
    _CoefficientPacking(max_banks=MAX_BANKS, prime_bits=54, plain_bits=40, low_bits=(32,)),
)


class Encrypting:
    """An `AggregationTransport` that encrypts under a key that the banks share and the hub lacks.

    Args:
        keys: This bank's keys for the round. The BFV secret key derives from the roster key.
        transport: The connection to the hub that carries the ciphertexts.

    Raises:
        ConflictError: The roster has more than `MAX_BANKS` banks.
    """

    def __init__(self, keys: RoundKeys, transport: AggregationTransport) -> None:
        if keys.roster_size > MAX_BANKS:
            raise ConflictError(
                f"Homomorphic aggregation supports at most {MAX_BANKS} banks, and the roster has "
                f"{keys.roster_size}."
            )
        self._transport = transport
        self._packing = next(
            packing for packing in _PACKINGS if keys.roster_size <= packing.max_banks
        )
        plain_modulus = 1 << self._packing.plain_bits
        context = seal.create_context(_DEGREE, [self._packing.prime_bits], plain_modulus)
        self._context = context
        self._level = context.first_context_data()
        self._prime = np.uint64(seal.get_primes(self._level)[0])

        # Only the key is derived. SEAL seeds each encryption from the operating system.
        samples = Keystream(keys.roster_key).seek(b"homomorphic key").read_uint64(_DEGREE)
        ternary = np.array([0, 1, plain_modulus - 1], np.uint64)[samples % 3]
        polynomial = seal.load_into(api.Plaintext(), context, seal.pack_plaintext(ternary))
        api.Evaluator(context).transform_to_ntt_inplace(polynomial, context.key_parms_id())
        secret_key = seal.load_into(api.SecretKey(), context, seal.serialize(polynomial))
        self._encryptor = api.Encryptor(context, secret_key)
        self._decryptor = api.Decryptor(context, secret_key)

    def exchange(self, vector: UInt64Array, /) -> UInt64Array:
        """Send `vector` encrypted, and return the decrypted sum over all banks modulo 2^64.

        Raises:
            IntegrityError: The hub's total has the wrong length.
        """
        total = np.empty_like(vector)
        for start in range(0, len(vector), _CHUNK_LENGTH):
            chunk = vector[start : start + _CHUNK_LENGTH]
            request = self._encrypt(chunk)
            response = self._transport.exchange(request.ravel())
            check_total_length(response.size, request.size)
            decrypted = self._decrypt(response.reshape(request.shape))
            total[start : start + _CHUNK_LENGTH] = decrypted[: len(chunk)]
        return total

    def select(self, vector: UInt64Array, shape: SelectionShape, /) -> UInt64Array:
        """Like `exchange`, but the masked candidates stay unencrypted, for the hub to rank.

        The sum that follows them must fit in one exchange.
        """
        candidates, summands = np.split(vector, [shape.request_length])
        encrypted = self._encrypt(summands)
        request = np.concatenate([candidates, encrypted.ravel()])
        response = self._transport.select(request, shape)
        check_total_length(len(response), shape.get_response_length(len(request)))
        winners, total = np.split(response, [shape.response_length])
        decrypted = self._decrypt(total.reshape(encrypted.shape))
        return np.concatenate([winners, decrypted[: len(summands)]])

    def _encrypt(self, vector: UInt64Array) -> UInt64Array:
        packed = self._packing.pack(vector)
        encrypted = np.empty((len(packed), 2, 1, _DEGREE), np.uint64)
        plaintext = api.Plaintext()
        ciphertext = api.Ciphertext()
        for coefficients, residues in zip(packed, encrypted, strict=True):
            seal.load_into(plaintext, self._context, seal.pack_plaintext(coefficients))
            self._encryptor.encrypt_symmetric(plaintext, ciphertext)
            residues[:] = seal.unpack_ciphertext(seal.serialize(ciphertext))[0]
        return encrypted

    def _decrypt(self, encrypted: UInt64Array) -> UInt64Array:
        """Decrypt a sum of ciphertexts. Any input decrypts; the checksum detects a wrong total."""
        packed = np.empty((len(encrypted), _DEGREE), np.uint64)
        plaintext = api.Plaintext()
        ciphertext = api.Ciphertext()
        for sums, coefficients in zip(encrypted, packed, strict=True):
            residues = sums - sums // self._prime * self._prime  # This is faster than NumPy's %.
            payload = seal.pack_ciphertext(self._level, residues, ntt=False)
            self._decryptor.decrypt(seal.load_into(ciphertext, self._context, payload), plaintext)
            plaintext.resize(_DEGREE)
            coefficients[:] = seal.unpack_plaintext(seal.serialize(plaintext))
        return self._packing.unpack(packed)
