"""Shared benchmark support: the demo process, peer environments, measurement and output."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import psutil
import urllib3

from fedledger import Client, RoundRequest
from fedledger_node.schemas.rounds import RoundInfo

FEDLEDGER_EXECUTABLE = Path(sys.executable).with_name("fedledger")
PEERS_DIRECTORY = Path(__file__).parent / "peers"
PEER_BASE_INTERPRETERS = {"mlserver": os.environ.get("MLSERVER_PYTHON", "python3.12")}
"""Interpreters for peers that cannot use this one. MLServer supports Python 3.12 at most."""


@contextmanager
def run_demo(
    directory: Path, *arguments: object, executable: Path = FEDLEDGER_EXECUTABLE
) -> Generator[dict]:
    """Run `fedledger demo`, and keep its nodes serving until the context exits.

    Args:
        directory: An existing directory for the demo's files and its log.
        *arguments: Additional command-line arguments.
        executable: The `fedledger` command to run.

    Yields:
        The demo's JSON result.

    Raises:
        SystemExit: The demo failed. The message is its log.
    """
    command = [executable, "demo", "--json", "--keep-running", "--dir", directory, *arguments]
    log_path = directory / "demo.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            if not (result_json := process.stdout.readline()):
                sys.exit(log_path.read_text())
            yield json.loads(result_json)
        finally:
            process.terminate()


def create_client(node: dict) -> Client:
    """Return a client for `node`, an element of `nodes` in the demo's result."""
    return Client(node["url"], Path(node["token_file"]))


def run_round(client: Client, agreement_id: int = 1) -> RoundInfo:
    """Propose a round with the default plan, and return it once it is published."""
    return client.rounds.follow(client.rounds.propose(RoundRequest(agreement=agreement_id)).id)


class RestClient:
    """Plain HTTP access to `node`, an element of `nodes` in the demo's result."""

    def __init__(self, node: dict) -> None:
        token = Path(node["token_file"]).read_text().strip()
        self._base_url = f"{node['url']}/v1/"
        self._headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}

    def send_request(self, method: str, path: str, body: object = None) -> bytes:
        """Send a request and return the response body.

        Args:
            method: The HTTP method.
            path: The path below `/v1/`.
            body: Bytes to send unchanged, or a value to encode as JSON.

        Raises:
            SystemExit: The response has an error status.
        """
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        response = urllib3.request(
            method, self._base_url + path, body=content, headers=self._headers, timeout=600
        )
        if response.status >= 300:
            sys.exit(f"{method} {path} returned {response.status}: {response.data.decode()}")
        return response.data

    def run_round(self, **plan: object) -> None:
        """Propose a round under agreement 1 with the fields `plan`, and wait for publication."""
        round_ = json.loads(self.send_request("POST", "rounds", {"agreement": 1} | plan))
        while round_["status"] != "published":
            if round_["status"] == "aborted":
                sys.exit(f"Round {round_['id']} aborted: {round_['cause']}")
            round_ = json.loads(self.send_request("GET", f"rounds/{round_['id']}?wait=30"))


def ensure_peer_environment(name: str) -> Path:
    """Install `peers/NAME.txt` in its own environment if needed, and return the interpreter."""
    environment = PEERS_DIRECTORY.parents[1] / f".venv-{name}"
    requirements = PEERS_DIRECTORY / f"{name}.txt"
    interpreter = environment / "bin" / "python"
    installed = environment / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        base_interpreter = PEER_BASE_INTERPRETERS.get(name, sys.executable)
        subprocess.run([base_interpreter, "-m", "venv", "--clear", environment], check=True)
        command = [interpreter, "-m", "pip", "install", "--quiet", "--no-deps", "-r", requirements]
        subprocess.run(command, check=True)
        installed.write_text(requirements.read_text())
    return interpreter


def enter_network_namespace() -> None:
    """Re-execute this program in a Linux network namespace that has only a loopback interface.

    Some peers cannot be configured to bind to a single address. The namespace also keeps other
    programs' traffic out of `get_loopback_bytes_sent`.
    """
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock time of one call of `function`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    """Return the median wall-clock time of `repeats` calls of `function`, after a warm-up call."""
    function()
    return statistics.median(measure_seconds(function) for _ in range(repeats))


def compute_column_medians(samples: Iterable[Iterable[float]]) -> list[float]:
    """Return the median of each metric, given one tuple of metrics per sample."""
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def get_process_tree(pid: int) -> list[psutil.Process]:
    """Return the process `pid`, followed by its descendants."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def sum_cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Return the total user and system time of those `processes` that still exist."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            cpu_times = process.cpu_times()
            total += cpu_times.user + cpu_times.system
    return total


def get_loopback_bytes_sent() -> int:
    """Return the loopback interface's counter of bytes sent."""
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def get_peak_memory_megabytes(pid: int) -> float:
    """Return the peak resident set size of the process `pid`."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table, flushing each of the `rows` as soon as it is produced."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
