"""Exporting evidence, and its model card, which contains no statistic of a bank's rows."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime

from fedledger_node.access.audit import add_audit_detail
from fedledger_node.consortium.agreement_text import format_policy
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.model.file import Model
from fedledger_node.schemas.models import EvidenceRequest
from fedledger_node.versions.lifecycle import get_version_status
from fedledger_node.versions.store import VersionStore
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import ConflictError
from fedledger_registry.evidence.export import export_evidence
from fedledger_registry.replay.entries import Round, Version
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import TOTAL_BUDGET
from fedledger_registry.statements.signed import LedgerRecord


def export_version_evidence(
    session: ConsortiumSession, versions: VersionStore, model: str, request: EvidenceRequest
) -> bytes:
    """Return an archive of the whole ledger with one version's file and model card.

    The call waits until a majority of the members has attested to the ledger's head.

    Args:
        session: The bank's session, whose key signs the export.
        versions: The source of the model file.
        model: The model's name.
        request: The version, and the timeout for the attestations.

    Raises:
        ConflictError: `request` names no version, and `model` has no champion.
        UnavailableError: Too few members attested within `request.seconds`.
    """
    state = session.ledger.sync()
    number = request.version or state.get_model(model).champion
    if number is None:
        raise ConflictError(f"The model {model!r} has no champion.", "Name a version.")
    version = state.get_version(model, number)
    content = versions.read_file(version)
    card = format_model_card(state, version, Model.from_bytes(content))
    signer = session.identity.signer
    evidence = export_evidence(session.ledger, signer, [content], card, request.seconds)
    add_audit_detail(f"evidence {compute_sha256(evidence)} for version {number} of {model}")
    return evidence


def format_model_card(state: State, version: Version, model: Model) -> str:
    """Return the Markdown model card of `version`, whose parsed file is `model`."""
    return "\n".join(_generate_card_lines(state, version, model)) + "\n"


def _generate_card_lines(state: State, version: Version, model: Model) -> Iterator[str]:
    task = model.pipeline.task
    label = _format_code(task.label or "")
    yield f"# Version {version.number} of {_format_code(version.model)}\n"
    yield f"It scores the probability of fraud, as the column {label} marks it.\n"
    yield f"- Status: {get_version_status(version).replace('_', ' ')}"
    yield f"- Family: {_format_code(model.family)}"
    yield f"- Digest: {_format_code(version.digest)}"
    yield f"- Published: {_format_time(version.publication_record)}"
    if version.revocation_record:
        yield f"- Revoked: {_format_time(version.revocation_record)}"
    yield f"- Consortium: {_format_code(state.domain.consortium)}"
    yield f"- Features: {', '.join(_format_code(feature.name) for feature in task.features)}"
    yield "\n## Training\n"
    if version.round:
        yield from _generate_round_lines(state, state.get_round(version.round))
    else:
        author = _format_members(state, version.author or 0)
        yield f"{author} registered it as its own, with no round."
    yield "\n## Decisions on this model\n"
    changes = state.list_champion_changes(version.model)
    for change in changes:
        yield (
            f"- {_format_time(change.record)}: {change.action.replace('_', ' ')} by "
            f"{_format_members(state, *change.voters)}. Champion: {change.champion or 'none'}."
        )
    if not changes:
        yield "No vote has reached its quorum."
    yield "\n## Limits\n"
    yield (
        "The ledger shows who signed what. It does not show that a bank's rows or labels were "
        "right, how well the model performs, or which version a bank chose to serve. This card is "
        "the exporter's summary; `fedledger verify` works from the signed statements."
    )


def _generate_round_lines(state: State, round_: Round) -> Iterator[str]:
    agreement = state.get_agreement(round_.agreement)
    proposer = _format_members(state, round_.proposer)
    yield f"Round {round_.id}, proposed by {proposer} with this plan:\n"
    yield f"{_format_code(round_.plan)}\n"
    yield "| Bank | Commitment to its rows | Hash of its contribution |\n|---|---|---|"
    for member_id in round_.roster:
        commitment = _format_code(round_.joins[member_id].snapshot)
        contribution = _format_code(round_.results[member_id].contribution)
        yield f"| {_format_members(state, member_id)} | {commitment} | {contribution} |"
    yield f"\n## Agreement {agreement.id}\n"
    yield f"```\n{format_policy(state.policy(agreement.id))}```\n"
    if round_.budget:
        yield (
            f"This round spent {round_.budget / TOTAL_BUDGET:.2%} of the privacy budget, and all "
            f"rounds so far {agreement.spent_budget / TOTAL_BUDGET:.2%}.\n"
        )
    for member_id, record in agreement.signatures.items():
        yield f"- Signed by {_format_members(state, member_id)} on {_format_time(record)}"


def _format_code(text: str) -> str:
    """Escape `text` as inline code, so that no renderer interprets another member's input."""
    printable = "".join(
        character if character.isprintable() else json.dumps(character)[1:-1] for character in text
    )
    return "`" + printable.replace("`", "\\u0060") + "`"


def _format_members(state: State, *member_ids: int) -> str:
    return ", ".join(map(_format_code, state.get_member_names(member_ids)))


def _format_time(record: LedgerRecord) -> str:
    return f"{datetime.fromtimestamp(record.time, UTC):%Y-%m-%d %H:%M:%S} UTC"
