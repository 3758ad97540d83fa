"""Keyed pseudonyms, which replace card numbers and transaction ids in all that scoring stores."""

import hashlib
from collections.abc import Sequence

import polars as pl

from fedledger_node.data import cells


class Pseudonymizer:
    """Hashes identifiers with BLAKE2b under the node's scoring `key`."""

    def __init__(self, key: bytes) -> None:
        self._keyed_hash = hashlib.blake2b(digest_size=16, key=key)

    def hash_values(self, *values: str) -> bytes:
        """Return the 16-byte pseudonym of the tuple `values`."""
        hasher = self._keyed_hash.copy()
        hasher.update("\0".join(values).encode())
        return hasher.digest()

    def hash_transaction_id(self, transaction_id: str) -> bytes:
        """Return the pseudonym of `transaction_id`, which is already normalized."""
        return self.hash_values("id", transaction_id)

    def hash_raw_transaction_ids(self, raw_ids: Sequence[str | int]) -> list[bytes]:
        """Normalize `raw_ids` as the record reader does, and return their pseudonyms."""
        column = pl.Series("transaction", list(map(str, raw_ids)), pl.String)
        normalized_ids = cells.parse_identifiers(column, cells.TableSource("The request"))
        return [self.hash_transaction_id(normalized or "") for normalized in normalized_ids]


def derive_event_id(pseudonym: bytes) -> int:
    """Return the first 53 bits of `pseudonym`, which a float64 represents exactly."""
    return int.from_bytes(pseudonym[:7]) >> 3
