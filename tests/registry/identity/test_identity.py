"""Tests of signers and keystores."""

import dataclasses
import json
import random

import pytest
from eth_keys.backends import NativeECCBackend
from typer.testing import CliRunner

from fedledger.cli.main import app
from fedledger_registry.errors import (
    ConflictError,
    IntegrityError,
    InvalidInputError,
    TooLargeError,
    UnauthenticatedError,
)
from fedledger_registry.identity import (
    Identity,
    KeySigner,
    RandomSecret,
    load_identity,
    save_identity,
)
from fedledger_registry.ledger.external_signer import ExternalSigner
from fedledger_registry.statements import kinds
from fedledger_registry.statements.codec import CODECS
from fedledger_registry.statements.signatures import is_authentic
from fedledger_registry.statements.signed import Domain, SignedStatement, UnsignedStatement
from tests.support.ethereum import Account
from tests.support.rpc import running_rpc_server

CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141


def create_unsigned(kind, signer):
    rng = random.Random(kind.type_name)
    generators = {
        "uint256": lambda: rng.getrandbits(200),
        "bytes32": lambda: rng.randbytes(32).hex(),
        "address": lambda: "0x" + rng.randbytes(20).hex(),
        "string": lambda: f"Zürich {rng.random()}",
        "bool": lambda: True,
    }
    types = CODECS[kind].members
    names = [field.name for field in dataclasses.fields(kind)]
    statement = kind(**{name: generators[types[name]]() for name in names})
    domain = Domain(generators["bytes32"](), 31337, generators["address"]())
    return UnsignedStatement(domain, statement, signer.address, 7, 2**39, generators["bytes32"]())


def run_external_signer(secret):
    """Serve an external signer that uses eth-account's EIP-712 encoder."""

    def handle_request(method, params):
        assert method == "eth_signTypedData"
        signed = Account.sign_typed_data(secret, full_message=params[1])
        return {"result": signed.signature.to_0x_hex()}

    return running_rpc_server(handle_request)


def test_signatures_match_eth_account_typed_data_for_every_statement_type():
    key = KeySigner()
    with run_external_signer(key.secret) as url:
        external = ExternalSigner(url, key.address)
        for kind in kinds.KINDS:
            assert external.sign(create_unsigned(kind, key)) == key.sign(create_unsigned(kind, key))


def test_contract_accepts_an_external_signer(banks):
    key = banks.members[0].signer
    with run_external_signer(key.secret) as url:
        banks.ledger.submit(ExternalSigner(url, key.address), kinds.Leave())
    assert banks.ledger.state.active_member_ids == {2, 3}


def test_external_signer_with_another_key_is_detected():
    key = KeySigner()
    with (
        run_external_signer(KeySigner().secret) as url,
        pytest.raises(IntegrityError, match="not a signature"),
    ):
        ExternalSigner(url, key.address).sign(create_unsigned(kinds.Leave, key))


def test_high_s_signature_is_not_authentic():
    key = KeySigner()
    signed = key.sign(create_unsigned(kinds.Leave, key))
    r, s, v = signed.signature[:32], signed.signature[32:64], signed.signature[64]
    high_s_signature = r + (CURVE_ORDER - int.from_bytes(s)).to_bytes(32) + bytes([55 - v])
    assert is_authentic(signed)
    assert not is_authentic(SignedStatement(signed.payload, high_s_signature))


@pytest.mark.parametrize(
    ("secret", "wrong_secret"), [("long enough", "long enougH"), (RandomSecret(), RandomSecret())]
)
def test_keystore_keeps_old_exchange_keys_and_needs_its_secret(tmp_path, secret, wrong_secret):
    path = tmp_path / "keys.json"
    first = Identity()
    identity = first.derive_rotated()
    save_identity(path, identity, secret)
    loaded = load_identity(path, secret)
    assert loaded.to_public("bank") == identity.to_public("bank") != first.to_public("bank")
    assert loaded.exchange_keys[1].private_bytes_raw() == first.exchange_keys[0].private_bytes_raw()
    assert identity.signer.secret.hex() not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0
    with pytest.raises(UnauthenticatedError, match="did not open"):
        load_identity(path, wrong_secret)


def test_keystore_for_an_external_signer_needs_that_signer(tmp_path):
    path = tmp_path / "keys.json"
    secret = RandomSecret()
    identity = Identity(ExternalSigner("http://127.0.0.1:1", KeySigner().address))
    save_identity(path, identity, secret)
    assert load_identity(path, secret, identity.signer).to_public("bank") == identity.to_public(
        "bank"
    )
    for signer in (None, KeySigner()):
        with pytest.raises(InvalidInputError, match=identity.address):
            load_identity(path, secret, signer)


def test_short_password_and_newer_keystore_format_are_rejected(tmp_path):
    path = tmp_path / "keys.json"
    secret = RandomSecret()
    with pytest.raises(InvalidInputError, match="8 characters"):
        save_identity(path, Identity(), "")
    save_identity(path, Identity(), secret)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(InvalidInputError, match="format version"):
        load_identity(path, secret)


