"""Schemas of agreements, their drafts and their signatures."""

from typing import Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field, model_validator

from fedledger_node.schemas.base import Entry, PositiveId, RequestModel, ResponseModel
from fedledger_registry.replay.policy import Bound, Policy
from fedledger_registry.statements.values import Hex32
from fedledger_registry.storage.documents import VersionedDocument


class AgreementRequest(RequestModel):
    """The terms of a new agreement or an amendment.

    An unset term keeps its value from the amended agreement or, if there is none, takes its
    default.
    """

    amends: PositiveId | None = None
    """The agreement that ends when this one comes into force."""
    model: str | None = None
    """The model name under which versions are published."""
    task: str | None = None
    """The text of the task file. A random category key is added if it has none."""
    participants: list[str] | None = None
    """The participants' member names. Defaults to all active members."""
    families: list[str] | None = None
    """The allowed model families. Defaults to `boosted_trees`."""
    modes: list[str] | None = None
    """The allowed training modes. Defaults to `joint`."""
    aggregations: list[str] | None = None
    """The allowed aggregation rules besides the weighted mean. Defaults to none."""
    require_homomorphic: bool | None = None
    """Whether every round must use the aggregation `homomorphic`. Defaults to false."""
    updates_visible: bool | None = None
    """Whether a plan may reveal each bank's update to the others. Defaults to false."""
    membership_visible: bool | None = None
    """Whether a plan may show that a known row was trained on, as exact averaged weights do.

    Defaults to true if `families` and `modes` include such a plan.
    """
    bounds: dict[str, Bound] = Field(default_factory=dict)
    """Allowed parameter ranges, which override the families' default ranges."""
    blur: float | None = None
    """The minimum noise multiplier that a plan may request. Defaults to 1."""
    epsilon: float | None = None
    """If set, requires differential privacy with this total budget over all rounds."""
    delta: float | None = None
    """The delta of the differential privacy guarantee. Defaults to 1e-7."""
    colluders: int | None = None
    """The number of colluding participants that the guarantee tolerates. Defaults to 1."""
    rows_per_card: int | None = None
    """If set, the unit of privacy is a card, limited to this many rows, not a transaction."""
    round_quorum: int | None = None
    """The minimum number of banks on a round's roster. Defaults to all participants."""
    max_rounds: int | None = None
    """The maximum number of rounds. Defaults to 100."""
    max_rounds_on_same_rows: int | None = None
    """The most rounds in which a bank uses nearly the same rows, counted over all agreements.

    Defaults to a small number, which `max_rounds` can lower and only this term can raise.
    """
    promotion_quorum: int | None = None
    """The number of votes that promote a version. Defaults to a majority of participants."""
    pull: Literal["participants", "members"] | None = None
    """Who may download published versions. Defaults to `participants`."""
    expires: AwareDatetime | None = None
    """The expiry time. Defaults to one year from now."""


class SavedDraft(VersionedDocument):
    """The file that `agreement draft --out` writes and `agreement request` reads."""

    subject = "draft"

    request: AgreementRequest


class SavedAgreementPolicy(VersionedDocument):
    """The policy in a file that holds the output of `agreement show --json`."""

    subject = "agreement"
    model_config = ConfigDict(extra="ignore")

    policy: Policy


class DraftInfo(ResponseModel):
    """A validated agreement that has not been proposed."""

    digest: str
    text: str
    difference: str | None
    """The diff from the amended agreement. Null if the draft amends none."""
    request: AgreementRequest
    """The completed request, whose proposal yields `digest`. Its task holds the category key."""


class SignatureRequest(RequestModel):
    """A request to sign an agreement and to select this bank's data for it."""

    dataset: str
    """The data set whose newest snapshot this node trains on under the agreement."""
    digest: Hex32 | None = None
    """The policy digest that the approver reviewed. If set, no other policy is signed."""
    hold_back: float | None = Field(default=None, ge=0, le=0.9)
    """The fraction of the data set, latest by time, that is held out for testing.

    These rows are never trained on. Defaults to the bank's previous choice for this model, or else
    to 0.2 (0 under differential privacy).
    """
    test_dataset: str | None = None
    """A separate data set of later rows to test on, instead of `hold_back`."""

    @model_validator(mode="after")
    def _check_single_holdout_source(self) -> Self:
        if self.test_dataset is not None and (self.hold_back or self.test_dataset == self.dataset):
            raise ValueError("set either hold_back or a test_dataset that differs from dataset")
        return self


class AgreementInfo(ResponseModel):
    """An agreement, its signatures and this node's data selection for it."""

    id: int
    model: str
    status: str
    """`proposed`, `in_force`, `withdrawn`, `amended` or `expired`."""
    policy: Policy | None
    """Null if the text on the chain is not a valid policy, in which case it cannot be signed."""
    digest: str
    amends: int | None
    proposer: str
    proposed: Entry
    signatures: dict[str, Entry]
    awaited: list[str]
    """The participants that have not signed yet."""
    withdrawn: list[str]
    rounds: int
    budget_spent: float | None
    """The fraction of the privacy budget charged to rounds. Null without a budget."""
    dataset: str | None
    """The data set that this node trains on. Null until the node has signed."""
    hold_back: float | None
    """The fraction of `dataset` that this node holds out for testing."""
    test_dataset: str | None
    """The separate data set that this node tests on, if any."""
    changes: list[str] = Field(default_factory=list)
    """In the response to a repeated signature: each change to this node's data selection."""
