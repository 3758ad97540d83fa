"""Locating Anvil, and running it as a private child process that exits with this process."""

import base64
import gzip
import hashlib
import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from fedledger_deploy.storage.chain_directory import get_anvil_cache_path
from fedledger_registry.errors import IntegrityError, NotFoundError, UnavailableError
from fedledger_registry.retry import Backoff, retry_call

ANVIL_VERSION = "1.7.1"
_PACKAGE_SHA512 = {
    "linux-amd64": "+XmShybEaxfCrr0OUUZwYEy2OnYZt5pHH9TzBtLv3+VrK0O/ANuNSVEahqNhKHlgX7GRJ59383ofNhxkRWIYTg==",  # noqa: E501
    "linux-arm64": "ykHJmFOGdBR8+9smOKBm9ZZDCCCkLQctiHOAddLvmYx9mPeBDMfq6jP51hKYsO5MG8ClPLSlWe+JpiXPjoXgBQ==",  # noqa: E501
    "darwin-amd64": "OgwzwY+FsGrsPyDv4mmbhOwARO8s37YHrm2qaNzgSH4VlKnXgJCrnoT7bpgOhLyBPtxXjBT8L2E3b79deesXRg==",  # noqa: E501
    "darwin-arm64": "JNeu3+A3f/npXLn8SR8EahVcqE7BpO9VQZMcPvSIy27/RNc1GsoEBvSLR99aSvt8sGKWAgNg/EzrtjAPq6mxcA==",  # noqa: E501
}
_NPM_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_INSTALL_REMEDY = "Install Foundry's anvil, and put it on PATH or set FEDLEDGER_ANVIL to its path."

# Block hashes depend on these flags, so changing one requires a new journal format version.
_CHAIN_FLAGS = (
    *("--hardfork", "cancun", "--chain-id", "31337", "--gas-limit", "30000000"),
    *("--gas-price", "0", "--base-fee", "0", "--disable-min-priority-fee", "--accounts", "0"),
    *("--timestamp", "1700000000", "--prune-history", "--no-mining"),
    *("--threads", "1", "--quiet"),
)

# Anvil always listens on TCP, without authentication. On Linux it can bind the loopback network's
# broadcast address, which accepts no connections. This module uses its Unix socket instead.
_HOST = "127.255.255.255" if sys.platform == "linux" else "127.0.0.1"

# The shell waits for its standard input to close, which happens however this process exits, even
# by SIGKILL. It then deletes the temporary directory and kills its own process group.
_WATCHDOG_SCRIPT = 'exec 3<&0; (read -r _ <&3; rm -rf "$0"; kill -9 0) & exec "$@"'

_DOWNLOAD_TIMEOUT = 600.0
_START_TIMEOUT = 30.0
_RESPONSE_TIMEOUT = 60.0
_CONNECT_BACKOFF = Backoff(initial_delay=0.005, max_delay=0.005)

# The error codes of JSON-RPC 2.0 and EIP-1474.
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INVALID_INPUT = -32000
LIMIT_EXCEEDED = -32005


class RpcRejectionError(Exception):
    """A JSON-RPC error, which the gateway returns to its client unchanged."""

    def __init__(self, code: int, message: str, **details: object) -> None:
        """Build the JSON-RPC error object from `code`, `message` and any further `details`."""
        self.error = {"code": code, "message": message, **details}


