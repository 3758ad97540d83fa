"""Training, importing and registering a bank's own versions. Their files never leave the bank."""

import threading
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.datasets.service import DatasetService, PreparedSnapshot
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Alone
from fedledger_node.local.search import ValidationSplit, generate_plans
from fedledger_node.model.file import Model
from fedledger_node.schemas.local import Candidate, LocalRequest, TaskRequest, TrialInfo
from fedledger_node.storage.training_tables import TrainingData
from fedledger_node.storage.version_tables import LocalPlanRepository
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import train_model
from fedledger_node.versions.store import VersionStore
from fedledger_registry.artifacts.envelope import MAX_CONTENT_BYTES
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import ConflictError, TooLargeError
from fedledger_registry.replay.entries import Version
from fedledger_registry.statements.kinds import RegisterLocal, Share


class LocalVersionService:
    """Creates local versions, of which only the digest is recorded on the ledger."""

    def __init__(
        self,
        session: ConsortiumSession,
        datasets: DatasetService,
        agreements: AgreementStore,
        versions: VersionStore,
        plans: LocalPlanRepository,
    ) -> None:
        self._session = session
        self._datasets = datasets
        self._agreements = agreements
        self._versions = versions
        self._plans = plans
        # One local job runs at a time, so that rounds and scoring keep their share of the CPU.
        self._training_lock = threading.Lock()
        # A rollback must not delete a file that a concurrent request registers too.
        self._registration_lock = threading.Lock()

    def resolve_task(self, request: TaskRequest) -> Task:
        """Return the task of the agreement that `request` names, or the task that it contains."""
        if request.agreement:
            return self._agreements.fetch_task(request.agreement)
        # The key also salts the model's digest, which is recorded on the chain.
        return Task.from_toml(request.task or "").with_key()

    def train_version(self, model: str, request: LocalRequest) -> tuple[Version, list[Candidate]]:
        """Train on the bank's own rows, without the model's holdout, and register the result.

        Returns:
            The new version, and the candidates of the hyperparameter search, best first.

        Raises:
            InvalidInputError: The plan is invalid, or the data set does not match the task.
        """
        plan = Plan.create(request.family, request.mode, request.parameters)
        task = self.resolve_task(request)
        data = self._prepare_data(model, request.dataset, task)
        candidates = []
        with self._training_lock:
            if request.search:
                split = ValidationSplit.from_snapshot(self._datasets, data, task)
                plans = islice(generate_plans(plan, request.parameters), request.search)
                candidates = [split.evaluate_plan(sampled_plan) for sampled_plan in plans]
                candidates.sort(key=lambda candidate: -candidate.average_precision)
                plan = Plan.create(plan.family, plan.mode, candidates[0].parameters)
            trained = train_model(plan, task, data.prepared, Alone())
        training_data = TrainingData(data.snapshot.digest, data.holdout_fraction)
        origin = (plan.to_bytes().decode(), training_data)
        return self._register(model, trained.to_bytes(), origin), candidates

    def compare_plans(
        self, model: str, dataset: str, task: Task, own_plan: Plan, shared_plan: Plan
    ) -> TrialInfo:
        """Return the validation results of two plans on `dataset`, without the holdout.

        Args:
            model: The model whose holdout is excluded.
            dataset: The data set's name.
            task: The task that defines the features.
            own_plan: The bank's plan.
            shared_plan: Another member's plan.

        Raises:
            InvalidInputError: `dataset` does not match `task`, or has too few frauds.
        """
        data = self._prepare_data(model, dataset, task)
        split = ValidationSplit.from_snapshot(self._datasets, data, task)
        with self._training_lock:
            return split.compare_plans(own_plan, shared_plan)

    def convert_xgboost(self, path: Path, request: TaskRequest) -> bytes:
        """Return the XGBoost model at `path` as a Fedledger model file for the request's task.

        Raises:
            TooLargeError: The file exceeds the limit for model files.
            InvalidInputError: The file is not a supported XGBoost model for the task.
        """
        from fedledger_node.model.from_xgboost import import_xgboost

        if path.stat().st_size > MAX_CONTENT_BYTES:
            raise TooLargeError(f"A model file may have at most {MAX_CONTENT_BYTES:,} bytes.")
        return import_xgboost(path.read_bytes(), self.resolve_task(request)).to_bytes()

    def register_file(self, model: str, content: bytes) -> Version:
        """Register the Fedledger model file `content` as a version of `model`.

        Raises:
            InvalidInputError: `content` is not a valid model file.
        """
        Model.from_bytes(content)
        return self._register(model, content)

    def share_hyperparameters(self, version: Version) -> None:
        """Record the plan of `version` on the ledger, for other members to try.

        Raises:
            ConflictError: This node did not train the version alone.
        """
        plan = self._plans.find_plan(version.model, version.digest)
        if plan is None:
            raise ConflictError(
                f"This node did not train version {version.number} of {version.model!r} alone, so "
                "it has no hyperparameters to share."
            )
        self._session.submit(Share(version.model, version.number, version.digest, plan))

    def find_newest_plan(self, model: str) -> Plan | None:
        """Return the plan of the last version of `model` that the bank trained alone, or None."""
        state = self._session.ledger.state
        # The ledger decides, since a stored plan's registration may never have been recorded.
        digests = self._plans.get_digests(model)
        for number in range(state.get_model(model).version_count if digests else 0, 0, -1):
            digest = state.get_version(model, number).digest
            if digest in digests and (plan := self._plans.find_plan(model, digest)):
                return Plan.from_bytes(plan.encode())
        return None

    def _prepare_data(self, model: str, dataset: str, task: Task) -> PreparedSnapshot:
        holdout_fraction = self._agreements.get_holdout_fraction(model, dataset)
        return self._datasets.prepare_snapshot(dataset, task, holdout_fraction)

    def _register(
        self, model: str, content: bytes, origin: tuple[str, TrainingData] | None = None
    ) -> Version:
        """Register the file `content`. `origin` has its JSON plan and data, if trained here."""
        digest = compute_sha256(content)

        def store_version(rollback: ExitStack) -> None:
            self._versions.stage_file(content, rollback)
            if origin and self._plans.find_plan(model, digest) is None:
                self._plans.save(model, digest, *origin)
                rollback.callback(self._plans.delete, model, digest)

        with self._registration_lock:
            transaction = self._session.submit(RegisterLocal(model, digest), stage=store_version)
        return self._session.ledger.state.get_version_by_transaction(transaction)
