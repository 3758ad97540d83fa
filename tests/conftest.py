import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.fail_on_skip"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """Return a function that finds a file in `FEDLEDGER_DATA`, or else skips the test."""

    def find_file(name):
        path = Path(os.environ.get("FEDLEDGER_DATA", "data")) / name
        if not path.is_file():
            pytest.skip(f"{name} is not in the directory that FEDLEDGER_DATA names")
        return path.resolve()

    return find_file


@pytest.fixture(scope="session")
def nodes(tmp_path_factory):
    """Four banks, shared by the tests that change no membership and stop no process."""
    from tests.support.nodes import run_nodes

    with run_nodes(tmp_path_factory.mktemp("nodes"), banks=4) as running:
        yield running
