"""Tests of submitting statements and following the ledger."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fedledger_deploy.chain import history
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
)
from fedledger_registry.evidence.export import export_evidence
from fedledger_registry.evidence.verify import verify
from fedledger_registry.identity import Identity, KeySigner
from fedledger_registry.ledger.client import MAX_BATCH, Ledger
from fedledger_registry.ledger.follower import HistoryError, LedgerTimeoutError
from fedledger_registry.ledger.rpc import RpcProvider
from fedledger_registry.statements import kinds
from fedledger_registry.statements.signed import UnsignedStatement
from tests.support.chain import run_test_chain

DIGEST = compute_sha256(b"model")


def create_response(number):
    return kinds.Answer(compute_sha256(b"%d" % number))


def sign_response(banks, signer, lifetime=600):
    state = banks.ledger.sync()
    expires = banks.ledger.get_time() + lifetime
    nonce = state.get_next_nonce(signer.address)
    unsigned = UnsignedStatement(
        state.domain, create_response(0), signer.address, nonce, expires, state.head
    )
    return signer.sign(unsigned)


def test_second_client_derives_the_same_state(banks, monkeypatch):
    version = banks.publish(banks.create_agreement(), DIGEST)
    banks.submit_as(1, *map(create_response, range(7)))
    monkeypatch.setattr(history, "PAGE_LOG_COUNT", 3)
    with banks.create_client() as second_client:
        assert vars(second_client.sync()) == vars(banks.ledger.state)
        assert (
            second_client.state.get_version_by_transaction(version.publication_record.transaction)
            == version
        )


def test_returned_state_is_immutable(banks):
    before = banks.ledger.sync()
    banks.create_agreement()
    assert (before.records, before.agreements) == ([], {})


def test_concurrent_statements_are_each_recorded_once(banks):
    """The two clients share their keys, so their nonces collide."""
    with banks.create_client() as second_client, ThreadPoolExecutor(8) as pool:

        def send(number):
            ledger = second_client if number % 2 else banks.ledger
            return ledger.submit(banks.members[number % 3].signer, create_response(number))

        transactions = list(pool.map(send, range(60)))
    records = banks.ledger.sync().records
    assert len(records) == 60
    assert {record.statement: record.transaction for record in records} == {
        create_response(number): transaction for number, transaction in enumerate(transactions)
    }


def test_waiting_threads_see_a_statement_from_another_client(banks):
    with banks.create_client() as second_client, ThreadPoolExecutor(3) as pool:
        futures = [
            pool.submit(second_client.wait, lambda state: state.records, 120) for _ in range(3)
        ]
        transaction = banks.submit_as(1, create_response(1))
        assert [future.result()[0].transaction for future in futures] == [transaction] * 3


def test_wait_times_out_with_its_description(banks):
    with pytest.raises(LedgerTimeoutError, match="did not show a round"):
        banks.ledger.wait(lambda state: state.rounds, 0.05, "a round")


def test_batch_with_an_invalid_statement_records_nothing(banks):
    with pytest.raises(ConflictError, match="Round 7 is not open"):
        banks.submit_as(1, create_response(1), kinds.Join(7, DIGEST, DIGEST))
    with pytest.raises(ForbiddenError, match="not the key of an active member"):
        banks.ledger.submit(KeySigner(), create_response(1))
    with pytest.raises(InvalidInputError, match="round is not a valid uint256"):
        banks.submit_as(1, kinds.Join(-1, DIGEST, DIGEST))
    with pytest.raises(TooLargeError, match=str(MAX_BATCH)):
        banks.submit_as(1, *map(create_response, range(MAX_BATCH + 1)))
    assert not banks.ledger.sync().records


def test_most_expensive_batches_have_enough_gas(banks):
    agreement = banks.create_agreement()
    banks.submit_as(
        1, *[banks.ledger.state.build_proposal(banks.create_policy(), agreement)] * MAX_BATCH
    )
    banks.submit_as(1, *[kinds.RegisterLocal("own", DIGEST, "x" * 16_000)] * 8)
    assert len(banks.ledger.state.agreements) == 1 + MAX_BATCH


def test_key_rotation_invalidates_the_old_key_but_not_old_evidence(chain):
    banks = chain.deploy_consortium(1)
    rotated = Identity()
    old_signer = banks.members[0].signer
    banks.submit_as(1, kinds.RegisterLocal("own", DIGEST))
    before = export_evidence(banks.ledger, old_signer, [b"model"], "")
    banks.submit_as(1, kinds.RotateKeys(rotated.address, rotated.exchange_key))
    with pytest.raises(ForbiddenError, match="not the key of an active member"):
        banks.ledger.relay(sign_response(banks, old_signer))
    after = export_evidence(banks.ledger, rotated.signer, [b"model"], "")
    for evidence in (before, after):
        verified = verify(evidence, banks.consortium.id)
        assert verified.count_newer_statements(banks.ledger.state)
        assert (
            verified.state.get_version("own", 1).publication_record.signed.payload.signer
            == old_signer.address
        )


def test_contract_reverts_are_decoded_into_errors(banks):
    member = banks.members[0].signer
    with pytest.raises(ForbiddenError, match="not the key of an active member"):
        banks.ledger.relay(sign_response(banks, KeySigner()))
    with pytest.raises(ConflictError, match="has expired"):
        banks.ledger.relay(sign_response(banks, member, lifetime=-100))
    signed = sign_response(banks, member)
    banks.ledger.relay(signed)
    with pytest.raises(ConflictError, match="nonce 1 is already recorded"):
        banks.ledger.relay(signed)
    assert len(banks.ledger.state.records) == 1


@pytest.mark.parametrize("change", [{"chain_id": 5}, {"contract": "0x" + "11" * 20}])
def test_chain_without_the_consortium_is_reported(banks, change):
    with pytest.raises(UnavailableError, match="does not hold the consortium"):
        Ledger(banks.consortium.model_copy(update=change)).sync()


def test_wrong_gateway_token_is_reported(tmp_path):
    with run_test_chain(tmp_path) as chain:
        consortium = chain.deploy_consortium(1).consortium.model_copy(update={"rpc_token": "wrong"})
        with pytest.raises(UnauthenticatedError, match="token"):
            Ledger(consortium).sync()


def test_submission_to_the_gateway_takes_two_requests(tmp_path, monkeypatch):
    methods = []
    make_request = RpcProvider.make_request

    def record_request(rpc, method, params):
        methods.append(method)
        return make_request(rpc, method, params)

    with run_test_chain(tmp_path) as chain:
        banks = chain.deploy_consortium(1)
        banks.submit_as(1, create_response(1))
        monkeypatch.setattr(RpcProvider, "make_request", record_request)
        banks.submit_as(1, create_response(2))
    assert methods == ["fedledger_follow", "eth_sendRawTransactionSync"]


class FailingSigner:
    """A signer that fails the test if it is called."""

    address = KeySigner().address

    def sign(self, _):
        pytest.fail("a statement was signed")


def test_nothing_is_signed_if_the_chain_is_down_or_has_lost_history(tmp_path):
    directory = tmp_path / "chain"
    head_file = tmp_path / "head"
    with run_test_chain(directory) as chain:
        banks = chain.deploy_consortium(1)
        banks.submit_as(1, create_response(1))
        backup = (directory / "journal").read_bytes()
        banks.submit_as(1, create_response(2))
        old_client = Ledger(banks.consortium, witness=head_file)
        old_client.sync()
    with pytest.raises(UnavailableError, match="cannot be reached"):
        old_client.submit(FailingSigner(), create_response(3))

    (directory / "journal").write_bytes(backup)
    with run_test_chain(directory, chain.server_config), Ledger(banks.consortium) as new_client:
        # The forked history is first shorter, then equally long, then longer.
        for _ in range(3):
            for ledger in (old_client, Ledger(banks.consortium, witness=head_file)):
                with pytest.raises(HistoryError, match="the 2 statements seen before"):
                    ledger.submit(FailingSigner(), create_response(3))
            new_client.submit(banks.members[0].signer, create_response(4))
    assert len(old_client.state.records) == 2
