"""Tests against mock RPC servers that send errors or unexpected responses."""

from contextlib import closing, contextmanager

import pytest
from eth_abi import encode

from fedledger_registry.errors import IntegrityError, UnavailableError
from fedledger_registry.identity import KeySigner
from fedledger_registry.ledger.abi import decode_revert_error
from fedledger_registry.ledger.connection import ChainConnection
from fedledger_registry.ledger.external_signer import ExternalSigner
from fedledger_registry.ledger.protocol import GATEWAY_CLIENT_VERSION
from fedledger_registry.ledger.rpc import RpcError, RpcProvider
from fedledger_registry.statements import kinds
from fedledger_registry.statements.signed import Domain, UnsignedStatement
from fedledger_registry.statements.values import keccak
from tests.support.rpc import running_rpc_server

CONTRACT = "0x" + "11" * 20
HEAD = "22" * 32
ERROR = {"error": {"code": -32000, "message": "mock failure"}}
SYNCING = {"error": {"code": -32002, "message": "Transaction pool not enabled"}}


@contextmanager
def mock_connection(**results):
    """Yield a connection to a server that has `results` by method, and fails any other method.

    A list gives its items in turn. A function maps the parameters to the whole response.
    """
    results = {"eth_chainId": "0x1", "eth_call": "0x" + HEAD} | results

    def handle_request(method, params):
        if method not in results:
            return ERROR
        result = results[method]
        if callable(result):
            return result(*params)
        return {"result": result.pop(0) if isinstance(result, list) else result}

    with running_rpc_server(handle_request) as url, closing(RpcProvider(url)) as rpc:
        yield ChainConnection(rpc)


class MockLogs:
    """An `eth_getLogs` that records each range's size, and fails those above `max_range`."""

    def __init__(self, max_range, error=ERROR):
        self.max_range = max_range
        self.error = error
        self.range_sizes = []

    def __call__(self, log_filter):
        size = int(log_filter["toBlock"], 16) - int(log_filter["fromBlock"], 16) + 1
        self.range_sizes.append(size)
        return self.error if size > self.max_range else {"result": []}


def sign_externally(url, address):
    unsigned = UnsignedStatement(Domain(HEAD, 1, CONTRACT), kinds.Leave(), address, 1, 1, HEAD)
    return ExternalSigner(url, address).sign(unsigned)


def test_response_without_result_or_error_is_rejected():
    with (
        running_rpc_server(lambda *_: {}) as url,
        closing(RpcProvider(url)) as rpc,
        pytest.raises(UnavailableError, match="did not send a JSON-RPC response"),
    ):
        rpc("eth_chainId")


def test_offchain_lookup_is_not_followed():
    lookups = []
    with running_rpc_server(lambda *request: lookups.append(request)) as lookup_url:
        types = ["address", "string[]", "bytes", "bytes4", "bytes"]
        selector = keccak(f"OffchainLookup({','.join(types)})".encode())[:4]
        data = selector + encode(types, [CONTRACT, [lookup_url], b"", bytes(4), b""])
        error = {"code": 3, "message": "execution reverted", "data": "0x" + data.hex()}
        with (
            mock_connection(eth_call=lambda *_: {"error": error}) as connection,
            pytest.raises(RpcError, match="execution reverted"),
        ):
            connection.call(CONTRACT, b"")
    assert not lookups


def test_client_has_no_middleware_and_so_resolves_no_ens_names():
    with mock_connection() as connection:
        assert not connection.web3.middleware_onion.as_tuple_of_middleware()


def test_fetch_with_a_timeout_polls_again_for_a_new_block():
    with mock_connection(eth_blockNumber=["0x5", "0x6"]) as connection:
        assert connection.fetch_logs(CONTRACT, 5, HEAD, timeout=1e-6).last_block == 6


def test_contract_without_code_has_no_head():
    results = {"eth_call": "0x", "eth_getCode": "0x", "eth_getLogs": MockLogs(1)}
    with mock_connection(eth_blockNumber="0x1", **results) as connection:
        assert connection.fetch_logs(CONTRACT, 0, HEAD).head is None


def test_log_outage_is_reported_and_does_not_narrow_later_ranges():
    logs = MockLogs(max_range=0)
    with mock_connection(eth_blockNumber="0x8", eth_getLogs=logs) as connection:
        with pytest.raises(RpcError, match="rejected eth_getLogs: mock failure"):
            connection.fetch_logs(CONTRACT, 0, "")
        logs.max_range = 8
        connection.fetch_logs(CONTRACT, 0, "")
    assert logs.range_sizes == [8, 4, 2, 1, 8]


def test_log_range_widens_again_after_the_server_recovers():
    logs = MockLogs(max_range=1)
    with mock_connection(eth_blockNumber=hex(2000), eth_getLogs=logs) as connection:
        connection.fetch_logs(CONTRACT, 1998, "")
        logs.max_range = 2000
        logs.range_sizes.clear()
        connection.fetch_logs(CONTRACT, 0, "")
    assert logs.range_sizes[0] == 1
    assert sum(logs.range_sizes) == 2000
    assert len(logs.range_sizes) < 50


def test_syncing_server_does_not_narrow_the_log_range():
    logs = MockLogs(max_range=0, error=SYNCING)
    with (
        mock_connection(eth_blockNumber="0x8", eth_getLogs=logs) as connection,
        pytest.raises(RpcError, match="pool not enabled"),
    ):
        connection.fetch_logs(CONTRACT, 0, "")
    assert logs.range_sizes == [8]


@pytest.mark.parametrize("client_version", [GATEWAY_CLIENT_VERSION, "another"])
def test_rejection_unrelated_to_fees_keeps_its_cause_on_a_chain_with_a_gas_price(client_version):
    with (
        mock_connection(web3_clientVersion=client_version, eth_gasPrice="0x10") as connection,
        pytest.raises(RpcError, match=r"rejected eth_sendRawTransaction\w*: mock failure\.$"),
    ):
        connection.transact(CONTRACT, b"", 21_000)


def test_failed_gas_estimate_keeps_its_cause():
    with (
        mock_connection() as connection,
        pytest.raises(RpcError, match="rejected eth_estimateGas: mock failure"),
    ):
        connection.transact(CONTRACT, b"")


def test_transaction_accepted_despite_an_error_returns_its_receipt():
    receipt = {"status": "0x1", "logs": []}
    results = {"eth_getTransactionByHash": {"nonce": "0x0"}, "eth_getTransactionReceipt": receipt}
    with mock_connection(**results) as connection:
        assert connection.transact(CONTRACT, b"", 21_000) == receipt


@pytest.mark.parametrize("key", ["data", "result"])
def test_revert_data_nested_in_an_object_is_decoded(key):
    data = "0x" + keccak(b"Expired()")[:4].hex()
    assert "has expired" in decode_revert_error({key: data}).cause


@pytest.mark.parametrize("result", [None, "0x1234", "0x" + "zz" * 65])
def test_signer_response_that_is_not_a_signature_is_rejected(result):
    address = KeySigner().address
    with (
        running_rpc_server(lambda *_: {"result": result}) as url,
        pytest.raises(IntegrityError, match=f"not a signature of this statement by {address}"),
    ):
        sign_externally(url, address)


@pytest.mark.parametrize("status", [200, 400])
def test_signer_error_keeps_its_reason(status):
    with (
        running_rpc_server(lambda *_: ERROR, status) as url,
        pytest.raises(RpcError, match="signer rejected eth_signTypedData: mock failure"),
    ):
        sign_externally(url, KeySigner().address)
