"""Tracking the open rounds and their connections, and ending those that the ledger has ended."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from fedledger_registry.errors import (
    ConflictError,
    FedledgerError,
    ForbiddenError,
    TooLargeError,
    UnavailableError,
)
from fedledger_registry.http.client import HttpClient
from fedledger_registry.hub.aggregation import Aggregator, QuotaCheck, RegionalAggregator
from fedledger_registry.hub.aggregation_client import AggregationClient, create_delegated_client
from fedledger_registry.hub.connections import ServerConnection
from fedledger_registry.hub.sessions import Session
from fedledger_registry.replay.entries import Round, RoundStatus
from fedledger_registry.replay.state import State
from fedledger_registry.storage.aggregate_log import AggregateLog, AggregateLogDirectory

MAX_ROUNDS_PER_MEMBER = 8
MAX_VECTOR_BYTES_PER_MEMBER = 128 << 20
"""The limit on the sum, over a member's open rounds, of its largest vector in each."""

_MAX_ENDED_ROUNDS = 1024
_ABORT_DESCRIPTIONS = {
    "declined": "was given up by",
    "disagreement": "ended in different digests from",
    "no_quorum": "had no quorum without",
    "deadline": "passed its deadline with no digest from",
}

type _AnyAggregator = Aggregator | RegionalAggregator


@dataclass
class _OpenRound:
    aggregator: _AnyAggregator
    sessions: dict[str, Session] = field(default_factory=dict)
    """The latest session of each bank that has connected."""
    connections: dict[tuple[str, bool], tuple[ServerConnection, Session]] = field(
        default_factory=dict
    )
    """The latest connection, by bank and by whether it carries a regional hub's group."""
    largest_vector_bytes: dict[str, int] = field(default_factory=dict)


