"""The snapshot store: immutability, integrity, signatures and late labels."""

import json

import numpy as np
import pytest

from fedledger_node.data.columns import count_differing_rows
from fedledger_node.data.reading import read_table
from fedledger_node.data.schema import LabelledSchema
from fedledger_node.data.signatures import create_source_key, sign_file
from fedledger_node.datasets.service import DatasetService
from fedledger_node.features.prepare import prepare
from fedledger_node.features.task import Task
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.node_database import NodeDatabase
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_node.storage.training_tables import DatasetRepository
from fedledger_registry.errors import (
    ForbiddenError,
    IntegrityError,
    InvalidInputError,
    NotFoundError,
)

TASK = Task.from_toml("""
    label = "fraud"
    time = "at"
    id = "ref"
    label_delay = "10d"
    unlabelled = "genuine"
    features = ["amount"]
    columns = { at = "timestamp", amount = "number" }
""")
ROWS = "ref,at,amount\na,2024-01-01,1\nb,2024-01-02,2\nc,2024-01-03,3\nd,2024-01-30,4\n"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(ROWS)
    return path


@pytest.fixture
def store(tmp_path):
    return SnapshotStore(tmp_path / "store")


def test_snapshot_is_immutable_and_add_is_idempotent(store, file):
    snapshot = store.add(file)
    assert store.add(file).commitment == snapshot.commitment
    file.write_text(ROWS.replace(",4\n", ",5\n"))
    assert store.load_table(snapshot.digest, TASK)["amount"].to_list() == [1, 2, 3, 4]
    assert [store.add(file), snapshot] == store.list_snapshots()[::-1]


def test_commitment_is_salted_per_store(store, file, tmp_path):
    first = store.add(file)
    second = SnapshotStore(tmp_path / "other").add(file)
    assert first.digest == second.digest
    assert first.commitment != second.commitment


def test_corruption_is_detected_and_repaired_by_adding_again(store, file, tmp_path):
    snapshot = store.add(file)
    (tmp_path / "store" / snapshot.digest / "table.parquet").write_bytes(b"PAR1")
    with pytest.raises(IntegrityError, match="changed on disk"):
        store.load_table(snapshot.digest, TASK)
    assert store.add(file).commitment == snapshot.commitment
    assert store.load_table(snapshot.digest, TASK).height == 4


def test_newer_format_or_unknown_digest_is_rejected(store, file, tmp_path):
    digest = store.add(file).digest
    manifest = tmp_path / "store" / digest / "snapshot.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(InvalidInputError, match="format version"):
        store.get(digest)
    with pytest.raises(NotFoundError):
        store.get("..")


def test_source_keys_admit_only_signed_unmodified_files(store, file, tmp_path):
    unsigned_digest = store.add(file).digest
    key = create_source_key(tmp_path / "source.pem")
    keys = [key.public_key().public_bytes_raw().hex()]
    existing_store, empty_store = (
        SnapshotStore(tmp_path / name, keys) for name in ("store", "empty")
    )
    for operation in (
        lambda: empty_store.add(file),
        lambda: existing_store.load_table(unsigned_digest, TASK),
    ):
        with pytest.raises(ForbiddenError, match="not signed"):
            operation()
    sign_file(file, create_source_key(tmp_path / "untrusted.pem"))
    with pytest.raises(ForbiddenError, match="not one of the source keys"):
        empty_store.add(file)
    sign_file(file, key)
    assert existing_store.load_table(existing_store.add(file).digest, TASK).height == 4
    file.write_text(ROWS + "e,2024-01-31,5\n")
    with pytest.raises(ForbiddenError, match="altered"):
        empty_store.add(file)
    assert not list((tmp_path / "empty").iterdir())


def test_late_labels_create_child_snapshot(store, file, tmp_path):
    base = store.add(file)
    labels = tmp_path / "labels.csv"
    labels.write_text(
        "Ref,Fraud,Known At\na,yes,2024-01-20\nb,yes,2024-01-21\n"
        "d,yes,2024-01-31\nz,yes,2024-01-31\n"
    )
    first = store.add_labels(base.digest, labels, TASK)
    labels.write_text("ref,fraud,known_at\nb,no,2024-02-01\n")
    second = store.add_labels(first.digest, labels, TASK)
    assert (first.unmatched, second.unmatched) == (1, 0)
    assert "fraud" not in store.load_table(base.digest, TASK).columns

    before, after = (
        prepare(TASK, store.load_table(snapshot.digest, TASK)) for snapshot in (first, second)
    )
    assert before.labels.tolist() == [True, True, False, True]
    assert after.labels.tolist() == [True, False, False, True]
    assert after.trainable.tolist() == [True, True, True, False]
    assert count_differing_rows(before.training.fingerprints, after.training.fingerprints) == 2

    labels.write_text("ref,fraud,known_at\nz,no,2024-02-01\n")
    with pytest.raises(InvalidInputError, match="No label's 'ref'"):
        store.add_labels(base.digest, labels, TASK)


def test_differing_row_count_includes_duplicates():
    assert count_differing_rows(np.array([1, 1, 2], np.uint64), np.array([3, 2, 1], np.uint64)) == 2


def test_new_export_keeps_late_labels(store, file, tmp_path, request):
    database = NodeDatabase(NodeDirectory(tmp_path), "0" * 64)
    request.addfinalizer(database.close)
    datasets = DatasetService(store, DatasetRepository(database))
    datasets.register("rows", [file], None)
    for ref in "ab":
        labels = tmp_path / "labels.csv"
        labels.write_text(f"ref,fraud,known_at\n{ref},yes,2024-01-20\n")
        labelled = datasets.add_labels("rows", [labels], TASK, None)
    datasets.register("rows", [file], None)
    assert datasets.get_newest_snapshot("rows") == labelled

    file.write_text(ROWS + "e,2024-02-15,5\n")
    assert datasets.register("rows", [file], None).rows == 5
    prepared = datasets.prepare_snapshot("rows", TASK).prepared
    assert prepared.labels.tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("codes", ["+49 +1 +44", "5411 NA 5812", "$5 $10 $20", "12E3 5411 7"])
def test_snapshot_parses_codes_like_read_table(store, file, codes):
    file.write_text("code,amount\n" + "".join(f"{code},{code}\n" for code in codes.split()))
    schema = LabelledSchema(label="fraud", columns={"code": "category", "amount": "number"})
    assert store.load_table(store.add(file).digest, schema).equals(read_table(file, schema=schema))


def test_integers_with_nulls_concatenate_with_decimals(store, file, tmp_path):
    file.write_text("ref,amount\na,1\nb,NA\n")
    (other_file := tmp_path / "other.csv").write_text("ref,amount\nc,1.234\n")
    schema = LabelledSchema(label="fraud", columns={"amount": "number"})
    table = store.load_table(store.add([file, other_file]).digest, schema)
    assert table["amount"].to_list() == [1, None, 1.234]
