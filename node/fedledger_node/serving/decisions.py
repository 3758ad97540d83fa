"""The decision log: reading it, adding later labels to it, and deleting expired decisions."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from fedledger_node.access.audit import add_audit_detail
from fedledger_node.data.times import SECONDS_PER_DAY
from fedledger_node.features.rows import Matrix
from fedledger_node.model.file import Model
from fedledger_node.schemas.scoring import AlertDecision, Decision, Outcome, OutcomesInfo
from fedledger_node.serving.explanations import list_top_reasons
from fedledger_node.serving.history import HistoryLoader
from fedledger_node.serving.pseudonymizer import Pseudonymizer, derive_event_id
from fedledger_node.storage.scoring_tables import (
    DecisionRepository,
    EventRepository,
    LabelRepository,
)
from fedledger_node.versions.catalog import VersionCatalog
from fedledger_node.versions.store import VersionStore
from fedledger_registry.errors import InvalidInputError, NotFoundError

_MODEL_CACHE_SIZE = 8
_MAX_CLOCK_SKEW_SECONDS = 300
_RETENTION_INTERVAL_SECONDS = 3600
_RETENTION_BATCH_SIZE = 5_000
_MAX_TRUSTED_GAP_SECONDS = 3 * SECONDS_PER_DAY
_DAYS_TO_CONFIRM_GAP = 14
_logger = logging.getLogger(__name__)


def apply_threshold(score: float, threshold: float) -> AlertDecision:
    """Return "alert" if `score` is at least `threshold`, and otherwise "pass"."""
    return "alert" if score >= threshold else "pass"


def decode_features(table: pl.DataFrame) -> Matrix:
    """Return the logged features of one version's decisions, with a row for each encoded column."""
    values = np.frombuffer(b"".join(table["features"]), "<f4")
    return np.array(values.reshape(table.height or 1, -1).T, np.float32, order="C")


class DecisionLog:
    """Reads and explains logged decisions, including those of versions that were revoked since."""

    def __init__(
        self,
        catalog: VersionCatalog,
        versions: VersionStore,
        pseudonymizer: Pseudonymizer,
        repository: DecisionRepository,
    ) -> None:
        self._catalog = catalog
        self._versions = versions
        self._pseudonymizer = pseudonymizer
        self._repository = repository
        self._load_cached_model = lru_cache(_MODEL_CACHE_SIZE)(self._load_model)

    def list_decisions(
        self,
        *,
        model: str | None = None,
        version: int | None = None,
        transaction: str | None = None,
        after_id: int = 0,
        limit: int,
        newest_first: bool = False,
    ) -> list[Decision]:
        """Return the decisions that match every given filter, with their features and labels.

        Args:
            model: The model's name.
            version: The version's number.
            transaction: The transaction's value of the task's id column.
            after_id: Only decisions with a higher id are returned.
            limit: The maximum number of decisions.
            newest_first: Whether to sort by descending instead of ascending id.
        """
        pseudonym = None
        if transaction is not None:
            (pseudonym,) = self._pseudonymizer.hash_raw_transaction_ids([transaction])
        table = self._repository.read_table(
            model=model,
            version=version,
            pseudonym=pseudonym,
            after_id=after_id,
            limit=limit,
            newest_first=newest_first,
        )
        return list(self._parse_decisions(table))

    def explain_decision(self, decision_id: int, reason_count: int) -> Decision:
        """Return the decision with its `reason_count` top reasons, or raise `NotFoundError`."""
        next_decision = self._repository.read_table(after_id=decision_id - 1, limit=1)
        table = next_decision.filter(id=decision_id)
        for decision in self._parse_decisions(table):
            model = self._load_cached_model(decision.model, decision.version)
            (reasons,) = list_top_reasons(model, decode_features(table), reason_count)
            return decision.model_copy(update={"reasons": reasons})
        raise NotFoundError(f"The log has no decision {decision_id}.")

    def _parse_decisions(self, table: pl.DataFrame) -> Iterator[Decision]:
        digests: dict[tuple[str, int], str] = {}
        for row in table.iter_rows(named=True):
            key = row["model"], row["version"]
            if key not in digests:
                digests[key] = self._catalog.get_entry(*key).version.digest
            features = self._load_cached_model(*key).pipeline.features
            values = np.frombuffer(row["features"], "<f4").tolist()
            derived_fields: dict[str, Any] = {
                "digest": digests[key],
                "time": datetime.fromtimestamp(row["time"], UTC),
                "decision": apply_threshold(row["score"], row["threshold"]),
                "features": {
                    feature.name: None if math.isnan(value) else value
                    for feature, value in zip(features, values, strict=True)
                },
            }
            yield Decision(**row | derived_fields)

    def _load_model(self, model: str, number: int) -> Model:
        return self._versions.load_model(self._catalog.get_entry(model, number).version)


