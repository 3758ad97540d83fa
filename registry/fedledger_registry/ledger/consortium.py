"""The consortium file, from which the hub and every node start."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedledger_registry.identity import PublicIdentity
from fedledger_registry.replay.entries import MAX_MEMBERS
from fedledger_registry.statements.codec import to_word
from fedledger_registry.statements.signed import Domain
from fedledger_registry.statements.values import Address, Hex32, keccak
from fedledger_registry.storage.documents import VersionedDocument
from fedledger_registry.storage.files import write_atomically

Url = Annotated[str, Field(pattern=r"^https?://[!-~]+$", max_length=256)]


def compute_consortium_id(salt: str, hub_address: str, founders: tuple[PublicIdentity, ...]) -> str:
    """Return the id of the consortium with `salt`, `hub_address` and `founders`.

    It commits to the founders' keys, so it is the only trust anchor that a verifier needs.
    """
    digest = keccak(bytes.fromhex(salt) + to_word("hub", "address", hub_address))
    for founder in founders:
        keys = to_word("address", "address", founder.address) + bytes.fromhex(founder.exchange_key)
        digest = keccak(digest + keys + keccak(founder.name.encode()))
    return digest.hex()


class Predecessor(BaseModel):
    """The ledger that a consortium succeeds, and the head at which its history is cut off."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: Hex32
    head: Hex32
    nonce: Hex32

    @property
    def salt(self) -> str:
        """The successor's salt, which binds its id and all its signatures to this predecessor."""
        return keccak(bytes.fromhex(self.id + self.head + self.nonce)).hex()


class Genesis(BaseModel):
    """The public parameters that were fixed at deployment, from which `replay` starts."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: Hex32
    salt: Hex32
    founders: tuple[PublicIdentity, ...] = Field(min_length=1, max_length=MAX_MEMBERS)
    hub_address: Address
    """The first hub. `State.hub` is the current one."""
    chain_id: int = Field(gt=0, lt=2**64)
    contract: Address
    predecessor: Predecessor | None = Field(default=None, exclude_if=lambda value: value is None)

    @model_validator(mode="after")
    def _validate_id(self) -> Self:
        if self.id != compute_consortium_id(self.salt, self.hub_address, self.founders):
            raise ValueError("the id is not the hash of these founders")
        if self.predecessor and self.predecessor.salt != self.salt:
            raise ValueError("the id does not commit to this predecessor")
        return self

    @property
    def domain(self) -> Domain:
        """The EIP-712 domain of the consortium's statements."""
        return Domain(self.id, self.chain_id, self.contract)


class Consortium(Genesis, VersionedDocument):
    """The genesis, and the URLs of the chain and the hub. Read one with `Consortium.load`."""

    subject = "consortium file"

    deployment_block: int = Field(ge=0)
    rpc_url: Url
    rpc_token: str | None = Field(default=None, repr=False, pattern=r"^[!-~]+$")
    """The bearer token of the chain's gateway. With it, the file must be kept private."""
    hub_url: Url

    @property
    def genesis(self) -> Genesis:
        """The public part, without the URLs and the token."""
        return Genesis(**{name: getattr(self, name) for name in Genesis.model_fields})

    def save(self, path: Path) -> None:
        """Write the consortium file to `path`, atomically and readable only by its owner."""
        write_atomically(path, self.model_dump_json(indent=2).encode() + b"\n")
