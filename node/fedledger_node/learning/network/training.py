"""Training of the neural network by federated averaging, which also serves as its joint mode."""

import math
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedledger_node.features.fitting import DENSE_ENCODINGS
from fedledger_node.features.rows import Rows
from fedledger_node.federation.seam import Federation
from fedledger_node.learning.averaging.vectors import fit_by_averaging
from fedledger_node.learning.deterministic_random import generate_uniform
from fedledger_node.learning.family import (
    Averaged,
    Family,
    StoppingParams,
    WeightedParams,
    count_classes,
)
from fedledger_node.learning.network.model import (
    MAX_LAYERS,
    MAX_WIDTH,
    Network,
    get_parameter_shapes,
)
from fedledger_node.learning.predictors import derive_warm_start_seed, log_odds_of
from fedledger_node.learning.sums import clip_features
from fedledger_node.statistics.arrays import Doubles
from fedledger_registry.errors import InvalidInputError, build_missing_extra_error

# Inputs are clipped to this many standard deviations.
_INPUT_LIMIT = 6.0
# Frauds are oversampled to this fraction of a batch. Row weights correct for that.
_MIN_BATCH_FRAUD_FRACTION = 1 / 16


class NetworkParams(WeightedParams, StoppingParams):
    """The parameters of the neural network."""

    usual_bounds: ClassVar = {"width": (1, 512), "batches": (1, 200)}

    steps: int = Field(40, ge=1, le=1000, description="The number of averaging steps.")
    batches: int = Field(25, ge=1, le=500, description="The batches per bank and step.")
    batch_size: int = Field(256, ge=16, le=1024)
    layers: int = Field(2, ge=1, le=MAX_LAYERS, description="The number of hidden layers.")
    width: int = Field(256, ge=1, le=MAX_WIDTH)
    activation: Literal["relu", "polynomial"] = "relu"
    dropout: float = Field(0.3, ge=0, le=0.9)
    learning_rate: float = Field(0.001, gt=0, le=1, description="It decays linearly to zero.")
    proximal: float = Field(0.0, ge=0, le=1e6, description="The FedProx proximal coefficient.")


class _NetworkLearner:
    """A `Learner` whose vector is all the network's parameter arrays, concatenated."""

    row_bound = None

    def __init__(
        self, rows: Rows, params: NetworkParams, federation: Federation, start: Network | None
    ) -> None:
        self._descent = _import_descent()
        self._rows = rows
        self._params = params
        row_count, fraud_count = count_classes(rows, federation)
        self._fraud_weight = params.get_fraud_weight(row_count, fraud_count)
        self._shapes = get_parameter_shapes(len(rows.features), params.width, params.layers)
        self._limits = np.full(len(rows.features), _INPUT_LIMIT)
        self._class_indices = np.flatnonzero(~rows.labels), np.flatnonzero(rows.labels)
        self._optimizer_state: Any = None
        self._seed = derive_warm_start_seed(params.seed, start)
        self.weight = len(rows.labels)
        if start is None:
            parameters = self._init_parameters(
                self._fraud_weight * fraud_count / (row_count - fraud_count)
            )
        else:
            parameters = start.parameters
            shapes = {name: array.shape for name, array in parameters.items()}
            if (shapes, start.activation) != (self._shapes, params.activation):
                raise InvalidInputError(
                    f"The start version does not have layers={params.layers}, "
                    f"width={params.width} and activation={params.activation!r}.",
                    "Set these parameters to the values of that version's round.",
                )
        self.initial = self._flatten(parameters)

    def improve(self, vector: Doubles, step: int) -> Doubles:
        params = self._params
        global_parameters = self._unflatten(vector.astype(np.float32))
        local_parameters, self._optimizer_state = self._descent.run_local_steps(
            global_parameters,
            self._optimizer_state or self._descent.init_optimizer_state(global_parameters),
            self._sample_batches(step),
            params.learning_rate * (1 - step / params.steps),
            params.dropout,
            params.proximal,
            params.activation,
        )
        return self._flatten(local_parameters)

    def predictor(self, vector: Doubles) -> Network:
        parameters = {
            name: np.maximum(array, 0) if name.startswith("variance") else array
            for name, array in self._unflatten(vector).items()
        }
        return Network(parameters, self._limits, self._params.activation)

    def _init_parameters(self, odds: float) -> dict[str, Doubles]:
        parameters = {}
        for name, shape in self._shapes.items():
            if name.startswith(("weights", "output")):
                draws = 2 * generate_uniform(shape, self._params.seed, name) - 1
                parameters[name] = draws / math.sqrt(shape[0])
            else:
                parameters[name] = np.full(shape, float(name.startswith(("scale", "variance"))))
        return parameters | {"bias": np.array([log_odds_of(odds)])}

    def _sample_batches(self, step: int) -> tuple[Any, ...]:
        """Sample one step's batches, oversampling and downweighting frauds so each has some."""
        params = self._params
        legitimate, frauds = self._class_indices
        rng = np.random.default_rng([self._seed, step, self.weight])
        batch_size = params.batch_size
        fraud_rate = len(frauds) / self.weight
        frauds_per_batch = (
            round(max(fraud_rate, _MIN_BATCH_FRAUD_FRACTION) * batch_size) if len(frauds) else 0
        )
        row_indices = np.hstack(
            [
                rng.choice(legitimate, (params.batches, batch_size - frauds_per_batch)),
                rng.choice(frauds, (params.batches, frauds_per_batch)),
            ]
        )
        inputs = clip_features(self._rows.values, row_indices.ravel(), self._limits).T.astype(
            np.float32
        )
        labels = self._rows.labels[row_indices]
        weights = np.where(
            labels,
            self._fraud_weight * fraud_rate / max(frauds_per_batch, 1),
            (1 - fraud_rate) / max(batch_size - frauds_per_batch, 1),
        )
        shape = params.batches, params.layers, batch_size, params.width
        dropout_bytes = np.frombuffer(rng.bytes(math.prod(shape)), np.uint8).reshape(shape)
        return (
            inputs.reshape(*row_indices.shape, -1),
            labels.astype(np.float32),
            weights,
            dropout_bytes,
        )

    def _flatten(self, parameters: dict[str, Any]) -> Doubles:
        return np.concatenate(
            [np.ravel(parameters[name]) for name in self._shapes], dtype=np.float64
        )

    def _unflatten(self, vector: Any) -> dict[str, Any]:
        ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        segments = zip(self._shapes.items(), np.split(vector, ends[:-1]), strict=True)
        return {name: array.reshape(shape) for (name, shape), array in segments}


def _import_descent() -> ModuleType:
    try:
        from fedledger_node.learning.network import descent
    except ImportError:
        raise build_missing_extra_error(
            "neural", "Training a neural network needs JAX and Optax."
        ) from None
    return descent


_AVERAGED = Averaged(_NetworkLearner)

NEURAL_NETWORK = Family(
    NetworkParams,
    partial(fit_by_averaging, _AVERAGED),
    replace(DENSE_ENCODINGS, scale="log"),
    _AVERAGED,
    membership_visible_modes=("joint", "averaged"),
)
