"""Deterministic random numbers, with the same bits at every bank.

A draw for a row is a hash of that row, so it depends on which bank holds the row only if its salt
includes `Federation.private_seed`. Public random arrays come from SHAKE-128, because NumPy does not
guarantee its streams across versions and platforms.
"""

import hashlib
import math

import numpy as np

from fedledger_node.features.rows import Matrix, Rows
from fedledger_node.federation.quantiles import FINE_COUNT, SIGNIFICANCE_SIGMAS
from fedledger_node.federation.seam import Federation
from fedledger_node.statistics.arrays import BoolArray, Doubles, UInt32Array
from fedledger_node.statistics.jit import kernel
from fedledger_node.statistics.portable import compute_sine, log

_BUCKET_BITS = 8


def derive_salt(seed: int, *purpose: int | str) -> np.uint32:
    """Return a 32-bit salt that is specific to `seed` and `purpose`."""
    return np.frombuffer(hashlib.sha256(repr((seed, *purpose)).encode()).digest(), np.uint32)[0]  # type: ignore[no-any-return]


def hash_rows(rows: Rows, seed: int) -> UInt32Array:
    """Return a 32-bit hash of each row's features and label, salted with `seed`."""
    row_hashes = rows.labels.astype(np.uint32) + derive_salt(seed, "rows")
    _hash_features(row_hashes, rows.values, rows.values.view(np.uint32))
    return row_hashes


def count_pooled_rows(
    row_hashes: UInt32Array, labels: BoolArray, federation: Federation
) -> tuple[int, int, int]:
    """Count the rows of all banks in one sum, and estimate how often rows are duplicated.

    Duplicates share a hash and therefore a draw, which makes a sample of them less reliable. They
    show as overdispersion in the counts of hashes by bucket.

    Args:
        row_hashes: The result of `hash_rows` for this bank's rows.
        labels: Whether each row is a fraud.
        federation: The banks to count over.

    Returns:
        The row count, the fraud count, and the number of copies of a typical row.
    """
    buckets = np.bincount(row_hashes >> (32 - _BUCKET_BITS), minlength=1 << _BUCKET_BITS)
    # The two class totals are scaled up, which leaves them with the noise of a plain count.
    scale = FINE_COUNT.low
    local_counts = [scale * len(labels), scale * np.count_nonzero(labels), *buckets]
    totals = federation.sum(np.array(local_counts, np.int64), FINE_COUNT)
    row_count, fraud_count = ((totals[:2] + scale // 2) // scale).tolist()
    pooled_buckets = totals[2:].tolist()
    sum_of_squares = sum(count * count for count in pooled_buckets)
    squared_deviations = sum_of_squares - sum(pooled_buckets) ** 2 // len(pooled_buckets)
    # The noise adds a chi-squared term, of which a high quantile is subtracted.
    noise = scale * federation.noise
    chi_squared = len(buckets) + SIGNIFICANCE_SIGMAS * math.sqrt(2 * len(buckets))
    squared_deviations -= round(chi_squared * noise * noise)
    return row_count, fraud_count, max(round(squared_deviations / max(row_count, 1)), 1)


@kernel
def mix_bits(value: np.uint32) -> np.uint32:
    """Return a 32-bit hash of `value`. Its upper bits are better mixed than its lower bits."""
    value = np.uint32(np.uint32(value) * np.uint32(0x9E3779B1))
    value = np.uint32(value ^ (value >> np.uint32(15)))
    return np.uint32(value * np.uint32(0x85EBCA6B))


@kernel
def _hash_features(row_hashes: UInt32Array, values: Matrix, bits: UInt32Array) -> None:
    """Mix each feature into `row_hashes`, in place. `bits` is `values` viewed as integers."""
    for feature in range(len(values)):
        column = values[feature]
        column_bits = bits[feature]
        for i in range(len(row_hashes)):
            # Positive and negative zero hash alike, and so do all NaNs.
            value_bits = column_bits[i] if abs(column[i]) > 0 else np.uint32(column[i] != 0)
            mixed = mix_bits(row_hashes[i] ^ value_bits)
            row_hashes[i] = mixed ^ (mixed >> np.uint32(16))


@kernel
def sample_rows(row_hashes: UInt32Array, salt: np.uint32, fraction: float) -> UInt32Array:
    """Return the indices of about `fraction` of the rows, selected by `row_hashes` and `salt`."""
    indices = np.empty(len(row_hashes) + 1, np.uint32)
    count = np.uint64(0)
    for i in range(len(row_hashes)):
        indices[count] = i
        count += np.uint64(mix_bits(row_hashes[i] ^ salt) < fraction * 2.0**32)
    return indices[:count]


def generate_uniform(shape: tuple[int, ...], seed: int, purpose: str) -> Doubles:
    """Return an array of `shape`, uniform on the open interval (0, 1), for `seed` and `purpose`."""
    stream = hashlib.shake_128(f"{seed} {purpose}".encode()).digest(4 * math.prod(shape))
    draws: Doubles = (np.frombuffer(stream, "<u4") + 0.5) / 2.0**32
    return draws.reshape(shape)


def generate_normal(shape: tuple[int, ...], seed: int, purpose: str) -> Doubles:
    """Return a standard normal array of `shape` for `seed` and `purpose` (Box-Muller transform)."""
    radius, angle = generate_uniform((2, math.prod(shape)), seed, purpose)
    draws: Doubles = np.sqrt(-2 * log(radius)) * compute_sine(angle)
    return draws.reshape(shape)
