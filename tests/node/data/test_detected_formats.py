"""A scored record is parsed with the date order and decimal separator of the bank's files."""

from datetime import UTC, datetime

import pytest

from fedledger_node.data.mapping import Mapping
from fedledger_node.data.records import RecordReader
from fedledger_node.data.schema import TableSchema
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_registry.errors import InvalidInputError

SCHEMA = TableSchema(columns={"at": "timestamp", "amount": "number"})
GERMAN = "at;amount\n01/04/2026 09:00;1.250,00\n30/04/2026 10:00;12,5\n"
AMERICAN = "at,amount\n04/01/2026 09:00,1250.00\n04/30/2026 10:00,12.5\n"
MAY_1, JANUARY_5 = (datetime(2026, *day, tzinfo=UTC).timestamp() for day in ((5, 1), (1, 5)))


def write_files(directory, texts):
    files = [directory / f"{index}.csv" for index in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    return files


def parse_record_after_files(directory, texts, amount, mapping=None):
    return parse_record(
        SnapshotStore(directory / "store"), write_files(directory, texts), amount, mapping
    )


def parse_record(store, files, amount, mapping=None):
    snapshot = store.get(store.add(files, mapping).digest)
    reader = RecordReader(SCHEMA, snapshot.scoring_mapping)
    parsed = reader.read([{"at": "01/05/2026", "amount": amount}])
    return parsed["at"][0], parsed["amount"][0]


@pytest.mark.parametrize(
    "text, amount, expected",
    [
        (GERMAN, "1.250", (MAY_1, 1250)),
        (GERMAN, "1,250", (MAY_1, 1.25)),
        (GERMAN, 1.125, (MAY_1, 1.125)),
        (GERMAN, "347.86", (MAY_1, 347.86)),
        (AMERICAN, "1.250", (JANUARY_5, 1.25)),
        (AMERICAN, "1,250", (JANUARY_5, 1250)),
    ],
)
def test_formats_detected_in_files_apply_to_single_record(tmp_path, text, amount, expected):
    assert parse_record_after_files(tmp_path, [text], amount) == expected


def test_formats_are_detected_in_low_memory_mode(tmp_path):
    texts = [GERMAN, GERMAN.replace("04", "03")]
    files = write_files(tmp_path, texts)
    store = SnapshotStore(tmp_path / "store", low_memory=True)
    assert parse_record(store, files, "1.250") == (MAY_1, 1250)


@pytest.mark.parametrize("texts", [[GERMAN, AMERICAN], ["at,amount\n2026-04-30,1\n"]])
def test_conflicting_or_absent_date_order_leaves_record_ambiguous(tmp_path, texts):
    with pytest.raises(InvalidInputError, match="day or the month"):
        parse_record_after_files(tmp_path, texts, 1)


def test_mapping_overrides_detected_format(tmp_path):
    assert parse_record_after_files(
        tmp_path, [GERMAN], "1.250", Mapping(date_order="month_first")
    ) == (JANUARY_5, 1250)
