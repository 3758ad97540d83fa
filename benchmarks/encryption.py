"""Measure the CPU time of homomorphic sums and encrypted scoring against TenSEAL's CKKS vectors.

    python -m benchmarks.encryption sum
    FEDLEDGER_DATA=DIRECTORY python -m benchmarks.encryption speed|quality [--validation]

All parties run in this process, so each time is their total and excludes the network. `speed` and
`quality` train on ULB's rows, from Worldline and the ULB Machine Learning Group, split as in
`benchmarks.families`. `--validation` evaluates on validation rows instead of the test rows.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from sklearn.metrics import average_precision_score, f1_score

from benchmarks.families import BANK_COUNT, FederatedSplit, load_ulb_split, train_federated
from benchmarks.peers import stock_tenseal
from benchmarks.running import get_peak_memory_megabytes, print_table
from fedledger_node.federation.homomorphic import Encrypting
from fedledger_node.federation.seam import PUBLIC
from fedledger_node.learning.family import Predictor
from fedledger_node.learning.network.model import ACTIVATIONS, Network
from fedledger_node.learning.predictors import sigmoid
from fedledger_node.schemas.encrypted import Layout
from fedledger_node.serving.encrypted.circuit import Circuit
from fedledger_node.serving.encrypted.client import CkksClient
from fedledger_node.serving.encrypted.scorer import CkksScorer
from fedledger_node.training.plan import Plan
from tests.support.banks import MemoryHub, run_banks

VECTOR_LENGTH = 10**6


def measure_cpu_seconds[T](function: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """Return the median CPU time of `repeats` calls of `function`, and the last result."""
    durations = []
    for _ in range(repeats):
        start_time = time.process_time()
        result = function()
        durations.append(time.process_time() - start_time)
    return statistics.median(durations), result


def compare_sums() -> None:
    """Print the cost and the error of adding one vector from each bank under encryption."""
    vectors = np.random.default_rng(0).integers(-(2**40), 2**40, (BANK_COUNT, VECTOR_LENGTH))
    expected = vectors.sum(axis=0)

    def sum_with_bfv(hub: MemoryHub | None = None) -> list:
        return run_banks(
            lambda vector, federation: federation.sum(vector, PUBLIC),
            vectors,
            hub=hub,
            wrap_transport=Encrypting,
        )

    # This untimed run records the traffic, and also loads the compiled kernels.
    recording_hub = MemoryHub(BANK_COUNT, record=True)
    sum_with_bfv(recording_hub)
    bfv_bytes = sum(step[0].nbytes for step in recording_hub.received)
    del recording_hub
    bfv_seconds, bfv_totals = measure_cpu_seconds(sum_with_bfv)
    assert np.array_equal(bfv_totals[0], expected)
    ckks_seconds, (ckks_total, ckks_bytes) = measure_cpu_seconds(
        lambda: stock_tenseal.sum_vectors(vectors / 2**40)
    )
    ckks_error = np.abs(ckks_total - expected / 2**40).max()
    print_table(
        ["", "CPU seconds", "MB sent per bank", "error"],
        [
            ["masks and BFV", f"{bfv_seconds:.1f}", f"{bfv_bytes / 1e6:.0f}", 0],
            ["TenSEAL CKKS", f"{ckks_seconds:.1f}", f"{ckks_bytes / 1e6:.0f}", f"{ckks_error:.0e}"],
        ],
    )


def train_predictor(
    split: FederatedSplit, family: str, **parameters: object
) -> tuple[Predictor, np.ndarray]:
    """Train `family` on `split`, and return the predictor and the evaluation rows' features."""
    model = train_federated(Plan.create(family, "joint", parameters), split.task, split.bank_rows)
    return model.predictor, model.pipeline.transform(split.evaluation_rows)


def compute_plaintext_log_odds(network: Network, features: np.ndarray) -> np.ndarray:
    """Evaluate `network` on `features` in float64, as the reference for the encrypted result."""
    *hidden_layers, (output_weights, output_bias) = network.dense_layers
    activations = np.clip(np.nan_to_num(features.T.astype(float)), -network.limits, network.limits)
    for weights, biases in hidden_layers:
        activations = ACTIVATIONS[network.activation](activations @ weights + biases)
    return (activations @ output_weights + output_bias)[:, 0]


def connect_ckks_client(network: Network) -> tuple[CkksClient, Callable[[np.ndarray], np.ndarray]]:
    """Return a client, and a function that gets log-odds from an in-process scorer of `network`."""
    scorer = CkksScorer(network)
    client = CkksClient(scorer.context.scheme)
    public_keys = scorer.context.parse_keys(client.generate_public_keys())
    send_request = partial(scorer.score, public_keys)
    return client, lambda features: client.compute_log_odds(features, send_request)


