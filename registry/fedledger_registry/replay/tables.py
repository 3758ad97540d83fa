"""The state's unbounded collections, whose older entries can be read lazily from a checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, overload


class StoredEntries(Protocol):
    """A read-only view of a collection as it was when the checkpoint was saved."""

    size: int

    def get(self, key: Any) -> Any:
        """Return the entry for `key`, or `None`. The keys of a list are its indices."""

    def get_key_at(self, index: int) -> Any:
        """Return the key at `index` in insertion order."""


class CheckpointedMap[K, V](Mapping[K, V]):
    """An insertion-ordered mapping without deletion. Iteration reads every stored entry."""

    def __init__(self, stored: StoredEntries | None = None) -> None:
        """Create a mapping that is empty, or that starts with the entries in `stored`."""
        self._stored = stored
        self._stored_count = stored.size if stored else 0
        self.changed: dict[K, V] = {}
        """The entries that were added or replaced since the checkpoint."""
        self.added: list[K] = []
        """The keys that were added since the checkpoint."""

    def __getitem__(self, key: K) -> V:
        value = self.changed.get(key)
        if value is None and self._stored:
            value = self._stored.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: K, value: V) -> None:
        if key not in self:
            self.added.append(key)
        self.changed[key] = value

    def __len__(self) -> int:
        return self._stored_count + len(self.added)

    def __iter__(self) -> Iterator[K]:
        return map(self._get_key_at, range(len(self)))

    def get_value_at(self, index: int) -> V:
        """Return the value at `index` in insertion order."""
        return self[self._get_key_at(index)]

    def iter_newest_first(self) -> Iterator[V]:
        """Iterate over the values in reverse insertion order."""
        return map(self.get_value_at, reversed(range(len(self))))

    def copy(self) -> Self:
        """Return a shallow copy that shares the stored entries."""
        clone = type(self)(self._stored)
        clone.changed = self.changed.copy()
        clone.added = self.added.copy()
        return clone

    def _get_key_at(self, index: int) -> K:
        if self._stored and index < self._stored_count:
            key: K = self._stored.get_key_at(index)
            return key
        return self.added[index - self._stored_count]


class CheckpointedList[V](Sequence[V]):
    """An append-only list."""

    def __init__(self, stored: StoredEntries | None = None) -> None:
        """Create a list that is empty, or that starts with the entries in `stored`."""
        self._stored = stored
        self._stored_count = stored.size if stored else 0
        self.added: list[V] = []
        """The entries that were appended since the checkpoint."""

    @overload
    def __getitem__(self, index: int) -> V: ...

    @overload
    def __getitem__(self, index: slice) -> list[V]: ...

    def __getitem__(self, index: int | slice) -> V | list[V]:
        selection = range(len(self))[index]
        if isinstance(selection, int):
            return self._get_value_at(selection)
        return list(map(self._get_value_at, selection))

    def __len__(self) -> int:
        return self._stored_count + len(self.added)

    def __iter__(self) -> Iterator[V]:
        return map(self._get_value_at, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckpointedList | list) and list(self) == list(other)

    def append(self, value: V) -> None:
        """Add `value` at the end."""
        self.added.append(value)

    def copy(self) -> Self:
        """Return a shallow copy that shares the stored entries."""
        clone = type(self)(self._stored)
        clone.added = self.added.copy()
        return clone

    def _get_value_at(self, index: int) -> V:
        if self._stored and index < self._stored_count:
            value: V = self._stored.get(index)
            return value
        return self.added[index - self._stored_count]