class Anvil:
    """A running Anvil process. Calls block, and only one thread may call at a time."""

    def __init__(self) -> None:
        """Start Anvil with an empty chain, and connect to its Unix socket.

        Raises:
            UnavailableError: Anvil exited or did not accept a connection in time.
        """
        executable = find_anvil()
        self._directory = Path(tempfile.mkdtemp(prefix="fedledger-"))  # Its mode is 0o700.
        socket_path = self._directory / "ipc"
        log_path = self._directory / "log"
        command = [
            *(executable, *_CHAIN_FLAGS, "--host", _HOST, "--port", "0"),
            *("--ipc", socket_path, "--cache-path", self._directory),
        ]
        with log_path.open("wb") as log_file:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT, self._directory, *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        self._socket = socket.socket(socket.AF_UNIX)
        self._reader = self._socket.makefile("rb")
        try:
            retry_call(
                lambda: self._socket.connect(str(socket_path)),
                retry_on=OSError,
                backoff=_CONNECT_BACKOFF,
                timeout=_START_TIMEOUT,
                should_retry=lambda _: self.is_running,
            )
        except OSError as error:
            log_tail = log_path.read_text(errors="replace").strip()[-500:]
            self.close()
            raise UnavailableError(
                f"Anvil did not start: {log_tail or 'it wrote no output'}.",
                "On Linux it needs glibc 2.35 or later.",
            ) from error
        self._socket.settimeout(_RESPONSE_TIMEOUT)

    @property
    def is_running(self) -> bool:
        """Whether the process is still running."""
        return self._process.poll() is None

    def send_request(self, method: str, *params: object) -> dict[str, Any]:
        """Call `method` with `params`, and return the response with its `result` or `error`.

        Raises:
            UnavailableError: Anvil did not respond. The process is then stopped.
        """
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            return dict(json.loads(self._reader.readline()))
        except (OSError, ValueError) as error:
            self.close()  # A late response would be mistaken for the response to the next call.
            raise UnavailableError("Anvil has stopped.", "Start the chain again.") from error

    def call(self, method: str, *params: object) -> Any:
        """Call `method` with `params`, and return the result.

        Raises:
            RpcRejectionError: The response is a JSON-RPC error.
            UnavailableError: Anvil did not respond.
        """
        response = self.send_request(method, *params)
        if "error" in response:
            raise RpcRejectionError(**response["error"])
        return response["result"]

    def dump_state(self) -> str:
        """Return the accounts and only the latest block, in the format of `anvil_loadState`."""
        state = json.loads(gzip.decompress(bytes.fromhex(self.call("anvil_dumpState")[2:])))
        latest_block = max(state["blocks"], key=lambda block: int(block["header"]["number"], 16))
        content = json.dumps(state | {"blocks": [latest_block], "transactions": []}).encode()
        return "0x" + gzip.compress(content, 1).hex()

    def close(self) -> None:
        """Stop the process and delete its temporary directory."""
        self._reader.close()
        self._socket.close()
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)


def find_anvil() -> Path:
    """Locate the Anvil executable, downloading Foundry's npm package if there is none.

    Returns:
        The first of: `FEDLEDGER_ANVIL`, the pinned release in the cache, `anvil` on `PATH`, and a
        new download into the cache.

    Raises:
        NotFoundError: `FEDLEDGER_ANVIL` is not executable, or this platform has no package.
        UnavailableError: The download failed.
        IntegrityError: The downloaded package does not match its pinned hash.
    """
    if configured_path := os.environ.get("FEDLEDGER_ANVIL"):
        if not shutil.which(configured_path):
            raise NotFoundError(
                f"FEDLEDGER_ANVIL is {configured_path}, which is not an executable.",
                _INSTALL_REMEDY,
            )
        return Path(configured_path)
    cached_path = get_anvil_cache_path(ANVIL_VERSION)
    if not cached_path.exists():
        if installed_path := shutil.which("anvil"):
            return Path(installed_path)
        _download_anvil(cached_path)
    return cached_path


def _download_anvil(destination: Path) -> None:
    machine = platform.machine()
    target = f"{platform.system().lower()}-{_NPM_ARCHITECTURES.get(machine, machine)}"
    if target not in _PACKAGE_SHA512:
        raise NotFoundError(f"There is no Anvil package for {target}.", _INSTALL_REMEDY)
    package = f"@foundry-rs/anvil-{target}@{ANVIL_VERSION}"
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as directory:
        try:
            subprocess.run(
                ["npm", "pack", "--ignore-scripts", package],
                cwd=directory,
                check=True,
                capture_output=True,
                timeout=_DOWNLOAD_TIMEOUT,
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise UnavailableError(f"npm could not fetch {package}.", _INSTALL_REMEDY) from error
        archive_path = next(Path(directory).glob("*.tgz"))
        digest = hashlib.sha512(archive_path.read_bytes()).digest()
        if digest != base64.b64decode(_PACKAGE_SHA512[target]):
            raise IntegrityError(f"{package} does not match its pinned hash.", _INSTALL_REMEDY)
        temporary_path = Path(directory, "anvil")
        with tarfile.open(archive_path) as archive:
            executable = archive.extractfile("package/bin/anvil")
            assert executable  # The pinned hash guarantees the archive's contents.
            temporary_path.write_bytes(executable.read())
        temporary_path.chmod(0o755)
        temporary_path.replace(destination)
