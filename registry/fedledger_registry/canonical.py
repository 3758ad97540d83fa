"""Canonical JSON and SHA-256, so that equal documents have equal digests."""

import hashlib
import json


def encode_canonical_json(document: object) -> bytes:
    """Serialize `document` as ASCII with sorted keys, no spaces and shortest round-trip floats."""
    return json.dumps(document, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 of `content` as 64 lower-case hex digits, as the API and files use it."""
    return hashlib.sha256(content).hexdigest()
