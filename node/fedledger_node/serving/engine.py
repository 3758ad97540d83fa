"""One version, prepared for scoring JSON transactions."""

import random
from typing import Any, NamedTuple

import numpy as np

from fedledger_node.data.mapping import Mapping
from fedledger_node.data.records import ParsedRecords, RecordReader
from fedledger_node.data.schema import TableSchema
from fedledger_node.features.frame import StepFrame
from fedledger_node.features.prepare import PipelineInputs, StepRunner
from fedledger_node.features.rows import Matrix
from fedledger_node.serving.history import OnlineHistoryFeature, PendingBatches
from fedledger_node.serving.pseudonymizer import Pseudonymizer, derive_event_id
from fedledger_node.serving.served import LoadedModel

_draw_random_bits = random.Random().getrandbits
"""A private generator, which no `random.seed` call affects. Its values need not be secret."""


class ScoredBatch(NamedTuple):
    """Each transaction's pseudonym, encoded features and score."""

    pseudonyms: list[bytes]
    features: Matrix
    scores: list[float]


class ScoringEngine:
    """Turns parsed transactions into scores. Any thread can use it.

    Attributes:
        reader: Parses JSON transactions for this version.
        input_format: Equal for two engines whose readers give the same result.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        mapping: Mapping,
        history_features: dict[int, OnlineHistoryFeature],
        pseudonymizer: Pseudonymizer,
    ) -> None:
        """Prepare the version, and load its compiled kernels.

        Args:
            loaded: The version and its parsed model.
            mapping: Maps the bank's column names and formats to the task's.
            history_features: The feature for each history step of the task, by the step's `id()`.
            pseudonymizer: Computes the transactions' pseudonyms.
        """
        self.version = loaded.version
        self.model = loaded.model
        self.task = task = loaded.model.scoring_task
        self.reader = RecordReader(task, mapping)
        schema_json = task.model_dump_json(include=set(TableSchema.model_fields))
        self.input_format = schema_json + repr(mapping)
        self._step_runner = StepRunner(task)
        self._history_features = history_features
        self._pseudonymizer = pseudonymizer
        self._sorted_column_names = sorted(task.columns)
        # Scoring a row of missing values loads every kernel, so that no payment waits for that.
        missing_row = {
            name: [None if kind in ("category", "identifier") else np.nan]
            for name, kind in task.columns.items()
        }
        self.score(missing_row, {})

    def score(
        self, records: ParsedRecords, pending: PendingBatches, pseudonyms: list[bytes] | None = None
    ) -> ScoredBatch:
        """Score transactions without changing any stored state.

        Args:
            records: The transactions, as `reader` returns them.
            pending: Receives the events that the transactions would add to the history.
            pseudonyms: The transactions' pseudonyms, if the caller has computed them.
        """
        history_features = self._history_features
        pseudonyms = pseudonyms or self.compute_pseudonyms(records)
        event_ids = list(map(derive_event_id, pseudonyms)) if history_features else []
        frame = StepFrame(
            self.task, self.reader.to_columns(records), len(pseudonyms), self.task.category_key
        )
        values, buckets = self._step_runner.run(
            frame,
            frame.row_count,
            lambda step, frame: history_features[id(step)].compute_columns(
                frame, event_ids, pending
            ),
        )
        features = self.model.pipeline.transform(
            PipelineInputs(self._step_runner.input_names, values, buckets)
        )
        return ScoredBatch(pseudonyms, features, self.model.predictor.scores(features).tolist())

    def compute_pseudonyms(
        self, records: ParsedRecords, idempotency_key: str | None = None
    ) -> list[bytes]:
        """Return a pseudonym for each transaction, which only a repeat of it shares.

        A transaction is identified by its id. Without one, it is identified by `idempotency_key`,
        its index in the request and its values. Without either, it is never a repeat.
        """
        pseudonymizer = self._pseudonymizer
        ids: list[Any] = records.get(self.task.id or "") or [None] * len(
            records[self._sorted_column_names[0]]
        )
        pseudonyms = []
        for index, transaction_id in enumerate(ids):
            if transaction_id is not None:
                pseudonym = pseudonymizer.hash_transaction_id(transaction_id)
            elif idempotency_key:
                # With the values, a key that is reused by mistake replaces no other payment.
                values = [records[name][index] for name in self._sorted_column_names]
                pseudonym = pseudonymizer.hash_values("key", idempotency_key, repr((index, values)))
            else:
                pseudonym = _draw_random_bits(128).to_bytes(16)
            pseudonyms.append(pseudonym)
        return pseudonyms
