"""Profiling a table's columns, and deciding which of them should not be features."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from fedledger_node.data import cells
from fedledger_node.data.cells import TableSource
from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.reading import infer_column_kind
from fedledger_node.data.schema import ColumnKind, ColumnResolver, TableSchema, normalize_name
from fedledger_registry.errors import InvalidInputError

_MAX_CATEGORY_COUNT = 100
_SAMPLE_ROW_COUNT = 200_000
_MIN_CARDS_PER_VALUE = 5

_AMOUNT_KEYWORDS = {"amount", "amt", "price", "betrag", "montant", "importe"}
_AMOUNT_NAMES = ("value", "total", "txamount", "transactionamount", "transactionamt")
_ID_KEYWORDS = {"id", "uuid", "guid", "index", "unnamed"}
_DERIVED_KEYWORDS = {
    "domain",
    "count",
    "match",
    "distance",
    "score",
    "risk",
    "age",
    "is",
    "has",
    "type",
}
"""Keywords of columns that are derived from personal data but hold none, as in `email_domain`."""
_PERSONAL_KEYWORDS = {
    "birth date": "dob birth birthday birthdate dateofbirth",
    "card or account number": "pan iban ccnum cardnumber cardno accountnumber cvv",
    "name": "surname firstname lastname fullname cardholder",
    "contact detail": "email phone telephone",
    "government number": "ssn passport",
    "address": "street address zip zipcode postcode postal",
    "position": "lat latitude lon lng longitude",
    "IP address": "ip",
}
_PERSONAL_NAME_PATTERNS = {
    "name": r"(customer|client|holder|given|family|middle)?name|first|last",
    "address": r"(billing|shipping|home|customer)?(city|town)",
    "position": r".*long",
}
_PERSONAL_VALUE_PATTERNS = {
    "contact detail": r"^[^@\s]+@[^@\s]+\.\w+$",
    "IP address": r"^\d{1,3}(\.\d{1,3}){3}$",
    "card or account number": r"^(?:\d[ -]?){14,19}$|^[a-zA-Z]{2}\d\d(?: ?\w){11,30}$",
}


@dataclass(frozen=True)
class ColumnProfile:
    """The summary of one column. The field names are keys of `data inspect --json`."""

    name: str
    kind: ColumnKind
    missing: int
    """The number of null cells."""
    distinct: int
    """The number of distinct non-null values."""
    personal: str | None
    """The type of personal data that the column's name or values suggest."""
    objection: str | None
    """The reason why the column should not be a feature."""
    fraud_rates: list[tuple[str, int, float]]
    """For a usable category column: each value, its labelled row count and its fraud rate."""


@dataclass(frozen=True)
class TableProfile:
    """The summary of a table. The field names are keys of `data inspect --json`."""

    rows: int
    frauds: int
    unlabelled: int
    label: str
    time: str | None
    card: str | None
    columns: list[ColumnProfile]


