"""Signing statements and transactions."""

import json
import math
import secrets
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from btclib_secp256k1 import keys

from fedledger_registry.errors import InvalidInputError, TooLargeError, UnauthenticatedError
from fedledger_registry.statements.signatures import derive_address
from fedledger_registry.statements.signed import SignedStatement, UnsignedStatement

if TYPE_CHECKING:
    from eth_keys.datatypes import PrivateKey

MAX_SCRYPT_COST = 2**23
"""The limit on a v3 keystore's n * r * p. It allows 1 GiB of memory, four times Geth's default."""

MAX_PBKDF2_ITERATIONS = 10_000_000

_MAX_SCRYPT_BLOCKS = 1024  # scrypt first derives r * p blocks with PBKDF2, however small n is.
_MAX_DERIVED_KEY_BYTES = 64  # PBKDF2 repeats its iterations for each block of the key.
_EIP712_VERSION = b"\x01"


class Signer(Protocol):
    """The holder of a member's signing key."""

    @property
    def address(self) -> str:
        """The key's address: `0x` and 40 lower-case hex digits."""

    def sign(self, unsigned: UnsignedStatement, /) -> SignedStatement:
        """Return the statement `unsigned` with its EIP-712 signature."""


class KeySigner:
    """A signer whose secp256k1 key is in memory."""

    def __init__(self, secret: bytes | None = None) -> None:
        """Use the 32-byte private key `secret`, or generate one."""
        self.secret = secrets.token_bytes(32) if secret is None else secret
        self.public_key = keys.pubkey_from_prvkey(self.secret, compressed=False)[1:]
        self.address = derive_address(self.public_key)

    @classmethod
    def load(cls, path: Path, password: str | None = None) -> Self:
        """Read a private key from a file.

        Args:
            path: A file with the key in hex, or a Web3 Secret Storage v3 keystore.
            password: The keystore's password. A key in hex needs none.

        Raises:
            InvalidInputError: The file has neither format, or `password` is missing.
            TooLargeError: The keystore's key derivation would take too much time or memory.
            UnauthenticatedError: `password` does not decrypt the keystore.
        """
        try:
            text = path.read_text(encoding="utf-8-sig").strip()
            if text.startswith("{"):
                keystore = json.loads(text, object_hook=_lowercase_keys)
                return cls(_decrypt_keystore(path, keystore, password))
            return cls(bytes.fromhex(text.removeprefix("0x")))
        except KeyError, TypeError, ValueError, RecursionError:
            raise InvalidInputError(
                f"{path} holds neither a private key in hex nor a Web3 Secret Storage v3 keystore."
            ) from None

    def sign(self, unsigned: UnsignedStatement, /) -> SignedStatement:
        """Return the statement `unsigned` with its EIP-712 signature."""
        from fedledger_registry.identity.ethereum import Account, SignableMessage

        # `sign_typed_data` cannot encode strings that are not UTF-8, which the contract accepts.
        message = SignableMessage(
            _EIP712_VERSION, unsigned.domain.separator, unsigned.hash_struct()
        )
        return SignedStatement(unsigned, bytes(Account.sign_message(message, self._key).signature))

    def sign_transaction(self, transaction: Mapping[str, Any]) -> bytes:
        """Return `transaction`, a dictionary of eth-account's fields, signed and serialized."""
        from fedledger_registry.identity.ethereum import Account

        return bytes(Account.sign_transaction(dict(transaction), self._key).raw_transaction)

    @cached_property
    def _key(self) -> PrivateKey:
        # `LocalAccount` is not used, because it passes its key on as bytes.
        from fedledger_registry.identity.ethereum import create_private_key

        return create_private_key(self.secret)


def _lowercase_keys(document: dict[str, Any]) -> dict[str, Any]:
    """Normalize keys as eth-keyfile does, so that it uses the parameters that were checked."""
    return {key.lower(): value for key, value in document.items()}


def _check_kdf_cost(path: Path, kdf: str, parameters: dict[str, Any]) -> None:
    """Raise `TooLargeError` if `parameters` exceed a limit, or `ValueError` if they are invalid."""

    def check_product(limit: int, *names: str) -> None:
        factors = [parameters[name] for name in names]
        if not all(isinstance(factor, int) and factor > 0 for factor in factors):
            raise ValueError(f"{names} must be positive integers")
        if (product := math.prod(factors)) > limit:
            raise TooLargeError(
                f"The keystore {path} sets {kdf}'s {' * '.join(names)} to {product:,}, which is "
                f"over the limit of {limit:,}.",
                "Export the key again with the wallet's default settings.",
            )

    if kdf == "scrypt":
        check_product(MAX_SCRYPT_COST, "n", "r", "p")
        check_product(_MAX_SCRYPT_BLOCKS, "r", "p")
    elif kdf == "pbkdf2":
        check_product(MAX_PBKDF2_ITERATIONS, "c")
    else:
        raise ValueError("kdf must be scrypt or pbkdf2")
    check_product(_MAX_DERIVED_KEY_BYTES, "dklen")


def _decrypt_keystore(path: Path, keystore: dict[str, Any], password: str | None) -> bytes:
    """Return the private key in `keystore`. `KeySigner.load` reports a malformed one."""
    from fedledger_registry.identity.ethereum import Account

    if keystore.get("version") != 3:
        raise ValueError("the keystore's version is not 3")
    _check_kdf_cost(path, keystore["crypto"]["kdf"], keystore["crypto"]["kdfparams"])
    if password is None:
        raise InvalidInputError(f"The keystore {path} is encrypted.", "Give its password.")
    try:
        return bytes(Account.decrypt(keystore, password))
    except Exception as error:  # eth-keyfile does not validate its input, so the type varies.
        if str(error) == "MAC mismatch":
            raise UnauthenticatedError(
                f"The keystore {path} cannot be decrypted.", "Check its password."
            ) from None
        raise ValueError("the keystore is malformed") from None
