"""Reading files and records into tables, and splitting tables."""

import gzip
import json
from datetime import UTC, datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedledger_node.data import file_limits, text
from fedledger_node.data.coercion import coerce_records, coerce_table
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.reading import read_table
from fedledger_node.data.schema import LabelledSchema
from fedledger_node.data.splits import partition_table, split_by_time
from fedledger_registry.errors import InvalidInputError, NotFoundError, TooLargeError

CARD = "4111111111111111111"
SCHEMA = LabelledSchema(
    label="is_fraud",
    time="paid_at",
    card="card",
    columns={"paid_at": "timestamp", "card": "identifier", "amount": "number", "shop": "category"},
)
CLEAN = f"""paid_at,card,amount,shop,is_fraud
2024-01-31 09:05:00,{CARD},1234.5,café,1
2024-02-01 18:30:00,5500000000000004,-12.25,"books, used",0
"""
EXPECTED = pl.DataFrame(
    {
        "paid_at": [
            datetime(2024, 1, 31, 9, 5, tzinfo=UTC),
            datetime(2024, 2, 1, 18, 30, tzinfo=UTC),
        ],
        "card": [CARD, "5500000000000004"],
        "amount": [1234.5, -12.25],
        "shop": ["café", "books, used"],
        "is_fraud": [True, False],
    }
)
GERMAN = f"""Is Fraud;Shop;Amount;Card;Paid At;
yes;CAFÉ;1.234,50 €;{CARD};31.01.2024 09:05;
no;Books, used;-12,25 €;5500 0000 0000 0004;01.02.2024 18:30;
"""
AMERICAN = f"""paid_at\tcard\tamount\tshop\tis_fraud
1/31/2024 9:05 AM\t{CARD}\t$1,234.50\tcafé\tTRUE
2/1/2024 6:30 PM\t5500000000000004\t($12.25)\tbooks, used\tFALSE
"""


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="rows.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        GERMAN,
        AMERICAN,
        GERMAN.encode("cp1252"),
        AMERICAN.encode("utf-16"),
        ("\ufeff" + AMERICAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        "Export of January\n\n" + CLEAN.replace(",1\n", ",1\n\n  \n") + ",,,,\n",
        CLEAN.replace(",", ", ").replace(",  ", ", "),
        CLEAN.replace("é", "e\u0301").replace("-12", "\u221212"),
        CLEAN.replace("2024-01-31 09:05:00", "2024-01-31T10:05:00+01:00"),
        CLEAN.replace("2024-01-31", "31 Jan 2024").replace("2024-02-01", "1 Feb 2024"),
    ],
    ids=range(12),
)
def test_format_variants_give_same_table_as_clean_file(write_file, content):
    path = write_file(content)
    assert_frame_equal(read_table(path, schema=SCHEMA), EXPECTED)
    assert_frame_equal(coerce_table(SCHEMA, read_table(path)), EXPECTED)


def test_all_file_formats_give_same_rows_in_order(write_file, tmp_path):
    naive = EXPECTED.with_columns(pl.col("paid_at").dt.replace_time_zone(None))
    naive.write_parquet(tmp_path / "a.parquet")
    naive.write_ndjson(tmp_path / "b.jsonl")
    naive.write_excel(tmp_path / "c.XLSX", position="A3")
    write_file(gzip.compress(GERMAN.encode()), "d.csv.gz")
    files = sorted(tmp_path.iterdir())
    expected = pl.concat([EXPECTED] * 4)
    assert_frame_equal(read_table(files, schema=SCHEMA), expected)
    assert_frame_equal(coerce_table(SCHEMA, read_table(files)), expected)


@pytest.mark.parametrize("prefix_row_count", [0, 300_000])
def test_valid_utf8_is_decoded_as_utf8(write_file, prefix_row_count):
    # Statistical detectors read the first case as Windows-1252, and the second starts as ASCII.
    content = "a,b\n" + "10,x\n" * prefix_row_count + "80,x\u00a0234\n919,\u2212y\n"
    assert read_table(write_file(content))["b"][-2:].to_list() == ["x\u00a0234", "\u2212y"]


