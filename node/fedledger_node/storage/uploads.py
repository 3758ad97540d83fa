"""Uploaded files that await registration. The API never reads a path on the node's machine."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.errors import InvalidInputError, NotFoundError
from fedledger_registry.storage.files import detect_disk_full

MAX_UPLOAD_BYTES = 8 << 30
_MAX_NAME_BYTES = 200
_RETENTION_SECONDS = 86_400
_NAME_PATTERN = re.compile(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*")


class UploadStore:
    """Uploads, grouped in batches so that a data file and its signature share a directory."""

    def __init__(self, directory: NodeDirectory) -> None:
        self._directory = directory.uploads

    @contextmanager
    def open_for_writing(self, batch: str, name: str) -> Iterator[BinaryIO]:
        """Open the file `name` in `batch`. It is stored only if the block does not raise.

        Raises:
            InvalidInputError: `batch` or `name` is not a valid file name.
            DiskFullError: The disk has no space.
        """
        self._delete_expired_batches()
        path = self._get_batch_directory(batch) / _validate_name(name)
        with detect_disk_full(self._directory):
            path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f".{name}")
        try:
            with detect_disk_full(self._directory), temporary_path.open("wb") as file:
                yield file
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    @contextmanager
    def consume(self, batch: str, names: list[str]) -> Iterator[list[Path]]:
        """Yield the paths of the files `names`, and delete the whole `batch` afterwards.

        Raises:
            InvalidInputError: `batch` or a name is not a valid file name.
            NotFoundError: A file was not uploaded.
        """
        try:
            yield [self.get_path(batch, name) for name in names]
        finally:
            self.delete_batch(batch)

    def get_path(self, batch: str, name: str) -> Path:
        """Return the path of the file `name` in `batch`. It raises the errors of `consume`."""
        path = self._get_batch_directory(batch) / _validate_name(name)
        if not path.is_file():
            raise NotFoundError(f"No file {name!r} was uploaded in the batch {batch}.")
        return path

    def delete_batch(self, batch: str) -> None:
        """Delete all files in `batch`."""
        shutil.rmtree(self._get_batch_directory(batch), ignore_errors=True)

    def _get_batch_directory(self, batch: str) -> Path:
        return self._directory / _validate_name(batch)

    def _delete_expired_batches(self) -> None:
        for directory in self._directory.glob("*"):
            if directory.stat().st_mtime < time.time() - _RETENTION_SECONDS:
                shutil.rmtree(directory, ignore_errors=True)


def _validate_name(name: str) -> str:
    if not _NAME_PATTERN.fullmatch(name) or len(name.encode(errors="replace")) > _MAX_NAME_BYTES:
        raise InvalidInputError(
            f"A file's name must have at most {_MAX_NAME_BYTES} bytes, no directory and no "
            "leading dot."
        )
    return name
