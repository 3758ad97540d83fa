"""Base classes and field types of the TOML documents: tasks, mappings and masking recipes."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Self

import tomli_w
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from fedledger_registry.errors import InvalidInputError, NewerFormatError, NotFoundError
from fedledger_registry.nesting import MAX_TOML_BYTES, parse_toml

FORMAT_VERSION = 1

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}


def parse_duration(duration: str) -> int:
    """Return the seconds in a validated `duration` such as `90s`, `15m`, `1h` or `7d`."""
    return int(duration[:-1]) * _SECONDS_PER_UNIT[duration[-1]]


def _validate_duration(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,7}[smhd]", text):
        raise ValueError("write a duration as 90s, 15m, 1h or 7d")
    return text


def _validate_time_zone(name: str) -> str:
    from zoneinfo import ZoneInfo

    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError("must be an IANA time zone such as UTC or Europe/Paris") from None
    return name


Duration = Annotated[str, AfterValidator(_validate_duration)]
TimeZoneName = Annotated[str, AfterValidator(_validate_time_zone)]


def check_format_version(document: object, subject: str) -> None:
    """Raise `NewerFormatError`, naming `subject`, if a later release wrote `document`."""
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(subject, version, FORMAT_VERSION)


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown keys, since those are usually misspellings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TomlDocument(FrozenModel):
    """A model that users write as a TOML file."""

    subject: ClassVar[str]
    """The document's name in error messages."""

    @model_validator(mode="before")
    @classmethod
    def _reject_newer_format(cls, document: object) -> object:
        # This runs first, because a newer format may have keys that this release does not know.
        check_format_version(document, f"The {cls.subject}")
        return document

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read the document from the TOML file at `path`.

        Raises:
            NotFoundError: `path` does not exist.
            InvalidInputError: The file is not UTF-8, or `from_toml` rejects its content.
        """
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                text = file.read(MAX_TOML_BYTES + 1)
        except FileNotFoundError:
            raise NotFoundError(f"There is no file {path}.") from None
        except UnicodeDecodeError:
            raise InvalidInputError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
        return cls.from_toml(text, str(path))

    @classmethod
    def from_toml(cls, text: str, subject: str = "") -> Self:
        """Parse the document from TOML.

        Args:
            text: The TOML source.
            subject: The document's name in error messages, such as its path.

        Raises:
            TooLargeError: `text` exceeds the limit on size or nesting.
            NewerFormatError: A later release wrote the document.
            InvalidInputError: `text` is not TOML, or does not match the model.
        """
        subject = subject or f"The {cls.subject}"
        try:
            return cls.model_validate(parse_toml(text, subject))
        except ValidationError as error:
            raise InvalidInputError.from_validation_error(subject, error) from None

    def to_toml(self) -> str:
        """Return the document as TOML, omitting keys that have their default value."""
        return tomli_w.dumps(self.model_dump(mode="json", exclude_defaults=True))
