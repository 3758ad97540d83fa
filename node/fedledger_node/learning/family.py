"""The interfaces that a model family implements, and the parameters that families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from fedledger_node.features.fitting import TREE_ENCODINGS, Encodings
from fedledger_node.features.rows import Feature, Matrix, Rows
from fedledger_node.federation.quantiles import SIGNIFICANCE_SIGMAS
from fedledger_node.federation.seam import COUNT, Federation
from fedledger_node.statistics.arrays import Doubles
from fedledger_registry.errors import InvalidInputError

Arrays = dict[str, NDArray[Any]]

Progress = Callable[[int, int], None]
"""A callback that receives the number of completed steps and the total number of steps."""


def ignore_progress(completed_steps: int, total_steps: int) -> None:
    """Do nothing: the `Progress` callback for a caller that reports no progress."""


class Params(BaseModel):
    """The parameters that every family has. The field names are keys in signed plans."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    usual_bounds: ClassVar[dict[str, tuple[float, float]]] = {}
    """The default minimum and maximum of a parameter, which an agreement may override."""

    seed: int = Field(0, ge=0, lt=2**53)
    blur: float = Field(
        1.0, ge=0, le=16, description="The noise multiplier, relative to one row's sensitivity."
    )
    steps: int = Field(1, ge=1, le=1000, description="The number of aggregation steps.")


class WeightedParams(Params):
    """The parameters of a family with a class weight. As in scikit-learn, scores rise with it."""

    class_weight: Annotated[float, Field(ge=1, le=1e4)] | Literal["balanced"] = Field(
        1.0, description="The weight of a fraud, relative to a legitimate row."
    )

    def get_fraud_weight(self, row_count: int, fraud_count: int) -> float:
        """Return the weight of one fraud, given the pooled `row_count` and `fraud_count`.

        The weight is at least one, and multiplies the sensitivity of a sum.
        """
        if self.class_weight == "balanced":
            return min(max((row_count - fraud_count) / max(fraud_count, 1), 1.0), 1e4)
        return self.class_weight


class StoppingParams(Params):
    """The parameters of a family with early stopping; see `learning.stopping`."""

    patience: int = Field(
        0, ge=0, le=1000, description="Steps without improvement before stopping; 0 disables it."
    )
    validation: float = Field(0.1, ge=0.01, le=0.5, description="The fraction of rows held out.")


class Predictor(Protocol):
    """A fitted model: its parameter arrays and its scoring function."""

    kind: ClassVar[str]
    """The name under which a model file stores this class."""

    @classmethod
    def load(cls, arrays: Arrays, features: tuple[Feature, ...]) -> Self:
        """Build a predictor from untrusted arrays, checking everything that `scores` relies on.

        Args:
            arrays: The arrays of a model file or of another bank's model.
            features: The encoded features that the model takes.

        Raises:
            InvalidInputError: If the arrays are malformed.
        """

    def arrays(self) -> Arrays:
        """Return the arrays that a model file stores, which `load` accepts."""

    def shifted(self, log_odds: float) -> Self:
        """Return a copy whose log-odds are higher by `log_odds`, to correct the base rate."""

    def scores(self, values: Matrix) -> Doubles:
        """Return the fraud probability of each row. `values` has the shape (features, rows)."""


class Learner(Protocol):
    """One bank's local trainer for a model whose parameters can be averaged as a vector."""

    @property
    def initial(self) -> Doubles:
        """The parameter vector before the first step, with the same bits at every bank."""

    @property
    def weight(self) -> int:
        """The number of rows that this bank trains on; zero if it cannot train on them."""

    @property
    def row_bound(self) -> float | Doubles | None:
        """The bound on one row's contribution to `weight` times an update, or None if unbounded.

        An array gives a bound for each element. The noise is proportional to the bound.
        """

    def improve(self, vector: Doubles, step: int) -> Doubles:
        """Train on this bank's rows from `vector`, at index `step`, and return the new vector."""

    def predictor(self, vector: Doubles) -> Predictor:
        """Return the model for `vector`, using only arithmetic that is the same on every CPU."""


