"""The compiled kernels of history features. Each runs in time linear in the number of rows.

They are used both for a whole table and for one key's recent events. Sums use fixed-point
arithmetic with four decimals, so a result does not depend on the events before its window.
"""

from typing import NamedTuple

import numpy as np

from fedledger_node.features.rows import Matrix
from fedledger_node.statistics.arrays import Doubles, Int64Array
from fedledger_node.statistics.jit import kernel

WINDOW_STATISTIC_COUNT = 7

_FIXED_POINT_SCALE = 10_000.0
_CLIP_LIMIT = 1e13


class SortedEvents(NamedTuple):
    """Transactions, sorted by key and then by time."""

    starts: Int64Array
    """The events of key `k` are those from `starts[k]` up to `starts[k + 1]`."""
    times: Doubles
    values: Doubles
    fraud_since: Doubles
    """When each was reported as fraud, or infinity. Empty if no fraud statistic is requested."""
    fraud_until: Doubles
    """When each fraud report was withdrawn, or infinity."""


@kernel
def sort_by_key(keys: Int64Array, time_order: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Sort rows by key and then by time, with a counting sort.

    The result maps rows to events and not the reverse. Copying in row order then accesses one
    sequential stream per key, which is cache-friendly.

    Args:
        keys: Each row's key, a small integer, or -1 if it is missing.
        time_order: The row indices in order of time.

    Returns:
        Each row's event index, and `SortedEvents.starts`. Rows without a key share the index
        after the last event.
    """
    starts = np.zeros(len(keys) + 2, np.int64)
    key_count = 0
    for key in keys:
        if key >= 0:
            starts[key + 1] += 1
            key_count = max(key_count, key + 1)
    starts = np.cumsum(starts[: key_count + 1])
    event_indices = np.full(len(keys), starts[-1])
    next_indices = starts.copy()
    for row in time_order:
        if keys[row] >= 0:
            event_indices[row] = next_indices[keys[row]]
            next_indices[keys[row]] += 1
    return event_indices, starts


@kernel
def _to_fixed_point(value: float) -> int:
    return int(np.rint(min(max(value, -_CLIP_LIMIT), _CLIP_LIMIT) * _FIXED_POINT_SCALE))


@kernel
def compute_window_statistics(
    events: SortedEvents,
    width: float,
    delay: float,
    statistic_indices: Int64Array,
    out: Matrix,
    first_index: int,
) -> None:
    """Aggregate, for each event at time `t`, its key's events in `[t - delay - width, t - delay)`.

    Args:
        events: The events.
        width: The length of the window, in seconds.
        delay: The seconds between the end of the window and the event.
        statistic_indices: Indices into (count, sum, mean, max, ratio, frauds, fraud rate).
        out: Receives the selected statistics, with shape (statistics, events).
        first_index: The first event to compute. Earlier events serve only as history.
    """
    starts, times, values, fraud_since, _ = events
    # A monotonic deque, `max_queue[head:tail]`, of events that no later one in the window exceeds.
    max_queue = np.empty(len(times), np.int64)
    # The change in the number of known frauds in the window, at each event.
    fraud_deltas = np.zeros(len(fraud_since) + 1, np.int64)
    statistics = np.empty(WINDOW_STATISTIC_COUNT)
    for key in range(len(starts) - 1):
        start, end = starts[key], starts[key + 1]
        low = high = head = tail = start  # The window is the events from `low` up to `high`.
        total = value_count = fraud_count = 0
        for i in range(max(start, first_index), end):
            while times[high] < times[i] - delay:
                if not np.isnan(values[high]):
                    total += _to_fixed_point(values[high])
                    value_count += 1
                    while tail > head and values[max_queue[tail - 1]] <= values[high]:
                        tail -= 1
                    max_queue[tail] = high
                    tail += 1
                if len(fraud_since) and fraud_since[high] < np.inf:
                    _add_fraud_deltas(events, high, i, end, width, delay, fraud_deltas)
                high += 1
            while times[low] < times[i] - delay - width:
                if not np.isnan(values[low]):
                    total -= _to_fixed_point(values[low])
                    value_count -= 1
                    head += max_queue[head] == low
                low += 1
            fraud_count += fraud_deltas[i] if len(fraud_since) else 0
            mean = total / _FIXED_POINT_SCALE / value_count if value_count else np.nan
            statistics[0] = high - low
            statistics[1] = total / _FIXED_POINT_SCALE
            statistics[2] = mean
            statistics[3] = values[max_queue[head]] if value_count else np.nan
            statistics[4] = (
                min(max(values[i] / mean, -_CLIP_LIMIT), _CLIP_LIMIT) if mean else np.nan
            )
            statistics[5] = fraud_count
            statistics[6] = fraud_count / (high - low) if high > low else np.nan
            for output in range(len(statistic_indices)):
                out[output, i] = statistics[statistic_indices[output]]


@kernel
def _add_fraud_deltas(
    events: SortedEvents,
    fraud_index: int,
    start: int,
    end: int,
    width: float,
    delay: float,
    fraud_deltas: Int64Array,
) -> None:
    """Add +1 and -1 to `fraud_deltas` at the bounds of the events that count a fraud.

    An event from `start` up to `end` counts it if the fraud is in the event's window and the fraud
    report is in effect at the event's time.
    """
    times = events.times
    first_index = start + np.searchsorted(times[start:end], events.fraud_since[fraud_index])
    low, high = start, end
    while low < high:
        middle = (low + high) // 2
        has_expired = times[fraud_index] < times[middle] - delay - width
        if has_expired or times[middle] >= events.fraud_until[fraud_index]:
            high = middle
        else:
            low = middle + 1
    if first_index < low:
        fraud_deltas[first_index] += 1
        fraud_deltas[low] -= low < end


@kernel
def compute_last_event_statistics(
    events: SortedEvents, delay: float, statistic_indices: Int64Array, out: Matrix, first_index: int
) -> None:
    """Describe, for each event at time `t`, its key's last event before `t - delay`.

    Args:
        events: The events.
        delay: The minimum age of the last event, in seconds.
        statistic_indices: Indices into (seconds since the last event, its value). If several
            events share that time, the largest value is used.
        out: Receives the selected statistics, with shape (statistics, events).
        first_index: The first event to compute. Earlier events serve only as history.
    """
    starts, times, values = events[:3]
    for key in range(len(starts) - 1):
        high = starts[key]
        last_time = last_value = np.nan
        for i in range(max(starts[key], first_index), starts[key + 1]):
            while times[high] < times[i] - delay:
                is_tie = times[high] == last_time
                last_value = np.fmax(last_value, values[high]) if is_tie else values[high]
                last_time = times[high]
                high += 1
            for output in range(len(statistic_indices)):
                out[output, i] = last_value if statistic_indices[output] else times[i] - last_time
