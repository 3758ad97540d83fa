"""Drift and daily metrics of a served model, computed from the decision log on request."""

import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from fedledger_node.consortium.agreements import AgreementStore, NoHoldoutError
from fedledger_node.data.documents import parse_duration
from fedledger_node.data.times import SECONDS_PER_DAY
from fedledger_node.datasets.service import DatasetService
from fedledger_node.evaluation.holdout import HoldoutSet
from fedledger_node.features.prepare import prepare
from fedledger_node.features.rows import Matrix
from fedledger_node.features.task import Task
from fedledger_node.monitoring.drift import DECILES, compute_feature_drift, compute_numeric_drift
from fedledger_node.schemas.monitoring import Day, Drift
from fedledger_node.serving.decisions import decode_features
from fedledger_node.serving.deployment import DeploymentCache
from fedledger_node.serving.history import HistoryLoader
from fedledger_node.serving.selection import VersionSelector
from fedledger_node.serving.served import LoadedModel
from fedledger_node.statistics.arrays import Doubles
from fedledger_node.statistics.ranking import ClassCounts
from fedledger_node.storage.scoring_tables import DecisionRepository
from fedledger_registry.errors import NotFoundError

MAX_COMPARED_ROWS = 20_000


@dataclass(frozen=True)
class _ReferenceSample:
    """The rows that recent decisions are compared with."""

    cache_key: tuple[object, ...]
    description: str
    features: Matrix
    scores: Doubles


class MonitoringService:
    """Reports on the served version of a model."""

    def __init__(
        self,
        datasets: DatasetService,
        agreements: AgreementStore,
        selector: VersionSelector,
        deployments: DeploymentCache,
        history: HistoryLoader,
        decisions: DecisionRepository,
    ) -> None:
        self._datasets = datasets
        self._agreements = agreements
        self._selector = selector
        self._deployments = deployments
        self._history = history
        self._decisions = decisions
        self._references: dict[str, _ReferenceSample] = {}

    def compute_daily_metrics(self, model: str, day_count: int) -> list[Day]:
        """Summarize the decisions logged in the last `day_count` days, oldest day first.

        A decision belongs to the date of its transaction if the task has a timestamp. A
        transaction that is dated later than its decision belongs to the date of the decision.

        Raises:
            NotFoundError: No version of `model` is served.
        """
        task = self._selector.get_served(model).model.pipeline.task
        now = time.time()
        has_timestamp = task.columns.get(task.time or "") == "timestamp"
        days = self._decisions.count_by_day(
            model, now, day_count, by_transaction_time=has_timestamp
        )
        summaries = [_summarize_day(day, np.array(rows, float), task, now) for day, rows in days]
        return summaries[::-1]

    def compute_drift(self, model: str, day_count: int) -> Drift:
        """Compare the served version's last `day_count` days of decisions with reference rows.

        Raises:
            NotFoundError: No version of `model` is served, or the node has no reference rows.
        """
        served = self._selector.get_served(model)
        start_time = time.time() - day_count * SECONDS_PER_DAY
        table = self._decisions.read_table(
            model=model,
            version=served.version.number,
            after_id=self._decisions.find_last_id_before(start_time),
            limit=MAX_COMPARED_ROWS,
            newest_first=True,
        )
        reference = self._get_reference(served)
        score_drift = None
        feature_drifts = []
        if table.height:
            scores = table["score"].to_numpy()
            score_drift = compute_numeric_drift("score", reference.scores, scores, (*DECILES, 0.99))
            observed = decode_features(table)
            feature_drifts = compute_feature_drift(served.model, reference.features, observed)
        return Drift(
            model=model,
            version=served.version.number,
            since=datetime.fromtimestamp(start_time, UTC),
            decisions=table.height,
            reference=reference.description,
            reference_rows=len(reference.scores),
            score=score_drift,
            features=sorted(feature_drifts, key=lambda drift: -drift.psi),
        )

    def _get_reference(self, served: LoadedModel) -> _ReferenceSample:
        model = served.version.model
        dataset = self._deployments.get_settings(model).dataset
        cache_key = (served.version.digest, dataset, self._datasets.change_count)
        reference = self._references.get(model)
        if reference is None or reference.cache_key != cache_key:
            description, features = self._load_reference_rows(served, dataset)
            if (row_count := features.shape[1]) > MAX_COMPARED_ROWS:
                generator = np.random.default_rng(0)
                indices = generator.choice(row_count, MAX_COMPARED_ROWS, replace=False)
                features = features.take(indices, axis=1)
            scores = served.model.predictor.scores(features)
            reference = _ReferenceSample(cache_key, description, features, scores)
            self._references[model] = reference
        return reference

    def _load_reference_rows(self, served: LoadedModel, dataset: str | None) -> tuple[str, Matrix]:
        """Prefer holdout rows, since a model is overconfident on the rows it was trained on."""
        model = served.version.model
        pipeline = served.model.pipeline
        if signed := self._agreements.find_newest_signed(model):
            with suppress(NoHoldoutError):
                holdout = HoldoutSet(self._datasets, signed)
                features = holdout.build_matrix(served.model)
                return f"the held-back rows of {holdout.dataset}", features
        dataset = dataset or self._history.find_dataset(model, pipeline.task)
        if dataset is None:
            raise NotFoundError(
                f"This node has no rows to compare the decisions of {model!r} with.",
                "Register a data set, and name it in the model's scoring settings.",
            )
        snapshot = self._datasets.get_newest_snapshot(dataset)
        table = self._datasets.read_table(snapshot, pipeline.task)
        return f"the rows of {dataset}", pipeline.transform(prepare(pipeline.task, table))


def _summarize_day(day: float, groups: Doubles, task: Task, now: float) -> Day:
    """Compute the metrics of `day` from the `groups` that `count_by_day` yields for it."""
    scores, is_alert, labels, counts, future_counts, future_ids = groups.T
    frauds = counts * (labels == 1)
    legitimate = counts * (labels != 1 if task.unlabelled == "genuine" else labels == 0)
    true_positives = frauds @ is_alert
    labelled_alerts = (frauds + legitimate) @ is_alert
    bins = np.unique(-scores, return_inverse=True)[1]
    by_score = (np.bincount(bins, weights).astype(np.float64) for weights in (frauds, legitimate))
    average_precision, _ = ClassCounts(*by_score).compute_metrics()
    if task.label_delay:
        is_mature = now >= (day + 1) * SECONDS_PER_DAY + parse_duration(task.label_delay)
    else:
        is_mature = bool((labels >= 0).all())
    has_precision = labelled_alerts and legitimate.any()
    # If only alerts have labels, every known fraud was caught, whatever the model missed.
    is_pass = is_alert == 0
    has_recall = frauds.any() and (not is_pass.any() or (frauds + legitimate)[is_pass].any())
    return Day(
        day=datetime.fromtimestamp(day * SECONDS_PER_DAY, UTC).date(),
        decisions=int(counts.sum()),
        alerts=int(counts @ is_alert),
        mean_score=counts @ scores / counts.sum(),
        labelled=int(counts @ (labels >= 0)),
        frauds=int(frauds.sum()),
        caught=int(true_positives),
        mature=is_mature,
        precision=true_positives / labelled_alerts if has_precision else None,
        recall=true_positives / frauds.sum() if has_recall else None,
        average_precision=average_precision if has_recall and legitimate.any() else None,
        future_dated=int(future_counts.sum()),
        first_future_dated=int(future_ids.min()) if future_counts.any() else None,
    )
