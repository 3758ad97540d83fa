from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger_registry import errors
from fedledger_registry.artifacts import envelope as envelope_module
from fedledger_registry.artifacts.envelope import MAX_CONTENT_BYTES, Envelope
from fedledger_registry.canonical import compute_sha256
from tests.registry.artifacts.example import CONTENT, DIGEST, KEYS, build_envelope, get_public_keys

SERIALIZED_ENVELOPE = build_envelope(names="a")


@given(st.binary())
def test_every_recipient_can_decrypt(content):
    envelope = Envelope.from_bytes(build_envelope(content))
    assert [envelope.decrypt(KEYS[name], compute_sha256(content)) for name in "ab"] == [content] * 2


def test_non_recipient_can_decrypt_only_after_rewrap():
    data = build_envelope()
    envelope = Envelope.from_bytes(data)
    assert CONTENT not in data
    with pytest.raises(errors.ForbiddenError):
        envelope.decrypt(KEYS["c"], DIGEST)
    shared = envelope.add_recipients(KEYS["b"], get_public_keys("c"))
    assert shared.ciphertext == envelope.ciphertext
    assert [shared.decrypt(key, DIGEST) for key in KEYS.values()] == [CONTENT] * 3


def test_content_with_forged_digest_is_detected(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(envelope_module, "compute_sha256", lambda content: DIGEST)
        forged = Envelope.encrypt(b"forged", get_public_keys("a"))
    with pytest.raises(errors.IntegrityError, match=DIGEST):
        forged.decrypt(KEYS["a"], DIGEST)


@given(st.integers(0, len(SERIALIZED_ENVELOPE) - 1), st.integers(1, 255))
def test_corrupt_envelope_never_yields_other_content_or_unexpected_exception(offset, bit_mask):
    data = bytearray(SERIALIZED_ENVELOPE)
    data[offset] ^= bit_mask
    with suppress(errors.FedledgerError):
        assert Envelope.from_bytes(bytes(data)).decrypt(KEYS["a"], DIGEST) == CONTENT
    with pytest.raises(errors.FedledgerError):
        Envelope.from_bytes(SERIALIZED_ENVELOPE[:offset]).decrypt(KEYS["a"], DIGEST)


def test_newer_format_version_is_rejected():
    with pytest.raises(errors.NewerFormatError, match="version 2"):
        Envelope.from_bytes(SERIALIZED_ENVELOPE[:5] + b"\2" + SERIALIZED_ENVELOPE[6:])


@pytest.mark.parametrize("key", [bytes(32), b"short"])
def test_invalid_recipient_key_error_names_member(key):
    with pytest.raises(errors.InvalidInputError, match="key of bank-x"):
        Envelope.encrypt(CONTENT, {"bank-x": key})


def test_envelope_requires_recipient():
    with pytest.raises(errors.InvalidInputError, match="at least one recipient"):
        Envelope.encrypt(b"model", {})


def test_content_over_size_limit_is_rejected():
    with pytest.raises(errors.TooLargeError, match=f"limit of {MAX_CONTENT_BYTES:,} bytes"):
        Envelope.encrypt(bytes(MAX_CONTENT_BYTES + 1), {})
