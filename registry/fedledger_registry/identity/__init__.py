"""A member's keys, their keystore, and the signers that use them."""

from fedledger_registry.identity.keystore import (
    Identity,
    PublicIdentity,
    RandomSecret,
    load_identity,
    save_identity,
)
from fedledger_registry.identity.signer import KeySigner, Signer

__all__ = [
    "Identity",
    "KeySigner",
    "PublicIdentity",
    "RandomSecret",
    "Signer",
    "load_identity",
    "save_identity",
]
