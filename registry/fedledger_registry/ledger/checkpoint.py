"""Saving the replayed state, so that a start verifies only the new statements.

The entries of the large tables are read on demand. Each is stored with the statement count from
which it applies, so a state that was returned earlier stays valid while later ones are saved.
"""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedledger_registry.errors import IntegrityError, UnavailableError
from fedledger_registry.ledger.consortium import Genesis
from fedledger_registry.replay import entries
from fedledger_registry.replay.state import State
from fedledger_registry.replay.tables import CheckpointedList, CheckpointedMap
from fedledger_registry.statements.kinds import KINDS
from fedledger_registry.statements.signed import (
    Domain,
    LedgerRecord,
    SignedStatement,
    UnsignedStatement,
)
from fedledger_registry.storage.cache_database import CORRUPTION_ERRORS, discard_cache, pack, unpack
from fedledger_registry.storage.database import DatabaseAccessError
from fedledger_registry.storage.files import DiskFullError
from fedledger_registry.storage.ledger_files import CheckpointDatabase

_CACHE_SIZE = 4096

_TYPE_TAGS: dict[type, str] = {
    bytes: "bytes",
    tuple: "tuple",
    frozenset: "frozenset",
    dict: "dict",
    Domain: "Domain",
    UnsignedStatement: "Envelope",
    SignedStatement: "Signed",
    LedgerRecord: "Record",
    entries.Member: "Member",
    entries.MemberStatus: "Standing",
    entries.RegisteredHub: "Hub",
    entries.Agreement: "Agreement",
    entries.AgreementStatus: "AgreementStatus",
    entries.Round: "Round",
    entries.RoundStatus: "RoundStatus",
    entries.RoundAbort: "Abort",
    entries.Version: "Version",
    entries.ChampionChange: "Decision",
    entries.RegisteredModel: "Profile",
    **{kind: kind.type_name for kind in KINDS},
}
"""The stored name of each type. A dataclass's fields are stored by position, without names."""

_log = logging.getLogger(__name__)

type _LargeTable = CheckpointedMap[Any, Any] | CheckpointedList[Any]


class Checkpoint:
    """A saved state, which is trusted like the rest of its owner's directory. It is thread-safe."""

    def __init__(self, path: Path, genesis: Genesis) -> None:
        """Open or create the checkpoint at `path` for the ledger that starts from `genesis`."""
        self._path = path
        self._genesis = genesis
        domain = genesis.domain
        self._decoders: dict[str, Callable[..., object]] = {
            **{tag: type_ for type_, tag in _TYPE_TAGS.items()},
            "Domain": lambda: domain,
            "bytes": bytes.fromhex,
            "tuple": lambda *items: items,
            "frozenset": lambda *items: frozenset(items),
            "dict": lambda *items: dict(items),
        }
        self.database = CheckpointDatabase(path)
        self.read_cached = lru_cache(_CACHE_SIZE)(self._read)

    def load(self) -> tuple[State, int] | None:
        """Return the saved state and the block up to which it is complete, if there is one.

        A checkpoint is emptied if it is corrupt, belongs to another ledger, or was saved by a
        release whose `State` has other attribute names.
        """
        state = State(self._genesis)
        try:
            summary = self.database.read_summary()
            if summary is None:
                return None
            genesis_head, block, table_sizes, attributes = unpack(summary, self._decode_object)
            if genesis_head != state.head:
                reason = "belongs to another ledger"
            elif table_sizes.keys() | attributes.keys() != vars(state).keys():
                reason = "was saved by another release"
            else:
                vars(state).update(attributes)
                return self._attach_tables(state, table_sizes, table_sizes["records"]), block
        except (DatabaseAccessError, *CORRUPTION_ERRORS):
            reason = "is damaged"
        self.database.reset(reason)
        return None

    def save(self, state: State, block: int) -> State:
        """Save `state`, which has every statement up to `block`.

        Returns:
            An equal state that reads its large tables from here, or `state` if the write fails.
        """
        statement_count = len(state.records)
        tables = _get_large_tables(state)
        table_sizes = {name: len(table) for name, table in tables.items()}
        attributes = {name: value for name, value in vars(state).items() if name not in tables}
        genesis_head = State(self._genesis).head
        summary = pack([genesis_head, block, _encode(table_sizes), _encode(attributes)])
        entry_rows = (
            (name, _encode_key(key), statement_count, pack(_encode(entry)))
            for name, table in tables.items()
            for key, entry in _iter_unsaved_entries(table)
        )
        key_rows = (
            (name, index, pack(_encode(key)))
            for name, table in tables.items()
            if isinstance(table, CheckpointedMap)
            for index, key in _enumerate_added(table)
        )
        try:
            self.database.write(summary, entry_rows, key_rows)
        except (DatabaseAccessError, DiskFullError) as error:
            _log.warning("%s cannot be written, so the next start is slower: %s", self._path, error)
            return state
        return self._attach_tables(state.copy(), table_sizes, statement_count)

    def discard_corrupt(self) -> IntegrityError:
        """Delete the corrupt checkpoint, and return the error for the caller to raise."""
        discard_cache(self._path)
        return IntegrityError(
            f"{self._path} is damaged.", "Restart the service, which rebuilds it from the chain."
        )

    def close(self) -> None:
        """Close the database. States that read from it become unusable."""
        self.database.close()

    def _attach_tables(self, state: State, sizes: Mapping[str, int], statement_count: int) -> State:
        for name, table in _get_large_tables(state).items():
            saved = _SavedTable(
                self, name, statement_count, sizes[name], isinstance(table, CheckpointedList)
            )
            setattr(state, name, type(table)(saved))
        return state

    def _read(self, read_value: Callable[..., bytes | None], *arguments: object) -> Any:
        try:
            content = read_value(*arguments)
            return None if content is None else unpack(content, self._decode_object)
        except DatabaseAccessError as error:
            raise UnavailableError(f"{self._path} cannot be read: {error}") from None
        except CORRUPTION_ERRORS:
            raise self.discard_corrupt() from None

    def _decode_object(self, document: dict[str, Any]) -> object:
        ((tag, arguments),) = document.items()
        return self._decoders[tag](*arguments)


