"""Parsing a column as numbers, labels, categories or identifiers, with errors that locate cells."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from fedledger_registry.errors import InvalidInputError

NUMBER_LIMIT = 3e38
"""The largest accepted magnitude, which is just inside the range of float32."""
THOUSANDS_LIKE_PATTERN = r"^-?[1-9]\d{0,2}\.\d\d0$"
"""Matches text such as 100.000, which may mean 100,000 and so must keep its trailing zeros."""

_NAIVE_DATETIME_PATTERN = r"^(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?$"
_MIDNIGHT_PATTERN = r"^(\d{4}-\d\d-\d\d) 00:00:00$"
_CURRENCY_PATTERN = r"\p{Sc}|\b(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL)\b"
_SIGN_BY_CURRENCY_CODE = dict.fromkeys(["USD", "CAD", "AUD", "BRL"], "$") | {
    "EUR": "€",
    "GBP": "£",
    "JPY": "¥",
    "CNY": "¥",
    "INR": "₹",
}
_NUMBER_PATTERN_TEMPLATE = (
    "^[+-]?(?:[0-9]*"
    "|[1-9][0-9]{{0,2}}(?:[{group} '\u2019][0-9]{{2,3}})*[{group} '\u2019][0-9]{{3}})"
    "(?:[{decimal}][0-9]*)?(?:[eE][+-]?[0-9]+)?$"
)
_NULL_STRINGS = ["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "-", "\\n"]
_LABEL_VALUES = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "fraud", "fraudulent"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n", "genuine", "legitimate", "legit"], False),
}


@dataclass(frozen=True)
class TableSource:
    """The file or request that a table was read from, for parsing and for error messages."""

    name: str = "The table"
    get_line_number: Callable[[int], int] | None = None
    """Maps a row index to the line of the file on which the row starts."""
    decimal: str | None = None
    """The decimal separator detected in the whole file, including columns that were not loaded."""
    assume_decimal_point: bool = False
    """Whether 1.234 is a decimal fraction unless other cells contradict that, as in JSON."""
    has_independent_rows: bool = False
    """Whether rows may differ in currency, as the payments that share a scoring request may."""

    def make_cell_error(
        self, column: pl.Series, is_invalid: pl.Series, problem: str, remedy: str = ""
    ) -> InvalidInputError:
        """Build an error that locates the first invalid cell without revealing its value.

        Args:
            column: The column as it was read.
            is_invalid: A Boolean series with at least one true element.
            problem: The predicate of the message, such as "is not a number".
            remedy: What the user can do about it.
        """
        row = is_invalid.arg_true()[0]
        location = f"line {self.get_line_number(row)}" if self.get_line_number else f"row {row + 1}"
        suffix = f" (and {int(is_invalid.sum()) - 1} more)" if is_invalid.sum() > 1 else ""
        # A shifted row can put a card number or a name in any column, so the value is redacted.
        redacted = re.sub(r"[^\W\d]", "x", re.sub(r"\d", "9", str(column[row])[:30]))
        cell = "an empty cell" if column[row] is None else f"a value of the form {redacted!r}"
        cause = f"{self.name}, {location}, column '{column.name}': {cell} {problem}{suffix}."
        return InvalidInputError(cause, remedy)


def is_scalar_column(column: pl.Series) -> bool:
    """Return whether `column` holds scalars, as opposed to lists, structs, bytes or objects."""
    return not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object))


def sample_evenly(column: pl.Series) -> pl.Series:
    """Return about 200 evenly spaced cells of `column`, or all cells of a shorter column."""
    return column.gather_every(max(1, len(column) // 200))


def normalize_nulls(column: pl.Series) -> pl.Series:
    """Return `column` as stripped text in which `NA`, `null` and similar strings are null."""
    text = column.cast(pl.String).str.normalize("NFKC").str.strip_chars()
    return text.set(text.str.to_lowercase().is_in(_NULL_STRINGS).fill_null(False), None)


def find_unparsed(text: pl.Series, parsed: pl.Series) -> pl.Series:
    """Return a Boolean series that is true where `text` has a value and `parsed` is null."""
    return text.is_not_null() & parsed.is_null()


def try_parse_numbers(column: pl.Series, decimal: str) -> tuple[pl.Series, pl.Series]:
    """Parse a text column as numbers without raising.

    Args:
        column: The text. It may have digit grouping, currency signs and accounting negatives.
        decimal: The decimal separator, "." or ",".

    Returns:
        The numbers, and a Boolean series that is true for the cells that could not be parsed.
    """
    if decimal == ".":
        numbers = column.cast(pl.Float64, strict=False)
        if numbers.null_count() == column.null_count():
            return numbers.fill_nan(None), find_unparsed(column, numbers)
    group = "," if decimal == "." else "."
    normalized = normalize_nulls(column)
    text = (
        normalized.str.replace(_CURRENCY_PATTERN, "")
        .str.replace("\u2212", "-", literal=True)
        .str.strip_chars()
        .str.replace(r"^\((.*)\)$|^(.*)-$", "-${1}${2}")
        .str.replace(r"^-\s+", "-")
    )
    digits = text.str.replace_all(f"[{group} '\u2019]", "").str.replace(",", ".", literal=True)
    pattern = _NUMBER_PATTERN_TEMPLATE.format(group=group, decimal=decimal)
    is_malformed = ~text.str.contains(pattern).fill_null(True)
    numbers = digits.cast(pl.Float64, strict=False).set(is_malformed, None)
    return numbers, find_unparsed(normalized, numbers)


def detect_decimal_separator(table: pl.DataFrame) -> str | None:
    """Return the decimal separator of the first rows of `table`, or `None` if it is ambiguous.

    A cell such as 12,5 determines the separator. A cell such as 1,250 does not.
    """
    samples = [column.head(1_000) for column in table if column.dtype == pl.String]
    if not samples:
        return None
    text = (
        pl.concat(samples).str.replace(_CURRENCY_PATTERN, "").str.strip_chars(" \u00a0()+-\u2212")
    )
    candidates = [
        decimal
        for decimal, group in (".,", ",.")
        if text.str.contains(
            rf"^(?:[\d\s']+[{decimal}](?:\d{{1,2}}|\d{{4,}})|(?:0|\d{{4,}})[{decimal}]\d+"
            rf"|\d+(?:[{group}]\d{{3}})+[{decimal}]\d+)$"
        ).any()
    ]
    return candidates[0] if len(candidates) == 1 else None


def parse_numbers(column: pl.Series, source: TableSource, decimal: str | None = None) -> pl.Series:
    """Parse a column as floats, with null for missing values.

    Args:
        column: A numeric, Boolean or text column.
        source: The origin of the column.
        decimal: The decimal separator to use if the column parses with either.

    Raises:
        InvalidInputError: A cell is not a number, is ambiguous or exceeds `NUMBER_LIMIT`.
    """
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        numbers = column if column.dtype == pl.Float32 else column.cast(pl.Float64)
    else:
        text = column.cast(pl.String)
        numbers = _parse_number_text(text, source, decimal)
        if not source.has_independent_rows:
            _require_single_currency(text, source)
    if (is_too_large := numbers.is_not_nan() & (numbers.abs() > NUMBER_LIMIT)).any():
        raise source.make_cell_error(
            column, is_too_large, "is infinite or too large", "Correct it or empty it."
        )
    return numbers.fill_nan(None) if numbers.is_nan().any() else numbers


def _require_single_currency(text: pl.Series, source: TableSource) -> None:
    """Reject amounts in several currencies, if a sample of `text` has any currency sign or code."""
    if not sample_evenly(text).str.contains(_CURRENCY_PATTERN).any():
        return
    markers = text.str.normalize("NFKC").str.extract(_CURRENCY_PATTERN, 0)
    codes = markers.set(markers.str.len_chars().fill_null(1) == 1, None)
    # A code matches its own sign, as EUR and € do, but USD and CAD differ although both use $.
    for currencies in (markers.replace(_SIGN_BY_CURRENCY_CODE), codes):
        if (present := currencies.drop_nulls()).n_unique() > 1:
            raise source.make_cell_error(
                text,
                (currencies != present[0]).fill_null(False),
                "is in another currency than an earlier row",
                "Convert the column to one currency.",
            )


def _parse_number_text(text: pl.Series, source: TableSource, decimal: str | None) -> pl.Series:
    """Parse with the expected decimal separator, and with the other if that fails or is a guess."""
    decimal = decimal or source.decimal
    numbers, is_invalid = try_parse_numbers(text, decimal or ".")
    ambiguous_pattern = "," if source.assume_decimal_point else "[.,]"
    if not is_invalid.any() and (decimal or not text.str.contains(ambiguous_pattern).any()):
        return numbers
    alternative, is_alternative_invalid = try_parse_numbers(text, "." if decimal == "," else ",")
    if is_invalid.any() and is_alternative_invalid.any():
        fewest_errors = min(is_invalid, is_alternative_invalid, key=pl.Series.sum)
        raise source.make_cell_error(
            text, fewest_errors, "is not a number", "Correct it or empty it."
        )
    if is_invalid.any():
        return alternative
    if not is_alternative_invalid.any() and (is_ambiguous := numbers != alternative).any():
        raise source.make_cell_error(
            text,
            is_ambiguous,
            "is ambiguous: its separator may be a decimal or a thousands separator",
            'Set decimal = "," or "." in a mapping.',
        )
    return numbers


def _map_distinct(column: pl.Series, transform: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Return `transform(column)`, evaluating the transform on the distinct values only."""
    distinct = column.unique().drop_nulls()
    transformed = transform(distinct)
    if transformed.equals(distinct, check_dtypes=True):
        return column
    if distinct.is_empty():
        return column.cast(transformed.dtype)
    return column.replace_strict(
        distinct, transformed, default=None, return_dtype=transformed.dtype
    )


