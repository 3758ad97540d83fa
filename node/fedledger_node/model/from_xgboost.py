"""Import of a model that a bank trained with XGBoost."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic_core import from_json

from fedledger_node.data.schema import ColumnResolver
from fedledger_node.features.encoders import CategoryEncoder, Encoder, NumberEncoder
from fedledger_node.features.pipeline import Pipeline, get_pca_steps
from fedledger_node.features.task import FeatureSpec, Task
from fedledger_node.learning.trees.builder import TreeArrays, build_from_trees
from fedledger_node.learning.trees.ensemble import Trees
from fedledger_node.learning.trees.library_trainers import parse_xgboost_tree
from fedledger_node.model.file import Model
from fedledger_node.model.xgboost_document import get_version, parse_document, require_known_keys
from fedledger_node.statistics.arrays import Int64Array
from fedledger_registry.errors import InvalidInputError


def import_xgboost(content: bytes, task: Task) -> Model:
    """Convert an XGBoost model to a Fedledger model.

    Args:
        content: The model in XGBoost's JSON or UBJSON format, from release 1.7 or later.
        task: A task whose features are the model's inputs. They are matched by name or, if the
            model has no feature names, by position.

    Returns:
        A model of the family `boosted_trees`.

    Raises:
        InvalidInputError: `content` is not a supported model, its inputs differ from the features
            of `task`, or a feature of `task` needs fitting.
    """
    pipeline = _build_unfitted_pipeline(task)
    try:
        trees = _convert_document(parse_document(bytes(content)), pipeline)
    except ValueError, LookupError, TypeError, ArithmeticError, AttributeError:
        raise InvalidInputError(
            "This is not an XGBoost tree model in JSON or UBJSON.",
            'Save it with save_model("model.json").',
        ) from None
    return Model("boosted_trees", pipeline, Trees.load(trees.arrays(), pipeline.features))


def _build_unfitted_pipeline(task: Task) -> Pipeline:
    """Build a pipeline without fitting, because the model's training rows are not available."""
    encoders: list[Encoder] = []
    for spec in task.features:
        has_default_encoding = spec == FeatureSpec(name=spec.name, categories=spec.categories)
        if not has_default_encoding or task.is_hashed(spec) or get_pca_steps(task):
            raise InvalidInputError(
                f"The feature {spec.name!r} would have to be fitted to rows.",
                "For an imported model, list categories in the order of their codes, and use no "
                "scaling, imputing or PCA.",
            )
        category = CategoryEncoder(encoding="code", count=len(spec.categories) + 1)
        encoders.append(category if spec.categories else NumberEncoder(encoding="number"))
    return Pipeline(format=1, task=task, encoders=tuple(encoders))


def _convert_document(document: dict[str, Any], pipeline: Pipeline) -> Trees:
    """Convert the trees of XGBoost's `document`, renumbering features as in `pipeline`."""
    learner = document["learner"]
    booster = learner["gradient_booster"]
    if booster["name"] not in ("gbtree", "dart"):
        raise InvalidInputError(
            f"The booster {booster['name'][:64]!r} cannot be imported.", "Use gbtree or dart."
        )
    # With dropout, older releases nest the trees under `gbtree`, beside their weights.
    model = booster["gbtree"]["model"] if booster["name"] == "dart" else booster["model"]
    class_signs, base_margin = _parse_output(learner, get_version(document))
    _check_tree_layout(model["trees"])
    require_known_keys(document)
    _check_scikit_learn_settings(learner["attributes"])

    specs = pipeline.task.features
    feature_indices = _match_features(learner, specs)
    if category_encodings := model.get("cats", {}).get("enc"):
        for index, encoding in zip(feature_indices, category_encodings, strict=True):
            _check_category_codes(specs[index], encoding)

    weights = np.array([class_signs[int(class_index)] for class_index in model["tree_info"]])
    for dropout_weights in (booster.get("weight_drop", ()), model.get("weight_drop", ())):
        if len(dropout_weights):
            weights = weights * np.reshape(dropout_weights, weights.shape)
    tree_count = _count_used_trees(model, learner["attributes"], len(class_signs))
    trees = [
        _convert_tree(tree, weight, feature_indices, specs)
        for tree, weight in list(zip(model["trees"], weights, strict=True))[:tree_count]
    ]
    category_counts = tuple(feature.categories for feature in pipeline.features)
    return build_from_trees(Trees, trees, category_counts).shifted(base_margin)


def _parse_output(
    learner: dict[str, Any], version: tuple[int, int]
) -> tuple[dict[int, float], float]:
    """Return the sign of each class's trees in the log-odds of fraud, and the base log-odds."""
    parameters = learner["learner_model_param"]
    objective = learner["objective"]["name"]
    class_count = max(int(parameters["num_class"]), 1)
    output_count = class_count * int(parameters["num_target"])
    base_scores = [
        float(np.float32(text)) for text in parameters["base_score"].strip("[]").split(",")
    ]
    match objective, output_count, base_scores:
        case "binary:logistic" | "reg:logistic", 1, [probability]:
            if version >= (3, 2):  # These releases clip the base score, in float32.
                probability = float(np.clip(np.float32(probability), 1e-6, 1 - 1e-6))
            return {0: 1.0}, math.log(probability / (1 - probability))
        case "binary:logitraw", 1, [margin]:
            return {0: 1.0}, margin
        case "multi:softprob" | "multi:softmax", 2, [_] | [_, _] if class_count == 2:
            # The softmax of two margins is the sigmoid of their difference.
            return {0: -1.0, 1: 1.0}, base_scores[-1] - base_scores[0]
    raise InvalidInputError(
        f"The objective {objective[:64]!r} with {output_count} output(s) gives no probability of "
        "fraud.",
        "Use binary:logistic, reg:logistic or binary:logitraw with one target, or multi:softprob "
        "with two classes.",
    )


