"""The hub's store, on a directory and on a real S3 server."""

import secrets
import socket
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from fastapi import FastAPI, Response

from fedledger_registry import errors
from fedledger_registry.artifacts.envelope import Envelope
from fedledger_registry.artifacts.s3 import S3BlobStore, S3Settings
from fedledger_registry.artifacts.store import ArtifactStore
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.hub.client import HubClient
from fedledger_registry.storage.blobs import FileBlobStore, get_blob_name
from tests.registry.artifacts.example import CONTENT, DIGEST, build_envelope
from tests.registry.artifacts.seaweed import SeaweedServer, write_settings
from tests.support.certificates import make_certificates
from tests.support.chain import run_test_chain
from tests.support.command import FEDLEDGER_EXECUTABLE, run_fedledger
from tests.support.serving import serve_in_thread


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with (
        ExitStack() as stack,
        closing(SeaweedServer(tmp_path_factory.mktemp("seaweed"), stack)) as server,
    ):
        server.start()
        yield server


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def blob_store(request, tmp_path):
    if request.param == "directory":
        return FileBlobStore(tmp_path / "envelopes")
    url = request.getfixturevalue("server").url
    prefix = secrets.token_hex(8) + "/"
    return S3BlobStore(S3Settings.load(write_settings(tmp_path, url, prefix=prefix)))


@pytest.fixture
def open_store(blob_store, tmp_path):
    return lambda: ArtifactStore(tmp_path / "store", 10_000, blob_store)


@pytest.fixture
def store(open_store):
    with closing(open_store()) as store:
        yield store


def test_forged_copy_does_not_replace_another_members_copy(store, open_store):
    valid = build_envelope()
    forged = replace(Envelope.from_bytes(build_envelope(b"forged")), digest=DIGEST).to_bytes()
    for sender, data in (("c", forged), ("a", valid), ("c", forged)):
        store.put(DIGEST, sender, data)
    with closing(open_store()) as reopened:
        assert reopened.list_senders(DIGEST, "b") == ["a", "c"]
        assert reopened.get(DIGEST, "a", "b") == valid


def test_copy_is_returned_only_to_its_recipients(store):
    store.put(DIGEST, "a", build_envelope())
    with pytest.raises(errors.ForbiddenError):
        store.get(DIGEST, "a", "c")
    store.put(DIGEST, "c", build_envelope(names="c"))
    with pytest.raises(errors.NotFoundError):
        store.get(DIGEST, "a", "c")


def test_quota_is_per_member_and_replacement_is_not_charged_twice(store):
    for content in (b"1", b"2", b"2"):
        store.put(compute_sha256(content), "a", build_envelope(content))
    with pytest.raises(errors.TooLargeError, match="10,000 bytes"):
        store.put(DIGEST, "a", build_envelope())
    with pytest.raises(errors.NotFoundError):
        store.list_senders(DIGEST, "a")
    store.put(DIGEST, "b", build_envelope())
    assert store.list_senders(DIGEST, "a") == ["b"]


@pytest.mark.parametrize("name", ["../../model", DIGEST.upper(), DIGEST + "\n", "", "0" * 64])
def test_put_rejects_digest_that_differs_from_envelope(store, name):
    with pytest.raises(errors.InvalidInputError):
        store.put(name, "a", build_envelope())


def test_newer_index_format_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store")) as database:
        database.execute("PRAGMA user_version = 9")
    with pytest.raises(errors.InvalidInputError, match="version 9"):
        ArtifactStore(tmp_path / "store")


def test_delete_removes_only_senders_copy_and_releases_quota(store, blob_store):
    for sender, content in (("a", CONTENT), ("a", b"2"), ("b", CONTENT)):
        store.put(compute_sha256(content), sender, build_envelope(content))
    for _ in range(2):
        store.delete(DIGEST, "a")
    assert blob_store.get(get_blob_name(DIGEST, "a")) is None
    assert store.list_senders(DIGEST, "a") == ["b"]
    store.put(compute_sha256(b"3"), "a", build_envelope(b"3"))


def test_lost_blob_is_no_longer_listed(store, blob_store):
    store.put(DIGEST, "a", build_envelope())
    blob_store.delete(get_blob_name(DIGEST, "a"))
    with pytest.raises(errors.NotFoundError):
        store.get(DIGEST, "a", "b")
    with pytest.raises(errors.NotFoundError):
        store.list_senders(DIGEST, "b")


