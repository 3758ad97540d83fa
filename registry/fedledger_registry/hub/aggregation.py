"""Summing the masked vectors of one round, at the consortium's hub and at a regional hub.

In this module a vector includes its `VectorHeader` as element 0. If the header has a shape, the
banks receive only the winners of the candidates in their total.
"""

import asyncio
from collections.abc import Buffer, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from fedledger_registry.errors import ConflictError, FedledgerError, InvalidInputError
from fedledger_registry.hub.aggregation_client import AggregationClient
from fedledger_registry.hub.messages import (
    MAX_DELEGATION_TOKENS,
    STEP_BYTES,
    VECTOR_DTYPE,
    Vector,
    VectorHeader,
)
from fedledger_registry.selection import NO_SELECTION, reduce_total
from fedledger_registry.storage.aggregate_log import AggregateLog

type QuotaCheck = Callable[[str, int], None]
"""Called with a vector's sender and size in bytes before it is retained. Raises if over quota."""

_SAME_RELEASE_REMEDY = "Check that all banks run the same release of Fedledger."


class TotalListener(Protocol):
    """The recipient of a step's result."""

    def send_total(self, total: Vector) -> None:
        """Send `total`, which is not modified afterwards."""

    def reject(self, error: FedledgerError) -> None:
        """Send `error` instead of a total."""


class Aggregator:
    """Sums the vectors of a roster, step by step.

    It holds at most two vectors in memory, regardless of the number of banks and steps.

    Attributes:
        roster: The names of the banks that must send each step.
        step: The step that is being summed.
    """

    def __init__(
        self,
        roster: Iterable[str],
        step: int = 0,
        log: AggregateLog | None = None,
        check_quota: QuotaCheck = lambda member, size: None,
    ) -> None:
        """Start at `step`, or after the last total in `log` if that is later."""
        self.roster = frozenset(roster)
        self._log = log or AggregateLog()
        self._check_quota = check_quota
        self.step = max(step, self._log.next_step)
        self._listeners: dict[str, TotalListener | None] = {}
        """The banks that have sent this step. A partial sum has one listener for all its banks."""
        self._total: Vector | None = None

    def add(
        self,
        member: str,
        message: Buffer,
        listener: TotalListener,
        other_members: Sequence[str] = (),
    ) -> None:
        """Add a vector, and send the total to every listener once the whole roster has sent.

        Only a member's first vector for a step is added. A repeated vector, for this step or an
        earlier one, only requests the total again.

        Args:
            member: The sender's name.
            message: The binary WebSocket message. A writable buffer may be modified.
            listener: The recipient of the total.
            other_members: The other banks that a regional hub's partial sum includes.

        Raises:
            InvalidInputError: `message` is not a header followed by a vector that fits it.
            ConflictError: The step, shape or length is wrong, or a bank would be counted twice.
            TooLargeError: The vector exceeds the sender's quota.
        """
        vector = _parse_vector(message)
        self._check_quota(member, vector.nbytes - STEP_BYTES)
        if _get_header(vector).step != self.step:
            self._resend_total(vector, listener)
            return
        listeners = self._listeners
        is_repeat = member in listeners
        if other_members and any((name in listeners) != is_repeat for name in other_members):
            raise _build_duplicate_error(listeners.keys() & {member, *other_members})
        total = self._total
        if total is None:
            total = vector
        else:
            _require_same_layout(vector, total)
            if not is_repeat:
                total = _add_vectors(total, vector)
        self._total = total
        listeners[member] = listener
        if other_members:
            listeners |= dict.fromkeys(other_members)
        if len(listeners) == len(self.roster):
            self._complete_step(total)

    def get_missing_members(self) -> list[str]:
        """Return the sorted names of the banks that have not sent the current step."""
        return sorted(self.roster - self._listeners.keys())

    def close(self) -> None:
        """Close the aggregate log, which a restarted hub can resume from."""
        self._log.close()

    def discard(self) -> None:
        """Delete the aggregate log of a round that has ended."""
        self._log.delete()

    def _complete_step(self, total: Vector) -> None:
        if (shape := _get_header(total).shape) != NO_SELECTION:
            total = _prepend_step(self.step, reduce_total(total[1:], shape))
        self._log.append(total)  # Before any response, since the hub may be killed between two.
        listeners, self._listeners = self._listeners, {}
        self._total = None
        self.step += 1
        for listener in listeners.values():
            if listener is not None:
                listener.send_total(total)

    def _resend_total(self, vector: Vector, listener: TotalListener) -> None:
        step, shape = _get_header(vector)
        total = self._log.get_total(step)
        if total is None:
            raise ConflictError(
                f"The vector is for step {step}; the round is at step {self.step}, and the "
                f"hub has no total for step {step}."
            )
        _require_length(vector, len(vector) - shape.get_response_length(len(vector)) + len(total))
        listener.send_total(total)


