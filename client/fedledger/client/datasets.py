"""Client for data sets."""

from collections.abc import Sequence
from pathlib import Path

from fedledger.client.base import LONG_TIMEOUT_SECONDS, Resource, build_path
from fedledger_node.schemas.datasets import DatasetInfo, DatasetRequest, LabelsRequest


class DatasetsResource(Resource):
    """`Client.datasets`: the bank's data sets at its node."""

    def register(
        self, name: str, files: Sequence[Path | str], mapping: str | None = None
    ) -> DatasetInfo:
        """Upload files, with their signature files, as a data set's newest snapshot.

        Args:
            name: The data set's name.
            files: The data files. A directory is expanded to the Parquet files in it.
            mapping: The text of the bank's mapping file. If None, the data set keeps its mapping.

        Returns:
            The new snapshot.

        Raises:
            NotFoundError: A file does not exist.
            InvalidInputError: Two files have the same name, or a directory has subdirectories or no
                Parquet file.
        """
        request_path = build_path("datasets", name)
        batch, file_names = self._upload_files(files)
        request = DatasetRequest(batch=batch, files=file_names, mapping=mapping)
        return self._request_json(
            DatasetInfo, "PUT", request_path, request, timeout=LONG_TIMEOUT_SECONDS
        )

    def add_labels(
        self, name: str, files: Sequence[Path | str], task: str, mapping: str | None = None
    ) -> DatasetInfo:
        """Upload labels that arrived after their transactions were registered.

        Args:
            name: The data set's name.
            files: The label files. A directory is expanded to the Parquet files in it.
            task: The text of a task file, which names the id and label columns.
            mapping: The text of the label files' mapping. If None, the previous one applies.

        Returns:
            The data set, with the counts of uploaded and unmatched labels.
        """
        request_path = build_path("datasets", name, "labels")
        batch, file_names = self._upload_files(files)
        request = LabelsRequest(batch=batch, files=file_names, mapping=mapping, task=task)
        return self._request_json(
            DatasetInfo, "POST", request_path, request, timeout=LONG_TIMEOUT_SECONDS
        )

    def all(self) -> list[DatasetInfo]:
        """Return the newest snapshot of each data set."""
        return self._request_json(list[DatasetInfo], "GET", build_path("datasets"))
