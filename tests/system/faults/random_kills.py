"""Rounds with one process killed at a random time in each, and the invariants that must hold."""

import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from fedledger_node.rounds.retry_policy import OPEN_STATUSES
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import FedledgerError, UnavailableError
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.statements import kinds
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS, wait_until
from tests.system.faults.harness import BANKS, ROSTER

KILL_TARGETS = ("chain", "hub", *BANKS)

_UNIQUE_STATEMENTS = (kinds.ProposeRound, kinds.Join, kinds.Push, kinds.Decline, kinds.Acknowledge)
_ACKNOWLEDGEMENT_PATTERN = re.compile(r"Signed [\w, ]+ in (0x[0-9a-f]{64})")
_CALIBRATION_INTERVAL_ROUNDS = 25
_DEADLINE_GRACE_SECONDS = 10


@dataclass
class RoundResult:
    """One round, and the process that was killed in it."""

    round_id: int
    target: str
    phase: str
    """The round's phase at the time of the kill, as the taps recorded it."""
    failure_cause: str | None
    """Why the round published no version, or None if it did."""


@dataclass
class KillReport:
    """The results of a series of rounds, and of the checks that followed it."""

    rounds: list[RoundResult] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)
    """A message for each violation of an invariant."""
    checked_counts: Counter = field(default_factory=Counter)
    """The number of items that were checked, by type."""

    @property
    def finished_fraction(self):
        return sum(result.failure_cause is None for result in self.rounds) / len(self.rounds)


def run_with_kills(harness, round_count, seed, *, round_timeout=60, on_result=lambda result: None):
    """Run rounds, kill and restart one process in each, and then check the invariants.

    Args:
        harness: A started `FaultHarness`.
        round_count: The number of rounds with a kill.
        seed: Selects each round's target and proposer, and the time of the kill as a fraction of
            the duration of a round without one.
        round_timeout: The seconds from a round's proposal to its deadline.
        on_result: Called with the `RoundResult` of each round.

    Returns:
        A `KillReport`.
    """
    rng = random.Random(seed)
    report = KillReport()
    deadlines = {"seconds": round_timeout, "join_seconds": round_timeout}
    for index in range(round_count):
        if index % _CALIBRATION_INTERVAL_ROUNDS == 0:
            round_duration = _measure_round_duration(harness, round_count + index, deadlines)
        target = rng.choice(KILL_TARGETS)
        proposer = rng.choice(ROSTER)
        request = deadlines | {"proposer": proposer, "parameters": {"trees": 10, "seed": index}}
        round_id = len(harness.ledger.sync().rounds) + 1
        with ThreadPoolExecutor(1) as pool:
            proposal = pool.submit(harness.propose_round, **request)
            time.sleep(rng.uniform(0, 1.1 * round_duration))
            harness.kill(target)
            phase = _get_phase(harness, round_id, target)
            harness.restart(target)
        try:
            proposal.result()
        except UnavailableError:
            # As an operator would, propose again only if the first proposal was not recorded.
            if round_id not in harness.ledger.sync().rounds:
                harness.propose_round(**request)
        failure_cause = _wait_for_round_end(harness, round_id, report)
        report.rounds.append(RoundResult(round_id, target, phase, failure_cause))
        on_result(report.rounds[-1])
    check_invariants(harness, report)
    return report


def check_invariants(harness, report):
    """Compare a new client's view of the chain with the logs and the taps, and fill `report`."""
    # The logs are read first, since the nodes can still submit transactions.
    logs = "".join(map(harness.read_log, BANKS))
    harness.ledger.sync()  # This client has seen every restart, and raises if history was lost.
    with Ledger(harness.banks.consortium) as ledger:
        state = ledger.sync()
    _check_ledger(state, logs, report)
    _check_taps(harness, report)
    _check_stored_files(harness, list(state.versions.values()), report)


