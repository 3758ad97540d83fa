"""Homomorphic evaluation of a circuit, in each of the two ciphertext layouts."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedledger_node.federation import seal_bindings as seal
from fedledger_node.federation.seal_bindings import api
from fedledger_node.schemas.encrypted import Layout
from fedledger_node.serving.encrypted.circuit import Circuit
from fedledger_node.serving.encrypted.context import CkksContext, CkksPublicKeys
from fedledger_node.statistics.arrays import Doubles, UInt64Array

_FLOAT64_MANTISSA_BITS = 53
_BLOCK_COEFFICIENTS = 256  # The coefficients multiplied at a time, which fit in the CPU cache.


class RowLayoutEvaluator:
    """Evaluates a circuit with low latency, on a few complete rows in one ciphertext.

    Slot `unit * row_count + row` holds one unit of one row, so a rotation by `row_count` slots
    shifts the units of every row by one. A layer is a sum over the diagonals of its weight matrix,
    which are encoded once. The baby-step giant-step method reduces the rotations for n diagonals
    from n to 2√n.
    """

    def __init__(self, circuit: Circuit, context: CkksContext) -> None:
        self._context = context
        self._evaluator = context.evaluator
        self._row_count = context.scheme.get_rows_per_request(Layout.ROWS)
        self._slots_per_row = context.scheme.positions
        self._layers: list[tuple[list[list[Any]], NDArray[Any]]] = []
        if not circuit.hidden:
            self._linear_weights = self._encode_weights(self._pad_row(circuit.output), 0)
        for layer, (weights, biases) in enumerate(circuit.hidden):
            if layer == len(circuit.hidden) - 1:
                # A unit with a negative output weight is multiplied by i, so its square is negated.
                roots = np.sqrt(circuit.output.astype(complex))
                weights = weights * roots
                biases = biases * roots
            self._layers.append((self._encode_diagonals(weights, layer), self._pad_row(biases)))

    def evaluate(self, inputs: list[Any], keys: CkksPublicKeys) -> Any:
        """Return a ciphertext with each row's log-odds, without the bias, in all of its slots.

        Args:
            inputs: The request's ciphertexts. They are modified.
            keys: The client's evaluation keys.
        """
        context = self._context
        evaluator = self._evaluator
        activations = inputs[0]
        if not self._layers:
            evaluator.multiply_plain_inplace(activations, self._linear_weights)
        for level, (diagonals, biases) in enumerate(self._layers, 1):
            baby_steps = inputs if level == 1 else [activations]
            while len(baby_steps) < len(diagonals[0]):
                baby_steps.append(self._rotate_units(baby_steps[-1], 1, keys))
            activations = self._multiply_diagonals(diagonals, baby_steps, keys)
            evaluator.rescale_to_next_inplace(activations)
            bias_slots = np.repeat(biases, self._row_count)
            encoded_biases = context.encode(bias_slots, context.levels[level], activations.scale)
            evaluator.add_plain_inplace(activations, encoded_biases)
            evaluator.square_inplace(activations)
            evaluator.relinearize_inplace(activations, keys.relinearization_keys)
        for power in range(self._slots_per_row.bit_length() - 1):
            evaluator.add_inplace(activations, self._rotate_units(activations, 1 << power, keys))
        return activations

    def _multiply_diagonals(
        self, diagonals: list[list[Any]], baby_steps: list[Any], keys: CkksPublicKeys
    ) -> Any:
        """Multiply by a weight matrix, accumulating the giant steps by Horner's rule."""
        total = None
        term = api.Ciphertext()
        for giant_step in reversed(diagonals):
            if total is not None:
                total = self._rotate_units(total, len(baby_steps), keys)
            for ciphertext, diagonal in zip(baby_steps, giant_step, strict=True):
                self._evaluator.multiply_plain(ciphertext, diagonal, term)
                if total is None:
                    total = term
                    term = api.Ciphertext()
                else:
                    self._evaluator.add_inplace(total, term)
        return total

    def _encode_diagonals(self, weights: NDArray[Any], layer: int) -> list[list[Any]]:
        """Return the diagonals by giant step and baby step, each rotated back by its giant step."""
        scheme = self._context.scheme
        units = np.arange(self._slots_per_row)
        period = self._slots_per_row if layer else scheme.padded_input_count
        baby_count = (
            1 << period.bit_length() // 2
            if layer
            else scheme.get_ciphertexts_per_request(Layout.ROWS)
        )
        padded = np.zeros((period, self._slots_per_row), weights.dtype)
        padded[: weights.shape[0], : weights.shape[1]] = weights
        return [
            [
                self._encode_weights(padded[(units + baby) % period, units - giant], layer)
                for baby in range(baby_count)
            ]
            for giant in range(0, period, baby_count)
        ]

    def _encode_weights(self, weights: NDArray[Any], layer: int) -> Any:
        context = self._context
        level = context.levels[layer]
        scale = 2.0 ** context.scheme.weight_bits[layer]
        plaintext = context.encode(np.repeat(weights, self._row_count), level, scale)
        # SEAL rejects multiplication by zero. The smallest nonzero value is below the noise.
        return context.encode(1 / scale, level, scale) if plaintext.is_zero() else plaintext

    def _pad_row(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.pad(values, (0, self._slots_per_row - len(values)))

    def _rotate_units(self, ciphertext: Any, unit_count: int, keys: CkksPublicKeys) -> Any:
        result = api.Ciphertext()
        steps = unit_count * self._row_count
        self._evaluator.rotate_vector(ciphertext, steps, keys.galois_keys, result)
        return result


class ColumnLayoutEvaluator:
    """Evaluates a circuit with high throughput, on one ciphertext a unit and one slot a row.

    A layer is then an integer matrix times a vector of ciphertexts, modulo each prime. SEAL would
    need one call for each weight, whereas BLAS computes the same residues for all weights at once.
    """

    def __init__(self, circuit: Circuit, context: CkksContext) -> None:
        self._circuit = circuit
        self._context = context
        self._weights = []
        for weights, bits in zip(circuit.weight_matrices, context.scheme.weight_bits, strict=True):
            quantized = np.rint(weights.T * 2.0**bits)
            quantized[~quantized.any(axis=1), 0] = 1  # SEAL rejects an all-zero ciphertext.
            self._weights.append(quantized)

    def evaluate(self, inputs: list[Any], keys: CkksPublicKeys) -> Any:
        """Return a ciphertext with each row's log-odds, without the bias, in that row's slot.

        Args:
            inputs: One ciphertext for each input of the circuit.
            keys: The client's evaluation keys.
        """
        evaluator = self._context.evaluator
        if not self._circuit.hidden:
            return next(self._multiply_weights(inputs, 0))
        squares = self._evaluate_hidden_layer(inputs, 0)
        for layer in range(1, len(self._circuit.hidden)):
            activations = (self._relinearize(square, keys) for square in squares)
            squares = self._evaluate_hidden_layer(activations, layer)
        total = None
        for square, sign in zip(squares, self._circuit.output, strict=True):
            if sign < 0:
                evaluator.negate_inplace(square)
            if total is not None:
                evaluator.add_inplace(square, total)
            total = square
        return self._relinearize(total, keys)

    def _evaluate_hidden_layer(self, activations: Iterable[Any], layer: int) -> Iterator[Any]:
        """Yield the squared output of each unit, not yet relinearized."""
        context = self._context
        _, biases = self._circuit.hidden[layer]
        for unit, bias in zip(self._multiply_weights(activations, layer), biases, strict=True):
            context.evaluator.rescale_to_next_inplace(unit)
            encoded_bias = context.encode(bias, context.levels[layer + 1], unit.scale)
            context.evaluator.add_plain_inplace(unit, encoded_bias)
            context.evaluator.square_inplace(unit)
            yield unit

    def _multiply_weights(self, activations: Iterable[Any], layer: int) -> Iterator[Any]:
        """Yield each unit's weighted sum of `activations`."""
        scheme = self._context.scheme
        weights = self._weights[layer]
        level = self._context.levels[layer]
        primes = seal.get_primes(level)
        output_count, input_count = weights.shape
        residues = np.empty((max(weights.shape), 2, len(primes), scheme.degree), np.uint64)
        for i, activation in enumerate(activations):
            residues[i] = seal.unpack_ciphertext(seal.serialize(activation))[0]
        scale = activation.scale * 2.0 ** scheme.weight_bits[layer]
        for polynomial, prime_index in np.ndindex(residues.shape[1:3]):
            prime = primes[prime_index]
            for start in range(0, scheme.degree, _BLOCK_COEFFICIENTS):
                block = residues[:, polynomial, prime_index, start : start + _BLOCK_COEFFICIENTS]
                block[:output_count] = multiply_modulo(weights, block[:input_count], prime)
        for unit_residues in residues[:output_count]:
            payload = seal.pack_ciphertext(level, unit_residues, scale)
            yield seal.load_into(api.Ciphertext(), self._context.seal_context, payload)

    def _relinearize(self, square: Any, keys: CkksPublicKeys) -> Any:
        self._context.evaluator.relinearize_inplace(square, keys.relinearization_keys)
        return square


def multiply_modulo(weights: Doubles, residues: UInt64Array, prime: int) -> UInt64Array:
    """Compute `weights @ residues % prime` exactly, with float64 BLAS.

    The residues are split into digits so short that float64 holds their products exactly. The
    approximate total then gives the quotient, and the total modulo 2^64 gives the remainder.

    Args:
        weights: Whole numbers. The absolute values in each row must add up to less than 2^48.
        residues: Values below `prime`.
        prime: The modulus.

    Returns:
        The product, reduced to the range from 0 to `prime - 1`.
    """
    digit_bits = _FLOAT64_MANTISSA_BITS - int(np.abs(weights).sum(axis=1).max()).bit_length()
    shape = len(weights), residues.shape[1]
    remainder = np.zeros(shape, np.int64)
    quotient = np.zeros(shape)
    for shift in range(0, prime.bit_length(), digit_bits):
        digits = (residues.view(np.int64) >> shift) & ((1 << digit_bits) - 1)
        product = weights @ digits.astype(np.float64)
        remainder += product.astype(np.int64) << shift
        quotient += product * (2.0**shift / prime)
    remainder -= np.rint(quotient).astype(np.int64) * prime
    remainder += (remainder >> 63) & prime
    return remainder.view(np.uint64)
