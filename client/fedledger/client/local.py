"""Client for a bank's local versions and for shared hyperparameters."""

from pathlib import Path

from fedledger.client.base import BINARY_CONTENT_TYPE, LONG_TIMEOUT_SECONDS, Resource, build_path
from fedledger_node.schemas.local import (
    ImportRequest,
    LocalInfo,
    LocalRequest,
    TrialInfo,
    TrialRequest,
)
from fedledger_node.schemas.models import VersionInfo


class LocalResource(Resource):
    """`Client.local`: versions that one bank trains or registers alone."""

    def train(self, model: str, request: LocalRequest) -> LocalInfo:
        """Train on this bank's rows alone, and register the result as a local version.

        Args:
            model: The model name.
            request: The task, data set, family and hyperparameters.

        Returns:
            The new version, with the results of the hyperparameter search if there was one.
        """
        request_path = build_path("models", model, "versions")
        return self._request_json(
            LocalInfo, "POST", request_path, request, timeout=LONG_TIMEOUT_SECONDS
        )

    def import_xgboost(
        self, model: str, file: Path | str, task: str | None = None, agreement: int | None = None
    ) -> VersionInfo:
        """Register an XGBoost model as a local version. Give either `task` or `agreement`.

        Args:
            model: The model name.
            file: The XGBoost model, saved as JSON or UBJSON.
            task: The text of a task file.
            agreement: The id of the agreement whose task to use.

        Returns:
            The new version.
        """
        batch, (file_name,) = self._upload_files([file])
        request = ImportRequest(batch=batch, file=file_name, task=task, agreement=agreement)
        return self._request_json(
            VersionInfo, "POST", build_path("models", model, "imports"), request
        )

    def register(self, model: str, content: bytes) -> VersionInfo:
        """Register the Fedledger model file `content` as a local version of `model`; return it."""
        request_path = build_path("model-files", model)
        return self._request_json(
            VersionInfo, "POST", request_path, content, content_type=BINARY_CONTENT_TYPE
        )

    def share(self, model: str, number: int) -> VersionInfo:
        """Publish the hyperparameters of this bank's version `number` on the chain; return it."""
        request_path = build_path("models", model, "versions", number, "hyperparameters")
        return self._request_json(VersionInfo, "PUT", request_path)

    def try_shared(self, model: str, number: int, request: TrialRequest) -> TrialInfo:
        """Retrain with another member's hyperparameters, and report whether they helped.

        Args:
            model: The model name.
            number: The version whose hyperparameters its author shared.
            request: The task and the data set to train on.

        Returns:
            Both results. Only `helped` is recorded on the chain.
        """
        request_path = build_path("models", model, "versions", number, "trial")
        return self._request_json(
            TrialInfo, "POST", request_path, request, timeout=LONG_TIMEOUT_SECONDS
        )

    def trial(self, model: str, number: int) -> TrialInfo:
        """Return the stored result of `try_shared` for version `number` of `model`."""
        return self._request_json(
            TrialInfo, "GET", build_path("models", model, "versions", number, "trial")
        )
