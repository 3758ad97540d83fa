"""The validators, genesis and configuration of a Besu QBFT network with free gas."""

import json
from collections.abc import Iterable, Sequence
from ipaddress import IPv6Address
from pathlib import Path
from typing import Annotated, Self

import rlp  # type: ignore[import-untyped]
import tomli_w
from btclib_secp256k1.keys import pubkey_verify
from pydantic import Field, IPvAnyAddress, ValidationError, field_validator

from fedledger_deploy.storage.network import (
    GENESIS_FILE,
    PERMISSIONS_FILE,
    STATIC_NODES_FILE,
    get_config_file_name,
)
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import ConflictError, InvalidInputError
from fedledger_registry.identity.signer import KeySigner
from fedledger_registry.statements.signatures import derive_address
from fedledger_registry.statements.values import ZERO_ADDRESS, Name
from fedledger_registry.storage.documents import VersionedDocument
from fedledger_registry.storage.files import write_atomically

MIN_VALIDATORS = 4
"""The number of validators that QBFT needs to tolerate one Byzantine fault."""

_BLOCK_GAS_LIMIT = 30_000_000
_BFT_MIX_HASH = "0x63746963616c2062797a616e74696e65206661756c7420746f6c6572616e6365"


class Validator(VersionedDocument):
    """A validator's name, public key and endpoint. Its private key stays at its bank."""

    subject = "validator's card"

    name: Name
    public_key: Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]
    ip: IPvAnyAddress
    """The address that the other validators see. Besu supports host names only experimentally."""
    port: Annotated[int, Field(ge=1, le=65535)]

    @field_validator("public_key")
    @classmethod
    def _validate_public_key(cls, key: str) -> str:
        if not pubkey_verify(bytes.fromhex("04" + key)):
            raise ValueError("it is not a point on secp256k1")
        return key

    @field_validator("ip")
    @classmethod
    def _validate_ip(cls, ip: IPvAnyAddress) -> IPvAnyAddress:
        if ip.is_unspecified or ip.is_multicast:
            raise ValueError(f"{ip} is not a unicast address that other validators can reach")
        return ip

    @classmethod
    def from_key_file(cls, key_file: Path, name: str, ip: str, port: int) -> Self:
        """Return the validator `name` at `ip` and `port`, with the key in `key_file`.

        If `key_file` does not exist, a key is generated and written in Besu's format.

        Raises:
            InvalidInputError: An argument or the key is invalid. No file is written.
        """
        key = KeySigner.load(key_file) if key_file.exists() else KeySigner()
        fields = {"name": name, "public_key": key.public_key.hex(), "ip": ip, "port": port}
        try:
            validator = cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidInputError.from_validation_error("The validator", error) from None
        if not key_file.exists():
            write_atomically(key_file, f"0x{key.secret.hex()}\n".encode())
        return validator

    @property
    def address(self) -> str:
        """The Ethereum address of the validator's key."""
        return derive_address(bytes.fromhex(self.public_key))

    @property
    def endpoint(self) -> str:
        """The IP address and port, as in a URL."""
        host = f"[{self.ip}]" if isinstance(self.ip, IPv6Address) else self.ip
        return f"{host}:{self.port}"

    @property
    def enode(self) -> str:
        """The URL by which peers connect to the validator."""
        return f"enode://{self.public_key}@{self.endpoint}"


