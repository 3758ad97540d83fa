"""Schemas of evaluations on a bank's holdout set, alert budgets and voting rules."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema

from fedledger_node.schemas.base import PositiveId, RequestModel, ResponseModel

RankingMetric = Literal["average_precision", "roc_auc"]

# An external name, not an import path: it determines an OpenAPI component name.
_CALIBRATION_SCHEMA_REF = "fedledger_node.schemas.evaluation.Calibration"


class Budget(RequestModel):
    """A bank's alert budget for a model."""

    alerts_per_day: int = Field(default=100, ge=1, le=10**9)
    """The number of transactions, or cards, that the bank's analysts can review in a day."""
    amount: str | None = Field(default=None, max_length=256)
    """The task's column of transaction values. Defaults to the one named like an amount."""


class EvaluationRequest(RequestModel):
    """A request to evaluate a version."""

    own: PositiveId | None = None
    """A local version to use as the baseline, instead of XGBoost trained on the bank's rows."""


class Estimate(ResponseModel):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class AtBudget(ResponseModel):
    """Metrics when each day's highest scores raise alerts, up to the alert budget.

    If the task has no time column, all rows count as one day.
    """

    alerts: int
    caught: int
    """The number of alerts that are frauds (true positives)."""
    precision: float
    recall: float
    card_precision: float | None
    """The fraction of each day's top cards that had a fraud. Null if the task has no card."""
    value_caught: float | None
    """The fraction of the total fraud amount that was alerted. Null without an amount column."""


class Curve(ResponseModel):
    """At most 200 points of the precision-recall curve, in order of increasing recall."""

    recall: list[float]
    precision: list[float]


class Performance(ResponseModel):
    """One model's metrics on the holdout set."""

    version: int | None
    """Null for the baseline that the bank trained alone for this comparison."""
    digest: str
    average_precision: Estimate
    roc_auc: Estimate
    at_budget: AtBudget
    curve: Curve


class Gain(ResponseModel):
    """The version's metrics minus another model's, with 95% intervals."""

    average_precision: Estimate
    roc_auc: Estimate


class Calibration(ResponseModel):
    """A monotonic mapping from the version's scores to the fraud rate at this bank."""

    scores: list[float]
    probabilities: list[float]
    threshold: float
    """The score threshold that keeps an average day's alerts within the budget."""
    brier_before: float
    """The Brier score without calibration, on the rows that the mapping was fitted to."""
    brier_after: float
    """The Brier score with calibration, on the same rows."""

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        # `scoring.Calibration` has the same name, so pydantic would derive the OpenAPI component
        # name from this module's path. The explicit reference keeps the released name.
        schema = handler.resolve_ref_schema(handler(source))
        return {**schema, "ref": _CALIBRATION_SCHEMA_REF}


class HeldBack(ResponseModel):
    """The holdout set that an evaluation used."""

    dataset: str
    snapshot: str
    rows: int
    frauds: int
    days: int | None
    """The number of days with at least one row. Null if the task has no time column."""
    left_out: int
    """The number of holdout rows excluded because a compared version was trained on them."""


class Evaluation(ResponseModel):
    """A comparison of a version with the bank's own model and with the champion."""

    model: str
    version: int
    time: datetime
    held_back: HeldBack
    budget: Budget
    candidate: Performance
    """The performance of the evaluated version."""
    own: Performance
    """The performance of the bank's own model."""
    champion: Performance | None
    """The performance of the champion at `time`. Null if there was none or it was `version`."""
    over_own: Gain
    over_champion: Gain | None
    calibration: Calibration


class JointPerformance(ResponseModel):
    """Metrics over the holdout sets of all banks. One is null if the noise is too large for it."""

    average_precision: float | None
    """The mean of the banks' values, weighted by their frauds."""
    roc_auc: float | None
    """The mean of the banks' values, weighted by the size of their smaller class."""
    precision: float | None
    """The precision when each bank applies its own alert budget."""
    recall: float | None
    """The recall when each bank applies its own alert budget."""
    margins: dict[str, float] = Field(default_factory=dict)
    """Half the width of each metric's 95% interval, by the metric's name."""
    curve: Curve = Curve(recall=[], precision=[])
    """Empty unless release 0.1.0 stored it. Its counts by score would expose single rows."""


class JointEvaluation(ResponseModel):
    """An evaluation over all banks. Its intervals cover the exact values for the same rows."""

    round: int
    banks: int
    rows: int
    frauds: int
    """Like `rows`, it is only a rough figure unless `noise` is 0."""
    noise: float
    """The noise's standard deviation for a sensitivity of 1, from `blur` or the privacy budget."""
    together: JointPerformance
    """The performance of the round's version."""
    alone: JointPerformance | None
    """The performance of each bank's own model on its own rows. Null if `gain` is omitted."""
    gain: Gain | None = None
    """`together` minus `alone`. Null if the noise is too large, or under a privacy budget."""
    reason: str | None = None
    """Why the gain or a metric is omitted."""


class VotingRule(RequestModel):
    """The test that a candidate must pass for this bank to vote for its promotion.

    The baseline is the champion or, while there is none, the bank's own model.
    """

    metric: RankingMetric = "average_precision"
    tolerance: float = Field(default=0.01, ge=-1, le=1)
    """The maximum allowed drop in `metric`. A negative value requires that much improvement."""
    min_frauds: int = Field(default=10, ge=1)
    """The minimum number of frauds in the holdout set. With fewer, no version passes."""
    automatic: bool = True
    """Whether the node votes automatically. It always rejects a vote for a failing version."""
    revoke: bool = False
    """Whether the node votes to revoke a version whose whole interval is below the tolerance."""


class RuleInfo(ResponseModel):
    """A model's voting rule at this bank."""

    model: str
    rule: VotingRule
    person: str
    """The person who set the rule. The node's automatic votes are attributed to them."""
    time: datetime


class Verdict(ResponseModel):
    """The result of applying the voting rule to a version."""

    version: int
    time: datetime
    passed: bool
    reason: str
    """A sentence that explains the result and gives the metrics."""
    vote: Literal["promote", "revoke"] | None
    """The vote that the node cast automatically, if any."""
