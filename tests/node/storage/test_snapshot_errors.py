"""Keys and files that the snapshot store rejects."""

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedledger_node.data.signatures import compute_file_digest, create_source_key, load_source_key
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_registry.errors import IntegrityError, InvalidInputError, NotFoundError

ROWS = "a,b\n1,2\n"
X25519_KEY_PEM = X25519PrivateKey.from_private_bytes(bytes(range(32))).private_bytes(
    Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
)


@pytest.fixture
def store(tmp_path):
    return SnapshotStore(tmp_path / "store")


def test_created_source_key_can_be_loaded(tmp_path):
    created = create_source_key(tmp_path / "key.pem")
    assert load_source_key(tmp_path / "key.pem").public_key() == created.public_key()


@pytest.mark.parametrize("content", [b"no key", X25519_KEY_PEM], ids=["text", "x25519"])
def test_non_ed25519_key_file_is_rejected(tmp_path, content):
    (tmp_path / "key.pem").write_bytes(content)
    with pytest.raises(InvalidInputError, match="not an Ed25519 private key"):
        load_source_key(tmp_path / "key.pem")


@pytest.mark.parametrize(
    ("read_path", "message"),
    [(load_source_key, "absent.*--new-key"), (compute_file_digest, "no file .*absent")],
)
def test_missing_key_or_data_file_raises_not_found(tmp_path, read_path, message):
    with pytest.raises(NotFoundError, match=message):
        read_path(tmp_path / "absent")


def test_truncated_source_key_is_rejected(tmp_path):
    with pytest.raises(InvalidInputError, match="64 hex digits"):
        SnapshotStore(tmp_path / "store", ["a" * 64, "a" * 63])


def test_missing_file_leaves_store_empty(store, tmp_path):
    with pytest.raises(NotFoundError, match=r"no file .*absent\.csv"):
        store.add(tmp_path / "absent.csv")
    assert not list((tmp_path / "store").iterdir())


def test_duplicate_file_content_is_rejected(store, tmp_path):
    files = [tmp_path / "a.csv", tmp_path / "a (1).csv"]
    for path in files:
        path.write_text(ROWS)
    with pytest.raises(InvalidInputError, match="Two of the files are the same"):
        store.add(files)
    assert store.list_snapshots() == []


def test_renamed_snapshot_directory_fails_integrity_check(store, tmp_path):
    (tmp_path / "a.csv").write_text(ROWS)
    directory = tmp_path / "store" / store.add(tmp_path / "a.csv").digest
    directory.rename(directory.with_name("0" * 64))
    with pytest.raises(IntegrityError, match="changed on disk"):
        store.get("0" * 64)
