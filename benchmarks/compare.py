"""Compare the speed of this checkout with another one, such as a release, in a single run.

    python -m benchmarks.compare OTHER_CHECKOUT [--repeats N]

OTHER_CHECKOUT needs its own `.venv`. Both checkouts are driven only through their `fedledger`
command and the REST API, and get the same input files. The benchmark times a round of 100 trees,
from proposal to publication, with both demos running. It also times `fedledger verify`, including
process start-up, on a demo's evidence and on evidence with thousands of statements.

Each operation has one warm-up run per checkout. The checkouts then run alternately. A ratio above
1 means that this checkout is slower.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.evidence import build_evidence
from benchmarks.running import (
    FEDLEDGER_EXECUTABLE,
    RestClient,
    measure_seconds,
    print_table,
    run_demo,
)
from fedledger.demo.inputs import DemoSource

DATASET_NAMES = ["sparkov", "synthetic"]
TABLE_HEADER = ["Operation", "This checkout, s (range)", "Other checkout, s (range)", "Ratio"]


def compare_operations(operations: list[Callable[[], object]], repeats: int) -> list[str]:
    """Time this checkout's operation and the other checkout's alternately.

    Args:
        operations: This checkout's operation, then the other checkout's.
        repeats: The number of timed runs of each, after one warm-up run.

    Returns:
        Three table cells: each operation's median and range, then the ratio of the medians.
    """
    for operation in operations:
        operation()
    durations = [[], []]
    for repeat in range(repeats):
        # Swap the order on each repeat, so that a drift in machine load affects both equally.
        for index in (1, 0) if repeat % 2 else (0, 1):
            durations[index].append(measure_seconds(operations[index]))
    this_median, other_median = map(statistics.median, durations)
    return [*map(format_durations, durations), f"{this_median / other_median:.2f}"]


def format_durations(durations: list[float]) -> str:
    """Return the median and the range of `durations`."""
    return f"{statistics.median(durations):.2f} ({min(durations):.2f} to {max(durations):.2f})"


def compare_rounds(
    executables: list[Path], source: DemoSource, repeats: int, directory: Path
) -> tuple[list[str], Path]:
    """Run a demo of each checkout, and time further rounds of 100 trees on both.

    Args:
        executables: This checkout's `fedledger` command, then the other checkout's.
        source: The data set for both demos.
        repeats: The number of timed rounds on each demo.
        directory: The parent of the demos' directories.

    Returns:
        The table cells, and the evidence file of the other checkout's demo. That checkout is
        normally the older one, so both can read its files.
    """
    arguments = inputs.to_demo_arguments(source)
    with ExitStack() as stack:
        demos = []
        for executable in executables:
            demo_directory = Path(tempfile.mkdtemp(dir=directory))
            demos.append(
                stack.enter_context(run_demo(demo_directory, *arguments, executable=executable))
            )
        operations = [
            partial(RestClient(demo["nodes"][0]).run_round, parameters={"trees": 100})
            for demo in demos
        ]
        return compare_operations(operations, repeats), Path(demos[1]["evidence_file"])


def verify_evidence(executable: Path, evidence_file: Path) -> None:
    """Run `executable verify evidence_file`, and exit with its output if it fails."""
    process = subprocess.run([executable, "verify", evidence_file], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{executable} rejected {evidence_file.name}:\n{process.stdout}{process.stderr}")


def iter_table_rows(
    executables: list[Path], options: argparse.Namespace, directory: Path
) -> Iterator[list[str]]:
    """Run each comparison of `executables` in `directory`, and yield its table row."""
    for name in options.datasets:
        if name == "sparkov":
            source = inputs.get_sparkov_source()
            description = "Sparkov"
        else:
            source = inputs.generate_numeric_source(directory, options.rows)
            description = f"{options.rows:,} synthetic rows"
        cells, demo_evidence_file = compare_rounds(executables, source, options.repeats, directory)
        yield [f"Round of 100 trees on {description}", *cells]

    evidence, statement_count = build_evidence(options.statements)
    large_evidence_file = directory / "large-evidence.zip"
    large_evidence_file.write_bytes(evidence)
    for description, evidence_file in [
        ("a demo's evidence", demo_evidence_file),
        (f"{statement_count:,} statements", large_evidence_file),
    ]:
        operations = [partial(verify_evidence, path, evidence_file) for path in executables]
        yield [f"Verify {description}", *compare_operations(operations, options.repeats)]


def main() -> None:
    """Compare this checkout with the one named on the command line, and print a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_checkout", type=Path, metavar="OTHER_CHECKOUT")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--rows", type=int, default=10**6, help="Rows of the synthetic data set.")
    parser.add_argument(
        "--statements", type=int, default=10_000, help="Statements in the large evidence file."
    )
    options = parser.parse_args()
    other_executable = options.other_checkout.resolve() / ".venv" / "bin" / "fedledger"
    if not other_executable.is_file():
        parser.error(f"{other_executable} does not exist. Run `make install` in OTHER_CHECKOUT.")
    if options.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {options.repeats}.")
    # An inherited PYTHONPATH could make both commands import the same checkout.
    os.environ.pop("PYTHONPATH", None)
    executables = [FEDLEDGER_EXECUTABLE, other_executable]
    with tempfile.TemporaryDirectory() as directory:
        print_table(TABLE_HEADER, iter_table_rows(executables, options, Path(directory)))


if __name__ == "__main__":
    main()
