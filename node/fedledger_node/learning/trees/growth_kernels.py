"""The compiled loops of `growth`. Sums are in the fixed-point units of the packed gradients."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedledger_node.learning.deterministic_random import mix_bits
from fedledger_node.learning.trees.bins import MAX_BINS
from fedledger_node.statistics.arrays import Int64Array, UInt8Array, UInt32Array
from fedledger_node.statistics.jit import kernel

RATIO_BITS = 24
"""The fractional bits of a node's `G / H`. Its rounding makes a numerator an exact integer sum."""

_NOISE_SIGMAS = 3.0
"""A winner's numerator must exceed this many standard deviations of its noise.

That is about what the best of a node's several hundred candidates reaches by noise alone.
"""

_MAX_TOTAL = 2.0**32  # Limits what a dishonest hub can make a node's totals.
# With a power of two as the stride, all features would map to the same few cache sets.
_STRIDE = MAX_BINS + 8

GrowingNodes = NDArray[Any]

GROWING_NODE_DTYPE = np.dtype(
    [
        ("feature", np.int64),  # -1 in a leaf
        ("low", np.int64),
        ("high", np.int64),
        ("left", np.int64),  # the right child follows it
        ("step", np.float64),
        ("gradient", np.float64),
        ("hessian", np.float64),
        ("tree", np.int64),
        ("depth", np.int64),
        ("parent", np.int64),  # the index within the previous level
        ("is_open", np.int64),
        # The node's range of rows in the sample.
        ("start", np.int64),
        ("end", np.int64),
    ]
)


class SplitCriterion(NamedTuple):
    """The settings for splits and leaves."""

    max_depth: int
    min_hessian: float
    """A leaf's hessian counts as at least this, and a node needs twice this to be split."""
    l2: float
    max_step: float
    offset: float
    """What is added to each child's hessian in a split's gain."""
    max_features: int
    """The number of features that a node samples. Further ones fill up its group of candidates."""
    max_row_gradient: int = 1
    max_row_hessian: int = 1
    noise: float = 0.0
    """The standard deviation of the noise on a total, relative to one row's maximum."""


@kernel
def _set_totals(node: Any, gradient: float, hessian: float, criterion: SplitCriterion) -> None:
    """Store the totals of `node` and their Newton step, and open the node if it may split."""
    node["gradient"] = min(max(gradient, -_MAX_TOTAL), _MAX_TOTAL)
    node["hessian"] = min(max(hessian, -_MAX_TOTAL), _MAX_TOTAL)
    newton_step = -gradient / (max(hessian, criterion.min_hessian) + criterion.l2)
    node["step"] = min(max(newton_step, -criterion.max_step), criterion.max_step)
    may_split = hessian >= max(2 * criterion.min_hessian, 1)
    node["is_open"] = may_split and node["depth"] < criterion.max_depth


@kernel
def _get_ratio(node: Any) -> np.int64:
    return np.int64(np.rint(node["gradient"] / node["hessian"] * 2.0**RATIO_BITS))


@kernel
def init_roots(
    roots: GrowingNodes, gradients: Int64Array, hessians: Int64Array, criterion: SplitCriterion
) -> Int64Array:
    """Set the totals of `roots`, and return the indices of the open ones."""
    for i in range(len(roots)):
        _set_totals(roots[i], float(gradients[i]), float(hessians[i]), criterion)
    return np.flatnonzero(roots["is_open"])


@kernel
def sum_node_rows(nodes: GrowingNodes, packed_gradients: Int64Array) -> Int64Array:
    """Return the sum of `packed_gradients` in each leaf of `nodes`."""
    return np.array(
        [
            packed_gradients[node["start"] : node["end"]].sum()
            for node in nodes
            if node["feature"] < 0
        ]
    )


