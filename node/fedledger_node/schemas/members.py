"""Schemas of the node's status, the members, and the votes on membership."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedledger_node.schemas.base import RequestModel, ResponseModel
from fedledger_registry.statements.values import Address, Hex32, Name

MembershipAction = Literal["admit", "suspend", "reinstate", "remove", "replace_keys", "replace_hub"]

_PUBLIC_IDENTITY_FIELDS = {"member", "address", "exchange_key"}
_REQUIRED_FIELDS_BY_ACTION = {
    "admit": _PUBLIC_IDENTITY_FIELDS,
    "replace_keys": _PUBLIC_IDENTITY_FIELDS,
    "replace_hub": {"address", "url"},
}


class MemberInfo(ResponseModel):
    """A current or former member of the consortium."""

    name: str
    address: str
    exchange_key: str
    standing: str
    """`active`, `suspended`, `removed` or `left`."""


class NodeInfo(ResponseModel):
    """The node's identity and its view of the ledger."""

    consortium: str
    address: str
    member: MemberInfo | None
    """Null if the node's key does not belong to a member."""
    hub: str
    statements: int
    """The number of ledger statements that the node has verified."""
    trouble: str | None
    """The error that currently prevents the node from syncing the ledger, if any."""


class NameRequest(RequestModel):
    """A request to apply for membership or to leave the consortium."""

    name: Name
    """This bank's member name."""


class RotationRequest(RequestModel):
    """A request to rotate this bank's keys."""

    address: Address | None = None
    """The new signing key's address in the external signer. If unset, the node creates a key."""


class ApplicationInfo(ResponseModel):
    """An open application for membership."""

    name: str
    address: str
    exchange_key: str


class MotionRequest(RequestModel):
    """A vote on a membership change.

    `admit` and `replace_keys` need `member`, `address` and `exchange_key`, which the voter must
    obtain from the keys' owner. `replace_hub` needs `address` and `url`. Other actions need
    `member`.
    """

    action: MembershipAction
    member: Name | None = None
    address: Address | None = None
    exchange_key: Hex32 | None = None
    url: str | None = Field(default=None, pattern=r"^https?://[!-~]+$", max_length=256)

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        required_fields = _REQUIRED_FIELDS_BY_ACTION.get(self.action, {"member"})
        if self.model_dump(exclude={"action"}, exclude_none=True).keys() != required_fields:
            raise ValueError(f"{self.action} takes exactly {', '.join(sorted(required_fields))}")
        return self


class MotionInfo(ResponseModel):
    """A proposed membership change and its votes."""

    action: MembershipAction
    member: str | None = None
    address: str | None = None
    exchange_key: str | None = None
    url: str | None = None
    voters: list[str]
    needed: int
    """The number of votes that form the quorum."""
    carried: bool
    """Whether the votes have reached the quorum."""
