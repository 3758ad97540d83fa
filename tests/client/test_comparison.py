"""`fedledger model compare`, on a real chain, hub and nodes."""

import json
from xml.etree import ElementTree

import pytest

from fedledger import RoundRequest
from fedledger.comparison import PlanResult, compare, plots
from tests.support.command import run_fedledger


def get_svg_texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_failed_plan_does_not_affect_other_plans(nodes, tmp_path):
    bounds = {"min_hessian": {"min": 5, "max": 1e6}}
    agreement = nodes.create_agreement(families=["boosted_trees", "naive_bayes"], bounds=bounds)
    plot = tmp_path / "a.svg"
    plans = ["boosted_trees:trees=5", "svm", "boosted_trees:min_hessian=1e6", "naive_bayes"]
    options = ["--json", "--plot", plot, *nodes.get_command_options()]
    result = run_fedledger("model", "compare", agreement.id, *plans, *options, code=1)
    trees, rejected, aborted, bayes = map(PlanResult.model_validate, json.loads(result.stdout))
    assert "2 of 4 plans failed" in result.stderr
    assert rejected.round is None and "svm" in rejected.error
    assert aborted.round and "aborted" in aborted.error
    assert (trees.version, bayes.version, trees.error, bayes.error) == (1, 2, None, None)
    assert all(value > 0 for value in bayes.get_metrics().values())

    quality = bayes.quality
    counts = bayes.quality.confusion
    evaluation = nodes.clients[0].evaluations.get(agreement.model, 2)
    assert quality.average_precision == evaluation.candidate.average_precision
    assert quality.precision == counts.caught / (counts.caught + counts.false_alerts)
    assert quality.recall == counts.caught / (counts.caught + counts.missed)
    assert quality.f1 == pytest.approx(2 / (1 / quality.precision + 1 / quality.recall))
    error_count = counts.missed + counts.false_alerts
    assert quality.accuracy == pytest.approx(1 - error_count / evaluation.held_back.rows)
    assert {"naive_bayes", "failed", f"{counts.missed} frauds"} <= set(
        get_svg_texts(plot.read_bytes())
    )


def test_default_plans_cover_each_family_of_the_agreement(nodes):
    agreement = nodes.create_agreement(families=["naive_bayes", "ensemble"], modes=["averaged"])
    table = run_fedledger("model", "compare", agreement.id, *nodes.get_command_options()).stdout
    assert table.count("naive_bayes:mode=averaged") == 2 and "false alerts" in table
    run_fedledger(
        "model",
        "compare",
        agreement.id,
        "naive_bayes",
        "svm:gamma",
        *nodes.get_command_options(),
        code=2,
    )
    nodes.clients[0].agreements.sign(agreement.id, "rows", hold_back=0)
    rejection = run_fedledger(
        "model", "compare", agreement.id, *nodes.get_command_options(), code=1
    )
    assert "holds back no rows" in rejection.stderr
    assert nodes.clients[0].agreements.get(agreement.id).rounds == 1


def test_plots_escape_family_names(nodes):
    results = compare(nodes.clients[0], [RoundRequest(agreement=10**6, family="<script>\x07")])
    assert results[0].error and "<script>\\x07" in get_svg_texts(plots(results))
