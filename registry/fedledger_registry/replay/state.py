"""The ledger's state after a sequence of statements, and the queries on it."""

import bisect
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, Self

from fedledger_registry.errors import IntegrityError, InvalidInputError, NotFoundError
from fedledger_registry.replay.entries import (
    Agreement,
    ChampionChange,
    Member,
    RegisteredHub,
    RegisteredModel,
    Round,
    Version,
)
from fedledger_registry.replay.policy import Policy
from fedledger_registry.replay.tables import CheckpointedList, CheckpointedMap
from fedledger_registry.statements.kinds import (
    Apply,
    ProposeAgreement,
    RollBack,
    Seal,
    Statement,
    VersionVote,
)
from fedledger_registry.statements.signed import Domain, LedgerRecord
from fedledger_registry.statements.values import ZERO_DIGEST, encode_text

_HEAD_HASH_BYTES = 28
_HEAD_COUNT_DIGITS = 8


def pack_head(digest: bytes, statement_count: int) -> str:
    """Return a head in hex: the first 28 bytes of `digest`, then `statement_count` in 4 bytes."""
    return f"{digest[:_HEAD_HASH_BYTES].hex()}{statement_count:0{_HEAD_COUNT_DIGITS}x}"


def get_statement_count(head: str) -> int:
    """Return the number of statements that `head` covers."""
    return int(head[-_HEAD_COUNT_DIGITS:], 16)


class FounderIdentity(Protocol):
    """A founder's name and public keys."""

    @property
    def name(self) -> str:
        """The member name."""

    @property
    def address(self) -> str:
        """The address of the signing key."""

    @property
    def exchange_key(self) -> str:
        """The X25519 public key, in hex."""


class GenesisParameters(Protocol):
    """The values that were fixed at deployment. `ledger.consortium.Genesis` provides them."""

    @property
    def domain(self) -> Domain:
        """The EIP-712 domain of the consortium's statements."""

    @property
    def founders(self) -> Sequence[FounderIdentity]:
        """The initial members, in the order of their ids."""

    @property
    def hub_address(self) -> str:
        """The address of the first hub's signing key."""


