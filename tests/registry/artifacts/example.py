"""Three members' keys, and envelopes that are encrypted to them."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedledger_registry.artifacts.envelope import Envelope
from fedledger_registry.canonical import compute_sha256

KEYS = {name: X25519PrivateKey.generate() for name in "abc"}
CONTENT = b"the bytes of a model"
DIGEST = compute_sha256(CONTENT)


def get_public_keys(names):
    return {name: KEYS[name].public_key().public_bytes_raw() for name in names}


def build_envelope(content=CONTENT, names="ab"):
    return Envelope.encrypt(content, get_public_keys(names)).to_bytes()