@kernel
def sum_left_rows(
    level: GrowingNodes,
    parent_sums: Int64Array,
    splits: Int64Array,
    bin_offsets: Int64Array,
    codes: UInt8Array,
    row_indices: UInt32Array,
    packed_gradients: Int64Array,
) -> Int64Array:
    """Return, for each open node of `level`, the sum left of each split and then of all rows.

    Of two siblings, the one with more of this bank's rows gets its parent's sums less the other's.
    """
    split_count = splits.shape[1]
    feature_count = codes.shape[1]
    sums = np.empty((len(level), split_count + 1), np.int64)
    # A feature's histogram starts at its element 1, so that element i accumulates the bins below i.
    histograms = np.zeros(feature_count * _STRIDE, np.int64)
    lows = (splits[0] * _STRIDE + splits[1]).astype(np.uint32)
    highs = (splits[0] * _STRIDE + splits[2]).astype(np.uint32)
    has_siblings = len(parent_sums) > 0
    for first in range(0, len(level), 1 + has_siblings):
        smaller = first
        larger = first + has_siblings
        if not (level[smaller]["is_open"] or level[larger]["is_open"]):
            continue
        if 2 * level[smaller]["end"] > level[smaller]["start"] + level[larger]["end"]:
            smaller, larger = larger, smaller
        node = level[smaller]
        node_rows = row_indices[node["start"] : node["end"]]
        node_gradients = packed_gradients[node["start"] : node["end"]]
        for i in range(len(node_rows)):
            row = node_rows[i]
            packed = node_gradients[i]
            offset = np.uint64(1)
            for feature in range(feature_count):
                histograms[offset + codes[row, feature]] += packed
                offset += np.uint64(_STRIDE)
        total = 0
        for feature in range(feature_count):
            bin_count = bin_offsets[feature + 1] - bin_offsets[feature]
            histogram = histograms[feature * _STRIDE + 1 :][:bin_count]
            total = 0
            for i in range(len(histogram)):
                total += histogram[i]
                histogram[i] = total
        node_sums = sums[smaller]
        for i in range(split_count):
            node_sums[i] = histograms[highs[i]] - histograms[lows[i]]
        node_sums[split_count] = total
        histograms.fill(0)
        if has_siblings:
            parent = parent_sums[node["parent"]]
            sibling = sums[larger]
            for i in range(len(sibling)):
                sibling[i] = parent[i] - node_sums[i]
    return sums


@kernel
def order_features(
    open_nodes: Int64Array, feature_count: int, is_shuffled: bool, seed: int
) -> Int64Array:
    """Return, for each of `open_nodes`, the order in which it takes the features' candidates."""
    orders = np.empty((len(open_nodes), feature_count), np.int64)
    for group in range(len(open_nodes)):
        order = orders[group]
        state = seed + open_nodes[group]
        for i in range(feature_count):
            other = i
            if is_shuffled:
                state = int(mix_bits(np.uint32(state + i + 1)))
                other = state * (i + 1) >> 32
            order[i] = order[other]
            order[other] = i
    return orders


@kernel
def encode_candidates(
    nodes: GrowingNodes,
    open_nodes: Int64Array,
    level_start: int,
    left_sums: Int64Array,
    feature_orders: Int64Array,
    feature_starts: Int64Array,
    group_size: int,
) -> Int64Array:
    """Return the numerator and denominators of each open node's first `group_size` candidates."""
    values = np.empty((len(open_nodes), 3, group_size), np.int64)
    selected = np.empty(group_size, np.int64)
    for group in range(len(open_nodes)):
        ratio = _get_ratio(nodes[open_nodes[group]])
        sums = left_sums[open_nodes[group] - level_start]
        node_hessian = np.int64(np.int32(sums[-1]))
        count = 0
        for feature in feature_orders[group]:
            source = sums[feature_starts[feature] : feature_starts[feature + 1]]
            target = selected[count:]
            for i in range(min(len(source), len(target))):
                target[i] = source[i]
            count = min(count + len(source), group_size)
        group_values = values[group]
        for i in range(group_size):
            hessian = np.int64(np.int32(selected[i]))
            group_values[0, i] = ((selected[i] - hessian) >> (32 - RATIO_BITS)) - ratio * hessian
            group_values[1, i] = hessian
            group_values[2, i] = node_hessian - hessian
    return values


