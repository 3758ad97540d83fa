"""Each model's deployment: the scoring engines and the settings that requests currently use."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from fedledger_node.access.audit import add_audit_detail
from fedledger_node.datasets.scoring_changes import ScoringReader
from fedledger_node.schemas.scoring import ScoringSettings
from fedledger_node.serving.engine import ScoringEngine
from fedledger_node.serving.history import HistoryLoader
from fedledger_node.serving.pseudonymizer import Pseudonymizer
from fedledger_node.serving.served import LoadedModel, ServedVersions
from fedledger_node.serving.sources import DataSource, DataSources
from fedledger_node.serving.traffic import TrafficMonitor, TrafficObserver
from fedledger_node.storage.scoring_tables import SettingsRepository
from fedledger_node.storage.serving_tables import ThresholdRepository
from fedledger_registry.errors import FedledgerError

FALLBACK_SOURCE_WARNING = (
    "The served version cannot use the newest snapshot of a data set, so it keeps the history and "
    "the mapping of an earlier one. Register files with its columns, or choose its data set with "
    "`fedledger scoring set`."
)
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Deployment:
    """The engines and settings that score a model's requests.

    It is replaced as a whole, so that one request sees one version and one threshold.
    """

    served: LoadedModel
    engine: ScoringEngine
    shadow_engine: ScoringEngine | None
    settings: ScoringSettings
    source: DataSource
    traffic: TrafficObserver
    data_change_count: int
    """The number of changes of data sets and signatures before this deployment was built."""


class DeploymentCache:
    """Builds each model's deployment on demand, and rebuilds it when its inputs change.

    Attributes:
        lock: Held while a served version, a deployment or its settings change.
        settings_change_count: Increases with every `update_settings`.
    """

    def __init__(
        self,
        served: ServedVersions,
        sources: DataSources,
        history: HistoryLoader,
        pseudonymizer: Pseudonymizer,
        traffic: TrafficMonitor,
        repository: SettingsRepository,
        thresholds: ThresholdRepository,
    ) -> None:
        self._served = served
        self._sources = sources
        self._history = history
        self._pseudonymizer = pseudonymizer
        self._traffic = traffic
        self._repository = repository
        self._thresholds = thresholds
        self.lock = history.lock
        self.settings_change_count = 0
        self._deployments: dict[str, Deployment] = {}
        self._settings = repository.get_all()
        for model, settings in self._settings.items():
            last_number = next(iter(served.history.list_numbers(model)), 0)
            if (threshold := thresholds.find(model, last_number)) is not None:
                self._settings[model] = settings.model_copy(update={"threshold": threshold})

    def list_active_models(self) -> list[str]:
        """Return the models that have been scored with or configured."""
        return list(self._settings)

    def get_settings(self, model: str) -> ScoringSettings:
        """Return the scoring settings of `model`, or the defaults."""
        return self._settings.get(model) or ScoringSettings()

    def get_retention_days(self) -> dict[str, int]:
        """Return the `keep_days` setting of each active model."""
        return {model: self.get_settings(model).keep_days for model in self.list_active_models()}

    def list_scoring_readers(self, dataset: str) -> list[ScoringReader]:
        """Return the served versions whose mapping comes, or could come, from `dataset`."""
        readers = []
        for model, served in list(self._served.by_model.items()):
            with suppress(FedledgerError):  # A model that cannot be scored reads no data set.
                configured = self.get_settings(model).dataset
                if self._sources.can_read_dataset(served, configured, dataset):
                    mapping = self._sources.list_sources(served, configured)[0].mapping
                    readers.append(ScoringReader(served.model.pipeline.task, mapping))
        return readers

    def has_fallback_source(self, model: str, number: int | None) -> bool:
        """Return whether version `number` of `model` is deployed with an outdated snapshot."""
        deployment = self._deployments.get(model)
        return bool(
            deployment
            and deployment.served.version.number == number
            and deployment.source.is_fallback
        )

    def find_ready(self, model: str) -> Deployment | None:
        """Return the served version's deployment without blocking, or None if it is not built."""
        deployment = self._deployments.get(model)
        if deployment and deployment.served is self._served.get_served(model):
            return deployment
        return None

    def get_or_build(self, model: str) -> Deployment:
        """Return the deployment of the served version, which may require loading its history.

        Raises:
            NotFoundError: No version of `model` is served.
            ConflictError: Several data sets could provide the history.
        """
        if deployment := self.find_ready(model):
            return deployment
        self._served.get_served(
            model
        )  # A request for an unserved model must not wait for the lock.
        with self.lock:
            return self.find_ready(model) or self._rebuild(model)

    def refresh(self, model: str) -> None:
        """Rebuild the deployment if its data or its shadow's usability has changed."""
        with self.lock:
            deployment = self.find_ready(model)
            if (
                not deployment
                or deployment.data_change_count != self._sources.change_count
                or self._has_shadow_usability_changed(deployment)
            ):
                self._rebuild(model)

    def update_settings(self, model: str, changes: ScoringSettings) -> ScoringSettings:
        """Apply the fields that are set in `changes`, and return the resulting settings.

        Nothing changes if it raises.

        Raises:
            NotFoundError: The model, a named version or the named data set is unknown.
            ConflictError: The shadow version is revoked or refused.
        """
        self._served.require_known_model(model)
        fields = {name: getattr(changes, name) for name in sorted(changes.model_fields_set)}
        # Setting a threshold or a calibration manually turns automatic recalibration off.
        implied_fields = {"refit": False} if fields.keys() & {"threshold", "calibration"} else {}
        with self.lock:
            settings = self.get_settings(model).model_copy(update=implied_fields | fields)
            if changes.shadow:
                self._served.get_usable_version(model, changes.shadow)
            if changes.calibration:
                self._served.get_version(model, changes.calibration.version)
            if changes.dataset is not None:
                self._sources.require_dataset(changes.dataset)
            deployment = None
            if served := self._served.by_model.get(model):
                deployment = self.build(
                    served,
                    settings,
                    require_shadow=bool(changes.shadow),
                    allow_fallback="dataset" not in fields,
                )
            with self._thresholds.open_transaction():
                if "threshold" in fields:  # The other versions' equivalents are now outdated.
                    self._thresholds.delete_all(model)
                if deployment:
                    self._sources.record_deployed(model, deployment.source)
                self._repository.save(model, settings)
            self._settings[model] = settings
            self.settings_change_count += 1
            if deployment:
                self._deployments[model] = deployment
        audited_fields = fields | ({"calibration": "set"} if changes.calibration else {})
        add_audit_detail(", ".join(f"{name}={value}" for name, value in audited_fields.items()))
        return settings

    def build(
        self,
        served: LoadedModel,
        settings: ScoringSettings,
        *,
        require_shadow: bool = False,
        allow_fallback: bool = True,
    ) -> Deployment:
        """Build a deployment without putting it into service. The caller holds `lock`.

        Args:
            served: The version that scores.
            settings: The scoring settings.
            require_shadow: Whether a shadow version that fails to load is an error.
            allow_fallback: Whether the last deployed snapshot can replace an unusable newest one.
        """
        model = served.version.model
        data_change_count = self._sources.change_count
        engine, source = self._build_engine(served, settings.dataset, allow_fallback)
        shadow_engine = None
        if settings.shadow:
            try:
                self._served.get_usable_version(model, settings.shadow)
                shadow = self._served.load_version(model, settings.shadow)
                shadow_engine, _ = self._build_engine(shadow, settings.dataset, allow_fallback)
            except FedledgerError as error:
                if require_shadow:
                    raise
                _logger.warning("The shadow version of %r is not scored. %s", model, error)
        observer = self._traffic.get_observer(model)
        return Deployment(
            served, engine, shadow_engine, settings, source, observer, data_change_count
        )

    def save_swap(self, model: str, deployment: Deployment | None, *, is_reset: bool) -> None:
        """Store what a swap of `model` changes, in the caller's transaction.

        Args:
            model: The model's name.
            deployment: The deployment of the new version, or None if there is none.
            is_reset: Whether an approver chose the new threshold, which outdates the stored ones.
        """
        previous = self._settings.get(model)
        if is_reset:
            self._thresholds.delete_all(model)
        elif previous and (served := self._served.by_model.get(model)):
            self._thresholds.save(model, served.version.number, previous.threshold)
        if deployment:
            settings = deployment.settings
            self._thresholds.save(model, deployment.served.version.number, settings.threshold)
            self._sources.record_deployed(model, deployment.source)
            if is_reset:
                # The scoring database commits first, so it must keep the old version's threshold.
                old_threshold = self.get_settings(model).threshold
                self._repository.save(
                    model, settings.model_copy(update={"threshold": old_threshold})
                )

    def publish(self, model: str, deployment: Deployment | None) -> None:
        """Make requests for `model` use `deployment`, after `save_swap` has been committed."""
        if deployment:
            self._settings[model] = deployment.settings
            self._deployments[model] = deployment
        else:
            self._deployments.pop(model, None)

    def _rebuild(self, model: str) -> Deployment:
        deployment = self.build(self._served.get_served(model), self.get_settings(model))
        self._sources.record_deployed(model, deployment.source)
        if model not in self._settings:
            self._repository.save(model, deployment.settings)
        self.publish(model, deployment)
        if deployment.source.is_fallback:
            _logger.warning("Model %r: %s", model, FALLBACK_SOURCE_WARNING)
        return deployment

    def _build_engine(
        self, loaded: LoadedModel, dataset: str | None, allow_fallback: bool
    ) -> tuple[ScoringEngine, DataSource]:
        """Return an engine on the first usable source, or raise the error of the first source."""
        task = loaded.model.pipeline.task
        errors = []
        for source in self._sources.list_sources(loaded, dataset, allow_fallback=allow_fallback):
            try:
                features = self._history.load_features(loaded.version.model, task, source.snapshot)
                return ScoringEngine(loaded, source.mapping, features, self._pseudonymizer), source
            except FedledgerError as error:
                errors.append(error)
        raise errors[0]

    def _has_shadow_usability_changed(self, deployment: Deployment) -> bool:
        if not (number := deployment.settings.shadow):
            return False
        try:
            self._served.get_usable_version(deployment.served.version.model, number)
        except FedledgerError:
            return deployment.shadow_engine is not None
        return deployment.shadow_engine is None
