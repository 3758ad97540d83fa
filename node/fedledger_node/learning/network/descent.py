"""A bank's local gradient descent. This is the only module that imports JAX and Optax."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped, unused-ignore]

from fedledger_node.learning.network.model import ACTIVATIONS, BATCH_NORM_EPSILON

Parameters = dict[str, Any]

_ADAM = optax.scale_by_adam()
_BATCH_NORM_MOMENTUM = 0.9


def init_optimizer_state(parameters: Parameters) -> Any:
    """Return the initial Adam state for `parameters`."""
    return _ADAM.init(parameters)


@partial(jax.jit, static_argnames=["activation"])
def run_local_steps(
    global_parameters: Parameters,
    optimizer_state: Any,
    batches: tuple[Any, ...],
    learning_rate: float,
    dropout: float,
    proximal: float,
    activation: str,
) -> tuple[Parameters, Any]:
    """Take one Adam step for each batch.

    Args:
        global_parameters: The parameters to start from, which are also the FedProx anchor.
        optimizer_state: The Adam state from the previous call.
        batches: The inputs, labels, row weights and random bytes for dropout, each with the batch
            as its first axis.
        learning_rate: The step size.
        dropout: The probability of dropping a hidden unit.
        proximal: The FedProx coefficient.
        activation: A key of `ACTIVATIONS`.

    Returns:
        The updated parameters and optimizer state.
    """

    def compute_loss(
        local_parameters: Parameters, inputs: Any, labels: Any, weights: Any, dropout_bytes: Any
    ) -> tuple[Any, Parameters]:
        activations = inputs
        batch_statistics: Parameters = {}
        threshold = jnp.floor(dropout * 256)
        for i, layer_bytes in enumerate(dropout_bytes):
            activations = activations @ local_parameters[f"weights{i}"]
            mean = activations.mean(axis=0)
            variance = activations.var(axis=0)
            batch_statistics |= {f"mean{i}": mean, f"variance{i}": variance}
            factor = local_parameters[f"scale{i}"] * jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
            activations = ACTIVATIONS[activation](
                (activations - mean) * factor + local_parameters[f"shift{i}"]
            )
            activations *= (layer_bytes >= threshold) / (1 - threshold / 256)
        losses = optax.sigmoid_binary_cross_entropy(
            activations @ local_parameters["output"] + local_parameters["bias"], labels
        )
        return losses @ weights, batch_statistics

    def run_batch(
        carry: tuple[Parameters, Any], batch: tuple[Any, ...]
    ) -> tuple[tuple[Parameters, Any], None]:
        local_parameters, optimizer_state = carry
        gradients, batch_statistics = jax.grad(compute_loss, has_aux=True)(local_parameters, *batch)
        gradients = {
            name: gradients[name] + proximal * (local_parameters[name] - global_parameters[name])
            for name in local_parameters
        }
        updates, optimizer_state = _ADAM.update(gradients, optimizer_state)
        updated = {
            name: local_parameters[name] - learning_rate * updates[name]
            for name in local_parameters
        }
        updated |= {
            name: _BATCH_NORM_MOMENTUM * local_parameters[name]
            + (1 - _BATCH_NORM_MOMENTUM) * batch_statistics[name]
            for name in batch_statistics
        }
        return (updated, optimizer_state), None

    return jax.lax.scan(run_batch, (global_parameters, optimizer_state), batches)[0]