def _normalize_text(column: pl.Series) -> pl.Series:
    """Normalize Unicode form and whitespace, and give numbers and times a canonical form."""
    if column.dtype.is_float():
        column = column.fill_nan(None)
    text = column.cast(pl.String).str.normalize("NFKC").str.replace_all(r"[\s\x00]+", " ")
    text = text.str.strip_chars()
    # A number or a time must give the same string whether the file stored it typed or as text.
    canonical = (
        text.str.replace(r"^(-?\d+\.\d*[1-9])0+$|^(-?\d+)(?:\.0+|,00?)$", "${1}${2}")
        .str.replace(_NAIVE_DATETIME_PATTERN, "${1} ${2}${3}")
        .str.replace(_MIDNIGHT_PATTERN, "${1}")
    )
    keeps_zeros = text.str.contains(THOUSANDS_LIKE_PATTERN).fill_null(False)
    return text.zip_with(keeps_zeros, canonical).replace("", None)


def is_lossless_conversion(raw: pl.Series, typed: pl.Series) -> bool:
    """Return whether `typed` is certain to parse to the same categories and ids as `raw`."""
    if raw.dtype != pl.String or typed.dtype == pl.String:
        return raw.dtype == typed.dtype
    if typed.dtype.is_integer():
        return bool(raw.str.contains(r"^(?:0|-?[1-9]\d*)$").all())
    if typed.dtype == pl.Datetime("us"):
        return bool(
            raw.str.contains(r"^\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d:[0-5]\d(?:\.\d{1,6})?)?$").all()
        )
    return typed.dtype.is_float() and typed.cast(pl.String).equals(raw)


