"""Malformed, compressed and oversized files."""

import json
import zipfile
from datetime import date

import polars as pl
import pytest
import xlsxwriter

from fedledger_node.data import file_limits
from fedledger_node.data.file_limits import (
    FREE_BYTES,
    MAX_CELLS,
    MAX_FOOTER_BYTES,
    MAX_RATIO,
    MAX_SHEET_PARTS,
    check_parquet,
    check_table_shape,
    check_uncompressed_size,
)
from fedledger_node.data.formats import write_table
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.reading import read_table
from fedledger_node.data.schema import MAX_COLUMNS
from fedledger_node.data.text import MAX_LINE_BYTES
from fedledger_registry.errors import InvalidInputError, TooLargeError
from fedledger_registry.nesting import MAX_NESTING_DEPTH

CSV_MAPPING = Mapping(separator=",", encoding="utf-8")


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return path


def wrap_parquet_footer(footer):
    return b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1"


MALFORMED_FILES = {
    "dashes.csv": ("a,b\n---,---\n1,2\n", "line 2 holds only dashes"),
    "short.csv": (
        "a,b,c\n" + "1,2,3\n" * 600 + "1,2\n",
        "line 602: the row has 2 cells, but the header has 3",
    ),
    "open.csv": ("a,b\n" + "1,2\n" * 600 + '1,"2\n', "line 602: a quotation mark is misplaced"),
    "blank.csv": ("\n , \n\n", "blank.csv is empty"),
    "twice.csv": ("amount,amount\n1,2\n", "2 columns named 'amount'"),
    "headless.csv": ("4111,4111\n1,2\n", "2 columns named alike"),
    "rows.csv.zst": (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    "array.json": (' [{"a": 1}]', "is a JSON array"),
    "mixed.jsonl": ('{"a": 1}\n[2]\n', "line 2: not a JSON object"),
    "truncated_string.parquet": (wrap_parquet_footer(b"\x18\x7fab"), "is damaged"),
    "overlong_varint.parquet": (wrap_parquet_footer(b"\x15" + b"\xff" * 11), "is damaged"),
}


@pytest.mark.parametrize("name", MALFORMED_FILES)
def test_malformed_file_is_rejected_with_specific_message(write_file, name):
    content, message = MALFORMED_FILES[name]
    with pytest.raises(InvalidInputError, match=message):
        read_table(write_file(name, content), CSV_MAPPING)


def test_spaces_before_quotes_lose_no_rows(write_file):
    text = "n,shop\n" + "".join(f'{n}, "a, b"\n' for n in range(10_050))
    table = read_table(write_file("loose.csv", text), CSV_MAPPING)
    assert table["n"].to_list() == list(range(10_050))
    assert set(table["shop"]) == {"a, b"}


def test_json_lines_with_nested_objects_is_read(write_file):
    row = {"amount": 1.5, "device": {"os": "x", "screen": {"width": 3}}}
    assert read_table(write_file("a.jsonl", json.dumps(row))).to_dicts() == [row]


def test_empty_path_list_is_rejected():
    with pytest.raises(InvalidInputError, match="No file was given"):
        read_table([])


def test_same_file_under_two_paths_is_rejected(write_file, tmp_path):
    (tmp_path / "sub").mkdir()
    with pytest.raises(InvalidInputError, match="given twice"):
        read_table([write_file("a.csv", "a,b\n1,2\n"), tmp_path / "sub" / ".." / "a.csv"])


def test_column_missing_from_first_file_is_reported(write_file):
    files = [write_file("may.csv", "a,b\n1,2\n"), write_file("june.csv", "a,b,fee\n1,2,3\n")]
    with pytest.raises(InvalidInputError, match=r"may\.csv has no column 'fee'"):
        read_table(files, CSV_MAPPING)


def test_card_numbers_stay_text_if_one_is_rounded(write_file):
    path = write_file("a.csv", "card,b\n4111111111111111,1\n4.11111E+15,2\n")
    assert read_table(path, CSV_MAPPING)["card"].to_list() == ["4111111111111111", "4.11111E+15"]


@pytest.mark.parametrize(
    ("order", "day"), [("day_first", date(2024, 2, 1)), ("month_first", date(2024, 1, 2))]
)
def test_date_order_resolves_ambiguous_date(write_file, order, day):
    mapping = CSV_MAPPING.model_copy(update={"date_order": order})
    assert read_table(write_file("a.csv", "at,b\n01/02/2024,1\n"), mapping)["at"][0].date() == day


def test_zip_ignores_directories_and_macos_metadata(tmp_path):
    members = {"out/": "", "out/a.csv": "a,b\n1,2\n", "__MACOSX/._a.csv": "x"}
    assert read_table(write_zip(tmp_path / "a.zip", members), CSV_MAPPING).rows() == [(1, 2)]


@pytest.mark.parametrize(
    ("name", "members", "message"),
    [
        ("two.zip", ["a.csv", "b.csv"], "two.zip must hold one file"),
        ("none.zip", [], "none.zip must hold one file"),
        ("text.xlsx", ["word/document.xml"], "is not the .xlsx file that its name says"),
    ],
)
def test_archive_with_unexpected_members_is_rejected(tmp_path, name, members, message):
    with pytest.raises(InvalidInputError, match=message):
        read_table(write_zip(tmp_path / name, dict.fromkeys(members, "a,b\n1,2\n")))


def test_workbook_with_two_tables_requires_sheet_setting(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as workbook:
        for month, name in enumerate(["May", "June"], 5):
            sheet = workbook.add_worksheet(name)
            sheet.write_row(0, 0, ["month", "amount"])
            sheet.write_row(1, 0, [month, 9])
    with pytest.raises(InvalidInputError, match=r"2 sheets.*one of: May, June"):
        read_table(path)
    assert read_table(path, Mapping(sheet="June")).rows() == [(6, 9)]


def test_sheet_over_cell_limit_is_rejected(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as workbook:
        workbook.add_worksheet().write("XFD9000", 1)
    with pytest.raises(TooLargeError, match="stray cell"):
        read_table(path)


def test_workbook_over_part_limit_is_rejected(tmp_path):
    members = dict.fromkeys(map(str, range(MAX_SHEET_PARTS + 1)), "")
    with pytest.raises(TooLargeError, match="10,000 parts"):
        read_table(write_zip(tmp_path / "a.xlsx", members))


def test_line_over_length_limit_is_rejected(write_file):
    with pytest.raises(TooLargeError, match="has a line over the limit"):
        read_table(write_file("a.csv", "a,b\n" + "1" * (MAX_LINE_BYTES + 100_000)), CSV_MAPPING)


def test_parquet_footer_over_size_limit_is_rejected(tmp_path):
    with (path := tmp_path / "a.parquet").open("wb") as file:
        file.seek(MAX_FOOTER_BYTES + 5)
        file.write((MAX_FOOTER_BYTES + 1).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(TooLargeError, match="footer over the limit"):
        read_table(path)


@pytest.mark.parametrize("depth", [MAX_NESTING_DEPTH + 1, 10_000])
def test_parquet_schema_over_depth_limit_is_rejected(write_file, depth):
    # A Thrift FileMetaData whose schema is a chain of one-child groups that ends in an int32.
    element_count = bytes([depth & 0x7F | 0x80, depth >> 7])  # a two-byte varint
    elements = b"\x35\x00\x18\x01a\x15\x02\x00" * (depth - 1) + b"\x15\x02\x25\x00\x18\x01a\x00"
    footer = b"\x15\x02\x19\xfc" + element_count + elements + b"\x16\x00\x19\x0c\x00"
    with pytest.raises(TooLargeError, match="nested beyond the limit"):
        read_table(write_file("a.parquet", wrap_parquet_footer(footer)))


def test_parquet_list_values_count_toward_cell_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(file_limits, "MAX_CELLS", 99)
    pl.DataFrame({"a": [[0] * 100]}).write_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(TooLargeError, match="99 cells"):
        read_table(path)


def test_parquet_with_int128_column_and_glob_characters_in_name_is_read(write_file, tmp_path):
    write_file("a1.parquet", "A glob would match this damaged file.")
    table = pl.DataFrame({"card": pl.Series([2**70], dtype=pl.Int128)})
    write_table(table, path := tmp_path / "a[1].parquet")
    assert read_table(path).equals(table)


def test_corrupt_parquet_footer_raises_only_input_errors(write_file, tmp_path):
    table = pl.DataFrame({"amount": [1.5, None], "shop": ["a", "b"]})
    table.write_parquet(valid_path := tmp_path / "valid.parquet")
    content = valid_path.read_bytes()
    footer_size = int.from_bytes(content[-8:-4], "little")
    rejected_count = 0
    for index in range(len(content) - 8 - footer_size, len(content) - 8):
        try:
            check_parquet(write_file("a.parquet", content[:index] + b"\0" + content[index + 1 :]))
        except InvalidInputError, TooLargeError:
            rejected_count += 1
    assert rejected_count
    assert read_table(valid_path).equals(table)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda excess: check_table_shape("a", MAX_COLUMNS + excess), "2,000 columns"),
        (lambda excess: check_table_shape("a", 2, MAX_CELLS + excess), "cells. Split it"),
        (lambda excess: check_uncompressed_size("a", FREE_BYTES + excess, 1), "250 times its size"),
        (
            lambda excess: check_uncompressed_size("a", MAX_RATIO * 10**6 + excess, 10**6),
            "250 times",
        ),
    ],
)
def test_size_is_accepted_at_limit_and_rejected_above(check, message):
    check(0)
    with pytest.raises(TooLargeError, match=message):
        check(1)


def test_write_table_rejects_unknown_extension(tmp_path):
    with pytest.raises(InvalidInputError, match=r"must end in \.csv or \.parquet"):
        write_table(pl.DataFrame({"a": [1]}), tmp_path / "a.txt")
    assert not list(tmp_path.iterdir())
