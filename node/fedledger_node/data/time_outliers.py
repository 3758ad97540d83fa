"""Finding the rows whose time is too late to be true, such as one with a mistyped year."""

import math
import time

import numpy as np

from fedledger_node.data.times import SECONDS_PER_DAY
from fedledger_node.statistics.arrays import Doubles

MAX_FUTURE_SECONDS = SECONDS_PER_DAY
"""A time may be this far ahead of the clock, which covers a local time that is read as UTC."""

_MAX_OUTLIER_FRACTION = 0.001
_MIN_ROWS_FOR_OUTLIERS = 100
_MIN_GAP_SECONDS = 30 * SECONDS_PER_DAY
_MIN_GAP_RATIO = 100


def get_clock_limit() -> float:
    """Return the latest time that is not in the future. It changes only at midnight UTC."""
    return (time.time() // SECONDS_PER_DAY + 1) * SECONDS_PER_DAY + MAX_FUTURE_SECONDS


def find_last_regular_time(times: Doubles) -> float:
    """Return the latest of the non-empty `times`, in seconds, that is not isolated.

    The latest times are isolated if they are at most 0.1% of the rows, or a single row, and follow
    a gap of over 30 days that is also 100 times the mean gap.
    """
    if len(times) < _MIN_ROWS_FOR_OUTLIERS:
        return float(times.max())
    tail_start = len(times) - math.ceil(len(times) * _MAX_OUTLIER_FRACTION) - 1
    tail = np.sort(np.partition(times, tail_start)[tail_start:])
    mean_gap = (tail[0] - times.min()) / tail_start
    is_before_gap = np.diff(tail, append=np.inf) > max(_MIN_GAP_SECONDS, _MIN_GAP_RATIO * mean_gap)
    return float(tail[is_before_gap.argmax()])
