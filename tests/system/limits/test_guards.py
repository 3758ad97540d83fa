"""Boundary values of the request limits, and the handling of stalled or pipelining clients."""

import asyncio
import json
import socket
from contextlib import suppress

import pytest
from fastapi import Request
from hypothesis import given
from hypothesis import strategies as st

from fedledger_registry import nesting
from fedledger_registry.errors import TooLargeError, UnavailableError
from fedledger_registry.http import bodies
from fedledger_registry.http.app import create_app
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.problems import parse_problem
from fedledger_registry.http.server import MAX_REQUEST_HEADER_BYTES
from fedledger_registry.hub.transfers import MAX_TRANSFERS_PER_MEMBER, TransferLimiter
from fedledger_registry.nesting import MAX_NESTING_DEPTH, check_json_depth, parse_toml
from tests.support.serving import serve_in_thread

REQUEST_PREFIX = b"POST /size HTTP/1.1\r\nhost: test\r\n"


@given(st.text('[]{}"\\ a', max_size=6), st.integers(MAX_NESTING_DEPTH - 1, MAX_NESTING_DEPTH + 1))
def test_json_depth_ignores_delimiters_in_strings(text, depth):
    document = text
    for level in range(depth):
        document = {text: document, "next": text} if level % 2 else [text, document]
    try:
        check_json_depth(json.dumps(document).encode(), "The input")
    except TooLargeError:
        assert depth > MAX_NESTING_DEPTH
    else:
        assert depth <= MAX_NESTING_DEPTH


def test_json_depth_accumulates_across_blocks(monkeypatch):
    monkeypatch.setattr(nesting, "_BLOCK_SIZE", 7)
    check_json_depth(b"[" + b"[]," * 100 + b"[]]", "The input")
    with pytest.raises(TooLargeError):
        check_json_depth(b"[" * 65, "The input")


@pytest.mark.parametrize(
    "build_toml",
    [
        lambda depth: f"a = {'[' * (depth - 1)}{']' * (depth - 1)}",
        lambda depth: '"a" . ' * (depth - 1) + "a = 1",
    ],
    ids=["arrays", "dotted keys"],
)
def test_toml_depth_limit_is_inclusive(build_toml):
    assert "a" in parse_toml(build_toml(MAX_NESTING_DEPTH), "The input")
    with pytest.raises(TooLargeError, match="64 levels"):
        parse_toml(build_toml(MAX_NESTING_DEPTH + 1), "The input")


def create_body_size_app():
    app = create_app("test")

    @app.post("/size")
    async def get_body_size(request: Request) -> int:
        return len(await request.body())

    return app


def send_raw_request(url, request):
    """Send the bytes `request`, and return all bytes received until the server closes."""
    received = b""
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 120) as connection:
        connection.sendall(request)
        with suppress(ConnectionResetError):
            while chunk := connection.recv(1 << 16):
                received += chunk
    return received


def test_header_limit_is_inclusive_and_excludes_body():
    prefix = REQUEST_PREFIX + b"connection: close\r\ncontent-length: 500000\r\nx: "
    headers = prefix.ljust(MAX_REQUEST_HEADER_BYTES - 4, b"x") + b"\r\n\r\n"
    with serve_in_thread(create_body_size_app()) as url:
        assert send_raw_request(url, headers + bytes(500_000)).endswith(b"\r\n\r\n500000")
        assert send_raw_request(url, b"P" + headers[1:-4] + b"x\r\n\r\n").startswith(
            b"HTTP/1.1 431"
        )


@pytest.mark.parametrize("partial_request", [b"", REQUEST_PREFIX + b"x: "])
def test_connection_with_incomplete_headers_is_closed(partial_request):
    with serve_in_thread(create_body_size_app(), timeout_keep_alive=0.1) as url:
        assert send_raw_request(url, partial_request) == b""


def test_stalled_body_times_out(monkeypatch):
    monkeypatch.setattr(bodies, "STALL_TIMEOUT_SECONDS", 0.1)
    with serve_in_thread(create_body_size_app()) as url:
        response = send_raw_request(url, REQUEST_PREFIX + b"content-length: 9\r\n\r\nhalf")
    error = parse_problem(response.partition(b"\r\n\r\n")[2])
    assert isinstance(error, UnavailableError) and "stalled" in error.cause


def test_pipelined_requests_are_limited():
    with serve_in_thread(create_body_size_app()) as url:
        ten_requests = (
            (REQUEST_PREFIX + b"\r\n") * 9 + REQUEST_PREFIX + b"connection: close\r\n\r\n"
        )
        assert send_raw_request(url, ten_requests).count(b" 200 OK") == 10
        assert send_raw_request(url, (REQUEST_PREFIX + b"\r\n") * 1000).count(b" 200 OK") < 1000
        assert HttpClient(url).request_json("POST", "/size", "a") == 3


def test_stalled_downloads_are_limited_per_member_and_block_no_other_member():
    loaded_for = []

    async def download(transfers, member, send):
        response = transfers.create_download(
            member, lambda: loaded_for.append(member) or b"artifact"
        )
        await response({}, None, send)

    async def run_downloads():
        transfers = TransferLimiter()
        blocked_messages = asyncio.Queue()
        unblocked = asyncio.Event()

        async def send_blocking(message):
            blocked_messages.put_nowait(message)
            await unblocked.wait()

        stalled_tasks = [
            asyncio.create_task(download(transfers, "stalled", send_blocking)) for _ in range(9)
        ]
        for _ in range(MAX_TRANSFERS_PER_MEMBER):
            await blocked_messages.get()
        await download(transfers, "other", asyncio.Queue().put)
        assert loaded_for == ["stalled"] * MAX_TRANSFERS_PER_MEMBER + ["other"]
        unblocked.set()
        await asyncio.gather(*stalled_tasks)

    asyncio.run(run_downloads())
    assert loaded_for.count("stalled") == 9
