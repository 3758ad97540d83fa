"""The immutable entries of the ledger's state: members, agreements, rounds, models and versions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from fedledger_registry.canonical import compute_sha256
from fedledger_registry.statements.kinds import Join, ProposeAgreement, Push
from fedledger_registry.statements.signed import LedgerRecord
from fedledger_registry.statements.values import encode_text

MAX_MEMBERS = 127
"""The limit on members ever admitted. Ids start at 1, so a bitmap of members fits in 128 bits."""


class MemberStatus(StrEnum):
    """A member's status. Only an active member can sign statements."""

    ACTIVE = "active"
    SUSPENDED = "suspended"
    REMOVED = "removed"
    LEFT = "left"


@dataclass(frozen=True)
class Member:
    """A current or former member, with its latest keys. Its `id` and `name` never change."""

    id: int
    name: str
    address: str
    exchange_key: str
    status: MemberStatus = MemberStatus.ACTIVE

    @property
    def is_active(self) -> bool:
        """Whether the member's status is `ACTIVE`."""
        return self.status is MemberStatus.ACTIVE


@dataclass(frozen=True)
class RegisteredHub:
    """The consortium's current hub, identified by the address of its signing key."""

    address: str
    url: str | None = None
    """`None` until a vote replaces the hub that the consortium file names."""


class AgreementStatus(StrEnum):
    """An agreement's status, in the order of the contract's enum."""

    PROPOSED = "proposed"
    IN_FORCE = "in_force"
    WITHDRAWN = "withdrawn"
    AMENDED = "amended"
    EXPIRED = "expired"

    @property
    def is_open(self) -> bool:
        """Whether an agreement with this status has not ended."""
        return self in (AgreementStatus.PROPOSED, AgreementStatus.IN_FORCE)


@dataclass(frozen=True)
class Agreement:
    """A sharing agreement. `State.policy` returns its policy, validated against `terms`."""

    id: int
    terms: ProposeAgreement
    participants: frozenset[int]
    proposer: int
    proposal_record: LedgerRecord
    signatures: Mapping[int, LedgerRecord] = field(default_factory=dict)
    withdrawn_members: frozenset[int] = frozenset()
    round_count: int = 0
    spent_budget: int = 0
    """The privacy budget charged so far, in the units of `ProposeRound.budget`."""
    recorded_status: AgreementStatus = AgreementStatus.PROPOSED
    """The status after the last statement. `get_status` also applies the expiry time."""

    @property
    def model(self) -> str:
        """The name of the model that the agreement covers."""
        return self.terms.model

    @property
    def digest(self) -> str:
        """The SHA-256 digest of the policy, which each participant signs."""
        return compute_sha256(encode_text(self.terms.policy))

    def get_status(self, now: float) -> AgreementStatus:
        """Return the agreement's status at the Unix time `now`."""
        is_expired = self.recorded_status.is_open and now >= self.terms.expiry
        return AgreementStatus.EXPIRED if is_expired else self.recorded_status


class RoundStatus(StrEnum):
    """A round's status, in the order of the contract's enum."""

    JOINING = "joining"
    TRAINING = "training"
    PUBLISHED = "published"
    ABORTED = "aborted"


@dataclass(frozen=True)
class RoundAbort:
    """The reason why a round was aborted."""

    cause: str
    """`declined`, `disagreement`, `no_quorum` or `deadline`."""
    members: tuple[int, ...]
    """The members who declined, whose digests were compared, or who missed the deadline."""


@dataclass(frozen=True)
class Round:
    """A training round. Its mappings are keyed by member id."""

    id: int
    agreement: int
    model: str
    plan: str
    join_deadline: int
    deadline: int
    budget: int
    participants: frozenset[int]
    quorum: int
    proposer: int
    proposal_record: LedgerRecord
    joins: Mapping[int, Join] = field(default_factory=dict)
    declines: Mapping[int, int] = field(default_factory=dict)
    """Each declining member's reason code, which may be one that this release does not define."""
    results: Mapping[int, Push] = field(default_factory=dict)
    recorded_status: RoundStatus = RoundStatus.JOINING
    """The status after the last statement. `get_status` also applies the deadlines.

    The roster is final once this is `TRAINING`. If only `get_status` returns `TRAINING`, the local
    clock may be ahead of the chain's, so submit `CloseRoster` before relying on the roster.
    """
    recorded_abort: RoundAbort | None = None
    """Set if a statement aborted the round. The `abort` method also applies the deadlines."""
    version: int | None = None
    """The number of the version that the round published."""

    @property
    def roster(self) -> tuple[int, ...]:
        """The ids of the members who joined, in ascending order."""
        return tuple(sorted(self.joins))

    def get_status(self, now: float) -> RoundStatus:
        """Return the round's status at the Unix time `now`."""
        if self.abort(now):
            return RoundStatus.ABORTED
        is_roster_closed = self.recorded_status is RoundStatus.JOINING and now >= self.join_deadline
        return RoundStatus.TRAINING if is_roster_closed else self.recorded_status

    def abort(self, now: float) -> RoundAbort | None:
        """Return the reason why the round is aborted at the Unix time `now`, or `None`."""
        if self.recorded_status in (RoundStatus.PUBLISHED, RoundStatus.ABORTED):
            return self.recorded_abort
        if now >= self.join_deadline and len(self.joins) < self.quorum:
            return RoundAbort("no_quorum", tuple(sorted(self.participants - self.joins.keys())))
        if now >= self.deadline:
            return RoundAbort("deadline", tuple(sorted(self.joins.keys() - self.results.keys())))
        return None


@dataclass(frozen=True)
class Version:
    """A model version. A global one has a `round` and an `agreement`, a local one an `author`."""

    model: str
    number: int
    digest: str
    publication_record: LedgerRecord
    round: int | None = None
    agreement: int | None = None
    author: int | None = None
    hyperparameters: str = ""
    reports: Mapping[int, bool] = field(default_factory=dict)
    """For each reporting member, whether the shared hyperparameters helped."""
    pulls: Mapping[int, LedgerRecord] = field(default_factory=dict)
    """Each member's first `Acknowledge` statement."""
    revocation_record: LedgerRecord | None = None
    champion_status: str | None = None
    """`champion`, `superseded` or `rolled_back`, or `None` if it has never been the champion."""


@dataclass(frozen=True)
class ChampionChange:
    """A change of a model's champion, and the vote that made it."""

    action: str
    """`promoted`, `rolled_back` or `revoked`."""
    champion: int | None
    """The new champion's version number, or `None` if the model has no champion."""
    agreement: int
    voters: tuple[int, ...]
    record: LedgerRecord
    """The vote that reached the quorum."""


@dataclass(frozen=True)
class RegisteredModel:
    """The registry entry of a model name."""

    name: str
    version_count: int = 0
    agreement: int = 0
    """The last agreement to take effect for the model, or 0. Its participants vote on versions."""
    epoch: int = 0
    """The number of changes of the champion or the governing agreement."""
    champion: int | None = None
    newest_champion: int = 0
    """The highest version number that has ever been the champion."""
    champion_change_count: int = 0
