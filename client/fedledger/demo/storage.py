"""The names of the files and directories that the demo writes."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from fedledger_node.model.file import MODEL_FILE_SUFFIX


@dataclass(frozen=True)
class RunDirectory:
    """The directory of one demo run, `run-N` in the demo's output directory."""

    path: Path

    @classmethod
    def create(cls, output_directory: Path) -> Self:
        """Create the first unused `run-N` in `output_directory`, readable only by its owner."""
        candidates = (output_directory.resolve() / f"run-{number}" for number in count(1))
        path = next(candidate for candidate in candidates if not candidate.exists())
        path.mkdir(mode=0o700, parents=True)
        return cls(path)

    @property
    def model_file(self) -> Path:
        """The global model."""
        return self.path / f"model{MODEL_FILE_SUFFIX}"

    @property
    def evidence_file(self) -> Path:
        """The evidence for the global model."""
        return self.path / "evidence.zip"

    @property
    def report_file(self) -> Path:
        """The read-only copy of the web pages."""
        return self.path / "report.html"

    @property
    def task_file(self) -> Path:
        """The generated task. It is in the output directory, where all runs share it."""
        return self.path.parent / "task.toml"

    @property
    def previous_task_file(self) -> Path:
        """The backup of a different `task_file` that existed before this run."""
        return self.path / "earlier-task.toml"


def get_upload_file(temporary_directory: Path, dataset: str) -> Path:
    """Return the file in `temporary_directory` from which the rows of `dataset` are uploaded."""
    return temporary_directory / f"{dataset}.parquet"
