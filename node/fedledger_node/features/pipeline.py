"""The fitted feature pipeline, which transforms prepared rows into a model's input matrix."""

from bisect import bisect_left
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from fedledger_node.data.documents import FrozenModel, check_format_version
from fedledger_node.features.encoders import CategoryEncoder, Encoder, NumberEncoder, Projection
from fedledger_node.features.prepare import PipelineInputs
from fedledger_node.features.rows import MAX_CATEGORIES, Feature, Matrix
from fedledger_node.features.steps.derive import PcaStep
from fedledger_node.features.task import Task
from fedledger_node.federation.buckets import BUCKET_COUNT
from fedledger_node.statistics.arrays import Float32Array, IndexArray
from fedledger_registry.errors import InvalidInputError

_BucketIds = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=BUCKET_COUNT)], ...], Field(max_length=MAX_CATEGORIES - 1)
]
SelectedBuckets = dict[str, _BucketIds]
"""For each hashed feature, the sorted hash buckets that have a code. The index is the code."""


class Pipeline(FrozenModel):
    """Everything needed to compute features from a raw file. It is identical at every bank."""

    format: Literal[1]
    task: Task
    """The task, which includes its category key only if scoring requires the key."""
    buckets: SelectedBuckets = Field(default_factory=dict)
    projections: dict[str, Projection] = Field(default_factory=dict)
    """The fitted projection of each PCA step, by step name."""
    encoders: tuple[Encoder, ...]
    """One encoder for each of the task's features."""

    @model_validator(mode="after")
    def _validate_against_task(self) -> Self:
        task = self.task
        if task.needs_key and not task.category_key:
            raise ValueError("the task's category_key is missing")
        if set(self.buckets) != {spec.name for spec in task.features if task.is_hashed(spec)}:
            raise ValueError("buckets do not match the task's features")
        if any(list(buckets) != sorted(set(buckets)) for buckets in self.buckets.values()):
            raise ValueError("buckets must be strictly increasing")
        shapes = {
            name: (len(projection.weights), len(projection.means))
            for name, projection in self.projections.items()
        }
        expected_shapes = {
            step.name: (len(step.output_names), len(step.of)) for step in get_pca_steps(task)
        }
        if shapes != expected_shapes:
            raise ValueError("projections do not match the task's steps")
        if len(self.encoders) != len(task.features):
            raise ValueError("encoders do not match the task's features")
        for spec, encoder in zip(task.features, self.encoders, strict=True):
            code_count = len(self.buckets.get(spec.name, spec.categories)) + 1
            if isinstance(encoder, CategoryEncoder) and (
                task.kinds[spec.name] != "category" or encoder.count != code_count
            ):
                raise ValueError(f"the encoder of '{spec.name}' does not match its categories")
        return self

    @cached_property
    def _feature_groups(self) -> list[list[Feature]]:
        """The encoded features of each of the task's features."""
        pairs = zip(self.task.features, self.encoders, strict=True)
        return [encoder.get_encoded_features(spec.name) for spec, encoder in pairs]

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The matrix's encoded features. Several from one task feature are named `feature:part`."""
        return tuple(feature for group in self._feature_groups for feature in group)

    @cached_property
    def task_feature_indices(self) -> tuple[int, ...]:
        """For each encoded feature, the index of the task feature that it comes from."""
        return tuple(index for index, group in enumerate(self._feature_groups) for _ in group)

    @cached_property
    def _is_passthrough(self) -> bool:
        return not self.projections and all(
            encoder.is_identity
            if isinstance(encoder, NumberEncoder)
            else encoder.encoding == "code"
            for encoder in self.encoders
        )

    def transform(self, prepared: PipelineInputs) -> Matrix:
        """Encode the `prepared` rows as a matrix of shape (`features`, rows).

        Do not modify the result: if no value changes, it is `prepared.values` itself.
        """
        if self._is_passthrough:
            matrix = prepared.values.copy() if self.buckets else prepared.values
            for name, buckets in self.buckets.items():
                matrix[prepared.input_names.index(name)] = _compute_codes(prepared, name, buckets)
            return matrix
        matrix = np.empty((len(self.features), len(prepared)), np.float32)
        columns = compute_feature_values(self.task, prepared, self.buckets, self.projections)
        start = 0
        for values, encoder, group in zip(
            columns, self.encoders, self._feature_groups, strict=True
        ):
            encoder.encode(values, matrix[start : start + len(group)])
            start += len(group)
        return matrix

    def with_encoders(self, encoders: list[Encoder]) -> Self:
        """Return a validated copy of the pipeline with other `encoders`."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return self.model_validate(fields | {"encoders": encoders})

    def to_manifest(self) -> dict[str, Any]:
        """Return the whole pipeline as a JSON object, whose floats round-trip exactly."""
        return self.model_dump(mode="json", exclude_defaults=True) | {
            "task": self.task.to_document()
        }

    @classmethod
    def from_manifest(cls, document: object) -> Self:
        """Restore a pipeline from the `document` that `to_manifest` returned.

        Raises:
            NewerFormatError: A later release wrote the document.
            InvalidInputError: The document is malformed or inconsistent.
        """
        subject = "The model's feature pipeline"
        check_format_version(document, subject)
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise InvalidInputError.from_validation_error(subject, error) from None


def get_pca_steps(task: Task) -> list[PcaStep]:
    """Return the PCA steps of `task`, in order."""
    return [step for step in task.steps if isinstance(step, PcaStep)]


def get_pca_inputs(step: PcaStep, prepared: PipelineInputs) -> list[Float32Array]:
    """Return the input columns of the PCA `step` from the `prepared` rows."""
    return [prepared.get_input(f"{step.name}:{name}") for name in step.of]


def get_bucket_indices(prepared: PipelineInputs, name: str) -> IndexArray:
    """Return each row's index into `prepared.buckets[name]`, or its length for a missing value."""
    return np.fmin(prepared.get_input(name), len(prepared.buckets[name])).astype(np.intp)


def _compute_codes(prepared: PipelineInputs, name: str, selected: tuple[int, ...]) -> Float32Array:
    """Return each row's index into the sorted `selected` buckets, or their count for any other."""
    buckets = prepared.buckets[name].tolist()
    candidates = ((bisect_left(selected, bucket), bucket) for bucket in buckets)
    codes = [
        index if selected[index : index + 1] == (bucket,) else len(selected)
        for index, bucket in candidates
    ]
    return np.array([*codes, np.nan], np.float32).take(get_bucket_indices(prepared, name))


def compute_feature_values(
    task: Task,
    prepared: PipelineInputs,
    buckets: SelectedBuckets,
    projections: dict[str, Projection],
) -> list[Float32Array]:
    """Compute the input of each encoder: a number, a principal component or a category code.

    Args:
        task: The task whose features are computed.
        prepared: The rows.
        buckets: The selected buckets of each hashed feature.
        projections: The fitted projection of each PCA step.

    Returns:
        One array for each of the task's features, in order.
    """
    columns = dict(zip(prepared.input_names, prepared.values, strict=True))
    for step in get_pca_steps(task):
        components = projections[step.name].apply(get_pca_inputs(step, prepared))
        columns |= zip(step.output_names, components, strict=True)
    columns |= {name: _compute_codes(prepared, name, ids) for name, ids in buckets.items()}
    return [columns[spec.name] for spec in task.features]
