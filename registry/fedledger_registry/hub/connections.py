"""The hub's side of the banks' WebSockets, and the limits on the memory that they use."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from typing import override

from fastapi import WebSocket, WebSocketDisconnect, status
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from fedledger_registry.errors import FedledgerError, InvalidInputError, RateLimitError
from fedledger_registry.http.problems import encode_problem
from fedledger_registry.hub.messages import MAX_VECTOR_BYTES, Vector

MAX_WEBSOCKETS_PER_MEMBER = 32

MAX_MESSAGE_FRAGMENTS = 1 << 17
"""With this limit, a gateway can split the largest message into fragments of 1 KiB."""

MAX_UNREAD_PONGS = 1024
"""The limit on the pings that a peer sends while the connection's write buffer is full."""

_CLOSE_TIMEOUT_SECONDS = 10
"""How long uvicorn keeps reading from a peer that does not acknowledge a close frame."""
_MESSAGE_OVERHEAD_BYTES = 1024
"""Added to the size of each queued total, so that the byte limit also bounds their number."""

_log = logging.getLogger(__name__)


class LimitedWebSocketProtocol(WebSocketsSansIOProtocol):
    """uvicorn's WebSocket protocol, which here aborts a connection that exceeds a frame limit.

    uvicorn writes a pong for every ping even if the peer reads none, and retains every fragment of
    a message even if it is empty. It has no setting for either, and ASGI exposes neither.
    """

    _unread_pong_count = 0

    @override
    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # The abort follows the last frame in `data`, since uvloop rejects writes after it.
        if len(self.frames) > MAX_MESSAGE_FRAGMENTS:
            self._abort(f"{MAX_MESSAGE_FRAGMENTS:,} fragments in a message")
        elif self._unread_pong_count > MAX_UNREAD_PONGS:
            self._abort(f"{MAX_UNREAD_PONGS:,} unread pongs")

    @override
    def handle_ping(self) -> None:
        super().handle_ping()
        if not self.writable.is_set():
            self._unread_pong_count += 1

    @override
    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread_pong_count = 0

    def _abort(self, limit: str) -> None:
        _log.warning("Aborting the WebSocket from %s, which exceeds %s.", self.client, limit)
        self.transport.abort()


class ServerConnection:
    """One bank's WebSocket.

    The aggregators are synchronous and respond to many banks at once, so outgoing messages go
    through a queue, and a bank that reads slowly delays no other.

    Attributes:
        is_closed_by_hub: Whether the hub, and not the peer, has ended the connection.
    """

    def __init__(self, websocket: WebSocket) -> None:
        """Wrap `websocket`, which has not been accepted yet."""
        self.is_closed_by_hub = False
        self._websocket = websocket
        self._is_open = True
        self._queued_bytes = 0
        self._outbox: asyncio.Queue[Vector | str | int] = asyncio.Queue()
        """Totals, then at most one problem document, then the close code."""

    @asynccontextmanager
    async def accept(self) -> AsyncIterator[None]:
        """Accept the handshake, and send queued messages until the block ends.

        A `FedledgerError` from the block is sent as a problem document, which tells the bank not
        to retry.
        """
        await self._websocket.accept()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._send_queued_messages())
            try:
                yield
            except FedledgerError as error:
                self.reject(error)
            self._close(status.WS_1000_NORMAL_CLOSURE)

    async def receive_vectors(self, on_vector: Callable[[bytes], None]) -> None:
        """Pass each binary message to `on_vector` until either side closes the connection.

        Raises:
            InvalidInputError: The bank sent a text message.
        """
        while True:
            message = await self._websocket.receive()
            if message["type"] == "websocket.disconnect" or not self._is_open:
                return
            if message.get("bytes") is None:
                raise InvalidInputError("The hub accepts binary messages only.")
            on_vector(message.pop("bytes"))  # Not retained while the next message is awaited.

    def send_total(self, total: Vector) -> None:
        """Queue `total`, or disconnect a bank that keeps sending without reading."""
        if self._queued_bytes > MAX_VECTOR_BYTES:
            self.disconnect()
        elif self._is_open:
            self._queued_bytes += total.nbytes + _MESSAGE_OVERHEAD_BYTES
            self._outbox.put_nowait(total)

    def reject(self, error: FedledgerError) -> None:
        """Send `error` as a problem document, and close the connection."""
        if self._is_open:
            self.is_closed_by_hub = True
            self._outbox.put_nowait(encode_problem(error).decode())
            self._close(status.WS_1000_NORMAL_CLOSURE)

    def disconnect(self) -> None:
        """Close the connection without an error, so that the bank reconnects and authenticates."""
        if self._is_open:
            self.is_closed_by_hub = True
            self._close(status.WS_1013_TRY_AGAIN_LATER)

    def _close(self, code: int) -> None:
        if self._is_open:
            self._is_open = False
            self._outbox.put_nowait(code)

    async def _send_queued_messages(self) -> None:
        # uvicorn raises RuntimeError once it has closed the connection for an invalid frame.
        with suppress(WebSocketDisconnect, RuntimeError):
            while not isinstance(message := await self._outbox.get(), int):
                if isinstance(message, str):
                    await self._websocket.send_text(message)
                else:
                    # A view saves one copy per bank. `websockets` accepts any bytes-like object.
                    payload = message.data.cast("B")
                    await self._websocket.send({"type": "websocket.send", "bytes": payload})
                    self._queued_bytes -= message.nbytes + _MESSAGE_OVERHEAD_BYTES
            # This waits for the write buffer to drain, so an unread total keeps the connection
            # counted by `WebSocketLimiter`.
            await self._websocket.close(message)


class WebSocketLimiter:
    """Limits each member's WebSockets, including those that are opening or closing.

    uvicorn buffers up to one full message per WebSocket, even before the handshake is accepted and
    after a close frame is sent, so this limit is what bounds that memory.
    """

    def __init__(self) -> None:
        self._counts = Counter[str]()

    @asynccontextmanager
    async def open(
        self, websocket: WebSocket, keys: Collection[str]
    ) -> AsyncIterator[ServerConnection]:
        """Yield a connection for `websocket`, and count it against each of `keys`.

        Raises:
            RateLimitError: A key already has `MAX_WEBSOCKETS_PER_MEMBER` connections.
        """
        if any(self._counts[key] >= MAX_WEBSOCKETS_PER_MEMBER for key in keys):
            raise RateLimitError(
                f"This is over the limit of {MAX_WEBSOCKETS_PER_MEMBER} WebSockets from one member."
            )
        self._counts.update(keys)
        connection = ServerConnection(websocket)
        try:
            yield connection
        finally:
            delay = _CLOSE_TIMEOUT_SECONDS if connection.is_closed_by_hub else 0
            asyncio.get_running_loop().call_later(delay, self._counts.subtract, keys)