def _check_tree_layout(trees: list[dict[str, Any]]) -> None:
    if not trees:
        raise InvalidInputError("The model has no trees.")
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees):
        raise InvalidInputError(
            "The model's leaves hold vectors.", 'Train with multi_strategy="one_output_per_tree".'
        )


def _check_scikit_learn_settings(attributes: dict[str, str]) -> None:
    """Reject a `missing` value, which XGBoost 1.7's `XGBClassifier` stores and scores with."""
    missing = from_json(attributes.get("scikit_learn", "{}")).get("missing")
    if missing is not None and not math.isnan(missing):
        raise InvalidInputError(
            f"The model was trained with missing={missing}, and only NaN can mark a missing value.",
            "Train it again with NaN for missing values.",
        )


def _count_used_trees(model: dict[str, Any], attributes: dict[str, str], class_count: int) -> int:
    """Return the number of trees up to early stopping's best iteration, as `XGBClassifier` does."""
    tree_count = len(model["trees"])
    if "best_iteration" not in attributes:
        return tree_count
    if (boundaries := model.get("iteration_indptr")) is None:  # XGBoost 1.7 has none.
        trees_per_iteration = class_count * int(model["gbtree_model_param"]["num_parallel_tree"])
        boundaries = range(0, tree_count + 1, trees_per_iteration)
    best_iteration = int(attributes["best_iteration"])
    if not 0 <= best_iteration < len(boundaries) - 1:
        raise InvalidInputError(
            f"The model has best_iteration={best_iteration}, but {len(boundaries) - 1} iterations."
        )
    return int(boundaries[best_iteration + 1])


def _match_features(learner: dict[str, Any], specs: Sequence[FeatureSpec]) -> Int64Array:
    """Return the index in `specs` of each of the model's inputs."""
    feature_count = int(learner["learner_model_param"]["num_feature"])
    if feature_count != len(specs):
        raise InvalidInputError(
            f"The model takes {feature_count} features, and the task lists {len(specs)}."
        )
    names = [spec.name for spec in specs]
    resolver = ColumnResolver(names, "The task")
    indices = [names.index(resolver.require(name)) for name in learner["feature_names"] or names]
    if sorted(indices) != list(range(feature_count)):
        raise InvalidInputError(
            "The model's feature names do not match the task's one to one.",
            "Case, spaces and punctuation in a name are ignored.",
        )
    return np.array(indices)


def _convert_tree(
    tree: dict[str, Any], weight: float, feature_indices: Int64Array, specs: Sequence[FeatureSpec]
) -> TreeArrays:
    """Convert XGBoost's `tree`, with its leaves multiplied by `weight`."""
    set_sizes = np.array(tree["categories_sizes"], np.int64)
    set_bounds = [*tree["categories_segments"], len(tree["categories"])]
    if set_bounds[0] or (set_sizes < 0).any() or not np.array_equal(np.diff(set_bounds), set_sizes):
        raise InvalidInputError("A tree of the model has inconsistent category sets.")
    arrays = parse_xgboost_tree(tree)
    if len({len(array) for array in vars(arrays).values()}) > 1:
        raise InvalidInputError("A tree of the model has node arrays of unequal lengths.")
    # A leaf's feature is arbitrary. Pruning leaves deleted nodes whose feature is out of range.
    model_features = np.where(arrays.left >= 0, arrays.feature, 0)
    if (model_features < 0).any() or not np.isin(tree["split_type"], (0, 1)).all():
        raise InvalidInputError("A tree of the model has an invalid feature index or split type.")
    feature = feature_indices[model_features]
    category_nodes = np.repeat(tree["categories_nodes"], set_sizes).astype(np.int64)
    for node, code in zip(category_nodes, tree["categories"], strict=True):
        spec = specs[feature[node]]
        # The code after the last listed category stands for every unlisted one.
        if arrays.left[node] >= 0 and spec.categories and not 0 <= code < len(spec.categories):
            raise InvalidInputError(
                f"The model splits {spec.name!r} on the category code {code}, and the task lists "
                f"{len(spec.categories)} categories.",
                "List all categories, in the order of their codes.",
            )
    return replace(arrays, feature=feature, value=arrays.value * weight)


def _check_category_codes(spec: FeatureSpec, encoding: dict[str, Any]) -> None:
    """Compare `spec` with the category names that a model trained on a data frame stores."""
    if "offsets" in encoding:
        values = encoding["utf8_bytes" if "utf8_bytes" in encoding else "values"]  # 3.5 renamed it.
        text = bytes(int(byte) % 256 for byte in values)
        if not text.isascii() and _matches_truncated_names(spec, text, encoding["offsets"]):
            return
        names = [
            text[start:end].decode(errors="replace") for start, end in pairwise(encoding["offsets"])
        ]
    else:
        names = list(map(str, encoding["values"]))
    if names and FeatureSpec(name=spec.name, categories=tuple(names)).categories != spec.categories:
        raise InvalidInputError(
            f"The model's categories of {spec.name!r} differ from the task's.",
            "List the same names, in the order of the data frame's categories.",
        )


def _matches_truncated_names(spec: FeatureSpec, text: bytes, offsets: Sequence[int]) -> bool:
    """Compare `spec` with non-ASCII category names as XGBoost 3.1 to 3.3 store them.

    Those releases count `offsets` in characters, and truncate the UTF-8 `text` to that many bytes.
    """
    has_equal_lengths = np.diff(offsets).tolist() == list(map(len, spec.categories))
    return has_equal_lengths and "".join(spec.categories).startswith(
        text.decode(errors="ignore").lower()
    )