class State:
    """The ledger's state. Only the rules modify it, and never after a `Ledger` has returned it."""

    def __init__(self, genesis: GenesisParameters) -> None:
        """Create the state of the consortium `genesis` before its first statement."""
        self.domain = genesis.domain
        self.records: CheckpointedList[LedgerRecord] = CheckpointedList()
        self.heads: CheckpointedList[str] = CheckpointedList()
        """The heads of the hash chain, indexed by statement count."""
        self.heads.append(pack_head(self.domain.separator, 0))
        self.nonces: dict[str, tuple[int, int]] = {}
        """For each address, the highest nonce and a bitmap of the used nonces from it downward."""
        self.members = {
            member_id: Member(member_id, founder.name, founder.address, founder.exchange_key)
            for member_id, founder in enumerate(genesis.founders, 1)
        }
        self.member_ids_by_address = {member.address: member.id for member in self.members.values()}
        """The member id of each current or retired signing key."""
        self.applications: dict[str, Apply] = {}
        """The open applications, by the applicant's address."""
        self.application_count = 0
        """The number of applications made in this epoch."""
        self.hub = RegisteredHub(genesis.hub_address)
        self.membership_changed_at = -1
        """The block timestamp of the last change of a member, a key or the hub."""
        self.epoch = 0
        """The number of membership changes. Each invalidates the open membership votes."""
        self.open_votes: dict[Statement, frozenset[int]] = {}
        """The voters for each proposal that has not reached its quorum, including stale ones."""
        self.challenge_responses: CheckpointedMap[tuple[int, str], LedgerRecord] = CheckpointedMap()
        """The challenge responses, by member id and response digest."""
        self.seals: CheckpointedMap[Seal, dict[int, LedgerRecord]] = CheckpointedMap()
        """For each seal, the record of each member who signed it."""
        self.agreements: dict[int, Agreement] = {}
        self.rounds: CheckpointedMap[int, Round] = CheckpointedMap()
        self.unfinished_round_ids: frozenset[int] = frozenset()
        """The ids of the rounds that were open at the last proposal. No other round can be open."""
        self.published_round_count = 0
        """The number of rounds that published a version."""
        self.models: dict[str, RegisteredModel] = {}
        self.versions: CheckpointedMap[tuple[str, int], Version] = CheckpointedMap()
        """The versions, by model name and number."""
        self.version_keys_by_digest: CheckpointedMap[str, tuple[tuple[str, int], ...]] = (
            CheckpointedMap()
        )
        """The keys in `versions` of the global versions that have each digest."""
        self.champion_changes: CheckpointedMap[tuple[str, int], ChampionChange] = CheckpointedMap()
        """The champion changes, by model name and index from 0."""

    def copy(self) -> Self:
        """Return an independent copy. Entries are immutable, so only the tables are copied."""
        clone = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | CheckpointedMap | CheckpointedList):
                setattr(clone, name, value.copy())
        return clone

    @property
    def head(self) -> str:
        """The current head of the hash chain, in hex."""
        return self.heads[-1]

    @property
    def time(self) -> int:
        """The block timestamp of the last statement, or 0 if there is none."""
        return self.records[-1].time if self.records else 0

    @property
    def active_member_ids(self) -> frozenset[int]:
        """The ids of the active members."""
        return frozenset(member.id for member in self.members.values() if member.is_active)

    @property
    def majority(self) -> int:
        """The smallest number of active members that is more than half of them."""
        return len(self.active_member_ids) // 2 + 1

    def has_head(self, head: str) -> bool:
        """Return whether `head` is the current head or an earlier head of this history."""
        statement_count = get_statement_count(head)
        return statement_count < len(self.heads) and self.heads[statement_count] == head

    def get_next_nonce(self, address: str) -> int:
        """Return the nonce that follows the highest one that `address` has used."""
        return self.nonces.get(address, (0, 0))[0] + 1

    def find_member_by_address(self, address: str) -> Member | None:
        """Return the member, of any status, whose current signing key has `address`, or `None`."""
        member = self.members.get(self.member_ids_by_address.get(address, 0))
        return member if member and member.address == address else None

    def get_member_by_name(self, name: str) -> Member:
        """Return the member called `name`, or raise `NotFoundError`."""
        by_name = {member.name: member for member in self.members.values()}
        return _get_entry(by_name, name, f"member {name!r} among {', '.join(by_name)}")

    def get_member_names(self, member_ids: Iterable[int]) -> list[str]:
        """Return the names of `member_ids`, in ascending order of id."""
        return [self.members[member_id].name for member_id in sorted(member_ids)]

    def get_agreement(self, agreement_id: int) -> Agreement:
        """Return the agreement `agreement_id`, or raise `NotFoundError`."""
        return _get_entry(self.agreements, agreement_id, f"agreement {agreement_id}")

    def get_round(self, round_id: int) -> Round:
        """Return the round `round_id`, or raise `NotFoundError`."""
        return _get_entry(self.rounds, round_id, f"round {round_id}")

    def get_model(self, model: str) -> RegisteredModel:
        """Return the registry entry of the name `model`, or raise `NotFoundError`."""
        return _get_entry(self.models, model, f"model {model!r}")

    def get_version(self, model: str, number: int) -> Version:
        """Return version `number` of `model`, or raise `NotFoundError`."""
        return _get_entry(self.versions, (model, number), f"version {number} of {model!r}")

    def list_open_rounds(self, now: float) -> list[Round]:
        """Return the rounds that are joining or training at `now`, oldest first.

        `now` must not be earlier than `self.time`.
        """
        rounds = (self.rounds[round_id] for round_id in sorted(self.unfinished_round_ids))
        return [round_ for round_ in rounds if not (round_.version or round_.abort(now))]

    def list_versions_by_digest(self, digest: str) -> list[Version]:
        """Return the global versions whose model file has `digest`."""
        return [self.versions[key] for key in self.version_keys_by_digest.get(digest, ())]

    def list_champion_changes(self, model: str) -> list[ChampionChange]:
        """Return every change of the champion of `model`, oldest first."""
        return [
            self.champion_changes[model, index]
            for index in range(self.get_model(model).champion_change_count)
        ]

    def get_agreement_by_transaction(self, transaction: str) -> Agreement:
        """Return the agreement that `transaction` proposed, or raise `NotFoundError`."""
        agreements = reversed(self.agreements.values())
        return _get_created_entry(transaction, "agreement", agreements, _get_proposal_record)

    def get_round_by_transaction(self, transaction: str) -> Round:
        """Return the round that `transaction` proposed, or raise `NotFoundError`."""
        rounds = self.rounds.iter_newest_first()
        return _get_created_entry(transaction, "round", rounds, _get_proposal_record)

    def get_version_by_transaction(self, transaction: str) -> Version:
        """Return the version that `transaction` created, or raise `NotFoundError`."""
        versions = self.versions.iter_newest_first()
        return _get_created_entry(transaction, "version", versions, _get_publication_record)

    def champion_at(self, model: str, time: float = float("inf")) -> Version | None:
        """Return the version that was a model's champion at a given time.

        Args:
            model: The model's name.
            time: A block timestamp. By default, the current champion is returned.

        Returns:
            The champion, or `None` if the model had none.

        Raises:
            NotFoundError: The ledger has no such model.
        """
        indices = range(self.get_model(model).champion_change_count)
        change_count = bisect.bisect(
            indices, time, key=lambda index: self.champion_changes[model, index].record.time
        )
        number = self.champion_changes[model, change_count - 1].champion if change_count else None
        return self.versions[model, number] if number else None

    def pullers(self, agreement: int) -> frozenset[int]:
        """Return the ids of the members who may download the artifacts of `agreement`."""
        entry = self.get_agreement(agreement)
        if entry.terms.members_may_pull:
            return self.active_member_ids
        return self.active_member_ids & entry.participants

    def get_governing_members(self, model: str) -> frozenset[int]:
        """Return the ids of the members who vote on `model` and must be in its next agreement."""
        registered_model = self.models.get(model)
        agreement = self.agreements.get(registered_model.agreement) if registered_model else None
        if agreement is None:
            return frozenset()
        return self.active_member_ids & (agreement.participants - agreement.withdrawn_members)

    def build_proposal(self, policy: Policy, amends: int = 0) -> ProposeAgreement:
        """Build the statement that proposes an agreement.

        Args:
            policy: The agreement's terms.
            amends: The id of the agreement that ends when this one takes effect, or 0.

        Returns:
            The statement, with the terms that the contract enforces copied from `policy`.

        Raises:
            NotFoundError: A participant is not a member.
        """
        return ProposeAgreement(
            model=policy.model,
            policy=policy.to_bytes().decode(),
            participants=sum(1 << self.get_member_by_name(name).id for name in policy.participants),
            round_quorum=policy.effective_round_quorum,
            max_rounds=policy.max_rounds,
            promotion_quorum=policy.effective_promotion_quorum,
            members_may_pull=policy.pull == "members",
            expiry=int(policy.expires.timestamp()),
            amends=amends,
        )

    def policy(self, agreement: int) -> Policy:
        """Parse and validate an agreement's policy.

        The contract cannot parse JSON, so call this before signing the agreement.

        Args:
            agreement: The agreement's id.

        Returns:
            The policy.

        Raises:
            NotFoundError: The ledger has no such agreement.
            IntegrityError: The JSON is invalid, is not canonical, or differs from the terms that
                the contract enforces.
        """
        terms = self.get_agreement(agreement).terms
        try:
            policy = Policy.from_bytes(encode_text(terms.policy))
            if self.build_proposal(policy, terms.amends) == terms:
                return policy
            cause = "It differs from the terms that the contract enforces."
        except (InvalidInputError, NotFoundError) as error:
            cause = error.cause
        raise IntegrityError(
            f"The policy of agreement {agreement} cannot be used. {cause}", "Do not sign it."
        )

    def vote[Vote: VersionVote](self, kind: type[Vote], model: str, number: int) -> Vote:
        """Build a vote on a version, for the model's current epoch.

        Args:
            kind: `Promote`, `RollBack` or `Revoke`.
            model: The model's name.
            number: The version number. With `RollBack`, 0 leaves the model without a champion.

        Returns:
            The unsigned statement.

        Raises:
            NotFoundError: The ledger has no such model or version.
        """
        clears_champion = kind is RollBack and number == 0
        digest = ZERO_DIGEST if clears_champion else self.get_version(model, number).digest
        return kind(model, number, digest, self.get_model(model).epoch)


def _get_entry[K, V](table: Mapping[K, V], key: K, description: str) -> V:
    if (entry := table.get(key)) is None:
        raise NotFoundError(f"The ledger has no {description}.")
    return entry


def _get_created_entry[V](
    transaction: str, entry_type: str, entries: Iterable[V], get_record: Callable[[V], LedgerRecord]
) -> V:
    for entry in entries:
        if get_record(entry).transaction == transaction:
            return entry
    raise NotFoundError(f"The transaction {transaction} created no {entry_type}.")


def _get_proposal_record(entry: Agreement | Round) -> LedgerRecord:
    return entry.proposal_record


def _get_publication_record(version: Version) -> LedgerRecord:
    return version.publication_record
