"""The container of a model file: safetensors arrays, one of which is a canonical JSON manifest.

This module imports no training code, so that a command rejects an invalid file quickly.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedledger_node.learning.predictors import deserialize_arrays, serialize_arrays
from fedledger_registry.artifacts.envelope import MAX_CONTENT_BYTES
from fedledger_registry.errors import InvalidInputError, NotFoundError, TooLargeError
from fedledger_registry.storage.documents import VersionedDocument


class ModelManifest(VersionedDocument):
    """The metadata in a model file.

    Attributes:
        family: The name of the model family.
        predictor: The kind of predictor that the arrays hold.
        pipeline: The manifest of the fitted feature pipeline.
    """

    subject = "model file"

    family: str
    predictor: str
    pipeline: dict[str, Any]


@dataclass(frozen=True)
class ModelContainer:
    """A parsed model file whose pipeline and predictor have not yet been validated."""

    manifest: ModelManifest
    arrays: dict[str, NDArray[Any]]

    def to_bytes(self) -> bytes:
        """Return the content of the model file."""
        manifest = np.frombuffer(self.manifest.to_bytes(), np.uint8)
        return serialize_arrays({"manifest": manifest} | self.arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse the `content` of a model file.

        Raises:
            TooLargeError: `content` is longer than `MAX_CONTENT_BYTES`.
            InvalidInputError: `content` is not a model file that this release can read.
        """
        _check_size(len(content))
        arrays = deserialize_arrays(content, "a Fedledger model file")
        if "manifest" not in arrays:
            raise InvalidInputError("This is not a Fedledger model file: it has no manifest.")
        return cls(ModelManifest.from_bytes(arrays.pop("manifest").tobytes()), arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the model file at `path`. It raises the errors of `from_bytes` too.

        Raises:
            NotFoundError: `path` is not a file.
        """
        if not path.is_file():
            raise NotFoundError(f"There is no model file at {path}.", "Check the path.")
        _check_size(path.stat().st_size)
        return cls.from_bytes(path.read_bytes())


def _check_size(size: int) -> None:
    if size > MAX_CONTENT_BYTES:
        raise TooLargeError(f"The model file is over the limit of {MAX_CONTENT_BYTES:,} bytes.")
