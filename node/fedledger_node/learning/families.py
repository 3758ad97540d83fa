"""The registry of model families, and of the predictor classes that a model file may hold."""

from fedledger_node.learning.bayes import NAIVE_BAYES, NaiveBayes
from fedledger_node.learning.family import Family, Predictor
from fedledger_node.learning.linear.model import Linear
from fedledger_node.learning.linear.training import LOGISTIC_REGRESSION, SVM
from fedledger_node.learning.neighbours.model import Prototypes
from fedledger_node.learning.neighbours.training import KNN
from fedledger_node.learning.network.model import Network
from fedledger_node.learning.network.training import NEURAL_NETWORK
from fedledger_node.learning.trees.ensemble import Forest, Trees
from fedledger_node.learning.trees.families import BOOSTED_TREES, DECISION_TREE, RANDOM_FOREST
from fedledger_registry.errors import InvalidInputError
from fedledger_registry.replay.policy import Policy

FAMILIES: dict[str, Family] = {
    "boosted_trees": BOOSTED_TREES,
    "random_forest": RANDOM_FOREST,
    "decision_tree": DECISION_TREE,
    "logistic_regression": LOGISTIC_REGRESSION,
    "svm": SVM,
    "naive_bayes": NAIVE_BAYES,
    "knn": KNN,
    "neural_network": NEURAL_NETWORK,
}

_PREDICTORS: list[type[Predictor]] = [Trees, Forest, Linear, NaiveBayes, Prototypes, Network]
PREDICTORS = {predictor.kind: predictor for predictor in _PREDICTORS}


def get_family(name: str) -> Family:
    """Return the family called `name`.

    Raises:
        InvalidInputError: If there is no such family.
    """
    if name not in FAMILIES:
        raise InvalidInputError(
            f"There is no family {name!r}.", f"Choose from {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def list_membership_visible_plans(policy: Policy) -> list[tuple[str, str]]:
    """Return the pairs of a family and a mode in `policy` that need `membership_visible`."""
    if len(policy.participants) == 1 or policy.epsilon:
        return []
    return [
        (name, mode)
        for name in policy.families
        if name in FAMILIES
        for mode in FAMILIES[name].membership_visible_modes
        if mode in policy.modes
    ]


def get_predictor_class(kind: str) -> type[Predictor]:
    """Return the predictor class for the `kind` that a model file states.

    Raises:
        InvalidInputError: If this release has no such class.
    """
    if kind not in PREDICTORS:
        raise InvalidInputError(
            "The model is of a kind that this release does not know.", "Upgrade Fedledger."
        )
    return PREDICTORS[kind]
