"""Blinding of candidates, so that the hub can rank their totals but not identify them.

All banks derive the same secrets from the roster key, which the hub lacks. Each group gets a
permutation and two scales, `c` and `d`. Each candidate gets a sign, an order of its denominators,
and two multipliers, `u` and `v`. For a numerator `S` and denominators `A` and `B`, a bank sends

    ±c·u·v·S        d·u²·A        d·v²·B

The multipliers cancel in the rank `S² / (A·B)`, so the hub learns a group's ranks up to the factor
`c² / d²`. They are real numbers, and each bank rounds its own noisy products, so the totals have no
common factor that would reveal them. Their range is finite, so the magnitudes of a group's totals
still hint at how unequal its denominators are.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fedledger_node.federation.keys import Keystream
from fedledger_node.federation.noise import NoiseShare
from fedledger_node.federation.seam import Candidates
from fedledger_node.statistics.arrays import Doubles, Int64Array, UInt32Array
from fedledger_node.statistics.jit import kernel

# In units of the sensitivity, a total is below 2^28, `u²` below 2^24, and a group's scale from 2^4
# to 2^10. A product thus fits in 62 bits, and its rounding error is far below the noise.
_MIN_GROUP_SCALE = 16.0
_MAX_DECODED = 2.0**62
_NOISE_BITS = 21  # The three noise samples of a candidate share one 64-bit draw.


class Blinding:
    """The secrets for one selection among `candidates`, drawn from the roster's `stream`."""

    def __init__(self, candidates: Candidates, stream: Keystream) -> None:
        self._values = candidates.values
        group_count, _, group_size = self._values.shape
        self._shape = group_count, group_size
        count = group_count * group_size
        draws = stream.read_uint64((3 * count + 1) // 2 + group_count).view(np.uint32)
        self._order = _shuffle_groups(draws[:count].reshape(self._shape))
        self._multiplier_draws = draws[count : 3 * count].reshape(group_count, 2, group_size)
        self._scale_draws = draws[3 * count :][: 2 * group_count].reshape(group_count, 2)
        self._sensitivities = np.array(
            [candidates.numerator_sensitivity, *[candidates.denominator_sensitivity] * 2], float
        )

    def encode(
        self, output: Int64Array, offsets: Int64Array, noise_share: NoiseShare, stream: Keystream
    ) -> None:
        """Write this bank's noisy, blinded and permuted candidates to `output`.

        Args:
            output: An array with the shape of the candidates' values.
            offsets: What this bank adds to each candidate's three values.
            noise_share: This bank's weight, and the size of its noise.
            stream: This bank's secret source of noise.
        """
        _encode(
            self._values,
            noise_share.bank_weight / self._sensitivities,
            offsets / self._sensitivities,
            stream.read_uint64(math.prod(self._shape)).view(np.int64).reshape(self._shape),
            noise_share.deviation * math.sqrt(12),
            self._order,
            self._multiplier_draws,
            self._scale_draws,
            output,
        )

    def decode(self, winners: Int64Array) -> Int64Array:
        """Return the original indices and totals of `winners`, whose indices must be valid."""
        return _decode(
            winners, self._sensitivities, self._order, self._multiplier_draws, self._scale_draws
        )


@kernel
def _shuffle_groups(draws: UInt32Array) -> UInt32Array:
    """Return a permutation for each row of `draws` (Fisher-Yates)."""
    order = np.empty_like(draws)
    for group in range(len(draws)):
        group_order = order[group]
        group_draws = draws[group]
        for i in range(len(group_order)):
            other = np.uint64(group_draws[i]) * np.uint64(i + 1) >> np.uint64(32)
            group_order[i] = group_order[other]
            group_order[other] = i
    return order


@kernel
def _to_multiplier(draw: np.uint32) -> float:
    """Map the upper 31 bits of `draw` to a number from 1 to 2^6, about uniform in its logarithm."""
    base = 1 + np.int32(draw >> np.uint32(1)) * 2.0**-31
    cube = base * base * base
    return float(cube * cube)


@kernel
def _get_factors(
    first_draw: np.uint32, second_draw: np.uint32, numerator_scale: float, denominator_scale: float
) -> tuple[float, float, float, bool]:
    """Return a candidate's three factors, and whether its denominators are swapped."""
    first = _to_multiplier(first_draw)
    second = _to_multiplier(second_draw)
    u = first * first
    v = second * second
    signed_scale = -numerator_scale if first_draw & np.uint32(1) else numerator_scale
    is_swapped = second_draw & np.uint32(1) != 0
    return signed_scale * u * v, denominator_scale * u * u, denominator_scale * v * v, is_swapped


@kernel
def _get_group_scales(draws: UInt32Array) -> tuple[float, float]:
    return _MIN_GROUP_SCALE * _to_multiplier(draws[0]), _MIN_GROUP_SCALE * _to_multiplier(draws[1])


@kernel
def _to_noise(draw: np.int64, index: int) -> float:
    """Return sample `index` of `draw`, which is uniform from -1/2 to 1/2."""
    bits = np.int32(draw >> (_NOISE_BITS * index) & (1 << _NOISE_BITS) - 1)
    return float((bits + 0.5) / (1 << _NOISE_BITS) - 0.5)


@kernel
def _encode(
    values: Int64Array,
    weights: Doubles,
    offsets: Doubles,
    noise_draws: Int64Array,
    noise_width: float,
    order: UInt32Array,
    multiplier_draws: UInt32Array,
    scale_draws: UInt32Array,
    output: Int64Array,
) -> None:
    group_size = values.shape[2]
    noisy: NDArray[np.float64] = np.empty((3, group_size))
    for group in range(len(values)):
        group_order = order[group]
        group_noise = noise_draws[group]
        for row in range(3):
            source = values[group, row]
            target = noisy[row]
            weight = weights[row]
            offset = offsets[row]
            for i in range(group_size):
                target[i] = source[group_order[i]]
            for i in range(group_size):
                noise = _to_noise(group_noise[i], row) * noise_width
                target[i] = target[i] * weight + offset + noise
        numerator_scale, denominator_scale = _get_group_scales(scale_draws[group])
        draws = multiplier_draws[group]
        encoded = output[group]
        for i in range(group_size):
            factor, first_factor, second_factor, is_swapped = _get_factors(
                draws[0, i], draws[1, i], numerator_scale, denominator_scale
            )
            first = noisy[1, i]
            second = noisy[2, i]
            encoded[0, i] = np.rint(noisy[0, i] * factor)
            encoded[1, i] = np.rint((second if is_swapped else first) * first_factor)
            encoded[2, i] = np.rint((first if is_swapped else second) * second_factor)


@kernel
def _decode(
    winners: Int64Array,
    sensitivities: Doubles,
    order: UInt32Array,
    multiplier_draws: UInt32Array,
    scale_draws: UInt32Array,
) -> Int64Array:
    decoded = np.empty_like(winners)
    for group in range(len(winners)):
        position = winners[group, 0]
        draws = multiplier_draws[group, :, position]
        numerator_scale, denominator_scale = _get_group_scales(scale_draws[group])
        factor, first_factor, second_factor, is_swapped = _get_factors(
            draws[0], draws[1], numerator_scale, denominator_scale
        )
        decoded[group, 0] = order[group, position]
        for row, row_factor in enumerate((factor, first_factor, second_factor)):
            total = np.rint(winners[group, 1 + row] / row_factor * sensitivities[row])
            column = 4 - row if row and is_swapped else 1 + row
            # Converting a larger float gives different integers on different processors.
            decoded[group, column] = min(max(total, -_MAX_DECODED), _MAX_DECODED)
    return decoded
