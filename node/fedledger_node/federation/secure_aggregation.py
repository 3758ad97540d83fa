"""Secure aggregation, the default `Federation`.

Each bank adds noise to its vector, appends a secret checksum and masks the result. The hub adds
vectors that it cannot read, and cannot alter a total without detection. In a selection, the
masks on the candidates cancel at the hub, which ranks their blinded totals.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from fedledger_node.federation.blinding import Blinding
from fedledger_node.federation.keys import AggregationTransport, Keystream, RoundKeys
from fedledger_node.federation.noise import NoiseShare
from fedledger_node.federation.seam import Candidates, Sensitivity, Summand
from fedledger_node.statistics.arrays import Int64Array, UInt64Array
from fedledger_node.statistics.jit import kernel
from fedledger_registry.errors import ConflictError, IntegrityError, TooLargeError
from fedledger_registry.replay.policy import MIN_SECURE_ROSTER_SIZE
from fedledger_registry.selection import NO_SELECTION, WINNER_LENGTH, SelectionShape

_TAG_LENGTH = 2  # The int64 elements of a checksum tag.
_TAG_ELEMENT_BITS = 48  # This leaves room in an int64 to add the tags of 32,767 banks.
_TAG_MODULUS = 1 << (_TAG_LENGTH * _TAG_ELEMENT_BITS)
_MAX_MESSAGE_CANDIDATES = 1 << 20  # They fill less than half of the hub's message limit.

SendHook = Callable[[int, bytes], None]
"""Called before a masked vector is sent, with the 1-based number of the sum and the hash of all
masked vectors up to and including it. It raises an exception to prevent the send."""


def allow_any_send(sum_number: int, digest: bytes) -> None:
    """Check nothing. This `SendHook` is safe for keys that are used for one run and discarded."""


class Masked:
    """A `Federation` with pairwise masks, which cancel, and a roster mask, which hides the total.

    Args:
        keys: This bank's keys for the round.
        transport: The connection to the hub.
        noise_multiplier: The other banks' noise on a total has a standard deviation of this many
            times the sensitivity.
        before_send: A hook that can prevent each masked vector from being sent.
        bank_weight: The result of `derive_bank_weight`. It applies only to what gets noise.

    Raises:
        ConflictError: The roster has fewer than `min_bank_count` banks.
    """

    min_bank_count = MIN_SECURE_ROSTER_SIZE

    def __init__(
        self,
        keys: RoundKeys,
        transport: AggregationTransport,
        noise_multiplier: float,
        before_send: SendHook = allow_any_send,
        bank_weight: float = 1.0,
    ) -> None:
        self.bank_count = keys.roster_size
        if self.bank_count < self.min_bank_count:
            raise ConflictError(
                "With two banks, each can subtract its own vector from a sum and read the other's.",
                f"Train with {self.min_bank_count} banks or more.",
            )
        self._is_first_bank = keys.roster_index == 0
        self._pairwise_masks = [
            (np.add if keys.roster_index < peer else np.subtract, Keystream(key))
            for peer, key in keys.pairwise_keys.items()
        ]
        self._roster_stream = Keystream(keys.roster_key)
        self._noise_stream = Keystream(keys.noise_key)
        self._transport = transport
        self._before_send = before_send
        self._sum_count = 0
        self._noise_share = NoiseShare(noise_multiplier, self.bank_count, bank_weight)
        self.noise = self._noise_share.total_deviation
        seed_words = self._noise_stream.seek(b"private seed").read_uint64(2)
        self.private_seed = int.from_bytes(seed_words.astype("<u8").tobytes()) if self.noise else 0
        self._checksum = _LinearChecksum(Keystream(keys.roster_key).seek(b"checksum weights"))
        # Every mask depends on this hash of all previous totals, and thus on the step. If the hub
        # sends different totals to different banks, their next masks do not cancel.
        self._transcript_hash = bytes(32)
        self._contribution_hash = blake3()

    @property
    def contribution(self) -> bytes:
        """The hash of all vectors that this bank has sent, salted by their secret masks."""
        return self._contribution_hash.digest()

    def sum(self, words: Int64Array, sensitivity: Sensitivity) -> Int64Array:
        """Return the noisy total of `words` over all banks, as `Federation.sum` specifies.

        Raises:
            TooLargeError: An element of `words` is so large that the total could overflow.
            IntegrityError: The hub's total has the wrong length or fails the checksum.
        """
        message = np.empty(words.size + _TAG_LENGTH, np.int64)
        _, totals = self._exchange(message, NO_SELECTION, [(words, sensitivity)])
        return totals.reshape(words.shape)

    def select(
        self, candidates: Candidates, summands: Sequence[Summand] = ()
    ) -> tuple[Int64Array, list[Int64Array]]:
        """Let the hub rank the blinded `candidates`, as `Federation.select` specifies.

        Raises:
            TooLargeError: An element of a summand is so large that the total could overflow.
            IntegrityError: The hub's response is malformed, or a total fails the checksum.
        """
        group_count, _, group_size = candidates.values.shape
        max_groups = max(_MAX_MESSAGE_CANDIDATES // group_size, 1)
        winners = []
        totals = []
        for start in range(0, max(group_count, 1), max_groups):
            chunk = replace(candidates, values=candidates.values[start : start + max_groups])
            chunk_winners, chunk_totals = self._select_chunk(chunk, () if start else summands)
            winners.append(chunk_winners)
            totals += chunk_totals
        return np.concatenate(winners), totals

    def _select_chunk(
        self, candidates: Candidates, summands: Sequence[Summand]
    ) -> tuple[Int64Array, list[Int64Array]]:
        group_count, _, group_size = candidates.values.shape
        shape = SelectionShape(group_count, group_size) if group_count else NO_SELECTION
        ends = list(accumulate((values.size for values, _ in summands), initial=0))
        message = np.empty(shape.request_length + ends[-1] + _TAG_LENGTH, np.int64)
        encoded = message[: shape.request_length].reshape(candidates.values.shape)
        offsets = candidates.offsets * self._is_first_bank
        blinding = None
        if self.noise:
            context = self._transcript_hash + b"candidates"
            blinding = Blinding(candidates, self._roster_stream.seek(context))
            noise_stream = self._noise_stream.seek(context)
            blinding.encode(encoded, offsets, self._noise_share, noise_stream)
        else:
            np.add(candidates.values, offsets[:, None], out=encoded)
        response, totals = self._exchange(message, shape, summands)
        winners = response.reshape(group_count, WINNER_LENGTH)
        if ((winners[:, 0] < 0) | (winners[:, 0] >= group_size)).any():
            raise IntegrityError(f"The hub selected an index outside a group of {group_size:,}.")
        if blinding:
            winners = blinding.decode(winners)
        winners[:, 1:] -= candidates.offsets
        return winners, [
            totals[start:end].reshape(values.shape)
            for (values, _), (start, end) in zip(summands, pairwise(ends), strict=True)
        ]

    def _exchange(
        self, message: Int64Array, shape: SelectionShape, summands: Sequence[Summand]
    ) -> tuple[Int64Array, Int64Array]:
        """Write `summands` after the candidates in `message`, and return the winners and totals."""
        payload = message[shape.request_length : -_TAG_LENGTH]
        noise_stream = self._noise_stream.seek(self._transcript_hash)
        start = 0
        for values, sensitivity in summands:
            part = payload[start : (start := start + values.size)]
            # Half of the int64 range is reserved for the bank's weight and the noise.
            if not _copy_and_check_range(values.ravel(), part, 2**62 // self.bank_count):
                raise TooLargeError(
                    f"A sum of {self.bank_count} banks' values could overflow 64 bits."
                )
            self._noise_share.add_to(part, sensitivity, noise_stream)
        message[-_TAG_LENGTH:] = self._checksum.compute_tag(payload)

        winners, response = self._exchange_masked(message.view(np.uint64), shape)
        totals = response[:-_TAG_LENGTH]
        if not self._checksum.is_valid(totals, response[-_TAG_LENGTH:]):
            raise IntegrityError(
                "A total failed its checksum: it was altered, or the banks received different "
                "totals in an earlier sum."
            )
        transcript = blake3(winners.tobytes(), key=self._transcript_hash)
        self._transcript_hash = transcript.update(totals.data.cast("B")).digest()
        return winners, totals

    def _exchange_masked(
        self, message: UInt64Array, shape: SelectionShape
    ) -> tuple[Int64Array, Int64Array]:
        """Mask `message` in place, send it, and return the winners and the unmasked total."""
        for operation, stream in self._pairwise_masks:
            stream.seek(self._transcript_hash).apply_mask(operation, message)
        summands = message[shape.request_length :]
        roster_mask = self._roster_stream.seek(self._transcript_hash).read_uint64(len(summands))
        if self._is_first_bank:
            summands += roster_mask
        self._contribution_hash.update(message.data.cast("B"))
        self._sum_count += 1
        self._before_send(self._sum_count, self.contribution)
        if shape == NO_SELECTION:
            response = self._transport.exchange(message)
        else:
            response = self._transport.select(message, shape)
        check_total_length(len(response), shape.get_response_length(len(message)))
        total = np.subtract(response[shape.response_length :], roster_mask, out=roster_mask)
        return response[: shape.response_length].view(np.int64), total.view(np.int64)


def check_total_length(length: int, expected: int) -> None:
    """Raise `IntegrityError` unless the `length` of the hub's total is the `expected` one."""
    if length != expected:
        raise IntegrityError(
            f"The hub returned a total of length {length:,} for a vector of length {expected:,}."
        )


