import pytest

from tests.support.chain import run_test_chain
from tests.support.hub import run_test_hub


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    with run_test_chain(tmp_path_factory.mktemp("chain")) as chain:
        yield chain


@pytest.fixture
def banks(chain):
    return chain.deploy_consortium(4)


@pytest.fixture
def hub(banks, tmp_path):
    with run_test_hub(banks, tmp_path / "hub") as hub:
        yield hub
