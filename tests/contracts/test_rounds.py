"""The rules for training rounds."""

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.replay.entries import RoundAbort
from fedledger_registry.statements import kinds
from tests.support.differential import DIGEST

MEMBER_IDS = range(1, 6)


def build_result(round_id, digest=DIGEST):
    return kinds.Push(round_id, DIGEST, digest)


def test_last_matching_result_publishes_version(ledger):
    round_id = ledger.propose_round(ledger.create_agreement(), MEMBER_IDS)
    ledger.submit_as_each((5, 2, 4, 1), build_result(round_id))
    assert not ledger.state.versions
    ledger.submit(3, build_result(round_id))
    assert ledger.state.get_round(round_id).get_status(ledger.now) == "published"
    assert ledger.state.get_version("fraud", 1).digest == DIGEST


def test_single_participant_can_publish_version(ledger):
    assert ledger.publish_version(ledger.create_agreement([2])) == 1


def test_different_digests_abort_round(ledger):
    round_id = ledger.propose_round(ledger.create_agreement(), MEMBER_IDS)
    ledger.submit(1, build_result(round_id))
    ledger.submit(2, build_result(round_id, compute_sha256(b"other")))
    assert ledger.state.get_round(round_id).abort(ledger.now) == RoundAbort("disagreement", (1, 2))
    assert "it has ended" in ledger.expect_rejection(3, build_result(round_id)).cause


def test_deadline_aborts_round_and_names_missing_member(ledger):
    round_id = ledger.propose_round(ledger.create_agreement(), MEMBER_IDS)
    ledger.submit_as_each((1, 2, 3, 5), build_result(round_id))
    ledger.advance_time(200)
    assert ledger.state.get_round(round_id).abort(ledger.now) == RoundAbort("deadline", (4,))
    assert "it has ended" in ledger.expect_rejection(4, build_result(round_id)).cause


def test_result_for_published_round_is_rejected(ledger):
    agreement_id = ledger.create_agreement()
    ledger.publish_version(agreement_id)
    ledger.propose_round(agreement_id, MEMBER_IDS)
    assert "Round 1 is not training" in ledger.expect_rejection(1, build_result(1)).cause


def test_roster_closes_at_join_deadline_only_with_quorum(ledger):
    agreement_id = ledger.create_agreement(round_quorum=3)
    round_with_quorum = ledger.propose_round(agreement_id, (1, 2, 4))
    round_without_quorum = ledger.propose_round(agreement_id, (1, 2))
    error = ledger.expect_rejection(1, kinds.CloseRoster(round_with_quorum))
    assert "roster is still open" in error.cause
    ledger.advance_time(100)
    error = ledger.expect_rejection(3, kinds.Join(round_with_quorum, DIGEST, DIGEST))
    assert "not open for joining" in error.cause
    ledger.submit(1, kinds.CloseRoster(round_with_quorum))
    ledger.submit_as_each((1, 2, 4), build_result(round_with_quorum))
    assert ledger.state.get_round(round_with_quorum).version == 1
    abort = ledger.state.get_round(round_without_quorum).abort(ledger.now)
    assert abort == RoundAbort("no_quorum", (3, 4, 5))


def test_decline_aborts_round_only_if_member_is_required(ledger):
    round_id = ledger.propose_round(ledger.create_agreement(round_quorum=4), (1, 2, 3, 4))
    ledger.submit(5, kinds.Decline(round_id, kinds.DeclineReason.NO_DATA))
    assert ledger.state.get_round(round_id).recorded_status == "training"
    ledger.submit(2, kinds.Decline(round_id, kinds.DeclineReason.TOTALS_ALTERED))
    assert ledger.state.get_round(round_id).abort(ledger.now) == RoundAbort("declined", (2, 5))


def test_privacy_budget_is_not_refunded_and_cannot_be_exceeded(ledger):
    agreement_id = ledger.create_agreement()

    def build_proposal(budget):
        return kinds.ProposeRound(agreement_id, "{}", ledger.now + 1, ledger.now + 2, budget)

    ledger.submit(1, build_proposal(700_000))
    ledger.advance_time(5)
    assert ledger.state.get_round(1).abort(ledger.now)
    assert "only 300000 millionths" in ledger.expect_rejection(2, build_proposal(300_001)).cause
    ledger.submit(2, build_proposal(300_000))
    assert "only 0 millionths" in ledger.expect_rejection(1, build_proposal(1)).cause


def test_proposal_beyond_max_rounds_is_rejected(ledger):
    agreement_id = ledger.create_agreement(max_rounds=1)
    ledger.propose_round(agreement_id)
    second_proposal = kinds.ProposeRound(agreement_id, "{}", ledger.now + 1, ledger.now + 2)
    assert "used its 1 rounds" in ledger.expect_rejection(1, second_proposal).cause


def test_five_member_round_costs_at_most_160_000_gas_per_member(ledger):
    # The worst case: a first round, one transaction per statement, and concurrent signing.
    agreement_id = ledger.create_agreement()
    ledger.gas_used.clear()
    ledger.submit(
        1, kinds.ProposeRound(agreement_id, "p" * 400, ledger.now + 100, ledger.now + 200)
    )
    for statement in (kinds.Join(1, DIGEST, DIGEST), build_result(1)):
        for signed in [ledger.sign_statement(member, statement) for member in MEMBER_IDS]:
            assert ledger.try_submit(signed) is None
    assert ledger.state.get_round(1).version == 1
    assert len(ledger.gas_used) == 11
    print("gas per member:", sum(ledger.gas_used) / 5)
    assert 11 * 21_000 < sum(ledger.gas_used) <= 5 * 160_000
