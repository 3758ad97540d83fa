"""Versioned JSON documents, which every later release can read."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedledger_registry.canonical import encode_canonical_json
from fedledger_registry.errors import (
    InvalidInputError,
    NewerFormatError,
    NotFoundError,
    TooLargeError,
)
from fedledger_registry.nesting import check_json_depth

MAX_DOCUMENT_BYTES = 16 << 20


type DocumentMigration = Callable[[dict[str, Any]], dict[str, Any]]
"""Converts a document's parsed JSON from one format version to the next."""


class VersionedDocument(BaseModel):
    """An immutable document with a `format` version.

    To change a format, append a function to `migrations` and raise the subclass's `format`.
    Documents are migrated when they are read, and the file is not rewritten, so its digest and any
    signature over it stay valid.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    subject: ClassVar[str]
    """The document's name in error messages."""

    omits_unset_keys: ClassVar[bool] = False
    """Whether unset keys are omitted, so that a key added by a later release changes no digest."""

    migrations: ClassVar[tuple[DocumentMigration, ...]] = ()
    """The migrations from format version 1 to the current version, oldest first."""

    format: Literal[1] = 1

    def to_bytes(self) -> bytes:
        """Return the document as canonical JSON."""
        return encode_canonical_json(
            self.model_dump(mode="json", exclude_none=self.omits_unset_keys)
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse the JSON `content`, migrating it if it has an earlier format version.

        Raises:
            TooLargeError: `content` exceeds the limit on size or nesting.
            NewerFormatError: A later release wrote the document.
            InvalidInputError: `content` does not match the document's schema.
        """
        if len(content) > MAX_DOCUMENT_BYTES:
            raise TooLargeError(
                f"The {cls.subject} holds JSON over the limit of {MAX_DOCUMENT_BYTES:,} bytes."
            )
        check_json_depth(content, f"The {cls.subject}")
        try:
            return cls.model_validate_json(cls._migrate(content))
        except ValidationError as error:
            raise InvalidInputError.from_validation_error(f"The {cls.subject}", error) from None

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the document at `path`.

        Raises:
            NotFoundError: `path` is not a file.
            InvalidInputError: See `from_bytes`.
        """
        if not path.is_file():
            raise NotFoundError(f"There is no {cls.subject} at {path}.", "Check the path.")
        with path.open("rb") as file:
            return cls.from_bytes(file.read(MAX_DOCUMENT_BYTES + 1))

    @classmethod
    def _migrate(cls, content: bytes) -> bytes:
        version = _FormatHeader.model_validate_json(content).format
        current_version = len(cls.migrations) + 1
        if version > current_version:
            raise NewerFormatError(f"The {cls.subject}", version, current_version)
        if version == current_version:
            return content
        document = json.loads(content)
        try:
            for migrate in cls.migrations[version - 1 :]:
                document = migrate(document)
            return encode_canonical_json(document | {"format": current_version})
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            # A migration receives unvalidated JSON. Its error is not quoted: it may hold a value.
            raise InvalidInputError(
                f"The {cls.subject} is not valid: it does not match format version {version}."
            ) from error


class _FormatHeader(BaseModel):
    format: int = Field(1, ge=1)
