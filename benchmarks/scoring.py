"""Time scoring with 200 trees: a node against MLflow and MLServer, and batches against XGBoost.

    python -m benchmarks.scoring [rows] [history] [--seconds N] [--repeats N]

The task `rows` has eight features of the row itself, and `history` has 19 with card history. The
node receives raw transactions, none of them twice, with authentication and its scoring log enabled.
The peers serve the same trees and receive precomputed feature vectors. wrk measures latency over
one connection and throughput over four.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import urllib3

from benchmarks import inputs
from benchmarks.running import (
    PEERS_DIRECTORY,
    compute_column_medians,
    ensure_peer_environment,
    enter_network_namespace,
    get_process_tree,
    run_demo,
    sum_cpu_seconds,
)
from fedledger_node.model.file import Model
from fedledger_node.model.to_xgboost import build_booster

TASK_FILES = {"rows": inputs.SPARKOV_ROW_TASK_FILE, "history": inputs.SPARKOV_HISTORY_TASK_FILE}
MAX_REQUESTS_PER_SECOND = 6_000
"""An upper bound on throughput, which determines how many request bodies a load test needs."""
FIRST_PEER_PORT = 18_080


@dataclass
class ScoringServer:
    """A running server under test.

    Attributes:
        url: The scoring endpoint.
        pid: The id of the server's root process.
        get_request_bodies: Returns the bodies for the given number of requests. If it returns
            fewer, they are sent repeatedly.
        token: The bearer token, which the peers ignore.
    """

    url: str
    pid: int
    get_request_bodies: Callable[[int], list[str]]
    token: str = ""

    @property
    def headers(self) -> dict[str, str]:
        """The headers of every request."""
        return {"content-type": "application/json", "authorization": f"Bearer {self.token}"}

    def send_request(self, body: str) -> dict:
        """Post `body`, retrying until the server has started, and return the JSON response."""
        retries = urllib3.Retry(
            200,
            allowed_methods=None,
            status_forcelist=[400, 404],
            backoff_factor=1,
            backoff_max=0.5,
        )
        return urllib3.request(
            "POST", self.url, body=body, headers=self.headers, retries=retries, timeout=300
        ).json()

    def run_load_test(self, connection_count: int, seconds: int, directory: Path) -> dict:
        """Send requests with wrk.

        Args:
            connection_count: The number of concurrent connections.
            seconds: The duration of the test.
            directory: The directory for the file of request bodies.

        Returns:
            The metrics that `post_lines.lua` prints, plus `cpu_seconds_per_request`.

        Raises:
            SystemExit: A request failed.
        """
        bodies_file = directory / "bodies"
        bodies = self.get_request_bodies(seconds * MAX_REQUESTS_PER_SECOND)
        bodies_file.write_text("\n".join(bodies))
        command = ["wrk", "-t1", f"-c{connection_count}", f"-d{seconds}s"]
        command += ["-s", PEERS_DIRECTORY / "post_lines.lua"]
        for name, value in self.headers.items():
            command += ["-H", f"{name}: {value}"]
        cpu_before = sum_cpu_seconds(get_process_tree(self.pid))
        output = subprocess.check_output([*command, self.url, "--", bodies_file])
        metrics = json.loads(output.splitlines()[-1])
        if metrics["failed"]:
            sys.exit(f"{metrics['failed']} requests to {self.url} failed.")
        cpu_seconds = sum_cpu_seconds(get_process_tree(self.pid)) - cpu_before
        return metrics | {"cpu_seconds_per_request": cpu_seconds / metrics["requests"]}


@contextmanager
def run_peer_server(name: str, directory: Path, port: int) -> Generator[int]:
    """Serve `model.json` in `directory` with the peer `name` on `port`, and yield its pid."""
    script = PEERS_DIRECTORY / "serve_xgboost.py"
    command = [ensure_peer_environment(name), script, name, directory, str(port)]
    with (
        (directory / f"{name}.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            yield process.pid
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def create_node_server(node: dict, transactions: pl.DataFrame) -> ScoringServer:
    """Return the demo's `node` as a server that receives each of the `transactions` once."""
    offset = 0

    def take_request_bodies(request_count: int) -> list[str]:
        nonlocal offset
        records = transactions.slice(offset, request_count).write_ndjson().splitlines()
        if len(records) < request_count:
            sys.exit(
                f"The run needs more than the {transactions.height:,} test rows. "
                "Lower --seconds or --repeats."
            )
        offset += request_count
        return [f'{{"transactions":[{record}]}}' for record in records]

    token = Path(node["token_file"]).read_text().strip()
    return ScoringServer(node["url"] + "/v1/score", node["pid"], take_request_bodies, token)