def test_failed_write_is_not_listed_and_can_be_retried(tmp_path):
    with closing(ArtifactStore(tmp_path / "store")) as store:
        (blocking_directory := tmp_path / "store-envelopes" / get_blob_name(DIGEST, "a")).mkdir()
        with pytest.raises(errors.UnavailableError, match="cannot store"):
            store.put(DIGEST, "a", build_envelope())
        with pytest.raises(errors.NotFoundError):
            store.list_senders(DIGEST, "b")
        blocking_directory.rmdir()
        store.put(DIGEST, "a", data := build_envelope())
        assert store.get(DIGEST, "a", "b") == data


@pytest.mark.slow
def test_local_index_rejects_s3_blob_store(server, tmp_path):
    ArtifactStore(tmp_path / "store").close()
    blob_store = S3BlobStore(S3Settings.load(write_settings(tmp_path, server.url)))
    with pytest.raises(
        errors.InvalidInputError, match=f"in {FileBlobStore.location}, not in s3://"
    ):
        ArtifactStore(tmp_path / "store", blob_store=blob_store)


@pytest.mark.slow
def test_wrong_secret_key_is_rejected_at_start_without_being_shown(server, tmp_path):
    settings = S3Settings.load(write_settings(tmp_path, server.url, secret="mistyped"))
    with pytest.raises(errors.InvalidInputError, match="SignatureDoesNotMatch") as raised:
        S3BlobStore(settings)
    assert "mistyped" not in str(raised.value)


@pytest.mark.slow
def test_acknowledged_artifact_survives_sigkill_of_hub_and_s3_server(server, tmp_path):
    content = secrets.token_bytes(6 << 20)
    options = ["--consortium", "consortium.json", "--dir", "hub", "--s3", "s3.toml", "--port", "0"]
    write_settings(tmp_path, server.url, prefix="killed/")

    def call_on_new_hub(member, call):
        command = [FEDLEDGER_EXECUTABLE, "hub", *options]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as hub:
            try:
                url = hub.stdout.readline().split()[-1]
                with HubClient(url, banks.ledger, banks.members[member]) as client:
                    return call(client)
            finally:
                hub.kill()

    with run_test_chain(tmp_path / "chain") as chain:
        banks = chain.deploy_consortium(2)
        banks.consortium.save(tmp_path / "consortium.json")
        digest = call_on_new_hub(0, lambda client: client.push(content, [2]))
        server.close()
        assert "cannot be reached" in run_fedledger("hub", *options, cwd=tmp_path, code=1).stderr
        server.start()
        assert call_on_new_hub(1, lambda client: client.pull(digest)) == content
    assert sum(file.stat().st_size for file in (tmp_path / "hub").rglob("*")) < len(content)


@pytest.mark.parametrize("missing_key", ["url", "access_key", "secret_key_file"])
def test_s3_settings_ignore_environment(tmp_path, monkeypatch, missing_key):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "from-the-environment")
    path = write_settings(tmp_path, "http://127.0.0.1:1")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if not line.startswith(missing_key)))
    with pytest.raises(errors.InvalidInputError, match=f"{missing_key}: Field required"):
        S3Settings.load(path)


def test_s3_requires_tls_beyond_loopback(tmp_path, monkeypatch):
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_, **__: pytest.fail("The client resolved a host name.")
    )
    with pytest.raises(errors.InvalidInputError, match="in the clear"):
        S3BlobStore(S3Settings.load(write_settings(tmp_path, "http://s3.invalid")))


def test_s3_client_trusts_only_configured_ca_and_follows_no_redirect(tmp_path):
    app = FastAPI()
    paths = []

    @app.put("/{path:path}")
    def redirect(path: str):
        paths.append(path)
        return Response(status_code=307, headers={"location": "/elsewhere"})

    certificates = make_certificates(tmp_path / "tls")
    with serve_in_thread(app, certificates.get_server_config(mutual=False)) as url:
        with pytest.raises(errors.InvalidInputError, match="SSLError"):
            S3BlobStore(S3Settings.load(write_settings(tmp_path, url)))
        with pytest.raises(errors.InvalidInputError, match="cannot be used"):
            S3BlobStore(S3Settings.load(write_settings(tmp_path, url, ca="tls/ca.pem")))
    assert paths == ["artifacts/fedledger/probe"]
