"""Measure what the messages of a tree round reveal about the frauds in ULB.

    FEDLEDGER_DATA=DIRECTORY python -m benchmarks.leakage [SECTION...]

Every figure compares trained frauds with frauds that no bank holds, and is a lower bound on what
can be learned. The section `default` uses all distinct rows. The others keep every fraud and a
twentieth of the legitimate rows. `default`, `hub` and `roster` run real masks and weights, and the
others add the banks' noise to pooled sums.

ULB's rows come from Worldline and the ULB Machine Learning Group.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice

import numpy as np
import polars as pl

from benchmarks.inputs import get_public_data_path
from benchmarks.leakage.hub import measure_hub_membership, predict_held_out
from benchmarks.leakage.membership import (
    CONTROL,
    FOLD_COUNT,
    attack_xgboost,
    iter_owners,
    measure_membership,
    run_folds,
)
from benchmarks.leakage.reconstruction import MIN_MATCHED_FEATURES, measure_reconstruction
from benchmarks.leakage.recording import BANK_COUNT, MemberView, run_simulated_round
from benchmarks.leakage.roster import (
    RosterRound,
    compute_count_errors,
    measure_attribution,
    run_roster_round,
    run_weighted_round,
)
from benchmarks.leakage.statistics import Statistics, compute_member_statistics
from benchmarks.leakage.steering import measure_steering
from benchmarks.running import print_table
from fedledger_node.features.rows import Feature, Rows
from fedledger_node.learning.family import Params
from fedledger_node.learning.trees.boosting import BoostingParams
from fedledger_node.learning.trees.forest import ForestParams, TreeParams
from fedledger_registry.replay.policy import DEFAULT_MAX_ROUNDS_ON_SAME_ROWS
from tests.support.rows import take_rows

REPETITION_COUNT = 3
HUB_REPETITION_COUNT = 8
ROSTER_REPETITION_COUNT = 5
SAMPLED_FRACTION = 0.05
MEMBER_HEADER = ["case", "plain AUC", "with reference models", "rebuilt", "controls rebuilt"]

PLANS = {
    "500 trees of depth 10": BoostingParams(trees=500, depth=10, learning_rate=0.05),
    "1,000 trees of depth 12": BoostingParams(trees=1000, depth=12, learning_rate=0.03, cells=32),
    "forest, one feature for each node": ForestParams(feature_share=0.02, bins=127),
    "decision tree": TreeParams(depth=12, bins=127),
}
"""Large plans within the default bounds. Smaller ones revealed no more."""

MIXED_PLANS = [BoostingParams(), ForestParams(), PLANS["500 trees of depth 10"]]

type RunRound = Callable[[np.ndarray, int], list[MemberView]]
"""Maps each row's owner and a seed to the attacker's views of some rounds on those rows."""


@cache
def load_rows(legitimate_fraction: float = SAMPLED_FRACTION) -> Rows:
    """Return ULB's distinct frauds, and about `legitimate_fraction` of its other distinct rows."""
    table = pl.read_parquet(get_public_data_path("ulb.parquet")).drop("Time")
    table = table.unique(maintain_order=True)
    labels = table.drop_in_place("Class").to_numpy() > 0
    rows = Rows(tuple(map(Feature, table.columns)), table.to_numpy().T.astype(np.float32), labels)
    is_sampled = np.random.default_rng(0).random(len(labels)) < legitimate_fraction
    return take_rows(rows, labels | is_sampled)


def measure_member(
    name: str, rows: Rows, run_rounds: RunRound, reconstruction_count: int = 1
) -> Iterator[list[object]]:
    """Yield a table row for the member's attacks on the first round, the first two, and so on.

    Reconstruction runs on the first `reconstruction_count` runs only, and pools the estimates from
    the separate rounds.
    """
    frauds = take_rows(rows, rows.labels)
    matches = []

    def attack(owners: np.ndarray, index: int) -> list[Statistics]:
        views = run_rounds(owners, index)
        if index < reconstruction_count:
            own_rows = take_rows(rows, owners == 0)
            matches.append([measure_reconstruction(view, own_rows, frauds) for view in views])
        return [compute_member_statistics(view, rows) for view in views]

    runs, owners = run_folds(attack, rows, REPETITION_COUNT)
    round_count = len(runs[0])
    for count in range(1, round_count + 1):
        sums = [{key: sum(each[key] for each in run[:count]) for key in run[0]} for run in runs]
        is_rebuilt = np.array(matches)[:, :count].max(axis=1) >= MIN_MATCHED_FEATURES
        groups = owners[:reconstruction_count] > 0, owners[:reconstruction_count] == CONTROL
        yield [
            f"{name}, {count} of {round_count} rounds" if round_count > 1 else name,
            *measure_membership(sums, owners, owners > 0),
            *(f"{is_rebuilt[group].sum()} of {group.sum()}" for group in groups),
        ]


def simulate_rounds(plans: list[Params], opens_histograms: bool = False) -> RunRound:
    """Return a function that runs each of `plans` on the sampled rows, with different seeds."""

    def run_rounds(owners: np.ndarray, run_index: int) -> list[MemberView]:
        rows = take_rows(load_rows(), owners != CONTROL)
        create_view = partial(MemberView, opens_histograms=opens_histograms)
        return [
            run_simulated_round(
                rows, params.model_copy(update={"seed": i}), run_index * 1000 + i, create_view
            )
            for i, params in enumerate(plans)
        ]

    return run_rounds


