"""The three tree families."""

from fedledger_node.learning.family import Family, United
from fedledger_node.learning.trees import boosting, forest, library_trainers
from fedledger_node.learning.trees.ensemble import Forest, Trees

_MERGED_BOOSTED_TREES = United(
    Trees, library_trainers.fit_local_boosted_trees, Trees.union, additive=True
)
_MERGED_FORESTS = United(Forest, library_trainers.fit_local_forest, Forest.union)

BOOSTED_TREES = Family(
    boosting.BoostingParams,
    boosting.fit_boosted_trees,
    averaged=_MERGED_BOOSTED_TREES,
    shardable=True,
    selects_splits=True,
)
RANDOM_FOREST = Family(
    forest.ForestParams,
    forest.fit_forest,
    averaged=_MERGED_FORESTS,
    shardable=True,
    selects_splits=True,
)
DECISION_TREE = Family(
    forest.TreeParams,
    forest.fit_forest,
    averaged=_MERGED_FORESTS,
    shardable=True,
    selects_splits=True,
)
