"""Whole rounds on a real chain and real hubs, with each bank a thread of this process."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from fedledger.demo.simulator import simulate
from fedledger_node.data.splits import partition_table
from fedledger_node.features.prepare import prepare
from fedledger_node.federation.homomorphic import Encrypting
from fedledger_node.federation.keys import derive_public_key, exchange_round_keys
from fedledger_node.federation.secure_aggregation import Masked
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.http.client import HttpClient
from fedledger_registry.statements import kinds
from tests.support.certificates import make_certificates
from tests.support.chain import run_test_chain
from tests.support.hub import run_regional_hub, run_test_hub

PLAN = Plan.create("boosted_trees", "joint", {"trees": 2, "depth": 3, "blur": 0})


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    with run_test_chain(tmp_path_factory.mktemp("chain")) as chain:
        yield chain


@pytest.fixture(scope="module")
def task_and_table():
    simulation = simulate(1, cards=300, days=20)
    return simulation.task.with_key("0" * 64), simulation.banks[0]


def run_round(hub, task_and_table, regional_urls, *, encrypted=False, client_config=None):
    """Return the published digest. `regional_urls` has each bank's regional hub, or None."""
    banks = hub.banks
    task, table = task_and_table
    member_ids = range(1, len(regional_urls) + 1)
    agreement = banks.create_agreement(model=f"m{secrets.token_hex(4)}")
    round_id = banks.propose_round(agreement, join_timeout=300, round_timeout=500)
    round_secrets = [secrets.token_bytes(32) for _ in member_ids]
    public_keys = [derive_public_key(secret) for secret in round_secrets]
    bank_tables = partition_table(table, len(round_secrets), task.card)
    for member_id, key in zip(member_ids, public_keys, strict=True):
        banks.submit_as(member_id, kinds.Join(round_id, key.hex(), compute_sha256(b"rows")))

    def run_bank(member_id, secret, bank_table, regional_url):
        deadline = banks.ledger.state.get_round(round_id).deadline
        client = hub.create_client(member_id, client_config, regional_url)
        with client.relay(round_id, deadline) as connection:
            keys = exchange_round_keys(secret, public_keys, b"plan", connection)
            transport = Encrypting(keys, connection) if encrypted else connection
            federation = Masked(keys, transport, 0)
            model = train_model(PLAN, task, prepare(task, bank_table), federation)
        return kinds.Push(round_id, federation.contribution.hex(), compute_sha256(model.to_bytes()))

    with ThreadPoolExecutor(len(round_secrets)) as pool:
        results = list(pool.map(run_bank, member_ids, round_secrets, bank_tables, regional_urls))
    for member_id, result in zip(member_ids, results, strict=True):
        transaction = banks.submit_as(member_id, result)
    return banks.ledger.state.get_version_by_transaction(transaction).digest


@pytest.fixture(scope="module")
def baseline(chain, task_and_table, tmp_path_factory):
    """A running hub, and the digest from an unencrypted round of four banks on it."""
    with run_test_hub(chain.deploy_consortium(4), tmp_path_factory.mktemp("hub")) as hub:
        yield hub, run_round(hub, task_and_table, [None] * 4)


def test_masked_homomorphic_and_regional_rounds_publish_the_same_digest(baseline, task_and_table):
    hub, digest = baseline
    assert run_round(hub, task_and_table, [None] * 4, encrypted=True) == digest
    with run_regional_hub(hub.banks, hub.url) as east, run_regional_hub(hub.banks, hub.url) as west:
        assert run_round(hub, task_and_table, [east, east, west, west]) == digest
        assert run_round(hub, task_and_table, [east, east, east, None], encrypted=True) == digest


def test_regional_hub_with_mutual_tls_publishes_the_same_digest(
    baseline, task_and_table, tmp_path, monkeypatch
):
    tls = make_certificates(tmp_path)
    baseline_hub, expected_digest = baseline
    banks = baseline_hub.banks
    client_config = tls.get_client_config()
    monkeypatch.setattr(
        "tests.support.hub.HttpClient", partial(HttpClient, client_config=client_config)
    )
    with (
        run_test_hub(banks, tmp_path, tls.get_server_config()) as hub,
        run_regional_hub(banks, hub.url, tls.get_server_config()) as region,
    ):
        assert hub.url.startswith("https:")
        assert region.startswith("https:")
        regional_urls = [region] * 3 + [None]
        digest = run_round(
            hub, task_and_table, regional_urls, encrypted=True, client_config=client_config
        )
        assert digest == expected_digest


def test_fifty_banks_publish_the_same_digest(chain, baseline, task_and_table, tmp_path):
    _, expected_digest = baseline
    banks = chain.deploy_consortium(50)
    with run_test_hub(banks, tmp_path) as hub, run_regional_hub(banks, hub.url) as region:
        assert run_round(hub, task_and_table, [region] * 35 + [None] * 15) == expected_digest
