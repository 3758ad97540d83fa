"""Steps that derive numeric features from the columns of a single row."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedledger_node.data.columns import Column, TextColumn
from fedledger_node.data.schema import ALL_KINDS, NUMBER_KINDS, TIME_KINDS, TableSchema
from fedledger_node.data.times import SECONDS_PER_DAY
from fedledger_node.features.frame import StepFrame
from fedledger_node.features.steps.base import AllowedKinds, ColumnKinds, ColumnStep, Step

_SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY
_EARTH_RADIUS_KM = 6371.0088
_PERIOD_BY_TIME_PART = {"hour": 24, "weekday": 7, "day": 31, "month": 12}


class AgeStep(ColumnStep):
    """Computes an age in whole years. A finer age would reveal the birth date."""

    step: Literal["age"]
    at: str | None = None
    """The column with the reference time. By default it is the schema's time column."""

    output_kind = "number"

    def get_input_columns(self, schema: TableSchema) -> AllowedKinds:
        """Return the birth date and reference time columns, which must be timestamps.

        Raises:
            ValueError: `at` is unset, and `schema` has no time column.
        """
        if not (reference_name := self.at or schema.time):
            raise ValueError("requires at, or a time column")
        return {self.of: ("timestamp",), reference_name: ("timestamp",)}

    def derive(self, frame: StepFrame) -> Column:
        """Return the whole years from `of` to the reference time."""
        reference_times = frame.get_numbers(self.at) if self.at else frame.time
        return np.floor((reference_times - frame.get_numbers(self.of)) / _SECONDS_PER_YEAR)


class TimePartStep(ColumnStep):
    """Extracts the hour, weekday (Monday is 0), day or month of a time.

    A numeric time is interpreted as seconds since midnight on 1 January 1970.
    """

    step: Literal["time_part"]
    part: Literal["hour", "weekday", "day", "month"]

    input_kinds = TIME_KINDS
    output_kind = "number"

    @property
    def period(self) -> int:
        """The period of the output, for cyclic encoding."""
        return _PERIOD_BY_TIME_PART[self.part]

    def derive(self, frame: StepFrame) -> Column:
        """Return `part` of each time, in the schema's time zone."""
        # Floats represent these integers exactly, and they propagate missing values as NaN.
        hours = np.floor(frame.get_local_time(self.of) / 3_600.0)
        days = np.floor(hours / 24.0)
        if self.part == "hour":
            return np.asarray(hours - 24.0 * days)
        if self.part == "weekday":
            days += 3.0  # 1970 began on a Thursday.
            return np.asarray(days - 7.0 * np.floor(days / 7.0))
        is_missing = np.isnan(days)
        dates = np.where(is_missing, 0, days).astype(np.int64).astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        day_indices = (dates - months).astype(np.int64)
        month_indices = months.astype(np.int64) % 12
        indices = day_indices if self.part == "day" else month_indices
        return np.where(is_missing, np.nan, 1 + indices)


class DistanceStep(Step):
    """Computes the great-circle distance between two points."""

    step: Literal["distance"]
    name: str
    of: tuple[str, str]
    """The latitude and longitude columns of the first point, in degrees."""
    to: tuple[str, str]
    """The latitude and longitude columns of the second point, in degrees."""

    def get_input_columns(self, schema: TableSchema) -> AllowedKinds:
        """Return the four coordinate columns."""
        return dict.fromkeys(self.of + self.to, NUMBER_KINDS)

    def get_output_columns(self, kinds: ColumnKinds) -> ColumnKinds:
        """Return the numeric column `name`."""
        return {self.name: "number"}

    def apply(self, frame: StepFrame) -> dict[str, Column]:
        """Return the distance in kilometres."""
        from fedledger_node.statistics.portable import compute_central_angle

        # Copies are always writable, so Numba needs no second compilation for read-only arrays.
        coordinates = (frame.get_numbers(name).copy() for name in self.of + self.to)
        return {self.name: _EARTH_RADIUS_KM * compute_central_angle(*coordinates)}


class MatchStep(Step):
    """Compares two columns of the same kind for equality."""

    step: Literal["match"]
    name: str
    of: tuple[str, str]

    def get_input_columns(self, schema: TableSchema) -> AllowedKinds:
        """Return the two compared columns."""
        return dict.fromkeys(self.of, ALL_KINDS)

    def get_output_columns(self, kinds: ColumnKinds) -> ColumnKinds:
        """Return the numeric column `name`, or raise `ValueError` if the inputs' `kinds` differ."""
        if len({kinds[name] for name in self.of}) > 1:
            raise ValueError(f"steps (match): {' and '.join(self.of)} must have the same kind")
        return {self.name: "number"}

    def apply(self, frame: StepFrame) -> dict[str, Column]:
        """Return 1 where the values are equal, 0 where they differ, and NaN if one is missing."""
        left, right = (frame.columns[name] for name in self.of)
        if isinstance(left, TextColumn) and isinstance(right, TextColumn):
            left_codes = {name: code for code, name in enumerate(left.names)}
            right_to_left = np.array([*(left_codes.get(name, -1) for name in right.names), -1])
            is_missing = (left.codes < 0) | (right.codes < 0)
            is_equal = left.codes == right_to_left[right.codes]
        else:
            difference = frame.get_numbers(self.of[0]) - frame.get_numbers(self.of[1])
            is_missing = np.isnan(difference)
            is_equal = difference == 0
        return {self.name: np.where(is_missing, np.nan, is_equal)}


class PcaStep(Step):
    """Declares principal components, which `fitting.fit_projection` fits across the banks."""

    step: Literal["pca"]
    name: str
    of: tuple[str, ...] = Field(min_length=2, max_length=512)
    components: int | None = Field(None, ge=1)
    """The number of components. By default it is the number of input columns."""
    standardise: bool = True

    is_fitted = True

    @model_validator(mode="after")
    def _validate_inputs(self) -> Self:
        if (self.components or 0) > len(self.of) or len(set(self.of)) < len(self.of):
            raise ValueError("of must list distinct columns, no fewer than components")
        return self

    @property
    def output_names(self) -> list[str]:
        """The names of the components: `NAME_1`, `NAME_2` and so on."""
        return [f"{self.name}_{index + 1}" for index in range(self.components or len(self.of))]

    def get_input_columns(self, schema: TableSchema) -> AllowedKinds:
        """Return the numeric columns `of`."""
        return dict.fromkeys(self.of, NUMBER_KINDS)

    def get_output_columns(self, kinds: ColumnKinds) -> ColumnKinds:
        """Return one numeric column per component."""
        return dict.fromkeys(self.output_names, "number")

    def apply(self, frame: StepFrame) -> dict[str, Column]:
        """Return no columns, because the fitted pipeline computes the components."""
        return {}
