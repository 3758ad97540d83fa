"""Repositories for model versions, and for the bank's choice of the version to serve."""

import json
import time
from collections.abc import Collection
from typing import NamedTuple

from fedledger_node.schemas.local import TrialInfo
from fedledger_node.schemas.serving import ServingChange
from fedledger_node.storage.node_database import Repository
from fedledger_node.storage.training_tables import TrainingData

NO_VERSION = 0
"""Stands for "no version" in a stored version number."""


class VersionRow(NamedTuple):
    """The node's copy of one version on the ledger."""

    model: str
    number: int
    digest: str
    round_id: int | None
    agreement_id: int | None
    author_id: int | None
    proposal_key: str
    ledger_records: bytes
    """The record that published the version and any that revoked it, in the evidence format."""


class VersionRepository(Repository):
    """The table `versions`: a copy of the ledger's versions."""

    def save(self, row: VersionRow) -> None:
        """Insert or replace `row`."""
        self._database.execute("REPLACE INTO versions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row)

    def find(self, model: str, number: int) -> VersionRow | None:
        """Return version `number` of `model`, or None."""
        sql = "SELECT * FROM versions WHERE model = ? AND number = ?"
        rows = self._database.execute(sql, model, number)
        return VersionRow(*rows[0]) if rows else None

    def contains(self, model: str, number: int | None = None) -> bool:
        """Return whether `model` has version `number`, or any version if `number` is None."""
        sql = "SELECT 1 FROM versions WHERE model = ?1 AND (?2 IS NULL OR number = ?2) LIMIT 1"
        return bool(self._database.execute(sql, model, number))


class ChampionHistory(NamedTuple):
    """The outcome of the votes on one model's champion. Versions are given by number."""

    champion: int | None = None
    former: tuple[int, ...] = ()
    """The former champions that were superseded by a promotion, the most recent first."""
    voted_out: frozenset[int] = frozenset()
    """The former champions that were rolled back or revoked."""

    def list_numbers(self) -> list[int]:
        """Return the champion, if there is one, followed by `former`."""
        return [self.champion, *self.former] if self.champion else list(self.former)

    def replace_champion(self, champion: int | None, *, is_demotion: bool) -> ChampionHistory:
        """Return the history after a change to `champion`. A demotion votes the present one out."""
        former = list(self.former) if is_demotion else self.list_numbers()
        voted_out = self.voted_out
        if is_demotion and self.champion:
            voted_out |= {self.champion}
        if champion in former:
            former.remove(champion)
        return ChampionHistory(champion, tuple(former), voted_out - {champion})


class ChampionRepository(Repository):
    """The table `champions`. Its `succession` ends with the champion, or with `NO_VERSION`."""

    def save(self, model: str, history: ChampionHistory) -> None:
        """Replace the champion `history` of `model`."""
        succession = [*reversed(history.former), history.champion or NO_VERSION]
        contents = json.dumps(succession), json.dumps(sorted(history.voted_out))
        self._database.execute("REPLACE INTO champions VALUES (?, ?, ?)", model, *contents)

    def get_history(self, model: str) -> ChampionHistory:
        """Return the champion history of `model`, which is empty if it has had no vote."""
        sql = "SELECT succession, voted_out FROM champions WHERE model = ?"
        if not (rows := self._database.execute(sql, model)):
            return ChampionHistory()
        succession, voted_out = map(json.loads, rows[0])
        champion, *former = reversed(succession or [NO_VERSION])
        return ChampionHistory(champion or None, tuple(former), frozenset(voted_out))

    def list_models(self) -> list[str]:
        """Return the models on which there has been a vote."""
        return self._database.fetch_column("SELECT model FROM champions")


class CursorRepository(Repository):
    """The table `bookmark`: how much of the ledger `versions` and `champions` reflect."""

    def save(self, statement_count: int, version_count: int) -> None:
        """Replace the counts of the statements and versions that have been read."""
        sql = "REPLACE INTO bookmark VALUES (1, ?, ?)"
        self._database.execute(sql, statement_count, version_count)

    def get(self) -> tuple[int, int]:
        """Return the statement count and the version count, which start at zero."""
        rows = self._database.execute("SELECT statements, versions FROM bookmark")
        return tuple(rows[0]) if rows else (0, 0)


class PushRepository(Repository):
    """The table `pushes`: the hub and the recipients of this bank's last push of each artifact."""

    def save(self, digest: str, audience: Collection[str]) -> None:
        """Replace the `audience` of the artifact with `digest`."""
        sql = "REPLACE INTO pushes VALUES (?, ?)"
        self._database.execute(sql, digest, json.dumps(sorted(audience)))

    def get_audience(self, digest: str) -> set[str]:
        """Return the audience of the artifact, which is empty if the bank has not pushed it."""
        sql = "SELECT audience FROM pushes WHERE digest = ?"
        return set(json.loads(self._database.fetch_value(sql, digest) or "[]"))


class LocalPlanRepository(Repository):
    """The table `local_plans`: the plan and the data of each version that the bank trained."""

    def save(self, model: str, digest: str, plan: str, data: TrainingData) -> None:
        """Store the JSON `plan` and the `data` that produced the model file with `digest`."""
        sql = "REPLACE INTO local_plans VALUES (?, ?, ?, ?, ?)"
        self._database.execute(sql, model, digest, plan, *data)

    def find_plan(self, model: str, digest: str) -> str | None:
        """Return the JSON plan of the model file with `digest`, or None."""
        sql = "SELECT plan FROM local_plans WHERE model = ? AND digest = ?"
        plan: str | None = self._database.fetch_value(sql, model, digest)
        return plan

    def delete(self, model: str, digest: str) -> None:
        """Delete the plan of the model file with `digest`."""
        sql = "DELETE FROM local_plans WHERE model = ? AND digest = ?"
        self._database.execute(sql, model, digest)

    def get_digests(self, model: str) -> set[str]:
        """Return the digests of the files that the bank trained for `model`."""
        sql = "SELECT digest FROM local_plans WHERE model = ?"
        return set(self._database.fetch_column(sql, model))

    def find_training_data(self, model: str, digest: str) -> TrainingData | None:
        """Return the data of the model file with `digest`, or None."""
        sql = "SELECT snapshot, hold_back FROM local_plans WHERE model = ? AND digest = ?"
        rows = self._database.execute(sql, model, digest)
        return TrainingData(*rows[0]) if rows else None


class TrialRepository(Repository):
    """The table `trials`: the results of trying other members' hyperparameters."""

    def save(self, model: str, number: int, trial: TrialInfo) -> None:
        """Insert or replace the `trial` of version `number` of `model`."""
        sql = "REPLACE INTO trials VALUES (?, ?, ?)"
        self._database.execute(sql, model, number, trial.model_dump_json())

    def find(self, model: str, number: int) -> TrialInfo | None:
        """Return the trial of version `number` of `model`, or None."""
        sql = "SELECT result FROM trials WHERE model = ? AND number = ?"
        return self._find_document(TrialInfo, sql, model, number)

    def list_numbers(self, model: str) -> list[int]:
        """Return the numbers of the versions of `model` that have a trial."""
        return self._database.fetch_column("SELECT number FROM trials WHERE model = ?", model)


class PinRepository(Repository):
    """The table `pins`: the version of each model that the bank serves instead of the champion."""

    def save(self, model: str, number: int) -> None:
        """Pin `model` to version `number`. `NO_VERSION` stops serving it."""
        self._database.execute("REPLACE INTO pins VALUES (?, ?)", model, number)

    def delete(self, model: str) -> None:
        """Remove the pin of `model`, if it has one."""
        self._database.execute("DELETE FROM pins WHERE model = ?", model)

    def find(self, model: str) -> int | None:
        """Return the number of the pinned version of `model`, or None."""
        sql = "SELECT number FROM pins WHERE model = ?"
        number: int | None = self._database.fetch_value(sql, model)
        return number

    def list_models(self) -> list[str]:
        """Return the models that have a pin."""
        return self._database.fetch_column("SELECT model FROM pins")


class RefusalRepository(Repository):
    """The table `refusals`: the versions that `serving refuse` has blocked at this bank."""

    def add(self, model: str, number: int) -> None:
        """Block version `number` of `model`."""
        self._database.execute("REPLACE INTO refusals VALUES (?, ?)", model, number)

    def delete(self, model: str, number: int) -> None:
        """Unblock version `number` of `model`."""
        self._database.execute("DELETE FROM refusals WHERE model = ? AND number = ?", model, number)

    def list_numbers(self, model: str) -> list[int]:
        """Return the numbers of the blocked versions of `model`, in ascending order."""
        sql = "SELECT number FROM refusals WHERE model = ? ORDER BY 1"
        return self._database.fetch_column(sql, model)


class ServingHistoryRepository(Repository):
    """The table `served`: every change of the version that the bank serves."""

    def add(self, model: str, number: int | None, person: str | None) -> None:
        """Record that `person` made the bank serve version `number` of `model`.

        `number` is None if no version is served, and `person` is None for an automatic change.
        """
        sql = "INSERT INTO served VALUES (NULL, ?, ?, ?, ?)"
        self._database.execute(sql, model, number, time.time(), person)

    def get_last_numbers(self) -> dict[str, int]:
        """Return the version of each model that was being served at its last change."""
        sql = "SELECT model, number, max(serial) FROM served GROUP BY model"
        return {model: number for model, number, _ in self._database.execute(sql) if number}

    def list_changes(self, model: str, limit: int) -> list[ServingChange]:
        """Return at most `limit` changes of `model`, newest first."""
        sql = """SELECT time, number AS version, person FROM served WHERE model = ?
            ORDER BY serial DESC LIMIT ?"""
        return [ServingChange(**row) for row in self._database.execute(sql, model, limit)]

    def list_numbers(self, model: str) -> list[int]:
        """Return each version of `model` that has been served, the most recently served first."""
        sql = """SELECT number FROM served WHERE model = ? AND number IS NOT NULL
            GROUP BY number ORDER BY max(serial) DESC"""
        return self._database.fetch_column(sql, model)
