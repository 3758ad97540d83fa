"""The rules of `Membership.sol`, and those for challenge responses and seals in `Ledger.sol`."""

from dataclasses import replace

from fedledger_registry.replay.entries import MAX_MEMBERS, Member, MemberStatus, RegisteredHub
from fedledger_registry.replay.revert_reasons import require
from fedledger_registry.replay.rules.context import (
    RuleContext,
    require_current_epoch,
    require_recent_head,
    require_valid_name,
)
from fedledger_registry.replay.state import State
from fedledger_registry.statements import kinds
from fedledger_registry.statements.values import ZERO_ADDRESS

MAX_CLOCK_SKEW = 60
"""The seconds by which a seal's date may be later than the block timestamp."""

MAX_APPLICATIONS = 64
"""The limit on applications per epoch. Anyone can apply, but only members can end an epoch."""


def add_application(context: RuleContext, application: kinds.Apply) -> None:
    """Open `application` for the signer's address."""
    state = context.state
    account = context.record.signed.payload.signer
    _require_unused_key(state, account)
    # An application is immutable. Otherwise earlier votes could admit a different name or key.
    require(account not in state.applications, "KeyTaken", account)
    _require_available_name(state, application.name)
    require(state.application_count < MAX_APPLICATIONS, "TooManyApplications", MAX_APPLICATIONS)
    state.applications[account] = application
    state.application_count += 1


def admit_member(context: RuleContext, vote: kinds.Admit) -> None:
    """Count `vote`, and admit the applicant if it reaches a majority."""
    state = context.state
    require(vote.applicant in state.applications, "NoApplication", vote.applicant)
    application = state.applications[vote.applicant]
    _require_unused_key(state, vote.applicant)
    _require_available_name(state, application.name)
    require(len(state.members) < MAX_MEMBERS, "ConsortiumFull", MAX_MEMBERS)
    if _cast_membership_vote(context, vote.epoch):
        member = Member(
            len(state.members) + 1, application.name, vote.applicant, application.exchange_key
        )
        state.members[member.id] = member
        state.member_ids_by_address[vote.applicant] = member.id
        del state.applications[vote.applicant]


def suspend_member(context: RuleContext, vote: kinds.Suspend) -> None:
    """Count `vote`, and suspend the member if it reaches a majority."""
    _require_status(context.state, vote.member, MemberStatus.ACTIVE)
    _require_other_active_member(context.state, vote.member)
    if _cast_membership_vote(context, vote.epoch):
        _set_status(context.state, vote.member, MemberStatus.SUSPENDED)


def reinstate_member(context: RuleContext, vote: kinds.Reinstate) -> None:
    """Count `vote`, and end the member's suspension if it reaches a majority."""
    _require_status(context.state, vote.member, MemberStatus.SUSPENDED)
    if _cast_membership_vote(context, vote.epoch):
        _set_status(context.state, vote.member, MemberStatus.ACTIVE)


def remove_member(context: RuleContext, vote: kinds.Remove) -> None:
    """Count `vote`, and remove the member permanently if it reaches a majority."""
    _require_status(context.state, vote.member, MemberStatus.ACTIVE, MemberStatus.SUSPENDED)
    _require_other_active_member(context.state, vote.member)
    if _cast_membership_vote(context, vote.epoch):
        _set_status(context.state, vote.member, MemberStatus.REMOVED)


def leave_consortium(context: RuleContext, _: kinds.Leave) -> None:
    """End the signer's membership permanently."""
    _require_other_active_member(context.state, context.member)
    _set_status(context.state, context.member, MemberStatus.LEFT)
    _increment_epoch(context)


def rotate_keys(context: RuleContext, keys: kinds.RotateKeys) -> None:
    """Replace the signer's keys with `keys`."""
    # The epoch is unchanged. Otherwise one member could invalidate every open vote by rotating its
    # keys repeatedly.
    _require_unused_key(context.state, keys.account)
    _set_keys(context.state, context.member, keys.account, keys.exchange_key)
    context.state.membership_changed_at = context.now


def replace_keys(context: RuleContext, vote: kinds.ReplaceKeys) -> None:
    """Count `vote`, and replace the member's keys if it reaches a majority."""
    _require_status(context.state, vote.member, MemberStatus.ACTIVE, MemberStatus.SUSPENDED)
    _require_unused_key(context.state, vote.account)
    if _cast_membership_vote(context, vote.epoch):
        _set_keys(context.state, vote.member, vote.account, vote.exchange_key)


def replace_hub(context: RuleContext, vote: kinds.ReplaceHub) -> None:
    """Count `vote`, and replace the hub if it reaches a majority."""
    if _cast_membership_vote(context, vote.epoch):
        context.state.hub = RegisteredHub(vote.account, vote.url)


def record_challenge_response(context: RuleContext, response: kinds.Answer) -> None:
    """Index `response`, so that the hub can look it up."""
    context.state.challenge_responses[context.member, response.answer] = context.record


def record_seal(context: RuleContext, seal: kinds.Seal) -> None:
    """Add the signer to `seal`. Only the first signature needs a recent head and a valid date."""
    signatures = context.state.seals.get(seal, {})
    if not signatures:
        require_recent_head(context.state, seal.head)
        require(seal.date <= context.now + MAX_CLOCK_SKEW, "BadDate")
    require(context.member not in signatures, "AlreadyVoted", context.member)
    context.state.seals[seal] = {**signatures, context.member: context.record}


def _cast_membership_vote(context: RuleContext, epoch: int) -> bool:
    """Count the vote and return whether it reached a majority, which starts a new epoch."""
    require_current_epoch(epoch, context.state.epoch)
    has_passed = bool(context.cast_vote(context.state.active_member_ids, context.state.majority))
    if has_passed:
        _increment_epoch(context)
    return has_passed


def _increment_epoch(context: RuleContext) -> None:
    context.state.epoch += 1
    context.state.application_count = 0
    context.state.membership_changed_at = context.now


def _require_unused_key(state: State, account: str) -> None:
    require(
        account != ZERO_ADDRESS and account not in state.member_ids_by_address, "KeyTaken", account
    )


def _require_available_name(state: State, name: str) -> None:
    require_valid_name(name)
    require(all(member.name != name for member in state.members.values()), "NameTaken")


def _require_status(state: State, member_id: int, *allowed_statuses: MemberStatus) -> None:
    member = state.members.get(member_id)
    require(member and member.status in allowed_statuses, "WrongStanding", member_id)


def _require_other_active_member(state: State, member_id: int) -> None:
    require(state.active_member_ids - {member_id}, "LastMember")


def _set_status(state: State, member_id: int, status: MemberStatus) -> None:
    state.members[member_id] = replace(state.members[member_id], status=status)


def _set_keys(state: State, member_id: int, account: str, exchange_key: str) -> None:
    member = state.members[member_id]
    state.members[member_id] = replace(member, address=account, exchange_key=exchange_key)
    state.member_ids_by_address[account] = member_id
