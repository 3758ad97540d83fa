"""A real Dask scheduler and workers, each a process with every port on loopback."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress

from fedledger_node.datasets.scheduler import SchedulerConfig
from fedledger_node.runtime.memory import NODE_ENVIRONMENT
from tests.support.waiting import wait_until

_LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
_START_TIMEOUT_SECONDS = 120


class DaskProcesses(ExitStack):
    """Starts Dask processes in `directory`, with TLS if given `certificates`. Exit kills them."""

    def __init__(self, directory, certificates=None):
        super().__init__()
        directory.mkdir(parents=True, exist_ok=True)
        self.workers = []
        self._directory = directory
        self._certificates = certificates
        self._process_count = 0

    def start(self, worker_count, port=0):
        """Start a scheduler on `port` and `worker_count` workers, and return this object."""
        scheduler_file = self._directory / "scheduler.json"
        scheduler_file.unlink(missing_ok=True)
        self.scheduler_process, _ = self._spawn(
            "scheduler", "--port", port, "--scheduler-file", scheduler_file
        )

        def read_address():
            assert self.scheduler_process.poll() is None
            with suppress(OSError, ValueError):
                return json.loads(scheduler_file.read_text())["address"]

        tls = self._certificates
        tls_files = (tls.ca, tls.client_certificate, tls.client_key) if tls else ()
        self.scheduler = SchedulerConfig(
            wait_until(read_address, _START_TIMEOUT_SECONDS), *tls_files
        )
        self.add_workers(worker_count)
        return self

    def add_workers(self, count):
        """Start `count` workers, and wait until each has registered with the scheduler."""
        options = ["--no-nanny", "--nthreads", 1, "--local-directory", self._directory]
        started = [self._spawn("worker", self.scheduler.address, *options) for _ in range(count)]
        for process, log in started:
            wait_until(lambda log=log: "Registered to" in log.read_text(), _START_TIMEOUT_SECONDS)
            self.workers.append(process)

    def kill(self, process):
        """Kill `process`, a worker or the scheduler, and wait for it to exit."""
        process.kill()
        process.wait()
        if process in self.workers:
            self.workers.remove(process)

    def _spawn(self, role, *options):
        if tls := self._certificates:
            options += ("--protocol", "tls", "--tls-ca-file", tls.ca)
            options += ("--tls-cert", tls.server_certificate, "--tls-key", tls.server_key)
        self._process_count += 1
        log = self._directory / f"{role}-{self._process_count}.log"
        command = [sys.executable, "-m", "dask", role, *_LOOPBACK_OPTIONS, *map(str, options)]
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                cwd=self._directory,
                env={"OMP_NUM_THREADS": "1", **NODE_ENVIRONMENT, **os.environ},
            )
        self.callback(self.kill, process)
        return process, log
