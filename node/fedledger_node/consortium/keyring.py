"""The node's keystore, and the pending keystore during a key rotation."""

import threading
from collections.abc import Callable
from pathlib import Path

from pydantic import ConfigDict

from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.errors import InvalidInputError
from fedledger_registry.hub.messages import build_pull_statement
from fedledger_registry.identity import (
    Identity,
    RandomSecret,
    Signer,
    load_identity,
    save_identity,
)
from fedledger_registry.replay.state import State
from fedledger_registry.statements.values import ZERO_DIGEST, Address
from fedledger_registry.storage.documents import VersionedDocument
from fedledger_registry.storage.files import sync_directory


class KeystoreHeader(VersionedDocument):
    """The fields of a keystore that can be read without its password."""

    model_config = ConfigDict(extra="ignore")
    subject = "keystore"

    address: Address
    external: bool


class Keyring:
    """The member's keys. Any thread can use it.

    New keys are on the disk before they are sent to the ledger, and the ledger decides which keys
    are current. So a crash at any point of a rotation leaves the member with the keys it needs.
    """

    def __init__(
        self,
        directory: NodeDirectory,
        secret: str | RandomSecret,
        connect_signer: Callable[[str], Signer] | None = None,
    ) -> None:
        """Decrypt the keystores in `directory`.

        Args:
            directory: The node's data directory.
            secret: The keystores' password.
            connect_signer: Returns the external signer for an address, if the node has one.

        Raises:
            InvalidInputError: The password is wrong, or a required external signer is missing.
        """
        self._directory = directory
        self._secret = secret
        self._connect_signer = connect_signer
        self._lock = threading.RLock()
        self._current = self._load(directory.keystore)
        pending_path = directory.pending_keystore
        self._pending = self._load(pending_path) if pending_path.exists() else None

    def get_identity(self, state: State) -> Identity:
        """Return the current keys, after completing a rotation that `state` has recorded."""
        if self._pending:
            with self._lock:
                # Another thread may have completed the rotation while this one waited.
                if self._pending and _is_same_member(state, self._current, self._pending):
                    self._directory.pending_keystore.replace(self._directory.keystore)
                    sync_directory(self._directory.path)
                    self._current = self._pending
                    self._pending = None
        return self._current

    def prepare_rotation(self, state: State, address: str | None) -> Identity:
        """Return the keys to rotate to. Call `save_pending` before they are sent to the ledger.

        Args:
            state: The ledger's current state.
            address: The new signing key's address in the external signer, or None to generate a
                signing key here.

        Raises:
            InvalidInputError: A rotation to another address is unfinished, or `address` is missing
                although the node uses an external signer.
        """
        with self._lock:
            current = self.get_identity(state)
            # An unfinished rotation may still be mined, so its keys are reused, never replaced.
            if self._pending and self._pending.address not in state.member_ids_by_address:
                if address not in (None, self._pending.address):
                    raise InvalidInputError(
                        f"A rotation to {self._pending.address} is unfinished.",
                        "Repeat that rotation first.",
                    )
                return self._pending
            if address is None and KeystoreHeader.load(self._directory.keystore).external:
                raise InvalidInputError(
                    "This node signs through an external signer.",
                    "Create a new key in the signer, and pass its address.",
                )
            signer = self._get_external_signer(address) if address else None
            if signer:  # Rotating to a key that the signer lacks would lock the member out.
                signer.sign(build_pull_statement(state.domain, signer.address, "", ZERO_DIGEST, ""))
            return current.derive_rotated(signer)

    def save_pending(self, rotated: Identity) -> None:
        """Store the keys `rotated`, which become current once the ledger has recorded them."""
        with self._lock:
            save_identity(self._directory.pending_keystore, rotated, self._secret)
            self._pending = rotated

    def _load(self, path: Path) -> Identity:
        header = KeystoreHeader.load(path)
        signer = self._get_external_signer(header.address) if header.external else None
        return load_identity(path, self._secret, signer)

    def _get_external_signer(self, address: str) -> Signer:
        if self._connect_signer is None:
            raise InvalidInputError(
                f"The key {address} is in an external signer, and this node has none.",
                "Start the node with --signer-url.",
            )
        return self._connect_signer(address)


def _is_same_member(state: State, first: Identity, second: Identity) -> bool:
    """Return whether the ledger lists the addresses of both identities for one member."""
    member_id = state.member_ids_by_address.get(first.address)
    return member_id is not None and member_id == state.member_ids_by_address.get(second.address)
