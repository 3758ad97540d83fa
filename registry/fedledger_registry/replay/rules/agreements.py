"""The rules of `Agreements.sol`: proposing, signing, amending and ending agreements."""

from dataclasses import replace

from fedledger_registry.replay.entries import Agreement, AgreementStatus, RegisteredModel
from fedledger_registry.replay.revert_reasons import require
from fedledger_registry.replay.rules.context import RuleContext, require_valid_name
from fedledger_registry.replay.state import State
from fedledger_registry.statements import kinds

# The ranges of the contract's storage types: uint24 and uint40.
_MAX_ROUNDS = 2**24 - 1
_MAX_EXPIRY = 2**40 - 1
_BITMAP_BITS = 256


def propose_agreement(context: RuleContext, terms: kinds.ProposeAgreement) -> None:
    """Add an unsigned agreement with `terms`."""
    state = context.state
    agreement_id = len(state.agreements) + 1
    participants = frozenset(bit for bit in range(_BITMAP_BITS) if terms.participants >> bit & 1)
    require_valid_name(terms.model)
    require(
        participants <= state.active_member_ids
        and 0 < terms.round_quorum <= len(participants)
        and 0 < terms.promotion_quorum <= len(participants)
        and 0 < terms.max_rounds <= _MAX_ROUNDS
        and context.now < terms.expiry <= _MAX_EXPIRY,
        "BadTerms",
    )
    require(context.member in participants, "NotParticipant", context.member, agreement_id)
    if terms.amends:
        require_participant(context, terms.amends)
    _require_governing_members(state, terms.model, participants)
    state.agreements[agreement_id] = Agreement(
        agreement_id, terms, participants, context.member, context.record
    )


def sign_agreement(context: RuleContext, signature: kinds.SignAgreement) -> None:
    """Add the signer's `signature`. The agreement takes effect with the last signature."""
    state = context.state
    agreement = require_participant(context, signature.agreement)
    require(
        agreement.get_status(context.now) is AgreementStatus.PROPOSED, "NotProposed", agreement.id
    )
    require(signature.digest == agreement.digest, "WrongPolicy", agreement.id)
    require(context.member not in agreement.signatures, "AlreadyVoted", context.member)
    _require_governing_members(state, agreement.model, agreement.participants)
    signatures = {**agreement.signatures, context.member: context.record}
    agreement = replace(agreement, signatures=signatures)
    state.agreements[agreement.id] = agreement
    if signatures.keys() == agreement.participants:
        _activate_agreement(state, agreement)


def withdraw_from_agreement(context: RuleContext, withdrawal: kinds.Withdraw) -> None:
    """End the agreement if it is open, and remove the signer from its governing members."""
    state = context.state
    agreement = require_participant(context, withdrawal.agreement)
    _end_agreement(state, agreement.id, AgreementStatus.WITHDRAWN, context.now)
    state.agreements[agreement.id] = replace(
        state.agreements[agreement.id],
        withdrawn_members=agreement.withdrawn_members | {context.member},
    )


def require_participant(context: RuleContext, agreement_id: int) -> Agreement:
    """Return the agreement, or reject a signer who is not a participant or has withdrawn."""
    agreement = context.state.agreements.get(agreement_id)
    is_participant = (
        agreement and context.member in agreement.participants - agreement.withdrawn_members
    )
    require(is_participant, "NotParticipant", context.member, agreement_id)
    return context.state.agreements[agreement_id]


def require_in_force(context: RuleContext, agreement: Agreement) -> None:
    """Reject the statement unless `agreement` is in force at its block timestamp."""
    require(
        agreement.get_status(context.now) is AgreementStatus.IN_FORCE, "NotInForce", agreement.id
    )


def get_model_or_default(state: State, model: str) -> RegisteredModel:
    """Return the registry entry of `model`, or an empty entry if the name has never been used."""
    return state.models.get(model, RegisteredModel(model))


def _require_governing_members(state: State, model: str, participants: frozenset[int]) -> None:
    # Without this check, a member could take control of a model's champion through an agreement
    # in which it is the only participant.
    governing_id = get_model_or_default(state, model).agreement
    require(state.get_governing_members(model) <= participants, "StewardsMissing", governing_id)


def _activate_agreement(state: State, agreement: Agreement) -> None:
    state.agreements[agreement.id] = replace(agreement, recorded_status=AgreementStatus.IN_FORCE)
    if agreement.terms.amends:
        now = max(record.time for record in agreement.signatures.values())
        _end_agreement(state, agreement.terms.amends, AgreementStatus.AMENDED, now)
    model = get_model_or_default(state, agreement.model)
    state.models[model.name] = replace(model, agreement=agreement.id, epoch=model.epoch + 1)


def _end_agreement(
    state: State, agreement_id: int, final_status: AgreementStatus, now: int
) -> None:
    agreement = state.agreements[agreement_id]
    if agreement.get_status(now).is_open:
        state.agreements[agreement_id] = replace(agreement, recorded_status=final_status)