@kernel
def apply_winners(
    nodes: GrowingNodes,
    open_nodes: Int64Array,
    level_start: int,
    level_end: int,
    winners: Int64Array,
    splits: Int64Array,
    feature_orders: Int64Array,
    feature_starts: Int64Array,
    criterion: SplitCriterion,
) -> tuple[int, Int64Array]:
    """Append the children of the nodes that split. Return the node count and the open nodes."""
    node_count = level_end
    for group in range(len(open_nodes)):
        node = nodes[open_nodes[group]]
        index, scaled_numerator, left_hessian, right_hessian = winners[group]
        numerator = scaled_numerator / 2.0**RATIO_BITS
        noise_margin = _NOISE_SIGMAS * criterion.noise * criterion.max_row_gradient
        rounding_margin = node["hessian"] / 2.0**RATIO_BITS
        if abs(numerator) <= noise_margin + rounding_margin:
            continue
        for feature in feature_orders[group]:
            candidate_count = feature_starts[feature + 1] - feature_starts[feature]
            if index < candidate_count:
                index += feature_starts[feature]
                break
            index -= candidate_count
        node["feature"], node["low"], node["high"] = splits[:, index]
        node["left"] = node_count
        ratio = _get_ratio(node) / 2.0**RATIO_BITS
        left_gradient = numerator + ratio * left_hessian
        for child in nodes[node_count : node_count + 2]:
            child["tree"] = node["tree"]
            child["depth"] = node["depth"] + 1
            child["parent"] = open_nodes[group] - level_start
        _set_totals(nodes[node_count], left_gradient, float(left_hessian), criterion)
        right_gradient = node["gradient"] - left_gradient
        _set_totals(nodes[node_count + 1], right_gradient, float(right_hessian), criterion)
        node_count += 2
    return node_count, level_end + np.flatnonzero(nodes[level_end:node_count]["is_open"])


@kernel
def partition_rows(
    nodes: GrowingNodes,
    level: GrowingNodes,
    codes: UInt8Array,
    row_indices: UInt32Array,
    packed_gradients: Int64Array,
) -> None:
    """Partition the rows of each split node in `level` between its children, in their order."""
    right_rows = np.empty_like(row_indices)
    right_gradients = np.empty_like(packed_gradients)
    for node in level:
        if node["feature"] < 0:
            continue
        start = node["start"]
        end = node["end"]
        node_rows = row_indices[start:end]
        node_gradients = packed_gradients[start:end]
        feature = np.uint64(node["feature"])
        low = np.uint64(node["low"])
        width = np.uint64(node["high"]) - low
        left_count = right_count = np.uint64(0)
        for i in range(len(node_rows)):
            row = node_rows[i]
            packed = node_gradients[i]
            # The row is written to both sides, and only one count advances. A branch here would
            # often be mispredicted.
            node_rows[left_count], node_gradients[left_count] = row, packed
            right_rows[right_count], right_gradients[right_count] = row, packed
            is_left = np.uint64(np.uint64(codes[row, feature]) - low < width)
            left_count += is_left
            right_count = right_count + np.uint64(1) - is_left
        for j in range(right_count):
            node_rows[left_count + j] = right_rows[j]
            node_gradients[left_count + j] = right_gradients[j]
        left_child = nodes[node["left"]]
        right_child = nodes[node["left"] + 1]
        left_child["start"] = start
        right_child["end"] = end
        left_child["end"] = right_child["start"] = start + np.int64(left_count)


@kernel
def set_leaf_values(
    nodes: GrowingNodes, gradients: Int64Array, hessians: Int64Array, criterion: SplitCriterion
) -> None:
    """Set each leaf's Newton step, and each node's hessian to the sum over its leaves."""
    leaf = len(gradients)
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node["feature"] < 0:
            leaf -= 1
            _set_totals(node, float(gradients[leaf]), float(hessians[leaf]), criterion)
            node["hessian"] = max(node["hessian"], criterion.min_hessian)
        else:
            node["hessian"] = nodes[node["left"]]["hessian"] + nodes[node["left"] + 1]["hessian"]
