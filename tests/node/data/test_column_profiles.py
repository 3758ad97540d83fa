"""Profiling single columns."""

import polars as pl
import pytest

from fedledger_node.data.profile import profile_table
from fedledger_registry.errors import InvalidInputError

LABELS = [0, 0, 0, 1]


def profile_column(values):
    return profile_table(pl.DataFrame({"fraud": LABELS, "x": values}), "fraud").columns[0]


@pytest.mark.parametrize(
    ("values", "objection"),
    [
        ([[1], [2], [3], [4]], "is not scalar"),
        ([f"2024-01-0{day}" for day in range(1, 5)], "is a point in time"),
        ([7] * 4, "has one value only"),
        (pl.Series([None] * 4, dtype=pl.Float64), "is empty"),
    ],
)
def test_unusable_column_has_exclusion_reason(values, objection):
    assert profile_column(values).objection == objection


def test_flag_matching_single_fraud_is_not_label_leak():
    column = profile_column([False, False, False, True])
    assert (column.kind, column.objection) == ("category", None)
    assert column.fraud_rates == [("true", 1, 1), ("false", 3, 0)]


@pytest.mark.parametrize("roles", [{"time": "FRAUD"}, {"time": "x", "card": "x"}])
def test_one_column_cannot_have_two_roles(roles):
    with pytest.raises(InvalidInputError, match="must be different columns"):
        profile_table(pl.DataFrame({"fraud": LABELS, "x": LABELS}), "fraud", **roles)
