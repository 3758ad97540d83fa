"""Schemas of score requests, logged decisions, late labels and scoring settings."""

from datetime import datetime
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from fedledger_node.schemas.base import PositiveId, RequestModel, ResponseModel

MAX_BATCH = 10_000
MAX_BATCH_BYTES = 16 << 20
KEEP_DAYS = 1_830

Probability = Annotated[float, Field(ge=0, le=1)]
DecisionId = Annotated[int, Field(ge=1, lt=2**63)]
AlertDecision = Literal["alert", "pass"]


class ScoreRequest(RequestModel):
    """A batch of transactions to score."""

    transactions: list[dict[str, Any]] = Field(fail_fast=True)
    """Raw columns, as in the bank's files. Keys that the task does not read are ignored."""
    model: str | None = Field(None, max_length=128)
    """The model name. Required only if the node serves several models."""
    reasons: int = Field(0, ge=0, le=100)
    """The number of top feature attributions to return for each score."""


class Reason(ResponseModel):
    """The attribution of a score to one feature."""

    feature: str
    effect: float
    """The attribution. It is positive if the feature raises the score."""
    method: Literal["shap_log_odds", "shap_probability", "blanking_log_odds"]
    """The method. Blanking compares with the same transaction with this feature missing."""


class Result(ResponseModel):
    """The score and decision for one transaction."""

    score: float
    decision: AlertDecision
    id: int
    """The decision's id in the decision log."""
    calibrated: float | None = None
    """The calibrated probability, if the bank has set a calibration for this version."""
    reasons: list[Reason] | None = None


class Scores(ResponseModel):
    """The results for a batch, in request order, and the version that produced them."""

    model: str
    version: int
    digest: str
    threshold: float
    results: list[Result]


class Calibration(RequestModel):
    """A monotonic piecewise-linear mapping that is constant beyond its end points."""

    version: PositiveId
    """The only version to whose scores the calibration applies."""
    scores: list[Probability] = Field(min_length=2, max_length=1_024)
    probabilities: list[Probability] = Field(min_length=2, max_length=1_024)

    @model_validator(mode="after")
    def _check_monotonic(self) -> Self:
        if len(self.scores) != len(self.probabilities):
            raise ValueError("scores and probabilities differ in length")
        if any(previous >= current for previous, current in pairwise(self.scores)):
            raise ValueError("scores must rise")
        if self.probabilities != sorted(self.probabilities):
            raise ValueError("probabilities must not fall")
        return self


class ScoringSettings(RequestModel):
    """A bank's scoring settings for one model."""

    threshold: Probability = 0.5
    """The minimum score of an alert. It applies to the uncalibrated score."""
    calibration: Calibration | None = None
    refit: bool = False
    """Whether the node refits `threshold` and `calibration` for each version that it serves.

    Setting either of them turns this off.
    """
    shadow: PositiveId | None = None
    """A version that also scores each transaction. Its scores are only logged."""
    dataset: str | None = Field(None, max_length=128)
    """The source of history rows and the mapping. Defaults to the data set signed for the model."""
    keep_days: int = Field(KEEP_DAYS, ge=30, le=36_600)
    """The retention period of logged decisions and their labels."""


class Outcome(RequestModel):
    """The label of a scored transaction, identified by either `decision` or `transaction`."""

    decision: DecisionId | None = None
    transaction: Annotated[str, Field(max_length=200)] | int | None = None
    """The transaction's value in the task's `id` column."""
    fraud: bool
    known_at: AwareDatetime | None = None
    """The time at which the label became known. Defaults to now."""

    @model_validator(mode="after")
    def _check_single_identifier(self) -> Self:
        if (self.decision is None) == (self.transaction is None):
            raise ValueError("set either decision or transaction")
        return self


class OutcomesRequest(RequestModel):
    """A batch of labels for scored transactions."""

    labels: list[Outcome] = Field(min_length=1, max_length=MAX_BATCH, fail_fast=True)


class OutcomesInfo(ResponseModel):
    """The result of matching a batch of labels with the decision log."""

    matched: int
    unmatched: list[int]
    """The zero-based indices of the labels that match no decision. They are not stored."""


class Decision(ResponseModel):
    """An entry in the decision log."""

    id: int
    time: datetime
    model: str
    version: int
    digest: str
    transaction: str
    """A keyed pseudonym of the transaction, identical each time that it is scored."""
    card: str | None
    """A keyed pseudonym of the card."""
    occurred: float | None
    """The value of the transaction's time column, in seconds."""
    score: float
    threshold: float
    decision: AlertDecision
    calibrated: float | None
    shadow_version: int | None
    shadow_score: float | None
    fraud: bool | None
    known_at: datetime | None
    features: dict[str, float | None]
    """The model's inputs."""
    reasons: list[Reason] | None = None
