"""Microsoft SEAL, as TenSEAL ships it, and conversions between its objects and NumPy arrays.

The bindings serialize only to a file path and always compress, so the bytes pass through an
in-memory file. A *payload* here is SEAL's uncompressed serialization of an object without its
header. Other parties send only coefficients and seeds. This module writes all lengths and headers
around them, so SEAL parses no untrusted structure.
"""

import os
import struct
import tempfile
import threading
from collections.abc import Mapping, Sequence
from compression import zstd
from functools import cache
from typing import Any

import numpy as np

from fedledger_node.statistics.arrays import UInt64Array
from fedledger_registry.errors import InvalidInputError, build_missing_extra_error

try:
    from tenseal import sealapi  # type: ignore[import-untyped]
except ImportError:
    raise build_missing_extra_error("encryption", "Homomorphic encryption needs TenSEAL.") from None

api: Any = sealapi

SEED_BYTES = 64
"""The size of the public seed that replaces the random polynomial of a fresh ciphertext."""

# Magic number and version, compression mode, reserved, total size.
_HEADER = struct.Struct("<5sBHQ")
# Parameter id, NTT flag, polynomial count, degree, prime count, scale, correction factor.
_CIPHERTEXT_FIELDS = struct.Struct("<4Q?3QdQ")
# Parameter id, coefficient count, scale.
_PLAINTEXT_FIELDS = struct.Struct("<4QQd")
# Parameter id, entry count.
_KEY_TABLE_FIELDS = struct.Struct("<4QQ")
_COUNT = struct.Struct("<Q")
_ARRAY_PREFIX_BYTES = _HEADER.size + _COUNT.size
_SEED_PREFIX_BYTES = _HEADER.size + 1
_BLAKE2XB_PRNG = b"\x01"


def create_context(degree: int, prime_bits: Sequence[int], plain_modulus: int | None = None) -> Any:
    """Create a SEAL context.

    Args:
        degree: The degree of the polynomial modulus.
        prime_bits: The bit length of each prime of the coefficient modulus.
        plain_modulus: The plain modulus for BFV, or None for CKKS.

    Returns:
        A `SEALContext`.

    Raises:
        InvalidInputError: The parameters are invalid, or give less than 128-bit security.
    """
    scheme = api.SCHEME_TYPE.BFV if plain_modulus else api.SCHEME_TYPE.CKKS
    parameters = api.EncryptionParameters(scheme)
    try:
        parameters.set_poly_modulus_degree(degree)
        parameters.set_coeff_modulus(api.CoeffModulus.Create(degree, list(prime_bits)))
    except (ValueError, RuntimeError) as error:
        raise InvalidInputError(f"The encryption parameters are invalid: {error}.") from None
    if plain_modulus:
        parameters.set_plain_modulus(api.Modulus(plain_modulus))
    context = api.SEALContext(parameters, True, api.SEC_LEVEL_TYPE.TC128)
    if not context.parameters_set():
        cause = context.parameters_error_message()
        raise InvalidInputError(f"The encryption parameters are invalid: {cause}.")
    return context


def get_primes(level: Any) -> list[int]:
    """Return the primes of the coefficient modulus at `level`, a SEAL `ContextData`."""
    return [prime.value() for prime in level.parms().coeff_modulus()]


class _ThreadTemporaryFile(threading.local):
    """An anonymous file for each thread, with a path that SEAL can open."""

    def __init__(self) -> None:
        self.file = (
            os.fdopen(os.memfd_create("seal"), "r+b", 0)
            if hasattr(os, "memfd_create")
            else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        )
        self.path = f"/dev/fd/{self.file.fileno()}"


_temporary = _ThreadTemporaryFile()


def serialize(seal_object: Any) -> memoryview:
    """Return the payload of `seal_object`."""
    file = _temporary.file
    file.seek(0)
    seal_object.save(_temporary.path)
    size = _HEADER.unpack(os.pread(file.fileno(), _HEADER.size, 0))[-1]
    compressed = os.pread(file.fileno(), size - _HEADER.size, _HEADER.size)
    return memoryview(zstd.ZstdDecompressor().decompress(compressed))


