"""The registry of the families and modes that can be trained with differential privacy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedledger_node.differential_privacy import linear, network, trees
from fedledger_node.differential_privacy.additive import AdditiveModel
from fedledger_node.differential_privacy.feature_selection import PrivateParams
from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.features.rows import Rows
from fedledger_node.learning.family import Params, Predictor, Progress
from fedledger_registry.errors import InvalidInputError


@dataclass(frozen=True)
class PrivateProgram:
    """A differentially private training algorithm and its parameters."""

    params: type[Params]
    fit: Callable[
        [Rows, Any, GaussianMechanism, Progress], Predictor | AdditiveModel | network.PrivateMlp
    ]
    """Takes this bank's rows, the parameters, the round's mechanism and a progress callback.

    It returns the same model at every bank, and raises `InvalidInputError` if the noise hides a
    class or every feature.
    """


_NETWORK = PrivateProgram(network.PrivateNetworkParams, network.fit_private_network)
PRIVATE_PROGRAMS = {
    ("boosted_trees", "joint"): PrivateProgram(
        trees.PrivateBoostingParams, trees.fit_private_boosting
    ),
    ("random_forest", "joint"): PrivateProgram(trees.PrivateForestParams, trees.fit_private_forest),
    ("naive_bayes", "joint"): PrivateProgram(PrivateParams, linear.fit_private_bayes),
    ("logistic_regression", "joint"): PrivateProgram(PrivateParams, linear.fit_private_logistic),
    ("logistic_regression", "averaged"): PrivateProgram(
        linear.PrivateAveragingParams, linear.fit_private_averaged_logistic
    ),
    ("svm", "averaged"): PrivateProgram(
        linear.PrivateAveragingParams, linear.fit_private_averaged_svm
    ),
    ("neural_network", "joint"): _NETWORK,
    ("neural_network", "averaged"): _NETWORK,
}


def get_private_program(family: str, mode: str) -> PrivateProgram:
    """Return the private algorithm for `family` in `mode`.

    Raises:
        InvalidInputError: If there is none.
    """
    if (family, mode) not in PRIVATE_PROGRAMS:
        supported = (f"{name} ({supported_mode})" for name, supported_mode in PRIVATE_PROGRAMS)
        raise InvalidInputError(
            f"{family} in {mode} mode has no sensitivity bound, so it cannot be private.",
            f"Choose from {', '.join(supported)}.",
        )
    return PRIVATE_PROGRAMS[family, mode]
