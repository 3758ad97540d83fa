"""Model files and the small documents in a node's data directory."""

import shutil
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from fedledger_node.schemas.rounds import Usage
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.storage.documents import VersionedDocument
from fedledger_registry.storage.files import sync_directory, write_atomically

_MODEL_SUFFIX = ".fedledger"
_MAX_BASELINE_MODELS = 16


class ModelFileStore:
    """Model files, each named by its digest."""

    def __init__(self, directory: NodeDirectory) -> None:
        self._directory = directory.model_files

    def write(self, content: bytes) -> str:
        """Store the model file `content` durably, and return its digest."""
        digest = compute_sha256(content)
        write_atomically(self._get_path(digest), content)
        return digest

    def delete(self, digest: str) -> None:
        """Delete the file that is stored under `digest`."""
        self._get_path(digest).unlink()

    def contains(self, digest: str) -> bool:
        """Return whether a file is stored under `digest`."""
        return self._get_path(digest).is_file()

    def read(self, digest: str) -> bytes:
        """Return the file that is stored under `digest`, without verifying it."""
        return self._get_path(digest).read_bytes()

    def _get_path(self, digest: str) -> Path:
        return self._directory / (digest + _MODEL_SUFFIX)


class BaselineModelCache:
    """The most recent model files that the bank trained alone for comparison."""

    def __init__(self, directory: NodeDirectory) -> None:
        self._directory = directory.baseline_models
        self._lock = threading.Lock()

    def get_or_create(self, key: str, create: Callable[[], bytes]) -> bytes:
        """Return the file under the digest `key`. If it is missing, store `create()` first."""
        path = self._directory / (key + _MODEL_SUFFIX)
        with self._lock:
            if not path.is_file():
                write_atomically(path, create())
                files = self._directory.glob(f"*{_MODEL_SUFFIX}")
                oldest_first = sorted(files, key=lambda file: file.stat().st_mtime)
                for file in oldest_first[:-_MAX_BASELINE_MODELS]:
                    file.unlink()
            return path.read_bytes()


class _UsageDocument(VersionedDocument):
    subject = "record of a round's resource usage"

    usage: Usage


class UsageStore:
    """The CPU time and the peak memory of each round at this node."""

    def __init__(self, directory: NodeDirectory) -> None:
        self._directory = directory.round_usage

    def save(self, round_id: int, usage: Usage) -> None:
        """Store the `usage` of `round_id`."""
        write_atomically(self._get_path(round_id), _UsageDocument(usage=usage).to_bytes())

    def find(self, round_id: int) -> Usage | None:
        """Return the usage of `round_id`, or None."""
        path = self._get_path(round_id)
        return _UsageDocument.load(path).usage if path.is_file() else None

    def _get_path(self, round_id: int) -> Path:
        return self._directory / f"{round_id}.json"


class _OverrideDocument(VersionedDocument):
    subject = "record of `fedledger node vouch`"

    until: int


def save_operator_override(directory: NodeDirectory, last_round_id: int) -> None:
    """Record that the operator has waived the differencing check up to `last_round_id`."""
    document = _OverrideDocument(until=last_round_id)
    write_atomically(directory.operator_override_file, document.to_bytes())


def load_operator_override(directory: NodeDirectory) -> int:
    """Return the id of the last round whose differencing check the operator waived, or 0."""
    path = directory.operator_override_file
    return _OverrideDocument.load(path).until if path.exists() else 0


def delete_snapshots(directory: NodeDirectory, retained_digests: Collection[str]) -> int:
    """Delete all snapshots but `retained_digests`, and the caches that are derived from rows.

    Returns:
        The number of deleted snapshots.
    """
    snapshots = [
        path for path in directory.snapshots.iterdir() if path.name not in retained_digests
    ]
    caches = (directory.uploads, directory.round_journals, directory.baseline_models)
    for path in (*snapshots, *caches):
        if path.is_dir():
            shutil.rmtree(path.resolve())
        path.unlink(missing_ok=True)  # A file, or a symbolic link to the deleted directory.
    sync_directory(directory.snapshots)
    return len(snapshots)