@dataclass(eq=False)
class _PartialSum:
    """The sum of some banks' vectors for one step."""

    vector: Vector
    members: set[str] = field(default_factory=set)
    listeners: dict[str, TotalListener] = field(default_factory=dict)
    is_forwarded: bool = False

    @property
    def step(self) -> int:
        """The step number."""
        return _get_header(self.vector).step


class RegionalAggregator:
    """Sums the vectors of one region's banks, and forwards the partial sum to the upstream hub.

    It needs no list of its banks. Each bank's first vector is forwarded individually, and no total
    returns before the whole roster has sent, so the region's banks are known from the second step
    on. The vectors of a bank that replays earlier steps are forwarded individually too.

    Attributes:
        step: The step after the latest total from the upstream hub.
    """

    def __init__(
        self,
        step: int,
        create_client: Callable[[frozenset[str]], AggregationClient],
        check_quota: QuotaCheck,
    ) -> None:
        """Start at `step`. `create_client` returns an upstream client for the named banks."""
        self.step = step
        self._create_client = create_client
        self._check_quota = check_quota
        self._clients: dict[frozenset[str], AggregationClient] = {}
        self._next_steps: dict[str, int] = {}
        """For each bank, the step after the last one that was forwarded."""
        self._partial_sums: list[_PartialSum] = []
        # An exchange blocks until the whole roster has sent, so each needs a thread of its own.
        self._executor = ThreadPoolExecutor(2 * MAX_DELEGATION_TOKENS, "upstream")

    def add(
        self,
        member: str,
        message: Buffer,
        listener: TotalListener,
        other_members: Sequence[str] = (),
    ) -> None:
        """Add a vector to a partial sum, and forward that sum once it is complete.

        The arguments and errors are those of `Aggregator.add`. The upstream hub's errors go to
        `listener`.
        """
        vector = _parse_vector(message)
        step = _get_header(vector).step
        members = {member, *other_members}
        if len(members | self._next_steps.keys()) > MAX_DELEGATION_TOKENS:
            raise ConflictError(
                f"A regional hub accepts at most {MAX_DELEGATION_TOKENS} banks in a round."
            )
        self._check_quota(member, vector.nbytes - STEP_BYTES)
        for partial_sum in list(self._partial_sums):
            if members <= partial_sum.members and step == partial_sum.step:
                partial_sum.listeners[member] = listener
                return
            if members == partial_sum.members and partial_sum.is_forwarded:
                self._disconnect(frozenset(members))  # The bank has restarted.
                self._partial_sums.remove(partial_sum)
            elif members & partial_sum.members and step >= partial_sum.step:
                raise _build_duplicate_error(members & partial_sum.members)
        expected = {name for name, next_step in self._next_steps.items() if next_step == step}
        if not members <= expected:
            # The bank is new, or requests a total again. The upstream hub validates its step.
            expected = members
            partial_sum = self._start_partial_sum(vector)
        elif pending := self._find_pending_sum(step):
            partial_sum = pending
            _require_same_layout(vector, partial_sum.vector)
            partial_sum.vector = _add_vectors(partial_sum.vector, vector)
        else:
            partial_sum = self._start_partial_sum(vector)
        partial_sum.members |= members
        partial_sum.listeners[member] = listener
        if expected <= partial_sum.members:
            self._forward(partial_sum)

    def get_missing_members(self) -> list[str]:
        """Return the region's banks that have not sent this step, or a placeholder if all have."""
        received = {name for partial_sum in self._partial_sums for name in partial_sum.members}
        return sorted(self._next_steps.keys() - received) or ["a bank beyond this region"]

    def close(self) -> None:
        """Cancel the upstream exchanges, and join their threads without blocking the event loop."""
        for members in list(self._clients):
            self._disconnect(members)
        # asyncio waits for the default executor before it closes the loop.
        asyncio.get_running_loop().run_in_executor(None, self._executor.shutdown)

    def discard(self) -> None:
        """Close the aggregator of a round that has ended. It has no stored state to delete."""
        self.close()

    def _find_pending_sum(self, step: int) -> _PartialSum | None:
        for partial_sum in self._partial_sums:
            if not partial_sum.is_forwarded and partial_sum.step == step:
                return partial_sum
        return None

    def _start_partial_sum(self, vector: Vector) -> _PartialSum:
        partial_sum = _PartialSum(vector)
        self._partial_sums.append(partial_sum)
        return partial_sum

    def _forward(self, partial_sum: _PartialSum) -> None:
        members = frozenset(partial_sum.members)
        if members not in self._clients:
            # The upstream hub allows a bank one individual connection and one group connection.
            if len(members) > 1:
                for group in list(self._clients):
                    if len(group) > 1 and group & members:
                        self._disconnect(group)
            self._clients[members] = self._create_client(members)
        client = self._clients[members]
        client.step = partial_sum.step
        partial_sum.is_forwarded = True
        for name in members:
            self._next_steps[name] = max(self._next_steps.get(name, 0), partial_sum.step + 1)
        future = asyncio.get_running_loop().run_in_executor(
            self._executor, _exchange_upstream, client, partial_sum.vector
        )
        future.add_done_callback(lambda _: self._deliver(partial_sum, client, future.result()))

    def _deliver(
        self, partial_sum: _PartialSum, client: AggregationClient, result: Vector | FedledgerError
    ) -> None:
        if partial_sum not in self._partial_sums:
            client.close()
            return
        self._partial_sums.remove(partial_sum)
        if isinstance(result, FedledgerError):
            self._clients.pop(frozenset(partial_sum.members), None)
            for name in partial_sum.members:
                self._next_steps.pop(name, None)
            for listener in partial_sum.listeners.values():
                listener.reject(result)
        else:
            self.step = max(self.step, result.item(0) + 1)
            for listener in partial_sum.listeners.values():
                listener.send_total(result)

    def _disconnect(self, members: frozenset[str]) -> None:
        if (client := self._clients.pop(members, None)) is None:
            return
        client.cancel()
        is_exchanging = any(
            partial_sum.is_forwarded and partial_sum.members == members
            for partial_sum in self._partial_sums
        )
        if not is_exchanging:  # Otherwise the exchange's thread closes the client.
            client.close()


