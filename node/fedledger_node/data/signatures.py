"""Detached Ed25519 signatures, with which a source system signs the files that it exports."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

from fedledger_registry.errors import ForbiddenError, InvalidInputError, NotFoundError
from fedledger_registry.storage.documents import VersionedDocument
from fedledger_registry.storage.files import write_atomically

HEX_32_BYTES_PATTERN = r"^[0-9a-f]{64}$"

_DOMAIN_SEPARATOR = b"fedledger data file 1\n"


class FileSignature(VersionedDocument):
    """An Ed25519 signature over a file's SHA-256 digest, saved next to the file as `NAME.sig`."""

    subject = "signature"

    source_key: str = Field(pattern=HEX_32_BYTES_PATTERN)
    signature: str = Field(pattern=r"^[0-9a-f]{128}$")


def compute_file_digest(path: Path) -> str:
    """Return the hex SHA-256 digest of the file at `path`.

    Raises:
        NotFoundError: `path` is not a file.
    """
    if not path.is_file():
        raise NotFoundError(f"There is no file {path}.")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_signature_path(path: Path) -> Path:
    """Return the path of the signature of the data file at `path`."""
    return path.with_name(path.name + ".sig")


def create_source_key(path: Path) -> Ed25519PrivateKey:
    """Generate a signing key, write it to `path` as unencrypted PEM and return it.

    Raises:
        InvalidInputError: `path` exists.
    """
    if path.exists():
        raise InvalidInputError(f"{path} exists already.", "Choose another name for a new key.")
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(path, pem)
    return key


def load_source_key(path: Path) -> Ed25519PrivateKey:
    """Read the signing key at `path`.

    Raises:
        NotFoundError: `path` is not a file.
        InvalidInputError: The file is not an unencrypted Ed25519 private key in PEM.
    """
    if not path.is_file():
        raise NotFoundError(f"There is no key at {path}.", "Add --new-key to create one.")
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InvalidInputError(f"{path} is not an Ed25519 private key in PEM, without a password.")
    return key


def sign_file(path: Path, key: Ed25519PrivateKey) -> FileSignature:
    """Sign the file at `path` with `key`, write the signature next to it and return it."""
    signature = FileSignature(
        source_key=key.public_key().public_bytes_raw().hex(),
        signature=key.sign(_DOMAIN_SEPARATOR + compute_file_digest(path).encode()).hex(),
    )
    output_path = get_signature_path(path)
    write_atomically(output_path, signature.to_bytes())
    output_path.chmod(0o644)  # The node runs as another user.
    return signature


def verify_file_signature(
    file_name: str, digest: str, signature: FileSignature | None, source_keys: Collection[str]
) -> None:
    """Verify that a trusted source system signed a file.

    Args:
        file_name: The file's name in error messages.
        digest: The file's hex SHA-256 digest.
        signature: The file's signature, or `None` if it has none.
        source_keys: The trusted public keys, in lower-case hex.

    Raises:
        ForbiddenError: The signature is missing, is by another key or does not match `digest`.
    """
    if signature is None:
        raise ForbiddenError(
            f"{file_name} is not signed, and this node accepts signed data only.",
            "Sign it with `fedledger data sign`, and keep the .sig file next to it.",
        )
    if signature.source_key not in source_keys:
        raise ForbiddenError(
            f"{file_name} is signed with a key that is not one of the source keys."
        )
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(signature.source_key)).verify(
            bytes.fromhex(signature.signature), _DOMAIN_SEPARATOR + digest.encode()
        )
    except InvalidSignature:
        raise ForbiddenError(
            f"{file_name} was altered after it was signed.", "Export and sign it again."
        ) from None
