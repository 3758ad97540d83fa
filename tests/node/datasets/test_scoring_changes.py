"""Registering a data set again while a served model reads it."""

from pathlib import Path

import polars as pl
import pytest
import xgboost

from fedledger import Client, LocalRequest
from fedledger_registry.errors import ForbiddenError

MODEL = "reads-mapping"
DATASET = "served rows"
MAPPING = "columns.paid = { scale = 0.01 }"
TASK = """format = 1
label = "fraud"
time = "at"
features = ["paid", "day"]
columns = { at = "timestamp", paid = "number" }
steps = [{ step = "time_part", name = "day", of = "at", part = "weekday" }]
"""
ROWS = pl.DataFrame(
    {
        "at": [f"{1 + index % 28:02}/01/2026" for index in range(600)],
        "paid": [index * 37 % 600 * 100 for index in range(600)],
    }
).with_columns(fraud=pl.col("paid") > 40_000)
PAYMENT = {"at": "01/02/2026", "paid": 10_000}


def write_rows(path, table=ROWS):
    table.write_csv(path)
    return [path]


def score_payment(client):
    client.scoring.configure(MODEL, dataset=DATASET)  # Rebuilds the deployment without a delay.
    return client.scoring.score([PAYMENT], MODEL).results[0].score


@pytest.fixture(scope="module")
def clients(nodes):
    """An admin and a trainer of a node that serves `MODEL` from `DATASET`."""
    node = nodes.running.nodes[3]
    admin = Client(node.url, Path(node.token_file))
    admin.datasets.register(DATASET, write_rows(nodes.directory / "served.csv"), MAPPING)
    with admin, Client(node.url, admin.access.issue("tess", ["trainer"]).token) as trainer:
        request = LocalRequest(dataset=DATASET, task=TASK, parameters={"trees": 5})
        trainer.local.train(MODEL, request)
        admin.serving.pin(MODEL, 1)
        yield admin, trainer


def test_registration_without_mapping_keeps_live_scores(clients, tmp_path):
    admin, trainer = clients
    expected = score_payment(admin)
    # ISO dates do not determine the date order that `PAYMENT` needs.
    iso_rows = ROWS.with_columns(pl.col("at").str.to_date("%d/%m/%Y"))
    trainer.datasets.register(DATASET, write_rows(tmp_path / "next.csv", iso_rows))
    assert score_payment(admin) == expected


@pytest.mark.parametrize(
    ("table", "mapping", "message"),
    [
        (ROWS, "", r"columns\.paid"),
        (ROWS, f'time_zone = "Asia/Tokyo"\n{MAPPING}', "time_zone"),
        (ROWS.with_columns(at=pl.lit("01/28/2026")), None, "date_order"),
        (ROWS.drop("paid"), None, "no column 'paid'"),
    ],
)
def test_trainer_cannot_change_what_scoring_reads(clients, tmp_path, table, mapping, message):
    _, trainer = clients
    datasets_before = trainer.datasets.all()
    with pytest.raises(ForbiddenError, match=message):
        trainer.datasets.register(DATASET, write_rows(tmp_path / "rows.csv", table), mapping)
    assert trainer.datasets.all() == datasets_before


def test_trainer_can_change_file_settings_and_unserved_mappings(clients, tmp_path):
    _, trainer = clients
    files = write_rows(tmp_path / "rows.csv", ROWS.rename({"paid": "other"}))
    trainer.datasets.register("unserved rows", files, "columns.other = { scale = 2 }")
    assert trainer.datasets.register("unserved rows", files, "").mapping is None
    files = write_rows(tmp_path / "rows.csv")
    info = trainer.datasets.register(DATASET, files, f'separator = ","\n{MAPPING}')
    assert "separator" in info.mapping


def test_approver_can_change_the_served_mapping(clients, tmp_path):
    admin, _ = clients
    files = write_rows(tmp_path / "rows.csv")
    mapped_score = score_payment(admin)
    admin.datasets.register(DATASET, files, "")
    assert "mapping changed" in admin.access.audit(limit=1)[0].detail
    assert score_payment(admin) > mapped_score
    admin.datasets.register(DATASET, files, MAPPING)


def test_trainer_cannot_give_a_mapping_to_a_model_without_a_dataset(clients, tmp_path):
    admin, trainer = clients
    table = pl.DataFrame({"sole": range(200)}).with_columns(fraud=pl.col("sole") > 150)
    booster = xgboost.train(
        {"objective": "binary:logistic", "nthread": 1},
        xgboost.DMatrix(table.select("sole").to_numpy(), table["fraud"].to_numpy()),
        1,
    )
    booster.save_model(tmp_path / "model.json")
    task = 'format = 1\nlabel = "fraud"\nfeatures = ["sole"]\ncolumns = { sole = "number" }'
    trainer.local.import_xgboost("has-no-dataset", tmp_path / "model.json", task)
    admin.serving.pin("has-no-dataset", 1)
    files = write_rows(tmp_path / "rows.csv", table)
    with pytest.raises(ForbiddenError, match=r"columns\.sole"):
        trainer.datasets.register("first match", files, "columns.sole = { scale = 0.01 }")
    assert trainer.datasets.register("first match", files).rows == 200
