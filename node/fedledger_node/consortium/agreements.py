"""The bank's own copy of each agreement that it signed, with the data that it selected."""

from contextlib import ExitStack
from dataclasses import dataclass

from pydantic import ValidationError

from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.features.task import Task
from fedledger_node.storage.training_tables import AgreementRepository, AgreementRow, TaskRepository
from fedledger_registry.errors import ConflictError, InvalidInputError
from fedledger_registry.replay.policy import Policy


class NoHoldoutError(ConflictError):
    """The bank has no holdout rows on which to evaluate a version."""


@dataclass(frozen=True)
class SignedAgreement:
    """The terms that the bank signed, the data set that it trains on, and its holdout."""

    policy: Policy
    task: Task
    dataset: str
    holdout_fraction: float
    test_dataset: str | None
    snapshot_digest: str | None = None
    """In a round, the snapshot that is used instead of the newest one of `dataset`."""
    test_snapshot_digest: str | None = None
    """In a round, the snapshot that is used instead of the newest one of `test_dataset`."""

    def require_holdout(self) -> None:
        """Raise `NoHoldoutError` unless there is a holdout fraction or a test data set."""
        if not (self.holdout_fraction or self.test_dataset):
            raise NoHoldoutError(
                f"This bank holds back no rows for {self.policy.model!r}.",
                "Sign the agreement again, with hold_back or test_dataset.",
            )


class AgreementStore:
    """The bank's copies of agreements and of their tasks."""

    def __init__(
        self, session: ConsortiumSession, repository: AgreementRepository, tasks: TaskRepository
    ) -> None:
        self._session = session
        self._ledger = session.ledger
        self._repository = repository
        self._tasks = tasks

    def save_task(self, task: Task, rollback: ExitStack) -> None:
        """Store `task` under its digest. Closing `rollback` undoes this."""
        digest = task.compute_digest()
        if self._tasks.find(digest) is None:
            self._tasks.add(digest, task.to_canonical_json())
            rollback.callback(self._tasks.delete, digest)

    def save_signed(self, agreement_id: int, signed: SignedAgreement, rollback: ExitStack) -> None:
        """Store the bank's copy of `agreement_id`, which counts once the ledger has the signature.

        Closing `rollback` restores the previous copy.
        """
        self.save_task(signed.task, rollback)
        previous = self._repository.find(agreement_id)
        row = AgreementRow(
            signed.policy.to_bytes(), signed.dataset, signed.holdout_fraction, signed.test_dataset
        )
        self._repository.save(agreement_id, row)
        if previous:
            rollback.callback(self._repository.save, agreement_id, previous)
        else:
            rollback.callback(self._repository.delete, agreement_id)

    def fetch_task(self, agreement_id: int) -> Task:
        """Return the agreement's task, from the bank's own copy or else from the hub."""
        digest = self._ledger.state.policy(agreement_id).task
        return _parse_task(self._tasks.find(digest) or self._session.hub.pull(digest))

    def find_stored_task(self, digest: str) -> bytes | None:
        """Return the canonical JSON of the task with `digest`, or None if the bank has no copy."""
        return self._tasks.find(digest)

    def get_task_readers(self, digest: str) -> set[int]:
        """Return the ids of the members who may read the task with `digest`.

        Only the agreements that this bank proposed or signed grant access.
        """
        state = self._ledger.state
        member_id = self._session.member_id
        return {
            reader_id
            for agreement in state.agreements.values()
            if member_id == agreement.proposer or member_id in agreement.signatures
            if digest in agreement.terms.policy
            for reader_id in state.pullers(agreement.id)
        }

    def find_signed(self, agreement_id: int) -> SignedAgreement | None:
        """Return the bank's copy, if the ledger has the bank's signature on the same policy."""
        agreement = self._ledger.state.agreements.get(agreement_id)
        member = self._session.member
        if not (agreement and member and member.id in agreement.signatures):
            return None
        row = self._repository.find(agreement_id)
        if row is None or row.policy != agreement.terms.policy.encode():
            return None
        return _build_signed(row, Policy.from_bytes(row.policy), self.fetch_task(agreement_id))

    def find_newest_signed(self, model: str) -> SignedAgreement | None:
        """Return the bank's copy of its newest agreement on `model`, without calling the chain.

        A copy is skipped if the last ledger state lacks its signature. A node that has not read
        the ledger since its start accepts every copy, so that scoring does not depend on the chain.
        """
        agreements = self._ledger.state.agreements
        member = self._session.member
        for agreement_id, row in self._repository.get_all().items():
            agreement = agreements.get(agreement_id)
            if member and agreement and member.id not in agreement.signatures:
                continue
            policy = Policy.from_bytes(row.policy)
            if policy.model == model and (content := self._tasks.find(policy.task)):
                return _build_signed(row, policy, _parse_task(content))
        return None

    def get_holdout_fraction(self, model: str, dataset: str) -> float:
        """Return the fraction of `dataset` on which no version of `model` may be trained."""
        signed = self.find_newest_signed(model)
        return signed.holdout_fraction if signed and signed.dataset == dataset else 0.0


def _build_signed(row: AgreementRow, policy: Policy, task: Task) -> SignedAgreement:
    return SignedAgreement(policy, task, row.dataset, row.holdout_fraction, row.test_dataset)


def _parse_task(content: bytes) -> Task:
    try:
        return Task.model_validate_json(content)
    except ValidationError as error:
        raise InvalidInputError.from_validation_error("The agreement's task", error) from None
