"""An application on a real loopback port, and a recording HTTP proxy."""

import queue
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from websockets.protocol import Protocol, Side

from fedledger_registry.http.server import serve
from fedledger_registry.http.settings import ServerConfig


@contextmanager
def serve_in_thread(app, config=None, **options):
    """Serve `app` in a thread, and yield its URL."""
    stop = threading.Event()
    urls = queue.Queue()
    options |= {"stop": stop, "on_ready": urls.put}
    thread = threading.Thread(
        target=serve, args=(app, config or ServerConfig(), "test"), kwargs=options
    )
    thread.start()
    try:
        yield urls.get(timeout=120)
    finally:
        stop.set()
        thread.join()


class FrameDecoder:
    """Decodes one direction of a WebSocket connection, starting at its HTTP handshake."""

    def __init__(self, receiver):
        self._handshake = b""
        self._protocol = Protocol(receiver, max_size=None)

    def decode(self, data):
        """Return the unmasked frames that `data` completes."""
        if self._handshake is not None:
            self._handshake += data
            _, separator, data = self._handshake.partition(b"\r\n\r\n")
            if separator:
                self._handshake = None
        self._protocol.receive_data(data)
        return self._protocol.events_received()


class LoopbackServer(socketserver.ThreadingTCPServer):
    """A TCP server on a free loopback port, which runs in a thread while its context is open.

    Attributes:
        connections: The sockets that `drop_connections` shuts down. `handler_class` adds them.
    """

    daemon_threads = True

    def __init__(self, handler_class, poll_interval):
        super().__init__(("127.0.0.1", 0), handler_class)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.connections = []
        self._thread = threading.Thread(
            target=self.serve_forever, args=(poll_interval,), daemon=True
        )

    def drop_connections(self):
        for connection in list(self.connections):  # The copy excludes the reconnections.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self._thread.join()
        self.drop_connections()
        self.server_close()


class Proxy(LoopbackServer):
    """An HTTP proxy to loopback ports, which can drop a response or all its connections.

    Attributes:
        first_requests: The first bytes that each connection's client sent.
        sent: All that each connection's client sent, with WebSocket payloads unmasked.
        drop_next_response: Set this to close a connection instead of forwarding its next response.
    """

    def __init__(self):
        super().__init__(_ProxyHandler, poll_interval=0.01)
        self.first_requests = []
        self.sent = []
        self.drop_next_response = False


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        proxy = self.server
        first_request = client.recv(1 << 16)
        self._sent = bytearray(first_request)
        self._decoder = None
        proxy.first_requests.append(first_request)
        proxy.sent.append(self._sent)
        proxy.connections.append(client)
        method, target, _ = first_request.decode("latin-1").split(" ", 2)
        port = urlsplit(f"//{target}" if method == "CONNECT" else target).port
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
            if method == "CONNECT":
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                server.sendall(first_request)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if source is server and proxy.drop_next_response:
                    proxy.drop_next_response = False
                    return
                if source is client:
                    self._record(data)
                (client if source is server else server).sendall(data)

    def _record(self, data):
        """Unmask WebSocket frames, since the masking key would hide a leak from a search."""
        if self._decoder:
            self._sent += b"".join(frame.data for frame in self._decoder.decode(data))
            return
        self._sent += data
        if data.startswith(b"GET ") and b"upgrade: websocket" in data.lower():
            self._decoder = FrameDecoder(Side.SERVER)
            self._decoder.decode(data)
