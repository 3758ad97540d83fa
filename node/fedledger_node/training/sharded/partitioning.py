"""Hash partitioning of a table, so that the features of each partition are prepared separately.

A *receiver* is a process that stores partitions: a Dask worker, or the node itself.
"""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fedledger_node.data.coercion import coerce_table
from fedledger_node.data.schema import LABEL_KNOWN, TableSchema
from fedledger_node.features.prepare import PreparedRows, compute_label_status, prepare
from fedledger_node.features.rows import Matrix
from fedledger_node.features.task import Task
from fedledger_node.features.training import HoldoutSplit, require_label, split_holdout
from fedledger_node.statistics.arrays import BoolArray, Float32Array, Int64Array
from fedledger_node.training.sharded.eligibility import select_partition_passes

PARTITION_ROWS = 1 << 19

ParquetChunks = dict[int, bytes]
"""Rows of one batch in Parquet format, by the id of the partition that they belong to."""

PartitionFeatures = tuple[Int64Array, Matrix]
"""The indices of a partition's rows in the whole table, and features of those rows."""

# A chunk has two kinds of extra columns: the row index, and the features from earlier passes.
_ROW_INDEX_COLUMN = "\0row index"
_PRECOMPUTED_PREFIX = "\0feature "


@dataclass(frozen=True)
class BatchedTable:
    """A data set that is read one batch at a time.

    Attributes:
        task: The task for which the rows are prepared.
        holdout_fraction: The fraction of the rows that is excluded from training.
        row_count: The number of rows in all batches.
        read_batches: Returns a new iterator over the batches on each call.
    """

    task: Task
    holdout_fraction: float
    row_count: int
    read_batches: Callable[[], Iterator[pl.DataFrame]]

    def distribute(
        self,
        receiver_count: int,
        send_chunks: Callable[[list[ParquetChunks]], object],
        collect_features: Callable[[Sequence[str]], Iterable[PartitionFeatures]],
    ) -> HoldoutSplit:
        """Partition the rows among receivers, in one pass for each partition key.

        The final pass also sends the features that the earlier passes computed.

        Args:
            receiver_count: The number of receivers.
            send_chunks: Delivers the i-th element of its argument to the i-th receiver.
            collect_features: Computes the named features for all partitions at all receivers,
                which then discard those partitions.

        Returns:
            The split of the whole table into training and holdout rows.
        """
        task = self.task
        final_pass, *earlier_passes = select_partition_passes(task) or []
        precomputed = []
        for partition_pass in earlier_passes:
            for batch in self._iter_indexed_batches():
                send_chunks(self._partition_batch(batch, partition_pass.key, receiver_count))
            names = partition_pass.feature_names
            features = np.empty((len(names), self.row_count), np.float32)
            for row_indices, values in collect_features(names):
                features[:, row_indices] = values
            precomputed += [
                pl.Series(_PRECOMPUTED_PREFIX + name, values)
                for name, values in zip(names, features, strict=True)
            ]
        # The label delay and the holdout split depend on the times and labels of the whole table.
        split_columns = (task.time, task.label, task.label_time, LABEL_KNOWN)
        split_batches = []
        for batch in self._iter_indexed_batches(precomputed):
            split_batches.append(batch[[name for name in batch.columns if name in split_columns]])
            send_chunks(self._partition_batch(batch, final_pass.key, receiver_count))
        split_table = pl.concat(split_batches)
        return split_holdout(
            task, split_table, *compute_label_status(task, split_table), self.holdout_fraction
        )

    def prepare_in_process(self) -> tuple[PreparedRows, HoldoutSplit]:
        """Return all rows, prepared in this process one partition at a time, and their split."""
        store = PartitionStore(self.task)
        split = self.distribute(
            1,
            lambda chunks: store.add_chunks(chunks[0]),
            lambda names: iter(lambda: store.pop_features(names), None),
        )
        return merge_partitions(store.drain_prepared(split.is_training), self.row_count), split

    def _iter_indexed_batches(
        self, precomputed: Sequence[pl.Series] = ()
    ) -> Iterator[pl.DataFrame]:
        """Yield each batch with the row index and the `precomputed` columns."""
        start = 0
        for batch in self.read_batches():
            require_label(self.task, batch)
            batch = batch.hstack([column.slice(start, batch.height) for column in precomputed])
            yield batch.with_row_index(_ROW_INDEX_COLUMN, start)
            start += batch.height

    def _partition_batch(
        self, batch: pl.DataFrame, key: str | None, receiver_count: int
    ) -> list[ParquetChunks]:
        """Split `batch` by the hash of the column `key`, and return each receiver's chunks."""
        hashes = batch[_ROW_INDEX_COLUMN].cast(pl.UInt64)
        if key:
            # Normalize the keys as `prepare` will. A row with a null key has no history, so its
            # row index chooses its partition.
            key_schema = TableSchema(columns={key: self.task.columns[key]})
            keys = coerce_table(key_schema, batch[[key]])[key]
            hashes = hashes.zip_with(keys.is_null(), keys.hash())
        per_receiver = math.ceil(self.row_count / receiver_count / PARTITION_ROWS)
        partition_ids = (hashes % (receiver_count * per_receiver)).alias("\0partition")
        # A receiver that gets no rows still needs the schema.
        chunks = [{receiver: _to_parquet(batch.clear())} for receiver in range(receiver_count)]
        for (partition_id,), rows in batch.group_by(partition_ids):
            chunks[partition_id % receiver_count][partition_id] = _to_parquet(rows)
        return chunks


