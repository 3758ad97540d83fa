"""An artifact, encrypted once, with its content key wrapped to each recipient's long-term key.

The format is `FLAE`, the format version (2 bytes, big-endian), the header's length (4 bytes),
the header (canonical JSON) and the ciphertext. Content is encrypted with AES-256-GCM under a
fresh key, and that key with HPKE (RFC 9180: X25519, HKDF-SHA256, AES-256-GCM).
"""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedledger_registry.canonical import compute_sha256, encode_canonical_json
from fedledger_registry.errors import (
    ForbiddenError,
    IntegrityError,
    InvalidInputError,
    NewerFormatError,
    TooLargeError,
)
from fedledger_registry.statements.values import Hex32

FORMAT_VERSION = 1
MAX_CONTENT_BYTES = 128 << 20
MAX_HEADER_BYTES = 256 << 10
_PREFIX = struct.Struct(">4sHI")
_TAG_BYTES = 16
MAX_ENVELOPE_BYTES = _PREFIX.size + MAX_HEADER_BYTES + MAX_CONTENT_BYTES + _TAG_BYTES

_MAGIC = b"FLAE"
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_NONCE = bytes(12)  # Each content key encrypts one message.

type RecipientKeys = Mapping[str, bytes]
"""The 32 bytes of each recipient's long-term X25519 public key, by member name."""


class Grant(BaseModel):
    """The content key, wrapped to one public key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    public_key: Hex32
    wrapped_key: Annotated[str, Field(pattern=r"^[0-9a-f]{160}$")]


class _EnvelopeHeader(BaseModel):
    model_config = ConfigDict(extra="forbid")

    digest: Hex32
    grants: Annotated[dict[Annotated[str, Field(max_length=128)], Grant], Field(min_length=1)]


@dataclass(frozen=True)
class Envelope:
    """An encrypted artifact.

    Attributes:
        digest: The SHA-256 of the content, as the sender claims it. Only decryption verifies it.
        grants: The wrapped content key of each recipient, by member name.
        ciphertext: The encrypted content, with its authentication tag.
    """

    digest: str
    grants: Mapping[str, Grant]
    ciphertext: bytes

    @classmethod
    def encrypt(cls, content: bytes, recipients: RecipientKeys) -> Self:
        """Encrypt `content` under a new key, and wrap that key to each of `recipients`.

        Raises:
            TooLargeError: `content` exceeds `MAX_CONTENT_BYTES`.
            InvalidInputError: `recipients` is empty or contains an invalid key.
        """
        if len(content) > MAX_CONTENT_BYTES:
            raise TooLargeError(f"The artifact is over the limit of {MAX_CONTENT_BYTES:,} bytes.")
        if not recipients:
            raise InvalidInputError("An artifact needs at least one recipient.")
        digest = compute_sha256(content)
        key = AESGCM.generate_key(256)
        ciphertext = AESGCM(key).encrypt(_NONCE, content, _build_context(digest))
        return cls(digest, _wrap_key(key, digest, recipients), ciphertext)

    def find_private_key(self, keys: Iterable[X25519PrivateKey]) -> X25519PrivateKey:
        """Return the first of a member's current and past `keys` that has a grant.

        Raises:
            ForbiddenError: None of `keys` has a grant.
        """
        return self._find_grant(keys)[0]

    def decrypt(self, private_key: X25519PrivateKey, digest: str) -> bytes:
        """Decrypt the content with `private_key`, and verify that its SHA-256 is `digest`.

        Raises:
            ForbiddenError: `private_key` has no grant.
            IntegrityError: Decryption fails, or the content has another digest.
        """
        return self._decrypt_and_verify(private_key, digest)[1]

    def add_recipients(self, private_key: X25519PrivateKey, recipients: RecipientKeys) -> Self:
        """Return the envelope with grants for `recipients`, which replace their earlier grants.

        `private_key` must have a grant. The errors are those of `decrypt`.
        """
        key, _ = self._decrypt_and_verify(private_key, self.digest)
        return replace(self, grants={**self.grants, **_wrap_key(key, self.digest, recipients)})

    def to_bytes(self) -> bytes:
        """Serialize the envelope."""
        header = encode_canonical_json(
            _EnvelopeHeader(digest=self.digest, grants=dict(self.grants)).model_dump()
        )
        return b"".join(
            (_PREFIX.pack(_MAGIC, FORMAT_VERSION, len(header)), header, self.ciphertext)
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse the serialized envelope `data` without decrypting it.

        Raises:
            NewerFormatError: A later release wrote the envelope.
            InvalidInputError: `data` is truncated or malformed.
            TooLargeError: The header exceeds `MAX_HEADER_BYTES`.
        """
        if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
            raise InvalidInputError("This is not an encrypted Fedledger artifact.")
        _, version, header_size = _PREFIX.unpack_from(data)
        if version > FORMAT_VERSION:
            raise NewerFormatError("The artifact", version, FORMAT_VERSION)
        if version < FORMAT_VERSION:
            raise InvalidInputError(f"The artifact has the invalid format version {version}.")
        if header_size > MAX_HEADER_BYTES:
            raise TooLargeError(f"The artifact's header is over {MAX_HEADER_BYTES:,} bytes.")
        header_end = _PREFIX.size + header_size
        if len(data) < header_end + _TAG_BYTES:
            raise InvalidInputError("The artifact is truncated.")
        try:
            header = _EnvelopeHeader.model_validate_json(data[_PREFIX.size : header_end])
        except ValidationError as error:
            raise InvalidInputError("The artifact's header is malformed.") from error
        return cls(header.digest, header.grants, data[header_end:])

    def _find_grant(self, keys: Iterable[X25519PrivateKey]) -> tuple[X25519PrivateKey, Grant]:
        grants_by_key = {grant.public_key: grant for grant in self.grants.values()}
        for key in keys:
            if grant := grants_by_key.get(key.public_key().public_bytes_raw().hex()):
                return key, grant
        raise ForbiddenError(
            f"The artifact {self.digest} is not encrypted to this member's key.",
            "Ask a member that holds it to share it.",
        )

    def _decrypt_and_verify(
        self, private_key: X25519PrivateKey, digest: str
    ) -> tuple[bytes, bytes]:
        """Return the content key and the verified content."""
        _, grant = self._find_grant([private_key])
        try:
            key = _SUITE.decrypt(
                bytes.fromhex(grant.wrapped_key), private_key, _build_context(digest)
            )
            content = AESGCM(key).decrypt(_NONCE, self.ciphertext, _build_context(digest))
        except InvalidTag, ValueError:
            content = None
        if content is None or compute_sha256(content) != digest:
            raise IntegrityError(
                f"The artifact does not match its digest {digest}.",
                "Ask a member that holds it to push it again.",
            )
        return key, content


def _build_context(digest: str) -> bytes:
    return f"fedledger artifact {FORMAT_VERSION} {digest}".encode()


def _wrap_key(key: bytes, digest: str, recipients: RecipientKeys) -> dict[str, Grant]:
    grants = {}
    for member, public_key in recipients.items():
        try:
            recipient = X25519PublicKey.from_public_bytes(public_key)
            wrapped = _SUITE.encrypt(key, recipient, _build_context(digest))
        except ValueError as error:
            raise InvalidInputError(
                f"The encryption key of {member} is not a usable X25519 key.",
                "That member must rotate its keys.",
            ) from error
        grants[member] = Grant(public_key=public_key.hex(), wrapped_key=wrapped.hex())
    return grants
