"""Tests against an Anvil that imitates Besu, charges fees, or sends false data."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedledger.cli.main import app
from fedledger_deploy.contracts.deployment import deploy
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import IntegrityError, InvalidInputError, UnavailableError
from fedledger_registry.identity import Identity, KeySigner
from fedledger_registry.ledger import connection
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.ledger.rpc import RpcError, RpcProvider
from fedledger_registry.statements import kinds
from tests.support.chain import Chain
from tests.support.ethereum import Account
from tests.support.networks import run_besu_emulator, run_network
from tests.support.rpc import running_rpc_server
from tests.support.waiting import wait_until

DIGEST = compute_sha256(b"model")
GWEI = 10**9


@pytest.fixture
def network():
    with run_besu_emulator(block_seconds=0.02, max_block_range=4) as besu:
        yield besu


class InstantChain:
    """Anvil's own RPC, which mines each transaction at once unless `is_mining` is false.

    Every block has the base fee `base_fee`. `errors` maps a method to the errors of its next calls.
    """

    def __init__(self, besu):
        self.besu = besu
        self.base_fee = 0
        self.is_mining = True
        self.errors = {}
        self.sent_transactions = []

    def set_base_fee(self, base_fee):
        self.base_fee = base_fee
        self.besu.send_request("anvil_setNextBlockBaseFeePerGas", hex(base_fee))

    def mine(self):
        self.besu.mine()
        self.set_base_fee(self.base_fee)

    def create_payer(self):
        payer = KeySigner()
        self.besu.send_request("anvil_setBalance", payer.address, hex(10**20))
        return payer

    def __call__(self, method, params):
        if self.errors.get(method):
            return {"error": self.errors[method].pop()}
        response = self.besu.send_request(method, *params)
        if method == "eth_sendRawTransaction" and "result" in response:
            sent = self.besu.send_request("eth_getTransactionByHash", response["result"])["result"]
            self.sent_transactions.append(sent)
            if self.is_mining:
                self.mine()
        return response


@contextmanager
def run_instant_chain():
    with (
        run_besu_emulator(block_seconds=None) as besu,
        running_rpc_server(chain := InstantChain(besu)) as chain.url,
    ):
        yield chain


@pytest.fixture
def instant_chain():
    with run_instant_chain() as chain:
        yield chain


def test_blocks_with_long_extra_data_are_accepted(network):
    with closing(RpcProvider(network.url)) as rpc:
        block = rpc("eth_getBlockByNumber", "latest", False)
    assert len(bytes.fromhex(block["extraData"][2:])) > 32
    banks = Chain(network.url, None).deploy_consortium(3)
    assert banks.publish(banks.create_agreement(), DIGEST).number == 1


def test_dropped_transaction_is_resent_and_recorded_once(monkeypatch):
    monkeypatch.setattr(connection, "_RESEND_INTERVAL", 0.05)
    with run_besu_emulator(block_seconds=None) as besu, ThreadPoolExecutor(1) as pool:

        def mine_and_check(future):
            besu.mine()
            return future.done()

        deployment = pool.submit(Chain(besu.url, None).deploy_consortium, 1)
        wait_until(lambda: mine_and_check(deployment))
        banks = deployment.result()
        submission = pool.submit(banks.submit_as, 1, kinds.Answer(DIGEST))
        wait_until(besu.count_pending_senders)
        besu.send_request("anvil_dropAllTransactions")
        wait_until(lambda: mine_and_check(submission))
        records = banks.ledger.sync().records
        assert [record.transaction for record in records] == [submission.result()]


def test_log_paging_neither_loses_nor_repeats_statements(network):
    banks = Chain(network.url, None).deploy_consortium(3)
    banks.publish(banks.create_agreement(), DIGEST)
    with Ledger(banks.consortium) as second_client:
        state = second_client.sync()
    assert network.range_error_count
    assert len(state.records) == 11
    assert state.records == banks.ledger.state.records


@pytest.mark.parametrize(
    "tamper",
    [
        lambda logs: logs[1:],
        lambda logs: logs[:-1],
        lambda logs: logs[::-1],
        lambda logs: [log | {"data": log["data"].replace(DIGEST, "ab" * 32)} for log in logs],
        lambda logs: [log | {"data": log["data"][:200]} for log in logs],
    ],
    ids=["first omitted", "last omitted", "reordered", "forged", "truncated"],
)
def test_tampered_logs_are_detected(network, tamper):
    banks = Chain(network.url, None).deploy_consortium(1)
    banks.submit_as(1, kinds.RegisterLocal("a", DIGEST), kinds.RegisterLocal("b", DIGEST))
    network.tamper = tamper
    with Ledger(banks.consortium) as ledger:
        with pytest.raises(IntegrityError):
            ledger.sync()
        assert not ledger.state.records


def test_besu_minimum_gas_price_asks_for_a_payer(network):
    network.min_gas_price = GWEI
    with pytest.raises(InvalidInputError, match=r"minimum gas price.*funded account"):
        Chain(network.url, None).deploy_consortium(1)


def test_besu_accepts_eip_1559_transactions_from_its_minimum_gas_price(network):
    network.min_gas_price = 5 * GWEI  # Above the priority fee that Anvil suggests.
    payer = KeySigner()
    network.send_request("anvil_setBalance", payer.address, hex(10**20))
    banks = Chain(network.url, None, lambda: payer).deploy_consortium(1)
    transaction_hash = banks.submit_as(1, kinds.Answer(DIGEST))
    receipt = network.send_request("eth_getTransactionReceipt", transaction_hash)["result"]
    assert (receipt["type"], receipt["from"], receipt["status"]) == ("0x2", payer.address, "0x1")
    assert int(receipt["effectiveGasPrice"], 16) >= network.min_gas_price

    fields = {"chainId": banks.consortium.chain_id, "nonce": 2, "gas": 100_000}
    fees = dict.fromkeys(("maxFeePerGas", "maxPriorityFeePerGas"), network.min_gas_price - 1)
    response = network(
        "eth_sendRawTransaction", ["0x" + payer.sign_transaction(fields | fees).hex()]
    )
    assert "minimum gas price" in response["error"]["message"]


def test_chain_with_a_base_fee_needs_a_funded_payer(instant_chain):
    instant_chain.set_base_fee(GWEI)
    member = Identity()
    arguments = instant_chain.url, [member.to_public("bank")], "https://hub.example", member.address
    with pytest.raises(InvalidInputError, match="funded account"):
        deploy(*arguments)
    with pytest.raises(RpcError, match=r"(?i)insufficient funds"):
        deploy(*arguments, payer=KeySigner())
    payer = instant_chain.create_payer()
    with Ledger(deploy(*arguments, payer=payer), payer=payer) as ledger:
        ledger.submit(member.signer, kinds.Answer(DIGEST))
    assert [sent["type"] for sent in instant_chain.sent_transactions] == ["0x2", "0x2"]
    assert int(instant_chain("eth_getBalance", [payer.address, "latest"])["result"], 16) < 10**20


def test_deploy_command_pays_from_a_v3_keystore(instant_chain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    instant_chain.set_base_fee(GWEI)
    payer = instant_chain.create_payer()
    (tmp_path / "payer").write_text(json.dumps(Account.encrypt(payer.secret, "pw", iterations=16)))
    (tmp_path / "password").write_text("pw\n")
    (tmp_path / "card").write_text(Identity().to_public("bank").model_dump_json())
    CliRunner().invoke(
        app,
        f"deploy card --hub-card card --rpc {instant_chain.url} --hub-url https://hub.example "
        "--payer-key-file payer --payer-password-file password",
        catch_exceptions=False,
    )
    assert Consortium.load(tmp_path / "consortium.json").founders[0].name == "bank"
    assert [sent["from"] for sent in instant_chain.sent_transactions] == [payer.address]


def test_transaction_is_replaced_when_the_base_fee_rises(instant_chain, monkeypatch):
    monkeypatch.setattr(connection, "_RESEND_INTERVAL", 0.05)
    instant_chain.set_base_fee(GWEI)
    banks = Chain(instant_chain.url, None, instant_chain.create_payer).deploy_consortium(1)
    instant_chain.is_mining = False
    instant_chain.sent_transactions.clear()
    with ThreadPoolExecutor(1) as pool:
        submission = pool.submit(banks.submit_as, 1, kinds.Answer(DIGEST))
        wait_until(lambda: instant_chain.sent_transactions)
        instant_chain.is_mining = True
        instant_chain.set_base_fee(100 * GWEI)
        transaction_hash = submission.result()
    original, *_, replacement = instant_chain.sent_transactions
    assert original["nonce"] == replacement["nonce"]
    assert int(original["maxFeePerGas"], 16) < 100 * GWEI <= int(replacement["maxFeePerGas"], 16)
    assert transaction_hash == replacement["hash"]
    assert len(banks.ledger.sync().records) == 1


def test_fees_do_not_escalate_on_a_stalled_chain(instant_chain, monkeypatch):
    monkeypatch.setattr(connection, "_RESEND_INTERVAL", 0)
    monkeypatch.setattr(connection, "_RECEIPT_TIMEOUT", 0)
    instant_chain.set_base_fee(GWEI)
    instant_chain.is_mining = False
    with pytest.raises(UnavailableError, match="has not mined"):
        Chain(instant_chain.url, None, instant_chain.create_payer).deploy_consortium(1)
    assert len({sent["hash"] for sent in instant_chain.sent_transactions}) == 1


def test_syncing_server_is_retried(instant_chain):
    syncing_error = {"code": -32002, "message": "Transaction pool not enabled"}
    errors = instant_chain.errors["eth_sendRawTransaction"] = [syncing_error]
    banks = Chain(instant_chain.url, None).deploy_consortium(1)
    assert not errors
    errors.append(syncing_error)
    banks.submit_as(1, kinds.Answer(DIGEST))
    assert not errors
    assert len(banks.ledger.state.records) == 1


def test_gas_limit_follows_the_estimate(instant_chain):
    banks = Chain(instant_chain.url, None).deploy_consortium(1)
    banks.submit_as(1, kinds.RegisterLocal("own", DIGEST, "x" * 16_000))
    for sent, headroom in zip(instant_chain.sent_transactions, (0, 1_000_000), strict=True):
        receipt = instant_chain("eth_getTransactionReceipt", [sent["hash"]])["result"]
        assert int(sent["gas"], 16) - headroom == pytest.approx(int(receipt["gasUsed"], 16), 0.05)


def test_statement_is_sent_even_if_its_estimate_reverts(instant_chain):
    banks = Chain(instant_chain.url, None).deploy_consortium(1)
    errors = instant_chain.errors["eth_estimateGas"] = [{"code": -32000, "message": "Reverted"}]
    banks.submit_as(1, kinds.Answer(DIGEST))
    assert not errors
    assert len(instant_chain.sent_transactions) == 2


def test_results_estimated_against_the_same_block_all_have_enough_gas(instant_chain):
    """The last result also publishes the version, which none of the estimates includes."""
    banks = Chain(instant_chain.url, None).deploy_consortium(3)
    round_id = banks.start_round(banks.create_agreement())
    instant_chain.is_mining = False
    instant_chain.sent_transactions.clear()
    with ThreadPoolExecutor(3) as pool:
        result = kinds.Push(round_id, DIGEST, DIGEST)
        submissions = [pool.submit(banks.submit_as, member_id, result) for member_id in (1, 2, 3)]
        wait_until(lambda: len({sent["hash"] for sent in instant_chain.sent_transactions}) == 3)
        instant_chain.is_mining = True
        instant_chain.mine()
    first_hashes = {sent["hash"] for sent in instant_chain.sent_transactions[:3]}
    assert {submission.result() for submission in submissions} == first_hashes
    assert len(banks.ledger.sync().versions) == 1


@pytest.mark.slow
def test_deployment_and_round_succeed_under_amsterdam_gas_prices(tmp_path, monkeypatch):
    monkeypatch.setenv("HARDHAT_CONFIG", str(Path(__file__).with_name("amsterdam.config.js")))
    with run_network("hardhat", tmp_path) as chain, closing(RpcProvider(chain.url)) as rpc:
        banks = chain.deploy_consortium(3)
        assert banks.publish(banks.create_agreement(), DIGEST).number == 1
        block = rpc("eth_getBlockByNumber", hex(banks.consortium.deployment_block), True)
        # Under Shanghai the deployment needs less than this, so the fork is in effect.
        assert int(block["transactions"][0]["gas"], 16) > 10_000_000
