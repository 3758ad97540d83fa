"""A fitted neural network: its arrays, their validation, and scoring in NumPy."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fedledger_node.features.rows import Feature, Matrix
from fedledger_node.learning.family import Arrays
from fedledger_node.learning.predictors import (
    get_array_size,
    require_arrays,
    require_valid,
    sigmoid,
)
from fedledger_node.learning.sums import clip_features, iter_blocks
from fedledger_node.statistics.arrays import Doubles

MAX_LAYERS = 4
MAX_WIDTH = 1024
BATCH_NORM_EPSILON = 1e-3
"""Added to the variance in batch normalization."""

ACTIVATIONS: dict[str, Any] = {
    "relu": lambda z: z * (z > 0),
    "polynomial": lambda z: z * z / 8 + z / 2 + 1 / 4,
}
"""They accept NumPy and JAX arrays. A model file stores the index, so the order must not change."""


def get_parameter_shapes(
    feature_count: int, width: int, layer_count: int
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each parameter array, for `layer_count` hidden layers of `width` units.

    A hidden layer is a dense layer, then batch normalization, then the activation. Weights have the
    shape (inputs, outputs), and the first layer has `feature_count` inputs.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in range(layer_count):
        shapes[f"weights{layer}"] = (width if layer else feature_count, width)
        shapes |= {f"{part}{layer}": (width,) for part in ("scale", "shift", "mean", "variance")}
    return shapes | {"output": (width,), "bias": (1,)}


@dataclass(frozen=True)
class Network:
    """A fitted multilayer perceptron."""

    kind: ClassVar[str] = "network"

    parameters: dict[str, Doubles]
    """The arrays, in the order of `get_parameter_shapes`."""
    limits: Doubles
    """The clipping limit of each input. A missing value is replaced with zero."""
    activation: str

    @classmethod
    def load(cls, arrays: Arrays, features: tuple[Feature, ...]) -> Self:
        """Validate untrusted `arrays` against `features` and return the model."""
        layer_count = sum(f"weights{layer}" in arrays for layer in range(MAX_LAYERS))
        width = get_array_size(arrays, "output")
        shapes = get_parameter_shapes(len(features), width, layer_count)
        require_arrays(arrays, shapes | {"limits": (len(features),), "activation": (1,)})
        require_valid(layer_count > 0 and 0 < width <= MAX_WIDTH, "size")
        require_valid(
            all((arrays[f"variance{i}"] >= 0).all() for i in range(layer_count)), "variances"
        )
        require_valid((arrays["limits"] > 0).all(), "limits")
        require_valid(arrays["activation"][0] in range(len(ACTIVATIONS)), "activation")
        activation = list(ACTIVATIONS)[int(arrays["activation"][0])]
        return cls({name: arrays[name] for name in shapes}, arrays["limits"], activation)

    def arrays(self) -> Arrays:
        """Return the arrays that a model file stores."""
        activation_index = np.array([list(ACTIVATIONS).index(self.activation)], np.float64)
        return self.parameters | {"limits": self.limits, "activation": activation_index}

    def shifted(self, log_odds: float) -> Self:
        """Return a copy with `log_odds` added to the output bias."""
        bias = self.parameters["bias"] + log_odds
        return replace(self, parameters=self.parameters | {"bias": bias})

    @cached_property
    def dense_layers(self) -> list[tuple[Doubles, Doubles]]:
        """Each layer's weights and biases, with batch normalization folded in; the output last."""
        parameters = self.parameters
        layers = []
        for i in range(sum(name.startswith("weights") for name in parameters)):
            factor = parameters[f"scale{i}"] / np.sqrt(
                parameters[f"variance{i}"] + BATCH_NORM_EPSILON
            )
            layers.append(
                (
                    parameters[f"weights{i}"] * factor,
                    parameters[f"shift{i}"] - parameters[f"mean{i}"] * factor,
                )
            )
        return [*layers, (parameters["output"][:, None], parameters["bias"])]

    def scores(self, values: Matrix) -> Doubles:
        """Return the fraud probability of each row of `values`."""
        log_odds = np.empty(values.shape[1])
        *hidden, (output, bias) = self.dense_layers
        # Several layers of the polynomial activation can overflow.
        with np.errstate(over="ignore", invalid="ignore"):
            for block in iter_blocks(len(log_odds)):
                activations = clip_features(values, block, self.limits).T
                for weights, biases in hidden:
                    activations = ACTIVATIONS[self.activation](activations @ weights + biases)
                log_odds[block] = (activations @ output + bias)[:, 0]
        return sigmoid(np.nan_to_num(log_odds))
