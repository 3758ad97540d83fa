"""Measure how one bank on two Dask worker processes scales from 1.3 to 13 million rows.

    python -m benchmarks.sharded [--copies N] [--task TASK.toml] [--repeats N] [--one-process]

The rows are Sparkov's, with all 22 columns. Each additional copy is a separate Parquet file with
different cards and amounts. All stages use the REST API: registering the data set, signing the
agreement (which partitions the rows and prepares their features), and rounds of 100 trees of
depth 6.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil

from benchmarks import inputs
from benchmarks.running import run_round, sum_cpu_seconds
from fedledger import AgreementRequest, Client
from fedledger_node.features.task import Task
from fedledger_node.runtime.memory import NODE_ENVIRONMENT
from fedledger_registry.identity import Identity
from tests.support.cluster import DaskProcesses
from tests.support.processes import Processes


class ResourceUsage(NamedTuple):
    """The cost of a stage. CPU time and memory are summed over all child processes."""

    wall_seconds: float
    cpu_seconds: float
    peak_gigabytes: float


def write_sparkov_copies(directory: Path, copy_count: int) -> list[Path]:
    """Write `copy_count` perturbed copies of Sparkov to `directory`, and return their paths."""
    table = pl.read_parquet(inputs.get_public_data_path("sparkov_train.parquet"))
    files = [directory / f"part-{index}.parquet" for index in range(copy_count)]
    for index, file in enumerate(files):
        amount_factors = np.random.default_rng(index).uniform(0.9, 1.1, table.height)
        table.with_columns(
            pl.col("cc_num") + index,
            pl.col("trans_num") + str(index),
            (pl.col("amt") * amount_factors).round(2),
        ).write_parquet(file)
    return files


def get_child_processes() -> list[psutil.Process]:
    """Return the processes of the node, the Dask scheduler and workers, the hub and Anvil."""
    return psutil.Process().children(recursive=True)


def sum_resident_bytes() -> int:
    """Return the total resident set size of the child processes."""
    total = 0
    for process in get_child_processes():
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


@contextmanager
def record_usage(samples: list[ResourceUsage]) -> Generator[None]:
    """Append the resource usage of the `with` block to `samples`."""
    stop_event = threading.Event()
    peak_bytes = 0

    def sample_memory() -> None:
        nonlocal peak_bytes
        while not stop_event.wait(0.1):
            peak_bytes = max(peak_bytes, sum_resident_bytes())

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        start_time = time.perf_counter()
        cpu_before = sum_cpu_seconds(get_child_processes())
        yield
        wall_seconds = time.perf_counter() - start_time
        cpu_seconds = sum_cpu_seconds(get_child_processes()) - cpu_before
        samples.append(ResourceUsage(wall_seconds, cpu_seconds, peak_bytes / 1e9))
    finally:
        stop_event.set()
        sampler.join()


def measure_stages(
    client: Client, files: list[Path], task_toml: str, repeats: int
) -> dict[str, ResourceUsage]:
    """Register a data set, sign an agreement on it and run rounds, printing each stage's usage.

    Args:
        client: The client of the bank's node.
        files: The files of the data set.
        task_toml: The agreement's task.
        repeats: The number of rounds.

    Returns:
        The median times and the peak memory of the stages `register`, `sign` and `round`.
    """
    name = f"copies-{len(files)}"
    samples_by_stage = {"register": [], "sign": [], "round": []}
    with record_usage(samples_by_stage["register"]):
        row_count = client.datasets.register(name, files).rows
    request = AgreementRequest(model=name, task=task_toml, max_rounds_on_same_rows=100)
    agreement = client.agreements.propose(request)
    with record_usage(samples_by_stage["sign"]):
        client.agreements.sign(agreement.id, name)
    for _ in range(repeats):
        with record_usage(samples_by_stage["round"]):
            round_ = run_round(client, agreement.id)
        assert round_.version, round_
    print(f"{row_count:,} rows, digest {client.models.version(name, round_.version).digest[:16]}")
    usage_by_stage = {}
    for stage, samples in samples_by_stage.items():
        usage = usage_by_stage[stage] = ResourceUsage(
            statistics.median(sample.wall_seconds for sample in samples),
            statistics.median(sample.cpu_seconds for sample in samples),
            max(sample.peak_gigabytes for sample in samples),
        )
        print(
            f"  {stage:<9}{usage.wall_seconds:6.2f} s {usage.cpu_seconds:6.1f} s of CPU "
            f"{usage.peak_gigabytes:5.2f} GB"
        )
    return usage_by_stage


def main() -> None:
    """Measure one copy and then all copies, and print the ratios of their times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--task", type=Path, default=inputs.SPARKOV_HISTORY_TASK_FILE)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one-process", action="store_true", help="Run without Dask.")
    options = parser.parse_args()
    os.environ.update(NODE_ENVIRONMENT)
    task_toml = Task.load(options.task).with_key("ab" * 32).to_toml()
    with (
        tempfile.TemporaryDirectory() as directory,
        DaskProcesses(Path(directory, "dask")) as dask,
        Processes(Path(directory)) as processes,
    ):
        files = write_sparkov_copies(Path(directory), options.copies)
        scheduler = None if options.one_process else dask.start(worker_count=2).scheduler
        processes.create_consortium([Identity()], scheduler=scheduler)
        # Load the compiled kernels first. Their load time would otherwise lower the ratios.
        processes.train(trees=2)
        client = processes.clients["bank-1"]
        small_usage = measure_stages(client, files[:1], task_toml, options.repeats)
        large_usage = measure_stages(client, files, task_toml, options.repeats)
    for stages in (["round"], ["sign", "round"], ["register", "sign", "round"]):
        small_seconds = sum(small_usage[stage].wall_seconds for stage in stages)
        large_seconds = sum(large_usage[stage].wall_seconds for stage in stages)
        print(f"{' + '.join(stages)}: {large_seconds / small_seconds:.1f} times as long")
    peak_gigabytes = max(usage.peak_gigabytes for usage in large_usage.values())
    print(f"peak memory of all processes: {peak_gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