class PartitionStore:
    """The partitions of one receiver. Each stays compressed until it is prepared and removed."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._chunks: dict[int, list[bytes]] = {}

    def add_chunks(self, chunks: ParquetChunks) -> None:
        """Append each of the `chunks` to its partition."""
        for partition_id, chunk in chunks.items():
            self._chunks.setdefault(partition_id, []).append(chunk)

    def pop_features(self, names: Sequence[str]) -> PartitionFeatures | None:
        """Remove one partition and return its features `names`, or None if none is left."""
        if not self._chunks:
            return None
        row_indices, prepared = self._pop_prepared()
        return row_indices, np.array([prepared.get_input(name) for name in names])

    def drain_prepared(self, is_training: BoolArray) -> Iterator[tuple[Int64Array, PreparedRows]]:
        """Remove each partition in turn, and yield its row indices and its prepared rows.

        Args:
            is_training: The mask of the training rows in the whole table.
        """
        while self._chunks:
            row_indices, prepared = self._pop_prepared()
            yield row_indices, replace(prepared, trainable=is_training[row_indices])

    def _pop_prepared(self) -> tuple[Int64Array, PreparedRows]:
        table = pl.concat(pl.read_parquet(chunk) for chunk in self._chunks.popitem()[1])
        row_indices = table.drop_in_place(_ROW_INDEX_COLUMN).to_numpy().astype(np.int64)
        precomputed = [
            table.drop_in_place(name)
            for name in table.columns
            if name.startswith(_PRECOMPUTED_PREFIX)
        ]
        prepared = prepare(self._task, table, row_indices=row_indices)
        for column in precomputed:
            prepared.get_input(column.name.removeprefix(_PRECOMPUTED_PREFIX))[:] = column.to_numpy()
        return row_indices, prepared


def merge_partitions(
    partitions: Iterable[tuple[Int64Array, PreparedRows]], row_count: int
) -> PreparedRows:
    """Combine prepared partitions into one table.

    Args:
        partitions: At least one pair of target row indices and prepared rows. Together they must
            cover every index below `row_count`.
        row_count: The number of rows in the result.

    Returns:
        The merged rows, with the codes of hashed categories renumbered consistently.
    """
    merged = None
    bucket_codes: dict[str, dict[int, int]] = {}
    card_count = 0
    for row_indices, partition in partitions:
        if merged is None:
            values = np.empty((len(partition.input_names), row_count), np.float32)
            labels, trainable = np.empty((2, row_count), np.bool_)
            fingerprints = np.empty(row_count, np.uint64)
            card_codes = None if partition.card_codes is None else np.empty(row_count, np.int32)
            merged = PreparedRows(
                partition.input_names, values, {}, labels, trainable, fingerprints, card_codes
            )
        columns = zip(partition.input_names, partition.values, merged.values, strict=True)
        for name, column, target in columns:
            if name in partition.buckets:
                buckets = partition.buckets[name].tolist()
                column = _remap_codes(column, buckets, bucket_codes.setdefault(name, {}))
            target[row_indices] = column
        merged.labels[row_indices] = partition.labels
        merged.trainable[row_indices] = partition.trainable
        merged.fingerprints[row_indices] = partition.fingerprints
        if (codes := partition.card_codes) is not None and merged.card_codes is not None:
            # The rows are partitioned by card, so no two partitions share one.
            merged.card_codes[row_indices] = np.where(codes < 0, codes, codes + card_count)
            card_count += int(codes.max(initial=-1)) + 1
    assert merged is not None
    all_buckets = {name: np.array(list(codes), np.int64) for name, codes in bucket_codes.items()}
    return replace(merged, buckets=all_buckets)


def _remap_codes(
    codes: Float32Array, buckets: Sequence[int], merged_codes: dict[int, int]
) -> Float32Array:
    """Translate indices into `buckets` to `merged_codes`, adding new buckets to it. NaN is kept."""
    new_codes = [merged_codes.setdefault(bucket, len(merged_codes)) for bucket in buckets]
    lookup = np.array([*new_codes, np.nan], np.float32)
    return lookup[np.fmin(codes, len(new_codes)).astype(np.intp)]


def _to_parquet(rows: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    rows.write_parquet(buffer, compression="lz4", statistics=False)
    return buffer.getvalue()