def measure_xgboost(name: str, rows: Rows, **settings: float) -> list[object]:
    """Return a table row for the same membership attacks on pooled XGBoost's model file."""
    runs, owners = run_folds(
        lambda owners, _: attack_xgboost(rows, owners, **settings), rows, REPETITION_COUNT
    )
    return [name, *measure_membership(runs, owners, owners > 0), "", ""]


def iter_default_rows() -> Iterator[list[object]]:
    """Measure default rounds on all rows, up to one more than the default agreement allows."""
    rows = load_rows(1)
    plans = [BoostingParams(seed=seed) for seed in range(DEFAULT_MAX_ROUNDS_ON_SAME_ROWS + 1)]
    yield from measure_member(
        "default plan",
        rows,
        lambda owners, seed: [run_weighted_round(rows, p, owners, BANK_COUNT, seed) for p in plans],
        REPETITION_COUNT * FOLD_COUNT,
    )
    yield measure_xgboost("XGBoost's file", rows)


def iter_plan_rows() -> Iterator[list[object]]:
    """Measure one round of each of `PLANS`, and the rounds of `MIXED_PLANS` together."""
    yield measure_xgboost("XGBoost's file", load_rows())
    for name, params in PLANS.items():
        yield from measure_member(name, load_rows(), simulate_rounds([params]))
    yield from measure_member("mixed plans", load_rows(), simulate_rounds(MIXED_PLANS))


def iter_opened_rows() -> Iterator[list[object]]:
    """Measure opened histograms, against which the attacks must succeed."""
    for cells in (None, 127):
        run_rounds = simulate_rounds([BoostingParams(cells=cells)], opens_histograms=True)
        yield from measure_member(f"opened, cells={cells or 'default'}", load_rows(), run_rounds)


@cache
def run_rosters(bank_count: int, repetition_count: int) -> tuple[list[RosterRound], np.ndarray]:
    """Return `run_folds` for default rounds of the first `bank_count` banks."""
    rows = load_rows()
    return run_folds(
        lambda owners, seed: run_roster_round(rows, BoostingParams(), owners, bank_count, seed),
        rows,
        repetition_count,
    )


def iter_hub_rows() -> Iterator[list[object]]:
    """Measure membership and the pooled fraud count from the hub's view."""
    runs, owners = run_rosters(BANK_COUNT, HUB_REPETITION_COUNT)
    features = np.array([run.hub_features for run in runs])
    repetitions = np.arange(len(runs)) // FOLD_COUNT
    yield ["membership AUC", measure_hub_membership(features, owners != CONTROL, repetitions)]

    rows = load_rows()
    features, log_counts = [], []
    for seed, owners in enumerate(islice(iter_owners(len(rows.labels), 4), 16)):
        is_dropped = np.random.default_rng(seed + 100).random(len(owners)) > 0.2 ** (seed / 15)
        owners[rows.labels & is_dropped] = CONTROL
        run = run_roster_round(rows, BoostingParams(trees=30), owners, BANK_COUNT, seed)
        features.append(run.hub_features)
        log_counts.append(np.log(np.count_nonzero(owners[rows.labels] != CONTROL)))
    targets = np.array(log_counts)
    predictions = predict_held_out(np.array(features), targets, np.arange(len(targets)))
    low, high = np.exp([targets.min(), targets.max()])
    for name, estimates in (("its view", predictions), ("that range alone", 0)):
        error = np.median(np.abs(np.expm1(estimates + targets.mean() - targets)))
        yield [f"median error of {low:.0f} to {high:.0f} frauds, from {name}", f"{error:.0%}"]


def iter_roster_rows() -> Iterator[list[object]]:
    """Measure what the rounds with four and with five banks reveal about the fifth."""
    before, owners = run_rosters(BANK_COUNT - 1, ROSTER_REPETITION_COUNT)
    after = run_rosters(BANK_COUNT, HUB_REPETITION_COUNT)[0][: len(before)]
    against_banks, against_controls = measure_attribution(before, after, owners)
    yield ["attribution AUC against the other banks' frauds", against_banks]
    yield ["attribution AUC against untrained frauds", against_controls]
    errors = compute_count_errors(before, after, owners)
    for source, values in zip(("totals", "model files"), errors.T, strict=True):
        yield [
            f"fraud count from the {source}",
            f"median error {np.median(values):.0%}, "
            f"within 10% in {np.count_nonzero(values <= 0.1)} of {len(values)}",
        ]


def iter_steering_rows() -> Iterator[list[object]]:
    """Measure a member who lies about its own part of each selection."""
    yield ["membership AUC of 10 targets in each round", measure_steering(load_rows(), 12)]


SECTIONS = {
    "default": (MEMBER_HEADER, iter_default_rows),
    "plans": (MEMBER_HEADER, iter_plan_rows),
    "opened": (MEMBER_HEADER, iter_opened_rows),
    "hub": (["the hub", "result"], iter_hub_rows),
    "roster": (["a bank joins or leaves", "result"], iter_roster_rows),
    "steering": (["a member lies", "result"], iter_steering_rows),
}


def main() -> None:
    """Print a table for each section named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="by default, all")
    for name in parser.parse_args().sections or SECTIONS:
        header, iter_rows = SECTIONS[name]
        print_table(header, iter_rows())


if __name__ == "__main__":
    main()
