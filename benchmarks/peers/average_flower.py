"""Run Flower's FedAvg without masking, over gRPC without TLS, which is its fastest mode.

    python average_flower.py BANKS PARAMETERS STEPS

This script runs in Flower's own environment. The clients do not train, and return the float32
vector that they received. The output is a JSON list with the wall-clock time at the end of each
step and, for the first and last steps, the CPU time of all processes.
"""

import json
import multiprocessing
import os
import socket
import sys
import time

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

import flwr
import numpy as np
import psutil

HOST = "127.0.0.1"
PORT = 9092


class EchoClient(flwr.client.NumPyClient):
    """A client that does not train."""

    def fit(self, parameters, config):
        """Return `parameters` unchanged, with a weight of 1,000 rows."""
        return parameters, 1000, {}


def run_client():
    """Wait until the server listens, then take part in its rounds."""
    while socket.socket().connect_ex((HOST, PORT)):
        time.sleep(0.05)
    flwr.client.start_client(server_address=f"{HOST}:{PORT}", client=EchoClient().to_client())


def run_server(bank_count, parameter_count, step_count):
    """Start the clients, run `step_count` averaging steps, and return each step's timestamps."""
    context = multiprocessing.get_context("spawn")
    clients = [context.Process(target=run_client, daemon=True) for _ in range(bank_count)]
    for client in clients:
        client.start()
    processes = [psutil.Process(), *(psutil.Process(client.pid) for client in clients)]
    timestamps = []

    def record_step(client_metrics):
        assert len(client_metrics) == bank_count
        wall_time = time.perf_counter()
        cpu_time = None
        if len(timestamps) in (0, step_count - 1):
            cpu_time = sum(sum(process.cpu_times()[:2]) for process in processes)
        timestamps.append((wall_time, cpu_time))
        return {}

    initial_vector = np.ones(parameter_count, np.float32)
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=bank_count,
        min_available_clients=bank_count,
        initial_parameters=flwr.common.ndarrays_to_parameters([initial_vector]),
        fit_metrics_aggregation_fn=record_step,
    )
    flwr.server.start_server(
        server_address=f"{HOST}:{PORT}",
        config=flwr.server.ServerConfig(step_count),
        strategy=strategy,
    )
    return timestamps


if __name__ == "__main__":
    print(json.dumps(run_server(*map(int, sys.argv[1:]))))
