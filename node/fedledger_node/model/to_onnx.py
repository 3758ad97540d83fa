"""Export to an ONNX graph that computes the score from the pipeline's features.

Inside the graph, features have the shape (rows, features) and scores the shape (rows, 1). Each
`_add_` and `_convert_` function adds nodes to a graph, and returns the name of their output.
"""

import json
from functools import partial, reduce, singledispatch
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedledger_node.learning.bayes import NaiveBayes
from fedledger_node.learning.linear.model import Linear
from fedledger_node.learning.neighbours.model import Prototypes
from fedledger_node.learning.network.model import ACTIVATIONS, Network
from fedledger_node.learning.trees.ensemble import Trees
from fedledger_node.model.ensemble import EnsemblePredictor
from fedledger_node.model.file import Model
from fedledger_node.statistics.arrays import Doubles
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import InvalidInputError, build_missing_extra_error
from fedledger_registry.storage.files import write_atomically

try:
    import onnx
    from onnx import TensorProto, helper, numpy_helper
except ImportError:
    raise build_missing_extra_error("onnx", "An ONNX export needs onnx.") from None

_OPSET_VERSIONS = {"": 21, "ai.onnx.ml": 5}
_IR_VERSION = 10
_INPUT_NAME = "features"
_OUTPUT_NAME = "score"
# Values of the `nodes_modes` attribute of TreeEnsemble.
_BRANCH_LT = 1
_BRANCH_MEMBER = 6


def export_onnx(model: Model, path: Path) -> None:
    """Write the predictor of `model` to `path` as an ONNX model.

    The graph has the float32 input `features` and the float64 output `score`. Its metadata holds
    the family, the digest and the feature names.

    Raises:
        InvalidInputError: The predictor has no ONNX conversion.
    """
    feature_names = [feature.name for feature in model.pipeline.features]
    metadata = {
        "family": model.family,
        "digest": compute_sha256(model.to_bytes()),
        "features": json.dumps(feature_names),
    }
    graph = _GraphBuilder()
    scores = _convert_predictor(model.predictor, graph, _INPUT_NAME)
    write_atomically(path, graph.serialize(len(feature_names), scores, metadata))


class _GraphBuilder:
    """Builds an ONNX graph node by node.

    A string input of a node names a value in the graph. Any other input becomes a constant.
    """

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: ArrayLike, **attributes: Any) -> str:
        """Add a node for `operator`, and return the name of its only output."""
        return self.add_multi_output(1, operator, *inputs, **attributes)[0]

    def add_multi_output(
        self, output_count: int, operator: str, *inputs: ArrayLike, **attributes: Any
    ) -> list[str]:
        """Add a node for `operator`, and return the names of its `output_count` outputs."""
        outputs = [f"{operator}_{len(self._nodes)}_{i}" for i in range(output_count)]
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        tensors = {
            name: numpy_helper.from_array(value)
            for name, value in attributes.items()
            if isinstance(value, np.ndarray)
        }
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes | tensors))
        return outputs

    def cast_to_double(self, value: str) -> str:
        """Add a node that converts `value` to float64, and return the name of its output."""
        return self.add("Cast", value, to=TensorProto.DOUBLE)

    def serialize(self, feature_count: int, scores: str, metadata: dict[str, str]) -> bytes:
        """Return the checked model whose output is the value `scores`, flattened."""
        flat_shape = self._add_constant([-1])
        self._nodes.append(helper.make_node("Reshape", [scores, flat_shape], [_OUTPUT_NAME]))
        input_shape: list[str | int] = ["rows", feature_count]
        graph = helper.make_graph(
            self._nodes,
            "fedledger",
            [helper.make_tensor_value_info(_INPUT_NAME, TensorProto.FLOAT, input_shape)],
            [helper.make_tensor_value_info(_OUTPUT_NAME, TensorProto.DOUBLE, ["rows"])],
            self._constants,
        )
        domains = sorted({node.domain for node in self._nodes})
        model = helper.make_model(
            graph,
            producer_name="fedledger",
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(name, _OPSET_VERSIONS[name]) for name in domains],
        )
        helper.set_model_props(model, metadata)
        onnx.checker.check_model(model)
        return bytes(model.SerializeToString())

    def _add_constant(self, value: ArrayLike) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _add_sigmoid(graph: _GraphBuilder, log_odds: str) -> str:
    # The Sigmoid operator of onnxruntime is an approximation that is inaccurate for small scores.
    inverse_odds = graph.add("Exp", graph.add("Neg", graph.add("Clip", log_odds, -700.0, 700.0)))
    return graph.add("Div", 1.0, graph.add("Add", 1.0, inverse_odds))


