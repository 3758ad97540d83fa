"""The hub's store of encrypted artifacts.

The hub cannot decrypt an envelope, so it cannot check that one matches its digest. Each member
therefore stores its own copy under a digest, and can neither claim nor overwrite another's.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedledger_registry.artifacts.envelope import Envelope
from fedledger_registry.errors import (
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    TooLargeError,
    UnavailableError,
)
from fedledger_registry.storage.blobs import BlobStore, FileBlobStore, get_blob_name
from fedledger_registry.storage.hub import ArtifactIndex, get_blob_directory

DEFAULT_QUOTA_BYTES = 4 << 30
_MIN_CHARGE_BYTES = 4096  # With this minimum, the quota also bounds the number of copies.


def require_digest(digest: str) -> str:
    """Return `digest`, or raise `InvalidInputError` if it is not a SHA-256 in lower-case hex."""
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise InvalidInputError("An artifact is named by its digest: 64 lower-case hex digits.")
    return digest


class ArtifactStore:
    """Envelopes in a `BlobStore`, with their quotas and recipients in an `ArtifactIndex`.

    A copy is charged to its sender before the blob is written, and granted to its recipients
    afterwards. So after any crash, every blob is charged and every granted copy exists.
    """

    def __init__(
        self,
        index_path: Path,
        quota_bytes: int = DEFAULT_QUOTA_BYTES,
        blob_store: BlobStore | None = None,
    ) -> None:
        """Open or create a store.

        Args:
            index_path: The index's database file.
            quota_bytes: The limit on each member's copies.
            blob_store: Where the envelopes are. By default, a directory beside the index.

        Raises:
            InvalidInputError: The index is unreadable, or describes another blob store.
        """
        self._index = ArtifactIndex(index_path)
        self._blobs = blob_store or FileBlobStore(get_blob_directory(index_path))
        self._quota_bytes = quota_bytes
        self._sender_locks: dict[str, threading.Lock] = {}
        location = self._index.bind_blob_store(self._blobs.location)
        if location != self._blobs.location:
            self.close()
            raise InvalidInputError(
                f"{index_path} lists artifacts in {location}, not in {self._blobs.location}.",
                "Use the earlier settings, or an empty directory, which the members refill.",
            )

    def put(self, digest: str, sender: str, data: bytes) -> None:
        """Durably store the envelope `data`, replacing the previous copy from `sender`.

        Raises:
            InvalidInputError: `data` is not an envelope for `digest`.
            TooLargeError: The copy would exceed the sender's quota.
            UnavailableError: The index or the blob store cannot be written.
        """
        require_digest(digest)
        envelope = Envelope.from_bytes(data)
        if envelope.digest != digest:
            raise InvalidInputError(f"The envelope is for the digest {envelope.digest}.")
        size = max(len(data), _MIN_CHARGE_BYTES)
        with self._get_sender_lock(sender), _convert_storage_errors("store"):
            if not self._index.try_reserve(digest, sender, size, self._quota_bytes):
                raise TooLargeError(
                    f"The artifacts of {sender} would exceed its quota of "
                    f"{self._quota_bytes:,} bytes.",
                    "Ask the hub's operator to raise it.",
                )
            self._blobs.put(get_blob_name(digest, sender), data)
            self._index.commit_copy(digest, sender, size, envelope.grants)

    def list_senders(self, digest: str, recipient: str) -> list[str]:
        """Return the members whose copy of `digest` is granted to `recipient`.

        Raises:
            NotFoundError: The store has no copy.
            ForbiddenError: No copy is granted to `recipient`.
        """
        copies = self._index.list_copies(require_digest(digest), recipient)
        if not copies:
            raise NotFoundError(
                f"The hub holds no artifact {digest}.", "Ask a member that holds it to push it."
            )
        senders = [sender for sender, is_granted in copies.items() if is_granted]
        if not senders:
            raise ForbiddenError(
                f"This member is not a recipient of the artifact {digest}.",
                "Ask a member that holds it to share it.",
            )
        return senders

    def get(self, digest: str, sender: str, recipient: str) -> bytes:
        """Return the envelope that `sender` stored under `digest`.

        Raises:
            NotFoundError: `sender` has no copy that is granted to `recipient`.
            ForbiddenError: No member's copy is granted to `recipient`.
            UnavailableError: The blob store cannot be read.
        """
        if sender in self.list_senders(digest, recipient):
            with _convert_storage_errors("read"):
                data = self._blobs.get(get_blob_name(digest, sender))
                if data := data or self._reread_or_revoke(digest, sender):
                    return data
        raise NotFoundError(f"{sender} has no copy of the artifact {digest} for {recipient}.")

    def delete(self, digest: str, sender: str) -> None:
        """Delete the copy of `digest` from `sender`, if there is one, and release its quota."""
        require_digest(digest)
        with self._get_sender_lock(sender), _convert_storage_errors("delete"):
            self._index.revoke_grants(digest, sender)
            self._blobs.delete(get_blob_name(digest, sender))
            self._index.release_quota(digest, sender)

    def close(self) -> None:
        """Close the index."""
        self._index.close()

    def _reread_or_revoke(self, digest: str, sender: str) -> bytes | None:
        """Read a missing blob again under the lock. Unlist a lost copy, so that it is re-pushed."""
        with self._get_sender_lock(sender):
            if not (data := self._blobs.get(get_blob_name(digest, sender))):
                self._index.revoke_grants(digest, sender)
            return data

    def _get_sender_lock(self, sender: str) -> threading.Lock:
        # With one lock per sender, a slow write delays only that member's other changes.
        return self._sender_locks.setdefault(sender, threading.Lock())


@contextmanager
def _convert_storage_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise UnavailableError(f"The hub cannot {action} the artifact: {reason}.") from error
