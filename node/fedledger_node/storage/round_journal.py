"""The journal that lets a bank replay a round without sending two vectors under one mask.

The round's secret is not stored. It is derived from a stored seed, a key in the keystore, and the
inode numbers and change time of the journal's files. A restored backup may not list every vector
that was sent, and its files have other inodes, so it cannot derive the masks at all.
"""

import hashlib
import os
import secrets
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil
from pydantic import Field

from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.canonical import encode_canonical_json
from fedledger_registry.errors import (
    ConflictError,
    InvalidInputError,
    NewerFormatError,
    NotFoundError,
)
from fedledger_registry.statements.values import Hex32
from fedledger_registry.storage.documents import VersionedDocument
from fedledger_registry.storage.files import detect_disk_full, write_atomically

_ENTRY_BYTES = 32
_BOOT_ID_FILE = Path("/proc/sys/kernel/random/boot_id")


class CannotResumeError(ConflictError):
    """Resuming the round could send different data under a mask that was already used."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This node cannot resume the round safely: {reason}.", "Propose a new round."
        )


class _SeedDocument(VersionedDocument):
    """The round's seed. Its format version also covers the file of hashes."""

    subject = "seed of the round"

    release: str
    seed: Hex32 = Field(repr=False)


class RoundJournal:
    """A round's seed, and the hash of each vector, which is written before the vector is sent.

    Only the first entry is synced to the disk, and it identifies the machine's current boot. Until
    the next boot, the page cache holds every later entry, however the process ends.
    """

    def __init__(self, directory: NodeDirectory, round_id: int) -> None:
        self._round_id = round_id
        self._directory = directory.round_journals
        self._seed_file = self._directory / f"{round_id}.seed"
        self._hash_file = self._directory / f"{round_id}.sent"
        self._descriptor: int | None = None
        self._entries: list[bytes] = []

    @staticmethod
    def list_round_ids(directory: NodeDirectory) -> set[int]:
        """Return the ids of the rounds that have a seed or a hash file in `directory`."""
        return {int(path.stem) for path in directory.round_journals.glob("[0-9]*.se*")}

    def create(self, key: bytes) -> bytes:
        """Replace any existing journal with an empty one, and return the round's new secret.

        After this call has returned, `resume` returns the same secret for the same `key`.
        """
        self.erase()
        with detect_disk_full(self._directory):
            self._directory.mkdir(mode=0o700, exist_ok=True)
            os.close(os.open(self._hash_file, os.O_CREAT | os.O_EXCL, 0o600))
        document = _SeedDocument(release=_get_release(), seed=secrets.token_hex(32))
        write_atomically(self._seed_file, document.to_bytes())
        return self.resume(key)

    def resume(self, key: bytes) -> bytes:
        """Open the existing journal, and return the round's secret.

        The secret differs from the original one if `key` differs or the files are copies.

        Raises:
            CannotResumeError: The journal is missing, may be incomplete, or was created by
                another release.
        """
        self.close()
        try:
            document = _SeedDocument.load(self._seed_file)
            seed_stat = self._seed_file.stat()
            self._descriptor = os.open(self._hash_file, os.O_RDWR)
        except NewerFormatError as error:
            raise CannotResumeError(error.cause.replace("The", "the", 1).rstrip(".")) from None
        except FileNotFoundError, InvalidInputError, NotFoundError:
            raise CannotResumeError("the round's seed is missing or unreadable") from None
        if document.release != _get_release():
            raise CannotResumeError(f"release {document.release} started the round")
        hash_stat = os.fstat(self._descriptor)
        if hash_stat.st_mtime_ns != hash_stat.st_ctime_ns:
            raise CannotResumeError("the round's journal was restored or its metadata changed")
        content = os.pread(self._descriptor, hash_stat.st_size, 0)
        # A partly written entry belongs to a vector that was never sent.
        offsets = range(0, len(content) - _ENTRY_BYTES + 1, _ENTRY_BYTES)
        self._entries = [content[offset : offset + _ENTRY_BYTES] for offset in offsets]
        if self._entries and self._entries[0] != _get_boot_digest():
            raise CannotResumeError("the machine has restarted, so the journal may be incomplete")
        file_identity = f"{seed_stat.st_ino} {seed_stat.st_ctime_ns} {hash_stat.st_ino}"
        message = encode_canonical_json([self._round_id, document.seed, file_identity])
        return hashlib.blake2s(message, key=key, person=b"fl round").digest()

    def record(self, sum_number: int, digest: bytes) -> None:
        """Record the `digest` of the vector for `sum_number`, which counts from 1.

        Raises:
            CannotResumeError: Another digest is recorded for `sum_number`. The vector must not
                be sent.
            DiskFullError: The disk has no space. The call can be repeated.
        """
        if not self._entries:
            self._append(_get_boot_digest(), sync=True)
        if sum_number == len(self._entries):
            self._append(digest)
        elif self._entries[sum_number] != digest:
            raise CannotResumeError(f"its replay differs at sum {sum_number}")

    def close(self) -> None:
        """Close the journal, and keep its files."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def erase(self) -> None:
        """Overwrite the seed with zeros, and delete the journal's files."""
        self.close()
        with suppress(FileNotFoundError), self._seed_file.open("r+b") as file:
            with suppress(OSError):  # A full copy-on-write file system cannot overwrite.
                os.pwrite(file.fileno(), bytes(self._seed_file.stat().st_size), 0)
                os.fsync(file.fileno())
            self._seed_file.unlink()
        self._hash_file.unlink(missing_ok=True)

    def _append(self, entry: bytes, *, sync: bool = False) -> None:
        assert self._descriptor is not None
        offset = len(self._entries) * _ENTRY_BYTES
        written = 0
        with detect_disk_full(self._directory):
            while written < len(entry):
                written += os.pwrite(self._descriptor, entry[written:], offset + written)
            if sync:
                os.fsync(self._descriptor)
        self._entries.append(entry)


@cache
def _get_release() -> str:
    return version("fedledger")


@cache
def _get_boot_digest() -> bytes:
    boot_id = _BOOT_ID_FILE.read_text() if _BOOT_ID_FILE.exists() else str(psutil.boot_time())
    return hashlib.sha256(boot_id.encode()).digest()
