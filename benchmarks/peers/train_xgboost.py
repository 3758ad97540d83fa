"""Time XGBoost on precomputed arrays, pooled or in its federated mode.

    python train_xgboost.py pooled|federated DIRECTORY

This script runs in XGBoost's own environment. DIRECTORY contains `bank-N.npz` and `test.npy`. The
script writes `scores.npy` there and prints the training seconds, which exclude starting the
processes and loading the arrays.
"""

import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np
import xgboost

PARAMETERS = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.1, "max_delta_step": 2}
TREE_COUNT = 100
PORT = 9091


def time_training(values, labels, thread_count, output_directory=None):
    """Return the seconds to bin and train. With `output_directory`, also write the test scores."""
    start_time = time.perf_counter()
    matrix = xgboost.QuantileDMatrix(values, labels, nthread=thread_count)
    booster = xgboost.train(PARAMETERS | {"nthread": thread_count}, matrix, TREE_COUNT)
    seconds = time.perf_counter() - start_time
    if output_directory:
        scores = booster.inplace_predict(np.load(output_directory / "test.npy"))
        np.save(output_directory / "scores.npy", scores)
    return seconds


def run_federated_worker(rank, bank_files):
    """Train as the party `rank` on its file in `bank_files`, and return the seconds."""
    arrays = dict(np.load(bank_files[rank]))
    with xgboost.collective.CommunicatorContext(
        dmlc_communicator="federated",
        federated_server_address=f"127.0.0.1:{PORT}",
        federated_world_size=len(bank_files),
        federated_rank=rank,
    ):
        xgboost.collective.broadcast(True, 0)  # A barrier, so that all timers start together.
        thread_count = max(os.cpu_count() // len(bank_files), 1)
        output_directory = bank_files[0].parent if rank == 0 else None
        return time_training(arrays["values"], arrays["labels"], thread_count, output_directory)


def train_federated(bank_files):
    """Train with one process for each of the `bank_files`, and return the longest time."""
    from xgboost.federated import run_federated_server

    bank_count = len(bank_files)
    context = multiprocessing.get_context("spawn")
    server = context.Process(target=run_federated_server, args=(bank_count, PORT))
    server.start()
    try:
        while socket.socket().connect_ex(("127.0.0.1", PORT)) and server.is_alive():
            time.sleep(0.05)
        worker_arguments = [(rank, bank_files) for rank in range(bank_count)]
        with context.Pool(bank_count) as pool:
            return max(pool.starmap(run_federated_worker, worker_arguments, chunksize=1))
    finally:
        server.kill()


def train_pooled(bank_files):
    """Train on the concatenated `bank_files` with all cores, and return the seconds."""
    partitions = [np.load(file) for file in bank_files]
    values = np.concatenate([partition["values"] for partition in partitions])
    labels = np.concatenate([partition["labels"] for partition in partitions])
    return time_training(values, labels, os.cpu_count(), bank_files[0].parent)


if __name__ == "__main__":
    train = {"pooled": train_pooled, "federated": train_federated}[sys.argv[1]]
    print(train(sorted(Path(sys.argv[2]).glob("bank-*.npz"))))
