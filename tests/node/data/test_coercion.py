"""Edge cases of coercing tables and JSON records to a schema."""

import math
from datetime import UTC, date, datetime

import polars as pl
import pytest

from fedledger_node.data.coercion import apply_mapping, coerce_records, coerce_table
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.records import RecordReader
from fedledger_node.data.schema import TableSchema
from fedledger_node.data.splits import select_latest_rows
from fedledger_registry.errors import InvalidInputError

AMOUNT_SCHEMA = TableSchema(columns={"amount": "number"})


def make_mapping(**columns):
    return Mapping.model_validate({"columns": columns})


def parse_value(kind, value, zone="UTC", **source):
    schema = TableSchema(columns={"x": kind}, time_zone=zone)
    return RecordReader(schema, make_mapping(x=source)).read([{"x": value}])["x"][0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"paid_at": [[1, 2]]}, "cells must be scalars"),
        ({"paid_at": [b"\x01"]}, "cells must be scalars"),
        ({"paid_at": [1.7e12]}, "too large for a time in seconds.*scale = 0.001"),
        ({"Paid At": [1], "PAID_AT": [2]}, "several columns that could be 'paid_at'"),
    ],
)
def test_invalid_time_column_is_rejected(columns, message):
    with pytest.raises(InvalidInputError, match=message):
        coerce_table(
            TableSchema(time="paid_at", columns={"paid_at": "number"}), pl.DataFrame(columns)
        )


def test_date_is_midnight_in_schema_time_zone():
    schema = TableSchema(columns={"at": "timestamp"}, time_zone="Europe/Paris")
    table = coerce_table(schema, pl.DataFrame({"at": [date(2024, 1, 2)]}))
    assert table["at"][0] == datetime(2024, 1, 1, 23, tzinfo=UTC)


def test_all_null_float_category_becomes_null_text():
    table = pl.DataFrame({"shop": pl.Series([None, None], dtype=pl.Float64)})
    shop = coerce_table(TableSchema(columns={"shop": "category"}), table)["shop"]
    assert (shop.dtype, shop.to_list()) == (pl.String, [None, None])


def test_mapping_skips_missing_column():
    table = apply_mapping(
        pl.DataFrame({"Betrag": [5]}), make_mapping(fraud="Betrug", amount="Betrag")
    )
    assert table.to_dicts() == [{"amount": 5}]


def test_float_date_is_parsed_with_date_format():
    table = apply_mapping(
        pl.DataFrame({"at": [20240131.0]}), make_mapping(at={"date_format": "%Y%m%d"})
    )
    assert table["at"][0] == datetime(2024, 1, 31)


def test_mapping_columns_must_be_toml_table():
    with pytest.raises(InvalidInputError, match=r"columns: .*dictionary"):
        Mapping.from_toml('columns = ["amount"]')


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "holds no transaction"),
        ([{"Betrag": 1}, {"amount": 2}], "Transaction 2 has no column 'Betrag'"),
    ],
)
def test_empty_or_inconsistent_records_are_rejected(records, message):
    with pytest.raises(InvalidInputError, match=message):
        coerce_records(AMOUNT_SCHEMA, records, make_mapping(amount="Betrag"))


def test_one_record_key_can_map_to_two_columns():
    schema = TableSchema(columns={"amount": "number", "cents": "number"})
    mapping = make_mapping(amount={"column": "sum", "scale": 0.5}, cents="sum")
    assert RecordReader(schema, mapping).read([{"sum": 8}]) == {"amount": [4], "cents": [8]}


def test_mapping_values_translate_string_to_number():
    assert parse_value("number", "free", values={"free": "0"}) == 0


def test_number_above_float32_range_is_rejected():
    with pytest.raises(InvalidInputError, match="infinite or too large"):
        parse_value("number", 1e39)


def test_null_timestamp_in_record_is_nan():
    assert math.isnan(parse_value("timestamp", None))


@pytest.mark.parametrize(
    ("text", "date_parts"), [("1.2.2024", (2024, 2, 1)), ("31.12.1899", (1899, 12, 31))]
)
def test_unpadded_or_pre_1900_date_is_parsed_with_date_format(text, date_parts):
    expected = datetime(*date_parts, tzinfo=UTC).timestamp()
    assert parse_value("timestamp", text, date_format="%d.%m.%Y") == expected


def test_time_is_parsed_one_day_after_unaligned_dst_transition():
    # Newfoundland changed its clocks at one minute past midnight, 03:31 UTC.
    expected = datetime(2010, 3, 15, 6, 5, tzinfo=UTC).timestamp()
    assert parse_value("timestamp", "2010-03-15 03:35:00", "America/St_Johns") == expected


@pytest.mark.parametrize("fraction", [0, 1, -0.1, 30, math.nan])
def test_holdout_fraction_must_be_between_zero_and_one(fraction):
    with pytest.raises(InvalidInputError, match="between 0 and 1"):
        select_latest_rows(AMOUNT_SCHEMA, pl.DataFrame({"amount": [1, 2]}), fraction)


def test_two_digit_year_is_rejected():
    with pytest.raises(InvalidInputError, match="four-digit year"):
        parse_value("timestamp", "31/01/24")
