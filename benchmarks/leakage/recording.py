"""Training rounds that record everything that one member, the attacker, receives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from fedledger_node.features.rows import Rows
from fedledger_node.federation import coarse_quantiles
from fedledger_node.federation.float_grid import count_rows
from fedledger_node.federation.seam import Alone, Candidates, Federation, Sensitivity, Summand
from fedledger_node.learning.family import Params, ignore_progress
from fedledger_node.learning.trees import boosting, forest
from fedledger_node.learning.trees.ensemble import Trees
from fedledger_node.learning.trees.growth import TreeBatch
from fedledger_node.learning.trees.growth_kernels import RATIO_BITS
from tests.support.banks import MemoryHub, run_banks

BANK_COUNT = 5


class SimulatedBanks:
    """A `Federation` for the pooled rows, which adds the noise that a member cannot subtract.

    It is several times cheaper than masked banks. It favours the attacker, since all weights are 1.
    """

    bank_count = BANK_COUNT

    def __init__(self, noise_multiplier: float, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._deviation = noise_multiplier
        self.noise = noise_multiplier * (BANK_COUNT / (BANK_COUNT - 1)) ** 0.5
        self.private_seed = int(self._rng.integers(1, 2**62))
        self.opened = np.empty(0)
        """The noisy totals of all candidates in the latest selection."""

    def sum(self, words: np.ndarray, sensitivity: Sensitivity) -> np.ndarray:
        return self._add_noise(words, sensitivity.low)

    def select(
        self, candidates: Candidates, summands: Sequence[Summand] = ()
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        scales = [candidates.numerator_sensitivity, *[candidates.denominator_sensitivity] * 2]
        self.opened = self._add_noise(candidates.values, np.array(scales)[:, None])
        winners, _ = Alone().select(replace(candidates, values=self.opened))
        return winners, [self.sum(*summand) for summand in summands]

    def _add_noise(self, values: np.ndarray, sensitivity: Any) -> np.ndarray:
        samples = self._rng.standard_normal(values.shape, np.float32)
        return values + np.rint(samples * np.float32(self._deviation * sensitivity)).astype(int)


class GridCounts(NamedTuple):
    """One sum of the search for bin edges, with the arguments of its `count_rows`."""

    series_count: int
    series_ids: np.ndarray
    starts: np.ndarray
    width: int
    counts: np.ndarray
    noise: float


@dataclass
class MemberView:
    """A `Federation` that records each total and winner, less the attacker's own part.

    Attributes:
        federation: The federation to record.
        subtracts_own_part: False if the program runs on pooled rows, which are all other banks'.
        opens_histograms: Whether to record every candidate, as the hub and a member together could.
            It requires `SimulatedBanks`.
        totals: The other banks' part of each plain sum, in order.
        grid_counts: The sums of the search for bin edges.
        batches: The finished trees.
    """

    federation: Any
    subtracts_own_part: bool = False
    opens_histograms: bool = False
    totals: list[np.ndarray] = field(default_factory=list)
    grid_counts: list[GridCounts] = field(default_factory=list)
    batches: list[RecordedBatch] = field(default_factory=list)
    selection_count: int = 0
    grid_query: tuple[Any, ...] = ()
    params: Any = None
    model: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.federation, name)

    def sum(self, words: np.ndarray, sensitivity: Sensitivity) -> np.ndarray:
        total = self.federation.sum(words, sensitivity)
        self.totals.append(total - words * self.subtracts_own_part)
        if self.grid_query:
            noise = self.params.blur * sensitivity.low
            self.grid_counts.append(GridCounts(*self.grid_query, self.totals[-1], noise))
            self.grid_query = ()
        return total

    def select(
        self, candidates: Candidates, summands: Sequence[Summand] = ()
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        winners, totals = self.federation.select(candidates, summands)
        own = candidates.values[np.arange(len(winners)), :, winners[:, 0]]
        self._winner_totals = iter(winners[:, 1:] - own * self.subtracts_own_part)
        self._opened = iter(self.federation.opened if self.opens_histograms else ())
        self._summand_totals = {
            id(total): total - values * self.subtracts_own_part
            for total, (values, _) in zip(totals, summands, strict=True)
        }
        self.selection_count += 1
        return winners, totals

    def read_group(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the next group's winner totals and, if they are opened, all its candidates."""
        return next(self._winner_totals), next(self._opened, None)

    def subtract_own_part(self, totals: Sequence[np.ndarray]) -> np.ndarray:
        """Return the other banks' part of `totals`, which the latest selection returned."""
        return np.array([self._summand_totals[id(total)] for total in totals])

    def create_batch(self, *arguments: Any) -> TreeBatch:
        """Return the `TreeBatch` that the attacker's program uses."""
        return RecordedBatch(self, *arguments)


