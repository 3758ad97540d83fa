"""Allocator settings that keep a node's memory usage constant over many rounds."""

import ctypes
import platform

NODE_ENVIRONMENT = {
    # Without this, Polars' allocator retains the memory that reading a data set required.
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0",
}
"""Environment variables that must be set before the process imports Polars."""

_M_ARENA_MAX = -8  # The parameter's number in glibc's malloc.h.


def limit_arenas() -> None:
    """Limit glibc's malloc to two arenas.

    By default each round's thread gets its own arena, which retains the memory that it freed.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)
