"""The base FastAPI application of every service."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection

from fedledger_registry.errors import VALIDATION_ERRORS_SHOWN, FedledgerError, InvalidInputError
from fedledger_registry.http.bodies import MAX_BODY_BYTES, BodyLimitMiddleware
from fedledger_registry.http.problems import PROBLEM_MEDIA_TYPE, encode_problem


class Problem(BaseModel):
    """An error, as RFC 9457 describes it."""

    title: str
    status: int
    detail: str
    remedy: str


def create_app(
    title: str,
    *,
    max_body_bytes: int = MAX_BODY_BYTES,
    max_body_bytes_by_path: Mapping[str, int] | None = None,
    **options: Any,
) -> FastAPI:
    """Create an application that limits request bodies and reports errors as problem documents.

    It sends no telemetry, and its documentation page loads no external assets.

    Args:
        title: The OpenAPI title.
        max_body_bytes: The default limit on a request body.
        max_body_bytes_by_path: Overrides of that limit. A path that ends in a slash is a prefix.
        **options: Passed to `FastAPI`.
    """
    problem = {PROBLEM_MEDIA_TYPE: {"schema": Problem.model_json_schema()}}
    app = FastAPIOffline(
        title=title,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        # By default, environment variables can make FastAPI export traces that include inputs.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={"default": {"description": "An error", "content": problem}},
        **options,
    )
    for error_type in (
        FedledgerError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        Exception,
    ):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(
        BodyLimitMiddleware, default_limit=max_body_bytes, path_limits=max_body_bytes_by_path or {}
    )
    return app


def build_problem_response(
    error: FedledgerError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    """Build the problem response for `error`. `status` overrides the error's own status."""
    status = status or error.status
    if status == 401:
        headers = {"www-authenticate": "Bearer"}
    return Response(encode_problem(error, status), status, headers, PROBLEM_MEDIA_TYPE)


async def _handle_error(_: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, FedledgerError):
        return build_problem_response(error)
    if isinstance(error, HTTPException) and error.status_code == 404:
        remedy = "/docs lists the routes. A name in a path cannot be empty or contain a slash."
        return build_problem_response(FedledgerError("No route has this path.", remedy), 404)
    if isinstance(error, HTTPException):
        cause = FedledgerError(f"{str(error.detail).rstrip('.')}.")
        return build_problem_response(cause, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        details = "; ".join(
            map(_describe_validation_error, error.errors()[:VALIDATION_ERRORS_SHOWN])
        )
        return build_problem_response(InvalidInputError(f"The request is not valid: {details}."))
    if isinstance(error, ClientDisconnect):
        return build_problem_response(InvalidInputError("The request ended early."))
    return build_problem_response(FedledgerError("The service failed.", "Its log has the details."))


def _describe_validation_error(detail: Mapping[str, Any]) -> str:
    """Return the location and message of `detail` without the input, which may be secret."""
    location = ".".join(str(part)[:64] for part in detail["loc"])
    message = detail["msg"].removeprefix("Value error, ").rstrip(".")
    if detail["type"] == "union_tag_invalid":  # Pydantic's message quotes the input.
        message = (
            f"{detail['ctx']['discriminator']} should be one of {detail['ctx']['expected_tags']}"
        )
    return f"{location}: {message}"
