"""Runs the installed `fedledger` command in a subprocess."""

import json
import os
import subprocess
import sys
from pathlib import Path

FEDLEDGER_EXECUTABLE = str(Path(sys.executable).with_name("fedledger"))


def run_fedledger(*arguments, code=0, env=None, command_prefix=(), **options):
    """Run `fedledger`, and assert that it exits with `code` and prints no traceback.

    Args:
        *arguments: The command line. Each argument is converted to a string.
        code: The expected exit code.
        env: Environment variables to add.
        command_prefix: A command prefix that launches the process.
        **options: Keyword arguments of `subprocess.run`.

    Returns:
        The completed process, with its output as text.
    """
    process = subprocess.run(
        [*command_prefix, FEDLEDGER_EXECUTABLE, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=400,
        env=os.environ | {"COLUMNS": "300"} | (env or {}),
        **options,
    )
    assert process.returncode == code, process.stderr
    assert "Traceback" not in process.stderr
    return process


def run_fedledger_json(*arguments, **options):
    """Run `fedledger` with `--json`, and return its single line of output, parsed."""
    (line,) = run_fedledger(*arguments, "--json", **options).stdout.splitlines()
    return json.loads(line)
