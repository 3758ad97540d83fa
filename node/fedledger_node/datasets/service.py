"""Named data sets. A name refers to its newest snapshot, and older snapshots are immutable."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import polars as pl

from fedledger_node.access.audit import add_audit_detail
from fedledger_node.data.columns import Fingerprints
from fedledger_node.data.manifest import Snapshot, SourceFile
from fedledger_node.data.mapping import Mapping
from fedledger_node.datasets.scheduler import SchedulerConfig
from fedledger_node.datasets.scoring_changes import ScoringReader, require_unchanged_scoring
from fedledger_node.features.prepare import PreparedRows, prepare
from fedledger_node.features.task import Task
from fedledger_node.features.training import require_label, split_holdout
from fedledger_node.statistics.arrays import BoolArray
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_node.storage.training_tables import DatasetRepository
from fedledger_node.training.plan import Plan
from fedledger_node.training.sharded.dataset import ShardedDataset
from fedledger_node.training.sharded.eligibility import (
    can_shard,
    get_unshardable_reason,
    select_partition_passes,
)
from fedledger_node.training.sharded.partitioning import BatchedTable
from fedledger_registry.errors import NotFoundError
from fedledger_registry.names import require_distinct_name
from fedledger_registry.replay.policy import Policy

_CACHE_SIZE = 2
_DISTRIBUTION_TIMEOUT_SECONDS = 1800
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedSnapshot:
    """One snapshot whose features are prepared for one task."""

    snapshot: Snapshot
    prepared: PreparedRows
    """All rows. The holdout rows are marked as not trainable."""
    holdout_fraction: float
    is_holdout: BoolArray
    time_label_fingerprints: Fingerprints | None
    """Fingerprints of only the training rows' times and labels, which do not depend on features."""

    @property
    def training_labels(self) -> BoolArray:
        """The labels of the training rows, in the table's order."""
        return self.prepared.training.labels


