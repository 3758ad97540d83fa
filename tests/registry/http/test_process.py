import gc
import socket
import subprocess
import sys
import threading

import pytest

from fedledger_registry.errors import UnavailableError
from fedledger_registry.gc_tuning import reduce_gc_frequency
from fedledger_registry.http.app import create_app
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.server import serve
from fedledger_registry.http.settings import ServerConfig

SERVICE_SCRIPT = """
import os
from fedledger_registry.http.app import create_app
from fedledger_registry.http.server import serve
from fedledger_registry.http.settings import ServerConfig
serve(create_app("Example"), ServerConfig(), "example", parent=os.getppid())
print("cleaned up")
"""
PARENT_SCRIPT = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"


def start_python(*arguments):
    return subprocess.Popen(
        [sys.executable, "-c", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_sigterm_stops_server_cleanly_and_requests_are_not_logged():
    with start_python(SERVICE_SCRIPT) as service:
        client = HttpClient(service.stdout.readline().split()[-1], token="secret")
        assert client.request_json("GET", "/openapi.json")["info"]["title"] == "Example"
        service.terminate()
        assert service.communicate(timeout=120)[0] == "cleaned up\n"
    assert service.returncode == 0


def test_server_stops_when_parent_is_killed():
    with start_python(PARENT_SCRIPT, SERVICE_SCRIPT) as parent:
        assert parent.stdout.readline().startswith("example listening on http://127.0.0.1:")
        parent.kill()
        assert parent.communicate(timeout=120)[0] == "cleaned up\n"


def test_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(UnavailableError, match=f"port {port}"):
            serve(create_app("Example"), ServerConfig(port=port), "example")


def test_server_restores_default_gc_thresholds():
    stop = threading.Event()
    reduce_gc_frequency()
    assert gc.get_threshold()[0] >= 100_000
    serve(
        create_app("Example"), ServerConfig(), "example", stop=stop, on_ready=lambda url: stop.set()
    )
    assert gc.get_threshold()[0] <= 10_000


def test_clients_do_not_import_fastapi_or_uvicorn():
    modules = "fedledger_registry.http.client, fedledger_node.schemas.access"
    with start_python(
        f"import sys, {modules}; print({{'fastapi', 'uvicorn'}} & set(sys.modules))"
    ) as python:
        assert python.stdout.read() == "set()\n"
