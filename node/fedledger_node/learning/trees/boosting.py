"""Gradient-boosted trees for the logistic loss, fitted as if the banks' rows were pooled."""

import math
from collections import deque
from typing import ClassVar

from pydantic import Field

from fedledger_node.features.rows import MAX_CATEGORIES, Rows
from fedledger_node.federation.seam import Federation, Summand
from fedledger_node.learning.deterministic_random import count_pooled_rows, hash_rows
from fedledger_node.learning.family import (
    Progress,
    StoppingParams,
    WeightedParams,
    require_both_classes,
)
from fedledger_node.learning.predictors import log_odds_of
from fedledger_node.learning.stopping import EarlyStopping, get_validation_mask
from fedledger_node.learning.trees.bins import bin_pooled_rows
from fedledger_node.learning.trees.builder import Nodes, build_from_nodes
from fedledger_node.learning.trees.candidates import SplitSpace, estimate_category_risks
from fedledger_node.learning.trees.ensemble import Trees
from fedledger_node.learning.trees.gradients import SAMPLING_THRESHOLD, GradientSampler
from fedledger_node.learning.trees.growth import (
    MAX_DEPTH,
    TreeBatch,
    advance_batches,
    compute_gradient_scale,
    require_split,
    to_summands,
)
from fedledger_node.learning.trees.growth_kernels import SplitCriterion

# By default the features share this many thresholds. With more, a wide table's best split is more
# often one that noise favored, and the round sends more.
_TOTAL_CELLS = 256
_MIN_CELLS = 8
_MAX_CELLS = 24

_MAX_UNFINISHED_RATE = 0.8
"""By default, the learning rates of the unfinished trees add up to at most this."""


