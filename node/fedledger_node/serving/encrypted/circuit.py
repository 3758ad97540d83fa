"""A model as an arithmetic circuit, and the CKKS parameters that evaluate it at 128-bit security.

A layer's weights multiply the previous layer's square before that is rescaled, so each hidden layer
consumes one prime. Key switching happens only at those large scales, where a short special prime
adds negligible noise.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedledger_node.learning.linear.model import Linear
from fedledger_node.learning.network.model import Network
from fedledger_node.schemas.encrypted import MAX_MODULUS_BITS, Scheme
from fedledger_node.statistics.arrays import Doubles
from fedledger_registry.errors import ConflictError

SCORE_SLOT_NOISE = 1e-4
"""The maximum noise that the node adds to a row's log-odds."""
UNUSED_SLOT_NOISE = 1e3
"""The maximum noise that the node adds to the other slots and the imaginary parts of a result."""

_MAX_LOG_ODDS_ERROR = 5e-4  # As `_estimate_error` measures it.
_MAX_PRIME_BITS = 60
_MAX_SPECIAL_PRIME_DEFICIT = 16  # The bits by which the special prime may be shorter than others.
# Candidate precisions, in bits above each step's noise. Fewer would need primes that are scarce.
_PRECISION_BITS = (22, 21, 20)
_MAX_LOG_ODDS = 2.0**36  # Decoding a larger value in float64 would disturb the other rows.
_MAX_WEIGHT_NORM = 2.0**16  # The L1 norm of a unit's weights that keeps `multiply_modulo` exact.
_ERROR_SAMPLE_ROWS = 256
_UNSUPPORTED_REMEDY = "Serve a linear model, or a network trained with activation=polynomial."
_TOO_LARGE_REMEDY = "Train it with fewer layers, or with a stronger penalty on its weights."


@dataclass(frozen=True)
class Circuit:
    """Additions and multiplications from inputs in [-1, 1] to log-odds, with constants folded.

    Each hidden layer computes `(activations @ weights + biases)²`, and the log-odds are
    `activations @ output + bias`.

    Attributes:
        limits: The magnitude to which each input is clipped, and by which it is then divided.
        hidden: The weights and the biases of each hidden layer.
        output: The output weights. They are all 1 or -1 if there is a hidden layer.
        bias: The output bias.
    """

    limits: Doubles
    hidden: tuple[tuple[Doubles, Doubles], ...]
    output: Doubles
    bias: float

    @classmethod
    def from_predictor(cls, predictor: object) -> Self:
        """Return the circuit that computes the log-odds of `predictor`.

        Raises:
            ConflictError: `predictor` is neither linear nor a network with a polynomial activation.
        """
        if isinstance(predictor, Linear):
            if len(predictor.basis.phases):
                raise ConflictError(
                    "CKKS cannot compute the cosines of an RBF kernel.", _UNSUPPORTED_REMEDY
                )
            limits = predictor.basis.limits
            coefficients = predictor.slope * predictor.vector
            return cls(limits, (), coefficients[:-1] * limits, coefficients[-1] + predictor.offset)
        if not isinstance(predictor, Network):
            raise ConflictError(
                "CKKS can only add and multiply, and this model needs other operations.",
                _UNSUPPORTED_REMEDY,
            )
        if predictor.activation != "polynomial":
            raise ConflictError(f"CKKS cannot compute {predictor.activation}.", _UNSUPPORTED_REMEDY)

        # z²/8 + z/2 + 1/4 = ((z + 2) / √8)² - 1/4. The next layer's biases absorb the -1/4.
        layers = [
            (weights, biases - weights.sum(axis=0) / 4) if i else (weights, biases)
            for i, (weights, biases) in enumerate(predictor.dense_layers)
        ]
        layers[0] = layers[0][0] * predictor.limits[:, None], layers[0][1]
        output, bias = layers.pop()
        hidden = [(weights / 8**0.5, (biases + 2) / 8**0.5) for weights, biases in layers]
        # Moving an output weight's magnitude inside the last square saves a multiplication.
        scales = np.sqrt(np.abs(output[:, 0]))
        hidden[-1] = hidden[-1][0] * scales, hidden[-1][1] * scales
        return cls(predictor.limits, tuple(hidden), np.where(output[:, 0] < 0, -1.0, 1.0), bias[0])

    @property
    def weight_matrices(self) -> list[Doubles]:
        """The matrices that multiply ciphertexts, each in the shape (inputs, outputs)."""
        return [weights for weights, _ in self.hidden] or [self.output[:, None]]

    @property
    def log_odds_bound(self) -> float:
        """An upper bound on the absolute log-odds of any input, by interval arithmetic."""
        midpoint = np.zeros(len(self.limits))
        radius = np.ones(len(self.limits))
        with np.errstate(over="ignore", invalid="ignore"):
            for weights, biases in self.hidden:
                magnitude = np.abs(midpoint @ weights + biases)
                radius = radius @ np.abs(weights)
                lower = np.maximum(magnitude - radius, 0) ** 2
                upper = (magnitude + radius) ** 2
                midpoint = (upper + lower) / 2
                radius = (upper - lower) / 2
            bound = abs(midpoint @ self.output + self.bias) + radius @ np.abs(self.output)
        return float(bound) if np.isfinite(bound) else math.inf


