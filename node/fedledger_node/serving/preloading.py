"""Keeping the served models loaded, so that no payment waits for one."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from fedledger_node.serving.deployment import DeploymentCache
from fedledger_node.serving.selection import VersionSelector
from fedledger_registry.errors import ConflictError, FedledgerError, NotFoundError


class ModelPreloader:
    """Builds deployments in the background, and reports which models can score."""

    def __init__(
        self,
        selector: VersionSelector,
        deployments: DeploymentCache,
        has_scorer_token: Callable[[], bool],
    ) -> None:
        self._selector = selector
        self._deployments = deployments
        self._has_scorer_token = has_scorer_token
        self._was_probed = False
        self._loaded_models: set[str] = set()
        """The models that were seen loaded and have not failed since. A swap removes none."""

    def preload_models(self) -> None:
        """Load the served models that are not active yet, if payments are expected.

        A scorer's token or a readiness probe indicates that. Otherwise nothing is loaded.

        Raises:
            FedledgerError: The first failure, after every model has been tried.
        """
        served = set(self._selector.list_served_models())
        inactive = served.difference(self._deployments.list_active_models())
        if inactive and (self._was_probed or self._has_scorer_token()):
            for error in self._refresh_each(inactive):
                if not isinstance(error, ConflictError):  # A request will ask for the data set.
                    raise error

    def refresh_models(self) -> None:
        """Rebuild the outdated deployments of the active models.

        Raises:
            FedledgerError: The first failure, after every model has been tried.
        """
        active = set(self._deployments.list_active_models())
        if errors := self._refresh_each(active.intersection(self._selector.list_served_models())):
            raise errors[0]

    def list_loaded_models(self) -> set[str]:
        """Return the served models that can score now. The first call starts the preloading."""
        self._was_probed = True
        served = set(self._selector.list_served_models())
        self._loaded_models &= served
        self._loaded_models |= set(filter(self._is_deployed, served))
        return self._loaded_models.copy()

    def _refresh_each(self, models: Iterable[str]) -> list[FedledgerError]:
        errors = []
        for model in models:
            try:
                self._deployments.refresh(model)
            except FedledgerError as error:
                self._loaded_models.discard(model)
                errors.append(error)
        return errors

    def _is_deployed(self, model: str) -> bool:
        with suppress(NotFoundError):
            return self._deployments.find_ready(model) is not None
        return False
