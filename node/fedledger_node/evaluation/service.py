"""Running and storing a bank's evaluations."""

import json
import threading
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from fedledger_node.access.audit import add_audit_detail
from fedledger_node.consortium.agreements import AgreementStore, SignedAgreement
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.datasets.service import DatasetService, PreparedSnapshot
from fedledger_node.evaluation.baseline import get_baseline_file
from fedledger_node.evaluation.bootstrap import Bootstrap, BootstrapResult, build_curve
from fedledger_node.evaluation.budget import RowMetadata, evaluate_at_budget, fit_calibration
from fedledger_node.evaluation.holdout import HoldoutSet, resolve_amount_column
from fedledger_node.evaluation.joint import evaluate_jointly
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Federation
from fedledger_node.model.file import Model
from fedledger_node.schemas.evaluations import (
    Budget,
    Calibration,
    Evaluation,
    HeldBack,
    JointEvaluation,
    Performance,
)
from fedledger_node.statistics.arrays import Doubles
from fedledger_node.storage.evaluation_tables import (
    BudgetRepository,
    EvaluationRepository,
    JointEvaluationRepository,
)
from fedledger_node.storage.files import BaselineModelCache
from fedledger_node.training.plan import Plan
from fedledger_node.versions.lineage import VersionLineage
from fedledger_node.versions.store import VersionStore
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import ConflictError, NotFoundError
from fedledger_registry.replay.entries import Round, Version
from fedledger_registry.replay.state import State

_METHOD_VERSION = 2
"""Increase it when a metric's computation changes, so that stored results are not reused."""


class _ModelResult(NamedTuple):
    performance: Performance
    bootstrap: BootstrapResult
    scores: Doubles


