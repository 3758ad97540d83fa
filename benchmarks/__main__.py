"""Run the named benchmarks in sequence, or all of them by default.

    python -m benchmarks [NAME...]

`benchmarks.compare` needs a second checkout, so it is run separately.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.inputs import get_public_data_path

BENCHMARK_NAMES = (
    *("round", "start", "registry", "interfaces", "scoring", "featurise", "averaging", "forest"),
    *("encryption", "evidence", "latency", "ledger", "sharded", "limits", "faults", "serving"),
    *("families", "privacy", "joint_evaluation", "handbook", "federated_paper", "ann_paper"),
    *("leakage", "leakage_families"),
)


def get_argument_lists(name: str) -> list[list[str | Path]]:
    """Return the command-line arguments for each run of the benchmark `name`."""
    match name:
        case "featurise":
            return [[get_public_data_path("sparkov_train.parquet")]]
        case "handbook":
            return [[get_public_data_path("handbook.parquet")]]
        case "families":
            return [["sparkov-row"]]
        case "encryption":
            return [["sum"], ["speed", "--validation"], ["quality"]]
    return [[]]


def main() -> None:
    """Run each benchmark in a subprocess, and exit with an error if any failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=BENCHMARK_NAMES, help=", ".join(BENCHMARK_NAMES)
    )
    failed_names = []
    for name in parser.parse_args().names:
        print(f"\n## {name}", flush=True)
        for arguments in get_argument_lists(name):
            if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *arguments]):
                failed_names.append(name)
    if failed_names:
        sys.exit(f"These benchmarks failed: {', '.join(failed_names)}.")


if __name__ == "__main__":
    main()