def start_peer_servers(
    model: Model, features: np.ndarray, directory: Path, stack: ExitStack
) -> dict[str, ScoringServer]:
    """Start MLflow and MLServer, and check that their scores match the model's.

    Args:
        model: The model to export to XGBoost and serve.
        features: The test features, with one column per transaction.
        directory: The directory for the exported model and the logs.
        stack: Stops the servers when it closes.

    Returns:
        The servers by name.
    """
    booster = build_booster(model)
    booster.feature_names = None  # The requests contain vectors without feature names.
    booster.save_model(directory / "model.json")
    # JSON cannot represent NaN, so use only transactions without missing values.
    complete_features = features[:, ~np.isnan(features).any(axis=0)][:, :1_000]
    vectors = complete_features.T.tolist()
    expected_score = model.predictor.scores(np.ascontiguousarray(complete_features[:, :1]))[0]
    tensor_header = {"name": "x", "shape": [1, len(features)], "datatype": "FP32"}
    protocols = {
        "MLflow": ("invocations", vectors, lambda response: response["predictions"][0]),
        "MLServer": (
            "v2/models/fraud/infer",
            [tensor_header | {"data": vector} for vector in vectors],
            lambda response: response["outputs"][0]["data"][0],
        ),
    }
    servers = {}
    for port, (name, (path, payloads, get_score)) in enumerate(protocols.items(), FIRST_PEER_PORT):
        bodies = [json.dumps({"inputs": [payload]}) for payload in payloads]
        pid = stack.enter_context(run_peer_server(name.lower(), directory, port))
        url = f"http://127.0.0.1:{port}/{path}"
        servers[name] = ScoringServer(url, pid, lambda _, bodies=bodies: bodies)
        score = get_score(servers[name].send_request(bodies[0]))
        np.testing.assert_allclose(score, expected_score, rtol=1e-3)
    return servers


def compare_servers(
    servers: dict[str, ScoringServer], seconds: int, repeats: int, directory: Path
) -> None:
    """Load-test the `servers` alternately, `repeats` times, and print their medians."""
    samples_by_server = {name: [] for name in servers}
    for _ in range(repeats):
        for name, server in servers.items():
            serial = server.run_load_test(1, seconds, directory)
            concurrent = server.run_load_test(4, seconds, directory)
            throughput = concurrent["requests"] / concurrent["seconds"]
            cpu_microseconds = concurrent["cpu_seconds_per_request"] * 1e6
            samples_by_server[name].append(
                (throughput, serial["p50"], serial["p99"], cpu_microseconds)
            )
    for name, samples in samples_by_server.items():
        throughput, p50, p99, cpu_microseconds = compute_column_medians(samples)
        print(
            f"  {name:<10}{throughput:6.0f}/s, p50 {p50:.2f} ms, p99 {p99:.2f} ms, "
            f"CPU {cpu_microseconds:.0f} us"
        )


def compare_batch_scoring(model: Model, features: np.ndarray, repeats: int) -> None:
    """Time `model` against XGBoost on all cores, each with `features` in its preferred layout."""
    booster = build_booster(model)
    row_major_features = np.ascontiguousarray(features.T)
    scorers = {
        "Fedledger": lambda: model.predictor.scores(features),
        "XGBoost": lambda: booster.inplace_predict(row_major_features),
    }
    np.testing.assert_allclose(scorers["Fedledger"](), scorers["XGBoost"](), atol=1e-6)
    row_count = len(row_major_features)
    for name, score_batch in scorers.items():
        samples = []
        for _ in range(repeats):
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            score_batch()
            samples.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
        wall_seconds, cpu_seconds = compute_column_medians(samples)
        print(f"  {name:<10}{row_count:,} rows in {wall_seconds:.2f} s, CPU {cpu_seconds:.2f} s")


def run_task(task_file: Path, seconds: int, repeats: int, directory: Path) -> None:
    """Train on Sparkov with `task_file`, then compare the servers and batch scoring."""
    source = inputs.get_sparkov_source(task_file)
    arguments = ["--banks", 1, "--set", "trees=200", *inputs.to_demo_arguments(source)]
    with run_demo(directory, *arguments) as demo, ExitStack() as stack:
        model = Model.load(Path(demo["model_file"]))
        test_table = pl.read_parquet(source.test)
        features = model.compute_features(test_table, pl.read_parquet(source.files[0]))
        node_server = create_node_server(demo["nodes"][0], test_table.drop("is_fraud"))
        response = node_server.send_request(node_server.get_request_bodies(1)[0])
        expected_score = model.predictor.scores(features)[0]
        np.testing.assert_allclose(response["results"][0]["score"], expected_score, rtol=1e-6)
        servers = {"Fedledger": node_server} | start_peer_servers(model, features, directory, stack)
        compare_servers(servers, seconds, repeats, directory)
    compare_batch_scoring(model, features, repeats)


def main() -> None:
    """Run the tasks named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASK_FILES))
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("wrk is not on PATH. Install it, for example with `apt-get install wrk`.")
    ensure_peer_environment("mlflow")
    ensure_peer_environment("mlserver")
    enter_network_namespace()
    for name in options.tasks:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as directory:
            run_task(TASK_FILES[name], options.seconds, options.repeats, Path(directory))


if __name__ == "__main__":
    main()
