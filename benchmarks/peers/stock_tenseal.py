"""Encrypted sums and scoring with TenSEAL's own CKKS vectors, on one thread.

Scoring evaluates Fedledger's `Circuit`, so TenSEAL benefits from the same constant folding.
"""

import time

import numpy as np
import tenseal as ts

PRIME_BITS_BY_DEGREE = {8192: [39, *[28] * 5, 39], 16384: [60, *[40] * 5, 60]}
"""Moduli for five multiplications: the fastest at 128-bit security, and the customary precision."""

_SAMPLED_UNIT_COUNT = 8


def _create_context(degree, prime_bits):
    context = ts.context(ts.SCHEME_TYPE.CKKS, degree, coeff_mod_bit_sizes=prime_bits, n_threads=1)
    context.global_scale = 2 ** prime_bits[1]
    return context


def sum_vectors(vectors):
    """Have each bank encrypt its row of `vectors`, a hub add them, and each bank decrypt the sum.

    Returns:
        The sum, and the number of bytes that one bank sent.
    """
    context = _create_context(8192, [60, 40, 40])
    total = []
    bytes_sent = 0
    for offset in range(0, vectors.shape[1], 4096):
        chunks = vectors[:, offset : offset + 4096].tolist()
        messages = [ts.ckks_vector(context, chunk).serialize() for chunk in chunks]
        bytes_sent += len(messages[0])
        encrypted_sum, *addends = (ts.ckks_vector_from(context, message) for message in messages)
        for addend in addends:
            encrypted_sum += addend
        response = encrypted_sum.serialize()
        decrypted = [ts.ckks_vector_from(context, response).decrypt() for _ in chunks]
        total += decrypted[0]
    return np.array(total), bytes_sent


def create_scoring_context(degree):
    """Return a context with rotation keys for the polynomial modulus `degree`."""
    context = _create_context(degree, PRIME_BITS_BY_DEGREE[degree])
    context.generate_galois_keys()
    return context


def score_row(context, circuit, row):
    """Encrypt `row`, evaluate the two hidden layers of `circuit`, and return the log-odds."""
    (first_weights, first_biases), (second_weights, second_biases) = circuit.hidden
    # The first biases multiply a constant input, because `mm` is incorrect after `vector + list`.
    augmented_weights = np.vstack([first_weights, first_biases]).tolist()
    activations = ts.ckks_vector(context, [*row, 1]).mm(augmented_weights).square()
    activations = (activations.mm(second_weights.tolist()) + second_biases.tolist()).square()
    return activations.dot(circuit.output.tolist()).decrypt()[0] + circuit.bias


def estimate_seconds_per_row(context, circuit, rows):
    """Estimate the CPU time per row of scoring the batch `rows` with one ciphertext per unit.

    A complete batch takes minutes, so each layer's time is extrapolated from its first units.
    """
    start_time = time.process_time()
    activations = [ts.ckks_vector(context, column.tolist()) for column in rows.T]
    seconds = time.process_time() - start_time
    for weights, biases in circuit.hidden:
        start_time = time.process_time()
        outputs = []
        sampled_weights = weights.T[:_SAMPLED_UNIT_COUNT].tolist()
        for unit_weights, bias in zip(sampled_weights, biases.tolist(), strict=False):
            total = activations[0] * unit_weights[0]
            for activation, weight in zip(activations[1:], unit_weights[1:], strict=True):
                total += activation * weight
            outputs.append((total + bias).square())
        seconds += (time.process_time() - start_time) * len(biases) / _SAMPLED_UNIT_COUNT
        activations = [outputs[index % _SAMPLED_UNIT_COUNT] for index in range(len(biases))]
    return seconds / len(rows)
