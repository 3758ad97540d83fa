"""Backing up a node's directory while the node runs, and recovering a node from a backup."""

import os
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from fedledger_node.access.audit import OPERATOR, AuditLog
from fedledger_node.access.service import AccessControl
from fedledger_node.storage.backup_archive import read_archive, write_archive
from fedledger_node.storage.backup_files import add_files, check_databases, extract_files
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.files import save_operator_override
from fedledger_node.storage.node_database import NodeDatabase
from fedledger_node.storage.scoring_store import reserve_decision_ids
from fedledger_node.storage.training_tables import RoundRepository
from fedledger_registry.errors import ConflictError, InvalidInputError
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.storage.files import detect_disk_full, sync_directory

_MAX_DECISIONS_PER_SECOND = 100_000


@dataclass(frozen=True)
class BackupSummary:
    """The number and the total size of the files in a backup."""

    file_count: int
    byte_count: int

    @classmethod
    def from_entries(cls, entries: Iterable[tarfile.TarInfo]) -> Self:
        """Consume and count `entries`."""
        sizes = [entry.size for entry in entries]
        return cls(len(sizes), sum(sizes))

    def __str__(self) -> str:
        return f"{self.file_count:,} files, {self.byte_count:,} bytes"


def create_backup(data_directory: Path, archive: Path, password: str) -> BackupSummary:
    """Atomically write an encrypted `archive` with all that the node stored before the call.

    Raises:
        NotFoundError: `data_directory` is not a node's directory.
        ConflictError: `archive` exists, or another maintenance command is running.
        InvalidInputError: `archive` is inside `data_directory`, or `password` is too short.
    """
    directory = NodeDirectory(data_directory)
    directory.require_initialized()
    if archive.exists():
        raise ConflictError(
            f"{archive} exists, and may be the only good backup.", "Choose another file name."
        )
    if archive.resolve().is_relative_to(data_directory.resolve()):
        raise InvalidInputError(f"The backup {archive} cannot be inside {data_directory}.")
    with (
        directory.lock_for_maintenance(),
        _open_atomically(archive) as file,
        write_archive(file, password) as tar,
    ):
        return BackupSummary.from_entries(add_files(tar, directory))


def check_backup(archive: Path, password: str) -> BackupSummary:
    """Read and authenticate all of `archive` without writing anything.

    Raises:
        IntegrityError: `password` is wrong, or the archive is corrupt.
        InvalidInputError: The file is not a backup that this release can read.
    """
    return _extract(archive, password, None)


def restore_backup(
    archive: Path, data_directory: Path, password: str, *, keep_tokens: bool = False
) -> BackupSummary:
    """Restore `archive` into a new or empty directory. No node can start from a partial restore.

    Args:
        archive: The backup.
        data_directory: The directory to fill.
        password: The backup's password.
        keep_tokens: Whether the backup's tokens stay valid. By default they are all revoked,
            since some may have been revoked after the backup, and a new admin token is written.

    Raises:
        ConflictError: `data_directory` is not empty or is in use.
        IntegrityError: `password` is wrong, or the archive is corrupt.
    """
    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = NodeDirectory(data_directory)
    staging = NodeDirectory(directory.restore_staging)
    with directory.lock_for_maintenance():
        ignored = {directory.lock_file, staging.path, directory.lost_and_found}
        if set(data_directory.iterdir()) - ignored:
            raise ConflictError(f"{data_directory} is not empty.", "Restore into a new directory.")
        data_directory.chmod(0o700)
        with directory.lock():
            try:
                shutil.rmtree(staging.path, ignore_errors=True)
                summary = _extract(archive, password, staging)
                staging.require_initialized()
                check_databases(staging)
                _invalidate_stale_state(staging, keep_tokens)
                _move_files(staging, directory)
            finally:
                shutil.rmtree(staging.path, ignore_errors=True)
    sync_directory(data_directory)
    sync_directory(data_directory.parent)
    return summary


def waive_differencing_check(data_directory: Path) -> str:
    """Let a restored node train although it has no record of the rows of some earlier rounds.

    This covers the rounds before the last one that the node declined, and so no future round.

    Returns:
        A sentence for the operator, which is also recorded in the audit log.

    Raises:
        ConflictError: The node has declined no round.
    """
    directory = NodeDirectory(data_directory)
    directory.require_initialized()
    consortium = Consortium.load(directory.consortium_file)
    with closing(NodeDatabase(directory, consortium.id)) as database:
        round_id = RoundRepository(database).find_last_failed_id()
    if round_id is None:
        raise ConflictError(
            "This node has declined no round.", "Run this command when a round's error asks for it."
        )
    report = f"The node no longer asks which rows went into the rounds before round {round_id}."
    with closing(AuditLog(directory)) as audit:
        audit.record("vouch for rows", person=OPERATOR, detail=report)
    save_operator_override(directory, round_id - 1)
    return report


@contextmanager
def _open_atomically(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        detect_disk_full(path.parent),
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as name,
    ):
        temporary_path = Path(name, path.name)
        temporary_path.touch(mode=0o600)
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.rename(path)
    sync_directory(path.parent)


def _extract(archive: Path, password: str, destination: NodeDirectory | None) -> BackupSummary:
    with archive.open("rb") as file, read_archive(file, password) as tar:
        return BackupSummary.from_entries(extract_files(tar, destination))


def _invalidate_stale_state(directory: NodeDirectory, keep_tokens: bool) -> None:
    """After the backup, the lost node may have revoked tokens and assigned decision ids."""
    with closing(AccessControl(directory)) as access:
        detail = "tokens kept" if keep_tokens else "every token revoked"
        access.audit.record("restore a backup", person=OPERATOR, detail=detail)
        if not keep_tokens:
            for token in access.tokens.list_all():
                access.tokens.revoke(token.id)
            access.create_admin_token(force=True)
    reserve_decision_ids(directory, int(time.time() * _MAX_DECISIONS_PER_SECOND))


def _move_files(source: NodeDirectory, destination: NodeDirectory) -> None:
    for subdirectory in source.path.glob("**/"):
        sync_directory(subdirectory)
    # The consortium file is moved last, because a node does not start without it.
    for path in sorted(source.path.iterdir(), key=lambda path: path == source.consortium_file):
        path.rename(destination.path / path.name)
