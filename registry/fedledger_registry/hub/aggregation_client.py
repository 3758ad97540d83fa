"""The client side of a round: send a masked vector, and receive the total of the roster."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Self

import numpy as np
from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import Event, State
from websockets.typing import BytesLike
from websockets.uri import parse_uri

from fedledger_registry.errors import (
    IntegrityError,
    InvalidInputError,
    RateLimitError,
    TooLargeError,
    UnavailableError,
)
from fedledger_registry.http.client import CONNECT_TIMEOUT_SECONDS, HttpClient
from fedledger_registry.http.problems import parse_problem
from fedledger_registry.hub.messages import (
    DELEGATION_HEADER,
    MAX_VECTOR_BYTES,
    STEP_BYTES,
    VECTOR_DTYPE,
    Vector,
    VectorHeader,
)
from fedledger_registry.retry import Backoff, retry_call
from fedledger_registry.selection import NO_SELECTION, SelectionShape

_GRACE_SECONDS = 3.0
"""How long after the deadline to wait for the hub's error, which names the missing banks."""
_RECONNECT_BACKOFF = Backoff(initial_delay=0.02, max_delay=0.5)
_MIN_SOCKET_TIMEOUT_SECONDS = 0.02
_MIN_RECEIVE_BYTES = 4 << 10
_MAX_RECEIVE_BYTES = 1 << 20

# TCP keep-alive preserves a firewall's connection state while the bank computes, and detects a
# dead link. WebSocket pings would need a thread.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 15,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 4,
    "TCP_USER_TIMEOUT": 35_000,
}


class ClientConnection:
    """One WebSocket to the hub: the sans-I/O protocol of `websockets` on a blocking socket.

    `websockets.sync` would pass every message through a reader thread.
    """

    def __init__(
        self, http: HttpClient, path: str, headers: Sequence[tuple[str, str]], timeout: float
    ) -> None:
        """Connect and complete the opening handshake.

        Args:
            http: The hub's HTTP client, whose address, proxy and TLS settings apply.
            path: The route, with its query string.
            headers: Additional handshake headers, which carry the credentials.
            timeout: The socket timeout in seconds, capped at `CONNECT_TIMEOUT_SECONDS`.

        Raises:
            OSError: The connection was lost, or the server does not support WebSocket.
            FedledgerError: The hub is unreachable or rejected the handshake.
        """
        uri = parse_uri("ws" + http.url.removeprefix("http") + path)
        self._protocol = ClientProtocol(uri, max_size=STEP_BYTES + MAX_VECTOR_BYTES)
        self._events: deque[Event] = deque()
        self._receive_bytes = _MIN_RECEIVE_BYTES
        self._socket = http.open_socket(min(timeout, CONNECT_TIMEOUT_SECONDS))
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                if hasattr(socket, name):
                    self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            self._complete_handshake(headers)
        except BaseException:
            self._socket.close()
            raise

    def exchange(self, header: bytes, vector: memoryview, timeout: float) -> BytesLike:
        """Send `header` and `vector` as one binary message, and return the hub's response.

        Args:
            header: The encoded `VectorHeader`.
            vector: The bytes of the vector.
            timeout: The socket timeout in seconds.

        Raises:
            OSError: The connection was lost or timed out.
            FedledgerError: The hub rejected the message or ended the round.
        """
        self._socket.settimeout(timeout)
        # The total is at most as long as `vector`, so this buffer usually takes one system call.
        self._receive_bytes = min(len(vector) + _MIN_RECEIVE_BYTES, _MAX_RECEIVE_BYTES)
        # The hub may already have sent an error and a close frame, which are read below.
        if self._protocol.state is State.OPEN:
            self._protocol.send_binary(header + vector)
            self._flush()
        opcode, payload = self._receive_message()
        if opcode is Opcode.TEXT:
            raise parse_problem(bytes(payload))
        return payload

    def interrupt(self) -> None:
        """Make a call of `exchange` that blocks in another thread raise `OSError`."""
        with suppress(OSError):
            # SSLSocket.shutdown would disable encryption while that thread uses the socket.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        """Close the socket without waiting for the hub."""
        self._socket.close()

    def _complete_handshake(self, headers: Sequence[tuple[str, str]]) -> None:
        request = self._protocol.connect()
        for name, value in headers:
            request.headers[name] = value
        self._protocol.send_request(request)
        self._flush()
        while not self._events:
            if self._protocol.handshake_exc or not self._read_socket():
                raise ConnectionError("the response is not a WebSocket handshake")
        response = self._events.popleft()
        if isinstance(response, Response) and self._protocol.handshake_exc:
            raise parse_problem(bytes(response.body), response.status_code)

    def _receive_message(self) -> tuple[Opcode, BytesLike]:
        """Return the opcode and payload of the next message, which a gateway may fragment."""
        first = frame = self._receive_data_frame()
        if first.fin:
            return first.opcode, first.data
        payload = bytearray(first.data)
        while not frame.fin:
            frame = self._receive_data_frame()
            payload += frame.data
        return first.opcode, payload

    def _receive_data_frame(self) -> Frame:
        while True:
            while not self._events:
                if error := self._protocol.parser_exc:
                    raise InvalidInputError(f"The hub sent an invalid WebSocket frame: {error}.")
                if not self._read_socket():
                    raise ConnectionError("the connection was closed")
            frame = self._events.popleft()
            if not isinstance(frame, Frame) or frame.opcode is Opcode.PONG:
                continue
            if frame.opcode is Opcode.PING:
                self._flush()  # The protocol has queued the pong.
            elif frame.opcode is Opcode.CLOSE:
                close = self._protocol.close_rcvd
                if close and close.code == CloseCode.MESSAGE_TOO_BIG:
                    raise TooLargeError(
                        "The hub or a gateway rejected the vector as too large. "
                        f"The hub's limit is {MAX_VECTOR_BYTES:,} bytes."
                    )
                raise ConnectionError("the hub closed the connection")
            else:
                return frame

    def _read_socket(self) -> bool:
        """Pass the next bytes to the protocol, and return false at the end of the stream."""
        data = self._socket.recv(self._receive_bytes)
        self._protocol.receive_data(data)
        self._events += self._protocol.events_received()
        return bool(data)

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._socket.sendall(data)


