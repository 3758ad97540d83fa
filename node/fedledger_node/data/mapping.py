"""The mapping, which describes how one bank's exports differ from the task's schema."""

import codecs
from typing import Literal

from pydantic import Field, field_validator

from fedledger_node.data.documents import FrozenModel, TimeZoneName, TomlDocument


class ColumnSource(FrozenModel):
    """The source column of one task column, and the conversions to apply to it."""

    column: str | None = None
    """The column's name in the bank's files."""
    scale: float = 1.0
    """A multiplier: 0.01 converts cents to units, and 0.001 milliseconds to seconds."""
    date_format: str | None = None
    """A `strptime` format; `%s` parses seconds since the Unix epoch."""
    values: dict[str, str] = Field(default_factory=dict)
    """A translation from the bank's values to the task's values."""


class Mapping(TomlDocument):
    """One bank's file formats and column conversions. It is never shared; every key is optional."""

    subject = "mapping"

    format: Literal[1] = 1
    encoding: str | None = None
    separator: str | None = Field(None, pattern=r"^[\x01-\x7f]$")
    header_line: int | None = Field(None, ge=1, le=100)
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["day_first", "month_first"] | None = None
    time_zone: TimeZoneName | None = None
    columns: dict[str, ColumnSource] = Field(default_factory=dict)

    @field_validator("columns", mode="before")
    @classmethod
    def _expand_column_shorthand(cls, columns: object) -> object:
        if not isinstance(columns, dict):
            return columns
        return {
            name: {"column": source} if isinstance(source, str) else source
            for name, source in columns.items()
        }

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        try:
            codecs.encode("", name or "utf-8").decode(name or "utf-8")
        except LookupError, TypeError, AttributeError:
            raise ValueError("must be an encoding such as utf-8, cp1252 or shift_jis") from None
        return name
