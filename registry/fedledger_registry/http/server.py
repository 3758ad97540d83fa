"""Running an ASGI application on uvicorn in one process.

This module adds limits on connections, request headers and pipelining, for which uvicorn has no
settings, and a shutdown that returns to the caller.
"""

import asyncio
import os
import resource
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fedledger_registry.errors import FedledgerError, UnavailableError
from fedledger_registry.gc_tuning import restore_gc_thresholds
from fedledger_registry.http.problems import PROBLEM_MEDIA_TYPE, encode_problem
from fedledger_registry.http.settings import ServerConfig

MAX_CONNECTIONS = 4096
MAX_CONNECTIONS_PER_ADDRESS = 1024
MAX_REQUEST_HEADER_BYTES = 64 << 10
IDLE_TIMEOUT_SECONDS = 75
MAX_PIPELINED_REQUESTS = 16

_REJECTION_LINGER_SECONDS = 1
_SHUTDOWN_TIMEOUT_SECONDS = 2
_SHUTDOWN_LINGER_SECONDS = 0.25


def serve(
    app: ASGIApp,
    config: ServerConfig,
    name: str,
    *,
    parent: int | None = None,
    stop: threading.Event | None = None,
    on_ready: Callable[[str], None] | None = None,
    send_timeout: float | None = None,
    **options: Any,
) -> None:
    """Serve `app` until SIGTERM or SIGINT, then return normally so that the caller can clean up.

    Args:
        app: The application.
        config: The address and TLS files.
        name: The service's name. `NAME listening on URL` is printed once requests are accepted.
        parent: The id of the parent process. The server also stops when that process ends.
        stop: The server also stops when this event is set.
        on_ready: Called with the URL once requests are accepted.
        send_timeout: The seconds after which Linux aborts a connection whose peer neither reads
            nor acknowledges the data sent to it.
        **options: Passed to `uvicorn.Config`.

    Raises:
        UnavailableError: The address cannot be bound.
        FedledgerError: The application failed to start.
    """
    ssl_context = config.create_ssl_context()
    raise_open_file_limit()
    restore_gc_thresholds()
    settings: dict[str, Any] = {
        "ws": "none",
        "log_level": "warning",
        "access_log": False,
        "server_header": False,
        "proxy_headers": False,
        "http": _LimitedHttpProtocol,
        "timeout_keep_alive": IDLE_TIMEOUT_SECONDS,
        "timeout_graceful_shutdown": _SHUTDOWN_TIMEOUT_SECONDS,
        "ssl_context_factory": (lambda *_: ssl_context) if ssl_context else None,
    }
    with _bind(config) as listener:
        if send_timeout and hasattr(socket, "TCP_USER_TIMEOUT"):  # Accepted sockets inherit it.
            milliseconds = int(send_timeout * 1000)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        host = f"[{config.host}]" if ":" in config.host else config.host
        url = f"{'https' if ssl_context else 'http'}://{host}:{listener.getsockname()[1]}"

        def on_started() -> None:
            if on_ready:
                on_ready(url)
            print(f"{name} listening on {url}", flush=True)

        def should_stop() -> bool:
            return parent not in (None, os.getppid()) or bool(stop and stop.is_set())

        try:
            uvicorn_config = uvicorn.Config(app, **settings | options)
            _StoppableServer(uvicorn_config, should_stop, on_started).run([listener])
        except SystemExit as error:
            raise FedledgerError(f"The {name} could not start.", "See the log above.") from error


def _bind(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        raise UnavailableError(
            f"Cannot listen on {config.host}, port {config.port}: {error.strerror}.",
            "Choose another address, or port 0 for a free one.",
        ) from error


class _StoppableServer(uvicorn.Server):
    """A server that also stops on a condition, and returns after a signal."""

    def __init__(
        self,
        config: uvicorn.Config,
        should_stop: Callable[[], bool],
        on_started: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._should_stop = should_stop
        self._on_started = on_started

    async def on_tick(self, counter: int) -> bool:
        return self._should_stop() or await super().on_tick(counter)

    async def main_loop(self) -> None:
        self._on_started()
        await super().main_loop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(
            _SHUTDOWN_LINGER_SECONDS, self._abort_closing_connections
        )
        await super().shutdown(sockets)

    def _abort_closing_connections(self) -> None:
        """Abort the TLS connections that wait for a close_notify, which idle clients never send."""
        for connection in list(self.server_state.connections):
            if connection.transport.is_closing():
                connection.transport.abort()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again at the end, which would skip all clean-up.
        self.should_exit = True


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to twice `MAX_CONNECTIONS`, as the hard limit allows.

    Under the common limit of 1,024, connections could use the descriptors that a database needs.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    required = 2 * MAX_CONNECTIONS
    if 0 <= soft < required:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (required if hard < 0 else min(required, hard), hard)
        )


class _LimitedHttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits on what a connection uses before a route runs."""

    _is_rejected = False
    _in_body = False
    _unparsed_bytes = 0
    """The bytes received since the end of the last header section, body chunk or request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if exceeded_limit := self._get_exceeded_limit():
            self._reject(429, f"This is over the limit of {exceeded_limit}.")
            # Close immediately, or rejected connections would exhaust the file descriptors.
            self.transport.close()
        else:
            self._start_idle_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        # The data is fed in chunks, since only the parser knows where the headers end.
        while data and not (self._is_rejected or self.transport.is_closing()):
            if self._unparsed_bytes >= MAX_REQUEST_HEADER_BYTES:
                limit = f"{MAX_REQUEST_HEADER_BYTES:,} bytes"
                return self._reject(431, f"The request's headers are over the limit of {limit}.")
            chunk_size = (
                len(data) if self._in_body else MAX_REQUEST_HEADER_BYTES - self._unparsed_bytes
            )
            chunk, data = data[:chunk_size], data[chunk_size:]
            self._unparsed_bytes += len(chunk)
            # uvicorn cancels the idle timer at the first byte, and then has no header timeout.
            idle_timer, self.timeout_keep_alive_task = self.timeout_keep_alive_task, None
            cycle = self.cycle
            super().data_received(chunk)
            self.timeout_keep_alive_task = idle_timer
            is_upgraded = self.transport.get_protocol() is not self
            if is_upgraded or self.cycle is not cycle:
                self._unset_keepalive_if_required()
            if is_upgraded:
                break
        return None

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:  # uvicorn's queue is unbounded.
            raise OverflowError  # uvicorn responds with 400 and closes the connection.
        self._unparsed_bytes = 0
        self._in_body = True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed_bytes = 0
        self._in_body = False
        super().on_message_complete()

    def _get_exceeded_limit(self) -> str | None:
        if len(self.connections) > MAX_CONNECTIONS:
            return f"{MAX_CONNECTIONS:,} connections"
        if self.client and len(self.connections) > MAX_CONNECTIONS_PER_ADDRESS:
            peers = (getattr(connection, "client", None) for connection in self.connections)
            if (
                sum(peer[0] == self.client[0] for peer in peers if peer)
                > MAX_CONNECTIONS_PER_ADDRESS
            ):
                return f"{MAX_CONNECTIONS_PER_ADDRESS:,} connections from one address"
        return None

    def _start_idle_timer(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def _reject(self, status: int, cause: str) -> None:
        """Send an error and close later, since a close with unread data discards it."""
        self._is_rejected = True
        body = encode_problem(FedledgerError(cause), status)
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
            f"content-type: {PROBLEM_MEDIA_TYPE}\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.loop.call_later(_REJECTION_LINGER_SECONDS, self.transport.abort)
