import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest

from fedledger_registry import errors
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.settings import ServerConfig
from fedledger_registry.hub.aggregation import Aggregator, RegionalAggregator
from fedledger_registry.hub.aggregation_client import AggregationClient, create_delegated_client
from fedledger_registry.selection import SelectionShape, reduce_total
from fedledger_registry.statements import kinds
from tests.support.command import run_fedledger
from tests.support.hub import run_regional_hub, run_test_hub
from tests.support.waiting import wait_until

ONES = np.ones(4, np.uint64)


@pytest.fixture
def round_id(banks):
    return banks.start_round(banks.create_agreement())


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def open_clients(stack, hub, round_id, regions, seconds=100):
    """`regions` has each bank's regional hub URL, or None for a bank that connects directly."""
    clients = []
    for member, region in enumerate(regions, 1):
        client = hub.create_client(member, regional_url=region).relay(
            round_id, time.time() + seconds
        )
        clients.append(stack.enter_context(client))
    return clients


def check_sums(clients, step_count=3):
    vectors = np.random.default_rng(clients[0].step).integers(
        0, 2**64, (4, step_count, 9), np.uint64
    )
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda client, steps: list(map(client.exchange, steps)), clients, vectors)
        assert np.array_equal(list(totals), [vectors.sum(axis=0)] * 4)


def test_regional_hub_forwards_one_partial_sum_from_second_step(
    banks, hub, round_id, stack, monkeypatch
):
    steps_and_bank_counts = []
    add = Aggregator.add

    def record_add(aggregator, member, message, listener, other_members):
        steps_and_bank_counts.append((aggregator.step, 1 + len(other_members)))
        add(aggregator, member, message, listener, other_members)

    monkeypatch.setattr(Aggregator, "add", record_add)
    region = stack.enter_context(run_regional_hub(banks, hub.url))
    check_sums(open_clients(stack, hub, round_id, [region, region, None, region]))
    assert sorted(steps_and_bank_counts) == [(0, 1)] * 4 + [(1, 1), (1, 3), (2, 1), (2, 3)]


def test_selection_passes_through_regional_hub_and_is_replayed(banks, hub, round_id, stack):
    region = stack.enter_context(run_regional_hub(banks, hub.url))
    clients = open_clients(stack, hub, round_id, [region, region, None, region])
    shape = SelectionShape(group_count=2, group_size=5)
    steps = np.random.default_rng(0).integers(0, 1000, (3, 4, shape.request_length + 2), np.uint64)
    expected = [reduce_total(vectors.sum(axis=0), shape) for vectors in steps]
    with ThreadPoolExecutor(4) as pool:
        for vectors, response in zip(steps, expected, strict=True):
            responses = pool.map(AggregationClient.select, clients, vectors, [shape] * 4)
            assert np.array_equal(list(responses), [response] * 4)

    (restarted,) = open_clients(stack, hub, round_id, [region])
    assert np.array_equal([restarted.select(vectors[0], shape) for vectors in steps], expected)


def test_round_survives_lost_connection_and_restart_of_either_hub(banks, round_id, stack, tmp_path):
    def get_same_port_config(url):
        return ServerConfig(port=urlsplit(url).port)

    hub_stack = stack.enter_context(ExitStack())
    region_stack = stack.enter_context(ExitStack())
    hub = hub_stack.enter_context(run_test_hub(banks, tmp_path))
    region = region_stack.enter_context(run_regional_hub(banks, hub.url))
    clients = open_clients(stack, hub, round_id, [region, region, region, None])
    check_sums(clients)
    clients[0].close()
    clients[0].step -= 1  # As if its last total had been lost.
    clients[0].exchange(np.zeros(9, np.uint64))
    check_sums(clients)
    region_stack.close()
    region_stack.enter_context(run_regional_hub(banks, hub.url, get_same_port_config(region)))
    check_sums(clients)
    hub_stack.close()
    hub_stack.enter_context(run_test_hub(banks, tmp_path, get_same_port_config(hub.url)))
    check_sums(clients)


