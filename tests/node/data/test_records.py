"""The fast path of `RecordReader` matches the table reader, or falls back to it."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger_node.data.coercion import coerce_records
from fedledger_node.data.columns import to_numbers
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.records import FAST_PATH_ERRORS, RecordReader
from fedledger_node.data.schema import TableSchema
from fedledger_node.data.times import get_utc_offset, to_local_seconds, to_utc_seconds
from fedledger_registry.errors import InvalidInputError

COLUMN_KINDS = {"at": "timestamp", "pan": "identifier", "amount": "number", "shop": "category"}
SCHEMA = TableSchema(
    label="fraud", time="at", id="ref", time_zone="Europe/Berlin", columns=COLUMN_KINDS
)
RECORD = {"at": "2026-03-01 10:00:00", "pan": 4000123412341234, "amount": 1.234, "shop": "Fuel"}
MAPPINGS = [
    Mapping(),
    Mapping(decimal=",", time_zone="America/New_York"),
    Mapping(columns={"amount": {"scale": 0.01}, "shop": {"values": {"Fuel": "Gas", "7": "x"}}}),
    Mapping(columns={"at": {"date_format": "%Y-%m-%d %H:%M:%S"}, "pan": "PAN"}),
    Mapping(columns={"at": {"date_format": "%s"}}),
]
READERS = [RecordReader(SCHEMA, mapping) for mapping in MAPPINGS]
DAYLIGHT_SAVING_TRANSITIONS = [
    datetime(2026, 3, 29, 2, 30),
    datetime(2026, 10, 25, 2, 30),
    datetime(2026, 3, 8, 2, 30),
]

strings = st.text("aZ 0147.,-_É", max_size=6) | st.sampled_from(
    ["4000-1234-1234-1234", "12.00", "NA"]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | strings
datetimes = st.datetimes(datetime(1890, 1, 1), datetime(2110, 1, 1)) | st.sampled_from(
    DAYLIGHT_SAVING_TRANSITIONS
)
iso_timestamps = st.builds(
    lambda value, separator, precision, offset: value.isoformat(separator, precision) + offset,
    datetimes,
    st.sampled_from(" T"),
    st.sampled_from(["seconds", "milliseconds", "microseconds", "minutes"]),
    st.sampled_from(["", "", "Z", "-03:30"]),
)
strategy_by_column = {
    "at": iso_timestamps | datetimes.map(lambda value: str(value.date())) | st.integers(0, 2**33),
    "amount": scalars | st.decimals(-1e4, 1e4, places=3).map(str),
    **dict.fromkeys(["pan", "shop", "ref"], scalars),
    "fraud": st.sampled_from([0, 1, True, None, "yes", 1.0, 2]),
}
records = st.one_of(
    st.builds(lambda value, name=name: RECORD | {name: value}, strategy)
    for name, strategy in strategy_by_column.items()
)


@settings(max_examples=500)
@given(st.sampled_from(range(len(MAPPINGS))), st.lists(records, min_size=1, max_size=2))
def test_fast_path_matches_table_reader(mapping_index, batch):
    try:
        actual = READERS[mapping_index].read_fast(batch)
    except FAST_PATH_ERRORS:
        return
    expected = {
        column.name: column.to_list() if column.dtype == pl.String else to_numbers(column).tolist()
        for column in coerce_records(SCHEMA, batch, MAPPINGS[mapping_index])
    }
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("reader", READERS[:4])
def test_typical_record_takes_fast_path(reader):
    assert reader.read_fast([RECORD | {"ignored": [{}]}])["pan"] == ["4000123412341234"]


def test_records_accept_same_formats_as_files():
    reformatted = {
        "AT": "1 Mar 2026 10:00",
        "Pan": "4000 1234 1234 1234",
        "Amount": 1.234,
        "shop": " FUEL.",
    }
    assert READERS[0].read([reformatted]) == READERS[0].read([RECORD])
    assert READERS[0].read([RECORD | {"amount": "1.234,50 EUR"}])["amount"] == [1234.5]


def test_decimal_comma_in_another_field_does_not_change_json_number():
    assert READERS[0].read([RECORD | {"shop": "12,5"}])["amount"] == [1.234]


@pytest.mark.parametrize(
    "invalid_record, message",
    [
        (RECORD | {"amount": "4000123412341234x"}, "row 2, column 'amount'.*not a number"),
        (RECORD | {"at": None}, "without a time"),
        (RECORD | {"at": "2026-03-29 02:30:00"}, "not a time in Europe/Berlin"),
        (RECORD | {"shop": ["a"]}, "must be a string, a number"),
        (RECORD | {"amount": 10**400}, "too large"),
        ({"at": RECORD["at"]}, "Transaction 2 has no column 'pan'"),
    ],
)
def test_invalid_record_error_gives_cause_without_values(invalid_record, message):
    with pytest.raises(InvalidInputError, match=message) as raised:
        READERS[0].read([RECORD, invalid_record])
    assert "4000" not in str(raised.value)


def test_scalar_time_conversion_matches_array_conversion_across_daylight_saving_transition():
    zone = "Europe/Berlin"
    utc_seconds = datetime(2026, 10, 24, tzinfo=UTC).timestamp() + 599.0 * np.arange(400)
    local_seconds = to_local_seconds(utc_seconds, zone)
    assert [time + get_utc_offset(zone, time) for time in utc_seconds] == local_seconds.tolist()
    round_tripped = np.array([to_utc_seconds(zone, time) for time in local_seconds])
    assert np.count_nonzero(round_tripped != utc_seconds) == 6  # One local hour is ambiguous.
    assert set(utc_seconds - round_tripped) == {0, 3600}
