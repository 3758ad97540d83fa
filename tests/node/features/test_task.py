"""Task validation, digests, the example tasks and task inference."""

import numpy as np
import polars as pl
import pytest

from fedledger.demo.simulator import simulate
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.reading import read_table
from fedledger_node.features.fitting import fit_pipeline
from fedledger_node.features.prepare import prepare
from fedledger_node.features.pseudonymization import PseudonymizationRecipe
from fedledger_node.features.task import Task
from fedledger_node.features.task_inference import infer_task
from fedledger_node.federation.seam import Alone
from fedledger_registry.errors import InvalidInputError, NewerFormatError
from tests.node.features.personal_rows import simulate_sparkov_rows
from tests.support.paths import PROJECT_ROOT

EXAMPLES = PROJECT_ROOT / "examples"
TASK_TOML = """
label = "y"
time = "t"
features = ["x", "c"]
columns = { t = "timestamp", x = "number", c = "category", card = "identifier" }
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TASK_TOML + "lable = 1", "lable: Extra inputs"),
        (TASK_TOML + "format = 0", "format: Input should be 1"),
        (TASK_TOML + 'label_delay = "a week"', "label_delay: write a duration"),
        (TASK_TOML + 'time_zone = "Mars"', "time_zone"),
        (TASK_TOML + 'card = "x"', "card: columns must list 'x' as identifier"),
        (TASK_TOML.replace('"number"', '"float"'), "columns.x"),
        (TASK_TOML.replace('"c"]', '"card"]'), "features.1: 'card' is an identifier"),
        (TASK_TOML.replace('"c"]', '"t"]'), "features.1: 't' is an absolute time"),
        (TASK_TOML.replace('"c"]', '"y"]'), "features.1: 'y' is not a column"),
        (TASK_TOML.replace("card =", "Y ="), "'y' is a duplicate"),
        (
            TASK_TOML + 'steps = [{ step = "age", of = "x" }]',
            r"steps.0 \(age\): 'x' must be a time",
        ),
        (
            TASK_TOML + 'steps = [{ step = "remove", of = ["x"] }]',
            "features.0: 'x' is not a column",
        ),
        (TASK_TOML + 'steps = [{ step = "shuffle" }]', "steps.0.*'age', 'bucket'"),
        (TASK_TOML + "[", "not valid TOML"),
    ],
    ids=range(14),
)
def test_validation_error_names_key(text, message):
    with pytest.raises(InvalidInputError, match=message):
        Task.from_toml(text)


@pytest.mark.parametrize("document_type", [Task, Mapping, PseudonymizationRecipe])
def test_newer_format_is_rejected_before_unknown_keys(document_type):
    message = f"The {document_type.subject} has format version 2; this release reads 1"
    with pytest.raises(NewerFormatError, match=message):
        document_type.from_toml("format = 2\nfuture_key = true")


def test_digest_is_salted_and_survives_toml_round_trip():
    task = Task.from_toml(TASK_TOML)
    with pytest.raises(InvalidInputError, match="no category_key"):
        task.compute_digest()
    keyed = task.with_key()
    assert (
        Task.from_toml(keyed.to_toml()).compute_digest()
        == keyed.compute_digest()
        != task.with_key().compute_digest()
    )
    assert keyed.category_key not in repr(keyed)


@pytest.mark.parametrize("name", ["ulb", "sparkov", "handbook", "ieee_cis"])
def test_example_task_transforms_matching_table(name):
    task = Task.load(EXAMPLES / f"{name}.toml")
    assert task.category_key is None
    task = task.with_key()
    cells = {"number": 1.5, "category": "a", "identifier": "7", "timestamp": "2020-01-01"}
    table = pl.DataFrame({column: [cells[kind]] * 9 for column, kind in task.columns.items()})
    prepared = prepare(task, table)
    assert fit_pipeline(task, prepared, Alone()).transform(prepared).shape[1] == 9


def test_inference_excludes_identifying_and_leaking_columns():
    rng = np.random.default_rng(0)
    card = rng.integers(0, 200, 4_000)
    fraud = rng.random(4_000) < 0.05
    table = pl.DataFrame(
        {
            "seq": np.arange(4_000),
            "when": np.arange(4_000) * 600,
            "k": card,
            "amount": rng.lognormal(3 + fraud, 1),
            "channel": rng.choice(["web", "shop"], 4_000),
            "reference": [f"r{n}" for n in rng.permutation(4_000)],
            "note": [f"n{n % 1_000}" for n in range(4_000)],
            "contact": [f"u{n}@example.com" for n in card],
            "income": rng.normal(size=200)[card],
            "outcome": np.where(fraud, "refunded", "settled"),
            "case_size": pl.Series(np.where(fraud, 1.0 + card, np.nan), nan_to_null=True),
            "y": fraud,
        }
    )
    task, exclusions = infer_task(table, "Y", "when", "k")
    reasons = {exclusion.column: exclusion.reason for exclusion in exclusions}
    for column, reason in {
        "seq": "row number",
        "reference": "the transaction's id",
        "note": "too many",
        "contact": "personal",
        "income": "identifies a card holder",
        "outcome": "leaks the label",
        "case_size": "leaks the label",
    }.items():
        assert reason in reasons[column]
    assert set(task.columns) == {"when", "k", "amount", "channel"}
    reordered = infer_task(table[:, ::-1], "y", "when", "k", task.category_key)[0]
    assert reordered.compute_digest() == task.compute_digest()


def test_inference_excludes_pandas_index_but_keeps_numeric_column_1(tmp_path):
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.normal(size=(500, 2))).with_columns(y=rng.random(500) < 0.1)
    assert [*infer_task(table, "y")[0].columns] == ["column_0", "column_1"]

    table.rename({"column_1": "x"}).to_pandas().sample(frac=1).to_csv(tmp_path / "rows.csv")
    task, (exclusion,) = infer_task(read_table(tmp_path / "rows.csv"), "y")
    assert [*task.columns] == ["column_0", "x"]
    assert "row number" in exclusion.reason


@pytest.mark.parametrize("origin", ["simulated", "public"])
def test_pipeline_contains_no_personal_values(origin, public_data):
    if origin == "public":
        table = read_table(public_data("sparkov_kaggle_head.csv"))
    else:
        table = simulate_sparkov_rows()
    task, _ = infer_task(table, "is_fraud", "trans_date_trans_time", "cc_num")
    features = {feature.name for feature in task.features}
    assert features & set(table.columns) == {"amt", "category", "gender"}
    manifest = str(fit_pipeline(task, prepare(task, table), Alone()).to_manifest()).lower()
    for column in ("cc_num", "street", "dob", "merchant", "category"):
        assert not any(str(value).lower()[:16] in manifest for value in table[column].unique())


def test_simulator_is_deterministic_and_fraud_types_spread():
    five_banks, one_bank = (simulate(banks, seed=1, cards=600) for banks in (5, 1))
    assert pl.concat(five_banks.banks).sort(pl.all()).equals(one_bank.banks[0].sort(pl.all()))
    assert not set(five_banks.banks[0]["card"]) & set(five_banks.banks[1]["card"])
    early, late = (
        rows[0].filter(is_fraud=1)["channel"] for rows in (five_banks.banks, five_banks.later)
    )
    assert early.n_unique() == 1 < late.n_unique()
