"""Client for models and their versions."""

from datetime import datetime
from typing import TYPE_CHECKING

from fedledger.client.base import LONG_TIMEOUT_SECONDS, Resource, build_path
from fedledger_node.schemas.models import (
    DecisionInfo,
    EvidenceRequest,
    ModelInfo,
    VersionInfo,
    VoteAction,
    VoteInfo,
    VoteRequest,
)
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import IntegrityError

if TYPE_CHECKING:
    from fedledger.loading import Classifier


class ModelsResource(Resource):
    """`Client.models`. In all methods, `model` is a model name and `number` a version."""

    def all(self) -> list[ModelInfo]:
        """Return all registered models."""
        return self._request_json(list[ModelInfo], "GET", build_path("models"))

    def versions(
        self, model: str, limit: int = 100, before: int | None = None
    ) -> list[VersionInfo]:
        """Return a model's versions, newest first.

        Args:
            model: The model name.
            limit: The maximum number of versions.
            before: If set, only versions with a lower number are returned.
        """
        query = {"limit": limit, "before": before}
        return self._request_json(
            list[VersionInfo], "GET", build_path("models", model, "versions"), query=query
        )

    def version(self, model: str, number: int) -> VersionInfo:
        """Return version `number` of `model`."""
        return self._request_json(
            VersionInfo, "GET", build_path("models", model, "versions", number)
        )

    def pull(self, model: str, number: int) -> VersionInfo:
        """Make the node download version `number` from the hub again, and return the version."""
        return self._request_json(
            VersionInfo, "POST", build_path("models", model, "versions", number, "pull")
        )

    def download(self, model: str, number: int) -> bytes:
        """Return the model file of version `number` of `model`.

        Raises:
            IntegrityError: The file does not match the version's digest.
        """
        return self._download_verified(self.version(model, number))

    def load(self, model: str, number: int | None = None) -> Classifier:
        """Download a version, and load it for scoring in this process.

        Args:
            model: The model name.
            number: The version. Defaults to the champion.

        Returns:
            A classifier of raw transactions that have the task's columns.

        Raises:
            IntegrityError: The file does not match the version's digest.
        """
        from fedledger.loading import load_model_from_bytes

        version = self.champion(model) if number is None else self.version(model, number)
        return load_model_from_bytes(self._download_verified(version))

    def push(self, model: str, number: int) -> VersionInfo:
        """Make the node upload version `number` to the hub again, and return the version."""
        return self._request_json(
            VersionInfo, "POST", build_path("models", model, "versions", number, "push")
        )

    def promote(self, model: str, number: int) -> VoteInfo:
        """Vote to make version `number` the champion, and return the state of the vote."""
        return self._cast_vote("promote", model, number)

    def roll_back(self, model: str, number: int) -> VoteInfo:
        """Vote to restore the former champion `number` (0 for none); return the vote's state."""
        return self._cast_vote("roll_back", model, number)

    def revoke(self, model: str, number: int) -> VoteInfo:
        """Vote to revoke version `number` permanently, and return the state of the vote."""
        return self._cast_vote("revoke", model, number)

    def champion(self, model: str, at: datetime | str | None = None) -> VersionInfo:
        """Return a model's champion.

        Args:
            model: The model name.
            at: A past time, in UTC unless it has an offset. Defaults to now.

        Raises:
            NotFoundError: The model had no champion at that time.
        """
        return self._request_json(
            VersionInfo, "GET", build_path("models", model, "champion"), query={"at": at}
        )

    def decisions(self, model: str) -> list[DecisionInfo]:
        """Return every change of the champion of `model`, oldest first."""
        return self._request_json(
            list[DecisionInfo], "GET", build_path("models", model, "decisions")
        )

    def evidence(self, model: str, number: int | None = None, seconds: float = 60) -> bytes:
        """Export the evidence for a version.

        Args:
            model: The model name.
            number: The version. Defaults to the champion.
            seconds: The timeout for the other members' attestations.

        Returns:
            The archive that `fedledger verify` checks.
        """
        body = EvidenceRequest(version=number, seconds=seconds).model_dump_json().encode()
        request_path = build_path("models", model, "evidence")
        return self._http.request("POST", request_path, body, timeout=LONG_TIMEOUT_SECONDS)

    def _download_verified(self, version: VersionInfo) -> bytes:
        request_path = build_path("models", version.model, "versions", version.number, "file")
        content = self._http.request("GET", request_path)
        if compute_sha256(content) != version.digest:
            raise IntegrityError(f"The file of version {version.number} does not match its digest.")
        return content

    def _cast_vote(self, action: VoteAction, model: str, number: int) -> VoteInfo:
        request = VoteRequest(action=action, version=number)
        return self._request_json(
            VoteInfo,
            "POST",
            build_path("models", model, "votes"),
            request,
            timeout=LONG_TIMEOUT_SECONDS,
        )