def parse_categories(column: pl.Series) -> pl.Series:
    """Return `column` as text in lower case, with single spaces, ASCII quotes, and 12 for 12.0."""

    def normalize(distinct: pl.Series) -> pl.Series:
        text = _normalize_text(distinct).str.to_lowercase().str.strip_chars_end(".")
        return text.str.replace_many(list("\u2018\u2019\u201c\u201d\u2013\u2014"), list("''\"\"--"))

    return _map_distinct(column if column.dtype.is_numeric() else column.cast(pl.String), normalize)


def parse_identifiers(column: pl.Series, source: TableSource) -> pl.Series:
    """Return `column` as case-sensitive text, with the digit grouping of card numbers removed.

    Raises:
        InvalidInputError: A value lost digits by being stored as a float.
    """
    if column.dtype.is_float():
        exact_limit = 2**24 if column.dtype == pl.Float32 else 2**53
        is_rounded = column.fill_nan(None).abs() > exact_limit
    else:
        column = column.cast(pl.String)
        if column.str.contains("^[0-9A-Za-z_]+$").all():
            return column
        is_rounded = column.str.contains(r"^\d[.,]\d+[eE]\+?\d\d$")
    if is_rounded.any():
        raise source.make_cell_error(
            column, is_rounded, "has lost digits to rounding", "Export the column as text."
        )

    def normalize(distinct: pl.Series) -> pl.Series:
        text = _normalize_text(distinct)
        # Digits are grouped as printed on a card, or in thousands. The latter needs at least five
        # groups, because four could be an IP address.
        pattern = r"^(?:\d{4}(?:[ -]\d{3,6}){2,4}|\d{1,3}(?:[ ,.]\d{3}){4,})$"
        is_grouped = text.str.contains(pattern).fill_null(False)
        return text.str.replace_all("[ ,.-]", "").zip_with(is_grouped, text)

    return _map_distinct(column, normalize)


def parse_labels(column: pl.Series, source: TableSource) -> pl.Series:
    """Return `column` as Booleans: true for fraud, false for legitimate and null for unknown.

    Raises:
        InvalidInputError: A cell is not a recognized label.
    """
    if column.dtype in (pl.Boolean, pl.Null):
        return column.cast(pl.Boolean)
    distinct = column.unique()
    text = normalize_nulls(parse_categories(distinct))
    labels = text.replace_strict(_LABEL_VALUES, default=None, return_dtype=pl.Boolean)

    def expand_to_rows(is_selected: pl.Series) -> pl.Series:
        return column.is_in(distinct.filter(is_selected).implode()).fill_null(False)

    if (is_invalid := find_unparsed(text, labels)).any():
        raise source.make_cell_error(
            column,
            expand_to_rows(is_invalid),
            "is not a binary label",
            "Use 1 and 0, yes and no, or true and false; a mapping's values can translate others.",
        )
    return expand_to_rows(labels).set(~expand_to_rows(labels.is_not_null()), None)
