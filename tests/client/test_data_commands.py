"""The `fedledger data` commands that work without a node."""

import json

import polars as pl
import pytest
from typer.testing import CliRunner

from fedledger.cli.datasets import app
from fedledger_node.features.steps.encrypt import decrypt
from fedledger_node.features.task import Task
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_registry.errors import ConflictError, InvalidInputError

ROLE_OPTIONS = ["--label", "fraud", "--time", "at", "--card", "pan"]


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pl.DataFrame(
        {
            "at": [f"2024-01-{1 + i // 10:02} 0{i % 10}:00" for i in range(200)],
            "pan": [4111111111110000 + i % 20 for i in range(200)],
            "last_name": [f"Novak{i % 20}" for i in range(200)],
            "amount": [float(i * 37 % 11) for i in range(200)],
            "shop": ["[red]food", "=1+1"] * 100,
            "chargeback": [int(i % 9 == 0) * 3 for i in range(200)],
            "fraud": [int(i % 9 == 0) for i in range(200)],
        }
    )
    table.write_csv("rows.csv")
    return table


def run_command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False, env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    return result.output


def test_inspect_prints_profile_and_writes_task():
    output = run_command("inspect", "rows.csv", *ROLE_OPTIONS, "--out", "task.toml")
    for expected in ("23 frauds (11.50%)", "personal data (name)", "leaks the label", "[red]food"):
        assert expected in output
    assert "Novak" not in output
    assert "41111" not in output
    task = Task.load("task.toml")
    assert set(task.columns) == {"at", "pan", "amount", "shop"}
    assert "card_mean_1d" in [feature.name for feature in task.features]
    with pytest.raises(InvalidInputError, match="exists already"):
        run_command("inspect", "rows.csv", *ROLE_OPTIONS, "--out", "task.toml")


def test_store_accepts_file_signed_by_sign_command(tmp_path):
    key = run_command("sign", "rows.csv", "--key", "source.pem", "--new-key").split()[-1]
    assert SnapshotStore(tmp_path / "store", [key]).add("rows.csv").rows == 200
    with pytest.raises(InvalidInputError, match="exists already"):
        run_command("sign", "rows.csv", "--key", "source.pem", "--new-key")


def test_mask_transforms_only_recipe_columns(tmp_path, rows):
    (tmp_path / "recipe.toml").write_text("""steps = [
        { step = "remove", of = ["chargeback"] },
        { step = "encrypt", of = "PAN" },
        { step = "date", of = "at", to = "month" },
        { step = "noise", of = "amount", deviation = 1 },
    ]""")
    mask_arguments = ["mask", "rows.csv", "--recipe", "recipe.toml", "--key", "mask.key"]
    assert "'last_name' is not masked" in run_command(
        *mask_arguments, "--new-key", "--out", "a.csv"
    )
    run_command(*mask_arguments, "--out", "b.csv")
    masked, key = pl.read_csv("a.csv"), (tmp_path / "mask.key").read_text().strip()
    assert masked.equals(pl.read_csv("b.csv"))
    assert masked.columns == [name for name in rows.columns if name != "chargeback"]
    assert [int(decrypt(value, key)) for value in masked["pan"]] == rows["pan"].to_list()
    assert (masked["at"].n_unique(), masked["amount"].n_unique() > 190) == (1, True)
    assert masked["shop"][1] == "'=1+1"


def test_preview_reflects_agreement_policy(tmp_path):
    run_command("inspect", "rows.csv", *ROLE_OPTIONS, "--out", "task.toml")
    preview_arguments = ["preview", "rows.csv", "--task", "task.toml"]
    assert "noisy totals" in run_command(*preview_arguments)

    def preview_with_terms(**terms):
        policy = {"model": "fraud", "participants": ["a1", "b1", "c1"]} | terms
        (tmp_path / "terms.json").write_text(
            json.dumps({"id": 1, "policy": policy | {"expires": "2040-01-01T00:00Z"}})
        )
        return json.loads(run_command(*preview_arguments, "--agreement", "terms.json", "--json"))

    digest = Task.load("task.toml").compute_digest()
    result = preview_with_terms(task=digest)
    assert (result["unread"], result["warnings"]) == (["last_name", "chargeback"], [])
    assert "without noise" in preview_with_terms(task=digest, blur=0)["warnings"][0]
    with pytest.raises(ConflictError, match="another task"):
        preview_with_terms(task="0" * 64)


def test_preview_warns_about_personal_feature(tmp_path):
    task = Task(label="fraud", columns={"last_name": "category"}, features=["last_name"])
    (tmp_path / "task.toml").write_text(task.to_toml())
    output = run_command("preview", "rows.csv", "--task", "task.toml")
    assert "Warning: The feature 'last_name' looks like personal data" in output


def test_derived_feature_is_renamed_on_name_collision(rows):
    rows.with_columns(card_max_1h="amount").write_csv("rows.csv")
    run_command("inspect", "rows.csv", *ROLE_OPTIONS, "--out", "task.toml")
    names = {feature.name for feature in Task.load("task.toml").features}
    assert {"card_max_1h", "card_derived_max_1h"} <= names


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_mask_escapes_every_formula_and_no_number(tmp_path, dtype):
    formulas = ["+\ncmd|x", "-2+3", "-E1", " =1+1", "\n=1", "@SUM(1)", "\uff1d1+1"]
    other_cells = ["-12.5", "-1.234,50", "+1e-3", "-", "a=b", None]
    notes = pl.Series([*formulas, *other_cells], dtype=dtype)
    pl.DataFrame({"-2+3": notes, "secret": 1}).write_parquet("notes.parquet")
    (tmp_path / "recipe.toml").write_text('steps = [{ step = "remove", of = ["secret"] }]')
    run_command("mask", "notes.parquet", "--recipe", "recipe.toml", "--out", "notes.csv")
    masked = pl.read_csv("notes.csv")
    assert masked["'-2+3"].to_list() == [*(f"'{text}" for text in formulas), *other_cells]
