"""Limits on a request body: its size, its nesting depth, and how long it may stall."""

import asyncio
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedledger_registry.errors import TooLargeError
from fedledger_registry.nesting import check_json_depth

MAX_BODY_BYTES = 1 << 20
STALL_TIMEOUT_SECONDS = 60


class BodyLimitMiddleware:
    """ASGI middleware that enforces the limits while a route reads the body.

    FastAPI's `max_body_size` is not used because its response is plain text and omits the limit.
    """

    def __init__(self, app: ASGIApp, default_limit: int, path_limits: Mapping[str, int]) -> None:
        """Wrap `app`.

        Args:
            app: The application.
            default_limit: The size limit in bytes.
            path_limits: Other size limits, by path or by a prefix that ends in a slash. Such a
                route reads its body itself, after authentication, and gets no nesting check here.
        """
        self._app = app
        self._default_limit = default_limit
        self._path_limits = path_limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit = self._path_limits.get(scope["path"]) or self._get_prefix_limit(scope["path"])
        headers = dict(reversed(scope["headers"]))  # The first of repeated headers applies.
        is_json = b"json" in headers.get(b"content-type", b"").lower()
        declared_bytes = int(headers.get(b"content-length", 0))
        body = _LimitedBody(
            receive, limit, declared_bytes, is_json and limit == self._default_limit
        )
        return await self._app(scope, body.receive, send)

    def _get_prefix_limit(self, path: str) -> int:
        for prefix, limit in self._path_limits.items():
            if prefix.endswith("/") and path.startswith(prefix):
                return limit
        return self._default_limit


class _LimitedBody:
    """Raises only `HTTPException`, since FastAPI turns any other error in a body into a 400."""

    def __init__(
        self, receive: Receive, limit: int, declared_bytes: int, check_nesting: bool
    ) -> None:
        self._receive = receive
        self._limit = limit
        self._declared_bytes = declared_bytes
        self._json = bytearray() if check_nesting else None
        self._received_bytes = 0
        self._has_more = True

    async def receive(self) -> Message:
        if not self._has_more:  # The only remaining event is the client's disconnect.
            return await self._receive()
        self._require_within_limit(self._declared_bytes)
        try:
            async with asyncio.timeout(STALL_TIMEOUT_SECONDS):
                message = await self._receive()
        except TimeoutError:
            cause = f"The request's body stalled for {STALL_TIMEOUT_SECONDS} seconds"
            raise HTTPException(408, cause, {"connection": "close"}) from None
        chunk = message.get("body", b"")
        self._has_more = message.get("more_body", False)
        self._received_bytes += len(chunk)
        self._require_within_limit(self._received_bytes)
        if self._json is not None:
            self._json += chunk
            if not self._has_more:
                try:
                    check_json_depth(bytes(self._json), "The request's body")
                except TooLargeError as error:
                    raise HTTPException(error.status, error.cause) from None
        return message

    def _require_within_limit(self, size: int) -> None:
        if size > self._limit:
            cause = f"The request's body is over the limit of {self._limit:,} bytes"
            raise HTTPException(413, cause)
