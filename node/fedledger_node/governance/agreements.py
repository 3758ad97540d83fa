"""Drafting, proposing and signing agreements."""

import logging
import threading
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from pydantic import ValidationError

from fedledger_node.access.audit import add_audit_detail
from fedledger_node.consortium.agreements import AgreementStore, SignedAgreement
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.consortium.terms import add_derived_terms, get_inherited_terms
from fedledger_node.datasets.service import DatasetService
from fedledger_node.features.task import Task
from fedledger_node.schemas.agreements import AgreementRequest, SignatureRequest
from fedledger_node.training.plan import check_policy_names, get_default_bounds
from fedledger_node.training.private import check_private_task
from fedledger_registry.errors import ConflictError, FedledgerError, InvalidInputError
from fedledger_registry.names import require_distinct_name
from fedledger_registry.replay.policy import Policy
from fedledger_registry.statements.kinds import SignAgreement, Withdraw

_DEFAULT_DURATION = timedelta(days=365)
_DEFAULT_HOLDOUT_FRACTION = 0.2
_DEFAULT_PRIVACY_TERMS = {"delta": 1e-7, "colluders": 1}
_logger = logging.getLogger(__name__)


class AgreementService:
    """Drafts, proposes, signs and withdraws from agreements."""

    def __init__(
        self, session: ConsortiumSession, datasets: DatasetService, store: AgreementStore
    ) -> None:
        self._session = session
        self._ledger = session.ledger
        self._datasets = datasets
        self._store = store
        # A rollback must not delete a task or a copy that a concurrent request relies on.
        self._lock = threading.Lock()

    def build_draft(self, request: AgreementRequest) -> tuple[Policy, Task]:
        """Return the policy and the task that `request` describes, without proposing them.

        An omitted term comes from the amended agreement, or else from the defaults.

        Raises:
            InvalidInputError: The task or a term is invalid.
            NotFoundError: A participant or the amended agreement does not exist.
        """
        state = self._ledger.sync()
        terms: dict[str, Any] = {"expires": datetime.now(UTC) + _DEFAULT_DURATION}
        participant_ids = state.active_member_ids
        amended_task = None
        if request.amends:
            terms = get_inherited_terms(state.policy(request.amends))
            amended_task = self._store.fetch_task(request.amends)
            amended = state.get_agreement(request.amends)
            participant_ids &= amended.participants - amended.withdrawn_members
        task = Task.from_toml(request.task) if request.task else amended_task
        if task is None:
            raise InvalidInputError("An agreement needs a task, unless it amends another.")
        inherited_key = amended_task.category_key if amended_task else None
        task = task.with_key(task.category_key or inherited_key)

        bounds = terms.get("bounds", {}) | request.bounds
        terms |= {"participants": state.get_member_names(participant_ids)}
        terms |= request.model_dump(exclude={"task", "amends"}, exclude_none=True)
        families = terms.get("families", Policy.model_fields["families"].default)
        terms |= {"task": task.compute_digest(), "bounds": get_default_bounds(families) | bounds}
        if terms.get("epsilon"):
            given_terms = {name: value for name, value in terms.items() if value is not None}
            terms = _DEFAULT_PRIVACY_TERMS | given_terms
        try:
            policy = add_derived_terms(Policy.model_validate(terms))
        except ValidationError as error:
            raise InvalidInputError.from_validation_error("The agreement", error) from None
        require_distinct_name("model", policy.model, state.models)
        check_policy_names(policy, request.bounds)
        check_private_task(policy, task)
        state.build_proposal(policy)  # Raises for an unknown participant.
        return policy, task

    def propose(self, request: AgreementRequest) -> int:
        """Record the policy on the ledger, and store the encrypted task at the hub.

        Returns:
            The new agreement's id.

        Raises:
            InvalidInputError: See `build_draft`.
            UnavailableError: The chain or the hub is unreachable.
        """
        policy, task = self.build_draft(request)
        state = self._ledger.state
        participant_ids = {state.get_member_by_name(name).id for name in policy.participants}

        def distribute_task(rollback: ExitStack) -> None:
            self._store.save_task(task, rollback)
            # A push replaces this member's earlier copy, so it must include that copy's readers.
            reader_ids = self._store.get_task_readers(policy.task)
            self._session.hub.push(task.to_canonical_json(), participant_ids | reader_ids)
            rollback.callback(self._restore_hub_copy, task, reader_ids)

        proposal = state.build_proposal(policy, request.amends or 0)
        with self._lock:
            transaction = self._session.submit(proposal, stage=distribute_task)
        agreement_id = self._ledger.state.get_agreement_by_transaction(transaction).id
        add_audit_detail(f"agreement {agreement_id}")
        return agreement_id

    def sign(self, agreement_id: int, request: SignatureRequest) -> list[str]:
        """Sign the agreement. Signing again only changes the data set and the holdout.

        Returns:
            A description of each change to the bank's earlier selection for this agreement.

        Raises:
            ConflictError: The digest in `request` differs, the bank is not a participant, or a
                private agreement is signed with a holdout fraction.
            InvalidInputError: The data set does not match the task.
        """
        state = self._ledger.sync()
        agreement = state.get_agreement(agreement_id)
        policy = state.policy(agreement_id)
        if request.digest not in (None, agreement.digest):
            raise ConflictError(
                f"Agreement {agreement_id} has the digest {agreement.digest}, not the one given.",
                "Read it again before you sign.",
            )
        if self._session.member_id not in agreement.participants:
            raise ConflictError(f"This member is not a participant of agreement {agreement_id}.")
        task = self._store.fetch_task(agreement_id)
        check_private_task(policy, task)
        holdout_fraction, test_dataset = self._resolve_holdout(agreement_id, policy.model, request)
        if policy.epsilon:
            if request.hold_back:
                raise ConflictError(
                    f"hold_back={request.hold_back} would weaken the privacy guarantee, because "
                    "one row can move the boundary between training and holdout rows.",
                    "Hold back a separate data set with test_dataset.",
                )
            holdout_fraction = 0.0
        if test_dataset is not None:
            self._datasets.get_transaction_snapshot(test_dataset).get_column_indices(task)
        self._datasets.preload(request.dataset, task, holdout_fraction, policy)

        signed = SignedAgreement(policy, task, request.dataset, holdout_fraction, test_dataset)
        return self._save_and_submit(agreement_id, signed)

    def withdraw(self, agreement_id: int) -> None:
        """Withdraw from the agreement, or raise `NotFoundError` if it does not exist."""
        self._ledger.sync().get_agreement(agreement_id)
        self._session.submit(Withdraw(agreement_id))

    def _save_and_submit(self, agreement_id: int, signed: SignedAgreement) -> list[str]:
        """Store `signed`, sign unless the bank has done so, and describe the changes."""
        with self._lock:
            agreement = self._ledger.state.get_agreement(agreement_id)
            previous = self._store.find_signed(agreement_id)
            save_copy = partial(self._store.save_signed, agreement_id, signed)
            if self._session.member_id in agreement.signatures:
                save_copy(ExitStack())  # No later step can fail, so nothing is rolled back.
            else:
                # A signature without a copy would make the node decline every round.
                self._session.submit(SignAgreement(agreement_id, agreement.digest), stage=save_copy)
        self._datasets.increment_change_count()
        holdout = signed.test_dataset or signed.holdout_fraction
        add_audit_detail(f"data set {signed.dataset}, holding back {holdout}")
        changes = _describe_changes(previous, signed) if previous else []
        for change in changes:
            add_audit_detail(change)
            _logger.warning("Agreement %d was signed again: %s", agreement_id, change)
        return changes

    def _restore_hub_copy(self, task: Task, reader_ids: set[int]) -> None:
        """Limit this member's copy of `task` to `reader_ids`, or delete it if there are none."""
        try:
            if reader_ids:
                self._session.hub.push(task.to_canonical_json(), reader_ids)
            else:
                self._session.hub.delete(task.compute_digest())
        except FedledgerError as error:
            _logger.warning("The hub keeps the task of a rejected proposal. %s", error)

    def _resolve_holdout(
        self, agreement_id: int, model: str, request: SignatureRequest
    ) -> tuple[float, str | None]:
        """Keep the previous holdout by default, so that an amendment does not change the rows."""
        if request.hold_back is not None or request.test_dataset is not None:
            return request.hold_back or 0.0, request.test_dataset
        previous = self._store.find_signed(agreement_id) or self._store.find_newest_signed(model)
        if previous and previous.test_dataset != request.dataset:
            return previous.holdout_fraction, previous.test_dataset
        return _DEFAULT_HOLDOUT_FRACTION, None


def _describe_changes(previous: SignedAgreement, current: SignedAgreement) -> list[str]:
    values = {
        "dataset": (previous.dataset, current.dataset),
        "hold_back": (previous.holdout_fraction, current.holdout_fraction),
        "test_dataset": (previous.test_dataset or "none", current.test_dataset or "none"),
    }
    return [
        f"{name} changed from {old} to {new}" for name, (old, new) in values.items() if old != new
    ]
