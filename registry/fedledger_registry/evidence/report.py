"""The report on verified evidence: who trained and approved each version, and when.

The field names of the models are the keys that `fedledger verify --json` prints.
"""

from collections.abc import Iterator
from datetime import UTC, datetime

from pydantic import BaseModel

from fedledger_registry.errors import ConflictError, IntegrityError
from fedledger_registry.evidence.verify import VerifiedEvidence
from fedledger_registry.ledger.consortium import Predecessor
from fedledger_registry.replay.entries import Agreement, Version
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import TOTAL_BUDGET

_MAX_TIMESTAMP = 253_402_300_799  # The end of the year 9999, which is the limit of `datetime`.


class VerifiedAgreement(BaseModel):
    """An agreement in the report."""

    id: int
    model: str
    status: str
    signed_by: list[str]
    policy_matches_terms: bool
    epsilon: float | None
    delta: float | None
    budget_spent: float
    """The fraction of the privacy budget that was charged to the agreement's rounds."""

    def format_lines(self) -> Iterator[str]:
        """Yield the agreement's lines of the text report."""
        warning = "" if self.policy_matches_terms else "; its JSON DIFFERS from its terms"
        signers = ", ".join(self.signed_by) or "nobody"
        yield f"Agreement {self.id} on {self.model}: {self.status}, signed by {signers}{warning}"
        if self.epsilon:
            budget = f"epsilon {self.epsilon:g}, delta {self.delta:g}"
            yield f"  Privacy budget: {budget}; {self.budget_spent:.2%} of it is spent"


class VerifiedVersion(BaseModel):
    """A model version in the report."""

    model: str
    version: int
    digest: str
    trained_by: list[str]
    agreement: int | None
    round: int | None
    published: datetime
    revoked: datetime | None
    file_included: bool

    def format_lines(self) -> Iterator[str]:
        """Yield the version's lines of the text report."""
        trainers = ", ".join(self.trained_by)
        origin = (
            f"in round {self.round} under agreement {self.agreement}" if self.round else "alone"
        )
        yield f"Version {self.version} of {self.model}: trained by {trainers} {origin}"
        revocation = f", revoked {_format_time(self.revoked)}" if self.revoked else ""
        yield f"  published {_format_time(self.published)}{revocation}"
        yield f"  {self.digest} ({'file included' if self.file_included else 'no file'})"


class VerifiedChampionChange(BaseModel):
    """A change of a model's champion in the report."""

    model: str
    time: datetime
    action: str
    champion: int | None
    agreement: int
    approved_by: list[str]

    def format_lines(self) -> Iterator[str]:
        """Yield the change's line of the text report."""
        yield (
            f"{_format_time(self.time)}: {self.model} {self.action}, "
            f"champion {self.champion or 'none'}, "
            f"approved by {', '.join(self.approved_by)} under agreement {self.agreement}"
        )


class VerificationReport(BaseModel):
    """The output of `fedledger verify`."""

    consortium: str
    pinned: bool
    statements: int
    head: str
    holds_until: datetime
    sealed_by: list[str]
    members: dict[str, str]
    """Each member's status, by name."""
    agreements: list[VerifiedAgreement]
    versions: list[VerifiedVersion]
    decisions: list[VerifiedChampionChange]
    at: datetime
    champions: dict[str, int | None]
    """The version number of each model's champion at the time `at`."""
    newer_on_chain: int | None = None
    """The number of statements after the sealed head, if a live chain was compared."""
    predecessor: Predecessor | None = None

    def format_lines(self) -> Iterator[str]:
        """Yield the report as lines of text."""
        yield f"The evidence is intact: {self.statements:,} statements."
        yield f"Consortium {self.consortium}"
        yield (
            "  It is the consortium that you named."
            if self.pinned
            else "  NOT tied to a known id: anyone can found a consortium. Pass --consortium ID."
        )
        if predecessor := self.predecessor:
            yield f"It continues the consortium {predecessor.id} from the head {predecessor.head}"
        sealers = ", ".join(self.sealed_by)
        yield f"It holds up to {_format_time(self.holds_until)}, sealed by {sealers}."
        if self.newer_on_chain is not None:
            yield f"The chain has the same history, and {self.newer_on_chain:,} newer statements."
        members = ", ".join(f"{name} ({status})" for name, status in self.members.items())
        yield f"Members: {members}"
        for agreement in self.agreements:
            yield from agreement.format_lines()
        for version in self.versions:
            yield from version.format_lines()
        for change in self.decisions:
            yield from change.format_lines()
        for model, number in self.champions.items():
            yield f"Champion of {model} at {_format_time(self.at)}: {number or 'none'}"
        yield (
            "Members signed the seal's date. The other times are the chain's, as the sealers saw "
            "them. The model card is the exporter's own text."
        )


