"""The noise and the secret weight with which a bank perturbs its part of each total."""

import math

import numpy as np

from fedledger_node.federation.keys import Keystream
from fedledger_node.federation.seam import Sensitivity
from fedledger_node.statistics.arrays import Int64Array
from fedledger_node.statistics.jit import kernel


class NoiseShare:
    """One bank's share of the noise that hides a row's contribution from the other members.

    A member knows its own share, so the shares of the other banks alone have a standard deviation
    of `noise_multiplier` times the sensitivity. Each share is uniform, and their sum is
    approximately Gaussian.

    Attributes:
        deviation: The standard deviation of this share, for a sensitivity of 1.
        total_deviation: The standard deviation of all shares together, for a sensitivity of 1.
        bank_weight: The factor on this bank's values, before the noise is added.
    """

    def __init__(self, noise_multiplier: float, bank_count: int, bank_weight: float) -> None:
        self.deviation = noise_multiplier / math.sqrt(bank_count - 1)
        self.total_deviation = self.deviation * math.sqrt(bank_count)
        self.bank_weight = bank_weight

    def add_to(self, vector: Int64Array, sensitivity: Sensitivity, stream: Keystream) -> None:
        """Weight `vector` and add noise for `sensitivity`, drawn from `stream`, in place."""
        if self.deviation and sensitivity.low:
            samples = stream.read_uint64(len(vector)).view(np.int64)
            width = _compute_uniform_width(self.deviation * sensitivity.low)
            _add_noise(vector, samples, width, self.bank_weight)


def _compute_uniform_width(deviation: float) -> float:
    """Return the width of a uniform distribution that has at least `deviation` after rounding."""
    variance = deviation * deviation
    return 1 / (1 - variance) if variance < 2 / 3 else math.sqrt(12 * variance + 1)


@kernel
def _add_noise(vector: Int64Array, samples: Int64Array, width: float, weight: float) -> None:
    for i in range(len(vector)):
        vector[i] += np.int64(np.rint(vector[i] * (weight - 1) + samples[i] * (width / 2.0**64)))
