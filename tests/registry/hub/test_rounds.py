import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from fedledger_registry import errors
from fedledger_registry.http.settings import ClientConfig, ServerConfig
from fedledger_registry.hub import connections, rounds
from fedledger_registry.hub.aggregation_client import AggregationClient
from fedledger_registry.hub.messages import MAX_VECTOR_BYTES, STEP_BYTES
from fedledger_registry.statements import kinds
from tests.support.certificates import make_certificates
from tests.support.hub import run_test_hub
from tests.support.serving import Proxy
from tests.support.waiting import wait_until

ROSTER = (1, 2, 3)
ONES = np.ones(4, np.uint64)


@pytest.fixture
def agreement(banks):
    return banks.create_agreement(participants=banks.ledger.state.get_member_names(ROSTER))


@pytest.fixture
def round_id(banks, agreement):
    return banks.start_round(agreement)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def open_client(pool):
    with ExitStack() as stack:

        def open_client(hub, round_id, member, config=None, seconds=100, step=0):
            hub_client = hub.create_client(member, config)
            hub_client.sign_in()
            client = stack.enter_context(hub_client.relay(round_id, time.time() + seconds, step))
            stack.callback(client.cancel)
            return client

        yield open_client


def check_sum(pool, clients, shape=(4,)):
    vectors = np.random.default_rng(clients[0].step).integers(0, 2**64, (3, *shape), np.uint64)
    expected = vectors.sum(axis=0)
    original_vectors = vectors.copy()
    futures = [
        pool.submit(client.exchange, vector)
        for client, vector in zip(clients, vectors, strict=True)
    ]
    for future in futures:
        total = future.result()
        assert np.array_equal(total, expected)
        assert total.flags.writeable and total.flags.aligned
    assert np.array_equal(vectors, original_vectors)


def wait_until_missing(hub, round_id, names):
    open_rounds = hub.service.rounds._open_rounds
    wait_until(
        lambda: (
            round_id in open_rounds
            and open_rounds[round_id].aggregator.get_missing_members() == names
        )
    )


def open_session(hub, member_id):
    return hub.service.sessions.open(hub.banks.ledger.state.members[member_id])


def open_websocket(hub, round_id, token):
    url = f"ws{hub.url.removeprefix('http')}/v1/rounds/{round_id}/sum"
    headers = {"Authorization": f"Bearer {token}"}
    return connect(url, additional_headers=headers, proxy=None, open_timeout=120, max_queue=1)


def test_vectors_of_any_size_are_summed(hub, round_id, open_client, pool):
    clients = [open_client(hub, round_id, member) for member in ROSTER]
    for shape in ((0,), (1,), (15,), (4094,), (8191,), (30, 128), (1 << 20,), (3,)):
        check_sum(pool, clients, shape)


def test_exchange_works_through_mutual_tls_and_proxy(banks, round_id, open_client, pool, tmp_path):
    tls = make_certificates(tmp_path)
    with run_test_hub(banks, tmp_path, tls.get_server_config()) as hub, Proxy() as proxy:
        clients = [
            open_client(hub, round_id, member, tls.get_client_config(proxy.url))
            for member in ROSTER
        ]
        for shape in ((1,), (5000,), (1 << 20,)):
            check_sum(pool, clients, shape)
        assert len(proxy.first_requests) == 6
        proxy.drop_connections()
        check_sum(pool, clients, (5000,))
        with pytest.raises(errors.ConflictError, match="at step 4"):
            open_client(hub, round_id, 1, tls.get_client_config(), step=9).exchange(ONES)


def test_dropped_connection_or_response_does_not_change_total(hub, round_id, open_client, pool):
    with Proxy() as proxy:
        clients = [open_client(hub, round_id, 1, ClientConfig(proxy=proxy.url))]
        clients += [open_client(hub, round_id, member) for member in (2, 3)]
        check_sum(pool, clients)
        proxy.drop_connections()
        check_sum(pool, clients, (100_000,))
        proxy.drop_next_response = True
        check_sum(pool, clients)
        waiting = pool.submit(clients[0].exchange, ONES)
        wait_until_missing(hub, round_id, ["bank-2", "bank-3"])
        proxy.drop_connections()
        others = [pool.submit(client.exchange, ONES) for client in clients[1:]]
        assert [future.result().tolist() for future in (waiting, *others)] == [[3] * 4] * 3
        check_sum(pool, clients)
        assert sum(request.startswith(b"CONNECT") for request in proxy.first_requests) == 4


