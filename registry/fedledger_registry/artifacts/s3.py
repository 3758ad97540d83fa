"""A blob store in an S3-compatible bucket."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import urllib3
from pydantic import Field

from fedledger_registry.artifacts.envelope import MAX_ENVELOPE_BYTES
from fedledger_registry.errors import InvalidInputError, build_missing_extra_error
from fedledger_registry.http.client import CONNECT_TIMEOUT_SECONDS, HttpClient
from fedledger_registry.http.settings import ClientConfig
from fedledger_registry.settings_file import SettingsFile

try:
    from minio import Minio
    from minio.error import MinioException, S3Error
except ImportError:
    raise build_missing_extra_error("s3", "An S3 store needs minio.") from None

_READ_TIMEOUT_SECONDS = 60.0
_PROBE_NAME = "probe"


class S3Settings(SettingsFile):
    """All the client's settings. It uses no environment variable, profile or metadata service."""

    url: Annotated[str, Field(pattern=r"^https?://[A-Za-z0-9.:\[\]_-]+/?$")]
    bucket: str
    prefix: Annotated[str, Field(pattern=r"^([A-Za-z0-9_-]+/)*$")] = "fedledger/"
    region: Annotated[str, Field(min_length=1)] = "us-east-1"
    access_key: Annotated[str, Field(pattern=r"^[!-~]+$", repr=False)]
    secret_key_file: Path
    ca: Path | None = None
    """A private CA certificate, trusted instead of the system's."""


class S3BlobStore:
    """A `BlobStore` with one object per blob."""

    def __init__(self, settings: S3Settings) -> None:
        """Connect, and check that the credentials can write, read and delete in the bucket.

        Raises:
            InvalidInputError: The check fails, or the URL uses plain HTTP beyond loopback.
        """
        url = settings.url.rstrip("/")
        self._bucket = settings.bucket
        self._prefix = settings.prefix
        self.location = f"s3://{self._bucket}/{self._prefix}"
        HttpClient(url, name="S3 server").require_secure_transport()
        if not (secret := settings.secret_key_file.read_text().strip()):
            raise InvalidInputError(f"{settings.secret_key_file} is empty.")
        scheme, _, host = url.partition("://")
        pool_manager = urllib3.PoolManager(
            maxsize=8,
            ssl_context=ClientConfig(settings.ca).create_ssl_context(),
            timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=_READ_TIMEOUT_SECONDS),
            retries=urllib3.Retry(2, redirect=False, status_forcelist=[500, 503]),
        )
        try:
            self._client = Minio(
                host,
                settings.access_key,
                secret,
                secure=scheme == "https",
                region=settings.region,
                http_client=pool_manager,
            )
            self.put(_PROBE_NAME, b"")
            self.get(_PROBE_NAME)
            self.delete(_PROBE_NAME)
        except (ValueError, OSError) as error:
            raise InvalidInputError(
                f"The bucket {self._bucket!r} at {url} cannot be used: {error}.",
                "Check that it exists, and the address, the region and the keys.",
            ) from error

    def put(self, name: str, content: bytes) -> None:
        """Create or replace the blob `name` with `content`."""
        with _convert_to_os_error():
            # The upload has a single part, so a crash leaves no incomplete multipart upload.
            self._client.put_object(
                self._bucket,
                self._prefix + name,
                io.BytesIO(content),
                len(content),
                part_size=MAX_ENVELOPE_BYTES,
            )

    def get(self, name: str) -> bytes | None:
        """Return the blob `name`, or None if it does not exist."""
        with _convert_to_os_error():
            try:
                response = self._client.get_object(self._bucket, self._prefix + name)
            except S3Error as error:
                if error.code == "NoSuchKey":
                    return None
                raise
            return response.read()

    def delete(self, name: str) -> None:
        """Delete the blob `name` if it exists."""
        with _convert_to_os_error():
            self._client.remove_object(self._bucket, self._prefix + name)


@contextmanager
def _convert_to_os_error() -> Iterator[None]:
    """Raise `OSError` without the S3 server's message or address, since members see the text."""
    try:
        yield
    except S3Error as error:
        raise OSError(f"the S3 server returned {error.code}") from error
    except MinioException as error:
        raise OSError("the server does not respond as an S3 server") from error
    except urllib3.exceptions.HTTPError as error:
        reason = type(getattr(error, "reason", error)).__name__
        raise OSError(f"the S3 server cannot be reached ({reason})") from error