def _exchange_upstream(client: AggregationClient, vector: Vector) -> Vector | FedledgerError:
    step, shape = _get_header(vector)
    try:
        return _prepend_step(step, client.select(vector[1:], shape))
    except FedledgerError as error:
        client.close()
        return error


def _parse_vector(message: Buffer) -> Vector:
    size = memoryview(message).nbytes
    if size == 0 or size % VECTOR_DTYPE.itemsize:
        raise InvalidInputError(
            f"A message must be a step and a vector of uint64 values; this one has {size:,} bytes."
        )
    vector = np.frombuffer(message, VECTOR_DTYPE)
    shape = _get_header(vector).shape
    # With a single candidate in each group, the response would be longer than the request.
    is_valid_selection = shape.group_count > 0 and shape.group_size > 1
    if shape != NO_SELECTION and not (is_valid_selection and shape.request_length < len(vector)):
        raise InvalidInputError(
            f"A vector of {len(vector) - 1:,} elements cannot hold a selection of "
            f"{shape.group_count:,} groups with {shape.group_size:,} candidates each."
        )
    return vector


def _get_header(vector: Vector) -> VectorHeader:
    return VectorHeader.decode(vector.item(0))


def _prepend_step(step: int, elements: Vector) -> Vector:
    return np.concatenate([np.array([step], VECTOR_DTYPE), elements])


def _add_vectors(total: Vector, vector: Vector) -> Vector:
    """Return the sum modulo 2^64 with the same header, in `total` if that is writable."""
    result: Vector = np.add(total, vector, out=total if total.flags.writeable else None)
    result[0] = vector[0]
    return result


def _require_same_layout(vector: Vector, total: Vector) -> None:
    _require_length(vector, len(total))
    # A bank that chose smaller groups by itself would receive more of the other banks' candidates.
    if vector[0] != total[0]:
        raise ConflictError(
            f"The vector has {_get_header(vector)}; the first that the hub received had "
            f"{_get_header(total)}.",
            _SAME_RELEASE_REMEDY,
        )


def _require_length(vector: Vector, expected_length: int) -> None:
    if len(vector) != expected_length:
        raise ConflictError(
            f"The vector for step {_get_header(vector).step} has {len(vector) - 1:,} elements; "
            f"the first that the hub received had {expected_length - 1:,}.",
            _SAME_RELEASE_REMEDY,
        )


def _build_duplicate_error(names: Iterable[str]) -> ConflictError:
    return ConflictError(f"The sum already includes a vector from {', '.join(sorted(names))}.")
