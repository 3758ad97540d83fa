"""A linear model over the features, or over random Fourier features of them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from fedledger_node.features.rows import Feature, Matrix
from fedledger_node.learning.family import Arrays
from fedledger_node.learning.predictors import (
    get_array_size,
    require_arrays,
    require_valid,
    sigmoid,
)
from fedledger_node.learning.sums import clip_features, iter_blocks
from fedledger_node.statistics.arrays import Doubles, FloatArray, IndexArray

MAX_TERMS = 2048


@dataclass(frozen=True)
class Basis:
    """The terms of a linear model: the clipped features `x`, or `cos(frequencies @ x + phases)`."""

    limits: Doubles
    frequencies: Doubles
    phases: Doubles
    """Empty, like `frequencies`, if the basis has no Fourier features."""

    @classmethod
    def from_limits(cls, limits: Doubles) -> Self:
        """Return the basis whose terms are the features themselves, clipped to `limits`."""
        return cls(limits, np.empty((0, len(limits))), np.empty(0))

    @property
    def bounds(self) -> Doubles:
        """The maximum magnitude of each term."""
        return np.ones(len(self.phases)) if len(self.phases) else self.limits

    def compute_terms(
        self, values: Matrix, row_indices: IndexArray, single_precision: bool = False
    ) -> FloatArray:
        """Evaluate the basis on some rows.

        Args:
            values: The feature matrix, of shape (features, rows).
            row_indices: The rows to evaluate.
            single_precision: Whether to allow float32, in which a cosine is many times faster.

        Returns:
            A matrix of shape (terms, selected rows).
        """
        inputs = clip_features(values, row_indices, self.limits)
        if not len(self.phases):
            return inputs
        dtype = np.float32 if single_precision else np.float64
        angles: NDArray[Any] = np.matmul(self.frequencies, inputs, dtype=dtype)
        angles += self.phases.astype(dtype)[:, None]
        np.cos(angles, out=angles)
        return angles

    def compute_margins(
        self, values: Matrix, vector: Doubles, single_precision: bool = False
    ) -> Doubles:
        """Return the margin of each row of `values`, for a `vector` of term weights and a bias."""
        margins = np.full(values.shape[1], vector[-1])
        if vector[:-1].any():
            for row_indices in iter_blocks(len(margins)):
                terms = self.compute_terms(values, row_indices, single_precision)
                margins[row_indices] += vector[:-1].astype(terms.dtype) @ terms
        return margins


@dataclass(frozen=True)
class Linear:
    """A fitted linear model. A row's log-odds are `slope * margin + offset`."""

    kind: ClassVar[str] = "linear"

    basis: Basis
    vector: Doubles
    """The weight of each term, followed by the bias."""
    slope: float = 1.0
    offset: float = 0.0

    @classmethod
    def load(cls, arrays: Arrays, features: tuple[Feature, ...]) -> Self:
        """Validate untrusted `arrays` against `features` and return the model."""
        feature_count = len(features)
        component_count = get_array_size(arrays, "phases")
        shapes = {
            "limits": (feature_count,),
            "frequencies": (component_count, feature_count),
            "phases": (component_count,),
        }
        require_arrays(
            arrays, shapes | {"vector": ((component_count or feature_count) + 1,), "link": (2,)}
        )
        require_valid((arrays["limits"] > 0).all() and component_count <= MAX_TERMS, "limits")
        basis = Basis(**{name: arrays[name] for name in shapes})
        return cls(basis, arrays["vector"], *arrays["link"].tolist())

    def arrays(self) -> Arrays:
        """Return the arrays that a model file stores."""
        link = np.array([self.slope, self.offset], np.float64)
        return vars(self.basis) | {"vector": self.vector, "link": link}

    def shifted(self, log_odds: float) -> Self:
        """Return a copy with `log_odds` added to the offset."""
        return replace(self, offset=self.offset + log_odds)

    def scores(self, values: Matrix) -> Doubles:
        """Return the fraud probability of each row of `values`."""
        return sigmoid(self.slope * self.basis.compute_margins(values, self.vector) + self.offset)
