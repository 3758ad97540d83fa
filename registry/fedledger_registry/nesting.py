"""Limits on the nesting depth of JSON and TOML, whose parsers are recursive."""

import re
import tomllib
from typing import Any

from fedledger_registry.errors import InvalidInputError, TooLargeError

MAX_NESTING_DEPTH = 64
MAX_TOML_BYTES = 1 << 20

_NON_DELIMITERS = bytes(set(range(256)) - set(b'"[]{}'))
_BLOCK_SIZE = 1 << 20
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_NESTING_DEPTH}}}")


def check_json_depth(content: bytes, subject: str) -> None:
    """Check the nesting depth of JSON or JSON Lines, without checking that it is well formed.

    Args:
        content: The document in UTF-8.
        subject: The document's name in the error message.

    Raises:
        TooLargeError: The depth exceeds `MAX_NESTING_DEPTH`.
    """
    if content.count(b"[") + content.count(b"{") <= MAX_NESTING_DEPTH:
        return
    import numpy as np  # Deferred, so that commands with small documents start quickly.

    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    delimiters = np.frombuffer(
        unescaped.translate(None, _NON_DELIMITERS).replace(b'""', b""), np.uint8
    )
    is_outside_string = ~np.logical_xor.accumulate(delimiters == ord('"'))
    depth_changes = np.zeros(256, np.int8)
    depth_changes[list(b"[{")], depth_changes[list(b"]}")] = 1, -1
    depth = 0
    for start in range(0, len(delimiters), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        depths = depth + np.cumsum(depth_changes[delimiters[block]] * is_outside_string[block])
        if depths.max() > MAX_NESTING_DEPTH:
            raise _build_depth_error(subject)
        depth = depths[-1]


def parse_toml(text: str, subject: str) -> dict[str, Any]:
    """Parse the TOML `text`, which error messages call `subject`.

    Raises:
        TooLargeError: `text` exceeds `MAX_TOML_BYTES` or `MAX_NESTING_DEPTH`.
        InvalidInputError: `text` is not valid TOML.
    """
    if len(text) > MAX_TOML_BYTES:
        raise TooLargeError(f"{subject} is over the limit of {MAX_TOML_BYTES:,} bytes.")
    # tomllib's time and memory are quadratic in the number of parts of a dotted key.
    if _DEEP_DOTTED_KEY.search(text):
        raise _build_depth_error(subject)
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise InvalidInputError(f"{subject} is not valid TOML: {error}.") from None
    except RecursionError:
        raise _build_depth_error(subject) from None
    containers: list[Any] = [document]
    for _ in range(MAX_NESTING_DEPTH):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if containers:
        raise _build_depth_error(subject)
    return document


def _build_depth_error(subject: str) -> TooLargeError:
    return TooLargeError(f"{subject} is nested beyond the limit of {MAX_NESTING_DEPTH} levels.")
