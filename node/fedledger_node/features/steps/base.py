"""The step interface, and the validation and execution of steps."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from fedledger_node.data.columns import Column
from fedledger_node.data.documents import FrozenModel
from fedledger_node.data.schema import ColumnKind, TableSchema
from fedledger_node.features.frame import StepFrame

ColumnKinds = dict[str, ColumnKind]
"""The kind of each column, by name."""
AllowedKinds = dict[str, tuple[ColumnKind, ...]]
"""The kinds that each input column may have, by name."""


class Step(FrozenModel):
    """A transformation of one bank's rows that is identical in training and in scoring.

    A step's fields are keys of the task file, and so are part of the task's digest.
    """

    step: str

    keyed: ClassVar[bool] = False
    """Whether the step requires the frame's key."""
    is_fitted: ClassVar[bool] = False
    """Whether the pipeline computes the step's outputs later, after a fit across the banks."""

    @abstractmethod
    def get_input_columns(self, schema: TableSchema) -> AllowedKinds:
        """Return the columns that the step reads, with the kinds that each may have.

        Raises:
            ValueError: `schema` lacks a role, such as the time, that the step requires.
        """

    @abstractmethod
    def get_output_columns(self, kinds: ColumnKinds) -> ColumnKinds:
        """Return the columns that the step adds or replaces, given the current `kinds`."""

    @abstractmethod
    def apply(self, frame: StepFrame) -> dict[str, Column]:
        """Compute the output columns from `frame`."""

    def get_dropped_columns(self) -> Sequence[str]:
        """Return the names of the columns that the step removes."""
        return ()


class ColumnStep(Step):
    """A step that computes one column from the column `of`."""

    of: str
    name: str | None = None
    """The name of the output column. By default the output replaces `of`."""

    input_kinds: ClassVar[tuple[ColumnKind, ...]]
    output_kind: ClassVar[ColumnKind]

    def get_input_columns(self, schema: TableSchema) -> AllowedKinds:
        """Return the column `of`, which may have any of `input_kinds`."""
        return {self.of: self.input_kinds}

    def get_output_columns(self, kinds: ColumnKinds) -> ColumnKinds:
        """Return the output column, which has `output_kind`."""
        return {self.name or self.of: self.output_kind}

    def apply(self, frame: StepFrame) -> dict[str, Column]:
        """Return the result of `derive` as the output column."""
        return {self.name or self.of: self.derive(frame)}

    @abstractmethod
    def derive(self, frame: StepFrame) -> Column:
        """Compute the output column from `frame`."""


def validate_steps(schema: TableSchema, steps: Sequence[Step]) -> ColumnKinds:
    """Check that `steps` can run in order on the columns of `schema`.

    Returns:
        The kind of every column that exists after the last step.

    Raises:
        ValueError: A step's input is missing or has the wrong kind, or its output name is taken.
    """
    kinds = dict(schema.columns)
    fitted_names: set[str] = set()
    for index, step in enumerate(steps):
        prefix = f"steps.{index} ({step.step})"
        try:
            inputs = step.get_input_columns(schema)
        except ValueError as error:
            raise ValueError(f"{prefix}: {error}") from None
        dropped_names = step.get_dropped_columns()
        for name, allowed_kinds in inputs.items():
            if name not in kinds:
                raise ValueError(
                    f"{prefix}: there is no column '{name}'; choose from {list(kinds)}"
                )
            if kinds[name] not in allowed_kinds:
                raise ValueError(
                    f"{prefix}: '{name}' must be a {' or '.join(allowed_kinds)} column"
                )
            if name in fitted_names and not dropped_names:
                raise ValueError(f"{prefix}: '{name}' is fitted jointly, so no step can read it")
        output_kinds = step.get_output_columns(kinds)
        for name in output_kinds:
            if name in kinds and (name not in inputs or step.is_fitted):
                raise ValueError(f"{prefix}: there is a column '{name}' already")
        if step.is_fitted:
            fitted_names |= set(output_kinds)
        kinds = {
            name: kind for name, kind in (kinds | output_kinds).items() if name not in dropped_names
        }
    return kinds


def run_step(step: Step, frame: StepFrame) -> None:
    """Apply `step` to `frame` in place."""
    frame.columns |= step.apply(frame)
    frame.kinds |= step.get_output_columns(frame.kinds)
    for name in step.get_dropped_columns():
        frame.columns.pop(name, None)
