"""Schemas of models, their versions, the votes on versions, and evidence exports."""

from datetime import datetime
from typing import Literal

from pydantic import Field, JsonValue

from fedledger_node.schemas.base import Entry, PositiveId, RequestModel, ResponseModel

VoteAction = Literal["promote", "roll_back", "revoke"]


class ModelInfo(ResponseModel):
    """A registered model, with its version count and its champion's version number."""

    name: str
    versions: int
    champion: int | None


class VersionInfo(ResponseModel):
    """A version of a model."""

    model: str
    number: int
    digest: str
    status: str
    """`local`, `candidate`, `champion`, `superseded`, `rolled_back` or `revoked`."""
    published: Entry
    round: int | None
    agreement: int | None
    author: str | None
    """The member that registered a local version. Null for a version from a round."""
    held: bool
    """Whether this node has the model file."""
    pulls: dict[str, Entry]
    """The members that acknowledged downloading the model file."""
    votes: dict[str, list[str]]
    """The voters of each action that has not reached its quorum."""
    hyperparameters: JsonValue
    """The hyperparameters, if the author has shared them."""
    reports: dict[str, bool]
    """For each member that tried the shared hyperparameters, whether they improved its model."""


class VoteRequest(RequestModel):
    """A vote to promote, roll back to or revoke a version."""

    action: VoteAction
    version: int = Field(ge=0, lt=2**32)
    """For `roll_back`, the former champion to return to, or 0 for none."""


class VoteInfo(ResponseModel):
    """The state of a vote after this bank's vote was recorded."""

    action: VoteAction
    version: int
    voters: list[str]
    carried: bool
    """Whether the votes have reached the quorum."""
    champion: int | None


class DecisionInfo(ResponseModel):
    """A change of a model's champion."""

    action: str
    """`promoted`, `rolled_back` or `revoked`."""
    champion: int | None
    agreement: int
    voters: list[str]
    time: datetime
    transaction: str


class EvidenceRequest(RequestModel):
    """A request to export the evidence for a version."""

    version: PositiveId | None = None
    """The version number. Defaults to the champion."""
    seconds: float = Field(default=60, gt=0, le=600)
    """The timeout for the other members' attestations."""
