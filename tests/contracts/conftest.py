from contextlib import closing
from types import SimpleNamespace

import pytest

from fedledger_deploy.chain.anvil import Anvil
from tests.support.differential import DifferentialLedger
from tests.support.networks import (
    EXTERNAL_NETWORKS,
    ManuallyMinedChain,
    run_besu_emulator,
    run_network,
)


@pytest.fixture
def anvil():
    with closing(Anvil()) as anvil:
        yield anvil


@pytest.fixture(scope="package", params=["anvil", *EXTERNAL_NETWORKS])
def evm(request, tmp_path_factory):
    """A chain that mines only on request. Each test deploys its own ledger on it."""
    if request.param == "anvil":
        with closing(Anvil()) as anvil:
            yield anvil
    elif request.param == "besu":
        with run_besu_emulator(block_seconds=None) as besu:

            def send_request(method, *params):
                return (
                    besu.send_request(method, *params)
                    if method == "evm_mine"
                    else besu(method, params)
                )

            yield SimpleNamespace(send_request=send_request)
    else:
        with run_network(request.param, tmp_path_factory.mktemp("evm")) as chain:
            yield ManuallyMinedChain(request.param, chain)


@pytest.fixture
def ledger(evm):
    ledger = DifferentialLedger(evm)
    yield ledger
    ledger.assert_states_match()
