"""A member's identity, and the JSON keystore that holds its keys under AES-256-GCM.

The keystore has its own format because Web3 Secret Storage holds a single secp256k1 key, while a
member also has X25519 keys. `KeySigner.load` reads a signing key in that format.
"""

import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from fedledger_registry.errors import InvalidInputError, UnauthenticatedError
from fedledger_registry.identity.signer import KeySigner, Signer
from fedledger_registry.statements.signed import SignedStatement, UnsignedStatement
from fedledger_registry.statements.values import Address, Hex32, Name
from fedledger_registry.storage.documents import VersionedDocument
from fedledger_registry.storage.files import write_atomically

MIN_PASSWORD_LENGTH = 8
_KEY_BYTES = 32
_NONCE = bytes(12)  # Every save generates a new salt, so no AES key encrypts twice.


class PublicIdentity(BaseModel):
    """The name and public keys of a founder, an applicant or a hub. Commands call it a card."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    address: Address
    exchange_key: Hex32

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the JSON file at `path`, or raise `InvalidInputError` if it is malformed."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InvalidInputError.from_validation_error(f"The card {path}", error) from None


@dataclass(frozen=True)
class Identity:
    """A signer and long-term X25519 keys. `Identity()` generates both."""

    signer: Signer = field(default_factory=KeySigner)
    exchange_keys: tuple[X25519PrivateKey, ...] = field(
        default_factory=lambda: (X25519PrivateKey.generate(),)
    )
    """The current key, then the earlier ones, which decrypt artifacts from before a rotation."""

    @property
    def address(self) -> str:
        """The address of the signing key."""
        return self.signer.address

    @property
    def exchange_key(self) -> str:
        """The current public X25519 key in hex, as the ledger lists it."""
        return self.exchange_keys[0].public_key().public_bytes_raw().hex()

    def to_public(self, name: str) -> PublicIdentity:
        """Return the public keys of this identity under the member name `name`."""
        return PublicIdentity(name=name, address=self.address, exchange_key=self.exchange_key)

    def derive_rotated(self, signer: Signer | None = None) -> Identity:
        """Return the next identity, with a new X25519 key and `signer` or a new signing key.

        Save it, and keep this one, before submitting `RotateKeys`.
        """
        return Identity(signer or KeySigner(), (X25519PrivateKey.generate(), *self.exchange_keys))


@dataclass(frozen=True)
class RandomSecret:
    """A keystore secret of 256 random bits, which needs no slow key derivation."""

    value: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def __post_init__(self) -> None:
        if len(self.value) != 32:
            raise InvalidInputError(
                f"A random secret must be exactly 32 bytes, not {len(self.value)}."
            )


@dataclass(frozen=True)
class AbsentSigner:
    """A placeholder for an external signer, for operations that need only its address."""

    address: str

    def sign(self, unsigned: UnsignedStatement, /) -> SignedStatement:
        """Raise `InvalidInputError`, since there is no key to sign `unsigned` with."""
        raise InvalidInputError(f"No external signer is configured for {self.address}.")


class _Keystore(VersionedDocument):
    subject = "keystore"

    address: Address
    external: bool
    kdf: Literal["scrypt", "hkdf"]
    salt: Hex32
    keys: Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{16})+$")]
    """The ciphertext of the signing key, unless that is external, and then the X25519 keys."""


def save_identity(path: Path, identity: Identity, secret: str | RandomSecret) -> None:
    """Write an encrypted keystore, atomically.

    Args:
        path: The keystore file.
        identity: The keys. For an external signer, only the address is stored.
        secret: A password, or a random secret.

    Raises:
        InvalidInputError: The password is too short.
    """
    if isinstance(secret, str) and len(secret) < MIN_PASSWORD_LENGTH:
        raise InvalidInputError(
            f"A keystore's password needs {MIN_PASSWORD_LENGTH} characters or more."
        )
    signing_key = identity.signer.secret if isinstance(identity.signer, KeySigner) else b""
    is_external = not signing_key
    plaintext = signing_key + b"".join(key.private_bytes_raw() for key in identity.exchange_keys)
    salt = secrets.token_bytes(32)
    associated_data = _build_associated_data(identity.address, is_external)
    keystore = _Keystore(
        address=identity.address,
        external=is_external,
        kdf="scrypt" if isinstance(secret, str) else "hkdf",
        salt=salt.hex(),
        keys=_derive_cipher(secret, salt).encrypt(_NONCE, plaintext, associated_data).hex(),
    )
    write_atomically(path, keystore.to_bytes())


def load_identity(path: Path, secret: str | RandomSecret, signer: Signer | None = None) -> Identity:
    """Decrypt a keystore.

    Args:
        path: The keystore file.
        secret: The password or random secret that it was saved with.
        signer: The external signer. It is required if the keystore holds no signing key.

    Returns:
        The identity, with all its X25519 keys.

    Raises:
        NotFoundError: There is no file at `path`.
        UnauthenticatedError: `secret` is wrong, or the file was modified.
        InvalidInputError: The file is malformed, or `signer` is missing or has another address.
    """
    keystore = _Keystore.load(path)
    cipher = _derive_cipher(secret, bytes.fromhex(keystore.salt))
    associated_data = _build_associated_data(keystore.address, keystore.external)
    try:
        plaintext = cipher.decrypt(_NONCE, bytes.fromhex(keystore.keys), associated_data)
    except InvalidTag:
        secret_type = "password" if keystore.kdf == "scrypt" else "random secret"
        raise UnauthenticatedError(
            f"The keystore {path} did not open.", f"Check its {secret_type}, or restore the file."
        ) from None
    keys = [plaintext[start : start + _KEY_BYTES] for start in range(0, len(plaintext), _KEY_BYTES)]
    if not keystore.external:
        stored_signer = KeySigner(keys.pop(0))
        signer = signer or stored_signer
    if signer is None or signer.address != keystore.address:
        raise InvalidInputError(
            f"The keystore {path} belongs to the signing key {keystore.address}.",
            "Configure the external signer that holds that key.",
        )
    return Identity(signer, tuple(map(X25519PrivateKey.from_private_bytes, keys)))


def _derive_cipher(secret: str | RandomSecret, salt: bytes) -> AESGCM:
    if isinstance(secret, RandomSecret):
        return AESGCM(HKDF(SHA256(), 32, salt, b"fedledger keystore").derive(secret.value))
    return AESGCM(Scrypt(salt, 32, n=2**17, r=8, p=1).derive(secret.encode()))


def _build_associated_data(address: str, is_external: bool) -> bytes:
    return f"{address} {is_external}".encode()
