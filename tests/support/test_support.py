import subprocess
import sys

import pytest

from tests.support.paths import PROJECT_ROOT
from tests.support.waiting import wait_until

SKIPPING_MODULES = {
    "marker": "import pytest\n@pytest.mark.skip\ndef test_nothing(): ...\ndef test_other(): ...",
    "call": "import pytest\ndef test_nothing(): pytest.skip()\ndef test_other(): ...",
    "import": "import pytest\npytest.importorskip('no_such_module')",
}


def test_wait_until_reports_its_condition_and_last_result():
    pending_items = []
    with pytest.raises(AssertionError, match=r"lambda: pending_items.*last result was \[\]"):
        wait_until(lambda: pending_items, timeout=0)


@pytest.mark.parametrize("source", SKIPPING_MODULES.values(), ids=SKIPPING_MODULES)
def test_fail_on_skip_turns_a_skip_into_a_failure(tmp_path, source):
    (tmp_path / "test_skipping.py").write_text(source)
    (tmp_path / "test_passing.py").write_text("def test_passing(): ...")

    def run_pytest(*options):
        command = [sys.executable, "-m", "pytest", "-p", "tests.support.fail_on_skip", tmp_path]
        root = PROJECT_ROOT
        return subprocess.run([*command, *options], cwd=root, capture_output=True, text=True)

    assert run_pytest().returncode == 0
    strict = run_pytest("--fail-on-skip")
    assert strict.returncode != 0
    assert "Skipped under --fail-on-skip" in strict.stdout
