"""Finding the rows of a table that repeat a transaction, as the retries of a payment do."""

from typing import NamedTuple

import numpy as np
import polars as pl

from fedledger_node.data.cells import TableSource, is_scalar_column, parse_identifiers
from fedledger_node.data.schema import ColumnResolver, TableSchema
from fedledger_node.features.frame import StepFrame
from fedledger_node.statistics.arrays import Int64Array


class Repeats(NamedTuple):
    """The distinct transactions of a table that has repeats."""

    kept_rows: Int64Array
    """The index of each transaction's first row, in ascending order."""
    kept_indices: Int64Array
    """For each row of the table, the index of its transaction in `kept_rows`."""


def find_repeats(schema: TableSchema, table: pl.DataFrame, frame: StepFrame) -> Repeats | None:
    """Find the rows that have the id and the values of an earlier row.

    Args:
        schema: Names the id column. Rows without an id are never repeats.
        table: The table, which need not be coerced.
        frame: The same rows, coerced.

    Returns:
        The distinct transactions, or None if no row is a repeat.
    """
    id_name = schema.id and ColumnResolver(table.columns, "The table").find(schema.id)
    if not id_name or not is_scalar_column(table[id_name]):
        return None
    # Ids are slow to parse, so only those of rows with equal values are compared.
    fingerprints = np.sort(frame.fingerprints)
    repeated_fingerprints = fingerprints[1:][fingerprints[1:] == fingerprints[:-1]]
    if not len(repeated_fingerprints):
        return None
    rows = np.flatnonzero(np.isin(frame.fingerprints, repeated_fingerprints))
    ids = parse_identifiers(table[id_name].gather(rows), TableSource())
    candidates = (
        pl.DataFrame({"row": rows, "id": ids, "fingerprint": frame.fingerprints[rows]})
        .drop_nulls()
        .with_columns(first_row=pl.col("row").min().over("id", "fingerprint"))
    )
    first_rows = np.arange(table.height)
    first_rows[candidates["row"].to_numpy()] = candidates["first_row"].to_numpy()
    repeats = Repeats(*np.unique(first_rows, return_inverse=True))
    return repeats if len(repeats.kept_rows) < table.height else None
