"""Runs the commands of docs/operations.md, after the tutorial's first steps."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from fedledger_registry.artifacts.s3 import S3Settings
from tests.support.command import FEDLEDGER_EXECUTABLE
from tests.support.markdown import list_code
from tests.support.paths import PROJECT_ROOT
from tests.support.tutorial_ports import substitute_free_ports


def test_s3_example_is_valid_with_and_without_commented_defaults():
    (example,) = list_code("operations", "toml")
    for text in (example, re.sub("(?m)^# ", "", example)):
        settings = S3Settings(**tomllib.loads(text))
        assert (settings.region, settings.prefix) == ("us-east-1", "fedledger/")


@pytest.mark.slow
def test_operations_page_runs_as_written(tmp_path):
    setup_blocks = list_code("tutorial", "sh", before_heading="## 5. ")
    script = "".join([*setup_blocks, *list_code("operations", "sh"), "kill $(cat ./*.pid); wait"])
    search_path = os.pathsep.join([str(Path(FEDLEDGER_EXECUTABLE).parent), os.environ["PATH"]])

    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", substitute_free_ports(script)],
        cwd=tmp_path,
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
        timeout=900,
    )

    logs = {log.stem: log.read_text() for log in tmp_path.glob("*.log")}
    assert result.returncode == 0, (result.stdout[-2000:], result.stderr, logs)
    assert not any("Traceback" in log for log in logs.values())
    assert "backups/north-1 is intact" in result.stdout and "Erased snapshots: 1." in result.stdout
    assert_site_matches_compose_file(tmp_path / "site")


def assert_site_matches_compose_file(site):
    text = (PROJECT_ROOT / "deploy" / "compose.yaml").read_text()
    for name in re.findall(r'\$\{SITE[^_}]*\}/([^":]+)', text):
        assert (site / name).exists()
    peers = "".join(json.loads((site / "network" / "static-nodes.json").read_text()))
    for service in yaml.safe_load(text)["services"].values():
        if config_file := re.match(r"--config-file=(\S+)", service["command"]):
            ip = service["networks"]["consortium"]["ipv4_address"]
            assert tomllib.loads((site / "network" / config_file[1]).read_text())["p2p-host"] == ip
            assert f"@{ip}:30303" in peers
