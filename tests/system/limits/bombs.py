"""Builders of small files that would take excessive memory or stack depth to read."""

import gzip
import io
import json
import zipfile

import polars as pl


def build_gzip_bomb():
    """Return a compressed CSV file that expands to 8 GiB."""
    return gzip.compress(b"a,b\n") + gzip.compress((b"1" * 62 + b",2\n") * (1 << 16)) * 2048


def build_zip_with_declared_size(size):
    """Return a ZIP archive whose central directory declares an entry of `size` bytes."""
    content = bytearray(_build_zip({"xl/workbook.xml": b"x"}))
    offset = content.rindex(b"PK\x01\x02") + 24
    content[offset : offset + 4] = size.to_bytes(4, "little")
    return bytes(content)


def build_sparse_workbook():
    """Return an xlsx file that has a number in the last possible cell of its sheet."""
    buffer = io.BytesIO()
    pl.DataFrame({"a": [1], "b": [2]}).write_excel(buffer)
    with zipfile.ZipFile(buffer) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    last_row = b'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row></sheetData>'
    return _build_zip(parts | {sheet: parts[sheet].replace(b"</sheetData>", last_row)})


def build_zstd_parquet_bomb():
    table = pl.DataFrame({"a": ["x" * (32 << 20)]})
    return _build_parquet(table, compression="zstd", statistics=False)


def build_parquet_with_inflated_row_count():
    """Return a Parquet file whose footer declares 2^34 rows instead of 1,000 (zigzag varints)."""
    content = _build_parquet(pl.DataFrame({"a": [1] * 1000}))
    length = int.from_bytes(content[-8:-4], "little")
    footer = content[-8 - length : -8].replace(b"\x16\xd0\x0f", b"\x16" + b"\x80" * 5 + b"\x01")
    return content[: -8 - length] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def build_nested_parquet():
    column = pl.col("a")
    for _ in range(70):
        column = pl.struct(column)
    return _build_parquet(pl.DataFrame({"a": [1]}).select(column))


def build_jsonl_with_distinct_keys():
    return b"".join(b'{"key%d": 1}\n' % index for index in range(100_000))


def build_model_with_nested_manifest():
    tensors = {"manifest": {"dtype": "U8", "shape": [100_000], "data_offsets": [0, 100_000]}}
    header = json.dumps(tensors).encode()
    return len(header).to_bytes(8, "little") + header + b"[" * 100_000


def _build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _build_parquet(table, **options):
    buffer = io.BytesIO()
    table.write_parquet(buffer, **options)
    return buffer.getvalue()
