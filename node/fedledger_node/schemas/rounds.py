"""Schemas of training rounds."""

from datetime import datetime

from pydantic import Field, JsonValue

from fedledger_node.schemas.base import Entry, PositiveId, RequestModel, ResponseModel


class RoundRequest(RequestModel):
    """A request to propose a round under an agreement."""

    agreement: PositiveId
    family: str = "boosted_trees"
    mode: str = "joint"
    parameters: dict[str, JsonValue] = Field(default_factory=dict)
    aggregation: str | None = None
    """`homomorphic` or, in averaged mode, a robust rule instead of the row-weighted mean."""
    start: PositiveId | None = None
    """In averaged mode, the published version from which training continues."""
    members: tuple[PositiveId, ...] = ()
    """For the family `ensemble`, the published versions to combine."""
    evaluate: bool = False
    """Whether to also evaluate the version and the banks' own models over all holdout sets."""
    budget: float | None = Field(default=None, ge=0.001, le=1)
    """The fraction of the agreement's privacy budget to spend, even if the round aborts."""
    join_seconds: int = Field(default=120, ge=2, le=7 * 86_400)
    """The timeout for participants to join."""
    seconds: int = Field(default=3600, ge=2, le=7 * 86_400)
    """The timeout for the whole round."""


class Progress(ResponseModel):
    """The number of completed training steps, and their total."""

    done: int
    total: int


class Usage(ResponseModel):
    """The resource usage of the whole node process during training, including other work."""

    processor_seconds: float
    peak_bytes: int
    """The peak resident memory, sampled twenty times a second."""


class RoundInfo(ResponseModel):
    """The state of a round."""

    id: int
    agreement: int
    model: str
    plan: JsonValue
    status: str
    """`joining`, `training`, `published` or `aborted`."""
    proposer: str
    proposed: Entry
    deadline: datetime
    roster: list[str]
    contributions: dict[str, str]
    """The salted hash that each bank submitted."""
    progress: Progress | None
    """This node's progress. Null unless it is training."""
    usage: Usage | None
    """This node's resource usage. Null until it has trained."""
    version: int | None
    digest: str | None
    published: Entry | None
    cause: str | None
    """The reason for the abort, as recorded on the ledger."""
    error: str | None
    """The error that made this node leave the round. It is not sent to other members."""
    notice: str | None = None
    """Why this bank used earlier rows instead of its newest. It is not sent to other members."""
