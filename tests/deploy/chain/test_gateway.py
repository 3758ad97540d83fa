"""The gateway's authentication, admission rules and limits, and its use by a stock web3 client."""

import socket
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from fedledger_deploy.chain import durable, gateway, history
from fedledger_deploy.chain.anvil import Anvil
from fedledger_deploy.chain.durable import DurableChain
from fedledger_deploy.storage.chain_directory import ChainDirectory
from fedledger_registry.errors import (
    InvalidInputError,
    RateLimitError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
)
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.settings import ClientConfig
from fedledger_registry.identity import KeySigner
from fedledger_registry.ledger import abi
from fedledger_registry.ledger.rpc import RpcError, RpcProvider
from fedledger_registry.statements import kinds
from fedledger_registry.statements.signed import UnsignedStatement
from tests.support.certificates import make_certificates
from tests.support.chain import run_test_chain
from tests.support.ethereum import Account, HTTPProvider, Web3


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    with run_test_chain(tmp_path_factory.mktemp("chain")) as chain:
        yield chain


def build_calldata(banks, signer, statement):
    state = banks.ledger.sync()
    nonce = state.get_next_nonce(signer.address)
    expires = banks.ledger.get_time() + 600
    envelope = UnsignedStatement(
        state.domain, statement, signer.address, nonce, expires, state.head
    )
    return abi.encode_submit_call([abi.to_contract_struct(signer.sign(envelope))])


def connect_web3(chain):
    headers = {"authorization": f"Bearer {chain.token}", "content-type": "application/json"}
    return Web3(HTTPProvider(chain.url, {"headers": headers, "timeout": 120}))


@pytest.mark.parametrize("token", [None, "wrong"])
def test_read_without_valid_token_is_rejected(chain, token):
    with pytest.raises(UnauthenticatedError):
        RpcProvider(chain.url, token=token)("eth_blockNumber")


def test_only_reads_and_signed_transactions_are_accepted(chain):
    methods = ["anvil_reset", "anvil_setCode", "evm_mine", "eth_sendTransaction", "debug_x", [], 1]
    calls = [{"id": 1, "method": method, "params": []} for method in methods]
    responses = HttpClient(chain.url, token=chain.token).request_json("POST", "", [*calls, 7, None])
    assert [response["error"]["code"] for response in responses] == [-32601] * (len(methods) + 2)


def test_malformed_requests_are_rejected_without_stopping_chain(chain):
    http = HttpClient(chain.url, token=chain.token)
    rpc = RpcProvider(chain.url, token=chain.token)
    with pytest.raises(InvalidInputError):
        http.request("POST", "", b"{")
    for body in (b"[" * 100_000, b"[" + b"1," * 100 + b"1]"):
        with pytest.raises(TooLargeError):
            http.request("POST", "", body)
    nested = []
    for _ in range(50):
        nested = [nested]
    for method, *params in (
        ("eth_sendRawTransaction", "0x1234"),
        ("eth_sendRawTransaction", "0x12\n34"),
        ("eth_call", 1, 2, 3),
        ("eth_call", float("nan")),
        ("eth_call", "\ud800"),
        ("eth_call", '}"]{\\'),
        ("eth_call", nested),
        ("eth_estimateGas", {"to": 1}),
        ("eth_getLogs", {"topics": 1}),
        ("eth_getLogs", {"fromBlock": []}),
        ("eth_getLogs", {"blockHash": "0x" + "ab" * 32}),
        ("eth_getBlockByNumber", "-0x1", False),
        ("fedledger_follow", None, "x", 0),
    ):
        with pytest.raises(RpcError):
            rpc(method, *params)
    assert rpc("eth_chainId") == hex(31337)


def test_transaction_that_records_no_statement_is_not_journaled(tmp_path):
    journal_path = ChainDirectory(tmp_path).journal_path
    account = Account.create()

    def send_transaction(**fields):
        defaults = {"nonce": 0, "gas": 1_000_000, "gasPrice": 0, "chainId": 31337}
        signed = account.sign_transaction(defaults | fields)
        return rpc("eth_sendRawTransaction", signed.raw_transaction.to_0x_hex())

    with run_test_chain(tmp_path, max_ledgers=1) as chain:
        rpc = RpcProvider(chain.url, token=chain.token)
        banks = chain.deploy_consortium(1)
        journal = journal_path.read_bytes()
        contract = Web3.to_checksum_address(banks.consortium.contract)
        statement = kinds.Answer("ab" * 32)
        valid_calldata = build_calldata(banks, banks.members[0].signer, statement)
        for message, fields in (
            ("only statements", {"to": account.address, "data": valid_calldata}),
            ("only statements", {"to": contract, "data": Web3.keccak(text="head()")[:4]}),
            ("--ledgers 2", {"data": b"\0" * 1000}),
            ("revert", {"to": contract, "data": build_calldata(banks, KeySigner(), statement)}),
            ("(?i)gas", {"to": contract, "data": valid_calldata, "gas": 30_000}),
            ("nonce", {"to": contract, "data": valid_calldata, "nonce": 1}),
        ):
            with pytest.raises(RpcError, match=message):
                send_transaction(**fields)
        assert journal_path.read_bytes() == journal
        send_transaction(to=contract, data=valid_calldata)
        latest_block = rpc("eth_getBlockByNumber", "latest", False)
    assert (latest_block["number"], len(latest_block["transactions"])) == ("0x2", 1)
    with DurableChain(tmp_path) as restored:
        assert restored.call("eth_getBlockByNumber", "latest", False) == latest_block


