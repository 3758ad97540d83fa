"""Time registering a version and loading the champion against MLflow, with the same 200 trees.

    python -m benchmarks.registry [--repeats N]

Fedledger's client calls a node over HTTP. The node signs the version and waits for the chain's
journal, while four other nodes follow the ledger. MLflow runs in the caller's process, on SQLite.
Both register from and load into a model in memory. The two run alternately three times, and their
medians are reported.
"""

import argparse
import json
import subprocess
import tempfile
from dataclasses import replace
from itertools import count
from pathlib import Path

from benchmarks import inputs
from benchmarks.running import (
    PEERS_DIRECTORY,
    compute_column_medians,
    create_client,
    ensure_peer_environment,
    enter_network_namespace,
    measure_median_seconds,
    print_table,
    run_demo,
)
from fedledger_node.model.to_xgboost import build_booster

TRAINING_ROW_COUNT = 300_000
ALTERNATION_COUNT = 3


def time_mlflow(directory: Path, repeats: int) -> list[float]:
    """Return MLflow's median seconds to register and to load `model.json` in `directory`."""
    script = PEERS_DIRECTORY / "register_mlflow.py"
    command = [ensure_peer_environment("mlflow"), script, directory, str(repeats)]
    process = subprocess.run(command, check=True, capture_output=True, timeout=300)
    return json.loads(process.stdout.splitlines()[-1])


def compare_registries(directory: Path, repeats: int) -> None:
    """Time each operation `repeats` times per alternation in `directory`, and print a table."""
    source = inputs.generate_numeric_source(directory, TRAINING_ROW_COUNT)
    with run_demo(directory, "--set", "trees=200", *inputs.to_demo_arguments(source)) as demo:
        client = create_client(demo["nodes"][0])
        model = client.models.load("fraud").model
        task_toml = Path(demo["task_file"]).read_text()
        booster = build_booster(model)
        booster.save_model(directory / "model.json")
        version_counter = count(1)

        def register_model() -> None:
            # A different bias gives each version a new digest.
            predictor = model.predictor.shifted(next(version_counter) / 1000)
            client.local.register("own", replace(model, predictor=predictor).to_bytes())

        def import_booster() -> None:
            booster.save_model(directory / "import.json")
            client.local.import_xgboost("own", directory / "import.json", task_toml)

        operations = {
            "Register a model file": register_model,
            "Convert an XGBoost model and register it": import_booster,
            "Load the champion": lambda: client.models.load("fraud"),
        }
        fedledger_samples = []
        mlflow_samples = []
        for _ in range(ALTERNATION_COUNT):
            fedledger_samples.append(
                [measure_median_seconds(operation, repeats) for operation in operations.values()]
            )
            register_seconds, load_seconds = time_mlflow(directory, repeats)
            # MLflow stores a booster directly, so one operation is the baseline for two of ours.
            mlflow_samples.append([register_seconds, register_seconds, load_seconds])

    medians = zip(
        operations,
        compute_column_medians(fedledger_samples),
        compute_column_medians(mlflow_samples),
        strict=True,
    )
    print(f"{len(model.predictor.feature):,} tree nodes")
    print_table(
        ["", "Fedledger, ms", "MLflow, ms", "Ratio"],
        (
            [name, f"{seconds * 1e3:.1f}", f"{baseline * 1e3:.1f}", f"{seconds / baseline:.2f}"]
            for name, seconds, baseline in medians
        ),
    )


def main() -> None:
    """Run the comparison in a temporary directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    repeats = parser.parse_args().repeats
    ensure_peer_environment("mlflow")
    enter_network_namespace()
    with tempfile.TemporaryDirectory() as directory:
        compare_registries(Path(directory), repeats)


if __name__ == "__main__":
    main()
