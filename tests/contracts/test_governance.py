"""The rules for membership, agreements and the lifecycle of a version."""

import pytest

from fedledger_registry.errors import IntegrityError
from fedledger_registry.identity import KeySigner
from fedledger_registry.replay.entries import MAX_MEMBERS
from fedledger_registry.replay.rules.membership import MAX_APPLICATIONS
from fedledger_registry.statements import kinds
from tests.support.differential import DIGEST, DifferentialLedger


def test_key_change_keeps_member_id_and_name(ledger):
    rotated_address = ledger.create_key().address
    replacement_address = ledger.create_key().address
    ledger.submit(2, kinds.RotateKeys(rotated_address, DIGEST))
    ledger.submit_as_each((1, 3, 4), kinds.ReplaceKeys(2, replacement_address, DIGEST, 0))
    member = ledger.state.find_member_by_address(replacement_address)
    assert (member.id, member.name) == (2, "bank-2")
    assert ledger.state.find_member_by_address(rotated_address) is None
    error = ledger.expect_rejection(2, kinds.RotateKeys(rotated_address, DIGEST))
    assert "has been used" in error.cause


def test_vote_from_earlier_membership_epoch_is_rejected(ledger):
    stale_vote = ledger.sign_statement(4, kinds.Suspend(5, 0))
    ledger.submit_as_each((1, 2, 3), kinds.Suspend(5, 0))
    ledger.submit_as_each((1, 2, 3), kinds.Reinstate(5, 1))
    assert "epoch 0, but the current epoch is 2" in ledger.try_submit(stale_vote).cause


def test_last_active_member_cannot_leave(evm):
    ledger = DifferentialLedger(evm, founder_count=1)
    assert "at least one active member" in ledger.expect_rejection(1, kinds.Leave()).cause


def test_admission_beyond_member_limit_is_rejected(evm):
    ledger = DifferentialLedger(evm, MAX_MEMBERS)
    applicant = ledger.create_key()
    ledger.submit(applicant, kinds.Apply("late", DIGEST))
    assert "127" in ledger.expect_rejection(MAX_MEMBERS, kinds.Admit(applicant.address, 0)).cause


def test_agreement_takes_effect_with_last_signature(ledger):
    ledger.submit(1, ledger.build_agreement_proposal())
    signature = kinds.SignAgreement(1, ledger.state.get_agreement(1).digest)
    ledger.submit_as_each((1, 2, 3, 4), signature)
    proposal = kinds.ProposeRound(1, "{}", ledger.now + 1, ledger.now + 2)
    assert "not in force" in ledger.expect_rejection(1, proposal).cause
    ledger.submit(5, signature)
    ledger.submit(1, proposal)


def test_agreement_ends_by_amendment_withdrawal_or_expiry(ledger):
    amended_id = ledger.create_agreement()
    withdrawn_id = ledger.create_agreement(amends=amended_id)
    ledger.submit(5, kinds.Withdraw(withdrawn_id))
    ledger.create_agreement([1, 2, 3, 4], duration=10)
    ledger.advance_time(10)
    statuses = [agreement.get_status(ledger.now) for agreement in ledger.state.agreements.values()]
    assert statuses == ["amended", "withdrawn", "expired"]


def test_policy_that_differs_from_enforced_terms_is_rejected(ledger):
    valid_proposal = ledger.build_agreement_proposal()
    ledger.submit(1, valid_proposal)
    ledger.submit(1, kinds.ProposeAgreement(**vars(valid_proposal) | {"promotion_quorum": 1}))
    ledger.submit(1, kinds.ProposeAgreement(**vars(valid_proposal) | {"policy": "\udcff"}))
    assert ledger.state.policy(1).effective_promotion_quorum == 3
    for agreement_id in (2, 3):
        with pytest.raises(IntegrityError, match="Do not sign it"):
            ledger.state.policy(agreement_id)


def test_champion_at_returns_champion_for_each_timestamp(ledger):
    state = ledger.state
    agreement_id = ledger.create_agreement()
    times = [ledger.now]
    ledger.publish_version(agreement_id)
    ledger.publish_version(agreement_id)
    for kind, number in (
        (kinds.Promote, 1),
        (kinds.Promote, 2),
        (kinds.RollBack, 1),
        (kinds.Revoke, 1),
    ):
        ledger.advance_time(10)
        ledger.submit_as_each((5, 1, 3), state.vote(kind, "fraud", number))
        times.append(ledger.now)
    champions = [state.champion_at("fraud", time + 9) for time in times]
    assert [champion and champion.number for champion in champions] == [None, 1, 2, 1, None]
    assert state.list_champion_changes("fraud")[0].voters == (1, 3, 5)
    assert "revoked" in ledger.expect_rejection(1, state.vote(kinds.Promote, "fraud", 1)).cause


def test_stale_vote_is_rejected_after_rollback(ledger):
    promotion = ledger.state.vote(
        kinds.Promote, "fraud", ledger.publish_version(ledger.create_agreement())
    )
    stale_vote = ledger.sign_statement(4, promotion)
    ledger.submit_as_each((1, 2, 3), promotion)
    ledger.submit_as_each((1, 2, 3), ledger.state.vote(kinds.RollBack, "fraud", 0))
    assert "vote again" in ledger.try_submit(stale_vote).remedy
    assert ledger.state.champion_at("fraud") is None


def test_vote_of_removed_member_does_not_count(ledger):
    promotion = ledger.state.vote(
        kinds.Promote, "fraud", ledger.publish_version(ledger.create_agreement())
    )
    ledger.submit_as_each((4, 5), promotion)
    ledger.submit_as_each((1, 2, 3), kinds.Remove(5, 0))
    ledger.submit(1, promotion)
    assert ledger.state.champion_at("fraud") is None


def test_remaining_participants_can_revoke_after_agreement_ends(ledger):
    agreement_id = ledger.create_agreement(promotion_quorum=5)
    ledger.submit_as_each(
        range(1, 6), ledger.state.vote(kinds.Promote, "fraud", ledger.publish_version(agreement_id))
    )
    revocation = ledger.state.vote(kinds.Revoke, "fraud", 1)
    ledger.submit_as_each(range(1, 5), revocation)
    ledger.submit(5, kinds.Withdraw(agreement_id))
    ledger.submit(1, revocation)
    assert ledger.state.get_version("fraud", 1).revocation_record


def test_report_requires_shared_hyperparameters(ledger):
    ledger.submit(1, kinds.RegisterLocal("own", DIGEST))
    report = kinds.Report("own", 1, DIGEST, helped=True)
    assert "No other member has shared" in ledger.expect_rejection(2, report).cause
    ledger.submit(1, kinds.Share("own", 1, DIGEST, '{"depth":4}'))
    ledger.submit(2, report)
    version = ledger.state.get_version("own", 1)
    assert (version.hyperparameters, version.reports) == ('{"depth":4}', {2: True})


def test_membership_vote_resets_application_limit(anvil):
    ledger = DifferentialLedger(anvil)
    for number in range(MAX_APPLICATIONS):
        ledger.submit(KeySigner(), kinds.Apply(f"applicant-{number}", DIGEST))
    applicant = ledger.create_key()
    assert (
        "64 applications" in ledger.expect_rejection(applicant, kinds.Apply("late", DIGEST)).cause
    )
    ledger.submit_as_each(
        [1, 2, 3], kinds.ReplaceHub(ledger.state.hub.address, "https://hub.example", 0)
    )
    ledger.submit(applicant, kinds.Apply("late", DIGEST))
