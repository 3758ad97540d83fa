"""Supervised feature scaling, so that distances between rows reflect class separation."""

import math

import numpy as np

from fedledger_node.features.rows import Rows
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.sums import clip_features, iter_blocks, sum_floats
from fedledger_node.statistics.arrays import Doubles

# The floor is above zero because a feature may matter only in interaction with others.
_MIN_RELEVANCE = 0.05


def compute_feature_scales(rows: Rows, limits: Doubles, federation: Federation) -> Doubles:
    """Compute a scale for each encoded feature, using two sums.

    A scale grows with the difference between the classes' means and standard deviations. After
    scaling, the features' variances sum to one, with both classes weighted equally.

    Args:
        rows: This bank's training rows.
        limits: The clipping limit of each feature.
        federation: The banks to pool the moments over.

    Returns:
        The factor to multiply each clipped feature by.
    """
    local_moments = np.zeros((2, 3, len(limits)))
    for sums, label in zip(local_moments, (False, True), strict=True):
        for block in iter_blocks(np.flatnonzero(rows.labels == label)):
            inputs = clip_features(rows.values, block, limits)
            sums[0] += len(block)
            sums[1] += inputs.sum(axis=1)
            sums[2] += np.einsum("ij,ij->i", inputs, inputs)
    counts = np.maximum(sum_floats(local_moments[:, 0, :1], 1.0, federation), 1)
    moments = sum_floats(local_moments[:, 1:], np.array([limits, limits * limits]), federation)
    means = moments[:, 0] / counts
    mean_squares = moments[:, 1] / counts
    variance_floor = (federation.noise / counts + 1e-9) * limits * limits
    deviations = np.sqrt(np.maximum(mean_squares - means * means, variance_floor))
    mean_difference = means[1] - means[0]
    deviation_difference = deviations[1] - deviations[0]
    class_variances = deviations * deviations
    variance = (class_variances[0] + class_variances[1]) / 2 + mean_difference * mean_difference / 4

    # The encoded features of one source feature, such as its one-hot columns, share a scale.
    names = [feature.name.partition(":")[0] for feature in rows.features]
    source_indices = np.unique(names, return_inverse=True)[1]
    source_variance = np.bincount(source_indices, variance)
    distance = mean_difference * mean_difference + deviation_difference * deviation_difference
    separation = np.bincount(source_indices, distance) / source_variance
    # A numeric feature whose values are small only because of its unit must not count for less.
    min_variance = np.where(np.bincount(source_indices) == 1, np.minimum(source_variance, 1), 1)
    legitimate_variance = np.maximum(np.bincount(source_indices, class_variances[0]), min_variance)
    source_scales = (np.sqrt(separation) + _MIN_RELEVANCE) / np.sqrt(legitimate_variance)
    scales: Doubles = source_scales[source_indices]
    return scales / math.sqrt(math.fsum(scales * scales * variance))
