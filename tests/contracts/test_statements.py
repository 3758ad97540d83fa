"""The checks that apply to every statement: its signature, nonce, expiry, anchor and layout."""

from dataclasses import replace

import pytest

from fedledger_registry.ledger import abi
from fedledger_registry.replay.rules.context import RECENT_HEAD_COUNT
from fedledger_registry.replay.transition import MAX_TEXT, NONCE_WINDOW
from fedledger_registry.statements import kinds
from fedledger_registry.statements.signed import SignedStatement
from tests.support.differential import DIGEST, DifferentialLedger

STATEMENT = kinds.Answer(DIGEST)


def get_revert_reason(ledger, *batch):
    response = ledger.simulate_call(abi.encode_submit_call(batch))
    return abi.decode_revert_error(response["error"]["data"]).cause


def test_duplicate_statement_is_rejected(ledger):
    signed = ledger.sign_statement(1, STATEMENT)
    assert ledger.try_submit(signed) is None
    assert "already recorded" in ledger.try_submit(signed).cause


def test_nonces_are_accepted_in_any_order_within_window(ledger):
    for nonce in (NONCE_WINDOW + 5, 9, 100, 6):
        ledger.submit(1, STATEMENT, nonce=nonce)
    for nonce in (5, 6, 9):
        assert "already recorded" in ledger.expect_rejection(1, STATEMENT, nonce=nonce).cause


def test_expired_statement_is_rejected(ledger):
    signed = ledger.sign_statement(1, STATEMENT)
    ledger.advance_time(60)
    assert "expired" in ledger.try_submit(signed).cause


def test_anchor_expires_when_it_leaves_recent_heads(ledger):
    genesis_head = ledger.state.head
    for _ in range(RECENT_HEAD_COUNT + 1):
        ledger.submit(1, STATEMENT, anchor=genesis_head)
    assert "recent head" in ledger.expect_rejection(1, STATEMENT, anchor=genesis_head).cause


def test_statement_for_another_consortium_is_rejected(ledger):
    other_domain = replace(ledger.state.domain, consortium=DIGEST)
    assert "signature" in ledger.expect_rejection(1, STATEMENT, domain=other_domain).cause


def test_statement_modified_after_signing_is_rejected(ledger):
    signed = ledger.sign_statement(1, kinds.Suspend(2, 0))
    modified = replace(signed.payload, statement=kinds.Remove(2, 0))
    assert "signature" in ledger.try_submit(SignedStatement(modified, signed.signature)).cause


def test_string_field_limit_is_inclusive(ledger):
    ledger.submit(1, kinds.RegisterLocal("fraud", DIGEST, "x" * MAX_TEXT))
    error = ledger.expect_rejection(1, kinds.RegisterLocal("fraud", DIGEST, "x" * (MAX_TEXT + 1)))
    assert str(MAX_TEXT) in error.cause


@pytest.mark.parametrize(
    ("index", "mutate"),
    [
        (0, lambda header: header | 99 << 232),
        (2, lambda words: words + b"\0"),
        (3, lambda _: [b""]),
    ],
    ids=["unknown type", "surplus field byte", "surplus string"],
)
def test_malformed_statement_is_rejected(ledger, index, mutate):
    struct = list(abi.to_contract_struct(ledger.sign_statement(1, STATEMENT)))
    struct[index] = mutate(struct[index])
    assert "do not match its type" in get_revert_reason(ledger, tuple(struct))


def test_batch_skips_used_nonces_and_reverts_atomically(evm):
    ledger = DifferentialLedger(evm)
    used = ledger.sign_statement(1, STATEMENT)
    unused = ledger.sign_statement(2, STATEMENT)
    unauthorized = ledger.sign_statement(ledger.create_key(), STATEMENT)
    ledger.try_submit(used)
    assert "active member" in get_revert_reason(
        ledger, *map(abi.to_contract_struct, (unused, unauthorized))
    )
    (log,) = ledger.send_transaction(
        abi.encode_submit_call([*map(abi.to_contract_struct, (used, unused))])
    )["logs"]
    assert abi.decode_record(log, ledger.state.domain).signed == unused


def test_contract_derives_same_consortium_id_as_client(ledger):
    assert ledger.call_view("CONSORTIUM") == (int(ledger.genesis.id, 16),)