def _check_ledger(state, logs, report):
    acknowledged = set(_ACKNOWLEDGEMENT_PATTERN.findall(logs))
    for transaction in acknowledged - {record.transaction for record in state.records}:
        report.violations.append(f"The acknowledged transaction {transaction} is lost.")
    report.checked_counts["acknowledged transactions"] = len(acknowledged)

    statement_counts = Counter(
        (record.signed.payload.signer, repr(record.statement))
        for record in state.records
        if isinstance(record.statement, _UNIQUE_STATEMENTS)
    )
    for statement, count in statement_counts.items():
        if count > 1:
            report.violations.append(f"{statement} was recorded {count} times.")
    plans = (state.get_round(version.round).plan for version in state.versions.values())
    for plan, count in Counter(plans).items():
        if count > 1:
            report.violations.append(f"{plan} was published {count} times.")


def _check_taps(harness, report):
    for name, tap in harness.taps.items():
        for round_id, step in tap.find_reused_masks():
            report.violations.append(f"{name} sent two vectors in round {round_id}, step {step}.")
        for digest in tap.lost:
            report.violations.append(f"The hub lost {digest}, which {name} had stored.")
        report.checked_counts["vectors"] += len(tap.vectors)
        resent_count = sum(len(hashes) > 1 for hashes in tap.vectors.values())
        report.checked_counts["vectors sent again"] += resent_count


def _check_stored_files(harness, versions, report):
    deadline = time.time() + DEFAULT_TIMEOUT_SECONDS
    for version in versions:
        for name, client in harness.clients.items():
            if not _has_intact_copy(client.models, version, deadline):
                report.violations.append(f"{name} does not hold version {version.number}.")

    uploaded_digests = set().union(*(tap.stored for tap in harness.taps.values()))
    with harness.create_hub_client(1) as hub:
        for digest in uploaded_digests | {version.digest for version in versions}:
            try:
                hub.pull(digest)
                report.checked_counts["artifacts"] += 1
            except FedledgerError as error:
                report.violations.append(f"The artifact {digest} is lost: {error}")

    totals_directory = harness.directory / "hub" / "totals"
    if not _is_true_by(deadline, lambda: not any(totals_directory.iterdir())):
        report.violations.append("The hub still stores the totals of a round that has ended.")


def _has_intact_copy(models, version, deadline):
    return (
        _is_true_by(deadline, lambda: models.version(version.model, version.number).held)
        and compute_sha256(models.download(version.model, version.number)) == version.digest
    )


def _measure_round_duration(harness, seed, deadlines):
    """Time the second of two rounds without a kill, since a process's first round is slower."""
    for index in range(2):
        start_time = time.monotonic()
        parameters = {"trees": 10, "seed": 2 * seed + index}
        round_id = harness.propose_round(parameters=parameters, **deadlines)
        harness.clients["bank-1"].rounds.follow(round_id)
    return time.monotonic() - start_time


def _get_phase(harness, round_id, target):
    if not all(harness.taps[name].count_steps(round_id) for name in ROSTER):
        return "before the sums"
    with suppress(UnavailableError):
        if target != "chain" and harness.ledger.sync().get_round(round_id).version:
            return "after publication"
    return "from the first sum on"


def _wait_for_round_end(harness, round_id, report):
    """Return why the round failed, or None if it published a version."""
    ledger = harness.ledger
    deadline = ledger.sync().get_round(round_id).deadline + _DEADLINE_GRACE_SECONDS
    ledger.wait(
        lambda state: state.get_round(round_id).get_status(ledger.get_time()) not in OPEN_STATUSES,
        deadline - time.time(),
    )

    def fetch_round_infos():
        return [harness.clients[name].rounds.get(round_id) for name in ROSTER]

    def has_ended_on_all_nodes():
        return round_id not in harness.list_journal_ids() and all(
            info.version or info.cause for info in fetch_round_infos()
        )

    if not _is_true_by(deadline, has_ended_on_all_nodes):
        report.violations.append(f"A node still holds round {round_id} after its deadline.")
    if ledger.state.get_round(round_id).version:
        return None
    causes = (f"{info.cause} {info.error or ''}" for info in fetch_round_infos())
    return " ".join(dict.fromkeys(causes))


def _is_true_by(deadline, condition):
    """Return whether `condition` becomes true by the Unix time `deadline`."""
    try:
        wait_until(condition, deadline - time.time())
    except AssertionError:
        return False
    return True