class AggregationClient:
    """A bank's connection for one round. One thread exchanges, and any thread can `cancel`.

    Attributes:
        step: The step number of the next exchange.
    """

    def __init__(
        self, connect: Callable[[int, float], ClientConnection], deadline: float, step: int
    ) -> None:
        """Create a client, which connects at the first exchange.

        Args:
            connect: Opens a connection, given the step and a timeout in seconds.
            deadline: The round's deadline as a Unix timestamp.
            step: The step number of the first exchange.
        """
        self.step = step
        self._connect = connect
        self._expires_at = time.monotonic() + max(deadline - time.time(), 0) + _GRACE_SECONDS
        self._cancelled = threading.Event()
        self._connection: ClientConnection | None = None

    def exchange(self, vector: Vector, /) -> Vector:
        """Return the sum of all banks' vectors in the shape of `vector`. See `select`."""
        return self.select(vector.ravel(), NO_SELECTION).reshape(vector.shape)

    def select(self, vector: Vector, shape: SelectionShape, /) -> Vector:
        """Send `vector` for the current step, and wait for the hub's response.

        After a lost connection, the client reconnects and resends the same bytes until the
        deadline.

        Args:
            vector: A contiguous, one-dimensional uint64 array. It is not modified.
            shape: The candidates with which `vector` starts.

        Returns:
            The sum of all banks' vectors modulo 2^64, with each group of candidates replaced by
            its winner, as a new, writable array.

        Raises:
            InvalidInputError: The dtype of `vector` is not little-endian uint64.
            TooLargeError: `vector` exceeds `MAX_VECTOR_BYTES`.
            UnavailableError: The deadline passed, or `cancel` was called.
            IntegrityError: The response has another step number or length.
            FedledgerError: The hub rejected the vector or ended the round.
        """
        if vector.dtype != VECTOR_DTYPE:
            raise InvalidInputError(
                f"A vector's dtype must be little-endian uint64, not {vector.dtype}."
            )
        if vector.nbytes > MAX_VECTOR_BYTES:
            raise TooLargeError(
                f"A vector of {vector.nbytes:,} bytes is over the limit of "
                f"{MAX_VECTOR_BYTES:,} bytes."
            )
        header = VectorHeader(self.step, shape).encode()
        response = self._exchange_with_retries(header, vector.view(np.uint8).data)
        length = shape.get_response_length(len(vector))
        if (
            len(response) != STEP_BYTES + length * VECTOR_DTYPE.itemsize
            or int.from_bytes(response[:STEP_BYTES], "little") != self.step
        ):
            raise IntegrityError(f"The hub's response is not the total for step {self.step}.")
        self.step += 1
        total: Vector = np.ndarray(length, VECTOR_DTYPE, response, STEP_BYTES)
        return total if total.flags.writeable else total.copy()

    def cancel(self) -> None:
        """Make the current exchange and every later one fail immediately."""
        self._cancelled.set()
        if connection := self._connection:
            connection.interrupt()

    def close(self) -> None:
        """Close the connection. A later exchange reconnects."""
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange_with_retries(self, header: bytes, vector: memoryview) -> BytesLike:
        try:
            return retry_call(
                lambda: self._try_exchange(header, vector),
                retry_on=OSError,
                backoff=_RECONNECT_BACKOFF,
                timeout=self._expires_at - time.monotonic(),
                cancelled=self._cancelled,
            )
        except OSError as error:
            if self._cancelled.is_set():
                cause = "This node stopped waiting for the round's total."
            else:
                cause = (
                    f"The hub sent no total for step {self.step} by the round's deadline: {error}"
                )
            raise UnavailableError(cause) from error

    def _try_exchange(self, header: bytes, vector: memoryview) -> BytesLike:
        """Make one attempt. Every failure that another attempt can fix is an `OSError`."""
        connection = self._connection or self._open_connection()
        try:
            return connection.exchange(header, vector, self._get_socket_timeout())
        except OSError:
            self.close()
            raise

    def _open_connection(self) -> ClientConnection:
        if self._cancelled.is_set():
            raise ConnectionAbortedError("the exchange was cancelled")
        try:
            self._connection = connection = self._connect(self.step, self._get_socket_timeout())
        except (RateLimitError, UnavailableError) as error:
            raise ConnectionError(str(error)) from error
        if self._cancelled.is_set():
            connection.interrupt()
        return connection

    def _get_socket_timeout(self) -> float:
        return max(self._expires_at - time.monotonic(), _MIN_SOCKET_TIMEOUT_SECONDS)


def build_round_path(round_id: int, route: str, step: int, deadline: float) -> str:
    """Build the path and query of a round's WebSocket `route`, which is "sum" or "part"."""
    seconds = max(deadline - time.time(), 0)
    return f"/v1/rounds/{round_id}/{route}?step={step}&seconds={seconds:.3f}"


def create_delegated_client(
    http: HttpClient,
    round_id: int,
    deadline: float,
    step: int,
    get_tokens: Callable[[], Iterable[str]],
) -> AggregationClient:
    """Create a client that authenticates with delegation tokens instead of a session.

    A bank connects to its regional hub in this way, and that hub to its upstream hub.

    Args:
        http: The HTTP client of the hub to connect to.
        round_id: The round.
        deadline: The round's deadline as a Unix timestamp.
        step: The step number of the first exchange.
        get_tokens: Returns the token of each represented bank. It is called for each connection.
    """

    def connect(current_step: int, timeout: float) -> ClientConnection:
        headers = [(DELEGATION_HEADER, token) for token in get_tokens()]
        return ClientConnection(
            http, build_round_path(round_id, "part", current_step, deadline), headers, timeout
        )

    return AggregationClient(connect, deadline, step)
