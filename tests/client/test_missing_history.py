"""Scoring without earlier transactions, with a model that has history features."""

import pytest
from typer.testing import CliRunner

from fedledger import load_model
from fedledger.cli.model_files import app
from fedledger.demo.simulator import simulate
from fedledger.missing_history import MissingHistoryWarning
from fedledger_node.features.prepare import prepare
from fedledger_node.federation.seam import Alone
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model

SIMULATION = simulate(1, cards=200, days=10)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("history")
    task = SIMULATION.task.with_key()
    plan = Plan.create("boosted_trees", "joint", {"trees": 2})
    model = train_model(plan, task, prepare(task, SIMULATION.banks[0]), Alone())
    (directory / "model.fedledger").write_bytes(model.to_bytes())
    SIMULATION.banks[0].write_csv(directory / "earlier.csv")
    SIMULATION.later[0].write_csv(directory / "rows.csv")
    return directory


@pytest.mark.parametrize(
    ("options", "has_warning"),
    [([], True), (["--no-history"], False), (["--history", "earlier.csv"], False)],
)
def test_score_command_reports_missing_history(directory, monkeypatch, options, has_warning):
    monkeypatch.chdir(directory)
    result = CliRunner().invoke(app, ["score", "model.fedledger", "rows.csv", *options])
    assert len(result.stdout.splitlines()) == 1 + SIMULATION.later[0].height
    assert ("each 'card', and no history was given" in result.stderr) == has_warning


@pytest.mark.filterwarnings("error::fedledger.missing_history.MissingHistoryWarning")
def test_classifier_warns_unless_history_is_given(directory):
    model = load_model(directory / "model.fedledger")
    rows = SIMULATION.later[0]
    with pytest.warns(MissingHistoryWarning, match="Pass history=") as warning_records:
        expected = model.predict_proba(rows)
    assert warning_records[0].filename == __file__
    for empty_frame in (rows.clear(), rows.to_pandas()[:0]):
        assert (model.predict_proba(rows, empty_frame) == expected).all()
