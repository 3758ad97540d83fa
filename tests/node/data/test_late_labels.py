"""Validating late labels and joining them to a table."""

import polars as pl
import pytest

from fedledger_node.data.cells import TableSource
from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.labels import attach_labels, coerce_labels
from fedledger_node.data.schema import LabelledSchema
from fedledger_registry.errors import InvalidInputError

SCHEMA = LabelledSchema(label="fraud", time="at", id="ref", columns={"at": "number"})
REPORT = {"ref": ["a"], "fraud": [1], "known_at": [50]}


def make_reports(schema=SCHEMA, **overrides):
    return coerce_labels(schema, pl.DataFrame(REPORT | overrides), TableSource("late.csv"))


@pytest.mark.parametrize("role", ["id", "time"])
def test_late_labels_require_id_and_time_columns(role):
    with pytest.raises(InvalidInputError, match="a task that sets id and time"):
        make_reports(SCHEMA.model_copy(update={role: None}))


@pytest.mark.parametrize("column", ["ref", "fraud"])
def test_label_report_with_empty_cell_is_rejected(column):
    with pytest.raises(InvalidInputError, match=f"row 1, column '{column}': an empty cell"):
        make_reports(**{column: pl.Series([None], dtype=pl.String)})


def test_late_labels_require_id_column_in_table():
    with pytest.raises(InvalidInputError, match="need the column 'ref' in the data set"):
        attach_labels(SCHEMA, pl.DataFrame({"at": [1.0]}), make_reports())


@pytest.mark.parametrize(("table_label_time", "expected"), [(40, True), (60, False), (None, True)])
def test_later_of_table_label_and_late_label_wins(table_label_time, expected):
    schema = LabelledSchema.model_validate(SCHEMA.model_dump() | {"label_time": "known_at"})
    rows = pl.DataFrame({"ref": ["a"], "at": [1], "fraud": [0], "known_at": [table_label_time]})
    assert (
        attach_labels(schema, coerce_table(schema, rows), make_reports(schema))["fraud"][0]
        is expected
    )