def compare_speed(split: FederatedSplit) -> None:
    """Print the CPU time of encrypted scoring, for a single row and per row of a batch."""
    network, features = train_predictor(split, "neural_network", activation="polynomial")
    client, score_encrypted = connect_ckks_client(network)
    circuit = Circuit.from_predictor(network)
    batch = features[:, : client.context.scheme.get_rows_per_request(Layout.COLUMNS)]
    expected = compute_plaintext_log_odds(network, batch)

    def format_row(name: str, single_seconds: float, row_seconds: float, error: float) -> list[str]:
        return [name, f"{single_seconds * 1e3:.0f}", f"{row_seconds * 1e3:.2f}", f"{error:.0e}"]

    def iter_table_rows() -> Iterator[list[str]]:
        single_seconds, _ = measure_cpu_seconds(lambda: score_encrypted(batch[:, :1]), 9)
        batch_seconds, actual = measure_cpu_seconds(lambda: score_encrypted(batch), 3)
        error = np.abs(actual - expected).max()
        yield format_row("Fedledger", single_seconds, batch_seconds / len(actual), error)

        scaled_rows = np.clip(batch.T / circuit.limits, -1, 1)
        for degree in stock_tenseal.PRIME_BITS_BY_DEGREE:
            context = stock_tenseal.create_scoring_context(degree)
            single_seconds, actual = measure_cpu_seconds(
                partial(stock_tenseal.score_row, context, circuit, scaled_rows[0])
            )
            full_batch = np.resize(scaled_rows, (degree // 2, len(features)))
            row_seconds = stock_tenseal.estimate_seconds_per_row(context, circuit, full_batch)
            error = abs(actual - expected[0])
            yield format_row(f"TenSEAL, N = {degree}", single_seconds, row_seconds, error)

    print(f"{len(features)} inputs; primes of {client.context.scheme.prime_bits} bits")
    print_table(["", "single row, ms", "per row of a batch, ms", "error"], iter_table_rows())


def measure_scorer_megabytes(
    network: Network, public_keys: bytes, layout: Layout, request: bytes
) -> float:
    """Return the increase in this process's peak memory from scoring its first `request`."""
    megabytes_before = get_peak_memory_megabytes(os.getpid())
    scorer = CkksScorer(network)
    scorer.score(scorer.context.parse_keys(public_keys), layout, request)
    return get_peak_memory_megabytes(os.getpid()) - megabytes_before


def report_quality(split: FederatedSplit) -> None:
    """Print the accuracy, the message sizes and the memory use of encrypted scoring."""
    labels = split.evaluation_rows.labels
    scores_by_model = {}
    for family in "boosted_trees", "neural_network":
        predictor, features = train_predictor(split, family)
        scores_by_model[family] = predictor.scores(features)
    network, features = train_predictor(split, "neural_network", activation="polynomial")
    scores_by_model["polynomial, plaintext"] = network.scores(features)
    client, score_encrypted = connect_ckks_client(network)
    log_odds = score_encrypted(features)
    scores_by_model["polynomial, encrypted"] = sigmoid(log_odds)
    print_table(
        ["model", "average precision", "F1 at 0.5"],
        (
            [
                name,
                f"{average_precision_score(labels, scores):.3f}",
                f"{f1_score(labels, scores > 0.5):.3f}",
            ]
            for name, scores in scores_by_model.items()
        ),
    )
    max_error = np.abs(log_odds - compute_plaintext_log_odds(network, features)).max()
    print(f"{len(log_odds):,} rows, {labels.sum()} frauds")
    print(f"maximum error of the log-odds: {max_error:.1e}")

    public_keys = client.generate_public_keys()
    response_bytes = client.context.result_bytes
    print(f"keys: {len(public_keys) / 1e6:.1f} MB; response: {response_bytes / 1e6:.2f} MB")
    for layout in Layout:
        row_count = client.context.scheme.get_rows_per_request(layout)
        request = client.encrypt(features[:, :row_count], layout)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak_megabytes = pool.apply(
                measure_scorer_megabytes, (network, public_keys, layout, request)
            )
        print(
            f"{layout}: {row_count} rows, {len(request) / 1e6:.2f} MB sent, "
            f"{peak_megabytes:.0f} MB of memory"
        )


def main() -> None:
    """Run the measurement named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("measurement", choices=["sum", "speed", "quality"])
    parser.add_argument("--validation", action="store_true")
    options = parser.parse_args()
    match options.measurement:
        case "sum":
            compare_sums()
        case "speed":
            compare_speed(load_ulb_split(options.validation))
        case "quality":
            report_quality(load_ulb_split(options.validation))


if __name__ == "__main__":
    main()