class NodeRecord(NamedTuple):
    """The candidates that were opened in one node. Sums are in units of one row's gradient."""

    node: int
    splits: np.ndarray
    """Each candidate's feature, and the first bin that goes right."""
    sums: np.ndarray
    """The gradients and then the hessians, of shape (2, left and right, candidates)."""
    noise_variance: float = 1.0


class RecordedBatch(TreeBatch):
    """A `TreeBatch` that assigns the totals in `view` to its nodes. Features must be numeric."""

    def __init__(self, view: MemberView, space: Any, splits: Any, sample: Any, *arguments: Any):
        super().__init__(space, splits, sample, *arguments)
        self.view = view
        self.bins = space.bins
        self.splits = np.array([splits.feature, splits.high])
        self.unit = arguments[0].max_row_gradient
        self.records: list[NodeRecord] = []

    def set_root_totals(self, *totals: np.ndarray) -> None:
        self.root_exchange = self.view.selection_count - 1
        self.root_totals = self.view.subtract_own_part(totals) / self.unit
        super().set_root_totals(*totals)

    def split_nodes(self, winners: np.ndarray) -> None:
        for group, node in enumerate(self._open_nodes):
            totals, opened = self.view.read_group()
            order = self._feature_orders[group]
            starts = self._feature_starts
            if opened is None:
                ends = np.cumsum(starts[order + 1] - starts[order])
                index = ends.searchsorted(winners[group, 0], "right")
                indices = [starts[order[index] + 1] - ends[index] + winners[group, 0]]
                opened = totals[:, None]
            else:
                indices = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in order])
            numerators = opened[0] / 2**RATIO_BITS
            ratio = self.nodes["gradient"][node] / self.nodes["hessian"][node]
            sums = np.array([ratio * opened[1:] + [numerators, -numerators], opened[1:]])
            splits = self.splits[:, indices[: len(numerators)]]
            self.records.append(NodeRecord(node, splits, sums / self.unit))
        super().split_nodes(winners)

    def finish(self, *totals: np.ndarray) -> list[np.ndarray]:
        self.leaf_exchange = self.view.selection_count - 1
        self.leaf_totals = self.view.subtract_own_part(totals) / self.unit
        trees = super().finish(*totals)
        self.final_nodes = self.nodes.copy()
        self.view.batches.append(self)
        self._nodes = self._sample = self._left_sums = None  # They are most of the memory.
        return trees


_current_view: ContextVar[MemberView | None] = ContextVar("view", default=None)


def _create_batch(*arguments: Any) -> TreeBatch:
    view = _current_view.get()
    return view.create_batch(*arguments) if view else TreeBatch(*arguments)


def _count_grid_rows(sorted_values: list[np.ndarray], *query: Any) -> np.ndarray:
    counts = count_rows(sorted_values, *query)
    if (view := _current_view.get()) and len(counts):
        view.grid_query = len(sorted_values), *query
    return counts


@contextmanager
def _instrument_program() -> Iterator[None]:
    """Let the attacker's thread see which cell or node each total belongs to, which is public."""
    with (
        patch.object(boosting, "TreeBatch", _create_batch),
        patch.object(forest, "TreeBatch", _create_batch),
        patch.object(coarse_quantiles, "count_rows", _count_grid_rows),
    ):
        yield


def _fit_model(rows: Rows, params: Params, federation: Federation) -> Trees:
    is_boosting = isinstance(params, boosting.BoostingParams)
    fit: Callable[..., Trees] = boosting.fit_boosted_trees if is_boosting else forest.fit_forest
    return fit(rows, params, federation, ignore_progress)


def _record_model(rows: Rows, params: Params, view: MemberView) -> MemberView:
    view.params = params
    with _current_view.set(view):
        view.model = _fit_model(rows, params, view)
    return view


def run_simulated_round(
    rows: Rows, params: Params, seed: int, create_view: Callable[..., MemberView] = MemberView
) -> MemberView:
    """Train on the pooled `rows` with noise from `seed`, and return the attacker's view."""
    with _instrument_program():
        return _record_model(rows, params, create_view(SimulatedBanks(params.blur, seed)))


def run_masked_round(
    bank_rows: list[Rows],
    params: Params,
    seed: int,
    bank_weights: list[float],
    hub: MemoryHub | None = None,
) -> MemberView:
    """Train with real secure aggregation, and return the view of the first bank.

    That bank adds no noise and has the weight 1, which stands for subtracting both afterwards.
    """

    def run_bank(rows: Rows, federation: Any) -> Any:
        if rows is not bank_rows[0]:
            return _fit_model(rows, params, federation)
        federation._noise_share.deviation = 0
        return _record_model(rows, params, MemberView(federation, subtracts_own_part=True))

    with _instrument_program():
        weights = [1.0, *bank_weights[1:]]
        return run_banks(run_bank, bank_rows, params.blur, seed, hub, bank_weights=weights)[0]
