"""A real S3 server on loopback: SeaweedFS, from the program `weed` on PATH."""

import io
import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w
import urllib3
from minio import Minio
from minio.error import MinioException

from tests.support.ports import reserve_port
from tests.support.waiting import wait_until

BUCKET, ACCESS_KEY, SECRET_KEY = "artifacts", "hub", "the-hubs-secret"
_PORT_OPTIONS = [
    f"{service}.port{suffix}"
    for service in ("s3", "master", "volume", "filer")
    for suffix in ("", ".grpc")
]


def write_settings(directory, url, secret=SECRET_KEY, **overrides):
    (directory / "s3.secret").write_text(secret + "\n")
    defaults = {
        "url": url,
        "bucket": BUCKET,
        "access_key": ACCESS_KEY,
        "secret_key_file": "s3.secret",
    }
    (directory / "s3.toml").write_text(tomli_w.dumps(defaults | overrides))
    return directory / "s3.toml"


class SeaweedServer:
    def __init__(self, directory, stack):
        """Reserve the ports until `stack` closes, without starting the server."""
        if not (program := shutil.which("weed")):
            pytest.skip("SeaweedFS (weed) is not on the path")
        ports = {name: stack.enter_context(reserve_port()) for name in _PORT_OPTIONS}
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "hub", "credentials": keys, "actions": ["Admin", "Read", "Write"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        # Adding a second volume is slow during the first 15 seconds, so the server uses one.
        (directory / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
        self._ports = ports.values()
        self._directory = directory
        self._host = f"127.0.0.1:{ports['s3.port']}"
        self.url = f"http://{self._host}"
        self._command = [
            *(program, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"),
            *("-volume.minFreeSpace=10MiB", "-master.electionTimeout=1s"),
            *("-s3", "-s3.config=s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]

    def start(self):
        with (self._directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._directory, stdout=log, stderr=log
            )
        wait_until(self._can_store, 180)

    def close(self):
        """Stop the server with SIGKILL."""
        self._process.kill()
        self._process.wait()
        for port in self._ports:
            for socket_file in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                socket_file.unlink()
            # The stored Raft state holds no objects, and would slow the next leader election.
            shutil.rmtree(self._directory / f"m{port}", ignore_errors=True)

    def _can_store(self):
        assert self._process.poll() is None, (self._directory / "log").read_text()
        pool_manager = urllib3.PoolManager(retries=False, timeout=60)
        client = Minio(
            self._host,
            ACCESS_KEY,
            SECRET_KEY,
            secure=False,
            region="us-east-1",
            http_client=pool_manager,
        )
        with suppress(MinioException, urllib3.exceptions.HTTPError):
            if not client.bucket_exists(BUCKET):
                client.make_bucket(BUCKET)
            return client.put_object(BUCKET, "ready", io.BytesIO(b"yes"), 3)
