"""What a member infers about a bank from the rounds with and without it, in either order."""

from typing import NamedTuple

import numpy as np

from benchmarks.leakage.hub import RecordingHub
from benchmarks.leakage.membership import CONTROL, Auc, find_best_auc, stack_runs
from benchmarks.leakage.recording import BANK_COUNT, MemberView, run_masked_round
from benchmarks.leakage.statistics import REFERENCE_PREFIX, Statistics, compute_member_statistics
from fedledger_node.features.rows import Rows
from fedledger_node.federation.keys import derive_bank_weight
from fedledger_node.federation.quantiles import FINE_COUNT
from fedledger_node.learning.family import Params
from tests.support.rows import take_rows

JOINING_BANK = BANK_COUNT - 1


class RosterRound(NamedTuple):
    """The results of one round with real masks and weights."""

    statistics: Statistics
    fraud_counts: np.ndarray
    """The other banks' fraud count, estimated from the totals and from the model file."""
    hub_features: np.ndarray


def run_weighted_round(
    rows: Rows,
    params: Params,
    owners: np.ndarray,
    bank_count: int,
    seed: int,
    hub: RecordingHub | None = None,
) -> MemberView:
    """Train on the rows of the first `bank_count` banks, with the weights of that roster."""
    bank_rows = [take_rows(rows, owners == bank) for bank in range(bank_count)]
    weights = [
        derive_bank_weight(f"{seed} {bank}".encode(), bytes(bank_count))
        for bank in range(bank_count)
    ]
    round_seed = (params.seed * 1000 + seed) * BANK_COUNT + bank_count
    return run_masked_round(bank_rows, params, round_seed, weights, hub)


def run_roster_round(
    rows: Rows, params: Params, owners: np.ndarray, bank_count: int, seed: int
) -> RosterRound:
    """Call `run_weighted_round`, and summarize the attacker's view and the hub's."""
    hub = RecordingHub(bank_count)
    view = run_weighted_round(rows, params, owners, bank_count, seed, hub)
    return RosterRound(
        compute_member_statistics(view, rows),
        estimate_fraud_counts(view, np.count_nonzero(owners[rows.labels] == 0)),
        hub.get_features(),
    )


def estimate_fraud_counts(view: MemberView, own_count: int) -> np.ndarray:
    """Return the other banks' weighted fraud count, from the totals and from a boosted model.

    In the model, the first tree's root covers the rows' hessians at the prior, which add up to
    `frauds * (1 - fraud rate)`. The fraud rate is taken as known.
    """
    row_count, fraud_count = view.totals[0][:2] / FINE_COUNT.low
    return np.array([fraud_count, view.model.cover[0] / (1 - fraud_count / row_count) - own_count])


def measure_attribution(
    before: list[RosterRound], after: list[RosterRound], owners: np.ndarray
) -> tuple[Auc, Auc]:
    """Return the AUC of the joining bank's frauds against other banks' and against controls."""
    old, new = (stack_runs([run.statistics for run in runs]) for runs in (before, after))
    names = [name for name in new if not name.startswith(REFERENCE_PREFIX)]
    statistics = {name: new[name] - old[name] for name in names}
    statistics |= {f"{name}, after": new[name] for name in names}
    is_joining = owners == JOINING_BANK
    return (
        find_best_auc(statistics, is_joining, (owners > 0) & ~is_joining),
        find_best_auc(statistics, is_joining, owners == CONTROL),
    )


def compute_count_errors(
    before: list[RosterRound], after: list[RosterRound], owners: np.ndarray
) -> np.ndarray:
    """Return the relative error of each estimate of the joining bank's fraud count."""
    old, new = (np.array([run.fraud_counts for run in runs]) for runs in (before, after))
    return np.abs((new - old) / (owners == JOINING_BANK).sum(axis=1, keepdims=True) - 1)
