"""The hub's blob store, artifact index and aggregate logs."""

from contextlib import closing

import numpy as np
import pytest

from fedledger_registry.artifacts.store import ArtifactStore
from fedledger_registry.errors import InvalidInputError
from fedledger_registry.storage.aggregate_log import AggregateLog, AggregateLogDirectory
from fedledger_registry.storage.blobs import FileBlobStore
from fedledger_registry.storage.files import write_atomically


def test_opening_blob_store_deletes_only_temporary_files(tmp_path):
    FileBlobStore(tmp_path).put("complete", b"envelope")
    (tmp_path / ".writing-1").write_bytes(b"enve")
    assert FileBlobStore(tmp_path).get("complete") == b"envelope"
    assert [path.name for path in tmp_path.iterdir()] == ["complete"]


def test_index_rejects_another_blob_store(tmp_path):
    index_path = tmp_path / "index.sqlite"
    bucket = FileBlobStore(tmp_path / "bucket")
    bucket.location = "a bucket"
    ArtifactStore(index_path, blob_store=bucket).close()
    with pytest.raises(InvalidInputError, match=f"in a bucket, not in {FileBlobStore.location}"):
        ArtifactStore(index_path)


def test_other_write_error_is_not_reported_as_full_disk(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        write_atomically(tmp_path / "file/directory/envelope", b"envelope")


def test_aggregate_log_reads_format_version_1(tmp_path):
    path = tmp_path / "log"
    records = np.array([24, 0, 7, 8, 16, 1, 9], "<u8")
    path.write_bytes(b"fedledger totals 1\n" + records.tobytes())
    with closing(AggregateLog(path)) as log:
        assert log.next_step == 2
        assert [log.get_total(step).tolist() for step in (0, 1)] == [[0, 7, 8], [1, 9]]


def test_newer_aggregate_log_is_reported_and_left_unchanged(tmp_path, caplog):
    path = tmp_path / "log"
    path.write_bytes(content := b"fedledger totals 2\nrecords")
    with closing(AggregateLog(path)) as log:
        log.append(np.array([0, 7], np.uint64))
        assert log.get_total(0).tolist() == [0, 7]
    assert "format version 2" in caplog.text
    assert path.read_bytes() == content


def test_recovered_log_is_deleted_unless_its_transaction_is_retained(tmp_path):
    for round_id, transaction in ((1, "0xaa"), (1, "0xbb"), (2, "0xcc")):
        with closing(AggregateLogDirectory(tmp_path).open_log(round_id, transaction)) as log:
            log.append(np.array([0, 7], np.uint64))
    logs = AggregateLogDirectory(tmp_path)
    assert logs.get_recovered_round_ids() == {1, 2}
    logs.delete_recovered(1, except_transaction="0xaa")
    logs.delete_recovered(2)
    assert len(list(tmp_path.iterdir())) == 1
    with closing(logs.open_log(1, "0xaa")) as log:
        assert log.next_step == 1
