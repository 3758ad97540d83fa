"""The compiled kernels of online history features, which process one transaction at a time.

An event table holds one key's events, one per row, sorted by time. Tables are copied on write, so
readers need no lock.
"""

import numpy as np

from fedledger_node.features import history_kernels
from fedledger_node.statistics.arrays import Doubles, Float32Array, Int64Array
from fedledger_node.statistics.jit import kernel

TIME, VALUE, REPORTED_AT, WITHDRAWN_AT, EVENT_ID = range(5)
"""The columns of an event table. A table from a snapshot has no `EVENT_ID`."""

_SNAPSHOT_COLUMN_COUNT = 4
_COLUMN_COUNT = 5
_IS_UNMATCHED = EVENT_ID
"""While tables are merged, this column flags the snapshot events that have no live duplicate."""

NO_EVENTS = np.empty((0, _COLUMN_COUNT))
NO_WINDOW = -1.0
"""The window width that selects the statistics of the last event."""


@kernel
def upsert_event(table: Doubles, event: Doubles) -> Doubles:
    """Return a copy of `table` with `event` inserted in time order.

    An existing event with the same id is replaced. Its fraud report is kept if `event` has none.
    """
    result = np.empty((len(table) + 1, _COLUMN_COUNT))
    event = event.copy()
    count = 0
    for row in range(len(table)):
        if table[row, EVENT_ID] != event[EVENT_ID]:
            for column in range(_COLUMN_COUNT):
                result[count, column] = table[row, column]
            count += 1
        elif event[REPORTED_AT] == np.inf:
            event[REPORTED_AT] = table[row, REPORTED_AT]
            event[WITHDRAWN_AT] = table[row, WITHDRAWN_AT]
    index = count
    while index and result[index - 1, TIME] > event[TIME]:
        for column in range(_COLUMN_COUNT):
            result[index, column] = result[index - 1, column]
        index -= 1
    for column in range(_COLUMN_COUNT):
        result[index, column] = event[column]
    return result[: count + 1]


@kernel
def _count_events_before(table: Doubles, time: float) -> int:
    low, high = 0, len(table)
    while low < high:
        middle = (low + high) // 2
        if table[middle, TIME] < time:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def find_window_rows(table: Doubles, start_time: float, end_time: float) -> tuple[int, int]:
    """Return the half-open range of the rows of `table` with a time in `[start_time, end_time)`.

    The range always includes the latest events before `end_time`, even if they are older.
    """
    end = _count_events_before(table, end_time)
    start = _count_events_before(table, min(start_time, table[end - 1, TIME])) if end else 0
    return start, end


@kernel
def _merge_events(
    snapshot: Doubles, live: Doubles, start_time: float, end_time: float
) -> tuple[Doubles, int]:
    """Merge the window rows of two event tables in time order.

    A live event with the time and value of a snapshot event is treated as the same transaction.

    Returns:
        An array of shape (columns, events) with capacity for one more event, and the event count.
    """
    i, snapshot_end = find_window_rows(snapshot, start_time, end_time)
    j, live_end = find_window_rows(live, start_time, end_time)
    merged = np.empty((_COLUMN_COUNT, snapshot_end - i + live_end - j + 1))
    count = 0
    while i < snapshot_end or j < live_end:
        index = count
        if j == live_end or (i < snapshot_end and snapshot[i, TIME] <= live[j, TIME]):
            for column in range(_SNAPSHOT_COLUMN_COUNT):
                merged[column, index] = snapshot[i, column]
            merged[_IS_UNMATCHED, index] = 1
            i += 1
        else:
            value = live[j, VALUE]
            candidate = count - 1
            while candidate >= 0 and index == count and merged[TIME, candidate] == live[j, TIME]:
                candidate_value = merged[VALUE, candidate]
                both_nan = candidate_value != candidate_value and value != value
                is_equal = np.float32(candidate_value) == np.float32(value) or both_nan
                if is_equal and merged[_IS_UNMATCHED, candidate]:
                    index = candidate
                candidate -= 1
            # A live duplicate overwrites the snapshot event only if it has a fraud report.
            if index == count or live[j, REPORTED_AT] < np.inf:
                for column in range(_SNAPSHOT_COLUMN_COUNT):
                    merged[column, index] = live[j, column]
            merged[_IS_UNMATCHED, index] = 0
            j += 1
        count += index == count
    return merged, count


@kernel
def compute_event_statistics(
    snapshot: Doubles,
    live: Doubles,
    event: Doubles,
    delay: float,
    widths: Doubles,
    offsets: Int64Array,
    statistic_indices: Int64Array,
    out: Float32Array,
) -> None:
    """Compute the history features of one event.

    Args:
        snapshot: The key's event table from the snapshot.
        live: The key's event table from scoring requests.
        event: The event, as a row of an event table.
        delay: The seconds between the end of each window and the event.
        widths: The length of each window in seconds, or `NO_WINDOW`.
        offsets: Window `w` has the statistics from `offsets[w]` up to `offsets[w + 1]`.
        statistic_indices: The statistics of all windows, as indices for `history_kernels`.
        out: Receives one value for each of `statistic_indices`.
    """
    end_time = event[TIME] - delay
    max_width = 0.0
    for width in widths:
        max_width = max(max_width, width)
    merged, event_index = _merge_events(snapshot, live, end_time - max_width, end_time)
    for column in range(_SNAPSHOT_COLUMN_COUNT):
        merged[column, event_index] = event[column]
    event_count = event_index + 1
    starts = np.zeros(2, np.int64)
    starts[1] = event_count
    events = history_kernels.SortedEvents(
        starts,
        merged[TIME][:event_count],
        merged[VALUE][:event_count],
        merged[REPORTED_AT][:event_count],
        merged[WITHDRAWN_AT][:event_count],
    )
    result = np.empty((history_kernels.WINDOW_STATISTIC_COUNT, event_count), np.float32)
    for window in range(len(widths)):
        indices = statistic_indices[offsets[window] : offsets[window + 1]]
        if widths[window] == NO_WINDOW:
            history_kernels.compute_last_event_statistics(
                events, delay, indices, result, event_index
            )
        else:
            history_kernels.compute_window_statistics(
                events, widths[window], delay, indices, result, event_index
            )
        for output in range(len(indices)):
            out[offsets[window] + output] = result[output, event_index]
