"""Pulling the versions that this bank may read, and keeping tasks and models stored at the hub."""

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.runtime.background import RetryQueue
from fedledger_node.runtime.ledger_watcher import VersionScanner
from fedledger_node.storage.version_tables import PushRepository
from fedledger_node.versions.store import VersionStore
from fedledger_registry.errors import FedledgerError, ForbiddenError, NotFoundError
from fedledger_registry.replay.entries import Version
from fedledger_registry.replay.state import State

_PUSH_STAGGER_SECONDS = 2.0
"""A bank delays its push by this much for each bank before it on the roster."""
_QUEUE_TIME_LIMIT_SECONDS = 1.0
"""The time that each queue gets before the replicator looks for new versions again."""
_HUB_POLL_SECONDS = 5.0
_RESYNC_INTERVAL_SECONDS = 86_400.0
"""The store of a hub can also be emptied while the hub keeps running."""


class HubRestartDetector:
    """Detects that the hub may have lost its artifacts. It is not thread-safe.

    Its requests need no hub session, so an idle node writes nothing to the ledger.
    """

    def __init__(self, session: ConsortiumSession) -> None:
        self._session = session
        self._instance_id: str | None = None
        self._next_poll_time = 0.0
        self._next_resync_time = 0.0

    def should_resync(self) -> bool:
        """Return True once after each start of the hub or of this node, and once a day."""
        now = time.monotonic()
        if now < self._next_poll_time:
            return False
        self._next_poll_time = now + _HUB_POLL_SECONDS
        try:
            instance_id = self._session.hub.get_instance_id()
        except FedledgerError:
            return False
        if instance_id == self._instance_id and now < self._next_resync_time:
            return False
        self._instance_id = instance_id
        self._next_resync_time = now + _RESYNC_INTERVAL_SECONDS
        return True