class BoostingParams(WeightedParams, StoppingParams):
    """The parameters of gradient-boosted trees."""

    usual_bounds: ClassVar = {
        "trees": (1, 1000),
        "depth": (1, 12),
        # Beyond these four bounds the gradients hardly change from tree to tree, so many trees
        # would open the same totals and average their noise away.
        "learning_rate": (0.03, 1),
        "min_hessian": (5, 100),
        "l2": (0, 100),
        "max_step": (1, 20),
    }

    trees: int = Field(100, ge=1, le=5000)
    depth: int = Field(6, ge=1, le=MAX_DEPTH)
    learning_rate: float = Field(0.1, gt=0, le=1)
    bins: int = Field(127, ge=2, le=MAX_CATEGORIES, description="The maximum per numeric feature.")
    cells: int | None = Field(
        None, ge=2, le=MAX_CATEGORIES, description="The thresholds per feature in one tree."
    )
    pipeline: int | None = Field(
        None, ge=1, le=16, description="The trees that grow at once; unset, it follows the rate."
    )
    min_hessian: float = Field(
        5.0, gt=0, le=1e6, description="The hessian that a leaf counts as having at least."
    )
    l2: float = Field(1.0, ge=0, le=1e6)
    max_step: float = Field(2.0, gt=0, le=20, description="Caps a leaf before the learning rate.")

    def get_cell_count(self, feature_count: int) -> int:
        """Return `cells` or, if it is unset, the default for `feature_count` features."""
        return self.cells or min(max(_TOTAL_CELLS // feature_count, _MIN_CELLS), _MAX_CELLS)

    @property
    def pipeline_width(self) -> int:
        """`pipeline`, with its default applied."""
        return self.pipeline or max(int(_MAX_UNFINISHED_RATE / self.learning_rate), 1)


def fit_boosted_trees(
    rows: Rows, params: BoostingParams, federation: Federation, progress: Progress
) -> Trees:
    """Fit boosted trees in joint mode.

    Args:
        rows: This bank's training rows.
        params: The family's parameters.
        federation: The banks of the round.
        progress: Called after each tree.

    Returns:
        The fitted model, which is the same at every bank.

    Raises:
        InvalidInputError: If the pooled rows lack a class, or no tree can split.
        TooLargeError: If the pooled rows would overflow a histogram.
    """
    row_hashes = hash_rows(rows, params.seed)
    row_count, fraud_count, copies = count_pooled_rows(row_hashes, rows.labels, federation)
    require_both_classes(row_count, fraud_count, federation)
    fraud_weight = params.get_fraud_weight(row_count, fraud_count)
    scale = min(compute_gradient_scale(row_count, fraud_count, fraud_weight), 4096)
    bins = bin_pooled_rows(rows, federation, params.bins, row_hashes, row_count, copies)
    category_risks = estimate_category_risks(bins, rows.labels, federation)
    space = SplitSpace(bins, category_risks, params.get_cell_count(len(rows.features)))
    max_row_gradient = math.ceil(scale * fraud_weight)
    criterion = SplitCriterion(
        max_depth=params.depth,
        min_hessian=params.min_hessian * max_row_gradient,
        l2=params.l2 * scale,
        max_step=params.max_step,
        offset=params.min_hessian * max_row_gradient,
        max_features=len(rows.features),
        max_row_gradient=max_row_gradient,
        max_row_hessian=math.ceil(max_row_gradient / 4),
        noise=federation.noise,
    )
    prior_odds = fraud_weight * fraud_count / (row_count - fraud_count)
    threshold = SAMPLING_THRESHOLD / copies
    gradients = GradientSampler(
        space.bins, rows.labels, row_hashes, prior_odds, threshold, scale, fraud_weight
    )
    early_stopping = EarlyStopping(params, federation, fraud_weight)
    trees = _grow_pipelined(
        rows, params, space, gradients, criterion, early_stopping, federation, progress
    )
    require_split(trees, "min_hessian")
    return build_from_nodes(Trees, trees, bins, scale).shifted(log_odds_of(prior_odds))


def _grow_pipelined(
    rows: Rows,
    params: BoostingParams,
    space: SplitSpace,
    gradients: GradientSampler,
    criterion: SplitCriterion,
    early_stopping: EarlyStopping,
    federation: Federation,
    progress: Progress,
) -> list[Nodes]:
    """Grow several trees at once, so that a round takes about one round trip for each tree.

    An exchange carries the root of a new tree, a level of each unfinished tree, and the leaves of
    the oldest. A tree's splits are chosen on gradients that include the provisional steps of the
    trees before it. Its leaves are computed last, when all those trees are finished.
    """
    is_validation = get_validation_mask(rows, params, federation) if params.patience else None
    trees: list[Nodes] = []
    unfinished: deque[TreeBatch] = deque()
    exchange_index = 0
    while len(trees) < params.trees:
        gradients.resample(params.seed + federation.private_seed, exchange_index, is_validation)
        exchange_index += 1
        summands: list[Summand] = []
        new_tree = None
        tree_index = len(trees) + len(unfinished)
        if tree_index < params.trees and len(unfinished) < params.pipeline_width:
            sample = gradients.build_sample((t.nodes for t in unfinished), params.learning_rate)
            new_tree = TreeBatch(
                space, space.draw_splits(params.seed, tree_index), sample, criterion
            )
            summands += new_tree.sum_leaves()
        is_finishing = bool(unfinished) and not unfinished[0].open_count
        if is_finishing:
            summands += to_summands(gradients.sum_leaves(unfinished[0].nodes), criterion)
        measures_loss = is_finishing and len(trees) > 0 and is_validation is not None
        if measures_loss:
            odds = gradients.odds[is_validation]
            labels = rows.labels[is_validation]
            summands.append(early_stopping.compute_loss(odds / (1 + odds), labels))

        totals = advance_batches(unfinished, summands, criterion, federation)
        if measures_loss and early_stopping.record_loss(totals.pop()):
            return trees[: early_stopping.best_step]
        if is_finishing:
            (nodes,) = unfinished.popleft().finish(*totals[-2:])
            nodes["step"] *= params.learning_rate
            gradients.set_leaf_steps(nodes["step"])
            trees.append(nodes)
            progress(len(trees), params.trees)
        if new_tree:
            new_tree.set_root_totals(*totals[:2])
            unfinished.append(new_tree)
    return trees
