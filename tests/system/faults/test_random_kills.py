import pytest

from tests.system.faults.random_kills import (
    KILL_TARGETS,
    KillReport,
    check_invariants,
    run_with_kills,
)

pytestmark = pytest.mark.slow


def test_rounds_survive_random_kills_and_checks_detect_injected_violations(harness):
    report = run_with_kills(harness, round_count=10, seed=0, round_timeout=180)

    assert report.violations == []
    assert [result.failure_cause for result in report.rounds] == [None] * 10
    assert {result.target for result in report.rounds} == set(KILL_TARGETS)
    assert report.checked_counts["acknowledged transactions"] > 10
    assert report.checked_counts["artifacts"] > 10

    with (harness.directory / "bank-1.log").open("a") as log:
        print(f"Signed Push in 0x{'1' * 64}", file=log)
    harness.taps["bank-1"].vectors[1, 1].append(b"another hash")
    harness.taps["bank-1"].stored.add("2" * 64)
    second_report = KillReport()
    check_invariants(harness, second_report)
    expected_fragments = ("transaction 0x111", "bank-1 sent two vectors", "artifact 222")
    for fragment, violation in zip(expected_fragments, second_report.violations, strict=True):
        assert fragment in violation
