"""Every statement type. The contract's declarations are generated from this file.

A type's number in the contract is its index in `KINDS`, so new types go at the end. Its
`eip712_type` gives its external name and those of its fields, which are signed and stored and
therefore never change.

A field named `epoch` binds a vote to the state that it was cast on: the membership epoch for votes
on membership, and the model's epoch for votes on a model. Times are Unix timestamps in seconds.
"""

import hashlib
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, Self

from fedledger_registry.statements.values import Address, Hex32

TOTAL_BUDGET = 1_000_000
"""An agreement's total privacy budget, in the units of `ProposeRound.budget`."""


@dataclass(frozen=True)
class Statement:
    """An action that a member requests from the ledger, before it is signed."""

    eip712_type: ClassVar[str]
    """The EIP-712 type without the common header fields. Its strings must come last."""

    type_name: ClassVar[str]
    """The name in `eip712_type`. Signatures, evidence and the API identify the type by it."""

    def __init_subclass__(cls) -> None:
        if "eip712_type" in vars(cls):
            cls.type_name = cls.eip712_type.partition("(")[0]


@dataclass(frozen=True)
class Apply(Statement):
    """Apply for membership. It is the only statement that a non-member may sign."""

    eip712_type = "Apply(bytes32 exchange_key,string name)"

    name: str
    exchange_key: Hex32


@dataclass(frozen=True)
class Admit(Statement):
    """Vote to admit the applicant that signs with this address."""

    eip712_type = "Admit(address applicant,uint256 epoch)"

    applicant: Address
    epoch: int


@dataclass(frozen=True)
class Suspend(Statement):
    """Vote to suspend a member."""

    eip712_type = "Suspend(uint256 member,uint256 epoch)"

    member: int
    epoch: int


@dataclass(frozen=True)
class Reinstate(Statement):
    """Vote to end a suspension."""

    eip712_type = "Reinstate(uint256 member,uint256 epoch)"

    member: int
    epoch: int


@dataclass(frozen=True)
class Remove(Statement):
    """Vote to remove a member permanently."""

    eip712_type = "Remove(uint256 member,uint256 epoch)"

    member: int
    epoch: int


@dataclass(frozen=True)
class Leave(Statement):
    """Leave the consortium permanently."""

    eip712_type = "Leave()"


@dataclass(frozen=True)
class RotateKeys(Statement):
    """Replace the signer's keys. The old signing key is never accepted again."""

    eip712_type = "RotateKeys(address account,bytes32 exchange_key)"

    account: Address
    exchange_key: Hex32


@dataclass(frozen=True)
class ReplaceKeys(Statement):
    """Vote to replace the keys of a member that lost them."""

    eip712_type = "ReplaceKeys(uint256 member,address account,bytes32 exchange_key,uint256 epoch)"

    member: int
    account: Address
    exchange_key: Hex32
    epoch: int


@dataclass(frozen=True)
class ReplaceHub(Statement):
    """Vote to replace the hub."""

    eip712_type = "ReplaceHub(address account,uint256 epoch,string url)"

    account: Address
    url: str
    epoch: int


@dataclass(frozen=True)
class Answer(Statement):
    """Respond to a hub's login challenge with the SHA-256 of the challenge and a secret."""

    eip712_type = "Answer(bytes32 answer)"

    answer: Hex32

    @classmethod
    def from_challenge(cls, challenge: bytes, secret: bytes) -> Self:
        """Return the response that commits to `challenge` and `secret`."""
        return cls(hashlib.sha256(challenge + secret).hexdigest())


@dataclass(frozen=True)
class Seal(Statement):
    """Attest that `head` was the ledger's head at `date`, for the evidence with `manifest`."""

    eip712_type = "Seal(bytes32 head,uint256 date,bytes32 manifest)"

    head: Hex32
    date: int
    manifest: Hex32


@dataclass(frozen=True)
class ProposeAgreement(Statement):
    """Propose a policy for signing, with the terms that the contract enforces.

    The state builds one from a policy. The proposer signs afterwards, like every participant.
    """

    eip712_type = (
        "ProposeAgreement(uint256 participants,uint256 round_quorum,uint256 max_rounds,"
        "uint256 promotion_quorum,bool members_may_pull,uint256 expiry,uint256 amends,"
        "string model,string policy)"
    )

    model: str
    policy: str
    participants: int
    """Bit `n` is set for member `n`."""
    round_quorum: int
    max_rounds: int
    promotion_quorum: int
    members_may_pull: bool
    expiry: int
    amends: int
    """The agreement that ends when this one takes effect, or 0."""


@dataclass(frozen=True)
class SignAgreement(Statement):
    """Sign an agreement, naming the SHA-256 of its policy."""

    eip712_type = "SignAgreement(uint256 agreement,bytes32 digest)"

    agreement: int
    digest: Hex32


