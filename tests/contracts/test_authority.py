"""Authorization: every statement type, signed by keys that lack the permission for it."""

import pytest

from fedledger_registry.errors import ForbiddenError
from fedledger_registry.ledger import abi
from fedledger_registry.statements import kinds
from tests.support.differential import DIGEST, DifferentialLedger


@pytest.fixture
def scenario(anvil):
    """A ledger, and a statement of each type that member 1 can validly submit to it.

    Members 1 to 5 have an agreement. Member 6 is not in it, 7 is removed and 8 is suspended.
    """
    ledger = DifferentialLedger(anvil, founder_count=8)
    state = ledger.state
    applicant = ledger.create_key()
    participant_ids = range(1, 6)
    ledger.submit_as_each(participant_ids, kinds.Remove(7, 0))
    ledger.submit_as_each(range(1, 5), kinds.Suspend(8, 1))
    ledger.submit(applicant, kinds.Apply("newcomer", DIGEST))
    agreement_id = ledger.create_agreement(participant_ids)
    for _ in range(2):
        number = ledger.publish_version(agreement_id)
        ledger.submit_as_each((1, 2, 3), state.vote(kinds.Promote, "fraud", number))
    ledger.publish_version(agreement_id)
    ledger.submit(1, kinds.RegisterLocal("fraud", DIGEST))
    ledger.submit(2, kinds.RegisterLocal("fraud", DIGEST, "{}"))
    ledger.submit(1, ledger.build_agreement_proposal(participant_ids, model="next"))
    joining_round_id = ledger.propose_round(agreement_id)
    training_round_id = ledger.propose_round(agreement_id, participant_ids)
    epoch = state.epoch
    statements = [
        kinds.Admit(applicant.address, epoch),
        kinds.Suspend(6, epoch),
        kinds.Reinstate(8, epoch),
        kinds.Remove(6, epoch),
        kinds.Leave(),
        kinds.RotateKeys(ledger.create_key().address, DIGEST),
        kinds.ReplaceKeys(6, ledger.create_key().address, DIGEST, epoch),
        kinds.ReplaceHub(ledger.create_key().address, "https://hub.example", epoch),
        kinds.Answer(DIGEST),
        kinds.Seal(state.head, ledger.now, DIGEST),
        ledger.build_agreement_proposal(participant_ids),
        kinds.SignAgreement(2, state.get_agreement(2).digest),
        kinds.Withdraw(agreement_id),
        kinds.ProposeRound(agreement_id, "{}", ledger.now + 10, ledger.now + 20),
        kinds.Join(joining_round_id, DIGEST, DIGEST),
        kinds.CloseRoster(training_round_id),
        kinds.Decline(joining_round_id, kinds.DeclineReason.NO_DATA),
        kinds.Push(training_round_id, DIGEST, DIGEST),
        kinds.RegisterLocal("fraud", DIGEST),
        kinds.Share("fraud", 4, DIGEST, "{}"),
        kinds.Report("fraud", 5, DIGEST, helped=True),
        kinds.Acknowledge("fraud", 3, DIGEST),
        state.vote(kinds.Promote, "fraud", 3),
        state.vote(kinds.RollBack, "fraud", 1),
        state.vote(kinds.Revoke, "fraud", 2),
    ]
    yield ledger, {type(statement): statement for statement in statements}
    ledger.assert_states_match()


def test_statements_require_current_key_of_active_member(scenario):
    ledger, statements = scenario
    assert set(statements) == set(kinds.KINDS) - {kinds.Apply}
    old_key = ledger.get_member_key(5)
    new_key = ledger.create_key()
    ledger.submit(5, kinds.RotateKeys(new_key.address, DIGEST))
    ledger.submit(6, kinds.Leave())
    applicant = ledger.keys[statements[kinds.Admit].applicant]
    inactive_member_ids = (6, 7, 8)
    for signer in (ledger.create_key(), applicant, *inactive_member_ids, old_key):
        for statement in statements.values():
            error = ledger.expect_rejection(signer, statement)
            assert isinstance(error, ForbiddenError)
            assert "not the key of an active member" in error.cause


def test_authorized_member_can_submit_every_statement_type(scenario):
    ledger, statements = scenario
    for statement in statements.values():
        calldata = abi.encode_submit_call(
            [abi.to_contract_struct(ledger.sign_statement(1, statement))]
        )
        assert "result" in ledger.simulate_call(calldata)


def test_non_participant_cannot_act_on_agreement(scenario):
    ledger, statements = scenario
    for kind in (
        *(kinds.ProposeAgreement, kinds.SignAgreement, kinds.Withdraw, kinds.ProposeRound),
        *(kinds.Join, kinds.Decline, kinds.Acknowledge),
        *(kinds.Promote, kinds.RollBack, kinds.Revoke),
    ):
        assert "not a participant" in ledger.expect_rejection(6, statements[kind]).cause
    for kind in (kinds.Push, kinds.CloseRoster):
        assert "expects no result" in ledger.expect_rejection(6, statements[kind]).cause
    error = ledger.expect_rejection(6, statements[kinds.Share])
    assert "not a local version of member 6" in error.cause


@pytest.mark.parametrize(
    ("kind", "quorum"),
    [
        *((kind, 4) for kind in (kinds.Admit, kinds.Suspend, kinds.Reinstate, kinds.Remove)),
        *((kind, 4) for kind in (kinds.ReplaceKeys, kinds.ReplaceHub)),
        *((kind, 3) for kind in (kinds.Promote, kinds.RollBack, kinds.Revoke)),
    ],
)
def test_repeated_votes_below_quorum_change_nothing(scenario, kind, quorum):
    ledger, statements = scenario
    state = ledger.state

    def copy_voted_state():
        return dict(state.members), state.hub, dict(state.models), dict(state.versions)

    initial_state = copy_voted_state()
    ledger.submit_as_each(range(1, quorum), statements[kind])
    assert copy_voted_state() == initial_state

    # A member does not get a second vote by rotating its keys.
    ledger.submit(1, kinds.RotateKeys(ledger.create_key().address, DIGEST))
    state_after_rotation = copy_voted_state()
    assert "already voted" in ledger.expect_rejection(1, statements[kind]).cause
    assert copy_voted_state() == state_after_rotation
    ledger.assert_states_match()

    ledger.submit(quorum, statements[kind])
    assert copy_voted_state() != state_after_rotation


def test_single_member_agreement_cannot_take_over_governed_model(ledger):
    ledger.create_agreement()
    error = ledger.expect_rejection(1, ledger.build_agreement_proposal([1]))
    assert "governed by agreement 1" in error.cause


def test_submit_is_the_only_state_changing_function():
    functions = [
        entry for entry in abi.ABI if entry["type"] not in ("error", "event", "constructor")
    ]
    names = [function["name"] for function in functions if function["stateMutability"] != "view"]
    assert names == ["submit"]
