"""Time common operations through the command line, REST and Python, on two data set sizes.

    python -m benchmarks.interfaces [small] [large] [--repeats N]

A command's time includes process start-up. Where XGBoost has the same operation, it runs on the
same bank's file: in a new process for comparison with the command, and in this process for
comparison with the Python client. Medians are reported.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import polars as pl

from benchmarks import inputs
from benchmarks.peers import file_xgboost
from benchmarks.running import (
    FEDLEDGER_EXECUTABLE,
    RestClient,
    create_client,
    enter_network_namespace,
    measure_median_seconds,
    print_table,
    run_demo,
    run_round,
)
from fedledger import LocalRequest, load_model
from fedledger_node.schemas.scoring import MAX_BATCH

ROW_COUNTS = {"small": 20_000, "large": 1_000_000}
INTERFACES = ("Command", "REST", "Python", "XGBoost as a command", "XGBoost in Python")

type Operation = Callable[[], object]


def build_operations(
    demo: dict, data_file: Path, directory: Path
) -> dict[str, tuple[Operation, ...]]:
    """Build the operations to time.

    Args:
        demo: The result of the running demo.
        data_file: The Parquet file to register, train on and score.
        directory: The working directory of the commands.

    Returns:
        Each operation's implementations in the order of `INTERFACES`, omitting trailing interfaces
        that lack it. An operation may depend on the earlier ones.
    """
    node = demo["nodes"][0]
    client = create_client(node)
    rest_client = RestClient(node)
    table = pl.read_parquet(data_file)
    model_file = demo["model_file"]
    upload_counter = count()
    environment = os.environ | {
        "FEDLEDGER_NODE": node["url"],
        "FEDLEDGER_TOKEN_FILE": node["token_file"],
    }

    def bind_command(*arguments: object, executable: object = FEDLEDGER_EXECUTABLE) -> Operation:
        command = list(map(str, (executable, *arguments)))
        return lambda: subprocess.run(
            command, check=True, capture_output=True, env=environment, cwd=directory
        )

    def bind_request(method: str, path: str, body: object = None) -> Operation:
        return partial(rest_client.send_request, method, path, body)

    def bind_xgboost(action: str) -> tuple[Operation, Operation]:
        paths = (data_file, directory / "own.ubj")
        return (
            bind_command(file_xgboost.__file__, action, *paths, executable=sys.executable),
            partial(file_xgboost.ACTIONS[action], *paths),
        )

    def register_over_rest() -> None:
        batch_id = f"{next(upload_counter):032x}"
        upload_path = f"uploads/{batch_id}/{data_file.name}"
        rest_client.send_request("PUT", upload_path, data_file.read_bytes())
        registration = {"batch": batch_id, "files": [data_file.name]}
        rest_client.send_request("PUT", "datasets/own", registration)

    def score_over_rest() -> None:
        for batch in table.drop("fraud").iter_slices(MAX_BATCH):
            body = b'{"transactions":%s}' % batch.write_json().encode()
            rest_client.send_request("POST", "score", body)

    return {
        "Register a file": (
            bind_command("data", "register", "own", data_file),
            register_over_rest,
            lambda: client.datasets.register("own", [data_file]),
        ),
        "Train alone, and register": (
            bind_command("model", "train", "own", "--dataset=own", "--agreement=1"),
            bind_request("POST", "models/own/versions", {"dataset": "own", "agreement": 1}),
            lambda: client.local.train("own", LocalRequest(dataset="own", agreement=1)),
            *bind_xgboost("train"),
        ),
        "A round of five banks": (
            bind_command("round", "propose", 1),
            rest_client.run_round,
            lambda: run_round(client),
        ),
        "Score a file": (
            bind_command("score", model_file, data_file, "--out=scores.csv"),
            score_over_rest,
            lambda: load_model(model_file).predict_proba(pl.read_parquet(data_file)),
            *bind_xgboost("score"),
        ),
        "List versions": (
            bind_command("model", "versions", "fraud"),
            bind_request("GET", "models/fraud/versions"),
            lambda: client.models.versions("fraud"),
        ),
        "Download a version": (
            bind_command("model", "pull", "fraud", 1, "--out=pulled.fedledger"),
            bind_request("GET", "models/fraud/versions/1/file"),
            lambda: client.models.download("fraud", 1),
        ),
        "Export evidence": (
            bind_command("model", "evidence", "fraud", "--out=evidence.zip"),
            bind_request("POST", "models/fraud/evidence", {}),
            lambda: client.models.evidence("fraud"),
        ),
        "Verify evidence": (bind_command("verify", demo["evidence_file"]),),
        "Inspect a file": (bind_command("data", "inspect", data_file, "--label=fraud"),),
        "Export to XGBoost": (
            bind_command("export", model_file, "--format=xgboost", "--out=export.ubj"),
        ),
    }


def measure_table_cells(implementations: tuple[Operation, ...], repeats: int) -> list[str]:
    """Return the median milliseconds of the `implementations`, padded to one per interface."""
    cells = [f"{measure_median_seconds(call, repeats) * 1e3:,.0f}" for call in implementations]
    return cells + [""] * (len(INTERFACES) - len(cells))


def compare_interfaces(row_count: int, repeats: int, directory: Path) -> None:
    """Run a demo on `row_count` rows in `directory`, and print each operation's times."""
    source = inputs.generate_numeric_source(directory, row_count, 24, missing_fraction=0.05, seed=3)
    data_file = directory / "own.parquet"
    pl.read_parquet(source.files[0]).head(row_count // 2).write_parquet(data_file)
    with run_demo(directory, *inputs.to_demo_arguments(source)) as demo:
        print_table(
            [f"{row_count:,} rows in total, {row_count // 2:,} in the file; ms", *INTERFACES],
            (
                [name, *measure_table_cells(implementations, repeats)]
                for name, implementations in build_operations(demo, data_file, directory).items()
            ),
        )


def main() -> None:
    """Run the sizes named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(ROW_COUNTS), help=", ".join(ROW_COUNTS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    enter_network_namespace()
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as directory:
            compare_interfaces(ROW_COUNTS[size], options.repeats, Path(directory))


if __name__ == "__main__":
    main()
