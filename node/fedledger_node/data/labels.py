"""Late labels, which are reported after their transactions and joined on the transaction id."""

import polars as pl

from fedledger_node.data.cells import TableSource
from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.columns import to_numbers
from fedledger_node.data.schema import (
    FRAUD_SINCE,
    FRAUD_UNTIL,
    LABEL_KNOWN,
    ColumnResolver,
    LabelledSchema,
    TableSchema,
)
from fedledger_registry.errors import InvalidInputError

DEFAULT_LABEL_TIME = "known_at"
"""The name of a label file's time column, unless the task sets `label_time`."""

_EARLIEST_TIME = -1e30
_DEFAULT_SOURCE = TableSource("The data set")


def coerce_labels(
    schema: LabelledSchema, labels: pl.DataFrame, source: TableSource
) -> pl.DataFrame:
    """Coerce the table of a label file to the columns `id`, `label` and `known` (in seconds).

    Raises:
        InvalidInputError: `schema` has no `id` or `time`, or a cell is empty or invalid.
    """
    if not (schema.id and schema.time):
        raise InvalidInputError("Late labels need a task that sets id and time.")
    time_name = schema.label_time or DEFAULT_LABEL_TIME
    file_schema = TableSchema(
        label=schema.label,
        time=time_name,
        time_zone=schema.time_zone,
        columns={schema.id: "identifier", time_name: schema.columns[schema.time]},
    )
    ColumnResolver(labels.columns, source.name).require(schema.label)
    table = coerce_table(file_schema, labels, source)
    for column in (table[schema.id], table[schema.label]):
        if column.null_count():
            raise source.make_cell_error(column, column.is_null(), "is not allowed", "Fill it in.")
    known_at = pl.Series(to_numbers(table[time_name]), dtype=pl.Float64)
    return pl.DataFrame({"id": table[schema.id], "label": table[schema.label], "known": known_at})


def require_unique_ids(ids: pl.Series, is_duplicate: pl.Series, source: TableSource) -> None:
    """Raise `InvalidInputError` for the first of `ids` at which `is_duplicate` is true."""
    if is_duplicate.any():
        raise source.make_cell_error(
            ids, is_duplicate, "names several rows", "Make the ids unique."
        )


def attach_labels(
    schema: LabelledSchema,
    table: pl.DataFrame,
    labels: pl.DataFrame,
    source: TableSource = _DEFAULT_SOURCE,
) -> pl.DataFrame:
    """Join late labels to a table.

    Args:
        schema: The schema of `table`.
        table: A coerced table.
        labels: All label reports so far, from `coerce_labels`.
        source: The origin of `table`.

    Returns:
        `table` with each row's latest label, and with the `LABEL_TIMES` columns.

    Raises:
        InvalidInputError: `table` has no id column, or a labelled id occurs in several rows.
    """
    if schema.id is None or schema.id not in table.columns:
        raise InvalidInputError(f"Late labels need the column '{schema.id}' in the data set.")
    ids = table[schema.id]
    require_unique_ids(ids, ids.is_duplicated() & ids.is_in(labels["id"].implode()), source)
    if schema.label in table.columns:
        # The table's own labels count as reports. Without a time, they precede all late labels.
        known = pl.lit(_EARLIEST_TIME)
        if schema.label_time and schema.label_time in table.columns:
            known = pl.lit(pl.Series(to_numbers(table[schema.label_time]))).fill_nan(_EARLIEST_TIME)
        table_labels = table.select(id=schema.id, label=schema.label, known=known.cast(pl.Float64))
        labels = pl.concat([table_labels.drop_nulls().join(labels, "id", how="semi"), labels])

    is_fraud = pl.col("label")
    known_at = pl.col("known")
    fraud_since = known_at.filter(is_fraud).min()
    # Of two reports with the same time, the fraud report is sorted last and so takes precedence.
    reports = (
        labels.sort("known", "label")
        .group_by("id")
        .agg(
            is_fraud.last(),
            known_at.last().alias(LABEL_KNOWN),
            fraud_since.alias(FRAUD_SINCE),
            known_at.filter(~is_fraud & (known_at > fraud_since)).min().alias(FRAUD_UNTIL),
        )
    )
    joined = ids.to_frame("id").join(reports, "id", how="left", maintain_order="left")
    latest_labels = joined["label"]
    if schema.label in table.columns:
        latest_labels = latest_labels.fill_null(table[schema.label])
    return table.with_columns(latest_labels.alias(schema.label), *joined.drop("id", "label"))
