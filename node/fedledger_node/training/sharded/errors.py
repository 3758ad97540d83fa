"""The errors of training on a Dask cluster."""

import logging
from dataclasses import dataclass
from typing import Self

from fedledger_registry import errors
from fedledger_registry.errors import FedledgerError

_log = logging.getLogger(__name__)


class ClusterError(FedledgerError):
    """The Dask scheduler or a worker is unreachable.

    It is not an `UnavailableError`, which a round would attribute to the hub.
    """

    status = 503


@dataclass(frozen=True)
class WorkerFailure:
    """An exception on a worker, reduced to text that is safe to send to the node.

    Dask would forward a library's own message, which may quote a value from the rows.

    Attributes:
        error_type: The name of the `FedledgerError` subclass, or "" for any other exception.
        cause: The cause to report.
        remedy: The remedy to report.
    """

    error_type: str
    cause: str
    remedy: str

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Describe `error`. The message of a foreign exception goes only to the worker's log."""
        if isinstance(error, FedledgerError):
            return cls(type(error).__name__, error.cause, error.remedy)
        _log.error("A shard failed", exc_info=error)
        return cls("", f"A Dask worker failed with {type(error).__name__}.", "See its log.")

    def to_exception(self) -> FedledgerError:
        """Return the exception to raise in the node."""
        error_type: type[FedledgerError] = getattr(errors, self.error_type, FedledgerError)
        return error_type(self.cause, self.remedy)