def load_into(seal_object: Any, context: Any, payload: bytes | memoryview) -> Any:
    """Load `payload` into `seal_object` under `context`, and return that object.

    Raises:
        InvalidInputError: SEAL rejects the payload, as when a coefficient is not below its prime.
    """
    os.pwrite(_temporary.file.fileno(), _add_header(payload), 0)
    _temporary.file.seek(0)  # On macOS, a file opened through /dev/fd shares this offset.
    try:
        seal_object.load(context, _temporary.path)
    except ValueError, RuntimeError:
        raise InvalidInputError("A key or a ciphertext holds coefficients out of range.") from None
    return seal_object


def pack_plaintext(coefficients: UInt64Array) -> bytes:
    """Return the payload of a BFV plaintext with these `coefficients`."""
    return _PLAINTEXT_FIELDS.pack(0, 0, 0, 0, len(coefficients), 1.0) + _pack_array(coefficients)


def unpack_plaintext(payload: memoryview) -> UInt64Array:
    """Return the coefficients in a plaintext's `payload`. SEAL may omit trailing zeros."""
    return np.frombuffer(payload, np.uint64, offset=_PLAINTEXT_FIELDS.size + _ARRAY_PREFIX_BYTES)


def pack_ciphertext(
    level: Any, residues: UInt64Array, scale: float = 1.0, seed: bytes = b"", *, ntt: bool = True
) -> bytes:
    """Build the payload of a ciphertext.

    Args:
        level: The `ContextData` of the ciphertext's modulus level.
        residues: An array of the shape (polynomials, primes, degree). It holds two polynomials,
            or one if `seed` is given.
        scale: The CKKS scale.
        seed: The seed from which SEAL expands the second polynomial.
        ntt: Whether the polynomials are in NTT form.

    Returns:
        A payload for `load_into`.
    """
    _, prime_count, degree = residues.shape
    fields = _CIPHERTEXT_FIELDS.pack(*level.parms_id(), ntt, 2, degree, prime_count, scale, 1)
    return fields + _pack_array(residues) + (_add_header(_BLAKE2XB_PRNG + seed) if seed else b"")


def unpack_ciphertext(payload: memoryview) -> tuple[UInt64Array, bytes]:
    """Return the residues and the seed in `payload`, as `pack_ciphertext` takes them."""
    degree, prime_count = _CIPHERTEXT_FIELDS.unpack_from(payload)[6:8]
    start = _CIPHERTEXT_FIELDS.size + _ARRAY_PREFIX_BYTES
    (count,) = _COUNT.unpack_from(payload, start - _COUNT.size)
    residues = np.frombuffer(payload, np.uint64, count, start)
    seed = bytes(payload[start + residues.nbytes + _SEED_PREFIX_BYTES :])
    return residues.reshape(-1, prime_count, degree), seed


def pack_switching_keys(level: Any, table_size: int, keys: Mapping[int, Sequence[bytes]]) -> bytes:
    """Build the payload of a table of relinearization or Galois keys.

    Args:
        level: The `ContextData` of the key level.
        table_size: The number of entries in the table.
        keys: The ciphertext payloads of each non-empty entry, by its index.

    Returns:
        A payload for `load_into`.
    """
    parts = [_KEY_TABLE_FIELDS.pack(*level.parms_id(), table_size)]
    for index in range(table_size):
        ciphertexts = keys.get(index, ())
        parts += [_COUNT.pack(len(ciphertexts)), *map(_add_header, ciphertexts)]
    return b"".join(parts)


def unpack_switching_keys(payload: memoryview) -> list[memoryview]:
    """Return, in order, the payload of each ciphertext in the key table `payload`."""
    ciphertexts = []
    offset = _KEY_TABLE_FIELDS.size
    while offset < len(payload):
        (count,) = _COUNT.unpack_from(payload, offset)
        offset += _COUNT.size
        for _ in range(count):
            size = _HEADER.unpack_from(payload, offset)[-1]
            ciphertexts.append(payload[offset + _HEADER.size : offset + size])
            offset += size
    return ciphertexts


def _pack_array(values: UInt64Array) -> bytes:
    return _add_header(_COUNT.pack(values.size) + values.tobytes())


def _add_header(payload: bytes | memoryview) -> bytes:
    """Prefix `payload` with SEAL's header for an uncompressed object."""
    return _HEADER.pack(_read_magic_and_version(), 0, 0, _HEADER.size + len(payload)) + payload


@cache
def _read_magic_and_version() -> bytes:
    """Return the header prefix of the installed SEAL, which loads no other version's objects."""
    serialize(api.Plaintext())
    return os.pread(_temporary.file.fileno(), 5, 0)
