"""The errors that are reported to users. Each has a cause and, where there is one, a remedy."""

from typing import Self

from pydantic import ValidationError

VALIDATION_ERRORS_SHOWN = 10


class FedledgerError(Exception):
    """A failure that is reported as a message, never as a traceback."""

    status = 500
    """The HTTP status with which a service reports the error."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        """Describe what failed in `cause`, and what the user can do in `remedy`."""
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause
        self.remedy = remedy


class InvalidInputError(FedledgerError):
    """A file, parameter or message is malformed."""

    status = 422

    @classmethod
    def from_validation_error(cls, subject: str, error: ValidationError) -> Self:
        """Convert `error`, naming the invalid keys of `subject` but not their values.

        The values are omitted because they may be secret.
        """
        descriptions = []
        for detail in error.errors(include_url=False, include_input=False)[
            :VALIDATION_ERRORS_SHOWN
        ]:
            location = ".".join(str(part)[:64] for part in detail["loc"])
            descriptions.append(": ".join(filter(None, [location, detail["msg"][:500]])))
        cause = f"{subject} is not valid: {'; '.join(descriptions)}."
        return cls(cause.replace("Value error, ", ""))


class InvalidArgumentError(InvalidInputError):
    """A function or a command was called with an invalid argument."""


class NewerFormatError(InvalidInputError):
    """A stored file has a format version that only a later release can read."""

    def __init__(
        self, subject: str, version: int, supported_version: int, remedy: str = "Upgrade Fedledger."
    ) -> None:
        """Name `subject`, its format `version` and the newest `supported_version`."""
        super().__init__(
            f"{subject} has format version {version}; this release reads {supported_version}.",
            remedy,
        )


class UnauthenticatedError(FedledgerError):
    """The caller sent no valid credentials."""

    status = 401


class ForbiddenError(FedledgerError):
    """The caller is authenticated, but lacks the permission."""

    status = 403


class NotFoundError(FedledgerError):
    """The requested resource does not exist."""

    status = 404


class ConflictError(FedledgerError):
    """The request is well formed, but the ledger's state or an agreement forbids it."""

    status = 409


class TooLargeError(FedledgerError):
    """Input exceeds a documented limit."""

    status = 413


class RateLimitError(FedledgerError):
    """The caller has exceeded a rate limit, and must wait."""

    status = 429


class IntegrityError(FedledgerError):
    """Content does not match its digest, signature or checksum."""

    status = 502


class UnavailableError(FedledgerError):
    """Another party cannot be reached, or did not respond in time."""

    status = 503


def build_missing_extra_error(extra: str, cause: str) -> InvalidInputError:
    """Build the error for a missing optional library, with the command that installs `extra`."""
    return InvalidInputError(cause, f'In the Fedledger directory, run: pip install ".[{extra}]"')
