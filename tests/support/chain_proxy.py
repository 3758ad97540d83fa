"""A JSON-RPC proxy in front of the embedded chain, which fails in a chosen way."""

from contextlib import closing, contextmanager

from fedledger_registry.ledger.protocol import EXECUTION_REVERTED
from fedledger_registry.ledger.rpc import RpcError, RpcProvider
from tests.support.rpc import running_rpc_server

_SEND_METHOD = "eth_sendRawTransactionSync"


class ChainProxy:
    """A handler for `running_rpc_server`.

    Attributes:
        fault: None forwards every call. "reverted" reports each transaction as reverted,
            "unconfirmed" withholds it and reports a server error, and "unreachable" closes every
            connection.
        withheld_transactions: The parameters of the withheld transactions.
    """

    def __init__(self, rpc):
        self._rpc = rpc
        self.fault = None
        self.withheld_transactions = []

    def __call__(self, method, params):
        if self.fault == "unreachable":
            raise ConnectionAbortedError
        if self.fault == "reverted" and method == _SEND_METHOD:
            return {"error": {"code": EXECUTION_REVERTED, "message": "execution reverted"}}
        if self.fault == "unconfirmed" and method == _SEND_METHOD:
            self.withheld_transactions.append(params)
            return {"error": {"code": -32603, "message": "upstream timeout"}}
        try:
            return {"result": self._rpc(method, *params)}
        except RpcError as error:
            return {"error": {"code": error.code, "message": error.message, "data": error.data}}

    @contextmanager
    def inject_fault(self, fault):
        self.fault = fault
        try:
            yield
        finally:
            self.fault = None

    def deliver_last_transaction(self):
        """Send the last withheld transaction to the chain."""
        self._rpc(_SEND_METHOD, *self.withheld_transactions.pop())


@contextmanager
def run_chain_proxy(url, token):
    """Yield a `ChainProxy`, with its own `url`, for the chain at `url`."""
    with (
        closing(RpcProvider(url, token=token)) as rpc,
        running_rpc_server(proxy := ChainProxy(rpc)) as proxy.url,
    ):
        yield proxy
