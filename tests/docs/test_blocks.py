"""Runs the pages' `sh` and `python` blocks, on the consortium that the README's demo starts."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import polars as pl
import pytest

import fedledger
from fedledger.demo.simulator import simulate
from tests.support.command import FEDLEDGER_EXECUTABLE
from tests.support.markdown import PAGES, list_blocks, list_code

PAGES_WITH_OWN_TEST = {"tutorial", "operations", "extending"}

EXCLUDED_BLOCKS = {
    "make ": "It builds the project, or runs these tests.",
    "pip install": "It installs, and serves until it is stopped.",
    "python -m benchmarks": "It takes minutes.",
    "fedledger demo": "It starts another consortium, which tests/client/test_demo.py covers.",
    "fedledger chain": "It serves until it is stopped, as in the tutorial.",
    "fedledger hub": "It serves until it is stopped, as in the tutorial.",
    "dask scheduler": "It needs a bank's host names.",
    "--succeed": "It needs a second ledger.",
    "model import": "It needs a model and a task from outside, as tests/node/model provides.",
    "encrypted": "The demo's trees cannot score encrypted rows.",
    "from fedledger_registry": "It needs a member's keys, which the demo does not keep.",
}
"""Maps a substring of a block to the reason why the block is not run.

`test_names.py` still checks the commands and imports of these blocks.
"""

# The pages that change agreements or cast votes run last.
PAGE_ORDER = sorted(
    set(PAGES) - PAGES_WITH_OWN_TEST - {"README"},
    key=lambda page: (page in ("api", "governance"), page),
)


def write_input_files(directory):
    """Write the files that the blocks read, and return the earlier and the later rows."""
    simulation = simulate(1, cards=900, days=30)
    earlier = simulation.banks[0]
    later = simulation.later[0]
    for name in ("cards.csv", "earlier.csv", "2025.csv"):
        earlier.write_csv(directory / name)
    later.write_csv(directory / "2026.csv.gz", compression="gzip")
    later.write_parquet(directory / "2026.parquet")
    later.drop("is_fraud").write_csv(directory / "new.csv")
    person = {"pan": "4111111111111111", "name": "A. Bell", "birth_date": "1980-02-13"}
    location = {"lat": 52.5, "lon": 13.4, "shop_lat": 48.1, "shop_lon": 11.6, "ip": "192.0.2.7"}
    pl.DataFrame([person | location | {"paid_at": "2026-05-20"}]).write_csv(directory / "may.csv")
    (directory / "recipe.toml").write_text(list_code("masking", "toml")[0])
    return earlier, later


class BlockRunner:
    """Runs shell and Python blocks against the demo's first node."""

    def __init__(self, demo, earlier, later):
        self.nodes = demo["nodes"]
        url = self.nodes[0]["url"]
        token_file = self.nodes[0]["token_file"]
        token = Path(token_file).read_text().strip()
        Path("bank").mkdir()
        for destination in ("admin.token", "bank/admin.token"):
            shutil.copy(token_file, destination)
        for key in ("model_file", "task_file", "evidence_file"):
            shutil.copy(demo[key], ".")
        self.environment = os.environ | {
            "PATH": os.pathsep.join([str(Path(FEDLEDGER_EXECUTABLE).parent), os.environ["PATH"]]),
            "no_proxy": "127.0.0.1",
            "ID": demo["consortium"],
            "FEDLEDGER_TOKEN_FILE": token_file,
            **dict.fromkeys(["NODE", "FEDLEDGER_NODE"], url),
            **dict.fromkeys(["TOKEN", "ADMIN_TOKEN"], token),
        }
        self.namespace = {
            "client": fedledger.Client(url, Path(token_file)),
            "payment": json.loads(later.drop("is_fraud").head(1).write_json())[0],
            "frame": later,
            "earlier": earlier,
            "sign_at_other_nodes": self.sign_at_other_nodes,
        }
        self.substitutions = {
            ".venv/bin/": "",
            "--time paid_at": "--time time",
            "curl ": "curl --fail-with-body ",
            "http://127.0.0.1:8700": url,
            '"west"': repr(self.nodes[-1]["name"]),
            "# Once every participant has signed:": "sign_at_other_nodes(agreement.id)",
        }

    def sign_at_other_nodes(self, agreement_id):
        for node in self.nodes[1:]:
            with fedledger.Client(node["url"], Path(node["token_file"])) as client:
                client.agreements.sign(agreement_id, "transactions")

    def run_block(self, language, text):
        for old, new in self.substitutions.items():
            text = text.replace(old, new)
        if language == "python":
            exec(text, self.namespace)
            return
        command = ["bash", "-euo", "pipefail", "-c", text]
        result = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, (text, result.stdout, result.stderr)


@pytest.mark.slow
def test_code_blocks_run_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier, later = write_input_files(tmp_path)
    (block,) = [text for text in list_code("README", "sh") if "--keep-running" in text]
    demo_line, remaining_lines = block.replace("paid_at", "time").split("\n", 1)
    Path("fedledger-demo/run-1").mkdir(parents=True)  # As `make demo` leaves it.
    arguments = shlex.split(demo_line, comments=True)[1:]
    command = [FEDLEDGER_EXECUTABLE, *arguments, "--banks", "3", "--json"]

    with subprocess.Popen(command, stdout=subprocess.PIPE) as demo:
        try:
            runner = BlockRunner(json.loads(demo.stdout.readline()), earlier, later)
            runner.run_block("sh", remaining_lines)
            for page in PAGE_ORDER:
                for language, text in list_blocks(page, "sh", "python"):
                    if not any(substring in text for substring in EXCLUDED_BLOCKS):
                        runner.run_block(language, text)
        finally:
            demo.terminate()

    assert pl.read_csv("scores.csv").height == len(runner.namespace["scores"]) == later.height
    assert all(Path(name).stat().st_size for name in ("plans.svg", "may.masked.parquet"))
