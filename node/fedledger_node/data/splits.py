"""Splitting rows by time, and partitioning them among simulated banks."""

import numpy as np
import polars as pl

from fedledger_node.data.cells import TableSource, parse_identifiers
from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.columns import compute_fingerprints, to_column, to_numbers
from fedledger_node.data.schema import ColumnResolver, TableSchema
from fedledger_node.statistics.arrays import BoolArray
from fedledger_registry.errors import InvalidInputError


def select_latest_rows(
    schema: TableSchema, table: pl.DataFrame, fraction: float = 0.3
) -> BoolArray:
    """Select the latest rows of a table. Rows with the same time are never separated.

    Args:
        schema: Names the time column. Without one, the last rows by position are selected.
        table: The rows.
        fraction: The fraction of the rows to select.

    Returns:
        A Boolean array that is true for the selected rows.

    Raises:
        InvalidInputError: `fraction` is not strictly between 0 and 1.
    """
    if not 0 < fraction < 1:
        raise InvalidInputError(f"The holdout fraction must be between 0 and 1, not {fraction}.")
    first_index = min(round(table.height * (1 - fraction)), table.height - 1)
    if not schema.time or not table.height:
        return np.arange(table.height) >= first_index
    kinds = {schema.time: schema.columns[schema.time]}
    time_schema = TableSchema(time=schema.time, time_zone=schema.time_zone, columns=kinds)
    times = to_numbers(coerce_table(time_schema, table)[schema.time])
    return np.asarray(times >= np.partition(times, first_index)[first_index])


def split_by_time(
    schema: TableSchema, table: pl.DataFrame, fraction: float = 0.3
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the earlier rows of `table` and its latest `fraction`, each in the table's order."""
    is_latest = select_latest_rows(schema, table, fraction)
    return table.filter(~is_latest), table.filter(is_latest)


def partition_table(
    table: pl.DataFrame, bank_count: int, by: str | None = None
) -> list[pl.DataFrame]:
    """Partition `table` into `bank_count` tables: round-robin, or by a hash of the column `by`."""
    bank_indices = np.arange(table.height) % bank_count
    if by is not None:
        column = table[ColumnResolver(table.columns, "The table").require(by)]
        keys = to_column(parse_identifiers(column, TableSource()))
        bank_indices = (compute_fingerprints([keys], table.height) % bank_count).astype(np.int64)
    return [table.filter(bank_indices == index) for index in range(bank_count)]