class EvaluationService:
    """Compares versions with the bank's baseline and the champion on the bank's holdout rows."""

    def __init__(
        self,
        session: ConsortiumSession,
        datasets: DatasetService,
        agreements: AgreementStore,
        versions: VersionStore,
        lineage: VersionLineage,
        baselines: BaselineModelCache,
        budgets: BudgetRepository,
        results: EvaluationRepository,
        joint_results: JointEvaluationRepository,
    ) -> None:
        self._session = session
        self._datasets = datasets
        self._agreements = agreements
        self._versions = versions
        self._lineage = lineage
        self._baselines = baselines
        self._budgets = budgets
        self._results = results
        self._joint_results = joint_results
        self._lock = threading.Lock()

    def get_signed_agreement(self, model: str) -> SignedAgreement:
        """Return the newest signed agreement on `model`, or raise `NotFoundError`."""
        if signed := self._agreements.find_newest_signed(model):
            return signed
        raise NotFoundError(
            f"This bank has signed no agreement on {model!r}, so it holds back no rows for it."
        )

    def get_budget(self, model: str) -> Budget:
        """Return the alert budget of `model`, or the default if none is set."""
        return self._budgets.find(model) or Budget()

    def set_budget(self, model: str, budget: Budget) -> None:
        """Store the alert `budget` of `model`.

        Raises:
            NotFoundError: The bank has signed no agreement on `model`.
            InvalidInputError: The budget's amount column is not a numeric column of the task.
        """
        resolve_amount_column(self.get_signed_agreement(model).task, budget.amount)
        self._budgets.save(model, budget)
        add_audit_detail(f"{budget.alerts_per_day} alerts a day")

    def list_evaluations(self, model: str, limit: int) -> list[Evaluation]:
        """Return the last evaluation of at most `limit` versions of `model`, newest first."""
        return self._results.list_newest_first(model, limit)

    def get_evaluation(self, model: str, number: int) -> Evaluation:
        """Return the last evaluation of version `number` of `model`, or raise `NotFoundError`."""
        if evaluation := self._results.find(model, number):
            return evaluation
        raise NotFoundError(
            f"This node has not evaluated version {number} of {model!r}.", "Evaluate it first."
        )

    def evaluate(
        self,
        state: State,
        version: Version,
        baseline_number: int | None = None,
        *,
        store: bool = True,
    ) -> Evaluation:
        """Evaluate `version`, or return its stored evaluation if no input has changed.

        Args:
            state: The ledger state whose champion the version is compared with.
            version: The version to evaluate.
            baseline_number: One of the bank's local versions, to use instead of a trained baseline.
            store: Whether a new result replaces the version's stored evaluation.

        Raises:
            NotFoundError: The bank has signed no agreement on the model.
            ConflictError: The holdout lacks a class, or `baseline_number` is not this bank's.
        """
        model = version.model
        signed = self.get_signed_agreement(model)
        budget = self.get_budget(model)
        champion_number = state.get_model(model).champion
        if champion_number == version.number:
            champion_number = None
        champion = state.get_version(model, champion_number) if champion_number else None
        baseline = state.get_version(model, baseline_number) if baseline_number else None
        if baseline and baseline.author != self._session.member_id:
            raise ConflictError(
                f"Version {baseline_number} of {model!r} is not one of this bank's own."
            )
        dataset_names = filter(None, [signed.dataset, signed.test_dataset])
        digests = [self._datasets.get_newest_snapshot(name).digest for name in dataset_names]
        data_inputs = [signed.task.compute_digest(), signed.holdout_fraction, *digests]
        cache_key = json.dumps(
            [_METHOD_VERSION, *data_inputs, budget.model_dump(), champion_number, baseline_number]
        )
        with self._lock:
            evaluation = self._results.find(model, version.number, cache_key)
            if evaluation is None:
                evaluation = self._compute_evaluation(signed, budget, version, champion, baseline)
                if store:
                    self._results.save(evaluation, cache_key)
        return evaluation

    def compute_calibration(self, version: Version, model: Model) -> tuple[Calibration, bool]:
        """Compute only the calibration of an evaluation of `version`, whose parsed file is `model`.

        Returns:
            The calibration, and whether the task has a time column. Without one, a daily budget
            does not determine a threshold.

        Raises:
            NotFoundError: The bank has signed no agreement on the model.
            ConflictError: The holdout is empty or lacks a class.
        """
        signed = self.get_signed_agreement(version.model)
        holdout = self.load_holdout(signed, [version])
        rows = _build_metadata(holdout, None)
        max_alerts = rows.compute_max_alerts(self.get_budget(version.model).alerts_per_day)
        calibration = fit_calibration(holdout.compute_scores(model), rows.labels, max_alerts)
        return calibration, bool(signed.task.time)

    def load_holdout(
        self, signed: SignedAgreement, versions: Iterable[Version], *, is_private: bool = False
    ) -> HoldoutSet:
        """Return the holdout of `signed`, without the rows that `versions` were trained on.

        Args:
            signed: The agreement that names the holdout.
            versions: The versions that will be evaluated.
            is_private: Whether the result is released under differential privacy; see `HoldoutSet`.

        Raises:
            NoHoldoutError: No labelled holdout row remains.
        """
        training_data = [
            data for version in versions for data in self._lineage.iterate_training_data(version)
        ]
        return HoldoutSet(self._datasets, signed, training_data, is_private=is_private)

    def get_baseline_file(self, version: Version) -> bytes:
        """Return the model file of the baseline that `version` is compared with."""
        signed = self.get_signed_agreement(version.model)
        data = self._datasets.prepare_snapshot(signed.dataset, signed.task, signed.holdout_fraction)
        return self._get_baseline_file(version, signed.task, data)

    def contribute_to_joint_evaluation(
        self, round_: Round, plan: Plan, holdout: HoldoutSet, model: Model, federation: Federation
    ) -> None:
        """Evaluate the round's `model` with all banks on its roster, and store the result.

        Args:
            round_: The running round.
            plan: The round's plan.
            holdout: This bank's holdout rows.
            model: The model that the round has trained.
            federation: The round's secure sum, which every bank calls at the same time.
        """
        baseline_scores = None
        # A private round omits the baseline: through it, one training row can change every score.
        if not plan.budget:
            content = get_baseline_file(self._baselines, holdout.task, holdout.training_data, plan)
            baseline_scores = holdout.compute_scores(Model.from_bytes(content))
        result = evaluate_jointly(
            round_.id,
            holdout.build_metadata(),
            holdout.compute_scores(model),
            baseline_scores,
            self.get_budget(round_.model).alerts_per_day,
            federation,
        )
        self._joint_results.save(result)

    def get_joint_evaluation(self, version: Version) -> JointEvaluation:
        """Return the joint evaluation from the round of `version`, or raise `NotFoundError`."""
        if version.round and (result := self._joint_results.find(version.round)):
            return result
        raise NotFoundError(
            f"This node has no joint evaluation of version {version.number}.",
            "It requires a round that was proposed with evaluate and has this bank on its roster.",
        )

    def _get_baseline_file(self, version: Version, task: Task, data: PreparedSnapshot) -> bytes:
        return get_baseline_file(self._baselines, task, data, self._lineage.find_plan(version))

    def _compute_evaluation(
        self,
        signed: SignedAgreement,
        budget: Budget,
        version: Version,
        champion_version: Version | None,
        baseline_version: Version | None,
    ) -> Evaluation:
        versions = filter(None, [version, champion_version, baseline_version])
        holdout = self.load_holdout(signed, versions)
        amount_column = resolve_amount_column(signed.task, budget.amount)
        rows = _build_metadata(holdout, amount_column)
        bootstrap = Bootstrap(rows.labels, holdout.assign_bootstrap_groups())

        def evaluate_model(evaluated: Version | None) -> _ModelResult:
            """Evaluate the version `evaluated` or, if it is None, the trained baseline."""
            if evaluated:
                content = self._versions.read_file(evaluated)
            else:
                content = self._get_baseline_file(version, holdout.task, holdout.training_data)
            scores = holdout.compute_scores(Model.from_bytes(content))
            result = bootstrap.evaluate(scores)
            performance = Performance(
                version=evaluated.number if evaluated else None,
                digest=compute_sha256(content),
                at_budget=evaluate_at_budget(rows, scores, budget.alerts_per_day),
                curve=build_curve(result.counts),
                **result.compute_estimates(),
            )
            return _ModelResult(performance, result, scores)

        candidate = evaluate_model(version)
        baseline = evaluate_model(baseline_version)
        champion = evaluate_model(champion_version) if champion_version else None
        compute_gain_over = candidate.bootstrap.compute_gain_over
        max_alerts = rows.compute_max_alerts(budget.alerts_per_day)
        return Evaluation(
            model=version.model,
            version=version.number,
            time=datetime.now(UTC),
            held_back=HeldBack(
                dataset=holdout.dataset,
                snapshot=holdout.snapshot.digest,
                rows=len(rows.labels),
                frauds=rows.labels.sum(),
                days=rows.day_count if signed.task.time else None,
                left_out=holdout.excluded_count,
            ),
            budget=budget.model_copy(update={"amount": amount_column}),
            candidate=candidate.performance,
            own=baseline.performance,
            champion=champion.performance if champion else None,
            over_own=compute_gain_over(baseline.bootstrap),
            over_champion=compute_gain_over(champion.bootstrap) if champion else None,
            calibration=fit_calibration(candidate.scores, rows.labels, max_alerts),
        )


def _build_metadata(holdout: HoldoutSet, amount_column: str | None) -> RowMetadata:
    """Return the holdout's metadata, or raise if it has only one class."""
    rows = holdout.build_metadata(amount_column)
    if rows.labels.all() or not rows.labels.any():
        raise ConflictError(
            f"The held-back rows of {holdout.dataset!r} need both frauds and legitimate rows.",
            "Hold back more rows, or wait for labels.",
        )
    return rows
