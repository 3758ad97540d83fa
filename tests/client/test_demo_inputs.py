"""Reading, validating and splitting the demo's input files."""

from dataclasses import replace

import pytest

from fedledger.demo.inputs import DemoSource, load_demo_inputs
from fedledger_registry.errors import InvalidInputError


def write_rows(path, row_count=40, class_count=2):
    path.write_text(
        "amount,fraud\n"
        + "".join(f"{index % 7}.5,{index % class_count}\n" for index in range(row_count))
    )
    return path


@pytest.fixture
def source(tmp_path):
    """A source with 40 rows and a task file."""
    files = [write_rows(tmp_path / "rows.csv")]
    (task_file := tmp_path / "task.toml").write_text(
        load_demo_inputs(DemoSource(files, label="fraud"), 1).task.to_toml()
    )
    return DemoSource(files, task=task_file)


@pytest.mark.parametrize("label", [None, "fraud", "FRAUD"])
def test_task_file_is_used_unchanged(source, label):
    inputs = load_demo_inputs(replace(source, label=label), 4)
    assert inputs.task.to_toml() == source.task.read_text()
    assert ([bank_table.height for bank_table in inputs.banks], inputs.test.height) == ([7] * 4, 12)
    assert inputs.notes == []


@pytest.mark.parametrize("role", ["label", "time", "card"])
def test_column_option_that_contradicts_task_is_rejected(source, role):
    with pytest.raises(InvalidInputError, match=f"--{role} is 'amount', but the task's {role}"):
        load_demo_inputs(replace(source, **{role: "amount"}), 3)


def test_test_file_disables_holdout_split(source, tmp_path):
    inputs = load_demo_inputs(replace(source, test=write_rows(tmp_path / "test.csv", 6)), 4)
    assert (sum(bank_table.height for bank_table in inputs.banks), inputs.test.height) == (40, 6)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("amount\n1.5\n2.5\n", "test rows have no label column 'fraud'"),
        ("amount,fraud\n1.5,0\n2.5,0\n", "test rows need both frauds and legitimate rows"),
    ],
)
def test_test_file_without_both_classes_is_rejected(source, tmp_path, content, expected_message):
    (test_file := tmp_path / "test.csv").write_text(content)
    with pytest.raises(InvalidInputError, match=expected_message):
        load_demo_inputs(replace(source, test=test_file), 3)


def test_single_class_training_rows_are_rejected(source):
    write_rows(source.files[0], class_count=1)
    with pytest.raises(InvalidInputError, match="training rows need both"):
        load_demo_inputs(source, 3)


def test_bank_count_above_row_count_is_rejected(source):
    with pytest.raises(InvalidInputError, match="too few rows for each of 50 banks"):
        load_demo_inputs(source, 50)


def test_test_rows_get_history_from_their_own_bank_only(tmp_path):
    (rows_file := tmp_path / "rows.csv").write_text(
        "time,card,terminal,fraud\n"
        + "".join(f"{index},c{index % 20},t,{index % 2}\n" for index in range(100))
    )
    (task_file := tmp_path / "task.toml").write_text("""format = 1
        label = "fraud"
        time = "time"
        card = "card"
        columns = { time = "number", card = "identifier", terminal = "identifier" }
        features = ["terminal_count_1h"]
        [[steps]]
        step = "history"
        name = "terminal"
        by = ["terminal"]
        statistics = ["count"]
        windows = ["1h"]""")
    inputs = load_demo_inputs(DemoSource([rows_file], task=task_file), 3)
    for training, rows in zip(inputs.banks, inputs.prepare_test_rows(), strict=True):
        assert rows.values[0].tolist() == [
            training.height + index for index in range(len(rows.labels))
        ]


def test_simulated_test_rows_stay_at_the_bank_of_their_card():
    inputs = load_demo_inputs(DemoSource([]), 3)
    assert set(inputs.bank_tests[0]["card"]).isdisjoint(inputs.banks[1]["card"])
