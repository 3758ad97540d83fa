"""Training of prototypes by federated k-means.

No row is ever used as a centroid: the centroids start from the mean and are split repeatedly.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger_node.features.fitting import DENSE_ENCODINGS
from fedledger_node.features.rows import Matrix, Rows
from fedledger_node.federation.seam import COUNT, Alone, Federation
from fedledger_node.learning.deterministic_random import generate_normal, hash_rows
from fedledger_node.learning.family import (
    Family,
    Progress,
    United,
    WeightedParams,
    count_classes,
    ignore_progress,
)
from fedledger_node.learning.feature_scaling import compute_feature_scales
from fedledger_node.learning.neighbours.model import Prototypes, compute_distances
from fedledger_node.learning.sums import clip_features, compute_clip_limits, iter_blocks, sum_floats
from fedledger_node.statistics.arrays import Doubles, IndexArray
from fedledger_registry.errors import InvalidInputError

# k-means runs on a sample of at most this many rows for each prototype.
_SAMPLE_ROWS_PER_PROTOTYPE = 200
_ITERATIONS_PER_SPLIT = 3


class NeighbourParams(WeightedParams):
    """The parameters of the nearest-neighbour family."""

    usual_bounds: ClassVar = {"prototypes": (1, 1024), "prototype_rows": (10, 1e6)}

    prototypes: int = Field(256, ge=1, le=4096, description="The maximum for each group of rows.")
    prototype_rows: int = Field(10, ge=2, le=10**6, description="The minimum rows per prototype.")
    neighbours: int = Field(5, ge=1, le=100)


@dataclass(frozen=True)
class _FeatureSpace:
    """A bank's rows, with the limits and scales under which distances are computed."""

    values: Matrix
    limits: Doubles
    scales: Doubles

    def find_nearest(self, row_indices: IndexArray, centres: Doubles) -> IndexArray:
        scaled_centres = centres * self.scales
        nearest_by_block = [
            compute_distances(
                clip_features(self.values, block, self.limits).T * self.scales, scaled_centres
            ).argmin(1)
            for block in iter_blocks(row_indices)
        ]
        return np.concatenate([np.empty(0, np.intp), *nearest_by_block])


def fit_prototypes(
    rows: Rows, params: NeighbourParams, federation: Federation, progress: Progress
) -> Prototypes:
    """Fit prototypes in joint mode.

    Args:
        rows: This bank's training rows.
        params: The family's parameters.
        federation: The banks of the round.
        progress: Called after each of the three stages.

    Returns:
        The fitted model, which is the same at every bank.

    Raises:
        InvalidInputError: If a class has too few rows for one prototype.
    """
    model = _try_fit_prototypes(rows, params, federation, progress)
    if model is None:
        raise InvalidInputError(
            f"A class has too few rows for a prototype of {params.prototype_rows} rows.",
            "Train on more rows, or lower prototype_rows.",
        )
    return model


def _fit_local_prototypes(
    rows: Rows, params: NeighbourParams, start: Prototypes | None
) -> Prototypes | None:
    return _try_fit_prototypes(rows, params, Alone(), ignore_progress)


def _try_fit_prototypes(
    rows: Rows, params: NeighbourParams, federation: Federation, progress: Progress
) -> Prototypes | None:
    """Return the prototypes, or None if a class has too few rows for one."""
    row_count, fraud_count = count_classes(rows, federation)
    limits = compute_clip_limits(rows.values, row_count, federation)
    space = _FeatureSpace(rows.values, limits, compute_feature_scales(rows, limits, federation))
    draws = hash_rows(rows, params.seed) / 2.0**32

    def cluster_rows(row_indices: IndexArray) -> Doubles:
        pooled_count = max(int(federation.sum(np.array([len(row_indices)], np.int64), COUNT)[0]), 1)
        sample = row_indices[
            draws[row_indices] * pooled_count < _SAMPLE_ROWS_PER_PROTOTYPE * params.prototypes
        ]
        return _run_k_means(space, sample, params, federation)

    legitimate = np.flatnonzero(~rows.labels)
    groups = [cluster_rows(np.flatnonzero(rows.labels)), cluster_rows(legitimate)]
    if not all(map(len, groups)):
        return None
    progress(1, 3)
    # Legitimate rows that resemble frauds are too rare to get prototypes unless they are clustered
    # separately.
    is_near_fraud = space.find_nearest(legitimate, np.vstack(groups)) < len(groups[0])
    groups.append(cluster_rows(legitimate[is_near_fraud]))
    progress(2, 3)

    centres = np.vstack(groups)
    assignments = space.find_nearest(np.arange(len(rows.labels)), centres)
    local_counts = np.bincount(2 * assignments + rows.labels, minlength=2 * len(centres))
    counts = np.maximum(federation.sum(local_counts.reshape(-1, 2), COUNT), 0)
    # The fraud rate of a small cluster would reveal the labels of its rows.
    is_large_enough = counts.sum(axis=1) >= params.prototype_rows
    progress(3, 3)
    if not is_large_enough.any():
        return None
    weighted_frauds = counts[is_large_enough, 1] * params.get_fraud_weight(row_count, fraud_count)
    rates = weighted_frauds / (weighted_frauds + counts[is_large_enough, 0])
    return Prototypes(
        limits,
        space.scales,
        centres[is_large_enough],
        rates,
        np.ones(len(rates)),
        params.neighbours,
    )


def _run_k_means(
    space: _FeatureSpace, row_indices: IndexArray, params: NeighbourParams, federation: Federation
) -> Doubles:
    """Return centroids, by alternating splits and Lloyd iterations (Linde, Buzo and Gray, 1980)."""
    centres, counts = _update_centres(
        space, row_indices, np.zeros((1, len(space.limits))), params, federation
    )
    for level in range(params.prototypes.bit_length() + 1):
        largest = np.argsort(-counts, kind="stable")[: params.prototypes - len(centres)]
        to_split = largest[counts[largest] >= 3 * params.prototype_rows]
        if not len(to_split):
            break
        perturbation = 1e-3 * generate_normal(
            centres[to_split].shape, params.seed, f"split {level}"
        )
        centres = np.vstack([centres, centres[to_split] + perturbation])
        for _ in range(_ITERATIONS_PER_SPLIT):
            centres, counts = _update_centres(space, row_indices, centres, params, federation)
    return centres


def _update_centres(
    space: _FeatureSpace,
    row_indices: IndexArray,
    centres: Doubles,
    params: NeighbourParams,
    federation: Federation,
) -> tuple[Doubles, IndexArray]:
    """Run one Lloyd iteration, and return the centroids and sizes of the large enough clusters.

    The rows of smaller clusters never enter a sum of feature values.
    """
    if not len(centres):
        return centres, np.empty(0, np.intp)
    assignments = space.find_nearest(row_indices, centres)
    counts = federation.sum(np.bincount(assignments, minlength=len(centres)), COUNT)
    is_large_enough = counts >= params.prototype_rows + 2 * federation.noise
    local_sums = np.array(
        [
            np.bincount(assignments, column, len(centres))
            for column in clip_features(space.values, row_indices, space.limits)
        ]
    )
    sums = sum_floats(np.ascontiguousarray(local_sums.T[is_large_enough]), space.limits, federation)
    return sums / counts[is_large_enough, None], counts[is_large_enough]


KNN = Family(
    NeighbourParams,
    fit_prototypes,
    replace(DENSE_ENCODINGS, scale="log"),
    United(Prototypes, _fit_local_prototypes, Prototypes.union),
)
