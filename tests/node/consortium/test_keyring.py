"""Key rotation in a node's keyring, and the ledger client's checks on a node's requests."""

import pytest

from fedledger_node.consortium.keyring import Keyring
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.errors import InvalidInputError, NewerFormatError, NotFoundError
from fedledger_registry.identity import Identity, KeySigner, RandomSecret, save_identity
from fedledger_registry.identity.keystore import AbsentSigner
from fedledger_registry.statements import kinds
from tests.support.chain import run_test_chain

SECRET = RandomSecret(bytes(32))


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    with run_test_chain(tmp_path_factory.mktemp("chain")) as chain:
        yield chain


@pytest.fixture
def banks(chain):
    banks = chain.deploy_consortium(3)
    with banks.ledger:
        yield banks


@pytest.fixture
def directory(tmp_path):
    return NodeDirectory(tmp_path)


def test_rotation_completes_after_restart_once_ledger_records_it(banks, directory):
    save_identity(directory.keystore, banks.members[0], SECRET)
    state = banks.ledger.sync()
    keyring = Keyring(directory, SECRET)
    new_keys = keyring.prepare_rotation(state, None)
    keyring.save_pending(new_keys)

    restarted = Keyring(directory, SECRET)
    assert restarted.get_identity(state).address == banks.members[0].address
    with pytest.raises(InvalidInputError, match=f"rotation to {new_keys.address} is unfinished"):
        restarted.prepare_rotation(state, KeySigner().address)

    banks.submit_as(1, kinds.RotateKeys(new_keys.address, new_keys.exchange_key))
    assert restarted.get_identity(banks.ledger.state).address == new_keys.address
    assert list(directory.path.iterdir()) == [directory.keystore]
    assert Keyring(directory, SECRET).get_identity(state).address == new_keys.address


def test_external_signer_rotates_only_to_key_that_it_holds(banks, directory):
    old_keys = KeySigner()
    new_keys = KeySigner()
    state = banks.ledger.sync()
    save_identity(directory.keystore, Identity(AbsentSigner(old_keys.address)), SECRET)
    with pytest.raises(InvalidInputError, match="external signer, and this node has none"):
        Keyring(directory, SECRET)

    keyring = Keyring(
        directory, SECRET, {old_keys.address: old_keys, new_keys.address: new_keys}.__getitem__
    )
    with pytest.raises(InvalidInputError, match="signs through an external signer"):
        keyring.prepare_rotation(state, None)
    assert keyring.prepare_rotation(state, new_keys.address).signer is new_keys


def test_head_file_with_newer_format_is_rejected(banks, tmp_path):
    (head_file := tmp_path / "head").write_text(f"2 {'0' * 64}\n")
    with pytest.raises(NewerFormatError, match="format version 2"):
        banks.create_client(witness=head_file)


def test_agreement_lookup_rejects_unrelated_transaction(banks):
    banks.create_agreement()
    transaction = banks.submit_as(1, kinds.RegisterLocal("own", "ab" * 32))
    with pytest.raises(NotFoundError, match="created no"):
        banks.ledger.state.get_agreement_by_transaction(transaction)
