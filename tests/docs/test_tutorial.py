"""Runs the commands of docs/tutorial.md."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.command import FEDLEDGER_EXECUTABLE, run_fedledger_json
from tests.support.markdown import list_code
from tests.support.tutorial_ports import substitute_free_ports

# Banks on different machines must compute the same digest, so one node runs with generic machine
# code and different thread counts.
SHIM = f"""#!/bin/sh
case "$*" in "node --dir east "*)
    export NUMBA_CPU_NAME=generic POLARS_MAX_THREADS=3 OMP_NUM_THREADS=3 OPENBLAS_NUM_THREADS=3
    export NUMBA_NUM_THREADS=3
    touch generic;;
esac
exec "{FEDLEDGER_EXECUTABLE}" "$@"
"""


@pytest.mark.slow
def test_tutorial_runs_as_written(tmp_path):
    shim = tmp_path / "bin" / "fedledger"
    shim.parent.mkdir()
    shim.write_text(SHIM)
    shim.chmod(0o700)
    search_path = os.pathsep.join(
        [str(shim.parent), str(Path(FEDLEDGER_EXECUTABLE).parent), os.environ["PATH"]]
    )
    thread_limits = dict.fromkeys(
        ["POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"
    )

    result = subprocess.run(
        [
            "bash",
            "-euo",
            "pipefail",
            "-c",
            substitute_free_ports("".join(list_code("tutorial", "sh"))),
        ],
        cwd=tmp_path,
        env=os.environ | thread_limits | {"PATH": search_path, "no_proxy": "localhost"},
        capture_output=True,
        text=True,
        timeout=900,
    )

    logs = {log.stem: log.read_text() for log in tmp_path.glob("*.log")}
    assert result.returncode == 0, (result.stdout[-2000:], result.stderr, logs)
    assert (tmp_path / "generic").exists() and len(logs) == 6
    assert all("listening on https://" in log and "Traceback" not in log for log in logs.values())
    assert re.search(r'"version":1,.*"results":\[\{"score":0\.\d+.*"reasons"', result.stdout)
    assert "It is the consortium that you named." in result.stdout
    assert re.search(r"ravi .*/votes +200 +RollBack model=fraud version=1", result.stdout)
    (served,) = json.loads(re.search(r"^\[\{.*$", result.stdout, re.MULTILINE)[0])

    report = run_fedledger_json("verify", tmp_path / "evidence.zip")
    assert report["members"]["west"] == "removed"
    trainers = [version["trained_by"] for version in report["versions"]]
    assert trainers == [list(report["members"])] * 2
    assert [change["champion"] for change in report["decisions"]] == [1, 2, 1]
    assert report["versions"][0]["file_included"]
    assert served["digest"] == report["versions"][0]["digest"]