def test_round_continues_after_hub_restart(banks, round_id, open_client, pool, tmp_path):
    with run_test_hub(banks, tmp_path) as hub:
        clients = [open_client(hub, round_id, member) for member in ROSTER]
        check_sum(pool, clients)
    with run_test_hub(banks, tmp_path, ServerConfig(port=urlsplit(hub.url).port)):
        check_sum(pool, clients)


def test_bank_replays_from_first_step_after_hub_restart(
    banks, round_id, open_client, pool, tmp_path
):
    with run_test_hub(banks, tmp_path) as hub:
        clients = [open_client(hub, round_id, member) for member in ROSTER]
        totals = [
            list(pool.map(AggregationClient.exchange, clients, [ONES * n] * 3)).pop()
            for n in (1, 2, 3)
        ]
    with run_test_hub(banks, tmp_path) as hub:
        replaying_client = open_client(hub, round_id, 2)
        assert np.array_equal([replaying_client.exchange(ONES * n) for n in (1, 2, 3)], totals)
    banks.submit_as(3, kinds.Decline(round_id, kinds.DeclineReason.OTHER))
    assert list((tmp_path / "totals").iterdir())
    with run_test_hub(banks, tmp_path) as hub:
        hub.create_client(1).sign_in()
        assert not list((tmp_path / "totals").iterdir())


def test_vector_for_finished_round_is_rejected_without_affecting_open_round(
    hub, banks, agreement, round_id, open_client, pool
):
    stale_clients = [open_client(hub, round_id, member) for member in ROSTER]
    check_sum(pool, stale_clients)
    for member in ROSTER:
        banks.submit_as(member, kinds.Push(round_id, "1" * 64, "2" * 64))
    next_round_id = banks.start_round(agreement)
    clients = [open_client(hub, next_round_id, member) for member in ROSTER]
    with pytest.raises(errors.ConflictError, match=f"Round {round_id} is over"):
        stale_clients[0].exchange(ONES)
    with pytest.raises(errors.ConflictError):
        banks.submit_as(1, kinds.Push(round_id, "1" * 64, "3" * 64))
    check_sum(pool, clients)


def test_open_rounds_and_vector_bytes_are_limited_per_member(
    hub, banks, open_client, monkeypatch, tmp_path
):
    monkeypatch.setattr(rounds, "MAX_VECTOR_BYTES_PER_MEMBER", 100 * ONES.nbytes)
    single_bank_agreement = banks.create_agreement(model="alone", participants=["bank-1"])
    round_ids = [
        banks.start_round(single_bank_agreement) for _ in range(rounds.MAX_ROUNDS_PER_MEMBER + 1)
    ]
    open_client(hub, round_ids[0], 1).exchange(np.tile(ONES, 90))
    with pytest.raises(errors.TooLargeError, match="together be over the limit of 3,200 bytes"):
        open_client(hub, round_ids[1], 1).exchange(np.tile(ONES, 11))
    for round_id in round_ids[1:-1]:
        open_client(hub, round_id, 1).exchange(ONES)
    with pytest.raises(errors.ConflictError, match="limit of 8 rounds"):
        open_client(hub, round_ids[-1], 1).exchange(ONES)
    assert not (tmp_path / "hub" / "totals").exists()

    banks.submit_as(1, kinds.Decline(round_ids[0], kinds.DeclineReason.OTHER))
    open_client(hub, round_ids[-1], 1).exchange(np.tile(ONES, 90))


