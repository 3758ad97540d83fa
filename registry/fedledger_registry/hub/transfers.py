"""Uploads and downloads of artifacts, with a limit on each member's concurrent transfers."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from fedledger_registry.http.bodies import STALL_TIMEOUT_SECONDS

MAX_TRANSFERS_PER_MEMBER = 2
BINARY_MEDIA_TYPE = "application/octet-stream"
_CHUNK_BYTES = 1 << 18


class TransferLimiter:
    """Limits each member's concurrent transfers, since each holds a whole artifact in memory.

    Further transfers wait, and use no memory for their artifact meanwhile.
    """

    def __init__(self) -> None:
        self._semaphores = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(MAX_TRANSFERS_PER_MEMBER)
        )

    async def receive_upload(
        self, member: str, request: Request, save: Callable[[bytes], None]
    ) -> None:
        """Read the body of `request` from `member`, and pass it to `save` in a worker thread."""
        async with self._semaphores[member]:
            # `request.body()` would cache the bytes beyond the release of the semaphore.
            await asyncio.to_thread(save, b"".join([chunk async for chunk in request.stream()]))

    def create_download(self, member: str, load: Callable[[], bytes]) -> Response:
        """Return a response for `member` whose body `load` reads in a worker thread."""
        return _DownloadResponse(self._semaphores[member], load)


class _DownloadResponse(Response):
    """Holds the semaphore until the client has read nearly the whole body, or has stalled."""

    def __init__(self, semaphore: asyncio.Semaphore, load: Callable[[], bytes]) -> None:
        super().__init__()
        self._semaphore = semaphore
        self._load = load

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._semaphore:
            content = await asyncio.to_thread(self._load)
            headers = [
                (b"content-type", BINARY_MEDIA_TYPE.encode()),
                (b"content-length", b"%d" % len(content)),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            for start in range(0, len(content), _CHUNK_BYTES):
                end = start + _CHUNK_BYTES
                chunk = {"body": content[start:end], "more_body": end < len(content)}
                try:
                    async with asyncio.timeout(STALL_TIMEOUT_SECONDS):
                        await send({"type": "http.response.body", **chunk})
                except TimeoutError:
                    return  # uvicorn closes the connection of an incomplete response.