@kernel
def _copy_and_check_range(source: Int64Array, target: Int64Array, limit: int) -> bool:
    """Copy `source` to `target`, and return whether all elements are within ±`limit`."""
    out_of_range = 0
    for i in range(len(source)):
        target[i] = source[i]
        out_of_range |= (source[i] > limit) | (source[i] < -limit)
    return out_of_range == 0


class _LinearChecksum:
    """The dot product of a vector with secret 31-bit weights, modulo 2^96.

    The modulus is wider than an element, so even a change to an element's top bit changes the tag
    by an amount that the hub guesses with a probability of 2^-31. The hub gets one attempt.
    """

    def __init__(self, stream: Keystream) -> None:
        self._stream = stream
        self._weights = np.empty(0, np.int32)

    def compute_tag(self, vector: Int64Array) -> tuple[int, int]:
        """Return the checksum of `vector` as two elements that can be summed across banks."""
        return divmod(self._compute_checksum(vector), 1 << _TAG_ELEMENT_BITS)

    def is_valid(self, totals: Int64Array, tag_sum: Int64Array) -> bool:
        """Return whether `totals` is the sum of the vectors whose tags add up to `tag_sum`."""
        expected = ((int(tag_sum[0]) << _TAG_ELEMENT_BITS) + int(tag_sum[1])) % _TAG_MODULUS
        return expected == self._compute_checksum(totals)

    def _compute_checksum(self, vector: Int64Array) -> int:
        if (missing_count := len(vector) - len(self._weights)) > 0:
            new_weights = (
                self._stream.read_uint64(missing_count // 2 + 1).view(np.int32) & 0x7FFFFFFF
            )
            self._weights = np.concatenate([self._weights, new_weights])
        low, high = _compute_dot_product(vector, self._weights)
        return (int(low) + (int(high) << 32)) % _TAG_MODULUS


@kernel
def _compute_dot_product(vector: Int64Array, weights: NDArray[np.int32]) -> tuple[int, int]:
    """Return the dot product as `low + (high << 32)`, where `high` is correct modulo 2^64."""
    low = high = 0
    for i in range(len(vector)):
        weight = weights[i] & 0x7FFFFFFF  # The mask lets the compiler use a 32-bit multiply.
        product = weight * (vector[i] & 0xFFFFFFFF)
        low += product & 0xFFFFFFFF
        high += (product >> 32) + weight * (vector[i] >> 32)
    return low, high
