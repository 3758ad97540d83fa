"""Measure the joint evaluation's bias, coverage and membership leakage on simulated scores.

    python -m benchmarks.joint_evaluation

Each run has its own seed for the rows, the noise and the banks' secret weights.
"""

import numpy as np

from tests.support.joint_evaluation import (
    Holdout,
    compute_exact_gain,
    measure_informed_membership,
    measure_reference_membership,
    run_joint_evaluation,
    simulate_holdout,
)

RUN_COUNT = 100
CASES = {
    "5 equal banks, 300 frauds": [(60, 0.5)] * 5,
    "3 equal banks, 300 frauds": [(100, 0.5)] * 3,
    "5 unequal banks, 300 frauds": [(150, 0.38), (80, 0.5), (40, 0.6), (20, 0.8), (10, 1.0)],
    "5 unequal banks, 3,000 frauds": [(1500, 0.38), (800, 0.5), (400, 0.6), (200, 0.8), (100, 1.0)],
    "5 equal banks, 100 frauds": [(20, 0.5)] * 5,
}
"""Each bank's number of frauds, and the error of its own model."""


def measure_case(banks: list[tuple[int, float]]) -> str:
    """Return the table cells for `RUN_COUNT` evaluations by `banks`."""
    results = []
    for seed in range(RUN_COUNT):
        rng = np.random.default_rng(seed)
        holdouts = [simulate_holdout(rng, *bank) for bank in banks]
        if gain := run_joint_evaluation(holdouts, rng)[0].gain:
            pooled = Holdout(*map(np.concatenate, zip(*holdouts, strict=True)))
            estimate = gain.average_precision
            exact_gains = compute_exact_gain(holdouts), compute_exact_gain([pooled])
            results.append([estimate.value, estimate.low, estimate.high, *exact_gains])
    if not results:
        return "0 | | | | |"
    value, low, high, exact, pooled_gain = np.array(results).T
    covered, pooled_covered = (((low <= x) & (x <= high)).sum() for x in (exact, pooled_gain))
    return (
        f"{len(results)} | {exact.mean():+.3f} | {(value - exact).mean():+.4f} | "
        f"±{(high - low).mean() / 2:.3f} | {covered} | {pooled_covered}"
    )


def main() -> None:
    """Print the table of intervals, and the results of both membership attacks."""
    print("| Case | Runs with a gain | Exact gain | Bias | Interval | Covered | Pooled covered |")
    print("|---|---|---|---|---|---|---|")
    for name, banks in CASES.items():
        print(f"| {name} | {measure_case(banks)} |", flush=True)

    rng = np.random.default_rng(0)
    informed = np.array(
        [
            measure_informed_membership([simulate_holdout(rng, 60) for _ in range(5)], 360)
            for _ in range(5)
        ]
    )
    print("\nMembership AUC with 300 frauds at 5 banks:")
    for name, aucs in (("fraud", informed[:, :60]), ("legitimate row", informed[:, 60:])):
        print(f"A {name}, knowing all other rows: mean {aucs.mean():.3f}, most {aucs.max():.3f}")
    reference = measure_reference_membership(rng, [60] * 5, 300)
    print(f"A fraud, knowing the distribution, without noise: {reference:.3f}")


if __name__ == "__main__":
    main()
