"""Schemas of data sets and late labels."""

from datetime import datetime

from pydantic import Field

from fedledger_node.schemas.base import RequestModel, ResponseModel


class DatasetRequest(RequestModel):
    """A request to create a data set snapshot from uploaded files."""

    batch: str
    """The id of the upload batch. Its files are deleted afterwards, even if they are invalid."""
    files: list[str] = Field(min_length=1, max_length=10_000)
    """The batch's data files, in order. Signature files in the batch are matched by name."""
    mapping: str | None = None
    """The text of the bank's mapping file. If null, the data set's previous mapping applies; an
    empty text removes it."""


class LabelsRequest(DatasetRequest):
    """A request to add late labels to a data set from uploaded files."""

    task: str
    """The text of a task file, which names the id and label columns."""


class DatasetInfo(ResponseModel):
    """A data set's newest snapshot."""

    name: str
    snapshot: str
    commitment: str
    """The hash that the ledger records when a round uses this snapshot."""
    created: datetime
    files: list[str]
    """The transaction files. `rows` and `columns` describe these files."""
    signed: bool
    """Whether every file was uploaded with a signature."""
    mapping: str | None = None
    """The text of the mapping with which the transaction files were read."""
    rows: int
    columns: list[str]
    label_files: list[str]
    """The files of the newest label upload. `labels` and `unmatched_labels` count its rows."""
    labels: int
    unmatched_labels: int
    dropped_label_files: list[str] = Field(default_factory=list)
    """In the response to a registration, the label files that were not carried over, because their
    stored copy is damaged or their source key was withdrawn. Deliver them again."""
