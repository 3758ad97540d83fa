"""The subset of UBJSON (Universal Binary JSON) that XGBoost reads and writes.

General decoders accept counted arrays of zero-width values, which expand a few bytes without bound.
Here each element takes at least one byte of input.
"""

import struct
from typing import Any

import numpy as np

_MAX_DEPTH = 16
_NUMBER_DTYPES = {
    marker: np.dtype(code)
    for marker, code in {
        b"i": "i1",
        b"U": "u1",
        b"I": ">i2",
        b"l": ">i4",
        b"L": ">i8",
        b"d": ">f4",
        b"D": ">f8",
    }.items()
}
_MARKERS = {dtype: marker for marker, dtype in _NUMBER_DTYPES.items()}
_CONSTANTS = {b"T": True, b"F": False, b"Z": None}


def is_ubjson_object(content: bytes) -> bool:
    """Return whether `content` starts an object with a key's length, which JSON never does."""
    return content[:1] == b"{" and content[1:2] in _NUMBER_DTYPES


def decode_ubjson(content: bytes) -> Any:
    """Return the document in `content`. An array with a declared type becomes a NumPy array.

    Raises:
        ValueError: `content` is truncated, malformed or nested too deeply.
    """
    decoder = _Decoder(content)
    document = decoder.read_value(depth=0)
    if decoder.offset != len(content):
        raise ValueError(f"unexpected data at byte {decoder.offset}")
    return document


def encode_ubjson(value: Any) -> bytes:
    """Return `value`, which consists of dictionaries, lists, strings, integers and NumPy arrays."""
    if isinstance(value, dict):
        members = (_encode_text(key) + encode_ubjson(item) for key, item in value.items())
        return b"{" + b"".join(members) + b"}"
    if isinstance(value, list):
        return b"[#" + encode_ubjson(len(value)) + b"".join(map(encode_ubjson, value))
    if isinstance(value, np.ndarray):
        dtype = value.dtype.newbyteorder(">")
        header = b"[$" + _MARKERS[dtype] + b"#" + encode_ubjson(len(value))
        return header + value.astype(dtype).tobytes()
    if isinstance(value, str):
        return b"S" + _encode_text(value)
    return b"L" + struct.pack(">q", value)


def _encode_text(text: str) -> bytes:
    content = text.encode()
    return encode_ubjson(len(content)) + content


class _Decoder:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self.offset = 0

    def read_value(self, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"more than {_MAX_DEPTH} levels of nesting")
        marker = self._read_bytes(1)
        if marker == b"{":
            members = {}
            while not self._skip_marker(b"}"):
                key = self._read_text()
                members[key] = self.read_value(depth + 1)
            return members
        if marker == b"[":
            return self._read_array(depth + 1)
        if marker == b"S":
            return self._read_text()
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        return self._read_numbers(marker, 1).item()

    def _read_array(self, depth: int) -> Any:
        if self._skip_marker(b"$"):
            marker = self._read_bytes(1)
            if not self._skip_marker(b"#"):
                raise ValueError(f"a typed array lacks its length at byte {self.offset}")
            return self._read_numbers(marker, self._read_length())
        if self._skip_marker(b"#"):
            return [self.read_value(depth) for _ in range(self._read_length())]
        items = []
        while not self._skip_marker(b"]"):
            items.append(self.read_value(depth))
        return items

    def _read_text(self) -> str:
        return self._read_bytes(self._read_length()).decode()

    def _read_length(self) -> int:
        length = self._read_numbers(self._read_bytes(1), 1).item()
        if not isinstance(length, int) or length < 0:
            raise ValueError(f"an invalid length before byte {self.offset}")
        return length

    def _read_numbers(self, marker: bytes, count: int) -> Any:
        if (dtype := _NUMBER_DTYPES.get(marker)) is None:
            raise ValueError(f"an unknown type marker before byte {self.offset}")
        numbers = np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype)
        return numbers.astype(dtype.newbyteorder("="))

    def _skip_marker(self, marker: bytes) -> bool:
        is_next = self._content.startswith(marker, self.offset)
        self.offset += is_next
        return is_next

    def _read_bytes(self, count: int) -> bytes:
        if count > len(self._content) - self.offset:
            raise ValueError("unexpected end of data")
        self.offset += count
        return self._content[self.offset - count : self.offset]
