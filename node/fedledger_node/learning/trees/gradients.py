"""Each row's odds during boosting, and the gradients of a sample of the rows."""

from collections.abc import Iterable

import numpy as np

from fedledger_node.learning.deterministic_random import derive_salt, mix_bits
from fedledger_node.learning.trees.bins import BinnedRows
from fedledger_node.learning.trees.growth import GradientSample
from fedledger_node.learning.trees.growth_kernels import GrowingNodes
from fedledger_node.learning.trees.scoring import route_rows
from fedledger_node.statistics.arrays import (
    BoolArray,
    Doubles,
    Float32Array,
    Int64Array,
    UInt8Array,
    UInt32Array,
    UnsignedArray,
)
from fedledger_node.statistics.jit import kernel
from fedledger_node.statistics.portable import exp

_MAX_ODDS = np.float32(1e30)

SAMPLING_THRESHOLD = 1 / 8
"""A row with a gradient at least this large is always sampled, and a smaller one in proportion.

After reweighting, a sampled row's gradient is at most 1 and its hessian at most 1/4, as without
sampling. The variance of a sum grows by at most this fraction of the variance due to the labels.
"""


class GradientSampler:
    """Tracks each row's odds of fraud under the finished trees, and samples rows by their gradient.

    It stores odds rather than log-odds, which needs one `exp` for each leaf and none for a row.

    Args:
        bins: This bank's rows.
        labels: Their labels.
        row_hashes: Their hashes, which decide whether they are sampled.
        prior_odds: The odds before the first tree.
        threshold: `SAMPLING_THRESHOLD`, or less to sample more rows.
        scale: The fixed-point integer that stands for a gradient of one.
        fraud_weight: The weight of a fraud.
    """

    def __init__(
        self,
        bins: BinnedRows,
        labels: BoolArray,
        row_hashes: UInt32Array,
        prior_odds: float,
        threshold: float,
        scale: int,
        fraud_weight: float,
    ) -> None:
        self._bins = bins
        self._labels = labels
        self._row_hashes = row_hashes
        self._threshold = np.float32(threshold)
        self._weights = np.array([scale, scale * fraud_weight], np.float64)
        self.odds = np.full(len(row_hashes), prior_odds, np.float32)
        """Each row's odds. The latest tree is applied by the next call of `resample`."""
        self._leaves = np.zeros(len(row_hashes), np.uint8)
        self._leaf_factors = np.ones(1, np.float32)

    def resample(self, seed: int, exchange_index: int, is_excluded: BoolArray | None) -> None:
        """Apply the latest tree, and draw the sample for one exchange without `is_excluded`."""
        rows = _update_and_sample(
            self.odds,
            self._leaves,
            self._leaf_factors,
            self._labels,
            self._row_hashes,
            derive_salt(seed, "sample", exchange_index),
            self._threshold,
        )
        self._leaf_factors = np.ones_like(self._leaf_factors)
        self._rows = rows if is_excluded is None else rows[~is_excluded[rows]]
        self._rounding_salt = derive_salt(seed, "round", exchange_index)

    def build_sample(
        self, unfinished_trees: Iterable[GrowingNodes], learning_rate: float
    ) -> GradientSample:
        """Return a new tree's sample, whose gradients include the steps of `unfinished_trees`."""
        # The compact copy stays in the CPU cache for all levels of the tree.
        codes = self._bins.by_row.take(self._rows, axis=0)
        factors = np.ones(len(codes))
        for nodes in unfinished_trees:
            _apply_provisional_steps(nodes, learning_rate, codes, factors)
        row_indices = np.arange(len(codes), dtype=np.uint32)
        return GradientSample(codes, row_indices, self._pack_gradients(factors), [len(codes)])

    def sum_leaves(self, nodes: GrowingNodes) -> Int64Array:
        """Route all rows through `nodes`, and return the sample's packed gradient in each leaf."""
        if len(nodes) - 1 > np.iinfo(self._leaves.dtype).max:
            self._leaves = np.empty(len(self._row_hashes), np.uint16)
        route_rows(_get_routing_rules(nodes), self._bins.by_feature, self._leaves)
        packed_gradients = self._pack_gradients(np.ones(len(self._rows)))
        sums = _sum_by_node(len(nodes), self._leaves, self._rows, packed_gradients)
        return sums[nodes["feature"] < 0]

    def set_leaf_steps(self, steps: Doubles) -> None:
        """Record the log-odds that each node of the tree from `sum_leaves` adds to its rows."""
        self._leaf_factors = exp(steps).astype(np.float32)

    def _pack_gradients(self, factors: Doubles) -> Int64Array:
        row_arrays = self._rows, self.odds, self._labels, self._row_hashes
        return _pack_gradients(
            *row_arrays, factors, self._rounding_salt, self._threshold, self._weights
        )