class RoundConnectionManager:
    """Connects each bank's WebSocket to the aggregator of its round."""

    def __init__(
        self, upstream: HttpClient | None = None, logs: AggregateLogDirectory | None = None
    ) -> None:
        """Create a manager with no open rounds.

        Args:
            upstream: For a regional hub, the hub to which partial sums are forwarded.
            logs: Where the totals of open rounds are stored. Without it, no round can be replayed.
        """
        self._upstream = upstream
        self._logs = logs
        self._open_rounds: dict[int, _OpenRound] = {}
        self._end_errors: dict[int, FedledgerError] = {}
        """Why each recent round ended, for banks that were disconnected or computing then."""

    @property
    def has_open_rounds(self) -> bool:
        """Whether a bank has connected to a round that has not ended."""
        return bool(self._open_rounds)

    async def serve_connection(
        self,
        connection: ServerConnection,
        sessions: Sequence[Session],
        state: State,
        round_id: int,
        step: int,
        timeout: float,
    ) -> None:
        """Aggregate the vectors from `connection` until it closes.

        Args:
            connection: An accepted WebSocket. It replaces its banks' previous connections.
            sessions: The sessions of the banks that each vector represents.
            state: The current ledger state.
            round_id: The round.
            step: The sender's next step. After a restart without an aggregate log, the round
                resumes at the step of the first connection, which works if all banks are there.
            timeout: The seconds after which the connection is rejected with a deadline error.

        Raises:
            ForbiddenError: A bank is not on the roster.
            FedledgerError: The round is not in training, a limit is exceeded, or the aggregator
                rejected a vector.
        """
        names = [session.member.name for session in sessions]
        open_round = self._join_round(state, state.get_round(round_id), names, step)
        for name, session in zip(names, sessions, strict=True):
            key = name, len(names) > 1
            if key in open_round.connections:
                previous, _ = open_round.connections[key]
                previous.reject(ConflictError(f"{name} has connected again, elsewhere."))
            open_round.connections[key] = connection, session
            open_round.sessions[name] = session
        aggregator = open_round.aggregator
        member, *other_members = names
        timer = asyncio.get_running_loop().call_later(
            timeout, lambda: connection.reject(_build_deadline_error(round_id, aggregator))
        )
        try:
            await connection.receive_vectors(
                lambda message: aggregator.add(member, message, connection, other_members)
            )
        finally:
            timer.cancel()

    def on_ledger_update(self, state: State) -> None:
        """End the rounds that are over in `state`, and disconnect members whose entry changed."""
        self._delete_obsolete_logs(state)
        for round_id, open_round in list(self._open_rounds.items()):
            error = _get_end_error(state, state.get_round(round_id), open_round.aggregator)
            for connection, session in open_round.connections.values():
                if error:
                    connection.reject(error)
                elif not session.is_valid(state):
                    connection.disconnect()
            if error:
                del self._open_rounds[round_id]
                open_round.aggregator.discard()
                self._end_errors[round_id] = error
                if len(self._end_errors) > _MAX_ENDED_ROUNDS:
                    del self._end_errors[next(iter(self._end_errors))]

    def close(self) -> None:
        """Release the files and threads of the open rounds, which can resume after a restart."""
        while self._open_rounds:
            _, open_round = self._open_rounds.popitem()
            open_round.aggregator.close()

    def _delete_obsolete_logs(self, state: State) -> None:
        """Delete the logs from before a restart whose round has ended or is on another ledger."""
        if self._logs is None:
            return
        for round_id in self._logs.get_recovered_round_ids():
            if round_ := state.rounds.get(round_id):
                is_open = _get_end_error(state, round_, None) is None
                transaction = round_.proposal_record.transaction if is_open else None
                self._logs.delete_recovered(round_id, except_transaction=transaction)

    def _join_round(self, state: State, round_: Round, names: list[str], step: int) -> _OpenRound:
        roster = state.get_member_names(round_.roster)
        for name in names:
            if name not in roster:
                raise ForbiddenError(f"{name} is not on the roster of round {round_.id}.")
        open_round = self._open_rounds.get(round_.id)
        aggregator = open_round.aggregator if open_round else None
        if error := self._end_errors.get(round_.id) or _get_end_error(state, round_, aggregator):
            raise type(error)(error.cause)
        if round_.recorded_status is not RoundStatus.TRAINING:
            raise ConflictError(f"The roster of round {round_.id} is not final yet.")
        for name in names:
            round_count = sum(name in other.sessions for other in self._get_other_rounds(round_.id))
            if round_count >= MAX_ROUNDS_PER_MEMBER:
                raise ConflictError(
                    f"{name} is at the limit of {MAX_ROUNDS_PER_MEMBER} rounds at once."
                )
        if open_round is None:
            open_round = self._open_rounds[round_.id] = self._create_round(round_, roster, step)
        return open_round

    def _create_round(self, round_: Round, roster: Sequence[str], step: int) -> _OpenRound:
        check_quota = partial(self._check_quota, round_.id)
        if self._upstream:
            return _create_regional_round(self._upstream, round_, step, check_quota)
        log = AggregateLog()
        # A roster of one has nothing to replay, and its member could otherwise fill the disk.
        if self._logs and len(roster) > 1:
            log = self._logs.open_log(round_.id, round_.proposal_record.transaction)
        return _OpenRound(Aggregator(roster, step, log, check_quota))

    def _get_other_rounds(self, round_id: int) -> list[_OpenRound]:
        return [other for other_id, other in self._open_rounds.items() if other_id != round_id]

    def _check_quota(self, round_id: int, member: str, size: int) -> None:
        largest_vector_bytes = self._open_rounds[round_id].largest_vector_bytes
        if size <= largest_vector_bytes.get(member, 0):
            return
        other_bytes = sum(
            other.largest_vector_bytes.get(member, 0) for other in self._get_other_rounds(round_id)
        )
        if size + other_bytes > MAX_VECTOR_BYTES_PER_MEMBER:
            raise TooLargeError(
                f"The vectors of {member} in its open rounds would together be over the limit "
                f"of {MAX_VECTOR_BYTES_PER_MEMBER:,} bytes.",
                "Run fewer rounds at once.",
            )
        largest_vector_bytes[member] = size


def _create_regional_round(
    upstream: HttpClient, round_: Round, step: int, check_quota: QuotaCheck
) -> _OpenRound:
    def create_client(names: frozenset[str]) -> AggregationClient:
        def get_tokens() -> list[str]:
            return [open_round.sessions[name].delegation_token for name in sorted(names)]

        return create_delegated_client(upstream, round_.id, round_.deadline, step, get_tokens)

    open_round = _OpenRound(RegionalAggregator(step, create_client, check_quota))
    return open_round


def _get_end_error(
    state: State, round_: Round, aggregator: _AnyAggregator | None
) -> FedledgerError | None:
    """Return the error that says why `round_` has ended, or None if it is still open."""
    if round_.recorded_status is RoundStatus.PUBLISHED:
        return ConflictError(f"Round {round_.id} is over: its version is published.")
    abort = round_.abort(time.time())
    if abort is None:
        return None
    if abort.cause == "deadline" and aggregator:
        return _build_deadline_error(round_.id, aggregator)
    names = ", ".join(state.get_member_names(abort.members))
    cause = f"Round {round_.id} {_ABORT_DESCRIPTIONS[abort.cause]} {names}."
    return ConflictError(f"{cause} {_describe_missing(aggregator)}" if aggregator else cause)


def _build_deadline_error(round_id: int, aggregator: _AnyAggregator) -> FedledgerError:
    missing = _describe_missing(aggregator)
    return UnavailableError(f"Round {round_id} reached its deadline. {missing}")


def _describe_missing(aggregator: _AnyAggregator) -> str:
    names = ", ".join(aggregator.get_missing_members())
    return f"Step {aggregator.step} had no vector from {names}."