def _add_fill_nan(graph: _GraphBuilder, values: str, fill_value: float = 0.0) -> str:
    return graph.add("Where", graph.add("IsNaN", values), fill_value, values)


def _add_fill_and_clip(graph: _GraphBuilder, values: str, limits: Doubles) -> str:
    filled = _add_fill_nan(graph, graph.cast_to_double(values))
    return graph.add("Min", graph.add("Max", filled, -limits), limits)


def _add_dense(graph: _GraphBuilder, inputs: str, weights: Doubles, biases: Doubles) -> str:
    return graph.add("Add", graph.add("MatMul", inputs, weights), biases)


def _add_row_sums(graph: _GraphBuilder, values: str) -> str:
    return graph.add("ReduceSum", values, [1])


def _add_tree_ensemble(graph: _GraphBuilder, features: str, trees: Trees) -> str:
    """Add a TreeEnsemble node, whose output is the sum of each row's leaf values.

    The operator indexes splits and leaves separately, and a single-leaf tree needs a split too.
    """
    is_leaf = trees.feature < 0
    is_split = ~is_leaf
    is_split[trees.roots] = True
    splits = np.flatnonzero(is_split)
    split_ids = np.cumsum(is_split) - 1
    leaf_ids = np.cumsum(is_leaf) - 1
    left = trees.left[splits].astype(np.int64)
    right = left + ~is_leaf[splits]
    right_categories = trees.unpack_right_categories()[splits]
    is_categorical = right_categories.any(axis=1)

    branches = {}
    # A categorical condition is true for the right child, and a threshold for the left child.
    for outcome, children in (
        ("true", np.where(is_categorical, right, left)),
        ("false", np.where(is_categorical, left, right)),
    ):
        child_ids = np.where(is_leaf[children], leaf_ids[children], split_ids[children])
        branches[f"nodes_{outcome}nodeids"] = child_ids.tolist()
        branches[f"nodes_{outcome}leafs"] = is_leaf[children].astype(int).tolist()
    sets = [np.append(np.flatnonzero(row), np.nan) for row in right_categories[is_categorical]]
    missing_is_true = trees.missing_left[splits] ^ is_categorical
    return graph.add(
        "TreeEnsemble",
        features,
        domain="ai.onnx.ml",
        n_targets=1,
        tree_roots=split_ids[trees.roots].tolist(),
        nodes_featureids=trees.feature[splits].clip(0).tolist(),
        nodes_modes=np.where(is_categorical, _BRANCH_MEMBER, _BRANCH_LT).astype(np.uint8),
        nodes_splits=trees.threshold[splits],
        nodes_missing_value_tracks_true=missing_is_true.astype(int).tolist(),
        membership_values=np.concatenate(sets).astype(np.float32) if sets else None,
        leaf_targetids=[0] * int(is_leaf.sum()),
        leaf_weights=trees.value[is_leaf],
        **branches,
    )


@singledispatch
def _convert_predictor(predictor: object, graph: _GraphBuilder, features: str) -> str:
    raise InvalidInputError(
        f"A predictor of the type {type(predictor).__name__} cannot be converted to ONNX.",
        "Export it for MLflow.",
    )


@_convert_predictor.register
def _convert_trees(trees: Trees, graph: _GraphBuilder, features: str) -> str:
    leaf_sums = graph.cast_to_double(_add_tree_ensemble(graph, features, trees))
    if trees.leaf_unit == "probability":
        return graph.add("Clip", leaf_sums, 0.0, 1.0)
    return _add_sigmoid(graph, leaf_sums)


@_convert_predictor.register
def _convert_linear(model: Linear, graph: _GraphBuilder, features: str) -> str:
    basis = model.basis
    terms = _add_fill_and_clip(graph, features, basis.limits)
    if len(basis.phases):
        angles = _add_dense(graph, terms, basis.frequencies.T, basis.phases + np.pi / 2)
        terms = graph.add("Sin", angles)
    coefficients = model.vector * model.slope
    log_odds = _add_dense(graph, terms, coefficients[:-1, None], coefficients[-1:] + model.offset)
    return _add_sigmoid(graph, log_odds)


