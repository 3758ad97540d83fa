"""The base class of the client's resources: typed requests, and file uploads."""

import secrets
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, TypeAdapter, ValidationError

from fedledger.client.serialization import serialize_request
from fedledger_registry.errors import (
    InvalidArgumentError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from fedledger_registry.http.client import HttpClient

LONG_TIMEOUT_SECONDS = 3600.0
"""The timeout of requests that read a whole data set or compute its features."""

BINARY_CONTENT_TYPE = "application/octet-stream"

_get_type_adapter = cache(TypeAdapter)


def build_path(*segments: object) -> str:
    """Return the URL path under `/v1` that consists of `segments`, each percent-encoded.

    Raises:
        InvalidArgumentError: A segment is empty or contains a slash.
    """
    if any(not str(segment) or "/" in str(segment) for segment in segments):
        raise InvalidArgumentError("A name cannot be empty or hold a slash.")
    return "/v1/" + "/".join(quote(str(segment), safe="") for segment in segments)


def _expand_directory(path: Path) -> list[Path]:
    """Return `[path]` for a file, or the Parquet files of a directory from Spark or Dask."""
    if not path.is_dir():
        return [path]
    entries = sorted(entry for entry in path.iterdir() if entry.name[0] not in "._")
    if any(entry.is_dir() for entry in entries):
        raise InvalidInputError(
            f"{path} has subdirectories, whose names may encode a partition column.",
            "List the files.",
        )
    if parquet_files := [entry for entry in entries if entry.suffix.lower() == ".parquet"]:
        return parquet_files
    raise InvalidInputError(f"The directory {path} holds no Parquet file.", "List the files.")


class Resource:
    """A group of related REST routes, called through the shared HTTP client `http`."""

    def __init__(self, http: HttpClient) -> None:
        self._http = http

    def _request_json[T](
        self,
        response_type: type[T],
        method: str,
        request_path: str,
        request: BaseModel | bytes | None = None,
        **options: Any,
    ) -> T:
        """Send a request and parse the JSON response as `response_type`.

        Args:
            response_type: The type of the response body.
            method: The HTTP method.
            request_path: The URL path.
            request: The body. A model is sent as JSON.
            **options: Keyword arguments of `HttpClient.request`.

        Raises:
            UnavailableError: The response does not match `response_type`.
        """
        body = serialize_request(request) if isinstance(request, BaseModel) else request
        content = self._http.request(method, request_path, body, **options)
        try:
            adapter = _get_type_adapter(response_type)  # type: ignore[arg-type]
            result: T = adapter.validate_json(content)
        except ValidationError as error:
            raise UnavailableError(
                f"{self._http.url} did not respond as a Fedledger node of this release does.",
                "Check the address.",
            ) from error
        return result

    def _upload_files(self, files: Sequence[Path | str]) -> tuple[str, list[str]]:
        """Upload `files` and their signature files; return the batch id and the file names."""
        from fedledger_node.data.signatures import get_signature_path  # Imports cryptography.

        paths = [part for file in files for part in _expand_directory(Path(file))]
        batch = secrets.token_hex(16)
        names = [file.name for file in paths]
        if len(set(names)) < len(names):
            raise InvalidInputError("Two of the files have the same name.", "Rename one.")
        for file in paths:
            if not file.is_file():
                raise NotFoundError(f"There is no file {file}.")
        signature_paths = map(get_signature_path, paths)
        for file in (*paths, *filter(Path.is_file, signature_paths)):
            with file.open("rb") as content:
                request_path = build_path("uploads", batch, file.name)
                self._http.request("PUT", request_path, content, content_type=BINARY_CONTENT_TYPE)
        return batch, names
