"""Building an ensemble's node table from trees grown here or by another library."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedledger_node.learning.trees.bins import MAX_BINS, BinnedRows
from fedledger_node.learning.trees.ensemble import NO_THRESHOLD, Trees
from fedledger_node.statistics.arrays import BoolArray, FloatArray, Int64Array
from fedledger_registry.errors import InvalidInputError

Nodes = NDArray[Any]
"""One tree whose splits are on bins, as `NODE_DTYPE`, with parents before their children."""

NODE_DTYPE = np.dtype(
    [
        ("feature", np.int64),  # -1 in a leaf
        ("left", np.int64),  # the right child follows it
        ("goes_left", np.uint8, (MAX_BINS,)),
        ("step", np.float64),  # the value of a leaf
        ("hessian", np.float64),
    ]
)


@dataclass(frozen=True)
class TreeArrays:
    """One tree as parallel arrays, with the root first and the other nodes in any order."""

    left: Int64Array
    """The index of the left child, or -1 for a leaf."""
    right: Int64Array
    feature: Int64Array
    threshold: FloatArray
    """A value below the threshold goes left. It is NaN for a categorical split."""
    categories: BoolArray
    """For each node and category code, whether that category goes right."""
    missing_left: BoolArray
    value: FloatArray
    cover: FloatArray


def build_from_nodes[Model: Trees](
    model_class: type[Model], trees: list[Nodes], bins: BinnedRows, scale: int
) -> Model:
    """Build a model from grown trees, converting splits on bins to splits on values.

    Args:
        model_class: `Trees` or a subclass.
        trees: The nodes of each tree.
        bins: The bins that the splits refer to.
        scale: The fixed-point integer that stands for a hessian of one.

    Returns:
        The model.
    """
    sizes = [len(nodes) for nodes in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    nodes = np.concatenate(trees)
    goes_left = nodes["goes_left"] > 0
    feature = nodes["feature"]
    threshold = bins.get_thresholds(feature, goes_left[:, 1:].sum(axis=1))
    is_categorical = np.array(bins.category_counts)[feature] > 0
    left = np.where(feature >= 0, nodes["left"] + np.repeat(roots, sizes), -1)
    table = TreeArrays(
        left=left,
        right=left + 1,
        feature=feature,
        threshold=np.where(is_categorical, np.nan, threshold),
        categories=~np.roll(goes_left, -1, axis=1),
        missing_left=goes_left[:, 0],
        value=nodes["step"],
        cover=nodes["hessian"] / scale,
    )
    return _build_model(model_class, table, roots, bins.category_counts)


def build_from_trees[Model: Trees](
    model_class: type[Model], trees: list[TreeArrays], category_counts: tuple[int, ...]
) -> Model:
    """Build a model from another library's trees, renumbered so that siblings are adjacent.

    Args:
        model_class: `Trees` or a subclass.
        trees: The trees, which need not be trusted.
        category_counts: The number of categories of each feature; zero for a numeric feature.

    Returns:
        The model.

    Raises:
        InvalidInputError: If a tree is malformed, or splits a numeric feature by category.
    """
    for tree in trees:
        size = len(tree.left)
        if not size or {len(array) for array in vars(tree).values()} != {size}:
            raise InvalidInputError("A tree of the model has empty node arrays or unequal lengths.")
    sizes = np.array([len(tree.left) for tree in trees])
    nodes = TreeArrays(
        **{name: np.concatenate([vars(tree)[name] for tree in trees]) for name in vars(trees[0])}
    )
    tree_of_node = np.repeat(np.arange(len(trees)), sizes)
    starts = np.cumsum(sizes) - sizes
    children = np.column_stack([nodes.left, nodes.right])
    is_split = nodes.left >= 0
    if ((children < 0) | (children >= sizes[tree_of_node, None]))[is_split].any():
        raise InvalidInputError("A tree of the model has a child index that is out of range.")

    order = _order_breadth_first(starts, children + starts[tree_of_node, None], is_split)
    order = order[np.argsort(tree_of_node[order], kind="stable")]
    is_ordered_split = is_split[order]
    ordered_trees = tree_of_node[order]
    left = np.where(is_ordered_split, 2 * np.cumsum(is_ordered_split) - 1 + ordered_trees, -1)
    reordered = {name: array[order] for name, array in vars(nodes).items()}
    table = TreeArrays(**reordered | {"left": left, "right": left + 1})
    return _build_model(
        model_class, table, np.searchsorted(ordered_trees, np.arange(len(trees))), category_counts
    )


def _order_breadth_first(
    roots: Int64Array, children: Int64Array, is_split: BoolArray
) -> Int64Array:
    """Return the indices of the nodes that are reachable from `roots`, in breadth-first order."""
    levels = [roots]
    node_count = len(roots)
    while len(parents := levels[-1][is_split[levels[-1]]]):
        levels.append(children[parents].ravel())
        if (node_count := node_count + len(levels[-1])) > len(is_split):
            raise InvalidInputError("A tree of the model has a cycle.")
    return np.concatenate(levels)


def _build_model[Model: Trees](
    model_class: type[Model], nodes: TreeArrays, roots: Int64Array, category_counts: tuple[int, ...]
) -> Model:
    is_split = nodes.left >= 0
    codes = np.arange(MAX_BINS)
    feature = np.where(is_split, nodes.feature, -1)
    node_category_counts = np.array([*category_counts, 0])[feature]
    is_categorical = np.isnan(nodes.threshold)
    if (is_split & is_categorical & (node_category_counts == 0)).any():
        raise InvalidInputError("The model has a categorical split on a numeric feature.")
    goes_right = np.where(
        is_categorical[:, None], nodes.categories, codes >= nodes.threshold[:, None]
    )
    threshold = np.clip(nodes.threshold, -NO_THRESHOLD, NO_THRESHOLD)
    arrays = {
        "roots": roots,
        "feature": feature,
        "left": np.where(is_split, nodes.left, np.arange(len(is_split))),
        "threshold": np.where(is_split & (node_category_counts == 0), threshold, NO_THRESHOLD),
        "missing_left": nodes.missing_left & is_split,
        "categories": np.packbits(
            goes_right & (codes < node_category_counts[:, None]), axis=1, bitorder="little"
        ),
        "value": np.where(is_split, 0, nodes.value),
        "cover": np.maximum(nodes.cover, 1e-6),
    }
    return model_class.from_arrays(category_counts, arrays)