@dataclass(frozen=True)
class Averaged:
    """Averaged mode for a parameter vector, by secure aggregation or by a robust rule."""

    learner: Callable[[Rows, Any, Federation, Any], Learner]
    """Builds the learner from the rows, parameters, federation and warm-start model (or None)."""


@dataclass(frozen=True)
class United:
    """Averaged mode that merges local trees or prototypes. Members see each bank's local model."""

    predictor: type[Predictor]
    """The class that `fit` returns. Its `load` validates every other bank's arrays."""
    fit: Callable[[Rows, Any, Any], Predictor | None]
    """Fits a bank's local model, or returns None if the bank has nothing to add.

    It takes the rows, the parameters (with a new seed at each step) and the current model or None.
    """
    union: Callable[[Sequence[Any], Sequence[float]], Predictor]
    """Merges predictors with the given weights, with the same bits on every CPU.

    The weights are positive, and must not be normalized.
    """
    additive: bool = False
    """Whether `fit` returns only an increment to the log-odds of the current model.

    If so, the current model enters the union with a weight of one, in addition to the banks'
    weights. Otherwise all the weights sum to one.
    """
    needs_both_classes: bool = True
    """Whether a bank that lacks a class is skipped and gets no weight."""


@dataclass(frozen=True)
class Family:
    """A model family: its parameters, its training algorithms and its capabilities."""

    params: type[Params]
    fit: Callable[[Rows, Any, Federation, Progress], Predictor]
    """Trains in joint mode, from the rows, parameters, federation and progress callback."""
    encodings: Encodings = TREE_ENCODINGS
    """The default feature encodings, which a task may override for each feature."""
    averaged: Averaged | United | None = None
    """How the family trains in averaged mode, or None if it has only joint mode."""
    shardable: bool = False
    """Whether joint mode gives the same bytes when a bank's rows are partitioned among workers.

    That holds if every sum adds integers that each row determines by itself.
    """
    selects_splits: bool = False
    """Whether joint mode has the hub rank split candidates, which the agreement must allow."""
    membership_visible_modes: tuple[str, ...] = ()
    """The modes whose totals can show that a known row was trained on, more clearly than a pooled
    model's file would. They need the term `membership_visible`. List every mode that sums a
    `Learner` without a `row_bound`."""

    @property
    def merges_models(self) -> bool:
        """Whether averaged mode merges the local models, which makes them visible to members."""
        return isinstance(self.averaged, United)

    @property
    def modes(self) -> tuple[str, ...]:
        """The training modes that the family supports."""
        return ("joint", "averaged") if self.averaged else ("joint",)


def require_both_classes(row_count: int, fraud_count: int, federation: Federation) -> None:
    """Check that the pooled rows hold both classes. A single bank may lack either class.

    Args:
        row_count: The pooled number of rows.
        fraud_count: The pooled number of frauds.
        federation: The banks that were counted, for the noise level.

    Raises:
        InvalidInputError: If the count of a class cannot be distinguished from noise.
    """
    for name, count in (("frauds", fraud_count), ("legitimate rows", row_count - fraud_count)):
        if count <= SIGNIFICANCE_SIGMAS * federation.noise:
            raise InvalidInputError(
                f"The banks' training rows hold no {name}, or too few to detect under the noise.",
                "Check the label column, or add rows.",
            )


def make_zero_weight_error() -> InvalidInputError:
    """Return the error for an averaged round in which no bank could train."""
    return InvalidInputError(
        "No bank could train a local model, so all weights are zero.",
        "Averaged mode needs a bank with enough rows of both classes. Joint mode needs that only "
        "of the pooled rows.",
    )


def count_classes(rows: Rows, federation: Federation) -> tuple[int, int]:
    """Return the row count and the fraud count of all banks' `rows`, using one sum.

    Raises:
        InvalidInputError: If the count of a class cannot be distinguished from noise.
    """
    fraud_count = int(np.count_nonzero(rows.labels))
    totals = federation.sum(
        np.array([len(rows.labels) - fraud_count, fraud_count], np.int64), COUNT
    )
    row_count = int(totals.sum())
    fraud_count = int(totals[1])
    require_both_classes(row_count, fraud_count, federation)
    return row_count, fraud_count
