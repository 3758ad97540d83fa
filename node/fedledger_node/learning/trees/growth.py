"""Level-wise tree growth, in which the banks learn each node's best split and no histogram.

For a node with the gradient `G` and the hessian `H`, a candidate split has the numerator
`G_left - (G / H) * H_left` and the denominators `H_left` and `H_right`. All three are sums over
rows, and the candidate's rank is proportional to its gain.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedledger_node.federation.seam import Candidates, Federation, Sensitivity, Summand
from fedledger_node.learning.trees.builder import NODE_DTYPE, Nodes
from fedledger_node.learning.trees.candidates import Splits, SplitSpace
from fedledger_node.learning.trees.growth_kernels import (
    GROWING_NODE_DTYPE,
    RATIO_BITS,
    SplitCriterion,
    apply_winners,
    encode_candidates,
    init_roots,
    order_features,
    partition_rows,
    set_leaf_values,
    sum_left_rows,
    sum_node_rows,
)
from fedledger_node.statistics.arrays import Int64Array, UInt8Array, UInt32Array
from fedledger_registry.errors import InvalidInputError, TooLargeError

MAX_DEPTH = 14

_OFFSET_SIGMAS = 5.0
"""The offset of a denominator is at least this many standard deviations of its noise."""


@dataclass(frozen=True)
class GradientSample:
    """The training rows of a batch of trees, concatenated. Growing reorders them in place."""

    codes: UInt8Array
    """The bin codes, of shape (rows, features)."""
    row_indices: UInt32Array
    """Indices into `codes`."""
    packed_gradients: Int64Array
    """`(gradient << 32) + hessian` for each of `row_indices`."""
    row_counts: list[int]
    """The number of rows of each tree."""


class TreeBatch:
    """Trees that grow together, one level for each selection, from the same candidate `splits`.

    Args:
        space: The space that `splits` come from.
        splits: The candidates.
        sample: This bank's rows and gradients for each tree.
        criterion: The settings for splits and leaves.
        feature_seed: The seed for sampling features at each node.
    """

    def __init__(
        self,
        space: SplitSpace,
        splits: Splits,
        sample: GradientSample,
        criterion: SplitCriterion,
        feature_seed: int = 0,
    ) -> None:
        self._space = space
        self._splits = np.array(splits)
        self._sample = sample
        self._criterion = criterion
        self._feature_seed = feature_seed
        self._feature_starts = splits.feature.searchsorted(np.arange(len(space.bins.kinds) + 1))
        split_counts = np.sort(np.diff(self._feature_starts))
        self._group_size = max(int(split_counts[-criterion.max_features :].sum()), 2)
        self._tree_count = len(sample.row_counts)
        capacity = self._tree_count * (2 ** (criterion.max_depth + 1) - 1)
        self._nodes = np.zeros(capacity, GROWING_NODE_DTYPE)
        self._level_start = 0
        self._level_end = self._tree_count
        self._open_nodes = np.empty(0, np.int64)
        self._left_sums = np.empty((0, 0), np.int64)
        self._feature_orders: Int64Array
        for node_field, values in (
            ("tree", np.arange(self._tree_count)),
            ("end", ends := np.cumsum(sample.row_counts)),
            ("start", ends - sample.row_counts),
        ):
            self._nodes[node_field][: self._tree_count] = values
        self._nodes["feature"] = -1

    @property
    def nodes(self) -> NDArray[Any]:
        """The nodes so far. Until `set_leaf_totals`, each `step` is a provisional estimate."""
        return self._nodes[: self._level_end]

    @property
    def open_count(self) -> int:
        """The number of nodes that the next selection may split."""
        return len(self._open_nodes)

    def sum_leaves(self) -> list[Summand]:
        """Return this bank's gradients and hessians in the current leaves, at first the roots."""
        return to_summands(
            sum_node_rows(self.nodes, self._sample.packed_gradients), self._criterion
        )

    def set_root_totals(self, gradients: Int64Array, hessians: Int64Array) -> None:
        """Open the roots, given the totals of the first `sum_leaves`."""
        self._open_nodes = init_roots(self.nodes, gradients, hessians, self._criterion)

    def build_candidates(self) -> Int64Array:
        """Return this bank's `Candidates.values`, with one group for each open node."""
        sample = self._sample
        self._left_sums = sum_left_rows(
            self._nodes[self._level_start : self._level_end],
            self._left_sums,
            self._splits,
            self._space.bins.offsets,
            sample.codes,
            sample.row_indices,
            sample.packed_gradients,
        )
        self._feature_orders = order_features(
            self._open_nodes,
            len(self._space.bins.kinds),
            self._criterion.max_features < len(self._space.bins.kinds),
            self._feature_seed,
        )
        return encode_candidates(
            self._nodes,
            self._open_nodes,
            self._level_start,
            self._left_sums,
            self._feature_orders,
            self._feature_starts,
            self._group_size,
        )

    def split_nodes(self, winners: Int64Array) -> None:
        """Split the open nodes by their `winners`, and open the children that may split again."""
        level = self._nodes[self._level_start : self._level_end]
        node_count, self._open_nodes = apply_winners(
            self._nodes,
            self._open_nodes,
            self._level_start,
            self._level_end,
            winners,
            self._splits,
            self._feature_orders,
            self._feature_starts,
            self._criterion,
        )
        sample = self._sample
        partition_rows(
            self._nodes, level, sample.codes, sample.row_indices, sample.packed_gradients
        )
        self._level_start, self._level_end = self._level_end, node_count

    def finish(self, gradients: Int64Array, hessians: Int64Array) -> list[Nodes]:
        """Return each tree, with parents before their children, given its leaves' totals."""
        grown = self.nodes
        set_leaf_values(grown, gradients, hessians, self._criterion)
        nodes = np.zeros(len(grown), NODE_DTYPE)
        for name in ("feature", "left", "step", "hessian"):
            nodes[name] = grown[name]
        nodes["goes_left"] = self._space.get_left_bins(
            Splits(grown["feature"], grown["low"], grown["high"])
        )
        if self._tree_count == 1:
            return [nodes]
        indices_by_tree = [np.flatnonzero(grown["tree"] == i) for i in range(self._tree_count)]
        for indices in indices_by_tree:
            nodes["left"][indices] = np.searchsorted(indices, nodes["left"][indices])
        return [nodes[indices] for indices in indices_by_tree]


