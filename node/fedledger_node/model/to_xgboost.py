"""Export of tree models to XGBoost's format. The inputs are the pipeline's features, in order."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedledger_node.features.rows import Feature
from fedledger_node.learning.trees.ensemble import Trees
from fedledger_node.model.file import Model
from fedledger_node.model.ubjson import encode_ubjson
from fedledger_node.statistics.arrays import Doubles
from fedledger_registry.errors import InvalidInputError
from fedledger_registry.storage.files import write_atomically

if TYPE_CHECKING:
    import xgboost

_NO_PARENT = 2**31 - 1
_DTYPES = (
    dict.fromkeys(
        ["split_conditions", "base_weights", "loss_changes", "sum_hessian"], np.dtype("f4")
    )
    | dict.fromkeys(["split_type", "default_left"], np.dtype("u1"))
    | dict.fromkeys(["categories_segments", "categories_sizes"], np.dtype("i8"))
)
"""The types of a tree's arrays other than int32. XGBoost's UBJSON reader requires them."""


def export_xgboost(model: Model, path: Path) -> None:
    """Write `model` to `path` in the format that XGBoost expects from the file's name.

    That is JSON if the name ends in `.json`, and UBJSON otherwise.

    Raises:
        InvalidInputError: `model` is not a tree model.
    """
    # XGBoost's own writer is not used. From 3.1 on it stores `base_score` as a list, which earlier
    # releases silently read as 0.5.
    document = _build_document(_require_trees(model), model.pipeline.features)
    write_atomically(path, (_encode_json if path.suffix == ".json" else encode_ubjson)(document))


def build_booster(model: Model) -> xgboost.Booster:
    """Return an XGBoost booster with the trees of `model`.

    Raises:
        InvalidInputError: `model` is not a tree model.
    """
    import xgboost

    content = serialize_trees(_require_trees(model), model.pipeline.features)
    return xgboost.Booster(model_file=bytearray(content))


def serialize_trees(trees: Trees, features: tuple[Feature, ...]) -> bytes:
    """Return `trees` as a model in XGBoost's JSON format."""
    return _encode_json(_build_document(trees, features))


def _require_trees(model: Model) -> Trees:
    if not isinstance(model.predictor, Trees):
        raise InvalidInputError(f"XGBoost's format holds trees, not {model.family}.")
    return model.predictor


def _encode_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, ensure_ascii=False, default=np.ndarray.tolist).encode()


def _build_document(trees: Trees, features: tuple[Feature, ...]) -> dict[str, Any]:
    """Return XGBoost's model document, with NumPy arrays of the types that its UBJSON has."""
    tree_slices = trees.get_tree_slices()
    means, gains = _compute_means_and_gains(trees)
    # A forest's leaves are probabilities, and those of boosted trees are log-odds. Either base
    # score gives a margin of zero, because the leaves already include the intercept.
    objective, base_score = (
        ("reg:squarederror", "0E0")
        if trees.leaf_unit == "probability"
        else ("binary:logistic", "5E-1")
    )
    booster = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(tree_slices))},
        "iteration_indptr": list(range(len(tree_slices) + 1)),
        "tree_info": [0] * len(tree_slices),
        "trees": [
            _convert_tree(trees, nodes, means, gains) | {"id": index}
            for index, nodes in enumerate(tree_slices)
        ],
    }
    learner = {
        "attributes": {},
        # XGBoost reserves these three characters for its text dumps.
        "feature_names": [re.sub(r"[\[\]<]", "_", feature.name) for feature in features],
        "feature_types": ["c" if feature.categories else "float" for feature in features],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": base_score,
            "boost_from_average": "0",
            "num_class": "0",
            "num_feature": str(len(features)),
            "num_target": "1",
        },
        "objective": {"name": objective, "reg_loss_param": {"scale_pos_weight": "1"}},
    }
    return {"learner": learner, "version": [3, 0, 0]}


def _compute_means_and_gains(trees: Trees) -> tuple[Doubles, Doubles]:
    """Return each node's cover-weighted mean of its leaves, and the gain of its split.

    A model file stores no gains. They follow from the leaves, as the cover-weighted squared error
    that a split removes. Without regularization, that is XGBoost's gain times the square of the
    learning rate.
    """
    is_split = trees.feature >= 0
    levels = []
    nodes = trees.roots
    while len(parents := nodes[is_split[nodes]]):
        levels.append(parents)
        nodes = np.concatenate([trees.left[parents], trees.left[parents] + 1])
    means = trees.value.astype(np.float64)
    covers = trees.cover.astype(np.float64)
    gains = np.zeros(len(means))
    for parents in reversed(levels):
        left = trees.left[parents]
        right = left + 1
        covers[parents] = covers[left] + covers[right]
        right_fraction = covers[right] / covers[parents]
        difference = means[right] - means[left]
        means[parents] = means[left] + right_fraction * difference
        gains[parents] = covers[left] * right_fraction * difference**2
    return means, np.minimum(gains, np.finfo(np.float32).max)


def _convert_tree(trees: Trees, nodes: slice, means: Doubles, gains: Doubles) -> dict[str, Any]:
    """Return XGBoost's JSON object for the tree that occupies `nodes` in the arrays of `trees`."""
    feature = trees.feature[nodes]
    is_split = feature >= 0
    left = np.where(is_split, trees.left[nodes].astype(np.int64) - nodes.start, -1)
    parents = np.full(len(feature), _NO_PARENT)
    parents[left[is_split]] = parents[left[is_split] + 1] = np.flatnonzero(is_split)
    right_categories = trees.unpack_right_categories(nodes)
    set_sizes = right_categories.sum(axis=1)
    categorical_nodes = np.flatnonzero(set_sizes)
    arrays = {
        "left_children": left,
        "right_children": left + is_split,
        "parents": parents,
        "split_indices": feature * is_split,
        "split_conditions": np.where(is_split, trees.threshold[nodes], trees.value[nodes]),
        # A split that sends no category right stays numerical, with a threshold above every code.
        "split_type": set_sizes > 0,
        "default_left": trees.missing_left[nodes],
        "categories_nodes": categorical_nodes,
        "categories_segments": (set_sizes.cumsum() - set_sizes)[categorical_nodes],
        "categories_sizes": set_sizes[categorical_nodes],
        "categories": right_categories.nonzero()[1],
        "base_weights": means[nodes],
        "loss_changes": gains[nodes],
        "sum_hessian": trees.cover[nodes],
    }
    return {name: array.astype(_DTYPES.get(name, np.int32)) for name, array in arrays.items()} | {
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(trees.category_counts)),
            "num_nodes": str(len(feature)),
            "size_leaf_vector": "1",
        }
    }
