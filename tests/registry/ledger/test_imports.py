"""Tests of which commands import web3 and eth-account, and of those imports' side effects."""

import os
import re
import subprocess
import sys

import pytest

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.evidence.export import export_evidence
from fedledger_registry.statements import kinds
from tests.support.chain import run_test_chain
from tests.support.command import FEDLEDGER_EXECUTABLE

ETHEREUM_PACKAGES = {"web3", "eth_account", "eth_keys"}


def get_imported_packages(*command):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-2000:]
    return set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))


def test_help_imports_no_ethereum_library():
    assert not get_imported_packages(FEDLEDGER_EXECUTABLE, "--help") & ETHEREUM_PACKAGES


def test_rest_client_and_offline_scoring_import_no_ethereum_library():
    code = (
        "from fedledger import Client, load_model; import fedledger.cli.model_files; "
        "from fedledger_node.schemas import agreements, members, rounds, scoring"
    )
    assert not get_imported_packages(sys.executable, "-c", code) & ETHEREUM_PACKAGES


def test_verify_imports_web3_only_to_compare_with_a_chain(tmp_path):
    with run_test_chain(tmp_path / "chain") as chain:
        banks = chain.deploy_consortium(1)
        banks.submit_as(1, kinds.RegisterLocal("own", compute_sha256(b"model")))
        evidence = export_evidence(banks.ledger, banks.members[0].signer, [b"model"], "")
        (tmp_path / "evidence.zip").write_bytes(evidence)
        banks.consortium.save(tmp_path / "consortium.json")
        command = FEDLEDGER_EXECUTABLE, "verify", tmp_path / "evidence.zip"
        assert not get_imported_packages(*command) & ETHEREUM_PACKAGES
        assert "web3" in get_imported_packages(*command, "--chain", tmp_path / "consortium.json")


@pytest.mark.parametrize("module", ["ledger.abi", "ledger.client", "ledger.external_signer"])
def test_import_keeps_the_recursion_limit(module):
    code = (
        "import sys; limit = sys.getrecursionlimit(); "
        f"import fedledger_registry.{module}; assert sys.getrecursionlimit() == limit"
    )
    assert "py_ecc" in get_imported_packages(sys.executable, "-c", code)
