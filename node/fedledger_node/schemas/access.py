"""Roles, and the schemas of tokens, sign-in and the audit log."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, Field, SecretStr, StringConstraints

from fedledger_node.schemas.base import RequestModel


class Role(StrEnum):
    """A set of permissions that a token can carry."""

    VIEWER = "viewer"
    SCORER = "scorer"
    TRAINER = "trainer"
    APPROVER = "approver"
    ADMIN = "admin"


GRANTING_ROLES: dict[Role, frozenset[Role]] = {
    role: frozenset({role, Role.ADMIN}) for role in Role
} | {Role.VIEWER: frozenset(Role) - {Role.SCORER}}
"""For each required role, the roles that grant it.

`admin` grants every role. Every role grants `viewer` except `scorer`, which is meant for payment
systems that need no read access.
"""


@dataclass(frozen=True, slots=True)
class Principal:
    """The authenticated caller of a request."""

    person: str
    """The caller's name in lower case, identical for all of that person's tokens."""
    roles: frozenset[Role]
    token_id: str

    def has_role(self, role: Role) -> bool:
        """Return whether any of the caller's roles grants `role`."""
        return not self.roles.isdisjoint(GRANTING_ROLES[role])


PersonName = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=128, pattern=r"^\P{C}+$")
]


class TokenRequest(RequestModel):
    """A request to issue a token."""

    person: PersonName = Field(description="The person or system responsible for the token.")
    roles: list[Role] = Field(min_length=1, max_length=len(Role))
    lifetime_seconds: int | None = Field(
        None, gt=0, le=10 * 366 * 86400, description="If unset, the token is valid until revoked."
    )


class SignInRequest(RequestModel):
    """The LDAP credentials of a person who signs in."""

    name: PersonName
    password: SecretStr = Field(max_length=1024)


class TokenInfo(BaseModel):
    """A token's metadata, without its secret."""

    id: str
    person: str
    roles: list[Role]
    issued_by: str
    issued_at: datetime
    expires_at: datetime | None = None
    revoked_at: datetime | None = None


class IssuedToken(TokenInfo):
    """A newly issued token, including its secret."""

    token: str = Field(repr=False, description="Returned only once. The node stores only its hash.")


class AuditEntry(BaseModel):
    """An action recorded in the node's audit log."""

    number: int
    at: datetime
    person: str | None = Field(description="Null if the caller presented no valid token.")
    token_id: str | None
    address: str | None
    action: str
    status: int | None = Field(description="The HTTP status, if the action was a request.")
    detail: str
