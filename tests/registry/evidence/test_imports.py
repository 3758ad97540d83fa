"""Replay, the verifier and the embedded chain do not load libraries that they must not need."""

import subprocess
import sys

import pytest

ETHEREUM_LIBRARIES = {"web3", "eth_account"}
IO_MODULES = {
    "sqlite3",
    "urllib3",
    "fedledger_registry.http",
    "fedledger_registry.hub",
    "fedledger_registry.ledger.client",
}


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        (
            "fedledger_registry.replay.transition",
            ETHEREUM_LIBRARIES | IO_MODULES | {"fedledger_registry.ledger"},
        ),
        ("fedledger_registry.evidence.verify", ETHEREUM_LIBRARIES | IO_MODULES),
        ("fedledger_deploy.chain.gateway", ETHEREUM_LIBRARIES),
    ],
    ids=["replay", "verifier", "embedded chain"],
)
def test_import_loads_no_forbidden_module(module, forbidden_modules):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded_modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert module in loaded_modules
    assert not loaded_modules & forbidden_modules
