"""Schemas of a bank's own selection of the version to serve."""

from datetime import datetime
from typing import Literal, NamedTuple, get_args

from pydantic import Field

from fedledger_node.schemas.base import PositiveId, RequestModel, ResponseModel

WaitingReason = Literal["file", "payments", "history", "threshold"]
WAITING_REASONS: tuple[WaitingReason, ...] = get_args(WaitingReason)


class ChangeOptions(NamedTuple):
    """The query parameters that every change to serving takes."""

    dry_run: bool = False
    """Whether to return the result without applying it."""
    expect: int | None = None
    """The version that must be served afterwards, or 0 for none. Otherwise the request fails."""


class PinRequest(RequestModel):
    """A request to serve `version`."""

    version: PositiveId
    threshold: float | None = Field(None, ge=0, le=1)
    """The version's alert threshold. By default it is the equivalent of the current one."""
    force: bool = False
    """Whether to serve the version even if it would refuse payments that are answered now."""


class WaitingVersion(ResponseModel):
    """A version that the bank prefers to the served one, and why it has not taken over."""

    version: int
    reason: WaitingReason
    """The check that it fails: loading its file, reading payments, history or threshold."""
    detail: str
    """The cause and the remedy."""


class ServingInfo(ResponseModel):
    """The version of a model that this bank serves, and the bank's overrides."""

    model: str
    version: int | None
    """The version that this bank scores with. Null if it serves none."""
    digest: str | None
    champion: int | None
    """The consortium's champion as of the node's last ledger sync."""
    pinned: int | None
    refused: list[int]
    """The versions that this bank never serves."""
    stopped: bool = False
    """Whether an approver has asked for no version to be served."""
    waiting: list[WaitingVersion] = Field(default_factory=list)
    """The versions that would be served if they passed their checks, most preferred first."""
    revoked: bool = False
    """Whether the served version is revoked. It answers payments until another can replace it."""
    former_champion: int | None = None
    """The newest former champion that is neither revoked nor voted out."""
    threshold: float | None = None
    """The alert threshold of the served version."""
    default: bool = False
    """Whether this model scores the requests that name none."""
    warnings: list[str] = Field(default_factory=list)
    """Problems with the served version and, in the response to a change, the checks it waived."""


class ServingChange(ResponseModel):
    """A change of the served version."""

    time: datetime
    version: int | None
    person: str | None
    """The person who made the change. Null if the node followed the ledger."""
