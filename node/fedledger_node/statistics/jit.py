"""The Numba settings shared by all compiled loops of the node."""

from collections.abc import Callable
from typing import Any, cast

import numba


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate `function` so that Numba compiles it on first use and caches it on disk.

    Fast-math stays off, because banks with different processors must get bit-identical results.
    The compiled code releases the GIL, so that a round does not stall the node's API.
    """
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
