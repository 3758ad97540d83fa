"""Parsing an XGBoost model file, and rejecting every key whose effect on the scores is unknown.

The file is parsed in Python, so no untrusted bytes reach XGBoost's native loader.
"""

from typing import Any

from pydantic_core import from_json

from fedledger_node.model.ubjson import decode_ubjson, is_ubjson_object
from fedledger_registry.errors import InvalidInputError

_MIN_VERSION = (1, 7)

type _KeyTree = dict[str, _KeyTree | None]
"""Each known key of an object, with the known keys of its value or, for a list, of each element.

None accepts any value: the importer interprets it, or it has no effect on the scores.
"""


def _accept_keys(names: str) -> _KeyTree:
    return dict.fromkeys(names.split())


_TREE_KEYS = _accept_keys(
    "id left_children right_children parents split_indices split_conditions split_type "
    "default_left categories categories_nodes categories_segments categories_sizes base_weights "
    "loss_changes sum_hessian"
) | {"tree_param": _accept_keys("num_deleted num_feature num_nodes size_leaf_vector")}
_GBTREE_KEYS: _KeyTree = {
    "name": None,
    "model": _accept_keys("iteration_indptr tree_info weight_drop")
    | {
        "gbtree_model_param": _accept_keys("num_parallel_tree num_trees size_leaf_vector"),
        "cats": _accept_keys("feature_segments sorted_idx")
        | {"enc": _accept_keys("offsets type utf8_bytes values")},
        "trees": _TREE_KEYS,
    },
}
_DOCUMENT_KEYS: _KeyTree = {
    "version": None,
    # `attributes` holds users' own notes, which XGBoost's predictor does not read.
    "learner": _accept_keys("attributes feature_names feature_types")
    | {
        "gradient_booster": _GBTREE_KEYS | {"gbtree": _GBTREE_KEYS, "weight_drop": None},
        "learner_model_param": _accept_keys(
            "base_score boost_from_average num_class num_feature num_target"
        ),
        "objective": {
            "name": None,
            "reg_loss_param": _accept_keys("scale_pos_weight"),
            "softmax_multiclass_param": _accept_keys("num_class"),
        },
    },
}


def parse_document(content: bytes) -> dict[str, Any]:
    """Parse `content` as JSON or UBJSON.

    Raises:
        InvalidInputError: An XGBoost release before 1.7 wrote the file.
        ValueError: `content` is neither JSON nor UBJSON.
        LookupError: The document has no version. `TypeError` is raised for a malformed one.
    """
    document: dict[str, Any] = (decode_ubjson if is_ubjson_object(content) else from_json)(content)
    major, minor = get_version(document)
    if (major, minor) < _MIN_VERSION:
        raise InvalidInputError(
            f"XGBoost {major}.{minor} wrote this model, and only 1.7 or later can be imported.",
            "Load it in a newer XGBoost, and save it again.",
        )
    return document


def get_version(document: dict[str, Any]) -> tuple[int, int]:
    """Return the major and minor version of the XGBoost release that wrote `document`."""
    return int(document["version"][0]), int(document["version"][1])


def require_known_keys(value: Any, known_keys: _KeyTree = _DOCUMENT_KEYS, path: str = "") -> None:
    """Check that the document `value` has only keys that XGBoost 1.7 to 3.5 write.

    Args:
        value: The document or, in a recursive call, a part of it.
        known_keys: The keys that `value` may have.
        path: The dotted path of `value`, for the error message.

    Raises:
        InvalidInputError: A key is unknown.
    """
    for element in value if isinstance(value, list) else [value]:
        for key, item in element.items():
            if key not in known_keys:
                raise InvalidInputError(
                    f"The model has the unknown key {path + key[:64]!r}, which could change its "
                    "scores.",
                    "Upgrade Fedledger, or train without the setting that adds this key.",
                )
            if nested_keys := known_keys[key]:
                require_known_keys(item, nested_keys, f"{path}{key}.")
