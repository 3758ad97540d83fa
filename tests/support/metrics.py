"""Reading a node's Prometheus metrics, and running promtool."""

import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.paths import PROJECT_ROOT

ALERT_RULES_FILE = PROJECT_ROOT / "deploy" / "prometheus" / "alerts.yml"


def run_promtool(*arguments, stdin=""):
    """Run promtool with `arguments`, and assert that it succeeds."""
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    result = subprocess.run(
        ["promtool", *arguments], input=stdin, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


def get_sample_values(client, name, **labels):
    """Scrape the node of `client`, and return the values of the series `name` with `labels`."""
    families = text_string_to_metric_families(client.monitoring.metrics())
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return [sample.value for sample in samples if labels.items() <= sample.labels.items()]
