import pytest

from tests.system.faults.harness import FaultHarness


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    """A consortium that the module's tests share. Each test must leave every process running."""
    with FaultHarness(tmp_path_factory.mktemp("consortium")) as harness:
        harness.start_consortium()
        yield harness
