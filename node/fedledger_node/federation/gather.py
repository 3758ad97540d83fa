"""All-gather of the banks' model updates, for agreements that set `updates_visible`."""

import numpy as np

from fedledger_node.federation.keys import AggregationTransport, RoundKeys
from fedledger_node.federation.seam import UNBOUNDED, Federation
from fedledger_node.federation.secure_aggregation import Masked, SendHook, allow_any_send
from fedledger_node.statistics.arrays import Int64Array
from fedledger_registry.errors import ConflictError, IntegrityError, TooLargeError
from fedledger_registry.replay.policy import Policy

MAX_WORDS = 1 << 25
"""The maximum number of 64-bit values in all banks' updates together."""

_CHUNK_LENGTH = 1 << 21  # The elements in one sum, well below the hub's message limit.
_BYTES_PER_ELEMENT = 6  # The two unused bytes keep an element within the sum's overflow check.


class AllGatherFederation(Masked):
    """Secure aggregation that also permits `all_gather`. The hub still reads nothing.

    It takes the arguments of `Masked`, and the agreement's `policy`.

    Raises:
        ConflictError: `policy.updates_visible` is not set.
    """

    min_bank_count = 2

    def __init__(
        self,
        keys: RoundKeys,
        transport: AggregationTransport,
        noise_multiplier: float,
        policy: Policy,
        before_send: SendHook = allow_any_send,
        bank_weight: float = 1.0,
    ) -> None:
        if not policy.updates_visible:
            raise _create_not_visible_error()
        self.roster_index = keys.roster_index
        super().__init__(keys, transport, noise_multiplier, before_send, bank_weight)


def all_gather(vector: Int64Array, federation: Federation) -> list[Int64Array]:
    """Give every bank the vector of every other bank, without noise.

    The operation is a sum with one slot for each bank, in which the other banks put zeros.

    Args:
        vector: This bank's values. The length may differ between banks.
        federation: An `AllGatherFederation`, or any federation of a single bank.

    Returns:
        The banks' vectors in roster order.

    Raises:
        ConflictError: `federation` does not permit members to see each other's updates.
        TooLargeError: The vectors together are longer than `MAX_WORDS`.
        IntegrityError: Another bank changed this bank's slot.
    """
    if federation.bank_count == 1:
        return [vector]
    if not isinstance(federation, AllGatherFederation):
        raise _create_not_visible_error()
    index = federation.roster_index
    local_lengths = np.where(np.arange(federation.bank_count) == index, len(vector), 0)
    lengths = federation.sum(local_lengths, UNBOUNDED).tolist()
    if min(lengths) < 0 or lengths[index] != len(vector):
        raise _create_overwritten_error()
    if sum(lengths) > MAX_WORDS:
        raise TooLargeError(
            f"The banks' updates are together over the limit of {MAX_WORDS:,} int64 values.",
            "Train a smaller model.",
        )
    buffer = np.zeros(sum(lengths), np.int64)
    slots = np.split(buffer, np.cumsum(lengths[:-1]))
    slots[index][:] = vector
    for start in range(0, len(buffer), _CHUNK_LENGTH):
        chunk = buffer[start : start + _CHUNK_LENGTH]
        chunk[:] = federation.sum(chunk, UNBOUNDED)
    if not np.array_equal(slots[index], vector):
        raise _create_overwritten_error()
    return slots


def all_gather_bytes(content: bytes, federation: Federation) -> list[bytes]:
    """Return every bank's `content` in roster order. It raises the errors of `all_gather`."""
    padded = content + bytes(-len(content) % _BYTES_PER_ELEMENT)
    groups = np.frombuffer(padded, np.uint8).reshape(-1, _BYTES_PER_ELEMENT)
    vector = np.pad(groups, [(0, 0), (0, 8 - _BYTES_PER_ELEMENT)]).view(np.int64).ravel()
    # The first element of a slot is the length of its content in bytes.
    return [
        slot[1:].view(np.uint8).reshape(-1, 8)[:, :_BYTES_PER_ELEMENT].tobytes()[: slot[:1].sum()]
        for slot in all_gather(np.append(len(content), vector), federation)
    ]


def _create_not_visible_error() -> ConflictError:
    return ConflictError(
        "The agreement does not let members see each other's updates.",
        "Use joint mode, or agree on updates_visible.",
    )


def _create_overwritten_error() -> IntegrityError:
    return IntegrityError("Another bank wrote into this bank's slot of the gathered updates.")
