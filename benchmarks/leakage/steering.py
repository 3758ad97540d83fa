"""A member who lies about its own part of each sum, to isolate a known row in a leaf."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.leakage.membership import Auc, compute_auc
from benchmarks.leakage.recording import MemberView, RecordedBatch, run_simulated_round
from benchmarks.leakage.statistics import encode_rows
from fedledger_node.features.rows import Rows
from fedledger_node.federation.seam import Candidates, Summand
from fedledger_node.learning.trees.boosting import BoostingParams
from fedledger_node.learning.trees.growth_kernels import RATIO_BITS
from tests.support.rows import take_rows

TARGET_COUNT = 10

# In units of one row's gradient. The false hessian keeps nodes open and every step near zero, so
# that a fraud's gradient stays near 1. The false numerator exceeds any true one.
_FALSE_HESSIAN = 2**16
_FALSE_NUMERATOR = 2**11


@dataclass(kw_only=True)
class SteeringView(MemberView):
    """The view of a member that dedicates the boosted trees, in turn, to each of the `targets`.

    Attributes:
        targets: The frauds whose membership is to be inferred.
        own_frauds: Other frauds, from which the splits should separate a target.
    """

    targets: Rows
    own_frauds: Rows
    tree_count: int = 0

    def select(
        self, candidates: Candidates, summands: Sequence[Summand] = ()
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        false_hessian = _FALSE_HESSIAN * 4 * candidates.denominator_sensitivity
        false_summands = [
            (values + index % 2 * false_hessian, sensitivity)
            for index, (values, sensitivity) in enumerate(summands)
        ]
        return super().select(candidates, false_summands)

    def create_batch(self, *arguments: Any) -> RecordedBatch:
        self.tree_count += 1
        return _SteeredBatch(self, *arguments)

    def estimate_membership(self) -> np.ndarray:
        """Return, for each target, the mean number of frauds in its leaves."""
        counts = np.full(len(self.batches), np.nan)
        for index, batch in enumerate(self.batches):
            leaf = np.count_nonzero(batch.final_nodes["feature"][: batch.target_node] < 0)
            gradient, hessian = batch.leaf_totals[:, leaf]
            counts[index] = hessian - _FALSE_HESSIAN - gradient
        return counts.reshape(-1, len(self.targets.labels)).mean(axis=0)


class _SteeredBatch(RecordedBatch):
    def __init__(self, view: SteeringView, *arguments: Any) -> None:
        super().__init__(view, *arguments)
        target_index = (view.tree_count - 1) % len(view.targets.labels)
        features, highs = self.splits
        self._target_goes_right = (
            encode_rows(self.bins, view.targets)[target_index, features] >= highs
        )
        goes_right = encode_rows(self.bins, view.own_frauds)[:, features] >= highs
        self._follows_target = goes_right == self._target_goes_right
        self._weights = np.ones(len(goes_right))
        self.target_node = 0

    def build_candidates(self) -> np.ndarray:
        values = super().build_candidates()
        # A fraud that was separated keeps a little weight, which decides once none is left.
        self._choice = (self._weights @ self._follows_target).argmin()
        self._weights *= np.where(self._follows_target[:, self._choice], 1, 0.1)
        group = self._open_nodes.searchsorted(self.target_node)
        values[group, 1:] += _FALSE_HESSIAN * self.unit
        values[group, 0, self._choice] += _FALSE_NUMERATOR * self.unit << RATIO_BITS
        return values

    def split_nodes(self, winners: np.ndarray) -> None:
        super().split_nodes(winners)
        left = self.nodes["left"][self.target_node]
        self.target_node = left + self._target_goes_right[self._choice]


def measure_steering(rows: Rows, round_count: int) -> Auc:
    """Return the membership AUC over `round_count` default rounds, each with new targets.

    The liar knows a fifth of the frauds, which are left out, as are half of its targets.
    """
    scores = []
    is_member = np.arange(TARGET_COUNT) % 2 == 0
    for seed in range(round_count):
        frauds = np.random.default_rng(seed).permutation(np.flatnonzero(rows.labels))
        targets, own = frauds[:TARGET_COUNT], frauds[-len(frauds) // 5 :]
        is_trained = np.ones(len(rows.labels), bool)
        is_trained[own] = is_trained[targets[~is_member]] = False
        create_view = partial(
            SteeringView, targets=take_rows(rows, targets), own_frauds=take_rows(rows, own)
        )
        view = run_simulated_round(take_rows(rows, is_trained), BoostingParams(), seed, create_view)
        scores.append(view.estimate_membership())
    is_member = np.tile(is_member, (1, round_count))
    return compute_auc(np.reshape(scores, (1, -1)), is_member, ~is_member)
