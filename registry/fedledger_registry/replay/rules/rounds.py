"""The rules of `Rounds.sol`: a round from its proposal to a published version or an abort."""

from dataclasses import replace

from fedledger_registry.replay.entries import Round, RoundAbort, RoundStatus, Version
from fedledger_registry.replay.revert_reasons import require
from fedledger_registry.replay.rules.agreements import require_in_force, require_participant
from fedledger_registry.replay.rules.context import RuleContext
from fedledger_registry.replay.rules.versions import allocate_version_number
from fedledger_registry.statements import kinds
from fedledger_registry.statements.values import ZERO_DIGEST


def propose_round(context: RuleContext, proposal: kinds.ProposeRound) -> None:
    """Open a round for `proposal`, and charge its privacy budget to the agreement."""
    state = context.state
    agreement = require_participant(context, proposal.agreement)
    terms = agreement.terms
    require_in_force(context, agreement)
    require(agreement.round_count < terms.max_rounds, "RoundsSpent", agreement.id, terms.max_rounds)
    require(
        context.now < proposal.join_deadline <= proposal.deadline <= terms.expiry, "BadDeadlines"
    )
    remaining_budget = kinds.TOTAL_BUDGET - agreement.spent_budget
    require(proposal.budget <= remaining_budget, "BudgetSpent", agreement.id, remaining_budget)
    state.agreements[agreement.id] = replace(
        agreement,
        round_count=agreement.round_count + 1,
        spent_budget=agreement.spent_budget + proposal.budget,
    )
    round_id = len(state.rounds) + 1
    open_round_ids = [round_.id for round_ in state.list_open_rounds(context.now)]
    state.unfinished_round_ids = frozenset([round_id, *open_round_ids])
    state.rounds[round_id] = Round(
        id=round_id,
        agreement=agreement.id,
        model=agreement.model,
        plan=proposal.plan,
        join_deadline=proposal.join_deadline,
        deadline=proposal.deadline,
        budget=proposal.budget,
        participants=agreement.participants,
        quorum=terms.round_quorum,
        proposer=context.member,
        proposal_record=context.record,
    )


def join_round(context: RuleContext, join: kinds.Join) -> None:
    """Add the signer to the round's roster."""
    round_ = _require_no_response(context, join.round)
    require_in_force(context, context.state.agreements[round_.agreement])
    _store_response(context, replace(round_, joins={**round_.joins, context.member: join}))


def close_roster(context: RuleContext, statement: kinds.CloseRoster) -> None:
    """Record that the join deadline has passed by the chain's clock, so the roster is final."""
    round_ = _require_pending_result(context, statement.round)
    context.state.rounds[round_.id] = replace(round_, recorded_status=RoundStatus.TRAINING)


def decline_round(context: RuleContext, decline: kinds.Decline) -> None:
    """Record `decline`. The round aborts if the signer had joined or the quorum is unreachable."""
    if _get_status(context, decline.round) is not RoundStatus.JOINING:
        round_ = _require_pending_result(context, decline.round)
    elif context.member in context.state.rounds[decline.round].joins:
        round_ = context.state.rounds[decline.round]
    else:
        round_ = _require_no_response(context, decline.round)
    round_ = replace(round_, declines={**round_.declines, context.member: decline.reason})
    candidate_count = len(round_.participants) - len(round_.declines)
    if context.member in round_.joins or candidate_count < round_.quorum:
        _abort_round(context, round_, RoundAbort("declined", tuple(sorted(round_.declines))))
    else:
        _store_response(context, round_)


def submit_result(context: RuleContext, result: kinds.Push) -> None:
    """Record `result`. A different digest aborts the round, and the last equal one publishes it."""
    state = context.state
    digest = result.digest
    round_ = _require_pending_result(context, result.round)
    require(digest != ZERO_DIGEST, "EmptyDigest")
    results = {**round_.results, context.member: result}
    round_ = replace(round_, results=results, recorded_status=RoundStatus.TRAINING)
    if any(other.digest != digest for other in results.values()):
        _abort_round(context, round_, RoundAbort("disagreement", tuple(sorted(results))))
        return
    if len(results) == len(round_.joins):
        number = allocate_version_number(state, round_.model)
        state.versions[round_.model, number] = Version(
            round_.model, number, digest, context.record, round_.id, round_.agreement
        )
        state.version_keys_by_digest[digest] = (
            *state.version_keys_by_digest.get(digest, ()),
            (round_.model, number),
        )
        state.published_round_count += 1
        round_ = replace(round_, recorded_status=RoundStatus.PUBLISHED, version=number)
    state.rounds[round_.id] = round_


def _get_status(context: RuleContext, round_id: int) -> RoundStatus | None:
    round_ = context.state.rounds.get(round_id)
    return round_.get_status(context.now) if round_ else None


def _require_no_response(context: RuleContext, round_id: int) -> Round:
    """Return the round if it is joining and the signer can still join or decline it."""
    require(_get_status(context, round_id) is RoundStatus.JOINING, "NotJoining", round_id)
    round_ = context.state.rounds[round_id]
    member = context.member
    require(member in round_.participants, "NotParticipant", member, round_.agreement)
    has_responded = member in round_.joins or member in round_.declines
    require(not has_responded, "AlreadyAnswered", member, round_id)
    return round_


def _require_pending_result(context: RuleContext, round_id: int) -> Round:
    """Return the round if it is training and lacks the signer's result."""
    require(_get_status(context, round_id) is RoundStatus.TRAINING, "NotTraining", round_id)
    round_ = context.state.rounds[round_id]
    is_pending = context.member in round_.joins and context.member not in round_.results
    require(is_pending, "NotAwaited", round_id, context.member)
    return round_


def _store_response(context: RuleContext, round_: Round) -> None:
    """Store `round_`, closing its roster if every participant has joined or declined."""
    if len(round_.joins) + len(round_.declines) == len(round_.participants):
        round_ = replace(round_, recorded_status=RoundStatus.TRAINING)
    context.state.rounds[round_.id] = round_


def _abort_round(context: RuleContext, round_: Round, abort: RoundAbort) -> None:
    context.state.rounds[round_.id] = replace(
        round_, recorded_status=RoundStatus.ABORTED, recorded_abort=abort
    )
