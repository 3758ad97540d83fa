import platform
import subprocess
import sys

import pytest

ALLOCATE_IN_EIGHT_THREADS = """
import ctypes, threading
from concurrent.futures import ThreadPoolExecutor

barrier = threading.Barrier(8)
with ThreadPoolExecutor(8) as pool:
    list(pool.map(lambda size: (bytearray(size), barrier.wait()), [10_000] * 8))
ctypes.CDLL(None).malloc_stats()
"""
LIMIT_ARENAS = "from fedledger_node.runtime.memory import limit_arenas; limit_arenas()"


def count_arenas(setup_code=""):
    command = [sys.executable, "-c", setup_code + ALLOCATE_IN_EIGHT_THREADS]
    return subprocess.run(command, check=True, capture_output=True).stderr.count(b"Arena ")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has these arenas.")
def test_threads_share_two_arenas(monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert count_arenas() > 2
    assert count_arenas(LIMIT_ARENAS) == 2
