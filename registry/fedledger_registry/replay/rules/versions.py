"""The rules of `ModelRegistry.sol`: local versions, acknowledgements and votes on a champion."""

from dataclasses import replace

from fedledger_registry.replay.entries import ChampionChange, RegisteredModel, Version
from fedledger_registry.replay.revert_reasons import require
from fedledger_registry.replay.rules.agreements import (
    get_model_or_default,
    require_in_force,
    require_participant,
)
from fedledger_registry.replay.rules.context import (
    RuleContext,
    require_current_epoch,
    require_valid_name,
)
from fedledger_registry.replay.state import State
from fedledger_registry.statements import kinds
from fedledger_registry.statements.values import ZERO_DIGEST


def allocate_version_number(state: State, model_name: str) -> int:
    """Increment the version count of `model_name` in `state`, and return the new number."""
    model = get_model_or_default(state, model_name)
    number = model.version_count + 1
    state.models[model_name] = replace(model, version_count=number)
    return number


def register_local_version(context: RuleContext, statement: kinds.RegisterLocal) -> None:
    """Add a local version whose author is the signer."""
    require_valid_name(statement.model)
    require(statement.digest != ZERO_DIGEST, "EmptyDigest")
    version = Version(
        statement.model,
        allocate_version_number(context.state, statement.model),
        statement.digest,
        context.record,
        author=context.member,
        hyperparameters=statement.hyperparameters,
    )
    _store_version(context, version)


def share_hyperparameters(context: RuleContext, statement: kinds.Share) -> None:
    """Attach hyperparameters to one of the signer's local versions."""
    version = _require_version(context, statement)
    require(version.author == context.member, "NotAuthor", version.number, context.member)
    require(not version.hyperparameters, "AlreadyShared", version.number)
    _store_version(context, replace(version, hyperparameters=statement.hyperparameters))


def record_report(context: RuleContext, report: kinds.Report) -> None:
    """Record whether another member's shared hyperparameters helped the signer."""
    version = _require_version(context, report)
    is_shared_by_other = version.hyperparameters and version.author != context.member
    require(is_shared_by_other, "NothingShared", version.number)
    reports = {**version.reports, context.member: report.helped}
    _store_version(context, replace(version, reports=reports))


def record_acknowledgement(context: RuleContext, statement: kinds.Acknowledge) -> None:
    """Record that the signer pulled a global version. Its first acknowledgement is kept."""
    version = _require_global_version(context, statement)
    may_pull = context.member in context.state.pullers(version.agreement or 0)
    require(may_pull, "NotParticipant", context.member, version.agreement)
    pulls = {context.member: context.record, **version.pulls}
    _store_version(context, replace(version, pulls=pulls))


def promote_version(context: RuleContext, vote: kinds.Promote) -> None:
    """Count `vote`, and make the version the champion if it reaches the promotion quorum."""
    _require_global_version(context, vote)
    model = _require_voter(context, vote)
    agreement = context.state.agreements[model.agreement]
    require_in_force(context, agreement)
    require(model.champion != vote.version, "AlreadyChampion")
    eligible_voters = context.state.get_governing_members(vote.model)
    if voters := context.cast_vote(eligible_voters, agreement.terms.promotion_quorum):
        _set_champion(context, model, "promoted", vote.version, voters)


def roll_back_champion(context: RuleContext, vote: kinds.RollBack) -> None:
    """Count `vote`. If it passes, restore a former champion, or for version 0 leave none."""
    if vote.version or vote.digest != ZERO_DIGEST:
        require(
            _require_global_version(context, vote).champion_status, "NeverChampion", vote.version
        )
    model = _require_voter(context, vote)
    require((model.champion or 0) != vote.version, "AlreadyChampion")
    if voters := _cast_demotion_vote(context, model):
        _set_champion(context, model, "rolled_back", vote.version or None, voters)


def revoke_version(context: RuleContext, vote: kinds.Revoke) -> None:
    """Revoke a local version on its author's `vote`, or a global version once `vote` passes."""
    version = _require_version(context, vote)
    if version.author:
        require(version.author == context.member, "NotAuthor", version.number, context.member)
    else:
        model = _require_voter(context, vote)
        if not (voters := _cast_demotion_vote(context, model)):
            return
        if model.champion == version.number:
            _set_champion(context, model, "revoked", None, voters)
    # The entry is read again because `_set_champion` may have replaced it.
    version = context.state.versions[vote.model, vote.version]
    _store_version(context, replace(version, revocation_record=context.record))


def _require_version(context: RuleContext, reference: kinds.VersionStatement) -> Version:
    """Return the version if it exists with the statement's digest and is not revoked."""
    key = (reference.model, reference.version)
    candidate = context.state.versions.get(key)
    require(candidate and candidate.digest == reference.digest, "UnknownVersion", reference.version)
    version = context.state.versions[key]
    require(not version.revocation_record, "VersionRevoked", version.number)
    return version


def _require_global_version(context: RuleContext, reference: kinds.VersionStatement) -> Version:
    version = _require_version(context, reference)
    require(version.agreement, "NotGlobal", version.number)
    return version


def _require_voter(context: RuleContext, vote: kinds.VersionVote) -> RegisteredModel:
    """Return the model if the signer is in its governing agreement and `vote` is not stale."""
    model = get_model_or_default(context.state, vote.model)
    require_participant(context, model.agreement)
    require_current_epoch(vote.epoch, model.epoch)
    return model


def _cast_demotion_vote(context: RuleContext, model: RegisteredModel) -> tuple[int, ...]:
    """Count a vote to roll back or revoke, and return the voters if it passes.

    The quorum is capped at the number of governing members, so that they can still retire a bad
    model after the agreement has ended.
    """
    eligible_voters = context.state.get_governing_members(model.name)
    quorum = context.state.agreements[model.agreement].terms.promotion_quorum
    return context.cast_vote(eligible_voters, min(quorum, len(eligible_voters)))


def _set_champion(
    context: RuleContext,
    model: RegisteredModel,
    action: str,
    champion: int | None,
    voters: tuple[int, ...],
) -> None:
    state = context.state
    change = ChampionChange(action, champion, model.agreement, voters, context.record)
    state.champion_changes[model.name, model.champion_change_count] = change
    outgoing_status = "superseded" if action == "promoted" else "rolled_back"
    for number, status in ((model.champion, outgoing_status), (champion, "champion")):
        if number:
            _store_version(
                context, replace(state.versions[model.name, number], champion_status=status)
            )
    state.models[model.name] = replace(
        model,
        epoch=model.epoch + 1,
        champion=champion,
        newest_champion=max(model.newest_champion, champion or 0),
        champion_change_count=model.champion_change_count + 1,
    )


def _store_version(context: RuleContext, version: Version) -> None:
    context.state.versions[version.model, version.number] = version
