"""Simulating a full disk for one process."""

import resource
from contextlib import contextmanager

import pytest


@contextmanager
def limit_file_size(pid, max_bytes=100):
    """Make the process `pid` (0 for this one) fail to write beyond `max_bytes` of any file."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs prlimit")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_limits = resource.prlimit(pid, resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, original_limits)
