"""The client's WebSocket connection, against the server of the `websockets` library."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from websockets.frames import Frame, Opcode
from websockets.sync.server import serve

from fedledger_registry.errors import InvalidInputError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.hub.aggregation_client import ClientConnection
from fedledger_registry.hub.messages import MAX_VECTOR_BYTES, STEP_BYTES


def connect_to(listener):
    return ClientConnection(
        HttpClient(f"http://127.0.0.1:{listener.getsockname()[1]}"), "/", [], 120
    )


def exchange_with(handler):
    with run_server(handler) as server, closing(connect_to(server.socket)) as connection:
        return connection.exchange(b"ab", memoryview(b"cd"), 120)


@contextmanager
def run_server(handler):
    with serve(handler, "127.0.0.1", 0, ping_interval=None) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def test_ping_gets_pong_and_unsolicited_pong_is_ignored():
    def handle(peer):
        message = peer.recv()
        peer.pong(b"unsolicited")
        peer.send(message[::-1] if peer.ping(b"ping").wait(120) else b"no pong")

    assert exchange_with(handle) == b"dcba"


def test_fragmented_response_is_reassembled():
    assert exchange_with(lambda peer: peer.send([peer.recv(), b"", b"ef"])) == b"abcdef"


def test_close_frame_raises_connection_error():
    with pytest.raises(ConnectionError, match="the hub closed the connection"):
        exchange_with(lambda peer: peer.recv())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x83\0", "invalid opcode"),
        (Frame(Opcode.CONT, b"").serialize(mask=False), "unexpected continuation"),
        (b"\x82\x7f" + (STEP_BYTES + MAX_VECTOR_BYTES + 1).to_bytes(8), "exceeds limit"),
    ],
)
def test_invalid_or_oversized_frame_is_rejected_from_its_header(data, cause):
    def handle(peer):
        peer.recv()
        peer.socket.sendall(data)

    with pytest.raises(InvalidInputError, match=cause):
        exchange_with(handle)


@pytest.mark.parametrize("banner", [b"", b"220 a mail server\r\n"])
def test_non_websocket_server_raises_connection_error(banner):
    def send_banner():
        with listener.accept()[0] as peer:
            peer.recv(1 << 16)
            peer.sendall(banner)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(send_banner)
        with pytest.raises(ConnectionError, match="not a WebSocket handshake"):
            connect_to(listener)
