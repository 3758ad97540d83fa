"""Registering data sets through a real node and the Python client."""

import polars as pl
import pytest

from fedledger import RoundRequest
from fedledger_registry.errors import InvalidInputError, NotFoundError

TASK = """format = 1
label = "fraud"
time = "at"
id = "ref"
features = ["amount"]
columns = { at = "timestamp", amount = "number" }
"""


def test_dataset_info_keeps_transaction_files_after_late_labels(nodes, tmp_path):
    (tmp_path / "may.csv").write_text("ref,at,amount\na,31.05.2026,1\nb,31.05.2026,2\n")
    (tmp_path / "late.csv").write_text("ref,fraud,known_at\nb,1,2026-06-12\n")
    datasets = nodes.clients[3].datasets
    registered = datasets.register("late", [tmp_path / "may.csv"])
    labelled = datasets.add_labels("late", [tmp_path / "late.csv"], TASK)
    assert labelled in datasets.all()
    assert labelled.snapshot != registered.snapshot
    assert labelled.files == ["may.csv"]
    assert labelled.rows == 2
    assert labelled.columns == ["ref", "at", "amount"]
    assert (labelled.label_files, labelled.labels, registered.labels) == (["late.csv"], 1, 0)


def test_directory_is_expanded_to_its_parquet_parts(nodes, tmp_path):
    datasets = nodes.clients[3].datasets
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(InvalidInputError, match="holds no Parquet file"):
        datasets.register("parts", [tmp_path])
    for part in (1, 0):
        pl.DataFrame({"part": [part]}).write_parquet(tmp_path / f"{part}.parquet")
    assert datasets.register("parts", [tmp_path]).files == ["0.parquet", "1.parquet"]
    (tmp_path / "year=2026").mkdir()
    with pytest.raises(InvalidInputError, match="has subdirectories"):
        datasets.register("parts", [tmp_path])


def test_dataset_name_with_slash_is_rejected(nodes):
    client = nodes.clients[3]
    with pytest.raises(InvalidInputError, match="slash"):
        client.datasets.register("2026/may", [__file__])
    with pytest.raises(NotFoundError, match="slash"):
        client._http.request_json("PUT", "/v1/datasets/2026%2Fmay", {})


def test_out_of_range_argument_raises_invalid_input_error(nodes):
    client = nodes.clients[3]
    for name, call in {
        "agreement": lambda: RoundRequest(agreement=0),
        "version": lambda: client.models.promote("fraud", 2**40),
        "reasons": lambda: client.scoring.score([{}], reasons=-1),
        "lifetime_seconds": lambda: client.access.issue("bo", ["viewer"], 0),
    }.items():
        with pytest.raises(InvalidInputError, match=f"{name}: Input should be"):
            call()


CENTS_MAPPING = 'columns.amount = { column = "cents", scale = 0.01 }'


def test_dataset_keeps_mapping_and_label_mapping_when_omitted(nodes, tmp_path):
    files = {
        "may.csv": "ref,at,cents\na,2026-05-30,150\nb,2026-05-31,250\n",
        "first.csv": "ref,status,known_at\na,B,2026-06-12\n",
        "second.csv": "ref,status,known_at\nb,B,2026-06-13\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    datasets = nodes.clients[3].datasets
    mapped = datasets.register("mapped", [tmp_path / "may.csv"], CENTS_MAPPING)
    assert datasets.register("mapped", [tmp_path / "may.csv"]) == mapped
    assert "scale = 0.01" in mapped.mapping

    label_mapping = 'columns.fraud = { column = "status", values = { B = "1" } }'
    datasets.add_labels("mapped", [tmp_path / "first.csv"], TASK, label_mapping)
    assert datasets.add_labels("mapped", [tmp_path / "second.csv"], TASK).labels == 1

    cleared = datasets.register("mapped", [tmp_path / "may.csv"], "")
    assert (cleared.mapping, cleared.columns) == (None, ["ref", "at", "cents"])


def test_registration_names_label_files_that_it_cannot_carry_over(nodes, tmp_path):
    (tmp_path / "june.csv").write_text("ref,at,amount\nx,2026-06-30,1\n")
    (tmp_path / "chargebacks.csv").write_text("ref,fraud,known_at\nx,1,2026-07-12\n")
    datasets = nodes.clients[3].datasets
    datasets.register("damaged", [tmp_path / "june.csv"])
    digest = datasets.add_labels("damaged", [tmp_path / "chargebacks.csv"], TASK).snapshot
    assert datasets.register("damaged", [tmp_path / "june.csv"]).dropped_label_files == []
    next(nodes.directory.rglob(f"{digest}/table.parquet")).write_bytes(b"damaged")
    info = datasets.register("damaged", [tmp_path / "june.csv"])
    assert info.dropped_label_files == ["chargebacks.csv"]
