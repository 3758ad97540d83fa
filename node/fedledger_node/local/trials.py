"""Trying the hyperparameters that other members share, and reporting whether they helped."""

import logging

from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.features.task import Task
from fedledger_node.local.versions import LocalVersionService
from fedledger_node.runtime.background import RetryQueue
from fedledger_node.runtime.ledger_watcher import LedgerCursor, VersionScanner
from fedledger_node.schemas.local import TrialInfo
from fedledger_node.storage.version_tables import TrialRepository
from fedledger_node.training.plan import Plan
from fedledger_registry.errors import ConflictError, InvalidInputError, NotFoundError
from fedledger_registry.replay.entries import AgreementStatus, Version
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import Report, Share
from fedledger_registry.statements.values import encode_text

_logger = logging.getLogger(__name__)


class TrialService:
    """Runs trials on request, and automatically for plans that the model's agreement allows."""

    def __init__(
        self,
        session: ConsortiumSession,
        agreements: AgreementStore,
        local_versions: LocalVersionService,
        repository: TrialRepository,
    ) -> None:
        self._session = session
        self._agreements = agreements
        self._local_versions = local_versions
        self._repository = repository
        self._scanner = VersionScanner()
        self._cursor: LedgerCursor | None = None
        self._queue = RetryQueue("The trial", self._run_automatically)

    def on_ledger_update(self, state: State) -> None:
        """Queue the versions with shared hyperparameters, and run the trials that are due."""
        for version in self._scanner.take_due_versions(state):
            if version.hyperparameters:
                self._queue.add((version.model, version.number))
        # The scanner finds what was shared before this node started.
        for record in self._cursor.list_new_records(state) if self._cursor else ():
            if isinstance(record.statement, Share):
                self._queue.add((record.statement.model, record.statement.version))
        self._cursor = LedgerCursor.from_state(state) if state.records else None
        self._queue.process_due()

    def run_trial(self, version: Version, dataset: str, task: Task) -> TrialInfo:
        """Compare the shared plan of `version` with the bank's own, and report it on the ledger.

        Raises:
            ConflictError: No other member has shared hyperparameters for `version`.
            InvalidInputError: `dataset` does not match `task`, or has too few frauds.
        """
        trial = self._compare_plans(version, dataset, task)
        self._report(version, trial)
        self._repository.save(version.model, version.number, trial)
        return trial

    def get_result(self, version: Version) -> TrialInfo:
        """Return the stored trial of `version`, or raise `NotFoundError`."""
        if trial := self._repository.find(version.model, version.number):
            return trial
        raise NotFoundError(
            f"This node has not tried the hyperparameters of version {version.number}."
        )

    def _compare_plans(self, version: Version, dataset: str, task: Task) -> TrialInfo:
        shared_plan = self._parse_shared_plan(version)
        own_plan = self._local_versions.find_newest_plan(version.model) or Plan.create(
            shared_plan.family, shared_plan.mode, {}
        )
        return self._local_versions.compare_plans(
            version.model, dataset, task, own_plan, shared_plan
        )

    def _parse_shared_plan(self, version: Version) -> Plan:
        if not version.hyperparameters or version.author == self._session.member_id:
            raise ConflictError(
                f"No other member has shared hyperparameters for version {version.number}."
            )
        return Plan.from_bytes(encode_text(version.hyperparameters))

    def _report(self, version: Version, trial: TrialInfo) -> None:
        self._session.submit(Report(version.model, version.number, version.digest, trial.helped))

    def _run_automatically(self, key: tuple[str, int]) -> None:
        ledger = self._session.ledger
        state = ledger.state
        version = state.versions[key]
        member = self._session.member
        agreement = state.agreements.get(state.get_model(version.model).agreement)
        if (
            not (member and member.is_active and agreement)
            or agreement.get_status(ledger.get_time()) is not AgreementStatus.IN_FORCE
            or version.revocation_record
            or member.id in version.reports
            or version.author not in agreement.participants - {member.id}
            or not (signed := self._agreements.find_signed(agreement.id))
        ):
            return
        tried_numbers = self._repository.list_numbers(version.model)
        try:
            if version.number in tried_numbers:
                self._report(version, self.get_result(version))
            # The count is limited, as each report costs CPU time and reveals one bit of the data.
            elif len(tried_numbers) < signed.policy.max_rounds:
                self._parse_shared_plan(version).check_against(signed.policy)
                trial = self._compare_plans(version, signed.dataset, signed.task)
                # It is stored first, so that a failed report is retried without training again.
                self._repository.save(version.model, version.number, trial)
                self._report(version, trial)
        except (InvalidInputError, NotFoundError, ConflictError) as error:
            message = "Not trying the hyperparameters of version %d of %r: %s"
            _logger.warning(message, version.number, version.model, error)
