"""SQLite databases that are caches: their content can be rebuilt from another source."""

import json
import logging
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedledger_registry.errors import InvalidInputError, NewerFormatError
from fedledger_registry.storage.database import Migration, open_database

CORRUPTION_ERRORS = (sqlite3.DatabaseError, zlib.error, LookupError, TypeError, ValueError)
"""The exceptions that reading a corrupt cache can raise."""

_log = logging.getLogger(__name__)


def open_cache_database(path: Path, migrations: Sequence[Migration]) -> sqlite3.Connection:
    """Open the cache at `path` with `migrations`, replacing it with an empty one if it is corrupt.

    Raises:
        NewerFormatError: A later release wrote the cache. It is left unchanged.
        InvalidInputError: The file cannot be read because of an I/O error or a lock.
    """
    try:
        return open_database(path, migrations, durable=False)
    except NewerFormatError as error:
        error.remedy = "Upgrade Fedledger, or delete the file: it is then built again."
        error.args = (f"{error.cause} {error.remedy}",)
        raise
    except InvalidInputError as error:
        if isinstance(error.__cause__, sqlite3.OperationalError):
            raise
    except sqlite3.OperationalError:
        raise  # The disk failed, and the file may be intact.
    except sqlite3.DatabaseError:
        pass
    discard_cache(path)
    return open_database(path, migrations, durable=False)


def discard_cache(path: Path, reason: str = "is damaged") -> None:
    """Delete the cache at `path` with its write-ahead log, and log the `reason`."""
    _log.warning("%s %s, and is built again.", path, reason)
    for suffix in ("-wal", "-shm", ""):
        path.with_name(path.name + suffix).unlink(missing_ok=True)


def pack(document: object) -> bytes:
    """Return `document` as compressed JSON. zlib's checksum detects corruption; SQLite does not."""
    return zlib.compress(json.dumps(document, separators=(",", ":")).encode(), 1)


def unpack(content: bytes, object_hook: Callable[[dict[str, Any]], object] | None = None) -> Any:
    """Parse `content` from `pack`, converting each JSON object with `object_hook`."""
    return json.loads(zlib.decompress(content), object_hook=object_hook)
