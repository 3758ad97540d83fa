"""Tests of the terms, keys and fields that are rejected before they reach a chain."""

import json

import pytest

from fedledger_registry.errors import InvalidInputError, TooLargeError
from fedledger_registry.identity import KeySigner, RandomSecret
from fedledger_registry.nesting import MAX_TOML_BYTES, parse_toml
from fedledger_registry.replay.policy import Policy
from fedledger_registry.statements import kinds
from fedledger_registry.statements.codec import to_word
from fedledger_registry.statements.signatures import is_authentic
from fedledger_registry.statements.signed import Domain, SignedStatement, UnsignedStatement
from fedledger_registry.storage.documents import MAX_DOCUMENT_BYTES

DIGEST = "ab" * 32
TERMS = {"model": "m", "participants": [*"abc"], "task": DIGEST, "expires": "2040-01-01T00:00:00Z"}


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"expires": "1970-06-01T00:00:00Z"}, "between 1970 and 9999"),
        ({"expires": "9999-12-31T23:00:00-05:00"}, "between 1970 and 9999"),
        ({"delta": 1e-6}, "need epsilon"),
        ({"colluders": 1}, "need epsilon"),
        ({"rows_per_card": 5}, "need epsilon"),
        ({"epsilon": 1, "delta": 1e-6}, "epsilon needs delta and colluders"),
        ({"epsilon": 1, "colluders": 1}, "epsilon needs delta and colluders"),
    ],
)
def test_incomplete_privacy_terms_and_out_of_range_expiry_are_rejected(terms, cause):
    with pytest.raises(InvalidInputError, match=cause):
        Policy.from_bytes(json.dumps(TERMS | terms).encode())


def test_oversized_document_is_rejected():
    with pytest.raises(TooLargeError, match=f"limit of {MAX_DOCUMENT_BYTES:,} bytes"):
        Policy.from_bytes(json.dumps(TERMS).encode().ljust(MAX_DOCUMENT_BYTES + 1))


def test_oversized_toml_is_rejected():
    with pytest.raises(TooLargeError, match="The task is over the limit"):
        parse_toml("#" * (MAX_TOML_BYTES + 1), "The task")


@pytest.mark.parametrize("size", [0, 31, 33])
def test_random_secret_must_have_32_bytes(size):
    with pytest.raises(InvalidInputError, match="exactly 32 bytes"):
        RandomSecret(bytes(size))


@pytest.mark.parametrize("value", [1, "yes", None])
def test_bool_field_rejects_other_types(value):
    with pytest.raises(InvalidInputError, match="helped is not a valid bool"):
        to_word("helped", "bool", value)


@pytest.mark.parametrize("suffix", [b"", b"\x00", b"\x1d", b"\x1b\x00"])
def test_signature_with_invalid_length_or_recovery_byte_is_not_authentic(suffix):
    key = KeySigner(b"\x01" * 32)
    domain = Domain(DIGEST, 1, key.address)
    signed = key.sign(UnsignedStatement(domain, kinds.Leave(), key.address, 1, 1, DIGEST))
    assert is_authentic(signed)
    assert not is_authentic(SignedStatement(signed.payload, signed.signature[:64] + suffix))
