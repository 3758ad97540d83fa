import pytest

from tests.support.networks import NETWORKS, run_network


@pytest.fixture(scope="package", params=NETWORKS)
def chain(request, tmp_path_factory):
    with run_network(request.param, tmp_path_factory.mktemp("chain")) as chain:
        yield chain


@pytest.fixture
def banks(chain):
    banks = chain.deploy_consortium(3)
    with banks.ledger:
        yield banks
