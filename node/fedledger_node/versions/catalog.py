"""The node's copy of the ledger's versions and champions, which works without the chain."""

from typing import NamedTuple

from fedledger_node.consortium.proposers import get_proposal_key
from fedledger_node.runtime.ledger_watcher import LedgerCursor
from fedledger_node.storage.version_tables import (
    ChampionHistory,
    ChampionRepository,
    CursorRepository,
    VersionRepository,
    VersionRow,
)
from fedledger_registry.errors import NotFoundError
from fedledger_registry.evidence.archive import encode_records, parse_records
from fedledger_registry.replay.entries import Version
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import VersionVote
from fedledger_registry.statements.signed import Domain


class CatalogEntry(NamedTuple):
    """A version without its pulls and reports, and the key of the statement that proposed it."""

    version: Version
    proposal_key: str


class VersionCatalog:
    """Versions and champion histories in the node's database. One thread at a time updates it."""

    def __init__(
        self,
        versions: VersionRepository,
        champions: ChampionRepository,
        cursor: CursorRepository,
        domain: Domain,
    ) -> None:
        """`domain` is the consortium's EIP-712 domain, which the stored records are parsed with."""
        self._versions = versions
        self._champions = champions
        self._stored_cursor = cursor
        self._domain = domain
        self._cursor = LedgerCursor(*cursor.get())
        self._has_updated = False

    def update(self, state: State) -> set[str]:
        """Store what is new in `state`, and return the models whose champions may have changed."""
        if len(state.records) < max(self._cursor.statement_count + self._has_updated, 1):
            return set()
        statements = (record.statement for record in self._cursor.list_new_records(state))
        votes = [statement for statement in statements if isinstance(statement, VersionVote)]
        models = {vote.model for vote in votes}
        if not self._has_updated:  # Release 0.1.0 stored incomplete champion histories.
            models.update(self.list_voted_models())
        versions = self._cursor.list_new_versions(state)
        versions += [state.get_version(vote.model, vote.version) for vote in votes if vote.version]
        cursor = LedgerCursor.from_state(state)
        if versions or models:
            with self._versions.open_transaction():
                for version in versions:
                    self._versions.save(_build_row(state, version))
                for model in models:
                    self._champions.save(model, _replay_champion_changes(state, model))
                self._stored_cursor.save(cursor.statement_count, cursor.version_count)
        self._cursor = cursor
        self._has_updated = True
        return models

    def get_champions(self, model: str) -> ChampionHistory:
        """Return the current and former champions of `model`."""
        return self._champions.get_history(model)

    def list_voted_models(self) -> list[str]:
        """Return the models on which there has been a vote."""
        return self._champions.list_models()

    def contains(self, model: str, number: int | None = None) -> bool:
        """Return whether `model` has version `number`, or any version if `number` is None."""
        return self._versions.contains(model, number)

    def get_entry(self, model: str, number: int) -> CatalogEntry:
        """Return version `number` of `model`, or raise `NotFoundError`."""
        row = self._versions.find(model, number)
        if row is None:
            raise NotFoundError(f"This node knows no version {number} of {model!r}.")
        published, *revoked = parse_records("the node's versions", row.ledger_records, self._domain)
        version = Version(
            model,
            number,
            digest=row.digest,
            publication_record=published,
            round=row.round_id,
            agreement=row.agreement_id,
            author=row.author_id,
            revocation_record=revoked[0] if revoked else None,
        )
        return CatalogEntry(version, row.proposal_key)


def _replay_champion_changes(state: State, model: str) -> ChampionHistory:
    history = ChampionHistory()
    for change in state.list_champion_changes(model):
        history = history.replace_champion(change.champion, is_demotion=change.action != "promoted")
    return history


def _build_row(state: State, version: Version) -> VersionRow:
    records = [version.publication_record, *filter(None, [version.revocation_record])]
    return VersionRow(
        version.model,
        version.number,
        version.digest,
        version.round,
        version.agreement,
        version.author,
        get_proposal_key(state, version),
        encode_records(records),
    )
