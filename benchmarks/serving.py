"""Send payments to a node while votes, amendments, registrations and restarts change its models.

    python -m benchmarks.serving [--steps 100] [--seed 1] [--senders 2] [--pause 0] [--dir DIR]

After each step, the served versions are compared with a reference model. The exit status is 1 if
they differ, or if a payment is refused.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.system.serving.on_processes import run_random_steps


def main() -> None:
    """Run the benchmark with the command line's options."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--senders", type=int, default=2, help="Concurrent connections.")
    parser.add_argument(
        "--pause", type=float, default=0, help="Seconds between a sender's requests."
    )
    parser.add_argument("--dir", type=Path, help="A new directory that keeps the files and logs.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.dir or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        report = run_random_steps(
            directory,
            options.steps,
            options.seed,
            sender_count=options.senders,
            pause=options.pause,
        )
    print("| Step | Count |\n|---|---|")
    for name, count in sorted(report.step_counts.items()):
        print(f"| {name} | {count} |")
    failures = report.outcome_counts.copy()
    answered_count = failures.pop("answered", 0)
    unreachable_count = failures.pop("node down", 0)
    print(f"\n{answered_count:,} payments were answered, by {len(report.versions)} versions.")
    print(f"{unreachable_count:,} connections failed while the node was killed and restarted.")
    print(f"{failures.total():,} payments were refused.", *failures, sep="\n")
    sys.exit(bool(failures) or not answered_count)


if __name__ == "__main__":
    main()
