"""Invalid server and client settings, and the limits on connections."""

import http.client
import itertools
import resource
import socket
import threading
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import pytest
from fastapi import Body
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from fedledger_registry.errors import InvalidInputError
from fedledger_registry.http import server
from fedledger_registry.http.app import create_app
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.settings import ClientConfig, ServerConfig
from tests.support.serving import serve_in_thread


class Credit(BaseModel):
    kind: Literal["credit"]


class Debit(BaseModel):
    kind: Literal["debit"]


@pytest.fixture
def url():
    app = create_app("Example", max_body_bytes=1000)

    @app.post("/payments")
    def create_payment(payment: Annotated[Credit | Debit, Body(discriminator="kind")]):
        return payment.kind

    with serve_in_thread(app) as url:
        yield url


@pytest.mark.parametrize(
    ("config_type", "settings", "cause"),
    [
        (ServerConfig, {"port": -1}, "not between 0 and 65535"),
        (ServerConfig, {"port": 65536}, "not between 0 and 65535"),
        (ServerConfig, {"key": Path("key.pem")}, "needs a TLS certificate"),
        (ServerConfig, {"client_ca": Path("ca.pem")}, "needs a TLS certificate"),
        (ClientConfig, {"key": Path("key.pem")}, "needs a client certificate"),
    ],
)
def test_invalid_settings_are_rejected(config_type, settings, cause):
    with pytest.raises(InvalidInputError, match=cause):
        config_type(**settings)


@pytest.mark.parametrize("token", ["sécret", "secret\r\nmore: 1"])
def test_token_with_invalid_characters_is_rejected_without_being_quoted(url, token):
    with pytest.raises(InvalidInputError, match="printable ASCII characters") as raised:
        HttpClient(url, token=token)
    assert "cret" not in str(raised.value)


def test_unknown_discriminator_error_lists_valid_values_without_input(url):
    with HttpClient(url) as client, pytest.raises(InvalidInputError) as raised:
        client.request_json("POST", "/payments", {"kind": "4111111111111111"})
    assert "should be one of 'credit', 'debit'" in raised.value.cause
    assert "4111" not in str(raised.value)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("MAX_CONNECTIONS", b"limit of 1 connections."),
        ("MAX_CONNECTIONS_PER_ADDRESS", b"limit of 1 connections from one address."),
    ],
)
def test_connection_over_limit_gets_429_and_existing_connection_continues(
    url, monkeypatch, limit, cause
):
    monkeypatch.setattr(server, limit, 1)
    address = ("127.0.0.1", urlsplit(url).port)
    with HttpClient(url) as first:
        assert first.request_json("POST", "/payments", {"kind": "debit"}) == "debit"
        with (
            socket.create_connection(address, 120) as second,
            closing(http.client.HTTPResponse(second)) as response,
        ):
            response.begin()
            assert response.status == 429
            assert cause in response.read()
        assert first.request_json("POST", "/payments", {"kind": "credit"}) == "credit"


def test_send_timeout_aborts_connection_whose_peer_does_not_read():
    app = create_app("Example")
    is_aborted = threading.Event()

    class EndlessResponse(StreamingResponse):
        async def __call__(self, scope, receive, send):
            try:
                await super().__call__(scope, receive, send)
            finally:
                is_aborted.set()

    app.get("/endless")(lambda: EndlessResponse(itertools.repeat(bytes(1 << 20))))
    with serve_in_thread(app, send_timeout=0.1) as url, HttpClient(url).open_socket() as connection:
        connection.sendall(b"GET /endless HTTP/1.1\r\nhost: test\r\n\r\n")
        assert is_aborted.wait(120)


def test_low_open_file_limit_is_raised():
    original_limits = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        server.raise_open_file_limit()
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)
    assert soft in (2 * server.MAX_CONNECTIONS, hard)
