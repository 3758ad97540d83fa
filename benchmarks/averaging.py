"""Time one securely aggregated averaging step against Flower's fastest unmasked step.

    python -m benchmarks.averaging [PARAMETERS...] [--repeats N]

Each implementation has five client processes and a server on loopback, and does no training.
Fedledger uses the real hub on a real chain, and the loop of averaged mode over secure aggregation.
The two run alternately, and the median step is reported.
"""

import argparse
import json
import multiprocessing
import os
import secrets
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from multiprocessing.pool import Pool
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.running import (
    PEERS_DIRECTORY,
    compute_column_medians,
    ensure_peer_environment,
    enter_network_namespace,
    get_loopback_bytes_sent,
    print_table,
    sum_cpu_seconds,
)
from fedledger_node.federation.keys import derive_public_key, exchange_round_keys
from fedledger_node.federation.secure_aggregation import Masked
from fedledger_node.learning.averaging.vectors import fit_by_averaging
from fedledger_node.learning.family import Averaged, Params
from fedledger_registry.hub.client import HubClient
from fedledger_registry.identity import Identity
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Consortium
from tests.support.chain import run_test_chain
from tests.support.hub import RunningHub, run_test_hub

BANK_COUNT = 5
IDENTITIES = [Identity() for _ in range(BANK_COUNT)]
"""The banks' keys, which their processes inherit through `fork`."""


class StepTimestamp(NamedTuple):
    """The clocks at the end of a step. Only the first and last steps have `cpu_time`."""

    wall_time: float
    cpu_time: float | None


@dataclass(frozen=True)
class AveragingRound:
    """The settings that all banks of a round share."""

    consortium: Consortium
    hub_url: str
    round_id: int
    public_keys: list
    parameter_count: int
    step_count: int


class ConstantLearner:
    """A `Learner` whose local update is always the same random vector."""

    row_bound = None

    def __init__(self, bank_index: int, parameter_count: int) -> None:
        self.weight = 1000 * (bank_index + 1)
        self.initial = np.zeros(parameter_count)
        self.target = np.random.default_rng(bank_index).normal(size=parameter_count)

    def improve(self, vector: np.ndarray, step: int) -> np.ndarray:
        """Return this bank's constant vector."""
        return self.target

    def predictor(self, vector: np.ndarray) -> np.ndarray:
        """Return `vector` itself, so that the caller can check the average."""
        return vector


def get_consortium_cpu_seconds() -> float:
    """Return the CPU time of the hub (this process's parent), the chain and the banks."""
    parent = psutil.Process(os.getppid())
    return sum_cpu_seconds([parent, *parent.children()])


def run_bank(
    round_: AveragingRound, bank_index: int, round_secret: bytes
) -> tuple[list[StepTimestamp], np.ndarray]:
    """Take part in `round_` as one bank, and return its step timestamps and the final vector."""
    mode = Averaged(lambda *_: ConstantLearner(bank_index, round_.parameter_count))
    timestamps = []

    def record_step(completed_steps: int, total_steps: int) -> None:
        wall_time = time.perf_counter()
        needs_cpu_time = bank_index == 0 and completed_steps in (1, total_steps)
        cpu_time = get_consortium_cpu_seconds() if needs_cpu_time else None
        timestamps.append(StepTimestamp(wall_time, cpu_time))

    with (
        Ledger(round_.consortium) as ledger,
        HubClient(round_.hub_url, ledger, IDENTITIES[bank_index]) as hub,
        hub.relay(round_.round_id, time.time() + 600) as relay,
    ):
        keys = exchange_round_keys(round_secret, round_.public_keys, b"plan", relay)
        federation = Masked(keys, relay, noise_multiplier=1)
        params = Params(steps=round_.step_count)
        return timestamps, fit_by_averaging(mode, None, params, federation, record_step)


def run_fedledger_steps(
    pool: Pool, hub: RunningHub, parameter_count: int, step_count: int
) -> list[StepTimestamp]:
    """Run a round in the processes of `pool`, check its average, and return the timestamps."""
    round_id = hub.banks.start_round(hub.banks.create_agreement(), round_timeout=600)
    round_secrets = [secrets.token_bytes(32) for _ in range(BANK_COUNT)]
    public_keys = [derive_public_key(secret) for secret in round_secrets]
    round_ = AveragingRound(
        hub.banks.consortium, hub.url, round_id, public_keys, parameter_count, step_count
    )
    results = pool.starmap(partial(run_bank, round_), enumerate(round_secrets), chunksize=1)
    timestamps, vector = results[0]
    learners = [ConstantLearner(bank_index, parameter_count) for bank_index in range(BANK_COUNT)]
    expected = np.average(
        [learner.target for learner in learners],
        axis=0,
        weights=[learner.weight for learner in learners],
    )
    np.testing.assert_allclose(vector, expected, atol=1e-5)
    return timestamps


def run_flower_steps(parameter_count: int, step_count: int) -> list[StepTimestamp]:
    """Run Flower's FedAvg in its own environment, and return the timestamps."""
    command = [ensure_peer_environment("flower"), PEERS_DIRECTORY / "average_flower.py"]
    command += map(str, (BANK_COUNT, parameter_count, step_count))
    process = subprocess.run(command, check=True, capture_output=True, timeout=600)
    return [StepTimestamp(*pair) for pair in json.loads(process.stdout.splitlines()[-1])]


def iter_table_rows(
    pool: Pool, hub: RunningHub, parameter_count: int, repeats: int
) -> Iterator[list[str]]:
    """Run both implementations `repeats` times, and yield a table row for each."""
    step_count = 300 if parameter_count < 10**5 else 20
    implementations = {
        "Fedledger": partial(run_fedledger_steps, pool, hub),
        "Flower": run_flower_steps,
    }
    samples_by_name = {name: [] for name in implementations}
    for _ in range(repeats):
        for name, run_steps in implementations.items():
            bytes_before = get_loopback_bytes_sent()
            timestamps = run_steps(parameter_count, step_count)
            step_bytes = (get_loopback_bytes_sent() - bytes_before) / step_count
            step_seconds = statistics.median(
                end.wall_time - start.wall_time for start, end in pairwise(timestamps)
            )
            cpu_seconds = (timestamps[-1].cpu_time - timestamps[0].cpu_time) / (step_count - 1)
            samples_by_name[name].append((step_seconds * 1e3, cpu_seconds * 1e3, step_bytes / 1e6))
    for name, samples in samples_by_name.items():
        step_ms, cpu_ms, megabytes_sent = compute_column_medians(samples)
        durations = " ".join(f"{duration:.2f}" for duration, _, _ in samples)
        yield [
            f"{parameter_count:,}",
            name,
            f"{step_ms:.2f} ({durations})",
            f"{cpu_ms:.1f}",
            f"{megabytes_sent:.3f}",
        ]


def main() -> None:
    """Compare the implementations for each parameter count on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[31, 10**6])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    ensure_peer_environment("flower")
    enter_network_namespace()
    with (
        multiprocessing.get_context("fork").Pool(BANK_COUNT) as pool,  # Fork before threads start.
        tempfile.TemporaryDirectory() as directory,
        run_test_chain(Path(directory, "chain")) as chain,
        run_test_hub(chain.deploy_consortium(IDENTITIES), Path(directory)) as hub,
    ):
        print_table(
            ["parameters", "implementation", "ms per step", "CPU ms", "MB sent"],
            (
                row
                for parameter_count in options.sizes
                for row in iter_table_rows(pool, hub, parameter_count, options.repeats)
            ),
        )


if __name__ == "__main__":
    main()
