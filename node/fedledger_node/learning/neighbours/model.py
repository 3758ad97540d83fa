"""The prototype model, which scores a row by a weighted vote of its nearest prototypes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from fedledger_node.features.rows import Feature, Matrix
from fedledger_node.learning.family import Arrays
from fedledger_node.learning.predictors import get_array_size, require_arrays, require_valid
from fedledger_node.learning.sums import clip_features, iter_blocks
from fedledger_node.statistics import portable
from fedledger_node.statistics.arrays import Doubles

MAX_PROTOTYPES = 1 << 14

_MIN_WEIGHT = 1e-9


@dataclass(frozen=True)
class Prototypes:
    """A fitted prototype model. A score is the weighted mean fraud rate of the nearest ones.

    A vote has the weight `weight * (d_next - d)^2`, where `d` is the squared distance and `d_next`
    is that of the nearest excluded prototype. A score is therefore continuous where the set of
    neighbours changes.
    """

    kind: ClassVar[str] = "prototypes"

    limits: Doubles
    scales: Doubles
    """The factors that the clipped features are multiplied by before distances are computed."""
    centres: Doubles
    """The unscaled centroids, of shape (prototypes, features)."""
    rates: Doubles
    """The fraud rate among the rows nearest to each prototype."""
    weights: Doubles
    neighbours: int

    @classmethod
    def load(cls, arrays: Arrays, features: tuple[Feature, ...]) -> Self:
        """Validate untrusted `arrays` against `features` and return the model."""
        prototype_count = get_array_size(arrays, "rates")
        feature_count = len(features)
        shapes = {
            "limits": (feature_count,),
            "scales": (feature_count,),
            "centres": (prototype_count, feature_count),
        }
        shapes |= {"rates": (prototype_count,), "weights": (prototype_count,)}
        require_arrays(arrays, shapes | {"neighbours": (1,)})
        model = cls(
            **{name: arrays[name] for name in shapes}, neighbours=int(arrays["neighbours"][0])
        )
        require_valid(0 < prototype_count <= MAX_PROTOTYPES and model.neighbours > 0, "size")
        require_valid(((model.rates >= 0) & (model.rates <= 1)).all(), "rates")
        require_valid((model.weights >= _MIN_WEIGHT).all() and (model.limits > 0).all(), "numbers")
        return model

    @classmethod
    def union(cls, models: Sequence[Self], weights: Sequence[float]) -> Self:
        """Merge `models` with `weights`, under the weighted mean of their scales.

        Beyond `MAX_PROTOTYPES`, the prototypes of lowest weight are dropped. Over many versions
        those are the oldest.
        """
        pairs = list(zip(models, weights, strict=True))
        votes = np.concatenate([model.weights * weight for model, weight in pairs])
        retained = np.argsort(-votes, kind="stable")[:MAX_PROTOTYPES]
        retained = np.sort(retained[votes[retained] >= _MIN_WEIGHT])
        return cls(
            np.vstack([model.limits for model in models]).max(axis=0),
            np.cumsum([model.scales * weight for model, weight in pairs], axis=0)[-1],
            np.vstack([model.centres for model in models])[retained],
            np.concatenate([model.rates for model in models])[retained],
            votes[retained],
            max(sum(model.neighbours for model in models) * len(retained) // len(votes), 1),
        )

    def arrays(self) -> Arrays:
        """Return the arrays that a model file stores."""
        return vars(self) | {"neighbours": np.array([self.neighbours], np.float64)}

    def shifted(self, log_odds: float) -> Self:
        """Return a copy with `log_odds` added to the log-odds of each prototype's fraud rate."""
        scaled_rates = self.rates * portable.exp(log_odds)
        return replace(self, rates=scaled_rates / (scaled_rates + (1 - self.rates)))

    def scores(self, values: Matrix) -> Doubles:
        """Return the fraud probability of each row of `values`."""
        scores = np.empty(values.shape[1])
        centres = self.centres * self.scales
        neighbour_count = min(self.neighbours, len(centres) - 1)
        for block in iter_blocks(len(scores)):
            distances = compute_distances(
                clip_features(values, block, self.limits).T * self.scales, centres
            )
            nearest = np.argpartition(distances, neighbour_count, axis=1)[:, : neighbour_count + 1]
            distances = np.take_along_axis(distances, nearest, axis=1)
            votes = ((distances[:, -1:] - distances) ** 2 + 1e-30) * self.weights[nearest]
            scores[block] = (votes * self.rates[nearest]).sum(axis=1) / votes.sum(axis=1)
        return scores


def compute_distances(points: Doubles, centres: Doubles) -> Doubles:
    """Return the squared distances from `points` to `centres`, of shape (points, centres).

    Each point's squared norm is omitted, since it does not affect which centres are nearest.
    """
    distances: Doubles = points @ (-2 * centres.T)
    distances += (centres * centres).sum(axis=1)
    return distances
