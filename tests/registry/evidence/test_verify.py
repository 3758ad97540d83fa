"""The verifier accepts valid evidence, and rejects each kind of tampering."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import pytest

from fedledger_registry.canonical import compute_sha256, encode_canonical_json
from fedledger_registry.errors import (
    FedledgerError,
    IntegrityError,
    InvalidInputError,
    NewerFormatError,
    TooLargeError,
)
from fedledger_registry.evidence import archive
from fedledger_registry.evidence.archive import (
    encode_signed_statements,
    pack_archive,
    unpack_archive,
)
from fedledger_registry.evidence.verify import verify
from fedledger_registry.identity import Identity
from fedledger_registry.storage.evidence_files import MANIFEST_FILE, SEAL_FILE, STATEMENTS_FILE
from tests.registry.evidence.forgery import forge_seal, rebuild_manifest, sign_seal


@pytest.fixture
def files(scenario):
    return unpack_archive(scenario.evidence)


def assert_rejected(files, message=None):
    with pytest.raises(IntegrityError, match=message):
        verify(pack_archive(files))


def assert_rejected_despite_seal(scenario, files, message):
    """Assert that `files` are rejected even after a colluding majority has sealed them."""
    assert_rejected(forge_seal(scenario, rebuild_manifest(files)), message)


def test_valid_evidence_verifies_after_key_rotation_and_member_removal(scenario, files):
    verified = verify(scenario.evidence, scenario.banks.consortium.id)
    assert (verified.pinned, verified.sealed_by) == (True, (1, 2, 3))
    assert verified.models == {compute_sha256(scenario.model)}
    assert not verify(pack_archive(forge_seal(scenario, rebuild_manifest(files)))).pinned
    assert scenario.banks.consortium.rpc_token.encode() not in b"".join(files.values())


def test_bit_flip_in_any_file_is_rejected(files):
    rng = random.Random(1)
    for name, content in files.items():
        sample_size = min(len(content), 150 if name == SEAL_FILE else 20)
        for index in rng.sample(range(len(content)), sample_size):
            modified = bytearray(content)
            modified[index] ^= 1 << rng.randrange(8)
            with pytest.raises((IntegrityError, InvalidInputError)):
                verify(pack_archive(files | {name: bytes(modified)}))
        assert_rejected(files | {name: content + b"\n"})


def test_modified_file_with_rebuilt_manifest_is_rejected(files):
    assert_rejected(rebuild_manifest(files | {"model-card.md": b"# Another"}), "seal is not for")


def test_removed_or_added_file_is_rejected(files):
    for name in files:
        assert_rejected({other: files[other] for other in files if other != name}, name)
    assert_rejected(files | {"../note\x1b.txt": b""}, r"note\\x1b")


def test_removed_statement_is_rejected_despite_majority_seal(scenario, files):
    lines = files[STATEMENTS_FILE].splitlines(keepends=True)
    for index in range(len(lines)):
        modified = files | {STATEMENTS_FILE: b"".join(lines[:index] + lines[index + 1 :])}
        assert_rejected_despite_seal(scenario, modified, "breaks the rules|sealed head")


def test_swapped_statements_are_rejected_despite_majority_seal(scenario, files):
    for index in range(files[STATEMENTS_FILE].count(b"\n") - 1):
        lines = files[STATEMENTS_FILE].splitlines(keepends=True)
        lines[index : index + 2] = lines[index + 1], lines[index]
        assert_rejected_despite_seal(
            scenario, files | {STATEMENTS_FILE: b"".join(lines)}, "breaks the rules"
        )


def test_forged_statement_is_rejected_despite_majority_seal(scenario, files):
    forged = files[STATEMENTS_FILE].replace(
        compute_sha256(b"local").encode(), compute_sha256(b"x").encode()
    )
    assert_rejected_despite_seal(scenario, files | {STATEMENTS_FILE: forged}, "signature is not")


def test_modified_timestamp_is_rejected(scenario, files):
    *lines, last = files[STATEMENTS_FILE].splitlines(keepends=True)
    record = json.loads(last)
    lines.append(encode_canonical_json(record | {"time": record["time"] + 1}) + b"\n")
    assert_rejected_despite_seal(
        scenario, files | {STATEMENTS_FILE: b"".join(lines)}, "sealed head"
    )


def test_truncated_history_is_rejected(scenario, files):
    lines = files[STATEMENTS_FILE].splitlines(keepends=True)
    heads = scenario.banks.ledger.state.heads
    for count in range(len(lines)):
        truncated = files | {STATEMENTS_FILE: b"".join(lines[:count])}
        assert_rejected(rebuild_manifest(truncated, head=heads[count]), "seal is not for")


def test_seal_by_minority_or_inactive_keys_is_rejected(scenario, files):
    first, second, third, _, removed = scenario.banks.members
    for signers in ([], [first, second], [first, second, second], [second, first, third]):
        assert_rejected(forge_seal(scenario, files, signers), "seal")
    for inactive_identity in (removed, scenario.retired_identity, Identity()):
        assert_rejected(
            forge_seal(scenario, files, [second, third, inactive_identity]),
            "not an active member's",
        )


def test_seal_signatures_with_different_dates_are_rejected(scenario, files):
    signatures = [
        sign_seal(scenario, files, identity, date)
        for date, identity in enumerate(scenario.banks.members[:3], 1)
    ]
    seal_content = encode_signed_statements(signatures)
    assert_rejected(files | {SEAL_FILE: seal_content}, "signatures are for different statements")


def test_oversized_manifest_is_rejected(files):
    padded_manifest = files[MANIFEST_FILE] + b" " * (4 << 20)
    assert_rejected(files | {MANIFEST_FILE: padded_manifest}, "manifest exceeds the limit of 4 MiB")


def test_model_or_policy_missing_from_ledger_is_rejected(scenario, files):
    assert_rejected_despite_seal(
        scenario, files | {"models/" + compute_sha256(b"x"): b"x"}, "not a version"
    )
    assert_rejected_despite_seal(scenario, files | {"agreements/1.json": b"{}"}, "not the policies")


def test_evidence_from_another_consortium_is_rejected(scenario, chain, files):
    other_consortium = chain.deploy_consortium(scenario.banks.members).consortium
    with pytest.raises(IntegrityError, match=f"not {other_consortium.id}"):
        verify(scenario.evidence, other_consortium.id)
    assert_rejected(
        rebuild_manifest(files, consortium=other_consortium.genesis.model_dump()),
        "signature is not",
    )
    forged_genesis = json.loads(files[MANIFEST_FILE])["consortium"] | {"id": other_consortium.id}
    with pytest.raises(InvalidInputError, match="not the hash of these founders"):
        verify(
            pack_archive(rebuild_manifest(files, consortium=forged_genesis)), other_consortium.id
        )


def test_live_chain_with_different_history_is_rejected(scenario):
    verified = verify(scenario.evidence)
    live_state = scenario.banks.ledger.state.copy()
    assert verified.count_newer_statements(live_state) == 4
    live_state.records.added[3] = replace(live_state.records[3], transaction="0x" + "0" * 64)
    with pytest.raises(IntegrityError, match="does not contain"):
        verified.count_newer_statements(live_state)


def test_newer_format_is_rejected_whichever_other_files_it_has(files):
    newer_files = rebuild_manifest(files, format=2)
    for contents in (newer_files, {MANIFEST_FILE: newer_files[MANIFEST_FILE]}):
        with pytest.raises(NewerFormatError, match="format version 2"):
            verify(pack_archive(contents))


@pytest.mark.parametrize(
    "line",
    [b"[" * 100_000, b"x" * 2**20, b"[]\n", b'{"kind":"Leave"}\n'],
    ids=["deeply nested", "too long", "not an object", "missing keys"],
)
def test_malformed_statement_line_is_rejected(files, line):
    assert_rejected(rebuild_manifest(files | {STATEMENTS_FILE: line}), "Line 1 of statements.jsonl")


def test_corrupt_archive_raises_clean_error_or_gives_same_state(scenario):
    rng = random.Random(2)
    expected = vars(verify(scenario.evidence).state)
    with pytest.raises(IntegrityError, match="not a ZIP"):
        verify(scenario.evidence[:-30])
    for _ in range(300):
        corrupt = bytearray(scenario.evidence)
        corrupt[-rng.randrange(1, 600)] = rng.randrange(256)
        with suppress(FedledgerError):  # Some ZIP fields, such as dates, are ignored.
            assert vars(verify(bytes(corrupt)).state) == expected


def test_oversized_archive_or_duplicate_file_name_is_rejected(monkeypatch):
    too_many_bytes = pack_archive({"a": bytes(2**21)})
    too_many_files = pack_archive({str(name): b"" for name in range(11)})
    monkeypatch.setattr(archive, "MAX_BYTES", 2**20)
    monkeypatch.setattr(archive, "MAX_FILES", 10)
    for content in (too_many_bytes, too_many_files):
        with pytest.raises(TooLargeError, match="10 files and 1 MiB"):
            verify(content)
    with pytest.raises(IntegrityError, match="two files with the same name"):
        verify(pack_archive({"one.md": b"", "two.md": b""}).replace(b"two.md", b"one.md"))
