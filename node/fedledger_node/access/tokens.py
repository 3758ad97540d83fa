"""Bearer tokens. Each has 256 random bits, so storing its plain SHA-256 hash is safe."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fedledger_node.schemas.access import IssuedToken, Principal, Role, TokenInfo
from fedledger_node.storage.access_database import TokenRepository, TokenRow
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.errors import NotFoundError, UnauthenticatedError
from fedledger_registry.ldap import normalize_user_name
from fedledger_registry.storage.files import write_atomically

_PREFIX = "flt_"
TOKEN_PATTERN = re.compile(_PREFIX + r"[\w-]+")
_RETENTION_AFTER_EXPIRY_SECONDS = 30 * 86400
_REMEDY = "Sign in, or ask an admin for a token."


class TokenService:
    """Issues, verifies and revokes a node's tokens. Any thread can use it."""

    def __init__(self, directory: NodeDirectory) -> None:
        self._repository = TokenRepository(directory)

    def verify(self, token: str) -> Principal:
        """Return the holder of `token`.

        Raises:
            UnauthenticatedError: The token is unknown, revoked or expired.
        """
        row = self._repository.find(_hash_token(token))
        if row is None:
            raise UnauthenticatedError("This node does not know the token.", _REMEDY)
        if row.revoked_at is not None:
            raise UnauthenticatedError(f"The token {row.id} was revoked.", _REMEDY)
        if row.expires_at is not None and row.expires_at <= time.time():
            raise UnauthenticatedError(f"The token {row.id} has expired.", _REMEDY)
        return Principal(row.person, _parse_roles(row.roles), row.id)

    def issue(
        self,
        person: str,
        roles: Iterable[Role],
        *,
        issued_by: str,
        lifetime: float | None = None,
        file: Path | None = None,
    ) -> IssuedToken:
        """Create a token.

        Args:
            person: The person or system that is accountable for the token.
            roles: The token's roles.
            issued_by: The name of the issuer.
            lifetime: The seconds until the token expires, or None for no expiry.
            file: If given, the token is written to this file, which only its owner can read.

        Returns:
            The token with its secret, which cannot be retrieved later.
        """
        token = _PREFIX + secrets.token_urlsafe(32)
        if file:  # The file comes first, so a crash cannot leave a token that nobody holds.
            write_atomically(file, token.encode() + b"\n")
        now = time.time()
        row = TokenRow(
            id=secrets.token_hex(6),
            person=normalize_user_name(person),
            roles=" ".join(sorted(set(roles))),
            issued_by=issued_by,
            issued_at=now,
            expires_at=None if lifetime is None else now + lifetime,
        )
        purge_time = now - _RETENTION_AFTER_EXPIRY_SECONDS
        self._repository.add(_hash_token(token), row, purge_expired_before=purge_time)
        return IssuedToken(**row.to_info().model_dump(), token=token)

    def revoke(self, token_id: str) -> TokenInfo:
        """Revoke the token with `token_id`, and return it. Revoking it again changes nothing.

        Raises:
            NotFoundError: No token has this id.
        """
        if row := self._repository.revoke(token_id):
            return row.to_info()
        raise NotFoundError("No token has that id.", "List the tokens to find it.")

    def list_all(self) -> list[TokenInfo]:
        """Return all tokens without their secrets, oldest first."""
        return [row.to_info() for row in self._repository.list_all()]

    def has_scorer_token(self) -> bool:
        """Return whether a token with the role scorer exists and is not revoked."""
        return any(Role.SCORER in token.roles and not token.revoked_at for token in self.list_all())

    def close(self) -> None:
        """Close the database."""
        self._repository.close()


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


@cache
def _parse_roles(text: str) -> frozenset[Role]:
    return frozenset(map(Role, text.split()))
