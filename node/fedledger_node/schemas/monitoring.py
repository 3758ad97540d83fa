"""Schemas of drift reports, daily metrics, health checks and round schedules."""

from datetime import date, datetime
from typing import Literal

from pydantic import AwareDatetime, Field

from fedledger_node.schemas.base import RequestModel, ResponseModel
from fedledger_node.schemas.rounds import RoundRequest

MAX_CLOCK_SKEW_SECONDS = 30

DriftLevel = Literal["too_few", "stable", "moderate", "large"]
NotReadyReason = Literal["no_model", "not_loaded", "disk"]


class Shift(ResponseModel):
    """The distribution of one feature or of the score, in recent decisions and reference rows."""

    name: str
    psi: float
    """The population stability index: `moderate` from 0.1, `large` from 0.25."""
    level: DriftLevel
    bins: list[str]
    expected: list[float]
    """The fraction of the reference rows in each bin."""
    observed: list[float]
    """The fraction of the recent decisions in each bin."""


class Drift(ResponseModel):
    """A comparison of a model's recent decisions with the bank's reference rows."""

    model: str
    version: int
    """The served version. Only its decisions are compared."""
    since: datetime
    decisions: int
    """The number of decisions compared: the newest in the period, up to a limit."""
    reference: str
    """A description of the reference rows."""
    reference_rows: int
    score: Shift | None
    """The drift of the score. Null if there are no decisions."""
    features: list[Shift]
    """The drift of each feature, largest first."""


class Day(ResponseModel):
    """Metrics of one UTC day's distinct transactions, from the labels received so far.

    `precision`, `recall` and `average_precision` are null where those labels leave them undefined.
    """

    day: date
    decisions: int
    alerts: int
    mean_score: float
    labelled: int
    frauds: int
    caught: int
    """The number of alerts that are frauds (true positives)."""
    mature: bool
    """Whether the task's label delay has passed or, without one, every row is labelled."""
    precision: float | None
    recall: float | None
    average_precision: float | None
    """The average precision over the labelled transactions."""
    future_dated: int = 0
    """The number of transactions that were dated more than a day after their decision."""
    first_future_dated: int | None = None
    """The id of the first such decision."""


class Health(ResponseModel):
    """The result of a liveness or readiness check."""

    ok: bool
    reason: NotReadyReason | None = None
    """Why the node is not ready. It is omitted if `ok` is true."""


class ScheduleRequest(RequestModel):
    """A request to propose `round` at a fixed interval."""

    round: RoundRequest
    every_seconds: int = Field(ge=1, le=366 * 86_400)
    first: AwareDatetime | None = None
    """The time of the first run. Defaults to now."""
    only_new_rows: bool = True
    """Skip a run if the bank's data set is unchanged since the last published round.

    Only the rounds of the same agreement count.
    """


class ScheduleInfo(ResponseModel):
    """A schedule and the result of its last run."""

    id: int
    request: ScheduleRequest
    person: str
    """The person who is recorded as the proposer of the scheduled rounds."""
    next: datetime | None
    """The time of the next run. Null once the agreement has ended or has no rounds left."""
    last_round: int | None
    outcome: str | None
    """A sentence that describes the result of the last run."""
