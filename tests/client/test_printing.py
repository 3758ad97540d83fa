"""The demo's text summary, and the table output of commands."""

import pytest

from fedledger.demo.result import AveragePrecisions, DemoResult, Timings, print_summary
from fedledger.output import print_result
from fedledger_deploy.local.consortium import LocalNode

RESULT = DemoResult(
    digest="ab" * 32,
    model_file="model",
    task_file="task.toml",
    evidence_file="my directory/evidence",
    report_file="report.html",
    consortium="cd" * 32,
    simulated=True,
    rows=[1200, 900],
    average_precision=AveragePrecisions(global_model=0.75, alone=[0.5, 0.8]),
    seconds=Timings(total=3, published=2, round=1),
    transactions={"proposed": "0x01", "published": "0x02"},
    nodes=[
        LocalNode(f"bank-{number}", f"http://127.0.0.1:{number}", f"{number}.token", number)
        for number in (1, 2)
    ],
    pages_url="http://127.0.0.1:1/#link",
)


def read_output_lines(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_summary_lists_gains_transactions_and_verify_command(capsys):
    print_summary(RESULT, nodes_running=False)
    assert {
        "bank-1 alone (XGBoost) 1,200 0.500 +0.250",
        "bank-2 alone (XGBoost) 900 0.800 -0.050",
        "global model 2,100 0.750",
        "proposed 0x01",
        "published 0x02",
        f"fedledger verify 'my directory/evidence' --consortium {RESULT.consortium}",
    } <= set(read_output_lines(capsys))


@pytest.mark.parametrize("nodes_running", [True, False])
def test_summary_lists_urls_only_while_nodes_run(capsys, nodes_running):
    print_summary(RESULT, nodes_running)
    assert [line for line in read_output_lines(capsys) if "http" in line] == nodes_running * [
        RESULT.pages_url,
        "bank-1 http://127.0.0.1:1/docs token in 1.token",
        "bank-2 http://127.0.0.1:2/docs token in 2.token",
    ]


def test_nested_records_are_printed_one_per_line(capsys):
    print_result({"votes": [{"by": "a", "for": True}, {"by": "b", "for": False}]}, as_json=False)
    assert read_output_lines(capsys) == ["votes by: a, for: yes", "by: b, for: no"]


def test_long_value_is_wrapped_without_truncation_on_terminal(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "40"}.items():
        monkeypatch.setenv(name, value)
    print_result({"digest": "7" * 64}, as_json=False)
    lines = read_output_lines(capsys)
    assert len(lines) == 2
    assert "".join(lines).count("7") == 64


def test_name_with_trailing_space_is_quoted(capsys):
    print_result([{"name": "fraud"}, {"name": "fraud "}], False, ["name"])
    assert [line.strip() for line in capsys.readouterr().out.splitlines()[1:]] == [
        "fraud",
        '"fraud "',
    ]