class ArtifactReplicator:
    """Lets any holder of an artifact supply every reader, so no member depends on one other."""

    def __init__(
        self,
        session: ConsortiumSession,
        agreements: AgreementStore,
        versions: VersionStore,
        pushes: PushRepository,
    ) -> None:
        self._session = session
        self._ledger = session.ledger
        self._agreements = agreements
        self._versions = versions
        self._pushes = pushes
        self._scanner = VersionScanner()
        self._restart_detector = HubRestartDetector(session)
        self._last_hub_and_members: object = None
        self._pull_queue = RetryQueue("The pull of", self._pull_version)
        self._model_queue = RetryQueue("The push of", self._replicate_model)
        self._task_queue = RetryQueue("The push of the task of agreement", self._replicate_task)

    def on_ledger_update(self, state: State) -> None:
        """Queue the pulls and pushes that `state` requires, and run those that are due."""
        if not state.records:
            return
        hub_and_members = (state.hub, state.members)
        if self._restart_detector.should_resync() or hub_and_members != self._last_hub_and_members:
            self._last_hub_and_members = hub_and_members
            self._scanner.restart()
            for agreement_id in state.agreements:
                self._task_queue.add(agreement_id)
        due_versions = self._scanner.take_due_versions(state)
        self._schedule(state, [version for version in due_versions if version.round])
        for queue in (self._task_queue, self._pull_queue, self._model_queue):
            queue.process_due(_QUEUE_TIME_LIMIT_SECONDS)

    def push(self, version: Version) -> bool:
        """Store `version` at the hub now. Return False if this bank may not distribute it."""
        state = self._ledger.sync()
        reader_ids = self._get_model_readers(state, state.list_versions_by_digest(version.digest))
        if reader_ids:
            self._upload(state, version.digest, self._versions.read_file(version), reader_ids)
        return bool(reader_ids)

    def _schedule(self, state: State, versions: list[Version]) -> None:
        member = self._session.member if versions else None
        for version in versions:
            if (
                member
                and not version.revocation_record
                and member.id in _get_readers(state, version)
            ):
                roster = _get_roster(state, version)
                position = roster.index(member.id) if member.id in roster else len(roster)
                is_champion = version.champion_status == "champion"
                priority = math.inf if is_champion else version.publication_record.time
                self._pull_queue.add((version.model, version.number), priority=priority)
                delay = position * _PUSH_STAGGER_SECONDS
                self._model_queue.add(version.digest, delay=delay, priority=priority)

    def _pull_version(self, key: tuple[str, int]) -> None:
        state = self._ledger.state
        member_id = self._session.member_id
        version = state.versions[key]
        if version.revocation_record or member_id not in _get_readers(state, version):
            return
        if member_id not in _get_holders(state, version) or not self._versions.has_file(version):
            self._versions.pull(version, must_acknowledge=True)

    def _replicate_model(self, digest: str) -> None:
        state = self._ledger.state
        member_id = self._session.member_id
        versions = state.list_versions_by_digest(digest)
        requires_own_copy = any(
            _get_roster(state, version)[0] == member_id
            or version.publication_record.time <= state.membership_changed_at
            or _get_readers(state, version) - _get_holders(state, version)
            for version in versions
        )
        if self._versions.has_file(versions[0]):
            self._upload_if_missing(
                digest,
                lambda: self._versions.read_file(versions[0]),
                self._get_model_readers(state, versions),
                requires_own_copy=requires_own_copy,
            )

    def _replicate_task(self, agreement_id: int) -> None:
        state = self._ledger.state
        agreement = state.get_agreement(agreement_id)
        member = self._session.member
        if member and (member.id == agreement.proposer or member.id in agreement.signatures):
            digest = state.policy(agreement_id).task
            if content := self._agreements.find_stored_task(digest):
                self._upload_if_missing(
                    digest,
                    lambda: content,
                    self._agreements.get_task_readers(digest),
                    requires_own_copy=agreement.proposal_record.time <= state.membership_changed_at,
                )

    def _get_model_readers(self, state: State, versions: list[Version]) -> set[int]:
        """Return the members who may read the file of `versions`, which share one digest.

        A member could publish another version's digest under its own agreement, in order to be
        sent the file. So if the versions have several agreements, only those under which this bank
        trained the model count.
        """
        member_id = self._session.member_id
        has_one_agreement = len({version.agreement for version in versions}) <= 1
        return {
            reader_id
            for version in versions
            if not version.revocation_record
            if member_id in _get_roster(state, version)
            or (member_id in version.pulls and has_one_agreement)
            for reader_id in _get_readers(state, version)
        }

    def _upload_if_missing(
        self,
        digest: str,
        read_content: Callable[[], bytes],
        reader_ids: Collection[int],
        *,
        requires_own_copy: bool,
    ) -> None:
        """Upload the artifact if the hub has no copy.

        With `requires_own_copy`, only a copy from this bank for the readers' current keys counts.
        """
        state = self._ledger.state
        if not (reader_ids and self._session.member_id in state.active_member_ids):
            return
        was_pushed = _build_audience(state, reader_ids) <= self._pushes.get_audience(digest)
        if was_pushed or not requires_own_copy:
            with suppress(ForbiddenError, NotFoundError):
                senders = self._session.hub.list_senders(digest)
                if not requires_own_copy or state.members[self._session.member_id].name in senders:
                    return
        self._upload(state, digest, read_content(), reader_ids)

    def _upload(
        self, state: State, digest: str, content: bytes, reader_ids: Collection[int]
    ) -> None:
        self._session.hub.push(content, reader_ids)
        self._pushes.save(digest, _build_audience(state, reader_ids))


def _get_roster(state: State, version: Version) -> tuple[int, ...]:
    return tuple(state.get_round(version.round or 0).roster)


def _get_readers(state: State, version: Version) -> frozenset[int]:
    return state.pullers(version.agreement or 0)


def _get_holders(state: State, version: Version) -> set[int]:
    return {*_get_roster(state, version), *version.pulls}


def _build_audience(state: State, reader_ids: Collection[int]) -> set[str]:
    """Identify the hub and the readers' keys. A change of any of them requires a new push."""
    keys = (f"{reader_id} {state.members[reader_id].exchange_key}" for reader_id in reader_ids)
    return {f"{state.hub.address} {state.hub.url}", *keys}
