"""Copying the files of a node's data directory into a tar stream, and extracting them again."""

import os
import shutil
import sqlite3
import tarfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path, PurePosixPath

from fedledger_node.storage.backup_archive import CHUNK_BYTES
from fedledger_node.storage.directory import DATABASE_SUFFIX, NodeDirectory
from fedledger_registry.errors import IntegrityError, InvalidInputError

_SQLITE_AUXILIARY_SUFFIXES = tuple(f"{DATABASE_SUFFIX}-{end}" for end in ("wal", "shm", "journal"))


def add_files(tar: tarfile.TarFile, directory: NodeDirectory) -> Iterator[tarfile.TarInfo]:
    """Add the files of `directory` to `tar`, and yield each entry. The node can be running.

    The order makes the copy consistent. Files whose content the node moves are read before their
    destination. Databases are read before the files that they refer to, which the node writes
    first and never modifies. The directory is listed again for each of these three passes.

    Raises:
        InvalidInputError: A symbolic link is broken or circular.
        IntegrityError: A database cannot be copied.
    """
    for pass_index in range(3):
        for path in _iterate_files(directory, directory.path):
            is_selected = _get_pass_index(directory, path) == pass_index
            if is_selected and (entry := _add_file(tar, directory, path)):
                yield entry


def extract_files(
    tar: tarfile.TarFile, destination: NodeDirectory | None
) -> Iterator[tarfile.TarInfo]:
    """Validate and yield each entry of `tar`, and write its file into `destination` if given.

    Raises:
        IntegrityError: An entry is not a regular file with a safe relative path.
    """
    for entry in tar:
        relative_path = _validate_entry(entry)
        if destination and (source := tar.extractfile(entry)):
            path = destination.path / relative_path
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600, exist_ok=False)
            with path.open("wb") as target:
                shutil.copyfileobj(source, target, CHUNK_BYTES)
                target.flush()
                os.fsync(target.fileno())
        yield entry


def check_databases(directory: NodeDirectory) -> None:
    """Raise `IntegrityError` if a database in `directory` fails SQLite's quick check."""
    for database in directory.path.rglob(f"*{DATABASE_SUFFIX}"):
        try:
            with closing(sqlite3.connect(database)) as connection:
                (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.DatabaseError as error:
            result = error
        if result != "ok":
            raise IntegrityError(
                f"The backup's {database.name} is corrupt: {result}.", "Use an earlier backup."
            )


def delete_database_copy(directory: NodeDirectory) -> None:
    """Delete the temporary copy of a database, which a killed backup can leave in `directory`."""
    for path in directory.path.glob(f"{directory.backup_database_copy.name}*"):
        path.unlink()


def _get_pass_index(directory: NodeDirectory, path: Path) -> int:
    if directory.is_renamed_while_running(path):
        return 0
    return 1 if path.suffix == DATABASE_SUFFIX else 2


def _iterate_files(directory: NodeDirectory, parent: Path) -> Iterator[Path]:
    """Yield the files to back up. Links are followed, since snapshots may be on another disk."""
    excluded = {
        directory.round_journals,  # With an old copy of a round's seed, a node could reuse a mask.
        directory.ledger_checkpoint,  # It is rebuilt from the chain.
        directory.lost_and_found,
        directory.uploads,
        directory.lock_file,
    }
    for path in sorted(parent.iterdir()):
        is_temporary = path.name.startswith(".") or path.name.endswith(_SQLITE_AUXILIARY_SUFFIXES)
        if is_temporary or path in excluded:
            continue
        if path.is_symlink() and (
            not path.exists() or parent.resolve().is_relative_to(path.resolve())
        ):
            raise InvalidInputError(
                f"The symbolic link {path} is broken or circular.", "Repair or delete it."
            )
        if path.is_dir():
            yield from _iterate_files(directory, path)
        elif path.is_file():
            yield path


def _add_file(tar: tarfile.TarFile, directory: NodeDirectory, path: Path) -> tarfile.TarInfo | None:
    try:
        source = _copy_database(directory, path) if path.suffix == DATABASE_SUFFIX else path
        file = source.open("rb")
    except FileNotFoundError:  # The node has moved or deleted the file since it was listed.
        return None
    finally:
        delete_database_copy(directory)
    with file:
        stat = os.fstat(file.fileno())
        entry = tarfile.TarInfo(path.relative_to(directory.path).as_posix())
        entry.size = stat.st_size
        entry.mtime = int(stat.st_mtime)
        entry.mode = 0o600
        tar.addfile(entry, file)
    return entry


def _copy_database(directory: NodeDirectory, database: Path) -> Path:
    """Make a consistent copy. It is unencrypted, so it stays inside the node's directory."""
    delete_database_copy(directory)
    copy = directory.backup_database_copy
    copy.touch(mode=0o600)
    try:
        with (
            closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=rw", uri=True)) as source,
            closing(sqlite3.connect(copy)) as target,
        ):
            source.backup(target)
    except sqlite3.Error as error:
        raise IntegrityError(
            f"{database} cannot be copied: {error}.", "Check the file and the free disk space."
        ) from None
    return copy


def _validate_entry(entry: tarfile.TarInfo) -> PurePosixPath:
    """Return the entry's path. Only regular files pass, so no link can redirect a later entry."""
    path = PurePosixPath(entry.name)
    is_regular = entry.type == tarfile.REGTYPE and not entry.sparse and "\0" not in entry.name
    is_safe = path.parts and not any(part[0] in "./" for part in path.parts)
    if not (is_regular and is_safe) or path.is_relative_to(NodeDirectory(Path()).lock_file):
        raise IntegrityError(f"The backup has the invalid entry {entry.name[:200]!r}.")
    return path
