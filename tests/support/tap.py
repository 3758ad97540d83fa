"""A recording TCP proxy between one bank and a hub. It sees what the hub sees."""

import hashlib
import re
import select
import socket
import socketserver
import threading
from collections import defaultdict
from contextlib import suppress

from websockets.frames import Opcode
from websockets.protocol import Side

from fedledger_registry.hub.messages import VectorHeader
from tests.support.serving import FrameDecoder, LoopbackServer

_ROUND_REQUEST = re.compile(rb"GET /v1/rounds/(\d+)/")
_ARTIFACT_REQUEST = re.compile(rb"(GET|PUT) /v1/artifacts/([0-9a-f]{64})")


class Tap(LoopbackServer):
    """Forwards connections to the hub on the loopback `port`.

    Attributes:
        vectors: The hash of each vector that the bank sent, by round and step.
        stored: The digests of the uploads that the hub acknowledged.
        lost: The acknowledged digests for which the hub later responded with 404.
        withholding: Set while a total is being withheld.
        drop_uploads: Set this to close each connection that starts an upload.
    """

    request_queue_size = 64

    def __init__(self, port):
        super().__init__(_TapHandler, poll_interval=0.05)
        self.port = port
        self.vectors = defaultdict(list)
        self.stored = set()
        self.lost = set()
        self.withholding = threading.Event()
        self.drop_uploads = False
        self._step_to_withhold = None
        self._withheld_response = None

    def withhold(self, step):
        """Do not forward the total of `step` until `release` is called or the bank reconnects."""
        self.withholding.clear()
        self._step_to_withhold = step

    def release(self, until=None):
        """Forward the withheld total, and withhold the total of the step `until` next."""
        self.withhold(until)
        bank, data = self._withheld_response
        with suppress(OSError):
            bank.sendall(data)

    def find_reused_masks(self):
        """Return the (round, step) pairs with two different vectors, which share one mask."""
        return [key for key, hashes in list(self.vectors.items()) if len(set(hashes)) > 1]

    def count_steps(self, round_id):
        """Return the number of steps that the bank has sent in the round."""
        return sum(vector_round_id == round_id for vector_round_id, _ in list(self.vectors))


def _decode_vectors(decoder, data):
    """Return the step and the payload of each binary message that `data` completes."""
    payloads = [frame.data for frame in decoder.decode(data) if frame.opcode is Opcode.BINARY]
    return [
        (VectorHeader.decode(int.from_bytes(payload[:8], "little")).step, payload)
        for payload in payloads
    ]


class _TapHandler(socketserver.BaseRequestHandler):
    def handle(self):
        tap = self.server
        bank = self.request
        self._round_id = None
        self._artifact_request = None
        self._bank_decoder = FrameDecoder(Side.SERVER)
        self._hub_decoder = FrameDecoder(Side.CLIENT)
        tap.connections.append(bank)
        with suppress(OSError), socket.create_connection(("127.0.0.1", tap.port)) as hub:
            for connection in (bank, hub):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([bank, hub], [], [])[0][0]
                if not (data := source.recv(1 << 18)):
                    break
                if source is bank:
                    self._inspect_request(data)
                    hub.sendall(data)
                elif self._inspect_response(data):
                    bank.sendall(data)
        tap.connections.remove(bank)

    def _inspect_request(self, data):
        tap = self.server
        if self._round_id is None and (match := _ROUND_REQUEST.match(data)):
            self._round_id = int(match[1])
        if self._round_id is not None:
            for step, payload in _decode_vectors(self._bank_decoder, data):
                tap.vectors[self._round_id, step].append(hashlib.sha256(payload).digest())
        elif match := _ARTIFACT_REQUEST.match(data):
            if match[1] == b"PUT" and tap.drop_uploads:
                raise ConnectionError
            digest = match[2].decode()
            self._artifact_request = match[1], digest, digest in tap.stored

    def _inspect_response(self, data):
        """Return whether `data` is to be forwarded."""
        tap = self.server
        status = data[9:12]
        if self._round_id is not None:
            if data.startswith(b"HTTP/") and status != b"101":
                self._round_id = None
            elif tap._step_to_withhold in dict(_decode_vectors(self._hub_decoder, data)):
                tap._step_to_withhold = None
                tap._withheld_response = self.request, data
                tap.withholding.set()
                return False
        elif self._artifact_request:
            method, digest, was_stored = self._artifact_request
            self._artifact_request = None
            if method == b"PUT" and status == b"204":
                tap.stored.add(digest)
            if was_stored and status == b"404":
                tap.lost.add(digest)
        return True
