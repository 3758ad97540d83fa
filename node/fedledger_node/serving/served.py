"""The versions that are in service, and loading the versions that could be."""

import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.model.file import Model
from fedledger_node.serving.policy import ServingState
from fedledger_node.storage.version_tables import (
    NO_VERSION,
    PinRepository,
    RefusalRepository,
    ServingHistoryRepository,
)
from fedledger_node.versions.catalog import VersionCatalog
from fedledger_node.versions.store import VersionStore
from fedledger_registry.errors import ConflictError, FedledgerError, NotFoundError
from fedledger_registry.replay.entries import Version
from fedledger_registry.replay.state import State

_MAX_FALLBACK_VERSIONS = 99


@dataclass(frozen=True)
class LoadedModel:
    """A version with its parsed model file."""

    version: Version
    model: Model


class ServedVersions:
    """Holds each model's served version, and reads and writes its `ServingState`.

    Attributes:
        by_model: The served versions. Only `VersionSelector` changes them.
        vote_counts: Increases for a model whenever the catalog has new votes on it.
        ignored_revocations: The model and number of each served version that was revoked while the
            bank was not an active member.
        catalog: The node's copy of the ledger's versions.
        history: The changes of the served versions.
    """

    def __init__(
        self,
        session: ConsortiumSession,
        catalog: VersionCatalog,
        versions: VersionStore,
        pins: PinRepository,
        refusals: RefusalRepository,
        history: ServingHistoryRepository,
    ) -> None:
        """Load the versions that were served last. This needs neither the chain nor the hub."""
        self._session = session
        self.catalog = catalog
        self._versions = versions
        self._pins = pins
        self._refusals = refusals
        self.history = history
        self._catalog_lock = threading.Lock()
        self.vote_counts = Counter[str]()
        self.ignored_revocations: set[tuple[str, int]] = set()
        self.by_model: dict[str, LoadedModel] = {}
        for model, number in history.get_last_numbers().items():
            with suppress(FedledgerError):  # The selector reports a file that does not load.
                self.by_model[model] = self._load_file(self.get_version(model, number))

    @property
    def file_change_count(self) -> int:
        """Increases whenever a model file is stored."""
        return self._versions.change_count

    def get_served(self, model: str) -> LoadedModel:
        """Return the served version of `model` without locking or I/O, or raise `NotFoundError`."""
        if served := self.by_model.get(model):
            return served
        raise NotFoundError(
            f"This node serves no version of {model!r}.", "Promote a version, or pin one."
        )

    def list_known_models(self) -> list[str]:
        """Return the models that are served, have had a vote or have a pin, sorted."""
        return sorted(
            {*self.by_model, *self.catalog.list_voted_models(), *self._pins.list_models()}
        )

    def require_known_model(self, model: str) -> None:
        """Raise `NotFoundError` if the catalog has no version of `model`."""
        if not self.catalog.contains(model):
            raise NotFoundError(f"This node knows no version of {model!r}.")

    def get_version(self, model: str, number: int) -> Version:
        """Return version `number` of `model` from the catalog, or raise `NotFoundError`."""
        return self.catalog.get_entry(model, number).version

    def get_usable_version(self, model: str, number: int) -> Version:
        """Return version `number` of `model`, if this node could load it for scoring.

        Raises:
            ConflictError: The version is revoked or refused.
            NotFoundError: The version is unknown, or has no file at this node.
        """
        self.sync_if_unknown(model, number)
        version = self.get_version(model, number)
        name = f"Version {number} of {model!r}"
        if version.revocation_record:
            raise ConflictError(f"{name} is revoked.")
        if number in self._refusals.list_numbers(model):
            raise ConflictError(f"{name} is refused at this bank.", "Allow it first.")
        if not self._find_loaded(version):
            self._require_file(version)
        return version

    def load_version(self, model: str, number: int) -> LoadedModel:
        """Load version `number` of `model` without serving it, even if it is revoked or refused.

        Raises:
            NotFoundError: The version is unknown, or has no file at this node.
            IntegrityError: The file does not match the version's digest.
        """
        version = self.get_version(model, number)
        return self._find_loaded(version) or self._load_file(version)

    def update_catalog(self, state: State | None = None) -> None:
        """Copy what is new in `state`, by default the last seen one, to the catalog."""
        state = state or self._session.ledger.state
        member = state.find_member_by_address(self._session.identity.address)
        with self._catalog_lock:
            if member and member.is_active:
                self.vote_counts.update(self.catalog.update(state))
                return
            # A bank that cannot vote ignores the votes, but is told of a revocation.
            for model, served in list(self.by_model.items()):
                key = (model, served.version.number)
                is_revoked = key in state.versions and state.versions[key].revocation_record
                if is_revoked and key not in self.ignored_revocations:
                    self.ignored_revocations.add(key)
                    self.vote_counts[model] += 1

    def sync_if_unknown(self, model: str, number: int) -> None:
        """Wait for the chain only if the catalog does not contain version `number` of `model`."""
        if not self.catalog.contains(model, number):
            with suppress(FedledgerError):
                self.update_catalog(self._session.ledger.sync())

    def read_state(self, model: str) -> ServingState:
        """Return the stored inputs of the serving policy for `model`."""
        champions = self.catalog.get_champions(model)
        champions = champions._replace(former=champions.former[:_MAX_FALLBACK_VERSIONS])
        pin = self._pins.find(model)
        served = loaded.version.number if (loaded := self.by_model.get(model)) else None
        earlier = [number for number in self.history.list_numbers(model) if number != served]
        earlier = earlier[:_MAX_FALLBACK_VERSIONS]
        numbers = filter(None, {pin, served, *champions.list_numbers(), *earlier})
        return ServingState(
            champions=champions,
            revoked=frozenset(
                number for number in numbers if self.get_version(model, number).revocation_record
            ),
            pinned=pin or None,
            refused=frozenset(self._refusals.list_numbers(model)),
            is_stopped=pin == NO_VERSION,
            served=served,
            previously_served=tuple(earlier),
        )

    def save_choices(self, model: str, state: ServingState) -> None:
        """Store the pin, the refusals and the stop in `state`, in the caller's transaction."""
        if state.is_stopped or state.pinned:
            self._pins.save(model, state.pinned or NO_VERSION)
        else:
            self._pins.delete(model)
        stored_refusals = frozenset(self._refusals.list_numbers(model))
        for number in state.refused - stored_refusals:
            self._refusals.add(model, number)
        for number in stored_refusals - state.refused:
            self._refusals.delete(model, number)

    def _find_loaded(self, version: Version) -> LoadedModel | None:
        served = self.by_model.get(version.model)
        return served if served and served.version.number == version.number else None

    def _require_file(self, version: Version) -> None:
        if not self._versions.has_file(version):
            raise NotFoundError(
                f"Version {version.number} of {version.model!r} has no file at this node.",
                "Pull it first.",
            )

    def _load_file(self, version: Version) -> LoadedModel:
        self._require_file(version)  # Otherwise the store would wait for the hub.
        return LoadedModel(version, self._versions.load_model(version))
