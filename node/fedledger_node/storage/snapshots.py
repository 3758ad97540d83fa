"""The snapshot store: one directory per snapshot, with its manifest and its Parquet parts."""

import logging
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fedledger_node.data.batches import iter_coerced_batches
from fedledger_node.data.cells import TableSource
from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.labels import attach_labels, coerce_labels
from fedledger_node.data.manifest import Snapshot, SourceFile
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.reading import DetectedFormats, Paths, read_table, to_path_list
from fedledger_node.data.schema import LabelledSchema
from fedledger_node.data.signatures import (
    HEX_32_BYTES_PATTERN,
    FileSignature,
    compute_file_digest,
    get_signature_path,
    verify_file_signature,
)
from fedledger_registry.errors import (
    ForbiddenError,
    IntegrityError,
    InvalidInputError,
    NotFoundError,
)
from fedledger_registry.storage.files import detect_disk_full, sync_directory, write_atomically

_MANIFEST_NAME = "snapshot.json"
_logger = logging.getLogger(__name__)


class SnapshotStore:
    """Stores immutable snapshots under their digests, and verifies them whenever they are read."""

    def __init__(
        self, directory: Path, source_keys: Collection[str] = (), low_memory: bool = False
    ) -> None:
        """Open the store, creating its directory if necessary.

        Args:
            directory: The store's root directory.
            source_keys: Ed25519 public keys in hex. If any are given, only files that one of them
                signed are accepted and served.
            low_memory: Whether to read and store one file at a time, which is slower.

        Raises:
            InvalidInputError: A source key is not 64 hex digits.
        """
        self._directory = directory
        self._writes_part_per_file = low_memory
        self._source_keys = frozenset(key.lower() for key in source_keys)
        if not all(re.fullmatch(HEX_32_BYTES_PATTERN, key) for key in self._source_keys):
            raise InvalidInputError("A source key is 64 hex digits, as `data sign` prints it.")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def add(
        self,
        paths: Paths,
        mapping: Mapping | None = None,
        before_commit: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
    ) -> Snapshot:
        """Store the transaction files `paths`. The same files and `mapping` give the same snapshot.

        `before_commit` receives the manifest and returns the one to store. If it raises, nothing is
        stored.

        Raises:
            NotFoundError: A file does not exist.
            ForbiddenError: A file lacks a valid signature by a source key.
            InvalidInputError: A file is malformed or a duplicate.
        """
        return self._add(paths, mapping or Mapping(), None, lambda table: 0, before_commit)

    def add_labels(
        self, parent: str, paths: Paths, schema: LabelledSchema, mapping: Mapping | None = None
    ) -> Snapshot:
        """Store label files as a new snapshot on top of another, which is not modified.

        Args:
            parent: The digest of the snapshot that the labels apply to.
            paths: The label files.
            schema: Names the id, label and time columns.
            mapping: The formats and column conversions of the label files.

        Raises:
            InvalidInputError: No label matches a transaction. See also `add`.
        """

        def count_unmatched(label_table: pl.LazyFrame) -> int:
            labels = coerce_labels(schema, label_table.collect(), TableSource("The label file"))
            unmatched_ids = labels["id"]
            for batch in iter_coerced_batches(schema, *self._open(parent, schema, labels)):
                is_matched = unmatched_ids.is_in(batch[schema.id or ""].implode())
                unmatched_ids = unmatched_ids.filter(~is_matched)
            if len(unmatched_ids) == labels.height:
                raise InvalidInputError(f"No label's '{schema.id}' is in the data set.")
            return len(unmatched_ids)

        return self._add(paths, mapping or Mapping(), parent, count_unmatched)

    def copy_late_labels(self, source_digest: str, target: Snapshot) -> Snapshot:
        """Return a snapshot of `target` plus the late labels of the snapshot `source_digest`.

        Labels that are damaged or whose source key was withdrawn are skipped with a warning.
        Otherwise they would prevent any new export from repairing the data set.
        """
        *label_snapshots, _ = self._get_lineage(source_digest)
        for label_snapshot in reversed(label_snapshots):
            try:
                self._scan_verified(label_snapshot)
            except (ForbiddenError, IntegrityError) as error:
                _logger.warning("A batch of late labels is not carried over: %s", error)
                continue
            changes = {
                "parent": target.digest,
                "salt": secrets.token_hex(32),
                "created": datetime.now(UTC),
                "unmatched": 0,
            }
            with self._create_staging_directory() as staging_directory:
                for path in self._get_part_paths(label_snapshot):
                    write_atomically(staging_directory / path.name, path.read_bytes())
                target = self._commit(label_snapshot.model_copy(update=changes), staging_directory)
        return target

    def get(self, digest: str) -> Snapshot:
        """Return the manifest of the snapshot with `digest`.

        Raises:
            NotFoundError: There is no such snapshot.
            IntegrityError: The manifest does not match `digest`.
        """
        directory = self._directory / digest
        if not re.fullmatch(HEX_32_BYTES_PATTERN, digest) or not directory.is_dir():
            raise NotFoundError("There is no data set with that digest.")
        snapshot = Snapshot.load(directory / _MANIFEST_NAME)
        if snapshot.digest != digest:
            raise _make_integrity_error(digest)
        return snapshot

    def list_snapshots(self) -> list[Snapshot]:
        """Return the manifests of all snapshots, oldest first."""
        names = (path.name for path in self._directory.iterdir())
        digests = (name for name in names if re.fullmatch(HEX_32_BYTES_PATTERN, name))
        return sorted(map(self.get, digests), key=lambda snapshot: snapshot.created)

    def get_root_snapshot(self, digest: str) -> Snapshot:
        """Return the snapshot of transactions that the snapshot `digest` is or descends from."""
        return self._get_lineage(digest)[-1]

    def load_table(self, digest: str, schema: LabelledSchema) -> pl.DataFrame:
        """Load the columns of `schema` from the snapshot `digest`, coerced and with late labels.

        Raises:
            IntegrityError: A stored file was modified.
            ForbiddenError: A source file has no valid signature by a current source key.
            InvalidInputError: The table does not match `schema`.
        """
        stored_table, source, mapping, labels = self._open(digest, schema)
        table = coerce_table(schema, stored_table.collect(), source, mapping)
        return table if labels is None else attach_labels(schema, table, labels)

    def iter_batches(self, digest: str, schema: LabelledSchema) -> Iterator[pl.DataFrame]:
        """Return an iterator over the rows of `load_table(digest, schema)` in batches."""
        return iter_coerced_batches(schema, *self._open(digest, schema))

    def _get_lineage(self, digest: str) -> list[Snapshot]:
        """Return the snapshot with `digest` and its ancestors, newest first."""
        lineage = [self.get(digest)]
        while parent := lineage[-1].parent:
            lineage.append(self.get(parent))
        return lineage

    def _open(
        self, digest: str, schema: LabelledSchema, *extra_labels: pl.DataFrame
    ) -> tuple[pl.LazyFrame, TableSource, Mapping, pl.DataFrame | None]:
        """Return the schema's stored columns, their source and mapping, and all late labels."""
        *label_snapshots, root = self._get_lineage(digest)
        labels = [*extra_labels]
        for snapshot in label_snapshots:
            label_table = self._scan_verified(snapshot).collect()
            labels.append(coerce_labels(schema, label_table, snapshot.source))
        table = self._scan_verified(root).select(pl.nth(root.get_column_indices(schema)))
        return table, root.source, root.mapping, pl.concat(labels) if labels else None

    def _scan_verified(self, snapshot: Snapshot) -> pl.LazyFrame:
        self._verify_signatures(snapshot.files)  # The keys may have changed since it was added.
        paths = self._get_part_paths(snapshot)
        expected_digests = [snapshot.table_digest, *snapshot.further_parts]
        if [compute_file_digest(path) for path in paths] != expected_digests:
            raise _make_integrity_error(snapshot.digest)
        return _scan_parts(paths)

    def _get_part_paths(self, snapshot: Snapshot) -> list[Path]:
        directory = self._directory / snapshot.digest
        part_count = 1 + len(snapshot.further_parts)
        return [_get_part_path(directory, index) for index in range(part_count)]

    def _verify_signatures(self, files: Collection[SourceFile]) -> None:
        if self._source_keys:
            for file in files:
                verify_file_signature(file.name, file.digest, file.signature, self._source_keys)

    def _add(
        self,
        paths: Paths,
        mapping: Mapping,
        parent: str | None,
        count_unmatched: Callable[[pl.LazyFrame], int],
        before_commit: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
    ) -> Snapshot:
        with self._create_staging_directory() as staging_directory:
            # Reading private copies ensures that the parsed bytes are the verified bytes.
            copies = [
                _copy_source_file(path, staging_directory.with_name(str(index)))
                for index, path in enumerate(to_path_list(paths))
            ]
            files = tuple(file for _, file in copies)
            if len({file.digest for file in files}) < len(files):
                raise InvalidInputError("Two of the files are the same, so rows would count twice.")
            self._verify_signatures(files)
            formats = DetectedFormats()
            copy_paths = [path for path, _ in copies]
            part_paths = self._write_parts(copy_paths, mapping, staging_directory, formats)
            table = _scan_parts(part_paths)
            first_digest, *remaining_digests = map(compute_file_digest, part_paths)
            snapshot = Snapshot(
                files=files,
                mapping=mapping,
                shown=formats.to_mapping(),
                parent=parent,
                rows=table.select(pl.len()).collect().item(),
                columns=tuple(table.collect_schema()),
                unmatched=count_unmatched(table),
                table_digest=first_digest,
                further_parts=tuple(remaining_digests),
                salt=secrets.token_hex(32),
                created=datetime.now(UTC),
            )
            return self._commit(before_commit(snapshot), staging_directory)

    def _write_parts(
        self, files: list[Path], mapping: Mapping, directory: Path, formats: DetectedFormats
    ) -> list[Path]:
        """Convert `files` to Parquet parts in `directory`, and return the parts' paths.

        Files whose columns or types differ are read together even in low-memory mode, so the
        table is the same in both modes.
        """
        writes_several_parts = self._writes_part_per_file and len(files) > 1
        if writes_several_parts and _try_write_part_per_file(files, mapping, directory, formats):
            return [_get_part_path(directory, index) for index in range(len(files))]
        for path in directory.iterdir():
            path.unlink()
        path = _get_part_path(directory, 0)
        write_part(read_table(files, mapping, keep_raw=True, detected_formats=formats), path)
        return [path]

    @contextmanager
    def _create_staging_directory(self) -> Iterator[Path]:
        """Yield an empty directory inside a temporary directory that is deleted on exit."""
        with tempfile.TemporaryDirectory(dir=self._directory, prefix=".adding-") as parent:
            staging_directory = Path(parent, "snapshot")
            staging_directory.mkdir(mode=0o700)
            yield staging_directory

    def _commit(self, snapshot: Snapshot, staging_directory: Path) -> Snapshot:
        """Move a staged snapshot into the store, and return its manifest as stored."""
        write_atomically(staging_directory / _MANIFEST_NAME, snapshot.to_bytes())
        directory = self._directory / snapshot.digest
        try:
            staging_directory.rename(directory)
        except OSError:
            # The snapshot exists. Its salt is kept, because its commitment may be on the ledger.
            # The new parts repair damaged ones, and new signatures replace withdrawn ones.
            existing = self.get(snapshot.digest)
            files = tuple(
                new_file if new_file.signature else existing_file
                for new_file, existing_file in zip(snapshot.files, existing.files, strict=True)
            )
            part_digests = snapshot.model_dump(include={"table_digest", "further_parts"})
            existing = existing.with_default_formats(snapshot.shown)
            snapshot = existing.model_copy(update={"files": files, **part_digests})
            part_paths = self._get_part_paths(snapshot)
            for path in part_paths:
                (staging_directory / path.name).replace(path)
            write_atomically(directory / _MANIFEST_NAME, snapshot.to_bytes())
            for path in self._get_part_paths(existing)[len(part_paths) :]:
                path.unlink(missing_ok=True)
        sync_directory(self._directory)
        return snapshot