def select_scheme(circuit: Circuit) -> Scheme:
    """Return the CKKS parameters of the smallest degree that evaluate `circuit` precisely enough.

    Raises:
        ConflictError: The range, width or depth of `circuit` exceeds every supported degree.
    """
    bound = circuit.log_odds_bound
    layer_count = len(circuit.hidden)
    matrices = circuit.weight_matrices
    if bound > _MAX_LOG_ODDS:
        raise ConflictError(
            f"The model's range does not fit: with {layer_count} hidden layers, clipped inputs "
            f"could give log-odds up to {bound:.0e}, and the limit for encrypted scoring is "
            f"{_MAX_LOG_ODDS:.0e}.",
            _TOO_LARGE_REMEDY,
        )
    if max(np.abs(weights).sum(axis=0).max() for weights in matrices) > _MAX_WEIGHT_NORM:
        raise ConflictError(
            "The model's range does not fit: the absolute weights of a unit add up to over "
            f"{_MAX_WEIGHT_NORM:,.0f}.",
            _TOO_LARGE_REMEDY,
        )
    max_width = max(max(weights.shape) for weights in matrices)
    slots_per_row = 1 << (max_width - 1).bit_length()
    if slots_per_row > max(MAX_MODULUS_BITS) // 2:
        raise ConflictError(f"The model's {max_width:,} inputs do not fit in a ciphertext.")
    errors = []
    for degree in MAX_MODULUS_BITS:
        schemes = (_build_scheme(circuit, degree, slots_per_row, bits) for bits in _PRECISION_BITS)
        if slots_per_row <= degree // 2 and (scheme := next(filter(None, schemes), None)):
            errors.append(_estimate_error(circuit, scheme))
            if errors[-1] <= _MAX_LOG_ODDS_ERROR:
                return scheme
    cause = (
        f"its log-odds would have an error of {min(errors):.0e}"
        if errors
        else "no secure modulus is large enough"
    )
    raise ConflictError(
        f"The model's depth does not fit: with {layer_count} hidden layers, {cause}.",
        _TOO_LARGE_REMEDY,
    )


def _build_scheme(
    circuit: Circuit, degree: int, slots_per_row: int, precision_bits: int
) -> Scheme | None:
    """Return the parameters for `precision_bits`, or None if they are insecure at `degree`."""
    layer_count = len(circuit.hidden)
    input_bits = precision_bits + 11  # The scale of an input, and of each value that is squared.
    weight_bits = [precision_bits + 3] + [precision_bits + 5] * (layer_count - 1)
    rescale_bits = [weight_bits[0], *(input_bits + bits for bits in weight_bits[1:])][:layer_count]
    # The result needs a sign bit, and one more because a prime is below its power of two.
    integer_bits = math.ceil(math.log2(circuit.log_odds_bound + UNUSED_SLOT_NOISE)) + 2
    result_bits = integer_bits + input_bits + (input_bits if layer_count else weight_bits[0])
    result_primes = math.ceil(result_bits / _MAX_PRIME_BITS)
    prime_bits = [math.ceil(result_bits / result_primes)] * result_primes + rescale_bits[::-1]
    special_bits = min(MAX_MODULUS_BITS[degree] - sum(prime_bits), _MAX_PRIME_BITS)
    max_deficit = _MAX_SPECIAL_PRIME_DEFICIT // (1 if layer_count > 1 else 2)
    if special_bits < max(prime_bits) - max_deficit:
        return None
    return Scheme(
        degree=degree,
        prime_bits=(*prime_bits, special_bits),
        input_bits=input_bits,
        weight_bits=tuple(weight_bits),
        hidden_layers=layer_count,
        positions=slots_per_row,
        limits=tuple(circuit.limits),
    )


def _estimate_error(circuit: Circuit, scheme: Scheme) -> float:
    """Return the largest error that simulated CKKS noise gives the log-odds of random inputs."""
    rng = np.random.default_rng(0)
    encryption_noise = 3.2 * math.sqrt(scheme.degree / 2)
    encoding_noise = math.sqrt(scheme.degree / 24)
    rescaling_noise = scheme.degree / 6
    exact = rng.normal(0, 1 / 3, (_ERROR_SAMPLE_ROWS, len(circuit.limits))).clip(-1, 1)
    noisy = rng.normal(exact, encryption_noise / 2**scheme.input_bits)
    noisy_matrices = [
        rng.normal(weights, encoding_noise / 2**bits)
        for weights, bits in zip(circuit.weight_matrices, scheme.weight_bits, strict=True)
    ]
    for (weights, biases), encoded in zip(circuit.hidden, noisy_matrices, strict=False):
        exact = (exact @ weights + biases) ** 2
        noisy = rng.normal(noisy @ encoded + biases, rescaling_noise / 2**scheme.input_bits) ** 2
    output = circuit.output if circuit.hidden else noisy_matrices[0][:, 0]
    return float(np.abs(noisy @ output - exact @ circuit.output).max())
