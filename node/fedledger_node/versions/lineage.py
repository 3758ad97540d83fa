"""The plans, source versions and training data behind a version."""

from collections.abc import Iterator

from fedledger_node.features.task import Task
from fedledger_node.model.file import Model
from fedledger_node.storage.training_tables import RoundRepository, TrainingData
from fedledger_node.storage.version_tables import LocalPlanRepository
from fedledger_node.training.plan import Plan
from fedledger_node.training.program import unpack_start_model
from fedledger_node.versions.store import VersionStore
from fedledger_registry.errors import ConflictError
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.replay.entries import Version


class VersionLineage:
    """Resolves the earlier versions and the data that a version or a plan builds on."""

    def __init__(
        self,
        ledger: Ledger,
        versions: VersionStore,
        rounds: RoundRepository,
        local_plans: LocalPlanRepository,
    ) -> None:
        self._ledger = ledger
        self._versions = versions
        self._rounds = rounds
        self._local_plans = local_plans

    def find_plan(self, version: Version) -> Plan | None:
        """Return the plan of the round that published `version`, or None for a local version."""
        if version.round is None:
            return None
        return Plan.from_bytes(self._ledger.state.get_round(version.round).plan.encode())

    def iterate_training_data(self, version: Version) -> Iterator[TrainingData]:
        """Yield this bank's data in `version` and, recursively, in its source versions."""
        plan = self.find_plan(version)
        if plan is None:
            if data := self._local_plans.find_training_data(version.model, version.digest):
                yield data
            return
        if not plan.members and (data := self._rounds.find_training_data(version.round or 0)):
            yield data
        for number in plan.source_versions:
            source = self._ledger.state.get_version(version.model, number)
            yield from self.iterate_training_data(source)

    def load_source_model(self, agreement_id: int, task: Task, plan: Plan) -> Model | None:
        """Return the ensemble that `plan` defines, or the model that it continues, or None.

        Args:
            agreement_id: The agreement under which `plan` runs.
            task: The agreement's task, for which every source version must have been trained.
            plan: The round's plan.

        Raises:
            ConflictError: A source version is local, is revoked, has another task, or would become
                readable by members whom its own agreement excludes.
        """
        models = [self._load_source(agreement_id, task, number) for number in plan.source_versions]
        if plan.members:
            return Model.create_ensemble(models)
        if not models:
            return None
        unpack_start_model(models[0], plan)  # Raises if the plan cannot continue this model.
        return models[0]

    def _load_source(self, agreement_id: int, task: Task, number: int) -> Model:
        state = self._ledger.state
        version = state.get_version(state.policy(agreement_id).model, number)

        def build_error(reason: str) -> ConflictError:
            cause = f"Version {number} of {version.model!r} {reason}."
            return ConflictError(cause, "Name another version.")

        if version.agreement is None:
            raise build_error("is one bank's own")
        if version.revocation_record:
            raise build_error("is revoked")
        if not state.pullers(agreement_id) <= state.pullers(version.agreement):
            raise build_error("would reach members that its own agreement leaves out")
        model = self._versions.load_model(version)
        expected_task = task if task.needs_key else task.model_copy(update={"category_key": None})
        if model.pipeline.task.to_canonical_json() != expected_task.to_canonical_json():
            raise build_error("was trained for another task")
        return model