def test_rate_limit_counts_each_call_in_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "CALLS_A_MINUTE", 5)
    with run_test_chain(tmp_path) as chain:
        http = HttpClient(chain.url, token=chain.token)
        with pytest.raises(RateLimitError, match="5 calls"):
            http.request_json("POST", "", [{"method": "eth_chainId"}] * 6)


def test_oversized_responses_are_rejected(chain, monkeypatch):
    banks = chain.deploy_consortium(1)
    rpc = RpcProvider(chain.url, token=chain.token)
    banks.create_agreement()
    monkeypatch.setattr(history, "MAX_LOG_BYTES", 100)
    with pytest.raises(RpcError, match="limit of 100 bytes"):
        rpc("eth_getLogs", {"fromBlock": "earliest"})
    assert banks.create_client().sync().head == banks.ledger.state.head
    monkeypatch.setattr(history, "MAX_LOG_BLOCKS", 2)
    with pytest.raises(RpcError, match="limit of 2 blocks"):
        rpc("eth_getLogs", {"fromBlock": "earliest"})
    monkeypatch.setattr(gateway, "MAX_BATCH_ANSWER_BYTES", 10)
    with pytest.raises(TooLargeError, match="exceed 10 bytes"):
        HttpClient(chain.url, token=chain.token).request_json(
            "POST", "", [{"method": "eth_chainId"}] * 2
        )


def test_web3_reads_ledger_through_shipped_abi(chain):
    banks = chain.deploy_consortium(3)
    banks.create_agreement()
    web3 = connect_web3(chain)
    contract = web3.eth.contract(Web3.to_checksum_address(banks.consortium.contract), abi=abi.ABI)
    assert contract.functions.head().call().hex() == banks.ledger.state.head
    events = contract.events.Recorded.get_logs(from_block=0)
    assert [event.args.head.hex() for event in events] == banks.ledger.state.heads[1:]


def test_web3_defaults_submit_eip_1559_transaction_that_replays(tmp_path):
    account = Account.create()
    with run_test_chain(tmp_path) as chain:
        banks = chain.deploy_consortium(1)
        web3 = connect_web3(chain)
        contract = web3.eth.contract(
            Web3.to_checksum_address(banks.consortium.contract), abi=abi.ABI
        )
        statement = kinds.Answer("ab" * 32)
        calldata = build_calldata(banks, banks.members[0].signer, statement)
        function, arguments = contract.decode_function_input(calldata)
        transaction = function(**arguments).build_transaction(
            {"from": account.address, "nonce": web3.eth.get_transaction_count(account.address)}
        )
        raw_transaction = account.sign_transaction(transaction).raw_transaction
        transaction_hash = web3.eth.send_raw_transaction(raw_transaction)
        receipt = web3.eth.wait_for_transaction_receipt(transaction_hash)
        assert (receipt.type, receipt.status) == (2, 1)
        assert web3.eth.get_transaction_count(account.address, "pending") == 1
        assert set(web3.eth.fee_history(2, "latest", [50]).baseFeePerGas) == {0}
        assert [record.statement for record in banks.ledger.sync().records] == [statement]
    with DurableChain(tmp_path) as restored:
        assert restored.get_receipt(2)["blockHash"] == receipt.blockHash.to_0x_hex()


def test_gas_estimate_uses_current_time_on_idle_chain(tmp_path, monkeypatch):
    with run_test_chain(tmp_path) as chain:
        with monkeypatch.context() as patch:
            patch.setattr(durable, "time", SimpleNamespace(time=lambda: time.time() - 3600))
            banks = chain.deploy_consortium(1)
        # The contract rejects a seal whose date is more than a minute after the block timestamp.
        seal = kinds.Seal(banks.ledger.sync().head, banks.ledger.get_time(), "ab" * 32)
        calldata = build_calldata(banks, banks.members[0].signer, seal)
        call = {"to": banks.consortium.contract, "data": "0x" + calldata.hex()}
        rpc = RpcProvider(chain.url, token=chain.token)
        with pytest.raises(RpcError, match="revert"):
            rpc("eth_call", call, "latest")
        assert int(rpc("eth_estimateGas", call), 16) > 21_000


def test_tls_requires_client_certificate(tmp_path):
    certificates = make_certificates(tmp_path / "tls")
    with run_test_chain(tmp_path / "chain", certificates.get_server_config()) as chain:
        assert (
            chain.deploy_consortium(
                1, client_config=certificates.get_client_config()
            ).create_agreement()
            == 1
        )
        with pytest.raises(UnavailableError):
            chain.deploy_consortium(1, client_config=ClientConfig(certificates.ca))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can bind an unreachable address")
def test_anvil_is_unreachable_for_other_local_users():
    anvil = Anvil()
    try:
        assert anvil._directory.stat().st_mode & 0o077 == 0
        (listener,) = psutil.Process(anvil._process.pid).net_connections("tcp")
        with pytest.raises(OSError, match="unreachable"):
            socket.create_connection(listener.laddr, timeout=2)
    finally:
        anvil.close()
    assert not anvil._directory.exists()
