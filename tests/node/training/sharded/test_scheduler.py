"""Validation of the scheduler settings. No test here opens a connection."""

import sys

import pytest

from fedledger_node.datasets.scheduler import SchedulerConfig
from fedledger_registry.errors import InvalidInputError
from tests.node.training.sharded.helpers import open_datasets


@pytest.mark.parametrize(
    "address, cause",
    [
        ("tcp://dask.invalid:8786", "without TLS"),
        ("tcp://0.0.0.0:8786", "without TLS"),
        ("tls://dask.invalid:8786", "needs a CA certificate"),
        ("tcp://127.0.0.1@dask.invalid:8786", "not valid"),
        ("tcp://dask.invalid@127.0.0.1:8786", "not valid"),
        ("ws://127.0.0.1:8786", "not valid"),
        ("127.0.0.1:8786", "not valid"),
        ("tcp://127.0.0.1:port", "not valid"),
    ],
)
def test_insecure_or_malformed_address_is_rejected(address, cause):
    with pytest.raises(InvalidInputError, match=cause):
        SchedulerConfig(address)


def test_tls_files_must_be_valid_and_need_a_tls_address(tmp_path):
    empty_pem = tmp_path / "empty.pem"
    empty_pem.touch()
    with pytest.raises(InvalidInputError, match="cannot be used"):
        SchedulerConfig("tls://127.0.0.1:8786", empty_pem, empty_pem)
    with pytest.raises(InvalidInputError, match="tls://"):
        SchedulerConfig("tcp://127.0.0.1:8786", empty_pem, empty_pem)


def test_missing_dask_extra_gives_a_one_line_install_hint(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "fedledger_node.training.sharded.cluster", raising=False)
    with (
        pytest.raises(InvalidInputError, match=r"^[^\n]*needs Dask.*pip install.*\[dask\].$"),
        open_datasets(tmp_path, SchedulerConfig("tcp://127.0.0.1:1")),
    ):
        pass