@pytest.mark.parametrize("waiting", [(1,), (1, 2), (2,), ()])
def test_bank_replays_through_regional_hub_while_others_wait(banks, hub, round_id, stack, waiting):
    region = stack.enter_context(run_regional_hub(banks, hub.url))
    clients = open_clients(stack, hub, round_id, [region, region, None, None])
    with ThreadPoolExecutor(5) as pool:
        for step in range(3):
            list(pool.map(AggregationClient.exchange, clients, [ONES * step] * 4))
        futures = {member: pool.submit(clients[member - 1].exchange, ONES) for member in waiting}
        if len(waiting) == 2:
            aggregator = hub.service.rounds._open_rounds[round_id].aggregator
            wait_until(lambda: aggregator.get_missing_members() == ["bank-3", "bank-4"])
        clients[0].cancel()
        if first := futures.pop(1, None):
            assert first.exception()
        (clients[0],) = open_clients(stack, hub, round_id, [region])
        assert [clients[0].exchange(ONES * step)[0] for step in range(3)] == [0, 4, 8]
        for member in {1, 2, 3, 4} - futures.keys():
            futures[member] = pool.submit(clients[member - 1].exchange, ONES)
        assert [future.result()[0] for future in futures.values()] == [4] * 4
    check_sums(clients)


def test_regional_error_names_declining_and_missing_banks(banks, hub, round_id, stack, monkeypatch):
    region = stack.enter_context(run_regional_hub(banks, hub.url))
    clients = open_clients(stack, hub, round_id, [region, region, None, None])
    check_sums(clients, 1)
    added = []
    add = RegionalAggregator.add
    monkeypatch.setattr(RegionalAggregator, "add", lambda *arguments: added.append(add(*arguments)))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(clients[0].exchange, ONES)
        wait_until(lambda: added)
        banks.submit_as(2, kinds.Decline(round_id, kinds.DeclineReason.TRAINING_FAILED))
        with pytest.raises(
            errors.ConflictError, match=r"given up by bank-2.*no vector from bank-2"
        ):
            waiting.result()


def test_delegation_token_is_valid_for_one_member_and_round_only(banks, hub, round_id):
    token = hub.create_client(1).create_delegation_token(round_id)
    other_token = hub.create_client(2).create_delegation_token(round_id)
    http = HttpClient(hub.url)
    for tokens in (
        [],
        ["nonsense"],
        [token, token],
        [token, hub.create_client(2).create_delegation_token(round_id + 1)],
        [other_token.partition(".")[0] + "." + token.partition(".")[2]],
    ):
        with pytest.raises(errors.UnauthenticatedError, match="delegation token"):
            create_delegated_client(http, round_id, time.time() + 100, 0, tokens.copy).exchange(
                ONES
            )
    with pytest.raises(errors.UnauthenticatedError):
        HttpClient(hub.url, token=token).request("GET", "/v1/artifacts/" + "0" * 64)

    single_bank_round_id = banks.start_round(
        banks.create_agreement(model="other", participants=["bank-1"])
    )
    tokens = [
        hub.create_client(member).create_delegation_token(single_bank_round_id) for member in (1, 2)
    ]
    with pytest.raises(errors.ForbiddenError, match="bank-2 is not on the roster"):
        create_delegated_client(
            http, single_bank_round_id, time.time() + 100, 0, tokens.copy
        ).exchange(ONES)


def test_upstream_threads_are_joined_when_regional_hub_stops(banks, hub, round_id, stack):
    def get_upstream_threads():
        return [thread for thread in threading.enumerate() if thread.name.startswith("upstream")]

    with ThreadPoolExecutor(1) as pool:
        with run_regional_hub(banks, hub.url) as region:
            (client,) = open_clients(stack, hub, round_id, [region])
            pool.submit(client.exchange, ONES)
            wait_until(get_upstream_threads)
        client.cancel()
    assert not get_upstream_threads()


def test_hub_command_requires_dir_or_upstream(tmp_path):
    assert "--upstream" in run_fedledger("hub", "--consortium", tmp_path / "c.json", code=2).stderr
