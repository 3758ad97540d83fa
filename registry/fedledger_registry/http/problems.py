"""Converting errors to and from RFC 9457 problem documents."""

import json
from http import HTTPStatus

from fedledger_registry import errors
from fedledger_registry.canonical import encode_canonical_json
from fedledger_registry.errors import FedledgerError

PROBLEM_MEDIA_TYPE = "application/problem+json"

_ERROR_TYPES_BY_STATUS: dict[int, type[FedledgerError]] = {
    error_type.status: error_type
    for error_type in vars(errors).values()
    if isinstance(error_type, type) and issubclass(error_type, FedledgerError)
} | {
    400: errors.InvalidInputError,
    408: errors.UnavailableError,
    422: errors.InvalidInputError,
    431: errors.TooLargeError,
    504: errors.UnavailableError,
}


def encode_problem(error: FedledgerError, status: int | None = None) -> bytes:
    """Return the problem document for `error`. `status` overrides the error's own status.

    The document has the default type, `about:blank`, since the status identifies the error class.
    """
    status = status or error.status
    title = HTTPStatus(status).phrase
    return encode_canonical_json(
        {"title": title, "status": status, "detail": error.cause, "remedy": error.remedy}
    )


def parse_problem(body: bytes | str, status: int | None = None) -> FedledgerError:
    """Return the error that the problem document `body` describes.

    For any other `body`, such as a proxy's error page, the HTTP `status` selects the error class.
    """
    try:
        problem = json.loads(body)
        error_type = _ERROR_TYPES_BY_STATUS.get(problem["status"], FedledgerError)
        return error_type(
            _to_valid_text(problem["detail"]), _to_valid_text(problem.get("remedy", ""))
        )
    except ValueError, TypeError, KeyError, RecursionError:
        # A 502 from a proxy means that the service is down, not that content is corrupt.
        error_type = (
            errors.UnavailableError
            if status == 502
            else _ERROR_TYPES_BY_STATUS.get(status or 500, FedledgerError)
        )
        return error_type(
            f"The response, with HTTP status {status}, is not from a Fedledger service."
        )


def _to_valid_text(value: object) -> str:
    """Replace lone surrogates, which JSON can encode but logs and databases reject."""
    return str(value).encode(errors="replace").decode()
