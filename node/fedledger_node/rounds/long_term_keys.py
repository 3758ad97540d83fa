"""The secrets that a bank keeps across rounds, restarts, restores and key rotations."""

from collections.abc import Iterable

from fedledger_node.federation.keys import derive_bank_weight
from fedledger_registry.canonical import encode_canonical_json
from fedledger_registry.identity import Identity


def get_long_term_secret(identity: Identity) -> bytes:
    """Return the oldest exchange key of `identity`, which a key rotation and a backup keep."""
    return identity.exchange_keys[-1].private_bytes_raw()


def derive_roster_weight(identity: Identity, member_names: Iterable[str]) -> float:
    """Return the weight of the bank with `identity` in every round whose roster is `member_names`.

    Names identify the roster because they outlast agreements, key rotations and contracts.
    """
    roster_id = encode_canonical_json(sorted(member_names))
    return derive_bank_weight(get_long_term_secret(identity), roster_id)
