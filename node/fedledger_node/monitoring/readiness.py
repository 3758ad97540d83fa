"""Whether the node would answer a payment now."""

from fedledger_node.schemas.monitoring import NotReadyReason
from fedledger_node.serving.deployment import DeploymentCache
from fedledger_node.serving.preloading import ModelPreloader
from fedledger_node.serving.selection import VersionSelector
from fedledger_node.storage.scoring_store import ScoringStore


class ReadinessCheck:
    """Checks what a payment needs: a served model that is loaded, and a writable decision log."""

    def __init__(
        self,
        selector: VersionSelector,
        deployments: DeploymentCache,
        preloader: ModelPreloader,
        store: ScoringStore,
    ) -> None:
        self._selector = selector
        self._deployments = deployments
        self._preloader = preloader
        self._store = store

    def find_failure(self) -> NotReadyReason | None:
        """Return why a payment would fail or wait, or None. A call starts loading the models.

        Only the default model and those that the bank has used count, unless an approver has
        stopped them. So other banks' votes on a new model cannot make this node unready.
        """
        loaded_models = self._preloader.list_loaded_models()
        active_models = self._deployments.list_active_models()
        statuses = self._selector.list_statuses()
        required = [
            status
            for status in statuses
            if (status.default or status.model in active_models) and not status.stopped
        ]
        is_any_served = any(status.version for status in statuses)
        if not is_any_served or not all(status.version for status in required):
            return "no_model"
        if not self._store.is_writable():
            return "disk"
        if not loaded_models or not all(status.model in loaded_models for status in required):
            return "not_loaded"
        return None