class LabelService:
    """Adds later labels to the decision log and to the fraud counts of the event history."""

    def __init__(
        self,
        pseudonymizer: Pseudonymizer,
        history: HistoryLoader,
        decisions: DecisionRepository,
        labels: LabelRepository,
        events: EventRepository,
    ) -> None:
        self._pseudonymizer = pseudonymizer
        self._history = history
        self._decisions = decisions
        self._labels = labels
        self._events = events

    def add_labels(self, labels: Sequence[Outcome]) -> OutcomesInfo:
        """Store `labels` durably, and report which of them match no logged decision.

        Raises:
            InvalidInputError: A label's `known_at` is out of range. No label is stored.
            DiskFullError: The disk is full. No label is stored.
        """
        now = time.time()
        pseudonyms = self._find_pseudonyms(labels)
        known_times = [label.known_at.timestamp() if label.known_at else now for label in labels]
        for number, known_time in enumerate(known_times, 1):
            # The newest label counts, so one with a mistyped year could never be corrected.
            if not 0 <= known_time <= now + _MAX_CLOCK_SKEW_SECONDS:
                raise InvalidInputError(
                    f"The known_at of label {number} is in the future, or before 1970.",
                    "Correct it, or omit it to mean now. No label was stored.",
                )
        # Without the history's lock, an event store that is being loaded would miss the labels.
        with self._history.lock:
            updates = []
            with self._labels.open_transaction():
                for pseudonym, known, label in zip(pseudonyms, known_times, labels, strict=True):
                    if pseudonym:
                        self._labels.add(pseudonym, known, label.fraud)
                        updates += self._relabel_stored_events(pseudonym)
            for update_memory in updates:  # Only once the transaction has been committed.
                update_memory()
        unmatched = [index for index, pseudonym in enumerate(pseudonyms) if not pseudonym]
        matched_count = len(labels) - len(unmatched)
        add_audit_detail(f"{matched_count} labels")
        return OutcomesInfo(matched=matched_count, unmatched=unmatched)

    def _find_pseudonyms(self, labels: Sequence[Outcome]) -> list[bytes | None]:
        raw_ids = [label.transaction for label in labels if label.transaction is not None]
        hashed_ids = iter(self._pseudonymizer.hash_raw_transaction_ids(raw_ids))
        return self._decisions.find_pseudonyms(
            [label.decision or next(hashed_ids) for label in labels]
        )

    def _relabel_stored_events(self, pseudonym: bytes) -> list[Callable[[], None]]:
        """Update the stored events of `pseudonym`, and return the same updates for memory."""
        if not (interval := self._labels.find_fraud_interval(pseudonym)):
            return []
        event_id = derive_event_id(pseudonym)
        return [
            partial(event_store.set_fraud_interval, key, event_id, *interval)
            for history_id, key in self._events.set_fraud_interval(event_id, *interval)
            if (event_store := self._history.event_stores.get(history_id))
        ]


class RetentionPolicy:
    """Deletes decisions and their labels once they are older than their model's `keep_days`.

    A wrong clock must delete nothing. So age is measured from the newest decision, and a long gap
    between two decisions counts only once decisions have been logged on `_DAYS_TO_CONFIRM_GAP` days
    after it. The newest decision always remains, and with it the highest assigned id.
    """

    def __init__(
        self,
        decisions: DecisionRepository,
        get_keep_days: Callable[[], dict[str, int]],
        get_time: Callable[[], float],
    ) -> None:
        """Create the policy.

        Args:
            decisions: The decision log.
            get_keep_days: Returns the retention period by model. Other models are never pruned.
            get_time: Returns the current time, corrected if the local clock is known to be fast.
        """
        self._decisions = decisions
        self._get_keep_days = get_keep_days
        self._get_time = get_time
        self._next_pass_time = 0.0
        self._reference_time = 0.0
        """The time from which the current pass measures age."""
        self._last_checked_id = 0
        self._latest_time = -math.inf
        """The latest plausible time among the decisions that the current pass has checked."""

    def prune_batch(self) -> None:
        """Process the next batch of a pass through the log. A new pass starts once an hour."""
        if time.monotonic() < self._next_pass_time or not (keep_days := self._get_keep_days()):
            return
        if not self._last_checked_id:
            self._reference_time = self._find_reference_time(min(keep_days.values()))
            self._latest_time = -math.inf
        now = self._reference_time
        cutoffs = {model: now - days * SECONDS_PER_DAY for model, days in keep_days.items()}
        batch = self._decisions.list_headers(self._last_checked_id, _RETENTION_BATCH_SIZE)
        expired = []
        for row in batch:
            # A decision is no older than those before it, even if the clock was set back.
            if row.logged_at <= now:
                self._latest_time = max(self._latest_time, row.logged_at)
                if self._latest_time < cutoffs.get(row.model, -math.inf):
                    expired.append(row)
        if expired:
            self._decisions.delete(expired)
            _logger.info("Deleted %d decisions that were older than keep_days.", len(expired))
        if len(batch) == _RETENTION_BATCH_SIZE and self._latest_time < max(cutoffs.values()):
            self._last_checked_id = batch[-1].id
        else:
            self._last_checked_id = 0
            self._next_pass_time = time.monotonic() + _RETENTION_INTERVAL_SECONDS

    def _find_reference_time(self, min_keep_days: int) -> float:
        """Return the time of the newest decision before any unconfirmed gap, or an earlier time."""
        reference_time = min(self._get_time(), self._decisions.find_newest_time() or math.inf)
        steps = self._decisions.iterate_times_backwards(SECONDS_PER_DAY)
        for earlier, later in islice(steps, _DAYS_TO_CONFIRM_GAP):
            if later - earlier > _MAX_TRUSTED_GAP_SECONDS:
                reference_time = min(reference_time, earlier)
            if (gap_days := (later - earlier) / SECONDS_PER_DAY) > min_keep_days:
                _logger.warning(
                    "The decision log jumps ahead by %d days. Check the clock: retention counts "
                    "those days once decisions have been logged on %d more days.",
                    gap_days,
                    _DAYS_TO_CONFIRM_GAP,
                )
        return reference_time
