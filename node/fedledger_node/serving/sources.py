"""Finding the snapshot that gives a version its history and its mapping."""

from contextlib import suppress
from typing import NamedTuple

from fedledger_node.data.manifest import Snapshot
from fedledger_node.data.mapping import Mapping
from fedledger_node.datasets.service import DatasetService
from fedledger_node.serving.history import HistoryLoader
from fedledger_node.serving.served import LoadedModel
from fedledger_node.storage.serving_tables import DeployedSnapshotRepository
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_registry.errors import ConflictError, FedledgerError


class DataSource(NamedTuple):
    """A snapshot with its late labels, and its snapshot of transactions. Both can be None."""

    snapshot: Snapshot | None = None
    transactions: Snapshot | None = None
    is_fallback: bool = False
    """Whether it is the last deployed snapshot instead of the data set's newest."""

    @property
    def mapping(self) -> Mapping:
        """The mapping with which payments are parsed."""
        return self.transactions.scoring_mapping if self.transactions else Mapping()


class DataSources:
    """Remembers each model's last deployed snapshot, so that no registration stops its payments."""

    def __init__(
        self,
        datasets: DatasetService,
        snapshots: SnapshotStore,
        history: HistoryLoader,
        repository: DeployedSnapshotRepository,
    ) -> None:
        self._datasets = datasets
        self._snapshots = snapshots
        self._history = history
        self._repository = repository

    @property
    def change_count(self) -> int:
        """Increases whenever a data set gets a new snapshot or an agreement selects one."""
        return self._datasets.change_count

    def require_dataset(self, name: str) -> None:
        """Raise `NotFoundError` if there is no data set `name`."""
        self._datasets.get_newest_snapshot(name)

    def list_sources(
        self, loaded: LoadedModel, dataset: str | None, *, allow_fallback: bool = True
    ) -> list[DataSource]:
        """Return the sources to try for `loaded`: the newest snapshot, then the last deployed one.

        Args:
            loaded: The version.
            dataset: The data set that the bank has configured, or None for the default.
            allow_fallback: Whether to include the last deployed snapshot.

        Returns:
            At least one source. Without any data set, it is the empty one.

        Raises:
            FedledgerError: The data set is ambiguous or unreadable, and there is no fallback.
        """
        model = loaded.version.model
        fallbacks = []
        last_digest = self._repository.find(model)
        if last_digest and allow_fallback:
            with suppress(FedledgerError):  # The snapshot has been erased.
                fallbacks.append(self._get_source(last_digest)._replace(is_fallback=True))
        try:
            name = dataset or self._history.find_dataset(model, loaded.model.pipeline.task)
            if name is None:
                return fallbacks or [DataSource()]
            digest = self._datasets.get_newest_snapshot(name).digest
            return [self._get_source(digest), *(fallbacks if digest != last_digest else [])]
        except FedledgerError:
            if fallbacks:
                return fallbacks
            raise

    def can_read_dataset(self, loaded: LoadedModel, configured: str | None, dataset: str) -> bool:
        """Return whether a new snapshot of `dataset` could change the source of `loaded`.

        Args:
            loaded: The version.
            configured: The data set that the bank has configured, or None for the default.
            dataset: The data set to register, which need not exist.
        """
        model = loaded.version.model
        with suppress(ConflictError):
            if name := configured or self._history.find_dataset(model, loaded.model.pipeline.task):
                return name == dataset
        # No data set or several match, so the last deployed snapshot applies, if there is one.
        last_digest = self._repository.find(model)
        return not last_digest or last_digest in self._datasets.get_snapshot_digests(dataset)

    def record_deployed(self, model: str, source: DataSource) -> None:
        """Store that `model` is now deployed with `source`."""
        if source.snapshot and source.snapshot.digest != self._repository.find(model):
            self._repository.save(model, source.snapshot.digest)

    def _get_source(self, digest: str) -> DataSource:
        return DataSource(self._snapshots.get(digest), self._snapshots.get_root_snapshot(digest))
