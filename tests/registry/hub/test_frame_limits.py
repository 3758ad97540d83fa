"""The limits on pings and fragments, which would otherwise grow the hub's memory."""

from contextlib import closing

import pytest
from websockets.frames import Frame, Opcode

from fedledger_registry.http.client import HttpClient
from fedledger_registry.hub import connections
from fedledger_registry.hub.aggregation_client import ClientConnection
from fedledger_registry.hub.messages import STEP_BYTES
from tests.support.certificates import make_certificates
from tests.support.hub import run_test_hub

TIMEOUT_SECONDS = 120
PING = Frame(Opcode.PING, bytes(125)).serialize(mask=True)
FIRST_MESSAGE = bytes(STEP_BYTES) + b"a vector"


@pytest.fixture(params=["plain", "tls"])
def connection(request, banks, tmp_path):
    """A connection to a round of one bank. It reads from its socket only on request."""
    server_config = client_config = None
    if request.param == "tls":
        certificates = make_certificates(tmp_path)
        server_config = certificates.get_server_config()
        client_config = certificates.get_client_config()
    agreement_id = banks.create_agreement(participants=["bank-1"])
    round_id = banks.start_round(agreement_id)
    with run_test_hub(banks, tmp_path / "hub", server_config) as hub:
        token = hub.service.sessions.open(banks.ledger.state.members[1])
        http = HttpClient(hub.url, client_config)
        headers = [("Authorization", f"Bearer {token}")]
        path = f"/v1/rounds/{round_id}/sum"
        with closing(ClientConnection(http, path, headers, TIMEOUT_SECONDS)) as connection:
            connection._socket.settimeout(TIMEOUT_SECONDS)
            yield connection


def encode_fragments(message, fragment_count):
    """Return `message` as one fragment, followed by empty ones."""
    first = Frame(Opcode.BINARY, message, fin=False).serialize(mask=True)
    return first + Frame(Opcode.CONT, b"", fin=False).serialize(mask=True) * (fragment_count - 1)


def test_peer_that_reads_no_pongs_is_aborted(connection, caplog):
    with pytest.raises(OSError):
        for _ in range(1000):  # 131 MB, which is far more than the kernel buffers.
            connection._socket.sendall(PING * 1000)
    assert "exceeds 1,024 unread pongs" in caplog.text


def test_pings_are_not_limited_if_their_pongs_are_read(connection, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNREAD_PONGS", 0)
    connection._socket.sendall(PING * 10)
    response = connection.exchange(bytes(STEP_BYTES), memoryview(b"a vector"), TIMEOUT_SECONDS)
    assert response == FIRST_MESSAGE


def test_message_over_the_fragment_limit_aborts_the_connection(connection, monkeypatch, caplog):
    monkeypatch.setattr(connections, "MAX_MESSAGE_FRAGMENTS", 100)
    last_fragment = Frame(Opcode.CONT, b"").serialize(mask=True)
    connection._socket.sendall(encode_fragments(FIRST_MESSAGE, 99) + last_fragment)
    assert connection._receive_message() == (Opcode.BINARY, FIRST_MESSAGE)

    connection._socket.sendall(encode_fragments(b"", 101))
    with pytest.raises(OSError):
        connection._receive_message()
    assert "exceeds 100 fragments in a message" in caplog.text
