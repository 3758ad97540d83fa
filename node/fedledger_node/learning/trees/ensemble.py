"""A fitted tree ensemble: its arrays, their validation, and scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from fedledger_node.features.rows import MAX_CATEGORIES, Feature, Matrix
from fedledger_node.learning.family import Arrays
from fedledger_node.learning.predictors import require_valid, sigmoid
from fedledger_node.learning.trees.bins import make_category_edges
from fedledger_node.learning.trees.scoring import (
    COMPACT_NODE_DTYPE,
    SMALL_BATCH_ROWS,
    BatchTreeScorer,
    compile_rules,
    traverse_trees,
)
from fedledger_node.statistics.arrays import (
    BoolArray,
    Doubles,
    Float32Array,
    UInt8Array,
    UInt32Array,
)
from fedledger_node.statistics.portable import exp

MAX_TREE_NODES = 2**16

NO_THRESHOLD = np.finfo(np.float32).max
"""The threshold of a leaf, a categorical split, or a split that sends only missing values right."""

_DTYPES = {
    "roots": np.uint32,
    "feature": np.int32,
    "left": np.uint32,
    "threshold": np.float32,
    "missing_left": np.bool_,
    "categories": np.uint8,
    "value": np.float32,
    "cover": np.float32,
}


@dataclass(frozen=True)
class Trees:
    """The nodes of all trees in one table. A row's log-odds are the sum of its leaves' values."""

    kind: ClassVar[str] = "trees"
    leaf_unit: ClassVar[Literal["log_odds", "probability"]] = "log_odds"
    """What the sum of a row's leaves is, for exporters and explanations."""

    category_counts: tuple[int, ...]
    """The number of categories of each feature; zero for a numeric feature."""
    roots: UInt32Array
    """The index of each tree's first node. Within a tree, a parent precedes its children."""
    feature: NDArray[np.int32]
    """The index of the feature that each node splits on, or -1 for a leaf."""
    left: UInt32Array
    """The index of the left child, which the right child follows. A leaf holds its own index."""
    threshold: Float32Array
    """A numeric value below the threshold goes left."""
    missing_left: BoolArray
    categories: UInt8Array
    """A 128-bit little-endian set of the categories that go right; empty for a numeric split."""
    value: Float32Array
    cover: Float32Array
    """The noisy hessian of each node's training rows, which feature attributions use as weights."""

    @classmethod
    def from_arrays(cls, category_counts: tuple[int, ...], arrays: Arrays) -> Self:
        """Build a model from trusted `arrays`, casting them to the stored dtypes."""
        return cls(
            category_counts, **{name: arrays[name].astype(_DTYPES[name]) for name in _DTYPES}
        )

    @classmethod
    def union(cls, models: Sequence[Self], weights: Sequence[float]) -> Self:
        """Merge the trees of `models`, multiplying each model's leaf values by its weight."""
        starts = np.cumsum([0, *(len(model.feature) for model in models[:-1])])
        renumbered = [
            model.arrays()
            | {"roots": model.roots + start, "left": model.left + start}
            | {"value": model.value * np.float64(weight)}
            for model, weight, start in zip(models, weights, starts, strict=True)
        ]
        merged = {name: np.concatenate([model[name] for model in renumbered]) for name in _DTYPES}
        return cls.from_arrays(models[0].category_counts, merged)

    @classmethod
    def load(cls, arrays: Arrays, features: tuple[Feature, ...]) -> Self:
        """Validate untrusted `arrays` against `features` and return the model."""
        require_valid(
            {name: array.dtype.type for name, array in arrays.items()} == _DTYPES, "types"
        )
        trees = cls(tuple(feature.categories for feature in features), **arrays)
        node_count = trees.feature.size
        shapes = dict.fromkeys(_DTYPES, (node_count,)) | {
            "roots": (trees.roots.size,),
            "categories": (node_count, 16),
        }
        require_valid({name: array.shape for name, array in arrays.items()} == shapes, "shapes")
        float_arrays = np.array([trees.threshold, trees.value, trees.cover])
        require_valid(np.isfinite(float_arrays).all() and (trees.cover > 0).all(), "numbers")
        require_valid(((trees.feature >= -1) & (trees.feature < len(features))).all(), "features")

        starts = trees.roots.astype(np.int64)
        tree_sizes = np.diff(starts, append=node_count)
        require_valid(len(starts) > 0 and starts[0] == 0 and (tree_sizes > 0).all(), "roots")
        indices = np.arange(node_count)
        left = trees.left.astype(np.int64)
        is_split = trees.feature >= 0
        children_in_tree = (left > indices) & (
            left + 1 < np.repeat(starts + tree_sizes, tree_sizes)
        )
        require_valid(np.where(is_split, children_in_tree, left == indices).all(), "links")
        reached = np.concatenate([starts, left[is_split], left[is_split] + 1])
        require_valid(np.array_equal(np.sort(reached), indices), "links")
        require_valid(tree_sizes.max() <= MAX_TREE_NODES, "size")

        category_counts = np.array([*trees.category_counts, 0])
        unused = np.packbits(np.arange(128) >= category_counts[:, None], axis=1, bitorder="little")
        require_valid(
            not (trees.categories & unused.take(trees.feature, axis=0)).any(), "category sets"
        )
        is_numeric_split = is_split & (category_counts[trees.feature] == 0)
        require_valid((is_numeric_split | (trees.threshold == NO_THRESHOLD)).all(), "thresholds")
        return trees

    def arrays(self) -> Arrays:
        """Return the arrays that a model file stores."""
        return {name: getattr(self, name) for name in _DTYPES}

    def get_tree_slices(self) -> list[slice]:
        """Return the slice of the node table that each tree occupies."""
        return [slice(*bounds) for bounds in pairwise([*self.roots.tolist(), len(self.feature)])]

    def unpack_right_categories(self, nodes: slice = slice(None)) -> BoolArray:
        """Return, for each of `nodes` and each category, whether that category goes right."""
        return np.unpackbits(self.categories[nodes], axis=1, bitorder="little").view(np.bool_)

    def shifted(self, log_odds: float) -> Self:
        """Return a copy with `log_odds` added to every row's log-odds."""
        # The intercept is stored in the first tree's leaves, so exporters need not handle it.
        value = self.value.copy()
        first_tree = self.get_tree_slices()[0]
        value[first_tree] += np.float32(log_odds) * (self.feature[first_tree] < 0)
        return replace(self, value=value)

    def sum_leaves(self, values: Matrix) -> Float32Array:
        """Return the sum of the leaf values for each row of `values`."""
        if values.shape[1] <= SMALL_BATCH_ROWS:
            return traverse_trees(values, self._compact_nodes, self.categories, self.roots)
        return self._scorer.compute_margins(values)

    def scores(self, values: Matrix) -> Doubles:
        """Return the fraud probability of each row of `values`."""
        return sigmoid(self.sum_leaves(values).astype(np.float64))

    @cached_property
    def _compact_nodes(self) -> NDArray[np.void]:
        nodes = np.zeros(len(self.feature), COMPACT_NODE_DTYPE)
        is_split = self.feature >= 0
        nodes["feature"] = self.feature * is_split
        nodes["left"] = self.left
        nodes["threshold_or_value"] = np.where(is_split, self.threshold, self.value)
        nodes["by_category"] = self.categories.any(axis=1)
        nodes["missing_right"] = ~self.missing_left
        return nodes

    @cached_property
    def _scorer(self) -> BatchTreeScorer:
        edges = [
            make_category_edges(count)
            if count
            else np.unique(self.threshold[self.feature == feature_index])
            for feature_index, count in enumerate(self.category_counts)
        ]
        # There is one extra bin, which always goes left, so that a categorical split has at least
        # one rule.
        bins = np.arange(MAX_CATEGORIES + 2)
        last_left_bin = np.full(len(self.feature), bins[-1])
        # A numeric split is compiled as if only bin 1 went left, and its one rule is then extended.
        # Memory therefore does not grow with the number of thresholds.
        extra_span = np.zeros(len(self.feature), np.int64)
        for feature_index in np.flatnonzero(np.equal(self.category_counts, 0)):
            nodes = self.feature == feature_index
            last_left_bin[nodes] = 1
            extra_span[nodes] = np.searchsorted(edges[feature_index], self.threshold[nodes])
        rules = []
        for tree_slice in self.get_tree_slices():
            goes_left = bins <= last_left_bin[tree_slice, None]
            goes_left[:, 1 : MAX_CATEGORIES + 2] &= ~self.unpack_right_categories(tree_slice)
            goes_left[:, 0] = self.missing_left[tree_slice]
            feature = self.feature[tree_slice].astype(np.int64)
            left = self.left[tree_slice].astype(np.int64)
            tree_rules = compile_rules(feature, left - tree_slice.start, goes_left.view(np.uint8))
            is_numeric = np.equal(self.category_counts, 0)[tree_rules[:, 0]]
            tree_rules[:, 2] += is_numeric * extra_span[tree_slice][tree_rules[:, 3]]
            rules.append(tree_rules)
        return BatchTreeScorer(edges, rules, self.roots, self.value)


@dataclass(frozen=True)
class Forest(Trees):
    """An ensemble whose leaves hold fraud rates, each divided by the number of trees."""

    kind: ClassVar[str] = "forest"
    leaf_unit = "probability"

    def shifted(self, log_odds: float) -> Self:
        """Return a copy with `log_odds` added to the log-odds of each leaf's fraud rate."""
        # Shifting each leaf keeps the model a plain sum, which every export format supports.
        odds = float(exp(log_odds))
        tree_count = len(self.roots)
        rate = np.clip(self.value.astype(np.float64) * tree_count, 0, 1)
        value = rate * odds / (rate * odds + 1 - rate) / tree_count
        return replace(self, value=value.astype(np.float32))

    def scores(self, values: Matrix) -> Doubles:
        """Return the fraud probability of each row of `values`."""
        return self.sum_leaves(values).clip(0, 1).astype(np.float64)
