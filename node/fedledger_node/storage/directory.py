"""The name of every file in a node's data directory, and the directory's locks."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedledger_registry.errors import ConflictError, NotFoundError

DATABASE_SUFFIX = ".sqlite"
_SCORING_JOURNAL_PREFIX = "journal-"


class NodeDirectory:
    """The paths in the data directory `path`. Creating this object accesses no file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock_file = path / "lock"

        self.consortium_file = path / "consortium.json"
        self.keystore = path / "keystore.json"
        self.pending_keystore = path / "keystore.next.json"
        """Holds the new keys while a key rotation is in progress."""
        self.admin_token_file = path / "admin.token"
        self.last_head_file = path / "head"

        self.node_database = path / "node.sqlite"
        self.access_database = path / "access.sqlite"
        self.ledger_checkpoint = path / "ledger.sqlite"

        self.uploads = path / "uploads"
        self.snapshots = path / "snapshots"
        self.model_files = path / "models"
        self.baseline_models = path / "own-models"

        self.round_journals = path / "open-rounds"
        self.round_usage = path / "usage"
        self.row_fingerprints = path / "rows-used"
        self.time_label_fingerprints = self.row_fingerprints / "moments"
        self.fraud_fingerprints = self.row_fingerprints / "frauds"
        self.round_records = self.row_fingerprints / "rounds"
        self.operator_override_file = path / "vouched.json"

        self.scoring = path / "scoring"
        self.scoring_database = self.scoring / "log.sqlite"
        self.scoring_key_file = path / "scoring.key"

        self.backup_database_copy = path / ".backup-copy"
        """A database's unencrypted copy, which exists only while a backup reads it."""
        self.restore_staging = path / ".restoring"
        self.lost_and_found = path / "lost+found"
        """Created by the file system if the directory is a mount point."""

    def get_scoring_journal(self, first_decision_id: int) -> Path:
        """Return the path of the scoring journal that starts at `first_decision_id`."""
        return self.scoring / f"{_SCORING_JOURNAL_PREFIX}{first_decision_id:020}"

    def list_scoring_journals(self) -> dict[int, Path]:
        """Return the existing scoring journals by their first decision id, oldest first."""
        paths = sorted(self.scoring.glob(f"{_SCORING_JOURNAL_PREFIX}*"))
        return {int(path.name.removeprefix(_SCORING_JOURNAL_PREFIX)): path for path in paths}

    def is_renamed_while_running(self, path: Path) -> bool:
        """Return whether a running node moves the content of `path` into another file."""
        return path == self.pending_keystore or path.name.startswith(_SCORING_JOURNAL_PREFIX)

    def require_initialized(self) -> None:
        """Raise `NotFoundError` unless the directory has a keystore and a consortium file."""
        for file in (self.keystore, self.consortium_file):
            if not file.is_file():
                raise NotFoundError(
                    f"{self.path} is not a node's directory: it has no {file.name}."
                )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the lock of a running node, which also keeps a node from starting.

        Raises:
            ConflictError: Another process holds the lock.
        """
        descriptor = os.open(self.lock_file, os.O_WRONLY | os.O_CREAT, 0o600)
        with _hold_lock(descriptor, f"Another node is running in {self.path}.", "Stop it first."):
            yield

    @contextmanager
    def lock_for_maintenance(self) -> Iterator[None]:
        """Hold the lock of a backup, restore or erasure. A node can run while it is held.

        Raises:
            ConflictError: Another process holds the lock.
        """
        cause = f"A backup, restore or erasure is in progress in {self.path}."
        with _hold_lock(os.open(self.path, os.O_RDONLY), cause, "Wait until it has finished."):
            yield


@contextmanager
def _hold_lock(descriptor: int, cause: str, remedy: str) -> Iterator[None]:
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(cause, remedy) from None
        yield
    finally:
        os.close(descriptor)
