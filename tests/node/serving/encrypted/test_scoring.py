"""The client and the node of encrypted scoring in one process, compared with plaintext scores."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger_node.learning.linear.model import Basis, Linear
from fedledger_node.learning.network.model import Network, get_parameter_shapes
from fedledger_node.schemas.encrypted import Layout
from fedledger_node.serving.encrypted.circuit import Circuit, select_scheme
from fedledger_node.serving.encrypted.client import CkksClient
from fedledger_node.serving.encrypted.evaluators import multiply_modulo
from fedledger_node.serving.encrypted.scorer import CkksScorer
from fedledger_registry import errors


def make_linear(feature_count=5, weight_scale=1.0):
    vector = np.random.default_rng(feature_count).normal(0, weight_scale / 4, feature_count + 1)
    return Linear(Basis.from_limits(np.full(feature_count, 4.0)), vector, 0.7, -1.0)


def make_network(feature_count=5, width=6, layer_count=2, weight_scale=0.4):
    rng = np.random.default_rng(layer_count)
    parameters = {
        name: rng.uniform(0.5, 1.5, shape)
        if "variance" in name
        else rng.normal(0, weight_scale, shape)
        for name, shape in get_parameter_shapes(feature_count, width, layer_count).items()
    }
    return Network(parameters, np.full(feature_count, 6.0), "polynomial")


def make_features(feature_count, row_count):
    features = (
        np.random.default_rng(row_count).normal(0, 2, (feature_count, row_count)).astype(np.float32)
    )
    features[0, :4] = np.array([np.nan, 1e30, -np.inf, 0], np.float32)[:row_count]
    return features


def compute_plaintext_log_odds(predictor, features):
    scores = predictor.scores(features)
    return np.log(scores / (1 - scores))


def make_scorer_and_client(predictor):
    scorer = CkksScorer(predictor)
    client = CkksClient(scorer.context.scheme)
    return scorer, client, scorer.context.parse_keys(client.generate_public_keys())


@pytest.mark.parametrize(
    ("predictor", "feature_count"),
    [
        (make_linear(), 5),
        (make_linear(1), 1),
        (make_linear(weight_scale=0), 5),
        (make_network(layer_count=1), 5),
        (make_network(), 5),
        (make_network(feature_count=20, width=3), 20),
        (make_network(weight_scale=0), 5),
        (make_network(layer_count=3), 5),
    ],
)
def test_both_layouts_match_plaintext_log_odds_with_missing_values_and_outliers(
    predictor, feature_count
):
    scorer, client, keys = make_scorer_and_client(predictor)
    for layout in Layout:
        features = make_features(feature_count, scorer.context.scheme.get_rows_per_request(layout))
        response = scorer.score(keys, layout, client.encrypt(features, layout))
        actual = client.decrypt(response)[: features.shape[1]].real
        assert np.abs(actual - compute_plaintext_log_odds(predictor, features)).max() < 1e-3


@pytest.mark.parametrize(
    ("row_count", "layouts"),
    [(0, []), (1, ["rows"]), (33, ["rows"] * 2), (2050, ["columns", "rows"])],
)
def test_layout_depends_on_the_row_count(row_count, layouts):
    predictor = make_linear(40)
    features = make_features(40, row_count)
    used_layouts = []
    scorer, client, keys = make_scorer_and_client(predictor)

    def send_request(layout, request):
        used_layouts.append(layout)
        return scorer.score(keys, layout, request)

    assert client.compute_log_odds(features, send_request) == pytest.approx(
        compute_plaintext_log_odds(predictor, features), abs=1e-3
    )
    assert used_layouts == layouts


def test_result_is_rerandomized_and_unused_slots_hold_only_noise():
    scorer, client, keys = make_scorer_and_client(make_network())
    request = client.encrypt(make_features(5, 1), Layout.ROWS)
    row_count = scorer.context.scheme.get_rows_per_request(Layout.ROWS)
    first, second = (scorer.score(keys, Layout.ROWS, request) for _ in range(2))
    assert np.mean(np.frombuffer(first, np.uint8) == np.frombuffer(second, np.uint8)) < 0.2
    difference = client.decrypt(first) - client.decrypt(second)
    assert 3e-5 < difference.real[:row_count].std() < 2e-4
    assert min(difference.real[row_count:].std(), difference.imag[:row_count].std()) > 500
    other_client = CkksClient(scorer.context.scheme)
    assert abs(other_client.decrypt(first)[0] - client.decrypt(first)[0]) > 10


def test_extreme_log_odds_do_not_overflow_the_modulus():
    predictor = make_linear(weight_scale=1000)
    scorer, client, keys = make_scorer_and_client(predictor)
    circuit = Circuit.from_predictor(predictor)
    corner = (1e9 * np.sign(circuit.output * circuit.bias)).astype(np.float32)
    features = np.repeat(
        corner[:, None], scorer.context.scheme.get_rows_per_request(Layout.COLUMNS), axis=1
    )
    actual = client.compute_log_odds(
        features, lambda layout, request: scorer.score(keys, layout, request)
    )
    assert np.abs(actual) == pytest.approx(circuit.log_odds_bound, abs=1e-2)


@given(st.integers(1, 3), st.integers(0, 2**32))
def test_log_odds_bound_holds_for_corner_inputs(layer_count, seed):
    circuit = Circuit.from_predictor(make_network(layer_count=layer_count, weight_scale=1.5))
    activations = np.random.default_rng(seed).choice([-1.0, 1.0], (64, 5))
    for weights, biases in circuit.hidden:
        activations = (activations @ weights + biases) ** 2
    assert np.abs(activations @ circuit.output + circuit.bias).max() <= circuit.log_odds_bound


@given(st.integers(0, 44), st.integers(17, 60), st.integers(0, 2**32))
def test_multiply_modulo_matches_big_integer_arithmetic(weight_bits, prime_bits, seed):
    rng = np.random.default_rng(seed)
    prime = 2**prime_bits - 93
    weights = rng.integers(-(2**weight_bits), 2**weight_bits + 1, (3, 8))
    residues = rng.integers(0, prime, (8, 5), np.uint64)
    residues[:, 0] = prime - 1
    residues[:, 1] = 0
    expected = weights.astype(object) @ residues.astype(object) % prime
    assert multiply_modulo(weights.astype(float), residues, prime).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("predictor", "cause"),
    [
        (object(), "needs other operations"),
        (replace(make_network(), activation="relu"), "cannot compute relu"),
        (Linear(Basis(np.ones(2), np.ones((1, 2)), np.ones(1)), np.ones(2)), "RBF kernel"),
        (
            make_network(layer_count=4, width=64, weight_scale=1),
            "range does not fit: with 4 hidden layers",
        ),
        (make_linear(weight_scale=1e6), "range does not fit"),
        (make_network(layer_count=3, weight_scale=0.9), "depth does not fit: with 3 hidden layers"),
    ],
)
def test_unsupported_model_is_rejected_with_the_reason(predictor, cause):
    with pytest.raises(errors.ConflictError, match=cause):
        CkksScorer(predictor)


def test_more_inputs_than_ciphertext_slots_are_rejected():
    circuit = Circuit(np.ones(8_193), (), np.full(8_193, 1e-3), 0.0)
    with pytest.raises(errors.ConflictError, match="8,193 inputs do not fit in a ciphertext"):
        select_scheme(circuit)


def test_message_with_wrong_length_or_out_of_range_residues_is_rejected():
    scorer, client, keys = make_scorer_and_client(make_linear())
    request = client.encrypt(make_features(5, 1), Layout.ROWS)
    for invalid, cause in (request[1:], "bytes; for this model"), (b"\xff" * len(request), "range"):
        with pytest.raises(errors.InvalidInputError, match=cause):
            scorer.score(keys, Layout.ROWS, invalid)
    for invalid in b"", b"\xff" * scorer.context.key_bytes:
        with pytest.raises(errors.InvalidInputError):
            scorer.context.parse_keys(invalid)


def test_client_rejects_parameters_below_128_bit_security():
    weak_scheme = CkksScorer(make_linear()).context.scheme.model_copy(
        update={"prime_bits": (60, 60, 60)}
    )
    with pytest.raises(errors.InvalidInputError, match="security"):
        CkksClient(weak_scheme)


@pytest.mark.parametrize("predictor", [make_linear(), make_network(), make_network(layer_count=3)])
def test_modulus_is_within_the_2024_security_guidelines(predictor):
    scheme = select_scheme(Circuit.from_predictor(predictor))
    assert sum(scheme.prime_bits) <= {4096: 106, 8192: 214, 16384: 430}[scheme.degree]


def test_client_rejects_a_modulus_that_only_seal_allows():
    scheme = select_scheme(Circuit.from_predictor(make_linear()))
    with pytest.raises(errors.InvalidInputError, match="109 modulus bits at degree 4096"):
        CkksClient(scheme.model_copy(update={"degree": 4096, "prime_bits": (36, 36, 37)}))
