"""The model files of versions, verified against their digests on the ledger."""

from contextlib import ExitStack

from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.model.file import Model
from fedledger_node.storage.files import ModelFileStore
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import FedledgerError, ForbiddenError, IntegrityError
from fedledger_registry.replay.entries import Version
from fedledger_registry.statements.kinds import Acknowledge


class VersionStore:
    """Stores and reads model files, and pulls missing ones from the hub.

    Attributes:
        change_count: Increases whenever a file is stored.
    """

    def __init__(self, session: ConsortiumSession, files: ModelFileStore) -> None:
        self._session = session
        self._files = files
        self.change_count = 0

    def save_file(self, content: bytes) -> str:
        """Store the model file `content`, and return its digest."""
        digest = self._files.write(content)
        self.change_count += 1
        return digest

    def stage_file(self, content: bytes, rollback: ExitStack) -> None:
        """Store the model file `content`. Closing `rollback` deletes it, if it is new."""
        is_new = not self._files.contains(compute_sha256(content))
        digest = self.save_file(content)
        if is_new:
            rollback.callback(self._files.delete, digest)

    def has_file(self, version: Version) -> bool:
        """Return whether this node stores the file of `version`."""
        return self._files.contains(version.digest)

    def read_file(self, version: Version) -> bytes:
        """Return the file of `version`, after pulling it if the node does not store it.

        Raises:
            IntegrityError: The stored file does not match the version's digest.
            ForbiddenError: The file is missing, and the bank may not pull it.
        """
        if not self.has_file(version):
            self.pull(version)
        content = self._files.read(version.digest)
        if compute_sha256(content) != version.digest:
            raise IntegrityError(
                f"This node's file of version {version.number} of {version.model!r} does not "
                "match the digest on the ledger.",
                "Pull it again.",
            )
        return content

    def load_model(self, version: Version) -> Model:
        """Return the parsed model of `version`. It raises the same errors as `read_file`."""
        return Model.from_bytes(self.read_file(version))

    def pull(self, version: Version, *, must_acknowledge: bool = False) -> None:
        """Download a global `version`, validate and store it, and acknowledge it on the ledger.

        Args:
            version: The version to download.
            must_acknowledge: Whether a failed acknowledgement raises, although the file is stored.
                The replicator sets it, and retries until the ledger has the acknowledgement.

        Raises:
            ForbiddenError: No agreement lets this bank pull the version.
            NotFoundError: The hub has no copy for this bank.
        """
        state = self._session.ledger.sync()
        member_id = self._session.member_id
        if version.agreement is None or member_id not in state.pullers(version.agreement):
            raise ForbiddenError(
                f"No agreement lets this member pull version {version.number} of {version.model!r}."
            )
        content = self._session.hub.pull(version.digest)
        Model.from_bytes(content)  # Raises for an invalid file.
        self.save_file(content)
        current = state.get_version(version.model, version.number)
        if member_id not in current.pulls and not current.revocation_record:
            try:
                self._session.submit(Acknowledge(version.model, version.number, version.digest))
            except FedledgerError:
                if must_acknowledge:
                    raise