@kernel
def _get_routing_rules(nodes: GrowingNodes) -> Int64Array:
    """Return the rules with which `route_rows` applies the tree `nodes`."""
    splits = np.flatnonzero(nodes["feature"] >= 0)
    rules = np.empty((len(splits), 5), np.int64)
    for i, index in enumerate(splits):
        node = nodes[index]
        rules[i] = node["feature"], node["low"], node["high"] - node["low"] - 1, index, node["left"]
    return rules


@kernel
def _sum_by_node(
    node_count: int, leaves: UnsignedArray, row_indices: UInt32Array, packed_gradients: Int64Array
) -> Int64Array:
    sums = np.zeros(node_count, np.int64)
    for i in range(len(row_indices)):
        sums[leaves[row_indices[i]]] += packed_gradients[i]
    return sums


@kernel
def _apply_provisional_steps(
    nodes: GrowingNodes, learning_rate: float, codes: UInt8Array, factors: Doubles
) -> None:
    """Multiply each row's element of `factors` by the odds ratio of its leaf in `nodes`."""
    is_split = nodes["feature"] >= 0
    features = np.maximum(nodes["feature"], 0).astype(np.uint32)
    lows = nodes["low"].astype(np.uint8)
    # A leaf's range holds every bin and its left child is itself, so its rows stay in it.
    spans = np.where(is_split, nodes["high"] - nodes["low"] - 1, 255).astype(np.uint8)
    lefts = np.where(is_split, nodes["left"], np.arange(len(nodes))).astype(np.uint32)
    ratios = 1 + nodes["step"] * (learning_rate / 64)
    for _ in range(6):  # (1 + x / 64) ** 64 is near enough to exp(x) for a provisional step.
        ratios *= ratios
    positions = np.zeros(len(codes), np.uint32)
    for _ in range(nodes[-1]["depth"]):
        for row in range(len(codes)):
            node = positions[row]
            offset = np.uint8(codes[row, features[node]] - lows[node])
            positions[row] = lefts[node] + np.uint32(offset > spans[node])
    for row in range(len(codes)):
        factors[row] *= ratios[positions[row]]


@kernel
def _update_and_sample(
    odds: Float32Array,
    leaves: UnsignedArray,
    leaf_factors: Float32Array,
    labels: BoolArray,
    row_hashes: UInt32Array,
    sample_salt: np.uint32,
    threshold: np.float32,
) -> UInt32Array:
    """Apply the latest tree to every row's odds, and return the indices of the next sample."""
    row_indices = np.empty(len(odds) + 1, np.uint32)
    count = np.uint64(0)
    is_sampled = np.empty(2048, np.uint8)
    one = np.float32(1)
    unit = np.float32(threshold / 2**24)
    for start in range(0, len(odds), len(is_sampled)):
        block = slice(start, start + len(is_sampled))
        block_odds = odds[block]
        block_leaves = leaves[block]
        block_labels = labels[block]
        block_hashes = row_hashes[block]
        for i in range(len(block_odds)):
            block_odds[i] *= leaf_factors[block_leaves[i]]
        for i in range(len(block_odds)):
            row_odds = block_odds[i] = min(max(block_odds[i], one / _MAX_ODDS), _MAX_ODDS)
            bits = np.int32(mix_bits(block_hashes[i] ^ sample_salt) >> np.uint32(8))
            draw = np.float32(bits + np.int32(1))  # Uniform from 1 to 2**24.
            # The gradient's magnitude is 1 / (1 + odds) for a fraud, else odds / (1 + odds).
            numerator = one if block_labels[i] else row_odds
            is_sampled[i] = draw * unit * (one + row_odds) <= numerator
        for i in range(len(block_odds)):
            row_indices[count] = start + i
            count += is_sampled[i]
    return row_indices[:count]


@kernel
def _pack_gradients(
    row_indices: UInt32Array,
    odds: Float32Array,
    labels: BoolArray,
    row_hashes: UInt32Array,
    factors: Doubles,
    rounding_salt: np.uint32,
    threshold: np.float32,
    class_weights: Doubles,
) -> Int64Array:
    """Return each sampled row's reweighted gradient and hessian at its odds times `factors`.

    They are capped at the bounds that the noise is sized for, and rounded stochastically.
    """
    packed_gradients = np.empty(len(row_indices), np.int64)
    for i in range(len(row_indices)):
        row = row_indices[i]
        is_fraud = labels[row]
        row_odds = np.float64(odds[row])
        sampled_magnitude = (1.0 if is_fraud else row_odds) / (1.0 + row_odds)
        row_odds = min(row_odds * factors[i], np.float64(_MAX_ODDS))
        magnitude = (1.0 if is_fraud else row_odds) / (1.0 + row_odds)
        weighted = min(magnitude * max(threshold / sampled_magnitude, 1.0), 1.0)
        weight = class_weights[np.uint8(is_fraud)]
        fraction = mix_bits(row_hashes[row] ^ rounding_salt) / 2.0**32
        gradient = np.int64(weighted * weight + fraction)
        hessian = np.int64(min(weighted * (1 - magnitude), 0.25) * weight + fraction)
        packed_gradients[i] = ((-gradient if is_fraud else gradient) << 32) + hessian
    return packed_gradients
