"""Chains other than the embedded one: Ganache, `hardhat node`, and Anvil emulating Besu.

A fixture with `params=NETWORKS` runs a test on each, and `run_network` starts one by name.
"""

import os
import re
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from functools import partial

import pytest
import rlp

from fedledger_deploy.chain.anvil import Anvil
from fedledger_registry.http.client import HttpClient
from fedledger_registry.identity import KeySigner
from fedledger_registry.ledger.rpc import RpcProvider
from fedledger_registry.statements.values import keccak
from tests.support.chain import Chain, run_test_chain
from tests.support.paths import PROJECT_ROOT
from tests.support.rpc import running_rpc_server
from tests.support.waiting import wait_until

EXTERNAL_NETWORKS = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("ganache", "hardhat", "besu")
]
NETWORKS = ["embedded", *EXTERNAL_NETWORKS]

_EIP_1559_TYPE = 2
_GANACHE_SCRIPT = """
const server = require("ganache").server({
  logging: { quiet: true }, wallet: { totalAccounts: 0 }, database: { dbPath: process.argv[1] },
  chain: { hardfork: "shanghai" },
});
server.listen(0, "127.0.0.1").then(() => console.log(`http://127.0.0.1:${server.address().port}/`));
"""


class BesuEmulator:
    """A JSON-RPC handler that emulates Besu on Anvil. Sending a transaction mines no block.

    Attributes:
        tamper: Transforms the result of each `eth_getLogs` call.
        range_error_count: The number of `eth_getLogs` calls rejected for their block range.
        min_gas_price: The gas price below which a transaction is rejected.
        mines_periodically: Whether the background thread mines blocks.
    """

    def __init__(self, anvil, max_block_range=100):
        self._anvil = anvil
        self._lock = threading.Lock()
        self._max_block_range = max_block_range
        self.tamper = lambda logs: logs
        self.range_error_count = 0
        self.min_gas_price = 0
        self.mines_periodically = True
        self.mine()

    def send_request(self, method, *params):
        """Return Anvil's unmodified response."""
        with self._lock:
            return self._anvil.send_request(method, *params)

    def mine(self):
        self.send_request("evm_mine", int(time.time()))

    def count_pending_senders(self):
        """Return the number of accounts that have a transaction for the next block."""
        return len(self.send_request("txpool_content")["result"]["pending"])

    def __call__(self, method, params):
        if method == "web3_clientVersion":
            return {"result": "besu"}
        if method == "eth_sendRawTransactionSync" or not method.startswith(("eth_", "net_")):
            return _build_error(-32601, "Method not found")
        if method == "eth_gasPrice":
            return {"result": hex(self.min_gas_price)}
        if method == "eth_sendRawTransaction":
            raw = bytes.fromhex(params[0][2:])
            if _get_max_gas_price(raw) < self.min_gas_price:
                return _build_error(-32009, "Gas price below configured minimum gas price")
            if self.send_request("eth_getTransactionByHash", "0x" + keccak(raw).hex())["result"]:
                return _build_error(-32000, "Known transaction")
        if method == "eth_getLogs":
            first, last = (int(params[0][key], 16) for key in ("fromBlock", "toBlock"))
            if last - first >= self._max_block_range:
                self.range_error_count += 1
                return _build_error(-32005, "Requested range exceeds maximum RPC range limit")
        response = self.send_request(method, *params)
        if response.get("error", {}).get("code") == 3:
            return _build_error(-32000, "Execution reverted", data=response["error"].get("data"))
        if method == "eth_getLogs":
            response["result"] = self.tamper(response["result"])
        if method.startswith("eth_getBlockBy") and response.get("result"):
            response["result"]["extraData"] = "0x" + "ab" * 330  # QBFT's validators and seals
        return response


def _get_max_gas_price(raw_transaction):
    """Return an EIP-1559 transaction's `maxFeePerGas`, or a legacy one's `gasPrice`."""
    if raw_transaction[0] == _EIP_1559_TYPE:
        return int.from_bytes(rlp.decode(raw_transaction[1:])[3])
    return int.from_bytes(rlp.decode(raw_transaction)[1])


def _build_error(code, message, **details):
    return {"error": {"code": code, "message": message, **details}}


@contextmanager
def run_besu_emulator(block_seconds=0.05, **options):
    """Yield a `BesuEmulator` with a `url`. If `block_seconds` is None, the caller mines."""
    with (
        closing(Anvil()) as anvil,
        running_rpc_server(besu := BesuEmulator(anvil, **options)) as besu.url,
    ):
        stop = threading.Event()

        def mine():
            while not stop.wait(block_seconds):
                if besu.mines_periodically:
                    besu.mine()

        miner = threading.Thread(target=mine)
        miner.start()
        try:
            yield besu
        finally:
            stop.set()
            miner.join()


class ManuallyMinedChain:
    """Ganache or Hardhat with Anvil's manual mining: one block per call, at a given timestamp."""

    def __init__(self, name, chain):
        self.payer = chain.payer
        self._http = HttpClient(chain.url, timeout=600)  # Ganache mines large blocks slowly.
        self._timestamp = None
        self.send_request(*{"ganache": ["miner_stop"], "hardhat": ["evm_setAutomine", False]}[name])

    def send_request(self, method, *params):
        if method == "eth_call" and params[2:]:  # Neither chain can override a timestamp.
            if (timestamp := int(params[3]["time"], 16)) != self._timestamp:
                self.send_request("evm_mine", timestamp)
            params = params[:2]
        if method == "evm_mine":
            (self._timestamp,) = params
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self._http.request_json("POST", "", call)


@contextmanager
def run_network(name, directory):
    """Yield the network `name` as a `Chain` that mines automatically."""
    if name == "embedded":
        with run_test_chain(directory) as chain:
            yield chain
    elif name == "besu":
        with run_besu_emulator() as besu:
            yield Chain(besu.url, None)
    else:
        with _run_nodejs_network(name, directory) as url:
            yield (
                Chain(url, None, partial(_create_funded_signer, url))
                if name == "ganache"
                else Chain(url, None)
            )


def _create_funded_signer(url):
    """Return a funded signer, since Ganache's base fee cannot be disabled."""
    payer = KeySigner()
    with closing(RpcProvider(url)) as rpc:
        rpc("evm_setAccountBalance", payer.address, hex(10**24))
    return payer


def _find_url(process, log):
    assert process.poll() is None, log.read_text()
    return re.search(r"(http://127\.0\.0\.1:\d+)/", log.read_text())


@contextmanager
def _run_nodejs_network(name, directory):
    if not (PROJECT_ROOT / "node_modules" / name).is_dir():
        pytest.skip(f"{name} is not installed: run `npm ci --ignore-scripts`")
    directory.mkdir(parents=True, exist_ok=True)
    log = directory / "log"
    arguments = {
        "ganache": ["-e", _GANACHE_SCRIPT, directory / "database"],
        "hardhat": ["node_modules/.bin/hardhat", "node", "--hostname", "127.0.0.1", "--port", "0"],
    }
    environment = os.environ | {"CI": "true"}  # Hardhat then sends no telemetry. Ganache has none.
    with (
        log.open("wb") as output,
        subprocess.Popen(
            ["node", *arguments[name]],
            cwd=PROJECT_ROOT,
            env=environment,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        try:
            yield wait_until(partial(_find_url, process, log), 180)[1]
        finally:
            process.kill()
