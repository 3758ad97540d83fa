"""The paths of the embedded chain's files, and the gateway's bearer token."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from fedledger_registry.errors import InvalidInputError
from fedledger_registry.storage.files import write_atomically

JOURNAL_FILE = "journal"
SNAPSHOT_FILE = "snapshot.sqlite"
TOKEN_FILE = "token"


@dataclass(frozen=True)
class ChainDirectory:
    """The files of the embedded chain whose data directory is `root`."""

    root: Path

    @property
    def journal_path(self) -> Path:
        """The journal, from which the snapshot can be rebuilt."""
        return self.root / JOURNAL_FILE

    @property
    def snapshot_path(self) -> Path:
        """The snapshot database."""
        return self.root / SNAPSHOT_FILE

    @property
    def token_path(self) -> Path:
        """The file that holds the gateway's bearer token."""
        return self.root / TOKEN_FILE

    def create(self) -> None:
        """Create the directory, accessible only to its owner, unless it exists."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def read_token(self) -> str:
        """Return the gateway's bearer token, or raise `InvalidInputError` if its file is empty."""
        if not (token := self.token_path.read_text().strip()):
            raise InvalidInputError(
                f"{self.token_path} is empty.", "Delete it, and the chain generates a new token."
            )
        return token

    def ensure_token(self) -> str:
        """Return the gateway's bearer token, generating it first if its file does not exist."""
        if not self.token_path.exists():
            write_atomically(self.token_path, secrets.token_urlsafe(32).encode() + b"\n")
        return self.read_token()


def get_anvil_cache_path(version: str) -> Path:
    """Return the path at which the downloaded Anvil executable of `version` is cached."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache_directory / "fedledger" / f"anvil-{version}"
