"""Time Flower's current runtime from a cold start to its first model, and print the seconds.

    python start_flower.py DIRECTORY

This script starts a SuperLink, one SuperNode for each `bank-N.npz` in DIRECTORY, and `flwr run`,
without TLS or dependency installation. Each bank fits one XGBoost tree, and the server bags them.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

HOST = "127.0.0.1"
SUPERLINK_PORT = 9093
FIRST_SUPERNODE_PORT = 9100
TIMEOUT_SECONDS = 120
CONNECTION_CONFIG = f"""
[superlink]
default = "local"
[superlink.local]
address = "{HOST}:{SUPERLINK_PORT}"
insecure = true
"""


def main(directory):
    """Run Flower on the arrays in `directory`, and stop its processes afterwards."""
    flower_directory = directory / "flower"
    log_path = directory / "flower.log"
    completion_file = directory / "flower.done"
    os.environ |= {
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "BANK_DATA_DIRECTORY": str(directory),
    }
    shutil.rmtree(flower_directory, ignore_errors=True)
    shutil.copytree(Path(__file__).with_name("flower_app"), flower_directory / "app")
    (flower_directory / "config.toml").write_text(CONNECTION_CONFIG)
    completion_file.unlink(missing_ok=True)
    processes = []
    start_time = time.perf_counter()

    def start_process(flower_home, *command):
        with log_path.open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | {"FLWR_HOME": str(flower_home)},
                stdout=log,
                stderr=log,
                cwd=directory,
                start_new_session=True,
            )
        processes.append(process)

    def wait_until(condition):
        while not condition():
            has_timed_out = time.perf_counter() > start_time + TIMEOUT_SECONDS
            if has_timed_out or any(process.poll() for process in processes):
                sys.exit(log_path.read_text())
            time.sleep(0.02)

    bind_options = ("--insecure", "--host", HOST, "--port")
    try:
        start_process(flower_directory / "link", "flower-superlink", *bind_options, SUPERLINK_PORT)
        wait_until(lambda: not socket.socket().connect_ex((HOST, SUPERLINK_PORT)))
        for bank_index in range(len(list(directory.glob("bank-*.npz")))):
            start_process(
                flower_directory / f"bank-{bank_index}",
                *("flower-supernode", *bind_options, FIRST_SUPERNODE_PORT + bank_index),
                *("--superlink", f"{HOST}:{SUPERLINK_PORT}", "--node-config", f"bank={bank_index}"),
            )
        start_process(flower_directory, "flwr", "run", flower_directory / "app")
        wait_until(completion_file.exists)
        print(time.perf_counter() - start_time)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
