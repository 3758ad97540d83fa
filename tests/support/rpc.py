"""A mock JSON-RPC server on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def running_rpc_server(handle_request, error_status=200):
    """Yield the URL of a server that responds with `handle_request(method, params)`.

    That returns a dictionary with a `result` or an `error`. Errors are sent with `error_status`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            response = handle_request(request["method"], request["params"])
            body = json.dumps(response | {"jsonrpc": "2.0", "id": request["id"]}).encode()
            self.send_response(error_status if "error" in response else 200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