def advance_batches(
    batches: Sequence[TreeBatch],
    summands: Sequence[Summand],
    criterion: SplitCriterion,
    federation: Federation,
) -> list[Int64Array]:
    """Grow one level of each of the `batches` and add the `summands`, in one round trip.

    Returns:
        The total of each summand.
    """
    batches = [batch for batch in batches if batch.open_count]
    values = [batch.build_candidates() for batch in batches] or [np.empty((0, 3, 2), np.int64)]
    hessian_noise = criterion.noise * criterion.max_row_hessian
    candidates = Candidates(
        np.concatenate(values) if len(values) > 1 else values[0],
        criterion.max_row_gradient << RATIO_BITS,
        criterion.max_row_hessian,
        math.ceil(max(criterion.offset, _OFFSET_SIGMAS * hessian_noise)),
    )
    winners, totals = federation.select(candidates, summands)
    start = 0
    for batch in batches:
        batch.split_nodes(winners[start : (start := start + batch.open_count)])
    return totals


def grow_batch(batch: TreeBatch, criterion: SplitCriterion, federation: Federation) -> list[Nodes]:
    """Grow `batch` to the end, with one round trip for the roots, each level and the leaves."""
    batch.set_root_totals(*advance_batches([], batch.sum_leaves(), criterion, federation))
    while batch.open_count:
        advance_batches([batch], [], criterion, federation)
    # The winners' totals are unchecked, and the noise that made them win would bias the leaves.
    return batch.finish(*advance_batches([], batch.sum_leaves(), criterion, federation))


def to_summands(packed_totals: Int64Array, criterion: SplitCriterion) -> list[Summand]:
    """Unpack sums of `(gradient << 32) + hessian` into a summand for each of the two."""
    return [
        ((packed_totals + 2**31) >> 32, Sensitivity(criterion.max_row_gradient)),
        (packed_totals.astype(np.int32).astype(np.int64), Sensitivity(criterion.max_row_hessian)),
    ]


def compute_gradient_scale(row_count: int, fraud_count: int, fraud_weight: float) -> int:
    """Return the largest power-of-two scale at which the rows' sum and the noise fit in 32 bits.

    Raises:
        TooLargeError: If that scale would be below 16.
    """
    spare_bits = 30 - int(row_count + fraud_weight * (fraud_count + 4096)).bit_length()
    if spare_bits < 4:
        raise TooLargeError("Trees take at most 67 million pooled rows, including class weights.")
    return 1 << spare_bits


def require_split(trees: list[Nodes], limiting_parameter: str) -> None:
    """Reject `trees` if all are single leaves, since every row would get the same score.

    Raises:
        InvalidInputError: With the advice to lower `limiting_parameter`.
    """
    if all(len(nodes) == 1 for nodes in trees):
        raise InvalidInputError(
            "No tree could split: there are too few frauds, or no feature separates the classes.",
            f"Train on more rows, or lower {limiting_parameter}.",
        )
