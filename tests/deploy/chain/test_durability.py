"""The embedded chain loses no acknowledged transaction, and records each statement exactly once."""

import errno
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import psutil
import pytest

from fedledger_deploy.chain.durable import DurableChain
from fedledger_deploy.storage.chain_directory import ChainDirectory
from fedledger_deploy.storage.chain_journal import ChainJournal
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import (
    ConflictError,
    IntegrityError,
    InvalidInputError,
    NewerFormatError,
    UnavailableError,
)
from fedledger_registry.ledger import client
from fedledger_registry.ledger.rpc import RpcProvider
from fedledger_registry.statements import kinds
from tests.support.chain import Chain, run_test_chain
from tests.support.ports import reserve_port
from tests.support.waiting import wait_until

STATEMENT = kinds.Answer(compute_sha256(b"response"))

# Snapshots are frequent, so that a kill often interrupts one.
CHAIN_SCRIPT = """
from fedledger.cli.main import main
from fedledger_deploy.chain import durable

durable.SNAPSHOT_INTERVAL_BLOCKS = 8
main()
"""


@contextmanager
def run_chain_process(directory, port):
    command = [sys.executable, "-c", CHAIN_SCRIPT, "chain", "--dir", directory, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            yield process, Chain(url, ChainDirectory(directory).read_token())
        finally:
            process.terminate()


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigkill_loses_no_acknowledged_statement_and_duplicates_none(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "DELIVERY_TIMEOUT", 600)
    transactions = {}
    block_hashes = {}
    stop = threading.Event()

    def submit_statements(member_id):
        for index in count():
            statement = kinds.Answer(compute_sha256(b"%d %d" % (member_id, index)))
            while statement not in transactions:
                if stop.is_set():
                    return
                try:  # With the long timeout, a client error means that nothing was signed.
                    transaction = transactions[statement] = banks.submit_as(member_id, statement)
                    receipt = rpc("eth_getTransactionReceipt", transaction)
                    block_hashes[transaction] = receipt["blockHash"]
                except UnavailableError:
                    stop.wait(0.05)

    with ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        stack.callback(stop.set)
        port = stack.enter_context(reserve_port())
        process, chain = stack.enter_context(run_chain_process(tmp_path, port))
        banks = chain.deploy_consortium(3)
        rpc = RpcProvider(chain.url, token=chain.token)
        stack.enter_context(banks.ledger)
        writers = [pool.submit(submit_statements, member_id) for member_id in (1, 2, 3)]
        for additional_count in (13, 6):
            target = len(transactions) + additional_count
            wait_until(lambda target=target: len(transactions) >= target, 300)
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.wait()
            assert children
            wait_until(lambda children=children: all(map(has_exited, children)), 120)
            process, _ = stack.enter_context(run_chain_process(tmp_path, port))
        stop.set()
        for writer in writers:
            writer.result()
        records = banks.create_client().sync().records
        assert len(records) == len(transactions)
        assert {record.statement: record.transaction for record in records} == transactions
        for transaction, block_hash in block_hashes.items():
            assert rpc("eth_getTransactionReceipt", transaction)["blockHash"] == block_hash
    assert process.returncode == 0


@pytest.mark.parametrize("lost_message", ["request", "response"])
def test_statement_is_recorded_once_if_a_message_is_lost(tmp_path, monkeypatch, lost_message):
    original_call = RpcProvider.__call__
    failures = [UnavailableError("The connection was reset.")]

    def fail_first_send(rpc, method, *params):
        if method.startswith("eth_send") and failures:
            if lost_message == "response":
                original_call(rpc, method, *params)
            raise failures.pop()
        return original_call(rpc, method, *params)

    with run_test_chain(tmp_path) as chain:
        banks = chain.deploy_consortium(1)
        monkeypatch.setattr(RpcProvider, "__call__", fail_first_send)
        transaction = banks.submit_as(1, STATEMENT)
        assert not failures
        assert [record.transaction for record in banks.create_client().sync().records] == [
            transaction
        ]


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    """The content of a journal with four blocks."""
    directory = tmp_path_factory.mktemp("chain")
    with run_test_chain(directory) as chain:
        banks = chain.deploy_consortium(1)
        for _ in range(3):
            banks.submit_as(1, STATEMENT)
    return ChainDirectory(directory).journal_path.read_bytes()


@pytest.mark.parametrize(("size", "expected_block_count"), [(-20, 4), (10, 1)])
def test_incomplete_last_line_is_discarded(journal, tmp_path, size, expected_block_count):
    ChainDirectory(tmp_path).journal_path.write_bytes(journal[:size])
    with run_test_chain(tmp_path) as chain:
        chain.deploy_consortium(1)
    with DurableChain(tmp_path) as restored:
        assert restored.block_number == expected_block_count


@pytest.mark.parametrize(
    ("mutate", "error_class", "message"),
    [
        (lambda lines: [*lines[:2], lines[2][:-9] + b"\n", *lines[3:]], IntegrityError, "corrupt"),
        (lambda lines: lines[:2] + lines[3:], IntegrityError, "Block 2 .* the same hash"),
        (lambda _: [b"fedledger chain journal 2\n"], NewerFormatError, "format version 2;"),
        (lambda _: [b"fedledger chain journal 10\n"], NewerFormatError, "format version 10;"),
        (lambda _: [b"another program's file\n"], InvalidInputError, "not a chain journal"),
    ],
    ids=["truncated line", "missing line", "version 2", "version 10", "foreign file"],
)
def test_unusable_journal_is_rejected_and_unchanged(
    journal, tmp_path, mutate, error_class, message
):
    journal_path = ChainDirectory(tmp_path).journal_path
    content = b"".join(mutate(journal.splitlines(keepends=True)))
    journal_path.write_bytes(content)
    with pytest.raises(error_class, match=message):
        DurableChain(tmp_path)
    assert journal_path.read_bytes() == content


def test_second_chain_on_same_directory_is_rejected(tmp_path):
    with DurableChain(tmp_path), pytest.raises(ConflictError, match="Another chain"):
        DurableChain(tmp_path)


def test_full_disk_acknowledges_nothing_and_stops_chain(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with run_test_chain(tmp_path) as chain:
        banks = chain.deploy_consortium(1)
        monkeypatch.setattr(client, "DELIVERY_TIMEOUT", 0)
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="No space left"):
            patch.setattr(ChainJournal, "append", raise_disk_full)
            banks.submit_as(1, STATEMENT)
        with pytest.raises(UnavailableError):
            banks.submit_as(1, STATEMENT)
    with run_test_chain(tmp_path, chain.server_config):
        assert not banks.ledger.sync().records
