"""Fuzzed envelopes, vectors, problem documents and data files raise only clean errors."""

import gzip
import hashlib
import io
import json
import struct
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedledger_node.data.reading import read_table
from fedledger_registry.artifacts.envelope import Envelope
from fedledger_registry.artifacts.store import ArtifactStore
from fedledger_registry.http.problems import parse_problem
from fedledger_registry.hub.aggregation import Aggregator, TotalListener
from tests.system.limits.mutation import mutate_bytes, mutate_document, run_fuzz_cases


def test_fuzzed_envelope_is_rejected_or_decrypts_to_original(tmp_path):
    key = X25519PrivateKey.from_private_bytes(hashlib.sha256(b"key").digest())
    recipients = dict.fromkeys("ab", key.public_key().public_bytes_raw())
    envelope = Envelope.encrypt(b"a model", recipients)
    content = envelope.to_bytes()
    header = json.loads(content[10 : -len(envelope.ciphertext)])

    def run_case(rng):
        mutated = mutate_bytes(rng, content)
        if rng.randrange(2):
            encoded = json.dumps(mutate_document(rng, header)).encode()
            mutated = content[:6] + struct.pack(">I", len(encoded)) + encoded + envelope.ciphertext
        if rng.randrange(10) == 0:
            store.put(envelope.digest, "a", mutated)
        parsed = Envelope.from_bytes(mutated)
        assert parsed.decrypt(parsed.find_private_key([key]), envelope.digest) == b"a model"
        parsed.add_recipients(key, recipients).to_bytes()

    with closing(ArtifactStore(tmp_path / "artifacts.sqlite")) as store:
        assert run_fuzz_cases(run_case, 500).keys() == {"accepted", "rejected"}


def test_fuzzed_vector_message_is_rejected_or_summed():
    messages = [np.array([step, *range(20)], np.uint64).tobytes() for step in range(3)]

    def run_case(rng):
        aggregator = Aggregator(["a"])
        listener = Mock(TotalListener)
        for message in messages:
            aggregator.add("a", mutate_bytes(rng, message), listener)
        assert len(listener.method_calls) == len(messages)

    assert run_fuzz_cases(run_case, 1000).keys() == {"accepted", "rejected"}


def test_fuzzed_problem_document_parses_to_printable_error():
    problem = {"title": "Gone", "status": 404, "detail": "No such thing.", "remedy": "Ask."}

    def run_case(rng):
        encoded = json.dumps(mutate_document(rng, problem)).encode()
        str(
            parse_problem(mutate_bytes(rng, encoded) if rng.randrange(2) else encoded, 404)
        ).encode()

    assert run_fuzz_cases(run_case, 500)["accepted"]


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "jsonl", "csv.gz"])
def test_fuzzed_data_file_raises_only_clean_errors(tmp_path, suffix):
    table = pl.DataFrame({"amount": [1.5, 2.5, None], "shop": ["a", "b", "a"]})
    writers = {
        "parquet": table.write_parquet,
        "xlsx": table.write_excel,
        "jsonl": table.write_ndjson,
        "csv.gz": lambda file: file.write(gzip.compress(table.write_csv().encode(), mtime=0)),
    }
    buffer = io.BytesIO()
    writers[suffix](buffer)
    path = tmp_path / f"rows.{suffix}"

    def run_case(rng):
        path.write_bytes(mutate_bytes(rng, buffer.getvalue()))
        read_table(path, keep_raw=True)

    assert run_fuzz_cases(run_case, 60)["rejected"]