def test_string_that_is_not_utf8_can_be_signed():
    key = KeySigner()
    statement = kinds.ReplaceHub(key.address, "https://\udcff", 0)
    unsigned = dataclasses.replace(create_unsigned(kinds.Leave, key), statement=statement)
    assert is_authentic(key.sign(unsigned))


def write_v3_keystore(path, key, password, kdf="scrypt"):
    path.write_text(json.dumps(Account.encrypt(key.secret, password, kdf=kdf, iterations=16)))
    return path


def test_no_key_reaches_the_pure_python_curve(chain, tmp_path, monkeypatch):
    keystore = write_v3_keystore(tmp_path / "v3.json", KeySigner(), "password")

    def fail(*_):
        raise AssertionError("the pure-Python backend was called")

    for name in vars(NativeECCBackend):
        if not name.startswith("_"):
            monkeypatch.setattr(NativeECCBackend, name, fail)
    with pytest.raises(AssertionError, match="pure-Python"):
        Account.from_key(KeySigner().secret)

    banks = chain.deploy_consortium([Identity(KeySigner.load(keystore, "password"))])
    with banks.ledger:
        banks.submit_as(1, kinds.RegisterLocal("own", "ab" * 32))
    assert len(banks.ledger.state.records) == 1


@pytest.mark.parametrize("kdf", ["scrypt", "pbkdf2"])
def test_v3_keystore_needs_its_password(tmp_path, kdf):
    key = KeySigner()
    path = write_v3_keystore(tmp_path / "v3.json", key, "pass word", kdf)
    assert KeySigner.load(path, "pass word").address == key.address
    with pytest.raises(UnauthenticatedError, match="Check its password"):
        KeySigner.load(path, "another")
    with pytest.raises(InvalidInputError, match="is encrypted"):
        KeySigner.load(path)


@pytest.mark.parametrize(
    ("kdf", "parameters", "error_type", "message"),
    [
        ("scrypt", {"n": 2**21}, TooLargeError, "n . r . p to 16,777,216, .* limit of 8,388,608"),
        ("scrypt", {"N": 2**40}, TooLargeError, "n . r . p to"),
        ("scrypt", {"n": 2**18, "p": 5}, TooLargeError, "n . r . p to"),
        ("scrypt", {"n": 2, "p": 2**19}, TooLargeError, "scrypt's r . p to"),
        ("scrypt", {"dklen": 2**30}, TooLargeError, "dklen to"),
        ("pbkdf2", {"c": 10_000_001}, TooLargeError, "c to 10,000,001"),
        ("pbkdf2", {"dklen": 65}, TooLargeError, "dklen to 65"),
        ("scrypt", {"n": 2**40, "p": -1}, InvalidInputError, "neither"),
        ("scrypt", {"n": "16"}, InvalidInputError, "neither"),
        ("pbkdf2", {"c": float("nan")}, InvalidInputError, "neither"),
    ],
)
def test_v3_keystore_cost_is_checked_before_key_derivation(
    tmp_path, monkeypatch, kdf, parameters, error_type, message
):
    path = write_v3_keystore(tmp_path / "v3.json", KeySigner(), "password", kdf)
    keystore = json.loads(path.read_text())
    keystore["crypto"]["kdfparams"] |= parameters
    path.write_text(json.dumps(keystore))
    monkeypatch.setattr(Account, "decrypt", lambda *_: pytest.fail("the key was derived"))
    with pytest.raises(error_type, match=message):
        KeySigner.load(path, "password")


def test_v3_keystore_with_default_cost_and_capitalized_crypto_key_is_accepted(tmp_path):
    key = KeySigner()
    keystore = Account.encrypt(key.secret, "password")
    keystore["Crypto"] = keystore.pop("crypto")
    (tmp_path / "v3.json").write_text(json.dumps(keystore))
    assert KeySigner.load(tmp_path / "v3.json", "password").address == key.address


@pytest.mark.parametrize(
    "content",
    [b"", b"zz", b"\xff", b"00" * 32, b"ab" * 31, b"{", b'{"version": 3}', b'{"format": 1}'],
)
def test_malformed_key_file_is_rejected(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(InvalidInputError, match="neither a private key in hex nor"):
        KeySigner.load(tmp_path / "key", "password")


def test_key_command_imports_a_v3_keystore_but_never_overwrites_a_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "password").write_text("long enough\n")
    (tmp_path / "v3.password").write_text(" with spaces \n")
    command = "key keys.json --name north --password-file password --import-key-file v3.json"
    key = KeySigner()
    write_v3_keystore(tmp_path / "v3.json", key, " with spaces ")
    result = CliRunner().invoke(app, f"{command} --import-password-file v3.password")
    assert json.loads(result.stdout)["address"] == key.address

    write_v3_keystore(tmp_path / "v3.json", KeySigner(), "prompted")
    result = CliRunner().invoke(app, command, input="prompted\n")
    assert isinstance(result.exception, ConflictError)
    assert load_identity(tmp_path / "keys.json", "long enough").signer.secret == key.secret
