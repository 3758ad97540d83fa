"""Run a consortium's chain, hub and nodes with the `fedledger` command of this interpreter.

`release_1/generate.py` imports this module under the release's interpreter, so it may use only
the command, `fedledger.Client` and the REST API.
"""

import json
import os
import subprocess
import tarfile
import time
from contextlib import ExitStack
from pathlib import Path

import urllib3

from fedledger import Client
from tests.support.command import FEDLEDGER_EXECUTABLE
from tests.support.ports import reserve_port

ARCHIVE = Path(__file__).parent / "release_1" / "stored.tar.xz"
BANKS = ("north", "south", "west")
TIMEOUT_SECONDS = 300

# The SVM's digest depends on the BLAS kernel and on NumPy's SIMD level. These settings select code
# that every x86-64 processor runs, so the recorded digests do not depend on the machine.
SERVICE_ENVIRONMENT = {
    "OPENBLAS_CORETYPE": "Nehalem",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
}


def extract_archive(directory):
    """Extract everything that release 1 stored into `directory`, and return `directory`."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="tar")
    return directory


def run_command(*arguments, cwd=None):
    """Run `fedledger` with `arguments`, require exit code 0, and return its standard output."""
    process = subprocess.run(
        [FEDLEDGER_EXECUTABLE, *map(str, arguments)],
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def send_request(method, url, token=None):
    """Send a request without a body, with the bearer `token` if given, and return the response."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return urllib3.request(method, url, headers=headers, retries=False, timeout=TIMEOUT_SECONDS)


def wait_until(predicate, description):
    """Poll `predicate` and return its first true result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"Timed out waiting for {description}."
        time.sleep(0.05)
    return result


class ConsortiumProcesses(ExitStack):
    """The services whose directories are `chain`, `hub` and one per bank, under `directory`."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.ports = {name: self.enter_context(reserve_port()) for name in ("chain", "hub", *BANKS)}
        self.urls = {name: f"http://127.0.0.1:{port}" for name, port in self.ports.items()}
        self._processes = {}
        self.callback(self.stop_services)
        self._update_urls()

    def start_services(self, *names, node_options=(), program=(FEDLEDGER_EXECUTABLE,)):
        """Start the named services with `program`, and wait until each is listening."""
        for name in names:
            arguments = {
                "chain": ["chain"],
                "hub": ["hub", "--consortium", "consortium.json"],
            }.get(name, ["node", "--password-file", f"{name}.password", *node_options])
            arguments += ["--dir", name, "--port", self.ports[name], "--parent", os.getpid()]
            with (self.directory / f"{name}.log").open("wb") as log:
                self._processes[name] = subprocess.Popen(
                    [*program, *map(str, arguments)],
                    cwd=self.directory,
                    env=os.environ | SERVICE_ENVIRONMENT,
                    stdout=log,
                    stderr=log,
                )
        for name in names:
            wait_until(lambda name=name: self._is_listening(name), f"{name} to listen")

    def stop_services(self, *names):
        """Stop the named services or, by default, all of them in reverse order of their start."""
        for name in names or reversed(list(self._processes)):
            process = self._processes.pop(name)
            process.terminate()
            process.wait(TIMEOUT_SECONDS)

    def create_client(self, bank, token_name="admin"):
        """Return a client of `bank`'s node that uses the token file `token_name`."""
        token_file = self.directory / bank / f"{token_name}.token"
        return self.enter_context(Client(self.urls[bank], token_file))

    def get_json(self, bank, path):
        """Return the JSON response of `bank`'s node to an admin's GET request for `path`."""
        token = (self.directory / bank / "admin.token").read_text().strip()
        response = send_request("GET", self.urls[bank] + path, token)
        assert response.status == 200, (path, response.data)
        return response.json()

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def _update_urls(self):
        """Write this run's chain and hub URLs into every consortium file, as an operator would."""
        for path in self.directory.rglob("consortium.json"):
            urls = {"rpc_url": self.urls["chain"], "hub_url": self.urls["hub"]}
            path.write_text(json.dumps(json.loads(path.read_text()) | urls))

    def _is_listening(self, name):
        assert self._processes[name].poll() is None, self.read_log(name)
        return "listening on" in self.read_log(name)
