"""Storage for the bytes of the hub's encrypted artifacts."""

from pathlib import Path
from typing import Protocol

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.storage.files import sync_directory, write_atomically


class BlobStore(Protocol):
    """Named byte strings. Each call is atomic and durable when it returns, or raises `OSError`."""

    @property
    def location(self) -> str:
        """The store's identifier, which the artifact index records. It contains no secret."""

    def put(self, name: str, content: bytes) -> None:
        """Create or replace the blob `name` with `content`."""

    def get(self, name: str) -> bytes | None:
        """Return the blob `name`, or None if it does not exist."""

    def delete(self, name: str) -> None:
        """Delete the blob `name` if it exists."""


class FileBlobStore:
    """A `BlobStore` with one file per blob."""

    location = "the hub's folder"  # Existing indexes contain this exact string.

    def __init__(self, directory: Path) -> None:
        """Create `directory`, and delete the temporary files that a crash left in it."""
        self._directory = directory
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        sync_directory(directory.parent)
        for temporary_file in directory.glob(".*"):
            temporary_file.unlink()

    def put(self, name: str, content: bytes) -> None:
        """Create or replace the blob `name` with `content`."""
        write_atomically(self._directory / name, content)

    def get(self, name: str) -> bytes | None:
        """Return the blob `name`, or None if it does not exist."""
        try:
            return (self._directory / name).read_bytes()
        except FileNotFoundError:
            return None

    def delete(self, name: str) -> None:
        """Delete the blob `name` if it exists."""
        (self._directory / name).unlink(missing_ok=True)
        sync_directory(self._directory)


def get_blob_name(digest: str, sender: str) -> str:
    """Return the name of the blob for the copy of the artifact `digest` that `sender` stored."""
    # A member's name is hashed because it may contain spaces or differ from another only in case.
    return f"{digest}-{compute_sha256(sender.encode())}"