@dataclass(frozen=True)
class Withdraw(Statement):
    """End an agreement or reject a proposed one, and give up voting rights on its model."""

    eip712_type = "Withdraw(uint256 agreement)"

    agreement: int


@dataclass(frozen=True)
class ProposeRound(Statement):
    """Propose a round for the agreement's model. The plan is JSON that the ledger does not read."""

    eip712_type = (
        "ProposeRound(uint256 agreement,uint256 join_deadline,uint256 deadline,uint256 budget,"
        "string plan)"
    )

    agreement: int
    plan: str
    join_deadline: int
    deadline: int
    budget: int = 0
    """The round's share of the privacy budget, in millionths. It is never refunded."""


@dataclass(frozen=True)
class Join(Statement):
    """Join a round with a fresh X25519 key and a salted commitment to the rows used."""

    eip712_type = "Join(uint256 round,bytes32 round_key,bytes32 snapshot)"

    round: int
    round_key: Hex32
    snapshot: Hex32


@dataclass(frozen=True)
class CloseRoster(Statement):
    """Prove that the chain's clock has passed the join deadline, so the roster is final."""

    eip712_type = "CloseRoster(uint256 round)"

    round: int


class DeclineReason(IntEnum):
    """Why a member declines a round. It is a code because free text could leak a bank's data."""

    OTHER = 0
    OUTSIDE_AGREEMENT = 1
    NO_DATA = 2
    ROWS_TOO_SIMILAR = 3
    BUDGET_SPENT = 4
    TRAINING_FAILED = 5
    TOTALS_ALTERED = 6
    HUB_UNAVAILABLE = 7
    CANNOT_RESUME = 8
    CANCELLED = 9
    CLUSTER_UNAVAILABLE = 10
    DIFFERENT_RELEASE = 11


@dataclass(frozen=True)
class Decline(Statement):
    """Decline a round. It aborts if the signer had joined or the quorum becomes unreachable."""

    eip712_type = "Decline(uint256 round,uint256 reason)"

    round: int
    reason: int


@dataclass(frozen=True)
class Push(Statement):
    """Submit the salted hash of the signer's contribution and the digest of the trained model."""

    eip712_type = "Push(uint256 round,bytes32 contribution,bytes32 digest)"

    round: int
    contribution: Hex32
    digest: Hex32


@dataclass(frozen=True)
class RegisterLocal(Statement):
    """Register a model that the signer trained alone, optionally with its hyperparameters."""

    eip712_type = "RegisterLocal(bytes32 digest,string model,string hyperparameters)"

    model: str
    digest: Hex32
    hyperparameters: str = ""


@dataclass(frozen=True)
class VersionStatement(Statement):
    """The base of the statements that refer to a model version."""

    model: str
    version: int
    digest: Hex32


@dataclass(frozen=True)
class Share(VersionStatement):
    """Share the hyperparameters of the signer's local version."""

    eip712_type = "Share(uint256 version,bytes32 digest,string model,string hyperparameters)"

    hyperparameters: str


@dataclass(frozen=True)
class Report(VersionStatement):
    """Report whether another member's shared hyperparameters improved the signer's model."""

    eip712_type = "Report(uint256 version,bytes32 digest,bool helped,string model)"

    helped: bool


@dataclass(frozen=True)
class Acknowledge(VersionStatement):
    """Confirm that a global version was pulled and matched its digest."""

    eip712_type = "Acknowledge(uint256 version,bytes32 digest,string model)"


@dataclass(frozen=True)
class VersionVote(VersionStatement):
    """The base of the votes on a model version. `State.vote` fills in the fields."""

    epoch: int


@dataclass(frozen=True)
class Promote(VersionVote):
    """Vote to make a global version the champion."""

    eip712_type = "Promote(uint256 version,bytes32 digest,uint256 epoch,string model)"


@dataclass(frozen=True)
class RollBack(VersionVote):
    """Vote to restore a former champion or, with version 0, to have no champion."""

    eip712_type = "RollBack(uint256 version,bytes32 digest,uint256 epoch,string model)"


@dataclass(frozen=True)
class Revoke(VersionVote):
    """Vote to revoke a version permanently. The author of a local version decides alone."""

    eip712_type = "Revoke(uint256 version,bytes32 digest,uint256 epoch,string model)"


KINDS: tuple[type[Statement], ...] = (
    *(Apply, Admit, Suspend, Reinstate, Remove, Leave, RotateKeys, ReplaceKeys, ReplaceHub),
    *(Answer, Seal),
    *(ProposeAgreement, SignAgreement, Withdraw),
    *(ProposeRound, Join, CloseRoster, Decline, Push),
    *(RegisterLocal, Share, Report, Acknowledge, Promote, RollBack, Revoke),
)
