"""The fitted transforms that a model file stores: an encoder per feature, and PCA projections."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, model_validator

from fedledger_node.data.documents import FrozenModel
from fedledger_node.features.rows import MAX_CATEGORIES, Feature, Matrix
from fedledger_node.statistics.arrays import Float32Array

_CLIP_LIMIT = 1e30
_PROJECTION_BATCH_SIZE = 1 << 12


def _validate_increasing(values: tuple[float, ...]) -> tuple[float, ...]:
    if list(values) != sorted(set(values)):
        raise ValueError("must be strictly increasing")
    return values


IncreasingValues = Annotated[
    tuple[float, ...], AfterValidator(_validate_increasing), Field(max_length=1_024)
]


def compute_signed_log(values: Float32Array) -> Float32Array:
    """Return `sign(x) * log(1 + |x|)` for each of `values`."""
    from fedledger_node.statistics.portable import log

    return np.copysign(log(1 + np.abs(values, dtype=np.float64)), values).astype(np.float32)


def _write_one_hot(codes: NDArray[np.generic], out: Matrix) -> None:
    out[:] = codes == np.arange(len(out))[:, None]


class NumberEncoder(FrozenModel):
    """Imputes missing values, applies a log or rank transform, then centres and scales."""

    encoding: Literal["number"]
    fill: float | None = None
    """The value that replaces a missing value."""
    log: bool = False
    knots: IncreasingValues = ()
    """The values whose ranks are `ranks`. Ranks between knots are interpolated linearly."""
    ranks: IncreasingValues = ()
    centre: float = 0.0
    spread: float = Field(1.0, gt=0)

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if len(self.knots) != len(self.ranks):
            raise ValueError("knots and ranks differ in length")
        return self

    @property
    def is_identity(self) -> bool:
        """Whether the encoder leaves every value unchanged."""
        has_transform = self.fill is not None or self.log or self.knots
        return not has_transform and (self.centre, self.spread) == (0, 1)

    def get_encoded_features(self, name: str) -> list[Feature]:
        """Return the single output feature of the task feature `name`."""
        return [Feature(name)]

    def encode(self, values: Float32Array, out: Matrix) -> None:
        """Write the transformed `values` to `out[0]`."""
        if self.fill is not None:
            values = np.where(np.isnan(values), np.float32(self.fill), values)
        if self.log:
            values = compute_signed_log(values)
        if self.knots:
            values = self._interpolate_ranks(values)
        if (self.centre, self.spread) == (0, 1):
            out[0] = values
        else:
            scaled = (values.astype(np.float64) - self.centre) / self.spread
            np.clip(scaled, -_CLIP_LIMIT, _CLIP_LIMIT, out=out[0])

    def _interpolate_ranks(self, values: Float32Array) -> Float32Array:
        # `np.interp` may use a fused multiply-add, whose rounding differs between processors.
        knots = np.array(self.knots)
        ranks = np.array(self.ranks)
        slopes = np.append(np.diff(ranks) / np.diff(knots), 0)
        clipped = np.clip(values.astype(np.float64), knots[0], knots[-1])
        lower = np.searchsorted(knots, clipped, "right") - 1
        return np.asarray(ranks[lower] + slopes[lower] * (clipped - knots[lower]), np.float32)


class CyclicEncoder(FrozenModel):
    """Encodes a periodic value as its sine and cosine, so that 23:00 is close to 00:00."""

    encoding: Literal["cyclic"]
    period: float = Field(gt=0)
    filled: bool = False
    """Whether a missing value is encoded as (0, 0) instead of NaN."""

    def get_encoded_features(self, name: str) -> list[Feature]:
        """Return the sine and cosine features of the task feature `name`."""
        return [Feature(f"{name}:sin"), Feature(f"{name}:cos")]

    def encode(self, values: Float32Array, out: Matrix) -> None:
        """Write the sine of `values` to `out[0]` and the cosine to `out[1]`."""
        from fedledger_node.statistics.portable import compute_sine

        turns = values.astype(np.float64) / self.period
        out[0] = compute_sine(turns)
        out[1] = compute_sine(turns + 0.25)
        if self.filled:
            np.nan_to_num(out, copy=False)


class BinEncoder(FrozenModel):
    """One-hot encodes the bin of a number. A missing value is in no bin."""

    encoding: Literal["bins"]
    edges: IncreasingValues = ()

    def get_encoded_features(self, name: str) -> list[Feature]:
        """Return one indicator feature per bin of the task feature `name`."""
        return [Feature(f"{name}:bin{index}") for index in range(len(self.edges) + 1)]

    def encode(self, values: Float32Array, out: Matrix) -> None:
        """Write the bin indicators of `values` to `out`."""
        bin_indices = np.searchsorted(self.edges, values, "right")
        _write_one_hot(np.where(np.isnan(values), -1, bin_indices), out)


class CategoryEncoder(FrozenModel):
    """Passes category codes through, or one-hot encodes them. The last code means "other"."""

    encoding: Literal["code", "one_hot"]
    count: int = Field(ge=1, le=MAX_CATEGORIES)

    def get_encoded_features(self, name: str) -> list[Feature]:
        """Return the categorical feature `name`, or one indicator feature per code."""
        if self.encoding == "code":
            return [Feature(name, self.count)]
        return [Feature(f"{name}:{code}") for code in range(self.count)]

    def encode(self, values: Float32Array, out: Matrix) -> None:
        """Write the codes in `values`, or their indicators, to `out`."""
        if self.encoding == "code":
            out[0] = values
        else:
            _write_one_hot(values, out)


Encoder = Annotated[
    NumberEncoder | CyclicEncoder | BinEncoder | CategoryEncoder, Field(discriminator="encoding")
]


class Projection(FrozenModel):
    """A fitted PCA step, which computes `weights @ (x - means)` and imputes the mean."""

    means: tuple[float, ...]
    weights: tuple[tuple[float, ...], ...]

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if any(len(row) != len(self.means) for row in self.weights):
            raise ValueError("weights and means differ in length")
        return self

    def apply(self, columns: Sequence[Float32Array]) -> Matrix:
        """Return the principal components of `columns`, with shape (components, rows)."""
        from fedledger_node.statistics.portable import multiply_matrices

        weights = np.array(self.weights)
        means = np.array(self.means)[:, None]
        components = np.empty((len(weights), len(columns[0])), np.float32)
        for start in range(0, components.shape[1], _PROJECTION_BATCH_SIZE):
            batch = slice(start, start + _PROJECTION_BATCH_SIZE)
            centred = np.nan_to_num(np.array([column[batch] for column in columns]) - means)
            components[:, batch] = np.clip(
                multiply_matrices(weights, centred), -_CLIP_LIMIT, _CLIP_LIMIT
            )
        return components