def test_undecodable_file_is_rejected(write_file):
    with pytest.raises(InvalidInputError, match="not text in a known encoding"):
        read_table(write_file("a,b\n1,\u3001\u65e5\u672c\n".encode("shift_jis")))


def test_quoted_newline_may_span_blocks(write_file, monkeypatch):
    monkeypatch.setattr(text.TextFile.iter_blocks, "__defaults__", (50,))
    header, *rows = CLEAN.replace("books, used", "books,\nused").splitlines(keepends=True)
    table = read_table(write_file(header + "".join(rows) * 20), schema=SCHEMA)
    assert_frame_equal(table, pl.concat([EXPECTED] * 20))


def test_mapping_applies_names_scale_values_and_time_zone(write_file):
    path = write_file(
        f"Zeit;PAN;Cent;shop;Status\n240131 1005;{CARD};123450;café;B\n"
        "240201 1930;5500000000000004;-1225;books, used;OK\n"
    )
    mapping = Mapping.from_toml("""
        time_zone = "Europe/Berlin"
        [columns]
        card = "PAN"
        paid_at = { column = "Zeit", date_format = "%y%m%d %H%M" }
        amount = { column = "Cent", scale = 0.01 }
        is_fraud = { column = "Status", values = { B = "1", OK = "0" } }
    """)
    assert_frame_equal(read_table(path, mapping, schema=SCHEMA), EXPECTED)
    assert_frame_equal(coerce_table(SCHEMA, read_table(path, mapping), mapping=mapping), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace("-12.25", "n.a."), "line 5, column 'amount'.*not a number"),
        (CLEAN.replace("1234.5", "inf"), "line 2, column 'amount'.*infinite"),
        (CLEAN.replace(",1\n", f",{CARD}\n"), "line 2, column 'is_fraud'.*not a binary label"),
        (CLEAN.replace("2024-02-01 18:30:00", CARD), "line 3, column 'paid_at'.*not a time"),
        (CLEAN.replace("2024-02-01 18:30:00", ""), "line 3.*without a time"),
        (CLEAN.replace(CARD, "4.11111E+18"), "line 2, column 'card'.*lost digits"),
        (GERMAN.replace("31.01.2024", "03/01/2024").replace("01.02.", "01/02/"), "date_order"),
        (GERMAN.replace("1.234,50", "1.234").replace("12,25", "12"), "line 2.*Set decimal"),
        (CLEAN.replace("1234.5", '"1,234"').replace("12.25", "12"), "line 2.*Set decimal"),
        (CLEAN.replace(",café,1", ""), "line 2: the row has 3 cells, but the header has 5"),
        (
            CLEAN.replace('"', "") + CLEAN.split("\n")[1],
            "line 3: the row has 6 cells, but the header has 5",
        ),
        (CLEAN.replace('used"', "used"), "line 3: a quotation mark"),
        (CLEAN.replace("amount", "sum"), "no column 'amount'. It has:.*sum"),
        (CLEAN.split("\n", 1)[1], "first row must name"),
        (CLEAN.split("\n")[0], "no rows"),
        ("", "empty"),
        (CLEAN.replace("amount", "*"), "column \\d: a name cannot be"),
    ],
    ids=range(17),
)
def test_invalid_file_error_gives_location_but_no_value(write_file, content, message):
    with pytest.raises(InvalidInputError, match=f"rows.csv.*{message}") as error_info:
        read_table(write_file(content), schema=SCHEMA)
    assert CARD[:8] not in str(error_info.value)


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.csv.gz", "a.zip", "a.jsonl", "a.xz"])
def test_file_with_wrong_extension_is_rejected(write_file, name):
    with pytest.raises(InvalidInputError, match=name):
        read_table(write_file(CLEAN, name))


def test_missing_file_raises_not_found(tmp_path):
    with pytest.raises(NotFoundError, match="absent"):
        read_table(tmp_path / "absent.csv")


def test_compressed_file_over_size_limit_is_rejected(write_file, monkeypatch):
    monkeypatch.setattr(file_limits, "MAX_UNPACKED_BYTES", 1 << 16)
    with pytest.raises(TooLargeError, match="65,536 bytes when uncompressed"):
        read_table(write_file(gzip.compress(b"a,b\n" + b"1,2\n" * 100_000), "rows.csv.gz"))


