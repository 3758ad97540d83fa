"""Coercing a stored table in batches of rows, with the same result as coercing it at once."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from fedledger_node.data.cells import TableSource, detect_decimal_separator
from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.labels import attach_labels, require_unique_ids
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.schema import TIME_KINDS, ColumnResolver, LabelledSchema, TableSchema

BATCH_ROWS = 1 << 19


def iter_coerced_batches(
    schema: LabelledSchema,
    table: pl.LazyFrame,
    source: TableSource,
    mapping: Mapping,
    labels: pl.DataFrame | None,
) -> Iterator[pl.DataFrame]:
    """Yield the rows of a table in order, in coerced batches of at most `BATCH_ROWS`.

    Args:
        schema: The schema to coerce to.
        table: The stored table.
        source: The origin of the table.
        mapping: The bank's number and date formats.
        labels: Late labels from `coerce_labels` to attach, or `None`.

    Raises:
        InvalidInputError: A cell is invalid, or a labelled id occurs in several rows.
    """
    parsed_columns = _parse_format_dependent_columns(schema, table, source, mapping)
    labelled_ids = pl.Series(dtype=pl.String)
    for start in range(0, table.select(pl.len()).collect().item(), BATCH_ROWS):
        batch_name = f"{source.name}, past row {start:,}" if start else source.name
        batch_source = replace(source, name=batch_name)
        batch = table.slice(start, BATCH_ROWS).collect()
        batch = batch.with_columns(column.slice(start, BATCH_ROWS) for column in parsed_columns)
        batch = coerce_table(schema, batch, batch_source, mapping)
        if labels is not None:
            batch = attach_labels(schema, batch, labels, batch_source)
            ids = batch[schema.id or ""]
            require_unique_ids(ids, ids.is_in(labelled_ids.implode()), batch_source)
            labelled_ids.append(ids.filter(ids.is_in(labels["id"].implode())))
        yield batch


def _parse_format_dependent_columns(
    schema: LabelledSchema, table: pl.LazyFrame, source: TableSource, mapping: Mapping
) -> list[pl.Series]:
    """Parse, over all rows, the number and timestamp columns that are stored as text.

    These cannot be parsed per batch, because one cell can determine the format of the column.
    """
    first_batch = table.head(BATCH_ROWS).collect()
    resolver = ColumnResolver(first_batch.columns, source.name)
    decimal = mapping.decimal or detect_decimal_separator(first_batch)
    mapping = mapping.model_copy(update={"decimal": decimal})
    parsed_columns = []
    for name, kind in schema.source_kinds.items():
        table_name = resolver.find(name)
        if not table_name or kind not in TIME_KINDS:
            continue
        dtype = first_batch[table_name].dtype
        if not (dtype.is_numeric() or dtype in (pl.Date, pl.Datetime)):
            column_schema = TableSchema(time_zone=schema.time_zone, columns={name: kind})
            column = table.select(pl.nth(first_batch.columns.index(table_name))).collect()
            parsed = coerce_table(column_schema, column, source, mapping)[name]
            parsed_columns.append(parsed.alias(table_name))
    return parsed_columns
