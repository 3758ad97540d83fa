"""Patches for `FaultHarness.restart`. Each one runs in the node's process before it starts."""

import time
from functools import partialmethod

from fedledger_node.federation.secure_aggregation import Masked
from fedledger_node.runtime.background import BackgroundThreads
from fedledger_node.storage import round_journal
from tests.support.waiting import DEFAULT_TIMEOUT_SECONDS


def alter_third_sum():
    """Add 1 to each element of the third vector, so that a replay differs from the first run."""
    original_sum = Masked.sum

    def compute_altered_sum(self, vector, sensitivity):
        return original_sum(self, vector + (self._sum_count == 2), sensitivity)

    Masked.sum = compute_altered_sum


def disable_replay_check():
    """Let the node send any vector, whatever its journal has recorded."""
    round_journal.RoundJournal.record = lambda *_: None


def simulate_reboot():
    """Give the node another boot id."""
    round_journal._get_boot_digest = lambda: bytes(32)


def shift_clock(seconds):
    """Set the process's wall clock ahead by `seconds`."""
    get_real_time = time.time
    time.time = lambda: get_real_time() + seconds


def extend_join_timeout():
    """Make a shutdown wait so long that only a blocked thread, not a slow one, is reported."""
    BackgroundThreads.close = partialmethod(
        BackgroundThreads.close, timeout=DEFAULT_TIMEOUT_SECONDS
    )
