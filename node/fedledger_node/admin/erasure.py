"""Deleting customers' data from the directory of a stopped node."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import polars as pl

from fedledger_node.access.audit import OPERATOR, AuditLog
from fedledger_node.consortium.keyring import Keyring
from fedledger_node.data import cells
from fedledger_node.serving.pseudonymizer import Pseudonymizer, derive_event_id
from fedledger_node.storage.backup_files import delete_database_copy
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.files import delete_snapshots
from fedledger_node.storage.node_database import NodeDatabase
from fedledger_node.storage.scoring_store import load_scoring_key
from fedledger_node.storage.scoring_tables import erase_cards
from fedledger_node.storage.snapshots import SnapshotStore
from fedledger_node.storage.training_tables import DatasetRepository
from fedledger_registry.errors import InvalidInputError, NotFoundError
from fedledger_registry.http.settings import ClientConfig
from fedledger_registry.hub.client import HubClient
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Consortium


class DataEraser:
    """Erasure operations, each of which is idempotent and returns a sentence for the operator.

    The sentence is also recorded in the audit log, and never contains a card number.
    """

    def __init__(self, directory: NodeDirectory, audit: AuditLog) -> None:
        self._directory = directory
        self._audit = audit

    def erase_snapshots(self, datasets: Sequence[str], *, include_old: bool) -> str:
        """Delete `datasets` and, with `include_old`, every snapshot but each data set's newest.

        Raises:
            NotFoundError: One of `datasets` does not exist. Nothing is deleted.
        """
        consortium = Consortium.load(self._directory.consortium_file)
        store = SnapshotStore(self._directory.snapshots)
        with closing(NodeDatabase(self._directory, consortium.id)) as database:
            repository = DatasetRepository(database)
            rows = repository.list_rows()
            newest_rows = {row.name: row for row in rows}
            for name in set(datasets).difference(newest_rows):
                raise NotFoundError(f"This node has no data set {name!r}.", "Nothing was erased.")
            candidates = newest_rows.values() if include_old else rows
            retained = {row for row in candidates if row.name not in datasets}
            retained_digests = _add_ancestors(store, (row.snapshot_digest for row in retained))
            repository.delete(row.serial for row in rows if row not in retained)
        report = f"Erased snapshots: {delete_snapshots(self._directory, retained_digests)}."
        if any(row.snapshot_digest in retained_digests for row in rows if row.name in datasets):
            report += " Some rows stay, since another data set holds the same files."
        return self._record("erase snapshots", report)

    def erase_cards(self, file: Path) -> str:
        """Delete the decisions, labels and scored events of the cards in `file`, one on each line.

        Raises:
            InvalidInputError: `file` is empty or is not UTF-8 text.
        """
        cards_by_line = _read_cards(file)
        if not self._directory.scoring.is_dir():
            return self._record("erase cards", "This node has scored nothing.")
        pseudonymizer = Pseudonymizer(load_scoring_key(self._directory))
        # A task can read the card column as an identifier or as a category.
        column = pl.Series("card", list(cards_by_line.values()), pl.String)
        as_identifiers = cells.parse_identifiers(column, cells.TableSource(file.name))
        pseudonym_sets = [
            {pseudonymizer.hash_values(value) for value in values if value}
            for values in zip(as_identifiers, cells.parse_categories(column), strict=True)
        ]
        result = erase_cards(self._directory, set().union(*pseudonym_sets), derive_event_id)
        report = (
            f"Erased decisions: {result.decision_count}, "
            f"and events of history: {result.event_count}."
        )
        unmatched_lines = [
            str(line_number)
            for line_number, pseudonyms in zip(cards_by_line, pseudonym_sets, strict=True)
            if result.matched_pseudonyms.isdisjoint(pseudonyms)
        ]
        if unmatched_lines:
            report += f" Lines that matched no card: {', '.join(unmatched_lines)}."
        return self._record("erase cards", report)

    def erase_hub_copies(
        self, digests: Sequence[str], password: str, client_config: ClientConfig
    ) -> str:
        """Delete this member's copies of the artifacts with `digests` at the hub.

        Args:
            digests: The artifacts' digests.
            password: The keystore's password.
            client_config: The TLS and proxy settings for the chain and the hub.

        Raises:
            InvalidInputError: `password` does not open the keystore.
            UnavailableError: The chain or the hub is unreachable.
        """
        consortium = Consortium.load(self._directory.consortium_file)
        keyring = Keyring(self._directory, password)
        with Ledger(consortium, client_config, witness=self._directory.last_head_file) as ledger:
            state = ledger.sync()
            url = state.hub.url or consortium.hub_url
            with HubClient(url, ledger, keyring.get_identity(state), client_config) as hub:
                for digest in digests:
                    hub.delete(digest)
        report = f"The hub holds no copy from this member of {', '.join(digests)}."
        return self._record("erase hub copies", report)

    def _record(self, action: str, report: str) -> str:
        self._audit.record(action, person=OPERATOR, detail=report)
        return report


@contextmanager
def open_eraser(data_directory: Path) -> Iterator[DataEraser]:
    """Lock `data_directory`, and yield its eraser.

    Raises:
        NotFoundError: `data_directory` is not a node's directory.
        ConflictError: The node or another maintenance command is running.
    """
    directory = NodeDirectory(data_directory)
    directory.require_initialized()
    with directory.lock(), directory.lock_for_maintenance(), closing(AuditLog(directory)) as audit:
        delete_database_copy(directory)
        yield DataEraser(directory, audit)


def _read_cards(file: Path) -> dict[int, str]:
    """Return the non-empty lines of `file` by line number."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InvalidInputError(f"{file} is not UTF-8 text.", "Save it as UTF-8.") from None
    cards = {number: card for number, line in enumerate(lines, 1) if (card := line.strip(' \t"'))}
    if not cards:
        raise InvalidInputError(f"{file} lists no card.")
    return cards


def _add_ancestors(store: SnapshotStore, digests: Iterable[str | None]) -> set[str]:
    result = set()
    for digest in digests:
        while digest and digest not in result:
            result.add(digest)
            digest = store.get(digest).parent
    return result
