"""A text value parses identically from a snapshot, a file to score and a scoring request."""

from datetime import date, datetime

import polars as pl
import pytest

from fedledger_node.data.cells import TableSource, parse_identifiers
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.profile import find_amount_column
from fedledger_node.data.reading import read_table
from fedledger_node.data.records import RecordReader
from fedledger_node.data.schema import LabelledSchema
from fedledger_node.storage.snapshots import SnapshotStore

MANY_DECIMALS = [f"{number}.{number % 9 + 1}0" for number in range(110)]
COLUMNS = {
    "thousands": ["1,000", "25,000", "1,250,000"],
    "round thousands": ["100", "100.000", "1.000.000"],
    "money": ["$5.50", "$10.00", "(3.25)"],
    "decimal commas": ["0,50", "12,25", "7,00"],
    "fractions": ["1.50", "2.25", "0.0000001"],
    "many fractions": MANY_DECIMALS,
    "many fractions and a round one": [*MANY_DECIMALS, "100.000"],
    "with a null string": ["1.5", "n/a", "2.75"],
    "days": ["2026-01-31", "2026-02-01", "2026-03-15"],
    "days first": ["31.01.2026", "01.02.2026", "15.03.2026"],
    "named months": ["31 Jan 2026", "1 Feb 2026", "15 Mar 2026"],
    "times": ["2026-01-31T09:00:00", "2026-01-31T00:00:00", "2026-01-31T10:00:00.250"],
    "zoned times": ["2026-01-31T09:00:00+01:00", "2026-01-31T09:00:00Z"],
}


def make_schema(kind):
    return LabelledSchema(label="fraud", columns={"band": kind})


def parse_via_snapshot(directory, files, schema, mapping=None):
    store = SnapshotStore(directory / "snapshots")
    return store.load_table(store.add(files, mapping).digest, schema)["band"].to_list()


def parse_via_requests(cells, schema, mapping=None):
    reader = RecordReader(schema, mapping or Mapping())
    batch_result = reader.read([{"band": cell} for cell in cells])["band"]
    assert [reader.read([{"band": cell}])["band"][0] for cell in cells[-9:]] == batch_result[-9:]
    return batch_result


def write_csv_file(path, cells):
    pl.DataFrame({"Band": cells, "fraud": [0] * len(cells)}).write_csv(path)
    return path


@pytest.mark.parametrize("kind", ["category", "identifier"])
@pytest.mark.parametrize("cells", COLUMNS.values(), ids=COLUMNS)
def test_numeric_or_date_like_text_is_consistent(tmp_path, cells, kind):
    schema = make_schema(kind)
    file = write_csv_file(tmp_path / "rows.csv", cells)
    mapping = Mapping(time_zone="Europe/Berlin") if kind == "identifier" else None
    expected = parse_via_requests(cells, schema, mapping)
    assert len(set(expected)) == len(cells)
    assert parse_via_snapshot(tmp_path, file, schema, mapping) == expected
    assert read_table(file, mapping, schema=schema)["band"].to_list() == expected


def test_files_with_different_inferred_types_are_consistent(tmp_path):
    parts = [["1,000", "1,250,000"], ["7", "8"], ["+49", "NA"], ["2.5", "3.75"]]
    files = [write_csv_file(tmp_path / f"{index}.csv", cells) for index, cells in enumerate(parts)]
    schema = make_schema("category")
    cells = [cell for part in parts for cell in part]
    assert parse_via_snapshot(tmp_path, files, schema) == parse_via_requests(cells, schema)


@pytest.mark.parametrize(
    "stored, sent",
    [
        (date(2026, 1, 31), "2026-01-31"),
        (datetime(2026, 1, 31), "2026-01-31"),
        (datetime(2026, 1, 31, 9, 30), "2026-01-31T09:30:00"),
        (1.5, "1.50"),
    ],
)
def test_typed_parquet_value_matches_request_text(tmp_path, stored, sent):
    pl.DataFrame({"band": [stored]}).write_parquet(tmp_path / "rows.parquet")
    schema = make_schema("category")
    assert parse_via_snapshot(tmp_path, tmp_path / "rows.parquet", schema) == parse_via_requests(
        [sent], schema
    )


def test_column_with_raw_copy_still_parses_as_number(tmp_path):
    file = write_csv_file(tmp_path / "rows.csv", COLUMNS["thousands"])
    assert parse_via_snapshot(tmp_path, file, make_schema("number")) == [1_000, 25_000, 1_250_000]


def test_card_number_grouping_is_removed_but_ip_address_is_kept():
    raw = [f"{4000123400000020:,}".replace(",", mark) for mark in ",. "] + ["192.168.100.200"]
    parsed = parse_identifiers(pl.Series(raw), TableSource())
    assert parsed.to_list() == ["4000123400000020"] * 3 + ["192.168.100.200"]


def test_amount_column_is_found_by_name_token():
    assert find_amount_column(["age", "Amount (EUR)"]) == "Amount (EUR)"
    assert find_amount_column(["price", "Amount", "amount_before"]) == "Amount"
    assert find_amount_column(["age"]) is None
