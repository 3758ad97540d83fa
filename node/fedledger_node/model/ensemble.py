"""Ensembles that average the scores of several models.

The members' feature matrices are stacked, so an ensemble has the interface of any other model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, ValidationError

from fedledger_node.data.documents import FrozenModel
from fedledger_node.features.pipeline import Pipeline
from fedledger_node.features.prepare import PipelineInputs
from fedledger_node.features.rows import Feature, Matrix
from fedledger_node.features.task import Task
from fedledger_node.learning.families import get_predictor_class
from fedledger_node.learning.family import Arrays, Predictor
from fedledger_node.learning.predictors import require_valid
from fedledger_node.statistics.arrays import Doubles
from fedledger_registry.errors import InvalidInputError

ENSEMBLE = "ensemble"
"""The family name, and the predictor kind, of an ensemble."""

MAX_MEMBERS = 16


class _MemberManifest(FrozenModel):
    predictor: str
    pipeline: dict[str, Any]


class _EnsembleManifest(FrozenModel):
    members: tuple[_MemberManifest, ...] = Field(min_length=2, max_length=MAX_MEMBERS)


@dataclass(frozen=True)
class EnsemblePipeline:
    """The pipelines of an ensemble's members, with the interface of one `Pipeline`.

    Attributes:
        members: The pipelines, which all have the same task.
        predictor_kinds: The kind of the predictor that each pipeline feeds.
    """

    members: tuple[Pipeline, ...]
    predictor_kinds: tuple[str, ...]

    @property
    def task(self) -> Task:
        """The task of all members."""
        return self.members[0].task

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The features of each member in order, named `<feature>@<member index>`."""
        return tuple(
            replace(feature, name=f"{feature.name}@{index}")
            for index, member in enumerate(self.members)
            for feature in member.features
        )

    def transform(self, prepared: PipelineInputs) -> Matrix:
        """Return the members' feature matrices for the `prepared` rows, stacked in order."""
        return np.vstack([member.transform(prepared) for member in self.members])

    def to_manifest(self) -> dict[str, Any]:
        """Return the JSON document that a model file stores for this pipeline."""
        return {
            "members": [
                {"predictor": kind, "pipeline": pipeline.to_manifest()}
                for kind, pipeline in zip(self.predictor_kinds, self.members, strict=True)
            ]
        }


@dataclass(frozen=True)
class EnsemblePredictor:
    """A predictor whose score is the mean of its members' probabilities.

    Attributes:
        members: The members' predictors.
        feature_counts: The number of features of the stacked matrix that each member takes.
    """

    kind: ClassVar[str] = ENSEMBLE

    members: tuple[Predictor, ...]
    feature_counts: tuple[int, ...]

    def arrays(self) -> Arrays:
        """Return the arrays of all members, named `<member index>.<array name>`."""
        return {
            f"{index}.{name}": array
            for index, member in enumerate(self.members)
            for name, array in member.arrays().items()
        }

    def scores(self, values: Matrix) -> Doubles:
        """Return each row's probability of fraud, from the stacked feature matrix `values`."""
        matrices = np.split(values, np.cumsum(self.feature_counts[:-1]))
        pairs = zip(self.members, matrices, strict=True)
        mean: Doubles = np.mean([member.scores(matrix) for member, matrix in pairs], axis=0)
        return mean


def build_ensemble(
    members: Sequence[tuple[Pipeline | EnsemblePipeline, Predictor | EnsemblePredictor]],
) -> tuple[EnsemblePipeline, EnsemblePredictor]:
    """Combine the pipelines and predictors of `members` into those of an ensemble.

    Raises:
        InvalidInputError: There are too few or too many members, a member is itself an ensemble,
            or the members' tasks differ.
    """
    pipelines = []
    predictors = []
    for pipeline, predictor in members:
        if isinstance(pipeline, EnsemblePipeline) or isinstance(predictor, EnsemblePredictor):
            raise InvalidInputError(
                "An ensemble cannot be a member of another.", "Name its members instead."
            )
        pipelines.append(pipeline)
        predictors.append(predictor)
    if not 2 <= len(members) <= MAX_MEMBERS:
        raise InvalidInputError(
            f"An ensemble must have from 2 to {MAX_MEMBERS} members, not {len(members)}."
        )
    if any(pipeline.task != pipelines[0].task for pipeline in pipelines):
        raise InvalidInputError("The members of an ensemble must share their task.")
    feature_counts = tuple(len(pipeline.features) for pipeline in pipelines)
    return (
        EnsemblePipeline(tuple(pipelines), tuple(predictor.kind for predictor in predictors)),
        EnsemblePredictor(tuple(predictors), feature_counts),
    )


def load_ensemble(manifest: object, arrays: Arrays) -> tuple[EnsemblePipeline, EnsemblePredictor]:
    """Rebuild an ensemble from the pipeline `manifest` and the `arrays` of its model file.

    Raises:
        InvalidInputError: The manifest or a member is invalid, or an array belongs to no member.
    """
    try:
        member_manifests = _EnsembleManifest.model_validate(manifest).members
    except ValidationError as error:
        raise InvalidInputError.from_validation_error("The ensemble", error) from None
    members = []
    for index, member in enumerate(member_manifests):
        pipeline = Pipeline.from_manifest(member.pipeline)
        prefix = f"{index}."
        member_arrays = {
            name.removeprefix(prefix): array
            for name, array in arrays.items()
            if name.startswith(prefix)
        }
        predictor = get_predictor_class(member.predictor).load(member_arrays, pipeline.features)
        members.append((pipeline, predictor))
    ensemble_pipeline, ensemble = build_ensemble(members)
    require_valid(ensemble.arrays().keys() == arrays.keys(), "members")
    return ensemble_pipeline, ensemble
