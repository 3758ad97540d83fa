"""Run rounds with a `kill -9` and a restart of the chain, the hub or a node in each.

    python -m benchmarks.faults [--rounds 200] [--seed 1] [--dir DIR]

The exit status is 1 if an invariant is violated, or if fewer than 95% of the rounds finish.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.system.faults.harness import FaultHarness
from tests.system.faults.random_kills import KILL_TARGETS, KillReport, RoundResult, run_with_kills

MIN_FINISHED_FRACTION = 0.95


def print_progress(result: RoundResult) -> None:
    """Print one round's `result` to standard error."""
    outcome = result.failure_cause or "published"
    print(
        f"round {result.round_id}: {result.target} killed {result.phase}; {outcome}",
        file=sys.stderr,
    )


def print_report(report: KillReport) -> None:
    """Print the round counts by target and by phase, and the results of the checks."""
    round_counts: Counter[str] = Counter()
    finished_counts: Counter[str] = Counter()
    for result in report.rounds:
        for group in (result.target, result.phase):
            round_counts[group] += 1
            finished_counts[group] += result.failure_cause is None
    print("| Killed | Rounds | Finished |\n|---|---|---|")
    for group in sorted(round_counts, key=lambda group: (group not in KILL_TARGETS, group)):
        print(f"| {group} | {round_counts[group]} | {finished_counts[group]} |")
    print(f"\n{report.finished_fraction:.1%} of {len(report.rounds)} rounds finished.")
    counts = (f"{count:,} {item_type}" for item_type, count in report.checked_counts.items())
    print("Checked:", ", ".join(counts))
    print(*report.violations or ["No invariant was violated."], sep="\n")


def main() -> None:
    """Run the benchmark with the command line's options."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--dir", type=Path, help="A new directory that keeps the files and logs.")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        FaultHarness(options.dir or Path(temporary_directory)) as harness,
    ):
        harness.start_consortium()
        report = run_with_kills(harness, options.rounds, options.seed, on_result=print_progress)
    print_report(report)
    sys.exit(bool(report.violations) or report.finished_fraction < MIN_FINISHED_FRACTION)


if __name__ == "__main__":
    main()
