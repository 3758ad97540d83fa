"""Time a cold start to a published model on ULB against Flower's time to its first model.

    python -m benchmarks.start [--repeats N]

Fedledger runs `fedledger demo`, which reads the file, starts the chain, the hub and five nodes,
signs an agreement and trains 100 trees. Its time includes process start-up. Flower gets precomputed
arrays, and its first model has one tree from each bank. The two run alternately, and their medians
are reported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import inputs
from benchmarks.running import (
    FEDLEDGER_EXECUTABLE,
    PEERS_DIRECTORY,
    compute_column_medians,
    ensure_peer_environment,
    enter_network_namespace,
    measure_median_seconds,
)
from fedledger.demo.inputs import load_demo_inputs
from fedledger_node.model.file import Model


class DemoTiming(NamedTuple):
    """The seconds from process start to publication and to the result, and the published model."""

    published_seconds: float
    total_seconds: float
    model_file: Path


def time_demo(directory: Path, **environment: str) -> DemoTiming:
    """Time the demo on ULB in `directory`, with the additional variables `environment`."""
    source_arguments = inputs.to_demo_arguments(inputs.get_ulb_source())
    command = [FEDLEDGER_EXECUTABLE, "demo", "--json", "--dir", directory, *source_arguments]
    log_path = directory / "demo.log"
    start_time = time.perf_counter()
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        result_json = process.stdout.readline()
        total_seconds = time.perf_counter() - start_time
    if not result_json:
        sys.exit(log_path.read_text())
    result = json.loads(result_json)
    # The demo's own clock excludes interpreter start-up, so subtract from the measured total.
    seconds_after_publication = result["seconds"]["total"] - result["seconds"]["published"]
    return DemoTiming(
        total_seconds - seconds_after_publication, total_seconds, Path(result["model_file"])
    )


def time_flower(directory: Path) -> float:
    """Return Flower's seconds to its first model on the arrays in `directory`."""
    command = [ensure_peer_environment("flower"), PEERS_DIRECTORY / "start_flower.py", directory]
    return float(subprocess.check_output(command, timeout=200))


def main() -> None:
    """Time `--help`, a demo with an empty Numba cache, and then the demo against Flower."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    ensure_peer_environment("flower")
    enter_network_namespace()
    help_seconds = measure_median_seconds(
        lambda: subprocess.check_output([FEDLEDGER_EXECUTABLE, "--help"]), 9
    )
    print(f"fedledger --help: {help_seconds:.2f} s")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        uncached = time_demo(directory, NUMBA_CACHE_DIR=str(directory / "numba"))
        print(
            f"With an empty Numba cache: published after {uncached.published_seconds:.1f} s, "
            f"finished after {uncached.total_seconds:.1f} s"
        )
        demo_inputs = load_demo_inputs(inputs.get_ulb_source(), 5)
        model = Model.load(uncached.model_file)
        inputs.write_peer_arrays(demo_inputs.task, demo_inputs.banks, model, directory)
        samples = []
        for _ in range(repeats):
            timing = time_demo(directory)
            samples.append((timing.published_seconds, timing.total_seconds, time_flower(directory)))
    published_seconds, total_seconds, flower_seconds = compute_column_medians(samples)
    print(
        f"Fedledger: published after {published_seconds:.1f} s, "
        f"finished after {total_seconds:.1f} s"
    )
    ratio = published_seconds / flower_seconds
    print(f"Flower: first model after {flower_seconds:.1f} s; ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
