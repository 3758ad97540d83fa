"""Atomic and durable file writes, and the error for a full disk."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedledger_registry.errors import UnavailableError

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DiskFullError(UnavailableError):
    """A write failed for lack of disk space. Previously stored data is intact."""

    def __init__(self, directory: Path) -> None:
        super().__init__(
            f"The disk that holds {directory} is full.", "Free some space, and try again."
        )


@contextmanager
def detect_disk_full(directory: Path) -> Iterator[None]:
    """Convert an `OSError` for a full disk or quota to a `DiskFullError` that names `directory`."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:
            raise DiskFullError(directory) from error
        raise


def write_atomically(path: Path, content: bytes) -> None:
    """Durably replace `path` with `content`, so that a crash leaves the old or the new content.

    Only the owner can read the new file. A device or a pipe is written to, never replaced.

    Raises:
        DiskFullError: The disk has no space for `content`.
    """
    # `is_file` is true for /dev/stdout while standard output is redirected to a file.
    if path.exists() and (not path.is_file() or path.parent == Path("/dev")):
        with path.open("ab") as stream:
            stream.write(content)
        return
    with detect_disk_full(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".writing-")
        temporary_path = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
        sync_directory(path.parent)


def append_buffers(descriptor: int, *buffers: bytes | memoryview) -> None:
    """Write `buffers` to `descriptor` in one system call, without copying or syncing them.

    Raises:
        OSError: The write failed or was short. The file may end with a part of `buffers`.
    """
    if os.writev(descriptor, buffers) < sum(map(len, buffers)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def sync_directory(directory: Path) -> None:
    """Flush `directory` to disk, so that its new and renamed entries survive a power failure."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
