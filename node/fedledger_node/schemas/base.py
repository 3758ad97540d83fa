"""Base classes of all requests and responses, and the models of ledger statements."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedledger_registry.errors import InvalidArgumentError

if TYPE_CHECKING:
    from fedledger_registry.statements.signed import LedgerRecord

PositiveId = Annotated[int, Field(ge=1, lt=2**32)]


class RequestModel(BaseModel):
    """Base class of request bodies.

    Unknown keys are rejected, because they are usually misspellings. Calling the constructor with
    an invalid value raises `InvalidArgumentError`.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    if not TYPE_CHECKING:  # Type checkers keep each subclass's own signature.

        def __init__(self, /, **fields):
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise InvalidArgumentError.from_validation_error("The request", error) from None

        # Without this flag pydantic also calls __init__ during parsing, which is slower and
        # raises InvalidArgumentError where FastAPI expects a ValidationError.
        __init__.__pydantic_base_init__ = True


class ResponseModel(BaseModel):
    """Base class of response bodies, which are immutable."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Entry(ResponseModel):
    """The transaction that recorded a statement on the chain, and its block time."""

    transaction: str
    time: datetime

    @classmethod
    def from_record(cls, record: LedgerRecord) -> Self:
        """Return the transaction hash and time of the ledger record `record`."""
        return cls(transaction=record.transaction, time=datetime.fromtimestamp(record.time, UTC))


class StatementInfo(Entry):
    """A signed statement on the ledger."""

    number: int
    """The statement's position on the ledger, counted from 1."""
    kind: str
    signer: str
    member: str | None
    """The member that owns or owned the signing key. Null for an applicant not yet admitted."""
    about: dict[str, str | int]
    """The statement's fields that identify a model, version, agreement, round or member."""
