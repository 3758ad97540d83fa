"""A chain with a snapshot serves the same history as one that replays its whole journal."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from fedledger_deploy.chain import durable
from fedledger_deploy.chain.durable import DurableChain
from fedledger_deploy.storage.chain_directory import ChainDirectory
from fedledger_deploy.storage.chain_snapshot import ChainSnapshot
from fedledger_registry.errors import IntegrityError, NewerFormatError
from fedledger_registry.ledger.rpc import RpcProvider
from fedledger_registry.statements import kinds
from tests.support.chain import run_test_chain

BLOCK_COUNT = 11
SNAPSHOT_INTERVAL = 4


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(durable, "SNAPSHOT_INTERVAL_BLOCKS", SNAPSHOT_INTERVAL)


def read_history(call):
    """Return the results of every kind of read about past blocks, through the function `call`."""
    blocks = [call("eth_getBlockByNumber", hex(number), False) for number in range(BLOCK_COUNT + 1)]
    hashes = [hash_ for block in blocks for hash_ in block["transactions"]]
    receipts = [call("eth_getTransactionReceipt", hash_) for hash_ in hashes]
    log = receipts[2]["logs"][0]
    log_filters = [
        {"fromBlock": "0x0"},
        {"fromBlock": "0x3", "toBlock": "0x9", "address": [log["address"]]},
        {"fromBlock": "earliest", "topics": [None, [log["topics"][1]]]},
        {"blockHash": log["blockHash"]},
    ]
    return (
        blocks,
        [call("eth_getBlockByHash", block["hash"], True) for block in blocks],
        [call("eth_getTransactionByHash", hash_) for hash_ in hashes],
        receipts,
        [call("eth_getLogs", log_filter) for log_filter in log_filters],
    )


def read_history_through_gateway(files):
    with run_test_chain(files.root) as chain:
        return read_history(RpcProvider(chain.url, token=chain.token))


def execute_sql(path, sql):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(sql)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """The directory of a chain that has saved snapshots."""
    directory = tmp_path_factory.mktemp("chain")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(durable, "SNAPSHOT_INTERVAL_BLOCKS", SNAPSHOT_INTERVAL)
        with run_test_chain(directory) as chain:
            banks = chain.deploy_consortium(1)
            for number in range(1, BLOCK_COUNT):
                banks.submit_as(1, kinds.RegisterLocal("own", f"{number:064x}"))
    return directory


@pytest.fixture(scope="module")
def expected_history(template_directory, tmp_path_factory):
    """The history according to an Anvil process that never loaded a snapshot."""
    directory = tmp_path_factory.mktemp("journal-only")
    shutil.copy(ChainDirectory(template_directory).journal_path, directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(durable, "SNAPSHOT_INTERVAL_BLOCKS", 100)
        with DurableChain(directory) as chain:
            return read_history(chain.call)


@pytest.fixture
def files(template_directory, tmp_path):
    return ChainDirectory(shutil.copytree(template_directory, tmp_path / "chain"))


def test_start_replays_only_blocks_after_snapshot(expected_history, files, monkeypatch):
    replayed_blocks = []
    replay_block = DurableChain._replay_block

    def record_replay(chain, block):
        replayed_blocks.append(block)
        return replay_block(chain, block)

    monkeypatch.setattr(DurableChain, "_replay_block", record_replay)
    assert read_history_through_gateway(files) == expected_history
    assert len(replayed_blocks) == BLOCK_COUNT % SNAPSHOT_INTERVAL


def test_statement_count_triggers_snapshot(files, monkeypatch):
    monkeypatch.setattr(durable, "SNAPSHOT_INTERVAL_BLOCKS", 100)
    monkeypatch.setattr(durable, "SNAPSHOT_INTERVAL_STATEMENTS", 2)
    # The stored snapshot is of block 8, and each later block has one statement.
    with DurableChain(files.root) as chain:
        assert (chain.snapshot_block_number, chain.block_number) == (10, 11)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda path: path.write_bytes(b"no database" * 100),
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: execute_sql(path, "UPDATE summary SET content = substr(content, 1, 99)"),
        lambda path: execute_sql(path, "UPDATE blocks SET receipt = x'00' WHERE number = 3"),
    ],
    ids=["overwritten", "truncated", "state", "receipt"],
)
def test_corrupt_snapshot_is_rebuilt_from_journal(expected_history, files, corrupt):
    corrupt(files.snapshot_path)
    assert read_history_through_gateway(files) == expected_history


def test_full_disk_during_snapshot_loses_nothing(expected_history, files, monkeypatch, caplog):
    open_snapshot = ChainSnapshot.__init__

    def open_on_full_disk(snapshot, path):
        open_snapshot(snapshot, path)
        # SQLite raises this limit to the current page count, so the file cannot grow.
        snapshot._database.execute("PRAGMA max_page_count = 1")

    files.snapshot_path.unlink()
    monkeypatch.setattr(ChainSnapshot, "__init__", open_on_full_disk)
    assert read_history_through_gateway(files) == expected_history
    assert "is full" in caplog.text


def test_snapshot_with_newer_format_is_rejected(files):
    execute_sql(files.snapshot_path, "PRAGMA user_version = 2")
    with pytest.raises(NewerFormatError, match="format version 2"):
        DurableChain(files.root)


@pytest.mark.parametrize(
    "mutate",
    [lambda lines: lines[:5], lambda lines: [*lines[:2], lines[2][::-1], *lines[3:]]],
    ids=["older", "corrupt"],
)
def test_journal_that_does_not_match_snapshot_is_rejected(files, mutate):
    lines = files.journal_path.read_bytes().splitlines(keepends=True)
    files.journal_path.write_bytes(b"".join(mutate(lines)))
    with pytest.raises(IntegrityError, match="lacks blocks that the snapshot"):
        DurableChain(files.root)
