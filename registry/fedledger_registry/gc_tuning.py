"""The thresholds of Python's cyclic garbage collector."""

import atexit
import gc

_DEFAULT_THRESHOLDS = gc.get_threshold()


def reduce_gc_frequency() -> None:
    """Make collections rare, for a short command.

    Otherwise, scanning the imported modules at start and exit takes a third of its run time.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def restore_gc_thresholds() -> None:
    """Restore the default thresholds, for a service, whose cycles may reference large arrays."""
    gc.set_threshold(*_DEFAULT_THRESHOLDS)
