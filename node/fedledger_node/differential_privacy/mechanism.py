"""The distributed discrete Gaussian mechanism, over any `Federation`.

An algorithm cannot take a sum from `GaussianMechanism` directly. It must first allocate a share of
the budget, and declare the number of sums and their sensitivity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedledger_node.differential_privacy.accountant import PrivacyAccountant
from fedledger_node.federation.keys import Keystream
from fedledger_node.federation.seam import PUBLIC, Candidates, Federation, Sensitivity, Summand
from fedledger_node.statistics.arrays import Int64Array
from fedledger_registry.errors import ConflictError

_MIN_DEVIATION = 2.0
"""The minimum standard deviation of one bank's noise.

From this value on, the sum of the banks' noise is a discrete Gaussian to within 1e-16 for each
element (Kairouz, Liu and Steinke, 2021).
"""

_TAIL_CUTOFF = 9
"""In standard deviations. Less than 1e-18 of the probability mass lies beyond it."""


@dataclass(frozen=True)
class GaussianMechanism:
    """One bank's access to a round's privacy budget."""

    federation: Federation
    accountant: PrivacyAccountant
    stream: Keystream
    """The source of this bank's noise, which must be secret."""
    colluders: int
    """The number of banks that may collude. The other banks' noise alone must suffice."""
    rows_per_unit: int = 1
    """The maximum number of rows of one privacy unit, which is a transaction or a card."""
    budget_fraction: float = 1.0
    """The fraction of the round's budget that the shares in `allocate` are relative to."""

    def allocate(
        self, budget_share: float, sum_count: int, squared_sensitivity: float
    ) -> Allowance:
        """Charge a share of the budget, and return a federation that spends it.

        Args:
            budget_share: The share of the round's budget.
            sum_count: The maximum number of sums, among which the share is divided equally.
            squared_sensitivity: The squared L2 norm of one row's contribution to a sum, with each
                element measured in its `Sensitivity`. For counts, it is the number of elements that
                a row changes.

        Raises:
            ConflictError: If the budget would be exceeded, or every bank could be a colluder.
        """
        bank_count = self.federation.bank_count
        honest_count = bank_count - self.colluders if bank_count > 1 else 1
        if honest_count < 1:
            raise ConflictError(
                f"A roster of {bank_count} cannot withstand {self.colluders} colluders."
            )
        rho = self.accountant.rho * self.budget_fraction * budget_share / sum_count
        self.accountant.charge(rho, sum_count)
        return Allowance(
            self,
            sum_count,
            self.rows_per_unit * math.sqrt(squared_sensitivity / (2 * rho * honest_count)),
        )


class Allowance:
    """A `Federation` that adds Gaussian noise to a limited number of sums."""

    private_seed = 0  # The accountant does not rely on secret sampling.

    def __init__(self, mechanism: GaussianMechanism, sum_count: int, local_noise: float) -> None:
        self._mechanism = mechanism
        self._remaining_sums = sum_count
        self._local_noise = local_noise
        self.bank_count = mechanism.federation.bank_count
        self.noise = local_noise * math.sqrt(self.bank_count)

    def sum(self, vector: Int64Array, sensitivity: Sensitivity) -> Int64Array:
        """Return the noisy total of every bank's `vector`.

        Raises:
            ConflictError: If `sensitivity` is unbounded or zero, or no allocated sum remains.
        """
        if not (sensitivity.bounded and sensitivity.low):
            raise ConflictError(f"A private sum needs a positive bound: {sensitivity}.")
        if not self._remaining_sums:
            raise ConflictError("The training program asked for more sums than it allocated.")
        self._remaining_sums -= 1
        deviation = self._local_noise * sensitivity.low
        # Noise below the minimum deviation is drawn at a finer scale, and the total is rounded
        # back.
        scale = math.ceil(_MIN_DEVIATION / deviation)
        noise = sample_discrete_gaussian(vector.size, deviation * scale, self._mechanism.stream)
        totals = self._mechanism.federation.sum(
            vector * scale + noise.reshape(vector.shape), PUBLIC
        )
        return (totals + scale // 2) // scale

    def select(
        self, candidates: Candidates, summands: Sequence[Summand] = ()
    ) -> tuple[Int64Array, list[Int64Array]]:
        """Raise `ConflictError`, since the accountant does not cover a selection."""
        raise ConflictError("A private round can take sums, but no selection among candidates.")


def sample_discrete_gaussian(count: int, deviation: float, stream: Keystream) -> Int64Array:
    """Draw integers `x` with probability proportional to `exp(-x^2 / (2 deviation^2))`.

    It uses rejection sampling of uniform integers. No float is rounded to make a value, so the
    support has no holes that could reveal what the noise was added to.

    Args:
        count: The number of samples.
        deviation: The scale parameter, which is close to the standard deviation.
        stream: The secret source of randomness.

    Returns:
        The samples.
    """
    max_magnitude = math.ceil(_TAIL_CUTOFF * deviation)
    width = 2 * max_magnitude + 1
    # Draws at or above this limit are rejected, to avoid modulo bias.
    unbiased_limit = np.uint64(2**64 - 2**64 % width)
    batches = [np.empty(0, np.int64)]
    remaining = count
    while remaining > 0:
        draws = stream.read_uint64(2 * min(8 * remaining + 64, 1 << 18)).reshape(2, -1)
        values = (draws[0] % np.uint64(width)).astype(np.int64) - max_magnitude
        probabilities = np.exp(-0.5 * (values / deviation) ** 2)
        accepted = values[(draws[0] < unbiased_limit) & (draws[1] < probabilities * 2.0**64)]
        batches.append(accepted)
        remaining -= len(accepted)
    return np.concatenate(batches)[:count]
