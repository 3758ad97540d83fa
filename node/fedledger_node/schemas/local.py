"""Schemas of a bank's local versions, and of trials of shared hyperparameters."""

from typing import Self

from pydantic import Field, JsonValue, model_validator

from fedledger_node.schemas.base import PositiveId, RequestModel, ResponseModel
from fedledger_node.schemas.evaluations import Estimate
from fedledger_node.schemas.models import VersionInfo


class Candidate(ResponseModel):
    """Hyperparameters, with their result when trained on earlier rows and tested on later."""

    parameters: dict[str, JsonValue]
    average_precision: float


class TrialInfo(ResponseModel):
    """A comparison of another member's hyperparameters with this bank's.

    Only `helped` is recorded on the chain.
    """

    own: Candidate
    shared: Candidate
    gain: Estimate | None = None
    """The gain in average precision, with its 95% interval. Null for a trial of release 0.1.0."""
    helped: bool
    """Whether the interval lies above zero."""


class LocalInfo(VersionInfo):
    """A newly trained local version, with the results of its hyperparameter search."""

    search: list[Candidate]
    """The candidates that the search tried, best first. They are not sent to other members."""


class TaskRequest(RequestModel):
    """Base class of requests that specify a task by exactly one of `task` and `agreement`."""

    task: str | None = None
    """The text of a task file."""
    agreement: PositiveId | None = None
    """The agreement whose task to use."""

    @model_validator(mode="after")
    def _check_single_task_source(self) -> Self:
        if (self.task is None) == (self.agreement is None):
            raise ValueError("give either a task or an agreement")
        return self


class TrialRequest(TaskRequest):
    """A request to retrain on `dataset` with another member's shared hyperparameters."""

    dataset: str


class LocalRequest(TrialRequest):
    """A request to train a local version on `dataset`."""

    family: str = "boosted_trees"
    mode: str = "joint"
    """The mode whose trainer is used, if the family has one trainer for each mode."""
    parameters: dict[str, JsonValue] = Field(default_factory=dict)
    """Fixed hyperparameters, which a search does not vary."""
    search: int = Field(default=0, ge=0, le=200)
    """The number of hyperparameter sets to try, starting with the defaults."""


class ImportRequest(TaskRequest):
    """A request to register an uploaded XGBoost model as a local version."""

    batch: str
    """The id of the upload batch."""
    file: str
    """The name of the uploaded XGBoost model, in JSON or UBJSON format."""