def test_rejection_names_its_cause_and_leaves_round_intact(hub, round_id, open_client, pool):
    first = open_client(hub, round_id, 1)
    waiting = pool.submit(first.exchange, ONES)
    wait_until_missing(hub, round_id, ["bank-2", "bank-3"])
    too_large = np.empty(MAX_VECTOR_BYTES // 8 + 1, np.uint64)
    for client, vector, error_type, cause in (
        (open_client(hub, 99, 2), ONES, errors.NotFoundError, "no round 99"),
        (open_client(hub, round_id, 4), ONES, errors.ForbiddenError, "bank-4 is not on the roster"),
        (
            open_client(hub, round_id, 4),
            too_large[: 1 << 20],
            errors.ForbiddenError,
            "not on the roster",
        ),
        (
            open_client(hub, round_id, 2, step=1),
            ONES,
            errors.ConflictError,
            "the round is at step 0",
        ),
        (open_client(hub, round_id, 2), ONES[:3], errors.ConflictError, "has 3 elements.*had 4"),
        (
            open_client(hub, round_id, 2),
            too_large,
            errors.TooLargeError,
            "limit of 67,108,864 bytes",
        ),
        (open_client(hub, round_id, 2), np.ones(4), errors.InvalidInputError, "not float64"),
    ):
        with pytest.raises(error_type, match=cause):
            client.exchange(vector)
    others = [pool.submit(open_client(hub, round_id, member).exchange, ONES) for member in (2, 3)]
    assert [future.result().tolist() for future in (waiting, *others)] == [[3] * 4] * 3


def test_published_or_joining_round_rejects_vectors(
    hub, banks, agreement, open_client, monkeypatch
):
    monkeypatch.setattr("fedledger_registry.hub.service._LAG_TIMEOUT_SECONDS", 0)
    with pytest.raises(errors.ConflictError, match="published"):
        open_client(hub, banks.publish(agreement, "1" * 64).round, 1).exchange(ONES)
    joining = banks.propose_round(agreement)
    banks.submit_as(1, kinds.Join(joining, "1" * 64, "2" * 64))
    with pytest.raises(errors.ConflictError, match="not final"):
        open_client(hub, joining, 1).exchange(ONES)


def test_client_deadline_error_names_missing_banks(hub, round_id, open_client, pool, monkeypatch):
    monkeypatch.setattr("fedledger_registry.hub.aggregation_client._GRACE_SECONDS", 100)
    for member in (1, 2):
        pool.submit(open_client(hub, round_id, member).exchange, ONES)
    wait_until_missing(hub, round_id, ["bank-3"])
    with pytest.raises(
        errors.UnavailableError, match=r"deadline\. Step 0 had no vector from bank-3\."
    ):
        open_client(hub, round_id, 2, seconds=0.3).exchange(ONES)


def test_ledger_deadline_error_names_missing_banks_to_late_connections_too(
    hub, banks, round_id, open_client, pool, monkeypatch
):
    futures = [pool.submit(open_client(hub, round_id, member).exchange, ONES) for member in (1, 3)]
    wait_until_missing(hub, round_id, ["bank-2"])
    after_deadline = banks.ledger.state.get_round(round_id).deadline + 1
    monkeypatch.setattr(rounds, "time", SimpleNamespace(time=lambda: after_deadline))
    for get_result in (
        *(future.result for future in futures),
        lambda: open_client(hub, round_id, 2).exchange(ONES),
    ):
        with pytest.raises(errors.UnavailableError, match=r"no vector from bank-2\."):
            get_result()


def test_decline_on_ledger_ends_other_banks_exchanges(hub, banks, round_id, open_client, pool):
    waiting = pool.submit(open_client(hub, round_id, 1).exchange, ONES)
    wait_until_missing(hub, round_id, ["bank-2", "bank-3"])
    banks.submit_as(3, kinds.Decline(round_id, kinds.DeclineReason.TRAINING_FAILED))
    with pytest.raises(errors.ConflictError, match=r"given up by bank-3\..*from bank-2, bank-3"):
        waiting.result()
    wait_until(lambda: not hub.service.rounds.has_open_rounds)


def test_suspended_bank_is_disconnected(hub, banks, round_id, open_client, pool):
    waiting = pool.submit(open_client(hub, round_id, 3).exchange, ONES)
    wait_until_missing(hub, round_id, ["bank-1", "bank-2"])
    banks.cast_votes(kinds.Suspend(3, banks.ledger.state.epoch), [1, 2, 4])
    with pytest.raises(errors.ForbiddenError, match="active member"):
        waiting.result()


def test_second_connection_or_cancel_ends_pending_exchange(hub, round_id, open_client, pool):
    earlier = pool.submit(open_client(hub, round_id, 1).exchange, ONES)
    wait_until_missing(hub, round_id, ["bank-2", "bank-3"])
    second = open_client(hub, round_id, 1)
    later = pool.submit(second.exchange, ONES)
    with pytest.raises(errors.ConflictError, match="connected again"):
        earlier.result()
    second.cancel()
    with pytest.raises(errors.UnavailableError, match="stopped waiting"):
        later.result()


def test_unreachable_hub_raises_at_deadline(banks, round_id, open_client, tmp_path, monkeypatch):
    monkeypatch.setattr("fedledger_registry.hub.aggregation_client._GRACE_SECONDS", 0)
    with run_test_hub(banks, tmp_path) as hub:
        client = open_client(hub, round_id, 1, seconds=0.5)
    with pytest.raises(errors.UnavailableError, match=r"no total for step 0.*cannot be reached"):
        client.exchange(ONES)


def test_standard_websocket_client_can_participate(hub, banks, round_id, open_client, pool):
    with pytest.raises(InvalidStatus, match="401"), open_websocket(hub, round_id, "unknown"):
        pass
    with open_websocket(hub, round_id, open_session(hub, 1)) as websocket:
        assert websocket.ping().wait(100)
        websocket.send([bytes(8), ONES.tobytes()])
        others = [
            pool.submit(open_client(hub, round_id, member).exchange, ONES) for member in (2, 3)
        ]
        assert (
            websocket.recv(100)
            == bytes(8) + others[0].result().tobytes()
            == bytes(8) + (3 * ONES).tobytes()
        )
        websocket.send("text")
        assert "binary messages only" in websocket.recv(100)


def test_frames_with_zero_masking_key_are_accepted(hub, banks):
    """The clients of release 0.1.0 send such frames."""
    round_id = banks.start_round(banks.create_agreement(participants=["bank-1"]))
    message = bytes(STEP_BYTES) + ONES.tobytes()
    with open_websocket(hub, round_id, open_session(hub, 1)) as websocket:
        websocket.socket.sendall(bytes([0x82, 0x80 | len(message)]) + bytes(4) + message)
        assert websocket.recv(100) == message


def test_vector_of_maximum_size_is_accepted(hub, banks, open_client):
    round_id = banks.start_round(banks.create_agreement(participants=["bank-1"]))
    vector = np.arange(MAX_VECTOR_BYTES // 8, dtype=np.uint64)
    assert np.array_equal(open_client(hub, round_id, 1).exchange(vector), vector)


@pytest.mark.parametrize(
    ("header", "close_code"),
    [
        (b"\x82\xff" + (STEP_BYTES + MAX_VECTOR_BYTES + 1).to_bytes(8), 1009),
        (b"\x82\xff" + (2**63 - 1).to_bytes(8), 1009),
        (b"\x83\x80", 1002),
        (b"\x80\x80" + bytes(4), 1002),
    ],
)
def test_oversized_or_malformed_frame_is_rejected_from_its_header(
    hub, round_id, open_client, pool, header, close_code
):
    with open_websocket(hub, round_id, open_session(hub, 1)) as websocket:
        websocket.socket.sendall(header)
        with pytest.raises(ConnectionClosedError) as raised:
            websocket.recv(100)
    assert raised.value.rcvd.code == close_code
    check_sum(pool, [open_client(hub, round_id, member) for member in ROSTER])


def test_websockets_are_limited_per_member_until_they_close(hub, banks, agreement, monkeypatch):
    monkeypatch.setattr(connections, "MAX_WEBSOCKETS_PER_MEMBER", 1)
    round_id = banks.start_round(agreement)
    token = open_session(hub, 1)

    def can_connect():
        try:
            with open_websocket(hub, round_id, token):
                return True
        except InvalidStatus as error:
            assert error.response.status_code == 429
            return False

    with open_websocket(hub, round_id, token), open_websocket(hub, round_id, open_session(hub, 2)):
        assert not can_connect()
    wait_until(can_connect)


def test_bank_that_sends_without_reading_is_disconnected(hub, banks, monkeypatch):
    monkeypatch.setattr(connections, "MAX_VECTOR_BYTES", 1 << 20)
    round_id = banks.start_round(banks.create_agreement(participants=["bank-1"]))
    message_count = 128
    received_count = 0

    def is_processed(step):
        aggregator = hub.service.rounds._open_rounds[round_id].aggregator
        return aggregator.step > step or connection.is_closed_by_hub

    with open_websocket(hub, round_id, open_session(hub, 1)) as websocket:
        websocket.send(bytes(1 << 20))
        websocket.recv(100)
        connection, _ = hub.service.rounds._open_rounds[round_id].connections["bank-1", False]
        for step in range(1, message_count):
            websocket.send(step.to_bytes(STEP_BYTES, "little") + bytes((1 << 20) - STEP_BYTES))
            wait_until(partial(is_processed, step))
            if connection.is_closed_by_hub:
                break
        with pytest.raises(ConnectionClosedError) as raised:
            while websocket.recv(100):
                received_count += 1
    assert raised.value.rcvd.code == 1013
    assert received_count < message_count
