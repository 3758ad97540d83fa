"""The step that aggregates the earlier transactions of a card, a merchant or any other key."""

from typing import Literal, Self, get_args

import numpy as np
from pydantic import Field, model_validator

from fedledger_node.data.columns import Column
from fedledger_node.data.documents import Duration, parse_duration
from fedledger_node.data.schema import NUMBER_KINDS, TEXT_KINDS, TableSchema
from fedledger_node.features.frame import StepFrame
from fedledger_node.features.steps.base import AllowedKinds, ColumnKinds, Step
from fedledger_node.statistics.arrays import Doubles, Int64Array

# The order of these literals defines the statistic indices of `history_kernels`.
WindowStatistic = Literal["count", "sum", "mean", "max", "ratio", "frauds", "fraud_rate"]
LastEventStatistic = Literal["since_last", "previous"]

_VALUE_STATISTICS = {"sum", "mean", "max", "ratio", "previous"}
_LABEL_STATISTICS = {"frauds", "fraud_rate"}


class HistoryStep(Step):
    """Outputs `NAME_STATISTIC_WINDOW`, or `NAME_STATISTIC` for a statistic without a window.

    A row aggregates only rows with the same key and a strictly earlier time. Rows with equal times
    exclude each other, so the result is independent of the row order.
    """

    step: Literal["history"]
    name: str
    by: tuple[str, ...] = Field(min_length=1, max_length=4)
    """The columns that form the key."""
    of: str | None = None
    """The numeric column to aggregate, usually the amount."""
    statistics: tuple[WindowStatistic | LastEventStatistic, ...] = Field(min_length=1)
    windows: tuple[Duration, ...] = Field((), max_length=32)
    delay: Duration | None = None
    """The time between the end of each window and the transaction."""

    @model_validator(mode="after")
    def _validate_statistics(self) -> Self:
        statistics = set(self.statistics)
        if statistics & _VALUE_STATISTICS and not self.of:
            raise ValueError(f"{min(statistics & _VALUE_STATISTICS)} requires of to be set")
        if statistics - set(get_args(LastEventStatistic)) and not self.windows:
            raise ValueError("windows must list at least one duration")
        if statistics & _LABEL_STATISTICS and not self.delay:
            raise ValueError("a fraud rate requires delay, the time that a label takes to arrive")
        return self

    @property
    def reads_labels(self) -> bool:
        """Whether any statistic depends on the labels of earlier rows."""
        return not _LABEL_STATISTICS.isdisjoint(self.statistics)

    def get_input_columns(self, schema: TableSchema) -> AllowedKinds:
        """Return the key columns and the value column.

        Raises:
            ValueError: `schema` has no time column.
        """
        if not schema.time:
            raise ValueError("requires a time column")
        return dict.fromkeys(self.by, TEXT_KINDS) | ({self.of: NUMBER_KINDS} if self.of else {})

    def get_output_columns(self, kinds: ColumnKinds) -> ColumnKinds:
        """Return one numeric column per statistic and window."""
        return {
            name: "number"
            for window in [*self.windows, None]
            for name in self.get_statistic_indices(window)
        }

    def get_statistic_indices(self, window: str | None) -> dict[str, int]:
        """Return the kernel's statistic index for each output of `window`, by output name.

        A `window` of `None` selects the statistics of the last event.
        """
        available = get_args(WindowStatistic if window else LastEventStatistic)
        return {
            "_".join(filter(None, [self.name, statistic, window])): available.index(statistic)
            for statistic in self.statistics
            if statistic in available
        }

    def apply(self, frame: StepFrame) -> dict[str, Column]:
        """Compute every output for all rows of `frame`. A row with a missing key gets NaN."""
        from fedledger_node.features import history_kernels as kernels

        time_order = np.argsort(frame.time, kind="stable")
        event_indices, starts = kernels.sort_by_key(self.compute_group_keys(frame), time_order)

        def to_event_order(column: Doubles | float) -> Doubles:
            reordered = np.empty(starts[-1] + 1)
            reordered[event_indices] = column
            return reordered

        fraud_since = fraud_until = np.empty(0)
        if self.reads_labels:
            fraud_since, fraud_until = map(to_event_order, frame.fraud_intervals)
        values = to_event_order(frame.get_numbers(self.of) if self.of else np.nan)
        times = to_event_order(frame.time)
        events = kernels.SortedEvents(starts, times, values, fraud_since, fraud_until)

        delay = float(parse_duration(self.delay or "0s"))
        columns: dict[str, Column] = {}
        result = np.empty((len(self.statistics), len(values)), np.float32)
        result[:, -1] = np.nan  # Rows without a key map to the last index.
        for window in [*self.windows, None]:
            if index_by_name := self.get_statistic_indices(window):
                indices = np.array(list(index_by_name.values()))
                if window:
                    width = float(parse_duration(window))
                    kernels.compute_window_statistics(events, width, delay, indices, result, 0)
                else:
                    kernels.compute_last_event_statistics(events, delay, indices, result, 0)
                for output, name in enumerate(index_by_name):
                    columns[name] = result[output].take(event_indices)
        return columns

    def compute_group_keys(self, frame: StepFrame) -> Int64Array:
        """Return a small integer per combination of the `by` columns, or -1 if one is missing."""
        group_keys = frame.get_text(self.by[0]).codes.astype(np.int64)
        for name in self.by[1:]:
            column = frame.get_text(name)
            is_present = (group_keys >= 0) & (column.codes >= 0)
            group_keys = np.where(is_present, group_keys * len(column.names) + column.codes, -1)
            if group_keys.max(initial=0) > len(group_keys):  # The counting sort needs dense keys.
                dense_keys = np.unique(group_keys, return_inverse=True)[1]
                group_keys = np.where(is_present, dense_keys, -1)
        return group_keys