@_convert_predictor.register
def _convert_network(model: Network, graph: _GraphBuilder, features: str) -> str:
    activations = _add_fill_and_clip(graph, features, model.limits)
    for weights, biases in model.dense_layers[:-1]:
        activations = _add_dense(graph, activations, weights, biases)
        if model.activation == "relu":
            activations = graph.add("Max", activations, 0.0)
        else:
            # The activation is a quadratic, so three points give its coefficients.
            activate = ACTIVATIONS[model.activation]
            constant = activate(0.0)
            linear = (activate(1.0) - activate(-1.0)) / 2
            quadratic = (activate(1.0) + activate(-1.0)) / 2 - constant
            slope = graph.add("Add", graph.add("Mul", activations, quadratic), linear)
            activations = graph.add("Add", graph.add("Mul", activations, slope), constant)
    log_odds = _add_dense(graph, activations, *model.dense_layers[-1])
    return _add_sigmoid(graph, _add_fill_nan(graph, log_odds))


@_convert_predictor.register
def _convert_naive_bayes(model: NaiveBayes, graph: _GraphBuilder, features: str) -> str:
    category_counts = np.array(model.category_counts)
    features = graph.cast_to_double(features)
    log_ratios: list[str] = []
    if not category_counts.all():
        numeric = graph.add("Gather", features, np.flatnonzero(category_counts == 0), axis=1)
        clipped = _add_fill_and_clip(graph, numeric, model.limits)
        class_losses = []  # The negative log-likelihood under each class, up to a constant.
        for means, variances in zip(model.means, model.variances, strict=True):
            residuals = graph.add("Sub", clipped, means)
            exponents = graph.add("Div", graph.add("Mul", residuals, residuals), 2 * variances)
            class_losses.append(graph.add("Add", exponents, np.log(variances) / 2))
        is_missing = graph.add("IsNaN", numeric)
        log_ratios.append(graph.add("Where", is_missing, 0.0, graph.add("Sub", *class_losses)))
    if category_counts.any():
        log_legitimate, log_fraud = np.log(model.shares)
        offsets = (np.cumsum(category_counts) - category_counts)[category_counts > 0]
        codes = graph.add("Gather", features, np.flatnonzero(category_counts), axis=1)
        indices = graph.add("Add", codes, offsets.astype(np.float64))
        # A missing value selects the zero that is appended to the table.
        indices = _add_fill_nan(graph, indices, float(len(log_fraud)))
        indices = graph.add("Cast", indices, to=TensorProto.INT64)
        log_ratios.append(graph.add("Gather", np.append(log_fraud - log_legitimate, 0), indices))
    total = _add_row_sums(graph, graph.add("Concat", *log_ratios, axis=1))
    return _add_sigmoid(graph, graph.add("Add", total, model.prior))


@_convert_predictor.register
def _convert_prototypes(model: Prototypes, graph: _GraphBuilder, features: str) -> str:
    centres = model.centres * model.scales
    points = graph.add("Mul", _add_fill_and_clip(graph, features, model.limits), model.scales)
    # These squared distances omit the point's own norm, which cancels in the margins.
    distances = _add_dense(graph, points, -2 * centres.T, (centres * centres).sum(axis=1))
    neighbour_count = min(model.neighbours, len(centres) - 1)
    distances, nearest = graph.add_multi_output(
        2, "TopK", distances, [neighbour_count + 1], axis=1, largest=0
    )
    margins = graph.add("Sub", graph.add("Gather", distances, [neighbour_count], axis=1), distances)
    similarities = graph.add("Add", graph.add("Mul", margins, margins), 1e-30)
    votes = graph.add("Mul", similarities, graph.add("Gather", model.weights, nearest))
    fraud_votes = graph.add("Mul", votes, graph.add("Gather", model.rates, nearest))
    return graph.add("Div", _add_row_sums(graph, fraud_votes), _add_row_sums(graph, votes))


@_convert_predictor.register
def _convert_ensemble(model: EnsemblePredictor, graph: _GraphBuilder, features: str) -> str:
    member_count = len(model.members)
    inputs = graph.add_multi_output(
        member_count, "Split", features, list(model.feature_counts), axis=1
    )
    member_scores = (
        _convert_predictor(member, graph, member_features)
        for member, member_features in zip(model.members, inputs, strict=True)
    )
    total = reduce(partial(graph.add, "Add"), member_scores)
    return graph.add("Div", total, float(member_count))