def build_report(evidence: VerifiedEvidence, at: float | None = None) -> VerificationReport:
    """Build the report on verified evidence.

    Args:
        evidence: The result of `verify`.
        at: The Unix time for which champions are reported. The default is the seal's date.

    Returns:
        The report, without `newer_on_chain`.

    Raises:
        ConflictError: `at` is later than the period that the evidence covers.
    """
    state = evidence.state
    end_time = max(evidence.date, state.time)
    if at is None:
        at = end_time
    elif at > end_time:
        raise ConflictError(
            f"The evidence covers the ledger only up to {_format_time(_to_datetime(end_time))}.",
            "Export newer evidence.",
        )
    champions = {model: state.champion_at(model, at) for model in state.models}
    return VerificationReport(
        consortium=evidence.genesis.id,
        pinned=evidence.pinned,
        predecessor=evidence.genesis.predecessor,
        statements=len(state.records),
        head=state.head,
        holds_until=_to_datetime(evidence.date),
        sealed_by=state.get_member_names(evidence.sealed_by),
        members={member.name: member.status for member in state.members.values()},
        agreements=[
            _describe_agreement(state, agreement, end_time)
            for agreement in state.agreements.values()
        ],
        versions=[_describe_version(evidence, version) for version in state.versions.values()],
        decisions=[
            VerifiedChampionChange(
                model=model,
                time=_to_datetime(change.record.time),
                action=change.action,
                champion=change.champion,
                agreement=change.agreement,
                approved_by=state.get_member_names(change.voters),
            )
            for model in state.models
            for change in state.list_champion_changes(model)
        ],
        at=_to_datetime(at),
        champions={
            model: champion.number if champion else None for model, champion in champions.items()
        },
    )


def _describe_agreement(state: State, agreement: Agreement, now: int) -> VerifiedAgreement:
    try:
        policy = state.policy(agreement.id)
    except IntegrityError:
        policy = None
    return VerifiedAgreement(
        id=agreement.id,
        model=agreement.model,
        status=agreement.get_status(now),
        signed_by=state.get_member_names(agreement.signatures),
        policy_matches_terms=policy is not None,
        epsilon=policy.epsilon if policy else None,
        delta=policy.delta if policy else None,
        budget_spent=agreement.spent_budget / TOTAL_BUDGET,
    )


def _describe_version(evidence: VerifiedEvidence, version: Version) -> VerifiedVersion:
    state = evidence.state
    trainer_ids = [version.author] if version.author else state.get_round(version.round or 0).roster
    return VerifiedVersion(
        model=version.model,
        version=version.number,
        digest=version.digest,
        trained_by=state.get_member_names(trainer_ids),
        agreement=version.agreement,
        round=version.round,
        published=_to_datetime(version.publication_record.time),
        revoked=_to_datetime(version.revocation_record.time) if version.revocation_record else None,
        file_included=version.digest in evidence.models,
    )


def _to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(min(max(timestamp, 0), _MAX_TIMESTAMP), UTC)


def _format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"
