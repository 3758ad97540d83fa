"""Time a complete round of 100 trees of depth 6 against pooled and federated XGBoost.

    python -m benchmarks.round [CASE...] [--repeats N]

The first round is reported as the demo's `seconds.round`. The three implementations then run
alternately, and their medians are reported. The second ratio adds to both sides the time that
Fedledger takes to compute the features from the raw rows.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score

from benchmarks import inputs
from benchmarks.running import (
    PEERS_DIRECTORY,
    compute_column_medians,
    create_client,
    ensure_peer_environment,
    enter_network_namespace,
    get_loopback_bytes_sent,
    get_peak_memory_megabytes,
    measure_seconds,
    run_demo,
    run_round,
)
from fedledger import Client
from fedledger.demo.inputs import DemoSource, load_demo_inputs
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.model.file import Model

XGBOOST_ENVIRONMENTS = {"pooled": "xgboost", "federated": "xgboost-federated"}
MAX_FEDERATED_XGBOOST_BANKS = 5
"""With more parties on two cores, federated XGBoost takes minutes."""


@dataclass(frozen=True)
class RoundCase:
    """A data set and its partitioning among the banks.

    Attributes:
        create_source: Returns the data set, given a directory for generated files.
        bank_count: The number of banks.
        is_skewed: Whether each bank has a third as many rows as the previous bank.
    """

    create_source: Callable[[Path], DemoSource]
    bank_count: int = 5
    is_skewed: bool = False


CASES = {
    "sparkov": RoundCase(lambda _: inputs.get_sparkov_source()),
    "synthetic": RoundCase(inputs.generate_numeric_source),
    "wide": RoundCase(
        partial(
            inputs.generate_numeric_source,
            row_count=200_000,
            column_count=200,
            missing_fraction=0.2,
        )
    ),
    "small": RoundCase(
        partial(inputs.generate_numeric_source, row_count=50_000, column_count=20), bank_count=3
    ),
    "categories": RoundCase(inputs.generate_categorical_source),
    "uneven": RoundCase(lambda _: inputs.get_sparkov_source(), is_skewed=True),
    "twenty": RoundCase(lambda _: inputs.get_sparkov_source(), bank_count=20),
    "fifty": RoundCase(lambda _: inputs.get_sparkov_source(), bank_count=50),
}


def register_skewed_partitions(
    bank_tables: list[pl.DataFrame], nodes: list[dict], directory: Path
) -> list[pl.DataFrame]:
    """Repartition the rows with skewed sizes, and sign agreement 1 again on the new partitions.

    Args:
        bank_tables: Each bank's current rows.
        nodes: The demo's nodes.
        directory: The directory for the file to upload.

    Returns:
        Each bank's new rows.
    """
    pooled = pl.concat(bank_tables)
    cumulative_weights = np.cumsum([0, *3.0 ** -np.arange(len(nodes))])
    offsets = map(int, cumulative_weights / cumulative_weights[-1] * len(pooled))
    partitions = [pooled[start:end] for start, end in pairwise(offsets)]
    upload_file = directory / "uneven.parquet"
    for node, partition in zip(nodes, partitions, strict=True):
        partition.write_parquet(upload_file)
        with create_client(node) as client:
            client.datasets.register("uneven", [upload_file])
            client.agreements.sign(1, "uneven", hold_back=0)
    return partitions


def train_with_fedledger(client: Client, test_rows: PreparedRows) -> tuple[float, np.ndarray]:
    """Run a round through `client`, and return its seconds and the scores of `test_rows`."""
    start_time = time.perf_counter()
    round_ = run_round(client)
    seconds = time.perf_counter() - start_time
    model = Model.from_bytes(client.models.download(round_.model, round_.version))
    return seconds, inputs.compute_scores(model, test_rows)


def train_with_xgboost(mode: str, directory: Path) -> tuple[float, np.ndarray]:
    """Train in `mode` on the arrays in `directory`, and return the seconds and the test scores."""
    interpreter = ensure_peer_environment(XGBOOST_ENVIRONMENTS[mode])
    command = [interpreter, PEERS_DIRECTORY / "train_xgboost.py", mode, directory]
    process = subprocess.run(command, check=True, capture_output=True, timeout=300)
    return float(process.stdout.split()[-1]), np.load(directory / "scores.npy")


def run_case(case: RoundCase, repeats: int, directory: Path) -> None:
    """Measure `case` `repeats` times in the empty `directory`, and print the results."""
    source = case.create_source(directory)
    arguments = ["--banks", case.bank_count, *inputs.to_demo_arguments(source)]
    with run_demo(directory, *arguments) as demo:
        client = create_client(demo["nodes"][0])
        demo_model = Model.load(Path(demo["model_file"]))
        demo_inputs = load_demo_inputs(source, case.bank_count)
        bank_tables = demo_inputs.banks
        if case.is_skewed:
            bank_tables = register_skewed_partitions(bank_tables, demo["nodes"], directory)
        inputs.write_peer_arrays(demo_inputs.task, bank_tables, demo_model, directory)
        test_rows = prepare(demo_inputs.task, demo_inputs.test)
        test_features = np.ascontiguousarray(demo_model.pipeline.transform(test_rows).T)
        np.save(directory / "test.npy", test_features)

        trainers = {
            "Fedledger": partial(train_with_fedledger, client, test_rows),
            "XGBoost pooled": partial(train_with_xgboost, "pooled", directory),
        }
        if case.bank_count <= MAX_FEDERATED_XGBOOST_BANKS:
            trainers["XGBoost federated"] = partial(train_with_xgboost, "federated", directory)
        samples_by_trainer = {name: [] for name in trainers}
        for _ in range(repeats):
            for name, train in trainers.items():
                bytes_before = get_loopback_bytes_sent()
                seconds, scores = train()
                megabytes_sent = (get_loopback_bytes_sent() - bytes_before) / 1e6
                average_precision = average_precision_score(test_rows.labels, scores)
                samples_by_trainer[name].append((seconds, megabytes_sent, average_precision))
        # A round includes the encoding of the prepared rows, and XGBoost's time does not.
        prepare_bank = partial(prepare, demo_inputs.task)
        prepare_seconds = measure_seconds(lambda: list(map(prepare_bank, bank_tables)))
        prepared = list(map(prepare_bank, bank_tables))
        encode_seconds = measure_seconds(lambda: list(map(demo_model.pipeline.transform, prepared)))
        peak_megabytes = max(get_peak_memory_megabytes(node["pid"]) for node in demo["nodes"])

    print(
        f"  the demo's seconds.round: {demo['seconds']['round']:.2f}; "
        f"largest peak memory of a node: {peak_megabytes:.0f} MB"
    )
    local_precisions = " ".join(f"{value:.3f}" for value in demo["average_precision"]["alone"])
    print(f"  average precision of each bank alone: {local_precisions}")
    for name, samples in samples_by_trainer.items():
        seconds, megabytes_sent, average_precision = compute_column_medians(samples)
        durations = " ".join(f"{duration:.2f}" for duration, _, _ in samples)
        print(
            f"  {name:<18}{seconds:6.2f} s ({durations}) {megabytes_sent:6.0f} MB  "
            f"average precision {average_precision:.3f}"
        )
    ours, pooled = (
        compute_column_medians(samples_by_trainer[name])[0]
        for name in ("Fedledger", "XGBoost pooled")
    )
    prepared_ratio = (ours + prepare_seconds) / (pooled + prepare_seconds + encode_seconds)
    print(f"  ratio to pooled: {ours / pooled:.2f}; with feature preparation: {prepared_ratio:.2f}")


def main() -> None:
    """Run the cases named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in XGBOOST_ENVIRONMENTS.values():
        ensure_peer_environment(name)
    enter_network_namespace()
    for name in options.cases:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as directory:
            run_case(CASES[name], options.repeats, Path(directory))


if __name__ == "__main__":
    main()
