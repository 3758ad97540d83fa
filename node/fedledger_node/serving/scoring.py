"""Scoring requests, which needs neither the chain nor the hub."""

import time
from contextlib import suppress
from typing import Any

import numpy as np

from fedledger_node.data.records import FAST_PATH_ERRORS, ParsedRecords
from fedledger_node.schemas.scoring import MAX_BATCH, ScoreRequest
from fedledger_node.serving.decisions import apply_threshold
from fedledger_node.serving.deployment import Deployment, DeploymentCache
from fedledger_node.serving.explanations import list_top_reasons
from fedledger_node.serving.history import PendingBatches
from fedledger_node.serving.pseudonymizer import Pseudonymizer
from fedledger_node.serving.selection import VersionSelector
from fedledger_node.storage.scoring_store import Row, ScoringStore
from fedledger_registry.errors import (
    FedledgerError,
    TooLargeError,
)

type ScoresJson = dict[str, Any]
"""The fields of `Scores` as plain values. Building that model would take a tenth of a request."""

_MAX_INLINE_TRANSACTIONS = 16


class ScoringService:
    """Scores transactions, and logs each decision before it is returned. Any thread can use it."""

    def __init__(
        self,
        selector: VersionSelector,
        deployments: DeploymentCache,
        pseudonymizer: Pseudonymizer,
        store: ScoringStore,
    ) -> None:
        self._selector = selector
        self._deployments = deployments
        self._pseudonymizer = pseudonymizer
        self._store = store

    def score(self, request: ScoreRequest, idempotency_key: str | None = None) -> ScoresJson:
        """Score `request`. The call can block while a model or its history is loaded.

        Args:
            request: The transactions. Either all of their decisions are logged, or none.
            idempotency_key: Marks the retries of a request whose transactions have no id.

        Raises:
            TooLargeError: The request has more than `MAX_BATCH` transactions.
            NotFoundError: The model is not served.
            InvalidInputError: A transaction does not match the task, or the model is ambiguous.
            UnavailableError: The decisions cannot be logged.
        """
        if len(request.transactions) > MAX_BATCH:
            raise TooLargeError(
                f"A request may hold {MAX_BATCH:,} transactions.", "Send them in several requests."
            )
        deployment = self._deployments.get_or_build(
            request.model or self._selector.get_default_model()
        )
        records = deployment.engine.reader.read(request.transactions)
        return self._score_records(deployment, request, records, idempotency_key)

    def try_score_inline(
        self, request: ScoreRequest, idempotency_key: str | None
    ) -> ScoresJson | None:
        """Like `score`, but return None if the request is too slow to run on the event loop."""
        if request.reasons or not 0 < len(request.transactions) <= _MAX_INLINE_TRANSACTIONS:
            return None
        deployment = self._deployments.find_ready(
            request.model or self._selector.get_default_model()
        )
        if deployment is None:
            return None
        try:
            records = deployment.engine.reader.read_fast(request.transactions)
        except FAST_PATH_ERRORS:
            return None
        return self._score_records(deployment, request, records, idempotency_key)

    def _score_records(
        self,
        deployment: Deployment,
        request: ScoreRequest,
        records: ParsedRecords,
        idempotency_key: str | None,
    ) -> ScoresJson:
        engine = deployment.engine
        version = engine.version
        threshold = deployment.settings.threshold
        pending: PendingBatches = {}
        pseudonyms = engine.compute_pseudonyms(records, idempotency_key)
        _, features, scores = engine.score(records, pending, pseudonyms)
        nulls: list[Any] = [None] * len(scores)

        shadow_version = None
        shadow_scores = nulls
        if shadow := deployment.shadow_engine:
            # A shadow version may read a column that is not sent. Its score is then logged as null.
            with suppress(FedledgerError):
                is_same_format = shadow.input_format == engine.input_format
                shadow_records = (
                    records if is_same_format else shadow.reader.read(request.transactions)
                )
                shadow_scores = shadow.score(shadow_records, pending, pseudonyms).scores
                shadow_version = shadow.version.number
        calibrated = nulls
        if (curve := deployment.settings.calibration) and curve.version == version.number:
            calibrated = np.interp(scores, curve.scores, curve.probabilities).tolist()
        reasons = nulls
        if request.reasons:
            reasons = list_top_reasons(engine.model, features, request.reasons)

        now = time.time()
        feature_rows = features.T.astype("<f4", copy=False)
        cards = records.get(engine.task.card or "", nulls)
        transaction_times = records.get(engine.task.time or "", nulls)
        decisions = [
            (
                now,
                version.model,
                version.number,
                pseudonyms[index],
                cards[index] and self._pseudonymizer.hash_values(cards[index]),
                transaction_times[index],
                score,
                threshold,
                calibrated[index],
                shadow_version,
                shadow_scores[index],
                feature_rows[index].tobytes(),
            )
            for index, score in enumerate(scores)
        ]
        decision_ids = self._log_decisions(decisions, pending)
        deployment.traffic.observe(request.transactions)

        results: list[dict[str, Any]] = [
            {"score": score, "decision": apply_threshold(score, threshold), "id": decision_id}
            for score, decision_id in zip(scores, decision_ids, strict=True)
        ]
        for name, values in (("calibrated", calibrated), ("reasons", reasons)):
            if values is not nulls:
                for result, value in zip(results, values, strict=True):
                    result[name] = value
        return {
            "model": version.model,
            "version": version.number,
            "digest": version.digest,
            "threshold": threshold,
            "results": results,
        }

    def _log_decisions(self, decisions: list[Row], pending: PendingBatches) -> range:
        """Journal the decisions and their events atomically, and return the decisions' ids."""
        store = self._store
        event_rows = [
            (event_store.history_id, row[0], *row[1].tolist())
            for event_store, batch in pending.items()
            for row in batch.rows
            if row
        ]
        with store.lock:
            first_id = store.next_id
            numbered = enumerate(decisions, first_id)
            store.append([(decision_id, *row) for decision_id, row in numbered], event_rows)
            for event_store, batch in pending.items():
                event_store.commit_batch(batch)
            return range(first_id, store.next_id)
