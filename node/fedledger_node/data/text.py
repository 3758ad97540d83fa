"""Streaming a text file, which may be compressed, as blocks of complete lines."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from fedledger_node.data.file_limits import check_uncompressed_size
from fedledger_registry.errors import InvalidInputError, TooLargeError

MAX_LINE_BYTES = 4 << 20

_BLOCK_SIZE = 4 << 20
_DETECTABLE_ENCODINGS = ("utf-8", "utf-16le", "utf-16be", "cp1252")
# Byte sequences that Windows-1252 can decode, but that Western European text rarely contains.
_OTHER_ENCODING_PATTERN = re.compile(
    rb"[\x80-\xff]{3,}"  # A word in a non-Latin script.
    rb"|[\xc2-\xc5][\x80-\x90\x95-\xbf]"  # A letter of a UTF-8 file with an invalid byte.
    rb"|(?<=[a-z])[\xb1\xb3\xb6\xb9\xbc\xbf](?=[a-z])"  # A Polish letter, read as a symbol.
)
_MAX_OTHER_ENCODING_FRACTION = 0.2

Decompressor = Callable[[IO[bytes]], Any]


def _open_zip_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and "__MACOSX" not in member.filename
    ]
    if len(members) != 1 or members[0].flag_bits & 1:  # Bit 0 is set for an encrypted member.
        raise InvalidInputError(f"{Path(file.name).name} must hold one file, without a password.")
    return archive.open(members[0])


DECOMPRESSORS: dict[str, Decompressor] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


def _has_other_encoding(sample: bytes) -> bool:
    """Return whether the non-ASCII bytes of `sample` are implausible as Windows-1252."""
    non_ascii_count = len(sample) - len(sample.decode("ascii", errors="ignore"))
    implausible_count = sum(map(len, _OTHER_ENCODING_PATTERN.findall(sample)))
    return implausible_count > _MAX_OTHER_ENCODING_FRACTION * non_ascii_count


class TextFile:
    """A text file that can be streamed repeatedly and is never held in memory as a whole."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        """Check the size of the file at `path`, and detect its encoding if `encoding` is `None`.

        Raises:
            TooLargeError: The file exceeds the size limit.
            UnicodeError: The file is not UTF-8, UTF-16 with a byte-order mark, or Windows-1252.
        """
        self.name = path.name
        self._path = path
        self._decompress: Decompressor = DECOMPRESSORS.get(path.suffix.lower(), lambda file: file)
        size = path.stat().st_size
        check_uncompressed_size(self.name, size, size)
        self._encoding = encoding or self._detect_encoding()

    def _detect_encoding(self) -> str:
        from bs4 import UnicodeDammit

        with self._path.open("rb") as raw_file, self._decompress(raw_file) as file:
            sample = file.read(1 << 20)
            if b"\0" not in sample:
                sample += file.readline(_BLOCK_SIZE)  # Avoids splitting a UTF-8 character.
        # UnicodeDammit takes the byte-order mark, or else the first listed encoding that decodes.
        # Statistical detectors misread some valid UTF-8 as Windows-1252.
        decoder = UnicodeDammit(sample or b"\n", user_encodings=["utf-8", "cp1252"])
        encoding = decoder.original_encoding
        if encoding not in _DETECTABLE_ENCODINGS or (
            encoding == "cp1252" and _has_other_encoding(sample)
        ):
            raise UnicodeError
        return encoding

    def iter_blocks(self, size: int = _BLOCK_SIZE) -> Iterator[str]:
        """Yield about `size` characters at a time, with LF line ends and no byte-order mark.

        Raises:
            TooLargeError: A line, the uncompressed size or the compression ratio exceeds its limit.
        """
        total_size = 0
        with (
            self._path.open("rb") as raw_file,
            io.TextIOWrapper(self._decompress(raw_file), self._encoding) as text,
        ):
            while block := text.read(size):
                if len(rest_of_line := text.readline(MAX_LINE_BYTES)) == MAX_LINE_BYTES:
                    raise TooLargeError(
                        f"{self.name} has a line over the limit of {MAX_LINE_BYTES:,} bytes."
                    )
                yield (block if total_size else block.lstrip("\ufeff")) + rest_of_line
                total_size += len(block) + len(rest_of_line)
                # The ratio uses the bytes read so far, so a decompression bomb is rejected early.
                check_uncompressed_size(self.name, total_size, raw_file.tell())

    def iter_lines(self) -> Iterator[str]:
        """Yield the lines of `iter_blocks`."""
        for block in self.iter_blocks(1 << 16):
            yield from io.StringIO(block)