def write_part(table: pl.DataFrame, path: Path) -> None:
    """Write `table` to `path` as Parquet, and flush it to disk.

    Raises:
        DiskFullError: The disk has no space left.
    """
    with detect_disk_full(path.parent.parent), path.open("wb") as file:
        try:
            table.write_parquet(file, compression="lz4", statistics=False)
        except pl.exceptions.ComputeError as error:
            # Polars reports the errno only in the message.
            if match := re.search(r"\(os error (\d+)\)", str(error)):
                raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
            raise
        file.flush()
        os.fsync(file.fileno())


def _try_write_part_per_file(
    files: list[Path], mapping: Mapping, directory: Path, formats: DetectedFormats
) -> bool:
    """Write one part per file. Return false if the files' schemas differ or they have no rows."""
    first_schema = None
    row_count = 0
    for index, file in enumerate(files):
        table = read_table(file, mapping, allow_empty=True, keep_raw=True, detected_formats=formats)
        first_schema = first_schema or table.schema
        if first_schema != table.schema:
            return False
        write_part(table, _get_part_path(directory, index))
        row_count += table.height
        del table  # Frees the table before the next file is read.
    return row_count > 0


def _copy_source_file(path: Path, directory: Path) -> tuple[Path, SourceFile]:
    if not path.is_file():
        raise NotFoundError(f"There is no file {path}.")
    with detect_disk_full(directory.parents[1]):
        directory.mkdir()
        copy_path = Path(shutil.copyfile(path, directory / path.name))
    detached_path = get_signature_path(path)
    signature = FileSignature.load(detached_path) if detached_path.is_file() else None
    file = SourceFile(name=path.name, digest=compute_file_digest(copy_path), signature=signature)
    return copy_path, file


def _get_part_path(directory: Path, index: int) -> Path:
    return directory / (f"table-{index}.parquet" if index else "table.parquet")


def _scan_parts(paths: list[Path]) -> pl.LazyFrame:
    return pl.scan_parquet(paths, glob=False, hive_partitioning=False)


def _make_integrity_error(digest: str) -> IntegrityError:
    return IntegrityError(
        f"The data set {digest[:12]} was changed on disk.", "Add its files again."
    )
