"""Helpers for predictors: serializing and validating their arrays, and converting log-odds."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from fedledger_node.learning.deterministic_random import derive_salt
from fedledger_node.learning.family import Arrays, Predictor
from fedledger_node.statistics.arrays import Doubles
from fedledger_node.statistics.portable import log
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import InvalidInputError

# The bound on every stored value, so that scoring cannot overflow.
_MAX_MAGNITUDE = 1e15


def deserialize_arrays(content: bytes, subject: str) -> Arrays:
    """Parse safetensors bytes into named arrays.

    Args:
        content: The bytes to parse.
        subject: What `content` should be, for the error message, such as "a bank's model".

    Raises:
        InvalidInputError: If `content` is not valid safetensors data.
    """
    try:
        return safetensors.numpy.load(content)
    except safetensors.SafetensorError, KeyError, ValueError:
        raise InvalidInputError(f"This is not {subject}, or it is damaged.") from None


def serialize_arrays(arrays: Arrays) -> bytes:
    """Return `arrays` as safetensors bytes."""
    # safetensors writes an array's raw buffer and ignores its strides.
    return safetensors.numpy.save(
        {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    )


def require_valid(condition: bool | np.bool_, check_name: str) -> None:
    """Reject a model whose `condition` is false.

    Args:
        condition: The result of a check on the model's arrays.
        check_name: What was checked, for the error message.

    Raises:
        InvalidInputError: If `condition` is false.
    """
    if not condition:
        raise InvalidInputError(f"The model is malformed: the check of its {check_name} failed.")


def require_arrays(arrays: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Check that `arrays` has exactly the names and `shapes` given, with finite float64 values.

    Raises:
        InvalidInputError: If a name, shape or dtype differs, or a value is NaN or too large.
    """
    require_valid({name: array.shape for name, array in arrays.items()} == shapes, "shapes")
    require_valid(all(array.dtype == np.float64 for array in arrays.values()), "types")
    require_valid(
        all((np.abs(array) <= _MAX_MAGNITUDE).all() for array in arrays.values()), "numbers"
    )


def get_array_size(arrays: Arrays, name: str) -> int:
    """Return the size of the array `name`, or zero if `arrays` has no such array."""
    return arrays[name].size if name in arrays else 0


def sigmoid(log_odds: Doubles) -> Doubles:
    """Convert `log_odds` to probabilities. The last bits may differ between CPUs."""
    result: Doubles = 1 / (1 + np.exp(-np.maximum(log_odds, -700)))
    return result


def derive_warm_start_seed(seed: int, start: Predictor | None) -> int:
    """Return the seed for training that continues from the model `start`, or `seed` if it is None.

    Without a new seed, the next version would repeat the random draws of the previous one.
    """
    return (
        seed
        if start is None
        else int(derive_salt(seed, compute_sha256(serialize_arrays(start.arrays()))))
    )


def log_odds_of(odds: float) -> float:
    """Return the logarithm of `odds`, with the same bits on every CPU."""
    return float(log(np.array([odds], np.float64))[0])
