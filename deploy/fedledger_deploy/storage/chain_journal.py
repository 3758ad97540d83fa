"""The embedded chain's append-only journal, from which its whole state can be rebuilt.

The first line is a header with the format version. Each later line describes one block:
`CRC32 TIMESTAMP BLOCK_HASH RAW_TRANSACTION`, where the CRC-32 covers the three fields after it.
"""

import fcntl
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedledger_deploy.storage.chain_directory import SNAPSHOT_FILE
from fedledger_registry.errors import (
    ConflictError,
    IntegrityError,
    InvalidInputError,
    NewerFormatError,
)
from fedledger_registry.storage.files import sync_directory

_FORMAT_VERSION = 1
_HEADER_PREFIX = b"fedledger chain journal "
_HEADER = _HEADER_PREFIX + b"%d\n" % _FORMAT_VERSION
_HEADER_PATTERN = re.compile(_HEADER_PREFIX + rb"([1-9][0-9]*)\n")
_MAX_HEADER_BYTES = 64
_READ_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class JournalBlock:
    """A block's timestamp and hash, and the one raw transaction that was submitted for it."""

    time: int
    block_hash: str
    transaction: str

    def to_line(self) -> bytes:
        """Return the block's line in the journal."""
        return _format_line(f"{self.time} {self.block_hash} {self.transaction}".encode())


class JournalPosition(NamedTuple):
    """The line count, byte count and CRC-32 of a prefix of the journal."""

    line_count: int = 0
    byte_count: int = 0
    checksum: int = 0

    def advance(self, content: bytes) -> JournalPosition:
        """Return the position after `content`, which follows this position."""
        return JournalPosition(
            self.line_count + content.count(b"\n"),
            self.byte_count + len(content),
            zlib.crc32(content, self.checksum),
        )


class ChainJournal:
    """An open, exclusively locked journal. Exhaust `read_blocks` before calling `append`."""

    def __init__(self, path: Path) -> None:
        """Open or create the journal at `path`.

        Raises:
            ConflictError: Another chain has the journal open.
        """
        self._path = path
        self.position = JournalPosition()
        """The end of what has been read or appended."""
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ConflictError(
                f"Another chain is running on {path.parent}.", "Stop it, or use another directory."
            ) from None

    def read_blocks(self, start: JournalPosition | None = None) -> Iterator[JournalBlock]:
        """Read the blocks in order, and truncate a final line that a crash left incomplete.

        Args:
            start: The position from which blocks are yielded. The checksum of the content before
                it is still verified, so that corruption anywhere in the journal is detected.

        Yields:
            Each block after `start`.

        Raises:
            NewerFormatError: A later release wrote the journal.
            InvalidInputError: The file is not a chain journal.
            IntegrityError: A checksum does not match, or the journal ends before `start`.
        """
        self._read_header()
        if start:
            self._skip_to(start)
        for block_number, line in enumerate(self._file, self.position.line_count):
            if not line.endswith(b"\n"):
                # The write was interrupted, so this transaction was never acknowledged.
                self._file.truncate(self._file.seek(-len(line), os.SEEK_END))
                return
            content = line[:-1].partition(b" ")[2]
            if line != _format_line(content):
                raise IntegrityError(
                    f"Block {block_number} in {self._path} is corrupt.",
                    "Restore the file from a backup.",
                )
            time, block_hash, transaction = content.decode().split()
            self.position = self.position.advance(line)
            yield JournalBlock(int(time), block_hash, transaction)

    def append(self, block: JournalBlock) -> None:
        """Append `block`, and return once it would survive a power failure."""
        line = block.to_line()
        self._write_durably(line)
        self.position = self.position.advance(line)

    def close(self) -> None:
        """Close the file, which releases the lock."""
        self._file.close()

    def _read_header(self) -> None:
        self._file.seek(0)
        header = self._file.readline(_MAX_HEADER_BYTES)
        if header != _HEADER:
            if match := _HEADER_PATTERN.fullmatch(header):
                raise NewerFormatError(str(self._path), int(match[1]), _FORMAT_VERSION)
            if not _HEADER.startswith(header):
                raise InvalidInputError(
                    f"{self._path} is not a chain journal.",
                    "Restore the file from a backup, or use another directory.",
                )
            # The file is new, or a crash interrupted the write of its header.
            self._file.seek(0)
            self._write_durably(_HEADER)
            sync_directory(self._path.parent)
        self.position = JournalPosition().advance(_HEADER)

    def _skip_to(self, target: JournalPosition) -> None:
        while content := self._file.read(
            min(target.byte_count - self.position.byte_count, _READ_CHUNK_BYTES)
        ):
            self.position = self.position.advance(content)
        if self.position != target:
            raise IntegrityError(
                f"{self._path} is corrupt, or lacks blocks that the snapshot contains.",
                f"Restore the newest journal. If this one is the newest, delete {SNAPSHOT_FILE}.",
            )

    def _write_durably(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()
        os.fsync(self._file.fileno())


def _format_line(content: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(content), content)
