"""Starting and stopping a consortium on this machine. This module imports no large library."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedledger_node.runtime.memory import NODE_ENVIRONMENT
from fedledger_registry.errors import FedledgerError


@dataclass(frozen=True)
class LocalNode:
    """A running node, and the file with its admin token."""

    name: str
    url: str
    token_file: str
    pid: int


@dataclass(frozen=True)
class RunningConsortium:
    """The processes of a local consortium."""

    consortium: str
    """The consortium's id."""
    nodes: list[LocalNode]
    chain_pid: int
    hub_pid: int


class LocalConsortium:
    """Controls a supervisor process, which runs the chain, the hub and the nodes.

    The supervisor starts to import its libraries immediately, and writes no file before `start`.
    Every process ends on `close`, or when the calling process ends for any reason.
    """

    def __init__(self) -> None:
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedledger_deploy.local.supervisor"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Idle BLAS threads busy-wait, and all nodes share this machine's cores.
            env={
                "OPENBLAS_NUM_THREADS": "1",
                "OMP_NUM_THREADS": "1",
                **NODE_ENVIRONMENT,
                **os.environ,
            },
            # Ctrl-C then reaches only the caller, which stops the processes in order.
            start_new_session=True,
        )

    def start(self, directory: Path, bank_count: int) -> None:
        """Start to create a consortium of `bank_count` banks in `directory`, without waiting."""
        request = json.dumps([str(directory.resolve()), bank_count])
        print(request, file=self._supervisor.stdin, flush=True)

    def wait_until_ready(self) -> RunningConsortium:
        """Wait until every node accepts requests, and return the processes.

        Raises:
            FedledgerError: A process failed to start.
        """
        line = self._supervisor.stdout and self._supervisor.stdout.readline()
        response = json.loads(line or '{"error": "The local consortium did not start."}')
        if "error" in response:
            raise FedledgerError(response["error"])
        return RunningConsortium(
            **response | {"nodes": [LocalNode(**node) for node in response["nodes"]]}
        )

    def close(self) -> None:
        """Stop all processes, and wait for them to end."""
        with self._supervisor:
            self._supervisor.terminate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