def write_network(
    output_directory: Path, validators: Sequence[Validator], chain_id: int, block_seconds: int
) -> str:
    """Write the files of a network. They hold no secret.

    Args:
        output_directory: A new or empty directory.
        validators: The validators. Their order does not affect the files.
        chain_id: The EIP-155 chain id.
        block_seconds: The interval between blocks.

    Returns:
        The SHA-256 of the genesis file.

    Raises:
        InvalidInputError: There are too few validators, or duplicates.
        ConflictError: `output_directory` is not empty.
    """
    _check_validators(validators)
    if output_directory.exists() and any(output_directory.iterdir()):
        raise ConflictError(
            f"{output_directory} is not empty, and may belong to a running network.",
            "Change --out.",
        )
    validators = sorted(validators, key=lambda validator: validator.address)
    enodes = [validator.enode for validator in validators]
    genesis = _build_genesis(validators, chain_id, block_seconds)
    files = {
        GENESIS_FILE: json.dumps(genesis, indent=2) + "\n",
        STATIC_NODES_FILE: json.dumps(enodes, indent=2) + "\n",
        PERMISSIONS_FILE: tomli_w.dumps({"nodes-allowlist": enodes}),
    }
    for validator in validators:
        files[get_config_file_name(validator.name)] = tomli_w.dumps(_build_config(validator))
    for name, text in files.items():
        write_atomically(output_directory / name, text.encode())
    return compute_sha256(files[GENESIS_FILE].encode())


def encode_extra_data(addresses: Iterable[str]) -> str:
    """Return QBFT's genesis `extraData`: vanity bytes, `addresses`, no vote, round 0, no seals."""
    validators = [bytes.fromhex(address.removeprefix("0x")) for address in addresses]
    return "0x" + bytes(rlp.encode([bytes(32), validators, [], 0, []])).hex()


def _check_validators(validators: Sequence[Validator]) -> None:
    if len(validators) < MIN_VALIDATORS:
        raise InvalidInputError(
            f"QBFT needs {MIN_VALIDATORS} validators to tolerate a faulty one, "
            f"but {len(validators)} were given.",
            "Let the hub's operator or an auditor run one too.",
        )
    distinct_values = {
        "name": {validator.name.lower() for validator in validators},
        "key": {validator.public_key for validator in validators},
        "address and port": {validator.endpoint for validator in validators},
    }
    for attribute, values in distinct_values.items():
        if len(values) < len(validators):
            raise InvalidInputError(
                f"Two validators have the same {attribute}.", "Check the cards."
            )


def _build_genesis(
    validators: Sequence[Validator], chain_id: int, block_seconds: int
) -> dict[str, object]:
    return {
        "config": {
            "chainId": chain_id,
            "berlinBlock": 0,
            "londonBlock": 0,
            "shanghaiTime": 0,  # The contracts use PUSH0.
            "zeroBaseFee": True,
            "qbft": {
                "blockperiodseconds": block_seconds,
                "requesttimeoutseconds": 2 * block_seconds,
                "epochlength": 30_000,
            },
        },
        "nonce": "0x0",
        "timestamp": "0x0",
        "gasLimit": hex(_BLOCK_GAS_LIMIT),
        "baseFeePerGas": "0x0",
        "difficulty": "0x1",
        "mixHash": _BFT_MIX_HASH,
        "coinbase": ZERO_ADDRESS,
        "extraData": encode_extra_data(validator.address for validator in validators),
        "alloc": {},
    }


def _build_config(validator: Validator) -> dict[str, object]:
    """Return Besu's options. Its paths are relative, so Besu must start in the files' directory."""
    return {
        "genesis-file": GENESIS_FILE,
        "sync-mode": "FULL",
        "sync-min-peers": 1,
        "min-gas-price": 0,
        # Fedledger's senders hold no ether, so this check would exclude them from every block.
        "tx-pool-enable-balance-check": False,
        "p2p-host": str(validator.ip),
        "p2p-port": validator.port,
        "nat-method": "NONE",
        "discovery-enabled": False,
        "static-nodes-file": STATIC_NODES_FILE,
        # Besu matches a peer to the allowlist by its IP address and port, not by its key.
        "permissions-nodes-config-file-enabled": True,
        "permissions-nodes-config-file": PERMISSIONS_FILE,
        "rpc-http-enabled": True,
        "rpc-http-host": "127.0.0.1",
        "rpc-http-port": 8545,
        "rpc-http-api": ["ETH", "NET", "WEB3"],
        "host-allowlist": ["127.0.0.1", "localhost"],
    }
