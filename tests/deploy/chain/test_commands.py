"""The documented commands that create keys and deploy a consortium."""

import pytest
from typer.testing import CliRunner

from fedledger.cli.chain import app
from fedledger_registry.errors import ConflictError, InvalidInputError
from fedledger_registry.identity import Identity, load_identity
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.statements import kinds
from tests.support.chain import run_test_chain


def run_command(command_line):
    return CliRunner().invoke(app, command_line.split(), catch_exceptions=False).stdout


def test_key_and_deploy_commands_create_usable_consortium(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "password").write_text("a long password\n")
    card_json = run_command("key keys.json --name north --password-file password")
    assert run_command("key keys.json --name north --password-file password") == card_json
    (tmp_path / "north.json").write_text(card_json)
    for name in ("south", "hub"):
        (tmp_path / f"{name}.json").write_text(Identity().to_public(name).model_dump_json())

    with run_test_chain(tmp_path / "chain") as chain:
        deploy_command = f"deploy --rpc {chain.url} --rpc-token-file chain/token"
        deploy_command += " --hub-card hub.json --hub-url https://hub.example north.json"
        with pytest.raises(InvalidInputError, match="same name"):
            run_command(f"{deploy_command} north.json")
        with pytest.raises(InvalidInputError, match="The card password"):
            run_command(f"{deploy_command} password")
        output = run_command(f"{deploy_command} south.json")
        with pytest.raises(ConflictError, match="exists"):
            run_command(f"{deploy_command} south.json")

        consortium = Consortium.load(tmp_path / "consortium.json")
        assert consortium.id in output
        with Ledger(consortium) as ledger:
            identity = load_identity(tmp_path / "keys.json", "a long password")
            ledger.submit(identity.signer, kinds.Leave())
            assert ledger.state.get_member_names(ledger.state.active_member_ids) == ["south"]
