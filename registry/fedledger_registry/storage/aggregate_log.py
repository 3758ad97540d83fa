"""The totals of open rounds on disk, for a bank that replays a round and for a restarted hub.

The totals are masked. Writes are not synced, so a log survives the end of the process but may not
survive a power failure. The banks' checksum detects a corrupt total.

A file is the line `fedledger totals 1`, then one record per step: the size of the rest of the
record in bytes, the step number and the total, all as little-endian uint64 values.
"""

import logging
import os
import re
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import NewerFormatError
from fedledger_registry.storage.files import append_buffers

MAX_LOG_BYTES = 2 << 30

_FORMAT_VERSION = 1
_HEADER = b"fedledger totals %d\n" % _FORMAT_VERSION
_HEADER_PATTERN = re.compile(rb"fedledger totals (\d+)\n")
_HEADER_READ_BYTES = 32
_MIN_RECORD_CHARGE_BYTES = 1024  # With this minimum, the byte limit also bounds the index.
_DTYPE = np.dtype("<u8")
_SIZE = struct.Struct("<Q")
_SIZE_AND_STEP = struct.Struct("<QQ")
_log = logging.getLogger(__name__)


class AggregateLog:
    """The totals of one round. Each is an array whose element 0 is its step number.

    Without a file, over `MAX_LOG_BYTES` or after a failed write, only the last total is available,
    from memory.

    Attributes:
        next_step: The step after the last one in the file.
    """

    def __init__(self, path: Path | None = None) -> None:
        """Open or create the log at `path`. A file of a newer format is reported and not used."""
        self.next_step = 0
        self._path = path
        self._descriptor: int | None = None
        self._last_total: NDArray[np.uint64] | None = None
        self._sizes_and_offsets: dict[int, tuple[int, int]] = {}
        self._end_offset = len(_HEADER)
        self._charged_bytes = 0
        if path:
            try:
                self._open(path)
            except NewerFormatError as error:
                _log.warning("No bank can replay this round. %s", error)
                self.close()
            except OSError as error:
                self._abandon(error)

    def append(self, total: NDArray[np.uint64]) -> None:
        """Record `total`, which the caller must not modify afterwards."""
        self._last_total = total
        if self._descriptor is None:
            return
        if self._charged_bytes + total.nbytes > MAX_LOG_BYTES:
            self._abandon(f"they are over the limit of {MAX_LOG_BYTES:,} bytes")
            return
        try:
            append_buffers(self._descriptor, _SIZE.pack(total.nbytes), total.data.cast("B"))
        except OSError as error:
            self._abandon(error)
        else:
            self._index_record(total.item(0), total.nbytes)

    def get_total(self, step: int) -> NDArray[np.uint64] | None:
        """Return the total of `step`, or None if the log does not have it."""
        if self._last_total is not None and self._last_total.item(0) == step:
            return self._last_total
        if self._descriptor is None or step not in self._sizes_and_offsets:
            return None
        return np.frombuffer(os.pread(self._descriptor, *self._sizes_and_offsets[step]), _DTYPE)

    def close(self) -> None:
        """Close the file and keep it."""
        descriptor, self._descriptor = self._descriptor, None
        self._sizes_and_offsets = {}
        if descriptor is not None:
            os.close(descriptor)

    def delete(self) -> None:
        """Close and delete the file."""
        self.close()
        if self._path:
            with suppress(OSError):
                self._path.unlink()

    def _open(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self._descriptor = descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        header = _HEADER_PATTERN.match(os.pread(descriptor, _HEADER_READ_BYTES, 0))
        if header and int(header[1]) > _FORMAT_VERSION:
            raise NewerFormatError(str(path), int(header[1]), _FORMAT_VERSION)
        if not header or header[0] != _HEADER:
            os.ftruncate(descriptor, 0)
            append_buffers(descriptor, _HEADER)
        file_size = os.fstat(descriptor).st_size
        while self._end_offset + _SIZE_AND_STEP.size <= file_size:
            prefix = os.pread(descriptor, _SIZE_AND_STEP.size, self._end_offset)
            size, step = _SIZE_AND_STEP.unpack(prefix)
            if not size or size % _DTYPE.itemsize:
                break
            if self._end_offset + _SIZE.size + size > file_size:
                break
            self._index_record(step, size)
        os.ftruncate(descriptor, self._end_offset)  # No bank received a partly written total.

    def _index_record(self, step: int, size: int) -> None:
        self._sizes_and_offsets[step] = size, self._end_offset + _SIZE.size
        self._end_offset += _SIZE.size + size
        self._charged_bytes += max(size, _MIN_RECORD_CHARGE_BYTES)
        self.next_step = step + 1

    def _abandon(self, reason: object) -> None:
        _log.warning(
            "No bank can replay the round of %s, whose totals are lost: %s", self._path, reason
        )
        self.delete()


class AggregateLogDirectory:
    """A directory with one log per open round.

    A log's name includes a hash of the transaction that proposed the round, because the same round
    id on another ledger is another round.
    """

    def __init__(self, directory: Path) -> None:
        """Record the logs that a previous process left in `directory`, which need not exist."""
        self._directory = directory
        self._recovered = {
            path: int(path.name.partition("-")[0]) for path in directory.glob("[0-9]*-*")
        }

    def open_log(self, round_id: int, transaction: str) -> AggregateLog:
        """Open or create the log of the round that `transaction` proposed."""
        return AggregateLog(self._get_path(round_id, transaction))

    def get_recovered_round_ids(self) -> set[int]:
        """Return the ids of the rounds whose logs a previous process left."""
        return set(self._recovered.values())

    def delete_recovered(self, round_id: int, except_transaction: str | None = None) -> None:
        """Delete a previous process's logs for `round_id`, except that of `except_transaction`."""
        retained_path = except_transaction and self._get_path(round_id, except_transaction)
        for path, recovered_id in list(self._recovered.items()):
            if recovered_id == round_id and path != retained_path:
                path.unlink(missing_ok=True)
                del self._recovered[path]

    def _get_path(self, round_id: int, transaction: str) -> Path:
        return self._directory / f"{round_id}-{compute_sha256(transaction.encode())}"
