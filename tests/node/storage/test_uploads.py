"""The store of uploaded files."""

import pytest

from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.uploads import UploadStore
from fedledger_registry.errors import NotFoundError


def test_upload_is_visible_only_in_its_batch(tmp_path):
    uploads = UploadStore(NodeDirectory(tmp_path))
    with uploads.open_for_writing("a" * 32, "rows.csv") as file:
        file.write(b"rows")
    with (
        pytest.raises(NotFoundError, match=r"No file 'rows\.csv' was uploaded"),
        uploads.consume("b" * 32, ["rows.csv"]),
    ):
        pass
    with uploads.consume("a" * 32, ["rows.csv"]) as (path,):
        assert path.read_bytes() == b"rows"
    assert not path.exists()
