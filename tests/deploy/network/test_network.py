"""Tests of the files for Besu and Compose. Neither Besu nor a container is started."""

import ipaddress
import json
import os
import shlex
import shutil
import subprocess
import tomllib

import pytest
import rlp
import typer
import yaml
from typer.testing import CliRunner

from fedledger.cli.main import app
from fedledger_deploy.network.besu import Validator, encode_extra_data, write_network
from fedledger_registry import errors
from fedledger_registry.identity import KeySigner
from tests.support.paths import PROJECT_ROOT

COMPOSE = PROJECT_ROOT / "deploy" / "compose.yaml"
SERVICES = yaml.safe_load(COMPOSE.read_text())["services"]
BANKS = ["north", "south", "east", "west"]


@pytest.fixture
def validators(tmp_path):
    return [
        Validator.from_key_file(tmp_path / f"{name}.key", name, f"10.0.0.{number}", 30303)
        for number, name in enumerate(BANKS, 1)
    ]


def test_extra_data_matches_besu_documentation_example():
    addresses = [
        "4592c8e45706cc08b8f44b11e43cba0cfc5892cb",
        "06e23768a0f59cf365e18c2e0c89e151bcdedc70",
        "c5327f96ee02d7bcbc1bf1236b8c15148971e1de",
        "ab5e7f4061c605820d3744227eed91ff8e2c8908",
    ]
    assert encode_extra_data(addresses) == (
        "0xf87aa00000000000000000000000000000000000000000000000000000000000000000f854944592c8e457"
        "06cc08b8f44b11e43cba0cfc5892cb9406e23768a0f59cf365e18c2e0c89e151bcdedc7094c5327f96ee02d7"
        "bcbc1bf1236b8c15148971e1de94ab5e7f4061c605820d3744227eed91ff8e2c8908c080c0"
    )


def test_validator_key_is_created_once_and_matches_validator_address(tmp_path):
    validator = Validator.from_key_file(tmp_path / "key", "north", "fd00::1", 30304)
    assert Validator.from_key_file(tmp_path / "key", "north", "fd00::1", 30304) == validator
    assert KeySigner.load(tmp_path / "key").address == validator.address
    assert validator.enode == f"enode://{validator.public_key}@[fd00::1]:30304"
    assert len((tmp_path / "key").read_text().splitlines()) == 1
    assert not (tmp_path / "key").stat().st_mode & 0o077


def test_network_files_are_deterministic_and_hold_no_private_key(validators, tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    assert write_network(first, validators, 4242, 2) == write_network(
        second, validators[::-1], 4242, 2
    )
    files = {path.name: path.read_text() for path in first.iterdir()}
    assert files == {path.name: path.read_text() for path in second.iterdir()}
    keys = [KeySigner.load(path) for path in tmp_path.glob("*.key")]
    assert not any(key.secret.hex() in text for key in keys for text in files.values())

    settings = tomllib.loads(files["besu-east.toml"])
    genesis = json.loads(files[settings["genesis-file"]])
    addresses = rlp.decode(bytes.fromhex(genesis["extraData"][2:]))[1]
    assert ["0x" + address.hex() for address in addresses] == sorted(key.address for key in keys)
    peers = json.loads(files[settings["static-nodes-file"]])
    allowed = tomllib.loads(files[settings["permissions-nodes-config-file"]])["nodes-allowlist"]
    assert set(peers) == set(allowed) == {validator.enode for validator in validators}
    assert (settings["p2p-host"], settings["rpc-http-host"]) == ("10.0.0.3", "127.0.0.1")


def test_invalid_network_is_rejected(validators, tmp_path):
    duplicate = validators[0].model_copy(update={"name": "duplicate", "port": 1})
    cases = (validators[:3], "needs 4"), ([*validators, duplicate], "the same key")
    for invalid_validators, cause in cases:
        with pytest.raises(errors.InvalidInputError, match=cause):
            write_network(tmp_path / "network", invalid_validators, 4242, 2)
    with pytest.raises(errors.ConflictError, match="not empty"):
        write_network(tmp_path, validators, 4242, 2)
    for ip in ("bank.example", "0.0.0.0"):
        with pytest.raises(errors.InvalidInputError, match="ip"):
            Validator.from_key_file(tmp_path / "new.key", "north", ip, 30303)
    assert not (tmp_path / "new.key").exists()
    off_curve = validators[0].to_bytes().replace(validators[0].public_key.encode(), b"1" * 128)
    with pytest.raises(errors.InvalidInputError, match="public_key"):
        Validator.from_bytes(off_curve)


@pytest.mark.parametrize("name", [name for name in SERVICES if "build" in SERVICES[name]])
def test_compose_command_parses_and_finds_its_secrets(name, tmp_path, monkeypatch):
    service = SERVICES[name]
    (tmp_path / "run/secrets").mkdir(parents=True)
    (tmp_path / "data").mkdir()
    for secret in service.get("secrets", []):
        (tmp_path / "run/secrets" / secret["target"]).touch()
    for party in [*BANKS, "hub"]:
        (tmp_path / "data" / f"{party}.card").touch()
    monkeypatch.chdir(tmp_path / "data")

    def to_host_path(argument):
        return f"{tmp_path}{argument}" if argument.startswith("/") else argument

    for variable, value in service.get("environment", {}).items():
        monkeypatch.setenv(variable, to_host_path(value))
    command, *arguments = map(to_host_path, shlex.split(service["command"]))
    options = typer.main.get_command(app).commands[command].make_context(command, arguments).params
    assert options.get("host", "127.0.0.1") == "127.0.0.1" or options["tls_certificate"]


def test_services_are_unprivileged_and_publish_only_on_loopback():
    assert all(service["user"] == "${SITE_USER:-1000:1000}" for service in SERVICES.values())
    for bank in BANKS:
        validator = SERVICES[f"validator-{bank}"]
        assert validator["environment"]["BESU_RPC_HTTP_HOST"] == "127.0.0.1"
        assert SERVICES[bank]["network_mode"] == f"service:validator-{bank}"
    for service in SERVICES.values():
        for host, _, container_port in (port.split(":") for port in service.get("ports", [])):
            assert ipaddress.ip_address(host).is_loopback and container_port != "8545"


def test_compose_accepts_the_file(tmp_path):
    if not (program := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not on the path")
    command = [program, "--file", COMPOSE, "--profile", "once", "config", "--format", "json"]
    environment = os.environ | {"SITE": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["services"].keys() == SERVICES.keys()


@pytest.mark.parametrize(
    ("command", "expected_help"),
    [("node", "Run a bank's node"), ("node backup", "encrypted"), ("deploy besu", "QBFT")],
)
def test_two_word_command_does_not_shadow_its_parent(command, expected_help):
    assert expected_help in CliRunner().invoke(app, [*command.split(), "--help"]).stdout
