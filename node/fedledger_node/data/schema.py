"""The columns that a task reads, their kinds and roles, and lookup of columns by name."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field, model_validator

from fedledger_node.data.documents import TimeZoneName, TomlDocument
from fedledger_registry.errors import InvalidInputError

ColumnKind = Literal["number", "category", "timestamp", "identifier"]

NUMBER_KINDS: tuple[ColumnKind, ...] = ("number",)
TIME_KINDS: tuple[ColumnKind, ...] = ("timestamp", "number")
TEXT_KINDS: tuple[ColumnKind, ...] = ("category", "identifier")
ALL_KINDS = TIME_KINDS + TEXT_KINDS

MAX_COLUMNS = 2_000

LABEL_KNOWN = "_label_known"
FRAUD_SINCE = "_fraud_since"
FRAUD_UNTIL = "_fraud_until"
LABEL_TIMES = (LABEL_KNOWN, FRAUD_SINCE, FRAUD_UNTIL)
"""Columns that late labels add to a table, in seconds: when the row got its current label, when
it was first reported as fraud, and when that report was withdrawn."""

RAW_COLUMN_PREFIX = "fedledger, as written: "
"""The name prefix of a snapshot's raw columns, which hold a column's text before type inference."""

_LISTED_COLUMN_COUNT = 40


class TableSchema(TomlDocument):
    """The columns to read from a table, with their kinds and roles."""

    subject = "schema"

    label: str | None = None
    time: str | None = None
    """The column with the transaction time: a timestamp, or a number of seconds."""
    card: str | None = None
    id: str | None = None
    """The column with the transaction id, on which late labels are joined."""
    label_time: str | None = None
    """The column with the time at which a label became known."""
    time_zone: TimeZoneName = "UTC"
    """The zone of timestamps that have no offset, and of hours and days derived from a time."""
    columns: dict[str, ColumnKind] = Field(max_length=MAX_COLUMNS)

    @model_validator(mode="after")
    def _validate_roles(self) -> Self:
        kinds_by_role = {"time": TIME_KINDS, "card": ("identifier",)}
        for role, kinds in kinds_by_role.items():
            name = getattr(self, role)
            if name is not None and self.columns.get(name) not in kinds:
                raise ValueError(f"{role}: columns must list '{name}' as {' or '.join(kinds)}")
        if self.label_time and not self.time:
            raise ValueError("label_time: requires time to be set")
        seen: set[str] = set()
        for name in [*self.columns, *filter(None, [self.label, self.id, self.label_time])]:
            if normalize_name(name) in seen:
                raise ValueError(
                    f"columns: '{name}' is a duplicate (do not list label, id or label_time here)"
                )
            seen.add(normalize_name(name))
        return self

    @property
    def source_kinds(self) -> dict[str, ColumnKind]:
        """The kinds of `columns`, plus those of the `id` and `label_time` columns."""
        kinds = dict(self.columns)
        if self.id:
            kinds[self.id] = "identifier"
        if self.label_time and self.time:
            kinds[self.label_time] = kinds[self.time]
        return kinds

    @property
    def source_names(self) -> list[str]:
        """The required columns, then the optional columns that are read if a table has them."""
        optional_names = filter(None, [self.label, self.id, self.label_time])
        return [*self.columns, *optional_names, *LABEL_TIMES]

    @property
    def raw_names(self) -> list[str]:
        """The raw columns that are read instead of the text columns, if a table has them."""
        kinds = self.source_kinds
        return [RAW_COLUMN_PREFIX + name for name in kinds if kinds[name] in TEXT_KINDS]


class LabelledSchema(TableSchema):
    """A schema that names its label column. It is the base class of a task."""

    label: str


def normalize_name(name: str) -> str:
    """Return the column `name` without case, spaces and punctuation, which vary between exports."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


class ColumnResolver:
    """Looks up a table's columns by name, ignoring case, spaces and punctuation."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        """Index the column `names` of the table that error messages call `source`."""
        self._source = source
        self._names_by_key: dict[str, list[str]] = {}
        for name in names:
            self._names_by_key.setdefault(normalize_name(name), []).append(name)

    def find(self, name: str) -> str | None:
        """Return the table's name for the column `name`, or `None`. An exact match has priority.

        Raises:
            InvalidInputError: Several columns match, and none matches exactly.
        """
        matches = self._names_by_key.get(normalize_name(name), [])
        if name in matches or name in LABEL_TIMES:
            return name if name in matches else None
        if len(matches) > 1:
            raise InvalidInputError(
                f"{self._source} has several columns that could be '{name}'.", "Rename one."
            )
        return matches[0] if matches else None

    def require(self, name: str) -> str:
        """Return the table's name for the column `name`.

        Raises:
            InvalidInputError: The column is missing or ambiguous.
        """
        if (match := self.find(name)) is not None:
            return match
        available_names = [
            names[0]
            for names in self._names_by_key.values()
            if not names[0].startswith(RAW_COLUMN_PREFIX)
        ]
        cause = f"{self._source} has no column '{name}'."
        # In a file without a header, the names are a customer's values and must not be printed.
        if any(re.search(r"\d{6}|^[\d.,\s-]+$", available) for available in available_names):
            raise InvalidInputError(cause, "Its first row must name the columns.")
        listing = ", ".join(available_names[:_LISTED_COLUMN_COUNT])
        if len(available_names) > _LISTED_COLUMN_COUNT:
            listing += ", ..."
        raise InvalidInputError(cause, f"It has: {listing}. A mapping can rename one.")
