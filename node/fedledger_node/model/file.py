"""A trained model, which is a fitted pipeline and its predictor, and its serialization."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import polars as pl

from fedledger_node.features.pipeline import Pipeline
from fedledger_node.features.prepare import prepare
from fedledger_node.features.rows import Matrix
from fedledger_node.features.steps.history import HistoryStep
from fedledger_node.features.task import Task
from fedledger_node.learning.families import get_predictor_class
from fedledger_node.learning.family import Predictor
from fedledger_node.model.container import ModelContainer, ModelManifest
from fedledger_node.model.ensemble import (
    ENSEMBLE,
    EnsemblePipeline,
    EnsemblePredictor,
    build_ensemble,
    load_ensemble,
)
from fedledger_node.statistics.arrays import Doubles

MODEL_FILE_SUFFIX = ".fedledger"


@dataclass(frozen=True, eq=False)
class Model:
    """Everything needed to score raw transactions. It holds nothing about the training round.

    Attributes:
        family: The name of the model family.
        pipeline: The fitted transformation from prepared rows to features.
        predictor: The function from features to scores.
    """

    family: str
    pipeline: Pipeline | EnsemblePipeline
    predictor: Predictor | EnsemblePredictor

    @classmethod
    def create_ensemble(cls, members: Sequence[Model]) -> Self:
        """Return a model whose score is the mean of the scores of `members`.

        Raises:
            InvalidInputError: There are too few or too many members, a member is itself an
                ensemble, or the members' tasks differ.
        """
        parts = [(member.pipeline, member.predictor) for member in members]
        return cls(ENSEMBLE, *build_ensemble(parts))

    @cached_property
    def scoring_task(self) -> Task:
        """The task for scoring. It omits the label columns unless a history step reads them."""
        task = self.pipeline.task
        if any(isinstance(step, HistoryStep) and step.reads_labels for step in task.steps):
            return task
        return task.model_copy(update={"label": None, "label_time": None})

    def compute_features(self, table: pl.DataFrame, history: pl.DataFrame | None = None) -> Matrix:
        """Compute the features of raw transactions.

        Args:
            table: The transactions, in the task's columns.
            history: Earlier transactions, which history features count in addition to `table`.

        Returns:
            A matrix of the shape (features, rows of `table`).
        """
        return self.pipeline.transform(prepare(self.scoring_task, table, history))

    def scores(self, table: pl.DataFrame, history: pl.DataFrame | None = None) -> Doubles:
        """Return each row's probability of fraud. The arguments are those of `compute_features`."""
        return self.predictor.scores(self.compute_features(table, history))

    def to_bytes(self) -> bytes:
        """Return the content of the model file, whose SHA-256 is the model's digest."""
        manifest = ModelManifest(
            family=self.family, predictor=self.predictor.kind, pipeline=self.pipeline.to_manifest()
        )
        return ModelContainer(manifest, self.predictor.arrays()).to_bytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse the `content` of a model file.

        Raises:
            InvalidInputError: `content` is not a valid model file that this release can read.
            TooLargeError: `content` is over the size limit.
        """
        return cls.from_container(ModelContainer.from_bytes(content))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the model file at `path`. It raises the errors of `from_bytes` too.

        Raises:
            NotFoundError: `path` is not a file.
        """
        return cls.from_container(ModelContainer.load(path))

    @classmethod
    def from_container(cls, container: ModelContainer) -> Self:
        """Build the model in `container`.

        Raises:
            InvalidInputError: The pipeline or the predictor is invalid, or of an unknown kind.
        """
        manifest = container.manifest
        if manifest.predictor == ENSEMBLE:
            return cls(manifest.family, *load_ensemble(manifest.pipeline, container.arrays))
        predictor_type = get_predictor_class(manifest.predictor)
        pipeline = Pipeline.from_manifest(manifest.pipeline)
        predictor = predictor_type.load(container.arrays, pipeline.features)
        return cls(manifest.family, pipeline, predictor)