def tokenize_name(name: str) -> set[str]:
    """Return the lower-case tokens of a column `name` in snake_case, camelCase or with spaces."""
    return {token.lower() for token in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def find_amount_column(names: Iterable[str]) -> str | None:
    """Return the one of `names` that most likely holds the transaction amount, or `None`."""
    candidates = (
        name
        for name in names
        if tokenize_name(name) & _AMOUNT_KEYWORDS or normalize_name(name) in _AMOUNT_NAMES
    )
    return min(
        candidates,
        key=lambda name: (normalize_name(name) not in ("amount", "amt"), len(name)),
        default=None,
    )


def detect_personal_data(name: str, column: pl.Series | None = None) -> str | None:
    """Return the type of personal data that `name` or the first values of `column` suggest."""
    tokens = tokenize_name(name)
    if not tokens & _DERIVED_KEYWORDS:
        for data_type, keywords in _PERSONAL_KEYWORDS.items():
            if (tokens | {normalize_name(name)}) & set(keywords.split()):
                return data_type
        for data_type, pattern in _PERSONAL_NAME_PATTERNS.items():
            if re.fullmatch(pattern, normalize_name(name)):
                return data_type
    if column is not None and (column.dtype == pl.String or column.dtype.is_integer()):
        sample = column.drop_nulls().head(200).cast(pl.String)
        for data_type, pattern in _PERSONAL_VALUE_PATTERNS.items():
            if sample.str.contains(pattern).sum() > len(sample) / 2:
                return data_type
    return None


def profile_table(
    table: pl.DataFrame, label: str, time: str | None = None, card: str | None = None
) -> TableProfile:
    """Profile every column of a table except the label.

    Args:
        table: The table as it was read.
        label: The name of the label column. Case, spaces and punctuation are ignored in names.
        time: The name of the time column, if there is one.
        card: The name of the card column, if there is one.

    Returns:
        The profile, with the table's exact column names.

    Raises:
        InvalidInputError: A named column is missing, has an invalid cell or has two roles.
    """
    resolver = ColumnResolver(table.columns, "The table")
    label = resolver.require(label)
    time = resolver.require(time) if time else None
    card = resolver.require(card) if card else None
    role_names = [name for name in (time, card) if name]
    if len({label, *role_names}) <= len(role_names):
        raise InvalidInputError("The label, the time and the card must be different columns.")
    labels = cells.parse_labels(table[label], TableSource())
    kinds = {name: _infer_kind(table[name], time, card) for name in table.columns if name != label}
    roles = TableSchema(time=time, card=card, columns={name: kinds[name] for name in role_names})
    profiler = _ColumnProfiler(roles, coerce_table(roles, table), labels)
    return TableProfile(
        rows=table.height,
        frauds=int(labels.sum()),
        unlabelled=labels.null_count(),
        label=label,
        time=time,
        card=card,
        columns=[profiler.build_profile(table[name], kind) for name, kind in kinds.items()],
    )


def _infer_kind(column: pl.Series, time: str | None, card: str | None) -> ColumnKind:
    if column.name == card:
        return "identifier"
    kind = infer_column_kind(column)
    if column.name == time:
        # A numeric "date" may be a spreadsheet's serial day. As a timestamp, it fails to parse and
        # the user is asked for a format.
        return "number" if kind == "number" and "date" not in normalize_name(time) else "timestamp"
    has_leading_zeros = (
        column.dtype == pl.String and column.head(1_000).str.contains(r"^0\d+$").any()
    )
    is_code = has_leading_zeros or "mcc" in tokenize_name(column.name)
    return "category" if kind == "number" and is_code else kind


class _ColumnProfiler:
    """Profiles columns in relation to a table's label, time and card columns."""

    def __init__(self, roles: TableSchema, role_columns: pl.DataFrame, labels: pl.Series) -> None:
        self._roles = roles
        self._sample_stride = len(labels) // _SAMPLE_ROW_COUNT + 1
        names = {"time": roles.time, "card": roles.card}
        self._context = pl.DataFrame(
            {"label": labels} | {role: role_columns[name] for role, name in names.items() if name}
        )

    def build_profile(self, column: pl.Series, kind: ColumnKind) -> ColumnProfile:
        """Return the profile of `column`, parsed as `kind`."""
        name = column.name
        if not cells.is_scalar_column(column):
            return ColumnProfile(name, kind, column.null_count(), 0, None, "is not scalar", [])
        personal_type = detect_personal_data(name, column)
        reason: str | None
        if name == self._roles.time:
            reason = "is the time"
        elif name == self._roles.card:
            reason = "identifies the card"
        elif personal_type:
            reason = f"looks like personal data ({personal_type})"
        elif tokenize_name(name) & _ID_KEYWORDS:
            reason = "is an identifier or a row number"
        elif kind == "timestamp":
            reason = "is a point in time"
        else:
            if kind == "category":
                column = cells.parse_categories(column)
            else:
                column = cells.parse_numbers(column, TableSource())
            reason = self._find_exclusion_reason(column, kind)
        rates = self._compute_fraud_rates(column) if kind == "category" and not reason else []
        distinct_count = column.drop_nulls().n_unique()
        return ColumnProfile(
            name, kind, column.null_count(), distinct_count, personal_type, reason, rates
        )

    def _find_exclusion_reason(self, column: pl.Series, kind: ColumnKind) -> str | None:
        if column.n_unique() <= 1:
            return "is empty" if column.null_count() else "has one value only"
        table = self._context.with_columns(value=column)
        sample = table.gather_every(self._sample_stride)
        distinct_count = sample["value"].n_unique()
        is_amount = tokenize_name(column.name) & _AMOUNT_KEYWORDS
        if kind == "number" and not is_amount and _is_increasing(sample, distinct_count):
            return "increases with the time or the row number"
        # pandas saves its index as a first column without a header, which is named `column_1`.
        may_be_index = column.name == "column_1" and distinct_count > sample.height / 10
        if may_be_index and (kind != "number" or (column % 1 == 0).all()):
            return "is an identifier or a row number"
        if self._is_label_leak(table, kind, distinct_count):
            return "leaks the label"
        if "card" in sample.columns and _is_quasi_identifier(sample, kind, distinct_count):
            return "nearly identifies a card holder"
        category_limit = min(_MAX_CATEGORY_COUNT, max(10, sample.height / 2))
        if kind == "category" and distinct_count > category_limit:
            return "has too many distinct values, as names and identifiers do"
        return None

    def _is_label_leak(self, table: pl.DataFrame, kind: ColumnKind, distinct_count: int) -> bool:
        """Return whether the column alone finds 98% of frauds with at most 0.2% false positives."""
        positives = table.filter("label")["value"]
        negatives = table.gather_every(self._sample_stride).filter(~pl.col("label"))["value"]
        if min(len(positives), len(negatives)) < 5:
            return False
        max_false_negatives = 0.02 * len(positives)
        max_false_positives = 0.002 * len(negatives)
        for predict_fraud in (pl.Series.is_null, pl.Series.is_not_null):
            if (~predict_fraud(positives)).sum() <= max_false_negatives and (
                predict_fraud(negatives).sum() <= max_false_positives
            ):
                return True
        if positives.null_count() > max_false_negatives:
            return False
        if kind == "category":
            fraud_values = positives.drop_nulls().unique()
            return (
                distinct_count <= min(_MAX_CATEGORY_COUNT, len(table) / 10)
                and negatives.is_in(fraud_values.implode()).sum() <= max_false_positives
            )
        low = positives.quantile(0.01, "lower")
        high = positives.quantile(0.99, "higher")
        if low is None or high is None:
            return False
        return min((negatives >= low).sum(), (negatives <= high).sum()) <= max_false_positives

    def _compute_fraud_rates(self, column: pl.Series) -> list[tuple[str, int, float]]:
        table = self._context.with_columns(value=column).drop_nulls(["value", "label"])
        rates = table.group_by("value").agg(pl.len(), pl.col("label").mean())
        return rates.sort("label", "value", descending=[True, False]).rows()


def _is_increasing(sample: pl.DataFrame, distinct_count: int) -> bool:
    """Return whether the values almost never decrease, in row order or in time order."""
    if distinct_count < 20 or sample["value"].null_count():
        return False
    orderings = [sample, sample.sort("time", "value")] if "time" in sample.columns else [sample]
    differences = [ordering["value"].diff() for ordering in orderings]
    return any((delta < 0).sum() <= int((delta > 0).sum()) / 50 for delta in differences)


def _is_quasi_identifier(sample: pl.DataFrame, kind: ColumnKind, distinct_count: int) -> bool:
    """Return whether the value is constant per card, and is shared by few other cards."""
    card_count = sample["card"].n_unique()
    has_cardinality_of_cards = _MIN_CARDS_PER_VALUE * 2 <= distinct_count <= 2 * card_count
    if not has_cardinality_of_cards or sample.height < 2 * card_count:
        return False
    pairs = sample.select("card", "value").unique()
    cards_per_value = pairs["value"].unique_counts()
    rare_counts = cards_per_value.filter(cards_per_value < _MIN_CARDS_PER_VALUE)
    # A rare number shares a bin with its neighbours, but a rare category keeps its own code.
    is_exposed = rare_counts.sum() > pairs.height / 4 or (
        kind == "category" and len(rare_counts) > distinct_count / 20
    )
    return pairs.height <= 1.2 * card_count and is_exposed