class DatasetService:
    """Registers data sets, and prepares their rows for training.

    Attributes:
        change_count: Increases whenever a data set gets a new snapshot or an agreement selects one.
    """

    def __init__(
        self,
        snapshots: SnapshotStore,
        repository: DatasetRepository,
        scheduler: SchedulerConfig | None = None,
    ) -> None:
        """Create the service.

        Args:
            snapshots: The store of the snapshots' rows.
            repository: The table that maps names to snapshots.
            scheduler: A Dask scheduler, whose workers get the rows where a plan allows it.
        """
        self._snapshots = snapshots
        self._repository = repository
        self._cluster = None
        if scheduler:
            from fedledger_node.training.sharded.cluster import DaskCluster

            self._cluster = DaskCluster(scheduler)
        self._preparation_lock = threading.Lock()
        self._registration_lock = threading.Lock()
        self.change_count = 0
        self._prepare_cached = lru_cache(_CACHE_SIZE)(self._prepare)
        self._create_shards_cached = lru_cache(_CACHE_SIZE)(self._create_shards)

    def register(
        self,
        name: str,
        files: list[Path],
        mapping: Mapping | None,
        protected_readers: Sequence[ScoringReader] = (),
    ) -> Snapshot:
        """Store `files` as the newest snapshot of the data set `name`.

        The data set keeps its late labels. Without them, known frauds would count as legitimate.

        Args:
            name: The data set, which is created if it does not exist.
            files: The files of transactions.
            mapping: How the bank's columns and values map to the task's. If None, the data set
                keeps its mapping.
            protected_readers: The served versions for which the registration must not change
                how transactions are parsed.

        Returns:
            The snapshot of the files, without the late labels.

        Raises:
            InvalidInputError: A file cannot be read with `mapping`.
            ForbiddenError: The node requires signed files, and a file has no valid signature.
                Or the registration would change the scores of one of `protected_readers`.
        """
        require_distinct_name("data set", name, self.list_names())
        with self._registration_lock:
            previous_digest = self._repository.find_newest_digest(name)
            previous = (
                self._snapshots.get_root_snapshot(previous_digest) if previous_digest else None
            )
            if previous and mapping is None:
                mapping = previous.mapping

            def before_commit(snapshot: Snapshot) -> Snapshot:
                if previous:
                    snapshot = snapshot.with_default_formats(previous.shown)
                require_unchanged_scoring(name, previous, snapshot, protected_readers)
                return snapshot

            labelled = snapshot = self._snapshots.add(files, mapping, before_commit)
            if previous_digest:
                labelled = self._snapshots.copy_late_labels(previous_digest, snapshot)
            if previous and snapshot.mapping != previous.mapping:
                add_audit_detail("mapping changed")
            self._assign_name(name, labelled)
        return snapshot

    def add_labels(
        self, name: str, files: list[Path], task: Task, mapping: Mapping | None
    ) -> Snapshot:
        """Add the late labels in `files` to the data set `name`, and return the new snapshot.

        Args:
            name: The data set.
            files: The files of labels.
            task: The task that names the id and label columns.
            mapping: How the label files' columns and values map to the task's. If None, the
                mapping of the data set's previous label files is used.

        Raises:
            NotFoundError: There is no such data set.
            InvalidInputError: A file cannot be read, or none of its ids is in the data set.
        """
        with self._registration_lock:  # Of two concurrent calls, the second extends the first.
            parent = self.get_newest_snapshot(name)
            if mapping is None and parent.parent:
                mapping = parent.mapping
            snapshot = self._snapshots.add_labels(parent.digest, files, task, mapping)
            self._assign_name(name, snapshot)
        return snapshot

    def list_names(self) -> list[str]:
        """Return the data sets' names, sorted."""
        return self._repository.list_names()

    def get_newest_snapshot(self, name: str) -> Snapshot:
        """Return the newest snapshot of `name`, or raise `NotFoundError` for an unknown name."""
        if digest := self._repository.find_newest_digest(name):
            return self._snapshots.get(digest)
        raise NotFoundError(f"This node has no data set {name!r}.", "Register it first.")

    def get_transaction_snapshot(self, name: str) -> Snapshot:
        """Return the newest snapshot of `name` that holds transactions instead of late labels."""
        return self._snapshots.get_root_snapshot(self.get_newest_snapshot(name).digest)

    def list_label_files(self, name: str) -> list[SourceFile]:
        """Return the files of the late labels of `name`, or none for an unknown name."""
        files: list[SourceFile] = []
        digest = self._repository.find_newest_digest(name)
        while digest and (snapshot := self._snapshots.get(digest)).parent:
            files[:0] = snapshot.files
            digest = snapshot.parent
        return files

    def get_snapshot(self, name: str, digest: str | None) -> Snapshot:
        """Return the snapshot `digest` or else the newest of `name`, or raise `NotFoundError`."""
        return self._snapshots.get(digest) if digest else self.get_newest_snapshot(name)

    def get_snapshot_digests(self, name: str) -> set[str]:
        """Return the digests of the snapshots that the data set `name` has referred to."""
        return {row.snapshot_digest for row in self._repository.list_rows() if row.name == name}

    def list_snapshots(self) -> list[Snapshot]:
        """Return the manifests of all stored snapshots, oldest first."""
        return self._snapshots.list_snapshots()

    def read_table(
        self, snapshot: Snapshot, task: Task, row_mask: BoolArray | None = None
    ) -> pl.DataFrame:
        """Return the task's columns of `snapshot`, for all rows or for those in `row_mask`."""
        if row_mask is None or not self._cluster:
            table = self._snapshots.load_table(snapshot.digest, task)
            return table if row_mask is None else table.filter(row_mask)
        # With a cluster, the whole table may not fit in this process's memory.
        parts = []
        offset = 0
        for batch in self._snapshots.iter_batches(snapshot.digest, task):
            parts.append(batch.filter(row_mask[offset : offset + batch.height]))
            offset += batch.height
        return pl.concat(parts)

    def prepare_snapshot(
        self, name: str, task: Task, holdout_fraction: float = 0.0, digest: str | None = None
    ) -> PreparedSnapshot:
        """Prepare a snapshot's features in this process, and cache them for the next round.

        Args:
            name: The data set.
            task: The task that defines the features.
            holdout_fraction: The fraction of the rows that is excluded from training.
            digest: The snapshot's digest. The default is the data set's newest snapshot.

        Raises:
            NotFoundError: The data set or the snapshot does not exist.
            InvalidInputError: The rows do not match `task`.
        """
        digest = digest or self.get_newest_snapshot(name).digest
        with self._preparation_lock:
            return self._prepare_cached(digest, holdout_fraction, task.to_canonical_json())

    def prepare_uncached(
        self, digest: str, holdout_fraction: float, task: Task
    ) -> PreparedSnapshot:
        """Prepare an earlier snapshot like `prepare_snapshot`, without evicting a cached one."""
        return self._prepare(digest, holdout_fraction, task.to_canonical_json())

    def find_shards(
        self,
        name: str,
        task: Task,
        holdout_fraction: float,
        plan: Plan | None = None,
        digest: str | None = None,
    ) -> ShardedDataset | None:
        """Return the Dask counterpart of `prepare_snapshot`, which has the same arguments.

        Returns:
            The shards, or None if there is no cluster or if sharding `task` and `plan` would not
            give the same model.
        """
        if not self._cluster:
            return None
        if reason := get_unshardable_reason(task, plan):
            _logger.warning("The rows of %r stay in the node's own process: %s.", name, reason)
            return None
        digest = digest or self.get_newest_snapshot(name).digest
        return self._create_shards_cached(digest, holdout_fraction, task.to_canonical_json())

    def preload(self, name: str, task: Task, holdout_fraction: float, policy: Policy) -> None:
        """Prepare the newest snapshot where rounds under `policy` will train on it.

        That is on the Dask workers if `policy` allows sharding, and otherwise in this process. The
        other arguments are those of `prepare_snapshot`.

        Raises:
            InvalidInputError: The rows do not match `task`.
        """
        if can_shard(policy) and (shards := self.find_shards(name, task, holdout_fraction)):
            shards.distribute(time.monotonic() + _DISTRIBUTION_TIMEOUT_SECONDS)
        else:
            self.prepare_snapshot(name, task, holdout_fraction)

    def increment_change_count(self) -> None:
        """Make the services that cache results derived from the data sets compute them again."""
        self.change_count += 1

    def close(self) -> None:
        """Release the rows on the Dask workers, and disconnect from the cluster."""
        if self._cluster:
            self._cluster.close()

    def _prepare(self, digest: str, holdout_fraction: float, task_json: bytes) -> PreparedSnapshot:
        task = Task.model_validate_json(task_json)
        if self._cluster and select_partition_passes(task):
            batched_table = self._open_batched(digest, holdout_fraction, task)
            prepared, split = batched_table.prepare_in_process()
        else:
            table = self._snapshots.load_table(digest, task)
            require_label(task, table)
            prepared = prepare(task, table)
            split = split_holdout(
                task, table, prepared.labels, prepared.trainable, holdout_fraction
            )
            prepared = replace(prepared, trainable=split.is_training)
            _ = prepared.training  # Fills the cached property now, so that no round waits for it.
        snapshot = self._snapshots.get(digest)
        return PreparedSnapshot(
            snapshot, prepared, holdout_fraction, split.is_holdout, split.time_label_fingerprints
        )

    def _create_shards(
        self, digest: str, holdout_fraction: float, task_json: bytes
    ) -> ShardedDataset:
        assert self._cluster
        table = self._open_batched(digest, holdout_fraction, Task.model_validate_json(task_json))
        return ShardedDataset(self._cluster, self._snapshots.get(digest), table)

    def _open_batched(self, digest: str, holdout_fraction: float, task: Task) -> BatchedTable:
        row_count = self._snapshots.get_root_snapshot(digest).rows
        read_batches = partial(self._snapshots.iter_batches, digest, task)
        return BatchedTable(task, holdout_fraction, row_count, read_batches)

    def _assign_name(self, name: str, snapshot: Snapshot) -> None:
        self._repository.add(name, snapshot.digest)
        self.increment_change_count()
        add_audit_detail(f"snapshot with the commitment {snapshot.commitment}")