def test_type_inference_preserves_values(write_file):
    table = read_table(write_file("zip,pan,mixed\n01234,9999999999999999999,1\n98765,12,x\n"))
    assert table.rows() == [("01234", "9999999999999999999", "1"), ("98765", "12", "x")]


def test_records_are_coerced_like_files_without_label():
    records = json.loads(EXPECTED.drop("is_fraud").write_json())
    records[0] = {"CARD": int(CARD)} | {k: v for k, v in records[0].items() if k != "card"}
    assert_frame_equal(coerce_records(SCHEMA, records), EXPECTED.drop("is_fraud"))
    assert coerce_records(SCHEMA, [records[1] | {"amount": 1.234}])["amount"][0] == 1.234
    nulls = coerce_records(SCHEMA, [records[1] | dict.fromkeys(["amount", "shop", "card"])])
    assert nulls.row(0)[1:] == (None, None, None)
    with pytest.raises(InvalidInputError, match="Transaction 2 has no column 'card'"):
        coerce_records(SCHEMA, [records[0], {"paid_at": "2024-01-01"}])
    with pytest.raises(InvalidInputError, match="'amount' must be a string, a number"):
        coerce_records(SCHEMA, [records[0] | {"amount": [1]}])


def test_time_split_keeps_equal_times_together():
    schema = LabelledSchema(label="y", time="t", columns={"t": "number"})
    earlier, later = split_by_time(schema, pl.DataFrame({"t": [9, 1, 7, 7, 2, 3, 4, 5, 6, 8]}))
    assert (earlier["t"].to_list(), later["t"].to_list()) == ([1, 2, 3, 4, 5, 6], [9, 7, 7, 8])


def test_partitioning_by_card_assigns_each_card_to_one_bank():
    parts = partition_table(pl.DataFrame({"Card": list(range(100)) * 3}), 4, "card")
    assert sum(part["Card"].n_unique() for part in parts) == 100
    assert sum(map(len, parts)) == 300
    assert all(map(len, parts))


@pytest.mark.parametrize(
    "content",
    [
        "Москва".encode("cp1251"),
        "Αθήνα".encode("cp1253"),
        "北京市".encode("gbk"),
        "Wrocław".encode("cp1250"),
        "Köln München Zürich".encode() + b"\xff",
    ],
)
def test_other_encoding_is_not_read_as_windows_1252(write_file, content):
    with pytest.raises(InvalidInputError, match="Set encoding"):
        read_table(write_file(b"id,city\n1," + content + b"\n"))


@pytest.mark.parametrize("name", ["Conceição", "Größe", "Hämeenlinna ää", "¿Qué?", "«Été» 5\xa0€"])
def test_western_european_text_is_read_as_windows_1252(write_file, name):
    assert read_table(write_file(f"id,city\n1,{name}\n".encode("cp1252")))["city"][0] == name


AMOUNT_SCHEMA = LabelledSchema(label="fraud", columns={"amount": "number"})


@pytest.mark.parametrize("amounts", [("$1.50", "€2.50"), ("1 USD", "2 CAD"), ("¥100", "2 EUR")])
def test_column_with_several_currencies_is_rejected_in_a_file_only(write_file, amounts):
    path = write_file("amount,fraud\n" + "".join(f"{amount},0\n" for amount in amounts))
    for read in (
        lambda: read_table(path, schema=AMOUNT_SCHEMA),
        lambda: coerce_table(AMOUNT_SCHEMA, read_table(path)),
    ):
        with pytest.raises(InvalidInputError, match="in another currency"):
            read()
    assert coerce_records(AMOUNT_SCHEMA, [{"amount": amount} for amount in amounts]).height == 2


def test_currency_code_matches_its_own_sign(write_file):
    path = write_file("amount,fraud\n€1.50,0\n2.50 EUR,0\n3,1\n")
    assert read_table(path, schema=AMOUNT_SCHEMA)["amount"].to_list() == [1.5, 2.5, 3]
