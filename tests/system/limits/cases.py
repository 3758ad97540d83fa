"""Over-limit input for a real node, hub and command whose memory is capped (Linux only).

A case is a function that takes the `Targets`, prepares its input, and returns the call that must
be rejected.
"""

import http.client
import json
import selectors
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from fedledger_node.access import service as node_access
from fedledger_registry.errors import FedledgerError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.problems import parse_problem
from fedledger_registry.http.server import MAX_CONNECTIONS_PER_ADDRESS, raise_open_file_limit
from fedledger_registry.hub import service as hub_service
from fedledger_registry.hub.aggregation_client import ClientConnection, build_round_path
from fedledger_registry.hub.client import HubClient
from fedledger_registry.identity import Identity
from tests.support.chain import run_test_chain
from tests.support.command import FEDLEDGER_EXECUTABLE
from tests.support.processes import Processes
from tests.support.waiting import wait_until
from tests.system.limits import bombs

MEMORY_HEADROOM_BYTES = 1 << 30
"""The bytes that a service may allocate beyond its idle size, and that a command may in total."""

REQUESTS_PER_MINUTE = 200
"""Replaces every rate limit, since a loaded machine could not reach the real ones."""

TIMEOUT_SECONDS = 120


class TargetService(NamedTuple):
    """A running node or hub, with a valid bearer token."""

    url: str
    token: str
    process: psutil.Process

    def read_memory_kib(self, field):
        """Return the memory figure `field` of the process's status file, in KiB."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0])

    def connect(self):
        port = int(self.url.rpartition(":")[2])
        return socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)

    def send_request(self, route, body=b"", headers="", content_length=None, chunk_count=1):
        """Send a raw HTTP request, and raise its response as a `FedledgerError`.

        `content_length` is declared instead of the length of `body`. With a `chunk_count` above
        one, `body` is sent that many times in chunked encoding.
        """
        framing = f"content-length: {content_length or len(body)}"
        if chunk_count > 1:
            framing = "transfer-encoding: chunked"
            body = b"%x\r\n%b\r\n" % (len(body), body)
        with self.connect() as connection:
            connection.sendall(
                f"{route} HTTP/1.1\r\nhost: test\r\nauthorization: Bearer {self.token}\r\n"
                f"content-type: application/json\r\n{headers}{framing}\r\n\r\n".encode()
            )
            for _ in range(chunk_count):
                connection.sendall(body)
            raise_response(connection)


def raise_response(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        raise parse_problem(response.read(), response.status)


class Targets(NamedTuple):
    directory: Path
    node: TargetService
    hub: TargetService
    processes: Processes
    cleanup: ExitStack
    """The caller closes it after each case."""


class _LowRateLimitProcesses(Processes):
    def _spawn(self, name, run, *arguments):
        return super()._spawn(name, partial(_run_with_low_rate_limits, run), *arguments)


def _run_with_low_rate_limits(run, *arguments, **options):
    node_access.MAX_TOKEN_REQUESTS_PER_MINUTE = REQUESTS_PER_MINUTE
    node_access.MAX_ANONYMOUS_REQUESTS_PER_MINUTE = REQUESTS_PER_MINUTE
    hub_service.MEMBER_REQUESTS_PER_MINUTE = REQUESTS_PER_MINUTE
    hub_service.ANONYMOUS_REQUESTS_PER_MINUTE = REQUESTS_PER_MINUTE
    run(*arguments, **options)


@contextmanager
def run_capped_targets(directory):
    """Yield the `Targets`. Only bank-1 has a node; this process acts for three more members."""
    with (
        run_test_chain(directory / "chain") as chain,
        _LowRateLimitProcesses(directory) as processes,
    ):
        processes.banks = banks = chain.deploy_consortium([Identity() for _ in range(4)])
        banks.consortium.save(directory / "consortium.json")
        hub_url = processes.start_hub("hub")
        processes._consortium = banks.consortium.model_copy(update={"hub_url": hub_url})
        client = processes.add("bank-1", banks.members[0])
        (directory / "rows.csv").write_text("a,b\n1,2\n")
        client.datasets.register("rows", [directory / "rows.csv"])  # Starts the readers' threads.
        with HubClient(hub_url, banks.ledger, banks.members[1]) as hub_client:
            session_token = hub_client._get_session_token()
        admin_token = (directory / "bank-1" / "admin.token").read_text().strip()

        def cap_memory(name, url, token):
            service = TargetService(url, token, psutil.Process(processes._processes[name].pid))
            max_bytes = service.read_memory_kib("VmData") * 1024 + MEMORY_HEADROOM_BYTES
            service.process.rlimit(psutil.RLIMIT_DATA, (max_bytes, max_bytes))
            return service

        node = cap_memory("bank-1", client._http.url, admin_token)
        hub = cap_memory("hub", hub_url, session_token)
        yield Targets(directory, node, hub, processes, ExitStack())


def create_request_case(service_name, *arguments, **options):
    def prepare(targets):
        return partial(getattr(targets, service_name).send_request, *arguments, **options)

    return prepare


def create_file_case(file_name, build_content, mapping=None):
    def prepare(targets):
        path = targets.directory / file_name
        path.write_bytes(build_content())
        register = targets.processes.clients["bank-1"].datasets.register
        return partial(register, "rows", [path], mapping)

    return prepare


def create_mapping_case(mapping):
    return create_file_case("rows.csv", lambda: b"a,b\n1,2\n", mapping)


def create_command_case(command_line, build_content, file_size=None):
    """Return a case for `command_line`, whose `FILE` is extended sparsely to `file_size`."""

    def prepare(targets):
        path = targets.directory / "input"
        with path.open("wb") as file:
            file.write(build_content())
            file.truncate(file_size)
        arguments = [str(path) if part == "FILE" else part for part in command_line.split()]
        # Threads' stacks and buffers count towards the cap, and would grow with the core count.
        thread_limits = ["OPENBLAS_NUM_THREADS=1", "POLARS_MAX_THREADS=2", "OMP_NUM_THREADS=1"]
        command = [
            "env",
            *thread_limits,
            "prlimit",
            f"--data={MEMORY_HEADROOM_BYTES}",
            FEDLEDGER_EXECUTABLE,
        ]

        def run_command():
            result = subprocess.run(
                [*command, *arguments], capture_output=True, text=True, timeout=300
            )
            assert result.returncode == 1, result.stderr
            raise FedledgerError(result.stderr)

        return run_command

    return prepare


def prepare_oversized_vector(targets):
    banks = targets.processes.banks
    agreement_id = banks.create_agreement(participants=("bank-2", "bank-3", "bank-4"))
    round_id = banks.start_round(agreement_id, round_timeout=900)
    path = build_round_path(round_id, "sum", 0, time.time() + 900)
    headers = [("Authorization", f"Bearer {targets.hub.token}")]
    connection = ClientConnection(HttpClient(targets.hub.url), path, headers, TIMEOUT_SECONDS)
    targets.cleanup.callback(connection.close)

    def send_frame_header():
        connection._socket.sendall(b"\x82\xff" + (1 << 40).to_bytes(8))  # A 1 TiB binary frame.
        connection._receive_message()

    return send_frame_header


def create_connection_case(service_name):
    def prepare(targets):
        service = getattr(targets, service_name)
        raise_open_file_limit()
        targets.cleanup.callback(
            wait_until, lambda: service.process.num_fds() < 500, TIMEOUT_SECONDS
        )
        for _ in range(MAX_CONNECTIONS_PER_ADDRESS):
            targets.cleanup.enter_context(service.connect())

        def open_excess_connections():
            # One would not suffice: an earlier idle connection may close now, and free a slot.
            with selectors.DefaultSelector() as selector:
                for _ in range(20):
                    connection = targets.cleanup.enter_context(service.connect())
                    selector.register(connection, selectors.EVENT_READ)
                raise_response(selector.select(TIMEOUT_SECONDS)[0][0].fileobj)

        return open_excess_connections

    return prepare


def create_rate_case(service_name, path, create_token=None):
    """Return a case that exhausts a rate limit, and whose call repeats until it is throttled.

    The repetition covers a rate window that ends between the preparation and the call.
    """

    def prepare(targets):
        token = create_token(targets) if create_token else None
        url = getattr(targets, service_name).url
        client = targets.cleanup.enter_context(HttpClient(url, token=token))

        def request_until_throttled():
            for _ in range(5 * REQUESTS_PER_MINUTE):
                try:
                    client.request("GET", path)
                except FedledgerError as error:
                    if error.status == 429:
                        raise

        try:
            request_until_throttled()
        except FedledgerError:
            return request_until_throttled
        raise AssertionError(f"No request to {path} got status 429.")

    return prepare


def issue_viewer_token(targets):
    return targets.processes.clients["bank-1"].access.issue("poller", ["viewer"]).token


def open_member_session(targets):
    banks = targets.processes.banks
    with HubClient(targets.hub.url, banks.ledger, banks.members[2]) as client:
        return client._get_session_token()


create_node_case = partial(create_request_case, "node")
create_hub_case = partial(create_request_case, "hub")
build_zip_bomb = partial(bombs.build_zip_with_declared_size, 2**31)

ARTIFACT_PATH = f"/v1/artifacts/{'0' * 64}"
MEBIBYTE_BODY = b" " * (1 << 20)
NESTED_JSON = b"[" * 100_000
LONG_HEADER = f"x: {'x' * (1 << 17)}\r\n"
OVERSIZED_BATCH = json.dumps({"transactions": [{}] * 10_001}).encode()
OVERSIZED_ENVELOPE = b"FLAE\0\1" + (1 << 30).to_bytes(4) + bytes(64)
NESTING_MESSAGE = "limit of 64 levels"
RATIO_MESSAGE = "limit of 250 times its size"

CASES = {
    "node: body": (create_node_case("POST /v1/rounds", content_length=1 << 40), "1,048,576 bytes"),
    "node: chunked body": (
        create_node_case("POST /v1/rounds", MEBIBYTE_BODY, chunk_count=3),
        "1,048,576",
    ),
    "node: scoring body": (
        create_node_case("POST /v1/score", MEBIBYTE_BODY, chunk_count=17),
        "16,777,216",
    ),
    "node: labels body": (
        create_node_case("POST /v1/labels", content_length=1 << 40),
        "16,777,216 bytes",
    ),
    "node: transactions": (
        create_node_case("POST /v1/score", OVERSIZED_BATCH),
        "10,000 transactions",
    ),
    "node: upload": (
        create_node_case("PUT /v1/uploads/a/b", content_length=1 << 40),
        "8,589,934,592",
    ),
    "node: nested JSON": (create_node_case("POST /v1/rounds", NESTED_JSON), NESTING_MESSAGE),
    "node: nested transaction": (
        create_node_case("POST /v1/score", NESTED_JSON * 160),
        NESTING_MESSAGE,
    ),
    "node: nested TOML": (create_mapping_case("a = " + "[" * 100_000), NESTING_MESSAGE),
    "node: dotted TOML key": (create_mapping_case("a." * 300_000 + "a = 1"), NESTING_MESSAGE),
    "node: headers": (create_node_case("GET /health", headers=LONG_HEADER), "65,536 bytes"),
    "node: connections": (create_connection_case("node"), "1,024 connections from one address"),
    "file: gzip": (create_file_case("a.csv.gz", bombs.build_gzip_bomb), RATIO_MESSAGE),
    "file: line": (create_file_case("a.csv", lambda: b"a," * (5 << 20)), "4,194,304 bytes"),
    "file: xlsx unpacked": (create_file_case("a.xlsx", build_zip_bomb), RATIO_MESSAGE),
    "file: xlsx cells": (
        create_file_case("a.xlsx", bombs.build_sparse_workbook),
        "134,217,728 cells",
    ),
    "file: Parquet with zstd": (
        create_file_case("a.parquet", bombs.build_zstd_parquet_bomb),
        RATIO_MESSAGE,
    ),
    "file: Parquet cells": (
        create_file_case("a.parquet", bombs.build_parquet_with_inflated_row_count),
        "2,147,483,648 cells",
    ),
    "file: nested Parquet": (
        create_file_case("a.parquet", bombs.build_nested_parquet),
        NESTING_MESSAGE,
    ),
    "file: nested JSON Lines": (
        create_file_case("a.jsonl", lambda: b'{"a":' + NESTED_JSON),
        NESTING_MESSAGE,
    ),
    "file: columns": (
        create_file_case("a.jsonl", bombs.build_jsonl_with_distinct_keys),
        "2,000 columns",
    ),
    "hub: body": (
        create_hub_case("POST /v1/sessions", MEBIBYTE_BODY, chunk_count=2),
        "4,096 bytes",
    ),
    "hub: nested JSON": (create_hub_case("POST /v1/sessions", NESTED_JSON[:4000]), NESTING_MESSAGE),
    "hub: artifact": (
        create_hub_case(f"PUT {ARTIFACT_PATH}", content_length=1 << 40),
        "134,479,898",
    ),
    "hub: envelope header": (
        create_hub_case(f"PUT {ARTIFACT_PATH}", OVERSIZED_ENVELOPE),
        "262,144",
    ),
    "hub: vector": (prepare_oversized_vector, "67,108,864 bytes"),
    "hub: headers": (create_hub_case("GET /v1/status", headers=LONG_HEADER), "65,536 bytes"),
    "hub: connections": (create_connection_case("hub"), "1,024 connections from one address"),
    "node: token rate": (
        create_rate_case("node", "/v1/tokens", issue_viewer_token),
        "200 requests with one token",
    ),
    "node: anonymous rate": (
        create_rate_case("node", "/v1/tokens"),
        "200 requests without a token",
    ),
    "hub: member rate": (
        create_rate_case("hub", ARTIFACT_PATH, open_member_session),
        "200 requests from one member",
    ),
    "command: model file": (
        create_command_case("score FILE rows.csv", bytes, 1 << 33),
        "134,217,728 bytes",
    ),
    "command: nested model": (
        create_command_case("score FILE rows.csv", bombs.build_model_with_nested_manifest),
        NESTING_MESSAGE,
    ),
    "command: evidence": (create_command_case("verify FILE", bytes, 1 << 33), "512 MiB"),
    "command: evidence unpacked": (create_command_case("verify FILE", build_zip_bomb), "512 MiB"),
    "command: task file": (
        create_command_case("data preview FILE --task FILE", bytes, 1 << 33),
        "1,048,576 bytes",
    ),
    # This case is last, because it blocks sign-ins from this address for a minute.
    "hub: anonymous rate": (
        create_rate_case("hub", ARTIFACT_PATH),
        "200 requests without a session",
    ),
}
"""Maps a case's name to its function and to a substring of the expected error message."""
