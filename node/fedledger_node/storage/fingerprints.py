"""The directory `rows-used/`: the sets of rows that the bank has added to sums, and their rounds.

It does not depend on the node's database, so that it can be copied to a successor's directory.
"""

from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy

from fedledger_node.statistics.arrays import UInt64Array
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.storage.documents import VersionedDocument
from fedledger_registry.storage.files import write_atomically

_ARRAY_NAME = "fingerprints_v1"


class SetKind(StrEnum):
    """Which rows a set holds, and what its fingerprints cover."""

    TRAINING_ROWS = "training"
    TRAINING_TIMES = "times"
    """The times and labels of the training rows, which do not change with the task's columns."""
    HOLDOUT_ROWS = "holdout"


class FingerprintSet:
    """The sorted fingerprints of a set of `rows`, and those of the `frauds` among them."""

    def __init__(self, rows: UInt64Array, frauds: UInt64Array) -> None:
        self.rows = np.sort(rows)
        self.frauds = np.sort(frauds)

    @cached_property
    def name(self) -> str:
        """The set's size and digest, which name its files."""
        return f"{len(self.rows)}-{compute_sha256(_serialize(self.rows))}"


class RoundRecord(VersionedDocument):
    """The sets that the bank used in one round."""

    subject = "record of a round's rows"

    consortium: str
    round: int
    snapshot: str | None = None
    """The digest of the snapshot that the training rows came from."""
    sets: dict[SetKind, str]
    """The name of each set. It is empty if the round's rows can no longer be computed."""


class FingerprintStore:
    """Stores each set as a file of its rows and a file of its frauds, under the set's name.

    Release 0.1 stored only the files of rows, and no `RoundRecord`.
    """

    def __init__(self, directory: NodeDirectory) -> None:
        self._record_directory = directory.round_records
        self._row_directories = {
            SetKind.TRAINING_ROWS: directory.row_fingerprints,
            SetKind.TRAINING_TIMES: directory.time_label_fingerprints,
            SetKind.HOLDOUT_ROWS: directory.row_fingerprints,
        }
        self._fraud_directories = {kind: directory.fraud_fingerprints / kind for kind in SetKind}

    def contains(self, kind: SetKind, name: str) -> bool:
        """Return whether the rows of the set `name` are stored."""
        return (self._row_directories[kind] / name).exists()

    def add_set(self, kind: SetKind, fingerprints: FingerprintSet) -> None:
        """Durably write those files of `fingerprints` that do not exist yet."""
        for directory, values in (
            (self._fraud_directories[kind], fingerprints.frauds),
            (self._row_directories[kind], fingerprints.rows),
        ):
            if not (path := directory / fingerprints.name).exists():
                write_atomically(path, _serialize(values))

    def load_rows(self, kind: SetKind, name: str) -> UInt64Array:
        """Return the sorted row fingerprints of the set `name`."""
        return _load(self._row_directories[kind] / name)

    def load_frauds(self, kind: SetKind, name: str) -> UInt64Array:
        """Return the sorted fraud fingerprints of the set `name`."""
        return _load(self._fraud_directories[kind] / name)

    def iterate_rows_by_size(self, kind: SetKind, sizes: range) -> Iterator[UInt64Array]:
        """Yield the row fingerprints of each set whose row count is in `sizes`."""
        for path in _list_sets(self._row_directories[kind]):
            if int(path.name.partition("-")[0]) in sizes:
                yield _load(path)

    def iterate_frauds(self, kind: SetKind) -> Iterator[UInt64Array]:
        """Yield the fraud fingerprints of each set of `kind`."""
        return map(_load, _list_sets(self._fraud_directories[kind]))

    def iterate_unlabelled_rows(self, kind: SetKind) -> Iterator[UInt64Array]:
        """Yield the row fingerprints of each set that has no file of frauds."""
        for path in _list_sets(self._row_directories[kind]):
            if not any(
                (parent / path.name).exists() for parent in self._fraud_directories.values()
            ):
                yield _load(path)

    def save_record(self, record: RoundRecord) -> None:
        """Durably store `record`, replacing an earlier one for its round."""
        path = self._record_directory / f"{record.round}-{record.consortium}.json"
        write_atomically(path, record.to_bytes())

    def list_records(self) -> list[RoundRecord]:
        """Return the records of all rounds, in an unspecified order."""
        return [RoundRecord.load(path) for path in self._record_directory.glob("[0-9]*.json")]


def _list_sets(directory: Path) -> list[Path]:
    return sorted(directory.glob("[0-9]*"))


def _serialize(fingerprints: UInt64Array) -> bytes:
    return safetensors.numpy.save({_ARRAY_NAME: fingerprints})


def _load(path: Path) -> UInt64Array:
    return safetensors.numpy.load_file(path)[_ARRAY_NAME]
