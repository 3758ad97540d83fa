"""The Solidity declarations that are generated from Python's."""

from dataclasses import dataclass

import pytest

from fedledger_deploy.contracts.build import compile_ledger, read_sources
from fedledger_deploy.contracts.generate import generate_statements_source
from fedledger_registry.statements import codec, kinds
from tests.support.differential import DIGEST, DifferentialLedger
from tests.support.paths import PROJECT_ROOT

STATEMENTS_SOURCE = "contracts/Statements.sol"


@dataclass(frozen=True)
class UnhandledStatement(kinds.Statement):
    """A new type that has no rule. It has the fields of `RegisterLocal`, so it decodes as one."""

    eip712_type = "Unhandled(bytes32 digest,string model,string hyperparameters)"

    model: str
    digest: str
    hyperparameters: str


def test_committed_declarations_match_generated_source():
    assert (PROJECT_ROOT / STATEMENTS_SOURCE).read_text() == generate_statements_source()


def test_generated_source_does_not_depend_on_python_class_names():
    expected = generate_statements_source()
    class_names = {kind: kind.__name__ for kind in kinds.KINDS}
    try:
        for kind in class_names:
            kind.__name__ = "Renamed"
        assert generate_statements_source() == expected
    finally:  # monkeypatch cannot restore a class's `__name__`.
        for kind, class_name in class_names.items():
            kind.__name__ = class_name


@pytest.mark.slow
def test_declared_statement_type_without_rule_reverts(anvil, monkeypatch):
    if not (PROJECT_ROOT / "node_modules" / "solc").is_dir():
        pytest.skip("solc is not installed: run `npm ci --ignore-scripts`")
    monkeypatch.chdir(PROJECT_ROOT)
    monkeypatch.setattr(codec, "KINDS", (*kinds.KINDS, UnhandledStatement))
    monkeypatch.setitem(codec.CODECS, UnhandledStatement, codec.StatementCodec(UnhandledStatement))
    artifact = compile_ledger(read_sources() | {STATEMENTS_SOURCE: generate_statements_source()})
    ledger = DifferentialLedger(anvil, bytecode=artifact["bytecode"])
    statement = UnhandledStatement("fraud", DIGEST, "")

    # The contract knows the type's layout, since it reaches the membership check.
    assert "active member" in ledger.expect_rejection(ledger.create_key(), statement).cause
    assert "type is unknown" in ledger.expect_rejection(1, statement).cause
    ledger.submit(1, kinds.RegisterLocal("fraud", DIGEST))
    ledger.assert_states_match()
