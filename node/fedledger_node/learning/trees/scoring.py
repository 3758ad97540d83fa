"""Finding each row's leaves and summing their values, for training and for scoring.

Traversing a tree row by row is limited by dependent memory loads. Applying each split in turn to a
block of rows does more work, but uses SIMD and is several times faster. Only small batches are
traversed row by row.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from fedledger_node.features.rows import Matrix
from fedledger_node.learning.trees.bins import encode_bins
from fedledger_node.statistics.arrays import (
    Float32Array,
    Int64Array,
    UInt8Array,
    UInt32Array,
    UnsignedArray,
)
from fedledger_node.statistics.jit import kernel

_BLOCK_ROWS = 8192
"""The node indices of this many rows stay in the L1 cache while every rule is applied to them."""

SMALL_BATCH_ROWS = 24
"""Up to this many rows, `traverse_trees` is faster than routing a block."""

COMPACT_NODE_DTYPE = np.dtype(
    [
        ("feature", "u4"),
        ("left", "u4"),
        ("threshold_or_value", "f4"),
        ("by_category", "?"),
        ("missing_right", "?"),
    ],
    align=True,
)
"""The fields that one traversal step reads, stored together so that they share a cache line."""


@kernel
def compile_rules(feature: Int64Array, left: Int64Array, goes_left: UInt8Array) -> Int64Array:
    """Convert a tree to routing rules: one for each run of bins that go left at a split.

    A node's first rule moves its rows to its children. Any later rule moves rows from the right
    child to the left. Each split must send at least one bin left.

    Args:
        feature: The feature of each node, or -1 for a leaf.
        left: The index of each node's left child, which the right child follows.
        goes_left: For each node and bin, whether that bin goes left.

    Returns:
        Rows of `feature, low, span, source, left`. A row at node `source` moves to node `left` if
        its bin of `feature` is between `low` and `low + span`, and otherwise to node `left + 1`.
    """
    bin_count = goes_left.shape[1]
    rules = np.empty((len(feature) * (bin_count // 2 + 1), 5), np.int64)
    rule_count = 0
    for node in range(len(feature)):
        if feature[node] < 0:
            continue
        source = node
        low = 0
        for code in range(bin_count):
            if not goes_left[node, code]:
                low = code + 1
            elif code + 1 == bin_count or not goes_left[node, code + 1]:
                rules[rule_count] = feature[node], low, code - low, source, left[node]
                source = left[node] + 1
                rule_count += 1
    return rules[:rule_count].copy()


@kernel
def route_rows(rules: Int64Array, codes: UnsignedArray, node_indices: UnsignedArray) -> None:
    """Apply one tree's `rules` to `codes` (features, rows); write the leaves to `node_indices`."""
    index_type = node_indices.dtype.type
    code_type = codes.dtype.type
    for start in range(0, len(node_indices), _BLOCK_ROWS):
        block = node_indices[start : start + _BLOCK_ROWS]
        block[:] = 0
        for k in range(len(rules)):
            column = codes[rules[k, 0], start : start + _BLOCK_ROWS]
            low = code_type(rules[k, 1])
            span = code_type(rules[k, 2])
            source = index_type(rules[k, 3])
            jump = index_type(rules[k, 4] - rules[k, 3])
            for i in range(len(block)):
                outside = code_type(column[i] - low) > span
                block[i] += index_type(block[i] == source) * index_type(jump + index_type(outside))


class BatchTreeScorer:
    """Scores large batches with routing rules, on bins whose edges are the trees' thresholds."""

    def __init__(
        self,
        edges: list[Float32Array],
        rules: list[Int64Array],
        roots: UInt32Array,
        leaf_values: Float32Array,
    ) -> None:
        edge_offsets, rule_offsets = (np.cumsum([0, *map(len, parts)]) for parts in (edges, rules))
        self._tables = (
            np.concatenate(edges),
            edge_offsets,
            np.concatenate(rules),
            rule_offsets,
            roots,
            leaf_values,
        )
        max_count = max(
            int(np.diff(roots, append=len(leaf_values)).max()), max(map(len, edges)) + 2
        )
        self._code_dtype = np.min_scalar_type(max_count - 1)

    def compute_margins(self, values: Matrix) -> Float32Array:
        """Return each row's leaf sum, added in float32 and in tree order, as XGBoost adds them."""
        margins = np.zeros(values.shape[1], np.float32)

        def score_block(start: int) -> None:
            block_margins = margins[start : start + _BLOCK_ROWS]
            codes = np.empty((len(values), len(block_margins)), self._code_dtype)
            _add_leaves(values, start, codes, block_margins, *self._tables)

        if len(margins) <= _BLOCK_ROWS:
            score_block(0)
        else:
            with ThreadPoolExecutor(os.process_cpu_count()) as pool:
                list(pool.map(score_block, range(0, len(margins), _BLOCK_ROWS)))
        return margins


@kernel
def _add_leaves(
    values: Matrix,
    start: int,
    codes: UnsignedArray,
    margins: Float32Array,
    edges: Float32Array,
    edge_offsets: Int64Array,
    rules: Int64Array,
    rule_offsets: Int64Array,
    roots: UInt32Array,
    leaf_values: Float32Array,
) -> None:
    """Add to `margins` the leaf values of the block of rows at `start`. `codes` is a buffer."""
    for feature in range(len(values)):
        feature_edges = edges[edge_offsets[feature] : edge_offsets[feature + 1]]
        encode_bins(values[feature, start : start + len(margins)], feature_edges, codes[feature])
    node_indices = np.empty(len(margins), codes.dtype)
    for tree in range(len(roots)):
        route_rows(rules[rule_offsets[tree] : rule_offsets[tree + 1]], codes, node_indices)
        leaves = leaf_values[roots[tree] :]
        for i in range(len(margins)):
            margins[i] += leaves[node_indices[i]]


@kernel
def traverse_trees(
    values: Matrix,
    nodes: NDArray[np.void],
    categories: UInt8Array,
    roots: UInt32Array,
) -> Float32Array:
    """Return the leaf sum of each row of `values`, for a small batch.

    All trees advance one level in turn, so that their memory loads overlap.
    """
    sums = np.zeros(values.shape[1], np.float32)
    for row in range(len(sums)):
        node_indices = roots.copy()
        has_moved = True
        while has_moved:
            has_moved = False
            for tree in range(len(node_indices)):
                node_index = node_indices[tree]
                node = nodes[node_index]
                value = values[node["feature"], row]
                is_missing_right = (value != value) & node["missing_right"]
                goes_right = (value >= node["threshold_or_value"]) | is_missing_right
                if node["by_category"] and value == value:
                    code = np.uint8(min(max(value, 0), 127))
                    goes_right = (categories[node_index, code >> 3] >> (code & 7)) & 1 == 1
                is_split = node["left"] != node_index
                node_indices[tree] = node["left"] + (goes_right & is_split)
                has_moved |= is_split
        for node_index in node_indices:
            sums[row] += nodes[node_index]["threshold_or_value"]
    return sums
