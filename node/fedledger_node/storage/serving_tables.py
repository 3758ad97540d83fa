"""Repositories for what keeps a model's payments answered across swaps and restarts."""

import json

from fedledger_node.storage.node_database import Repository


class ThresholdRepository(Repository):
    """The table `thresholds`: each version's equivalent of its model's current threshold.

    The row of the served version overrides the threshold in the scoring database. It is committed
    together with a swap, so that no crash can pair a version with another version's threshold.
    """

    def save(self, model: str, number: int, threshold: float) -> None:
        """Insert or replace the `threshold` of version `number` of `model`."""
        self._database.execute("REPLACE INTO thresholds VALUES (?, ?, ?)", model, number, threshold)

    def delete_all(self, model: str) -> None:
        """Delete the thresholds of all versions of `model`."""
        self._database.execute("DELETE FROM thresholds WHERE model = ?", model)

    def find(self, model: str, number: int) -> float | None:
        """Return the threshold of version `number` of `model`, or None."""
        sql = "SELECT threshold FROM thresholds WHERE model = ? AND number = ?"
        threshold: float | None = self._database.fetch_value(sql, model, number)
        return threshold


class DeployedSnapshotRepository(Repository):
    """The table `deployed_snapshots`: the snapshot with which each model was last deployed."""

    def save(self, model: str, digest: str) -> None:
        """Replace the snapshot `digest` of `model`."""
        self._database.execute("REPLACE INTO deployed_snapshots VALUES (?, ?)", model, digest)

    def find(self, model: str) -> str | None:
        """Return the digest of the snapshot of `model`, or None."""
        sql = "SELECT digest FROM deployed_snapshots WHERE model = ?"
        digest: str | None = self._database.fetch_value(sql, model)
        return digest


class PaymentKeyRepository(Repository):
    """The table `payment_keys`: the JSON keys of each model's payments, without any value."""

    def save(self, model: str, start_times: dict[str, float]) -> None:
        """Store the Unix time since which each key has been in every payment to `model`."""
        sql = "REPLACE INTO payment_keys VALUES (?, ?)"
        self._database.execute(sql, model, json.dumps(start_times))

    def find(self, model: str) -> dict[str, float] | None:
        """Return the stored start times of `model` by key, or None if it has had no payment."""
        sql = "SELECT start_times FROM payment_keys WHERE model = ?"
        content = self._database.fetch_value(sql, model)
        return json.loads(content) if content else None


class DefaultModelRepository(Repository):
    """The table `default_model`: the model that scores the requests that name none."""

    def save(self, model: str) -> None:
        """Make `model` the default."""
        self._database.execute("REPLACE INTO default_model VALUES (1, ?)", model)

    def find(self) -> str | None:
        """Return the default model, or None."""
        model: str | None = self._database.fetch_value("SELECT model FROM default_model")
        return model