@dataclass
class _SavedTable:
    """One of the state's large tables, as it was saved after `statement_count` statements."""

    checkpoint: Checkpoint
    name: str
    statement_count: int
    size: int
    is_sequence: bool

    def get(self, key: object) -> Any:
        read_entry = self.checkpoint.database.read_entry
        entry = self.checkpoint.read_cached(
            read_entry, self.name, _encode_key(key), self.statement_count
        )
        if entry is None and self.is_sequence:
            raise self.checkpoint.discard_corrupt()
        return entry

    def get_key_at(self, index: int) -> Any:
        key = self.checkpoint.read_cached(self.checkpoint.database.read_key, self.name, index)
        if key is None:
            raise self.checkpoint.discard_corrupt()
        return key


def _get_large_tables(state: State) -> dict[str, _LargeTable]:
    return {
        name: value
        for name, value in vars(state).items()
        if isinstance(value, CheckpointedMap | CheckpointedList)
    }


def _iter_unsaved_entries(table: _LargeTable) -> Iterator[tuple[Any, Any]]:
    return (
        iter(table.changed.items())
        if isinstance(table, CheckpointedMap)
        else _enumerate_added(table)
    )


def _enumerate_added(table: _LargeTable) -> Iterator[tuple[int, Any]]:
    return enumerate(table.added, len(table) - len(table.added))


@lru_cache(_CACHE_SIZE, typed=True)
def _encode_key(key: object) -> str:
    return json.dumps(_encode(key))


def _encode(value: Any) -> object:
    """Return `value` as JSON in which each object maps a type tag to its decoder's arguments."""
    value_type = type(value)
    arguments: list[object]
    if value is None or value_type in (str, int, bool):
        return value
    if value_type is Domain:
        arguments = []
    elif value_type is bytes:
        arguments = [value.hex()]
    elif isinstance(value, Enum):
        arguments = [value.value]
    elif value_type is dict:
        arguments = [[_encode(key), _encode(item)] for key, item in value.items()]
    elif value_type in (tuple, frozenset):
        arguments = [_encode(item) for item in value]
    else:
        arguments = [_encode(getattr(value, field.name)) for field in fields(value)]
    return {_TYPE_TAGS[value_type]: arguments}
