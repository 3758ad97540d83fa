"""Repositories for evaluations, alert budgets, voting rules and their results."""

from typing import NamedTuple

from fedledger_node.schemas.evaluations import (
    Budget,
    Evaluation,
    JointEvaluation,
    RuleInfo,
    Verdict,
)
from fedledger_node.storage.node_database import Repository

_RELEASE_1_REASON = (
    "There is no gain, because release 0.1.0 computed these metrics from noisy histograms. They "
    "have no intervals, and their difference can have the wrong sign. Evaluate in a new round."
)


class BudgetRepository(Repository):
    """The table `budgets`: each model's alert budget."""

    def save(self, model: str, budget: Budget) -> None:
        """Insert or replace the `budget` of `model`."""
        sql = "REPLACE INTO budgets VALUES (?, ?)"
        self._database.execute(sql, model, budget.model_dump_json())

    def find(self, model: str) -> Budget | None:
        """Return the budget of `model`, or None."""
        return self._find_document(Budget, "SELECT content FROM budgets WHERE model = ?", model)


class EvaluationRepository(Repository):
    """The table `evaluations`: the last evaluation of each version."""

    def save(self, evaluation: Evaluation, cache_key: str) -> None:
        """Insert or replace `evaluation`. `cache_key` identifies the inputs that produced it."""
        sql = "REPLACE INTO evaluations VALUES (?, ?, ?, ?)"
        content = evaluation.model_dump_json()
        self._database.execute(sql, evaluation.model, evaluation.version, cache_key, content)

    def find(self, model: str, number: int, cache_key: str | None = None) -> Evaluation | None:
        """Return the evaluation of version `number` that matches any given `cache_key`, or None."""
        sql = """SELECT content FROM evaluations
            WHERE model = ?1 AND number = ?2 AND (?3 IS NULL OR basis = ?3)"""
        return self._find_document(Evaluation, sql, model, number, cache_key)

    def list_newest_first(self, model: str, limit: int) -> list[Evaluation]:
        """Return at most `limit` evaluations of `model`, by descending version number."""
        sql = "SELECT content FROM evaluations WHERE model = ? ORDER BY number DESC LIMIT ?"
        return self._list_documents(Evaluation, sql, model, limit)


class JointEvaluationRepository(Repository):
    """The table `joint_evaluations`: each round's metrics over all banks."""

    def save(self, evaluation: JointEvaluation) -> None:
        """Insert or replace `evaluation`."""
        sql = "REPLACE INTO joint_evaluations VALUES (?, ?)"
        self._database.execute(sql, evaluation.round, evaluation.model_dump_json())

    def find(self, round_id: int) -> JointEvaluation | None:
        """Return the joint evaluation of `round_id`, or None."""
        sql = "SELECT content FROM joint_evaluations WHERE round = ?"
        evaluation = self._find_document(JointEvaluation, sql, round_id)
        if evaluation and "reason" not in evaluation.model_fields_set:
            return evaluation.model_copy(update={"reason": _RELEASE_1_REASON})
        return evaluation


class RuleRow(NamedTuple):
    """A voting rule, and the first version to which the node applies it automatically."""

    info: RuleInfo
    first_version: int


class RuleRepository(Repository):
    """The table `rules`: each model's voting rule."""

    def save(self, row: RuleRow) -> None:
        """Insert or replace the rule in `row`."""
        sql = "REPLACE INTO rules VALUES (?, ?, ?)"
        self._database.execute(sql, row.info.model, row.info.model_dump_json(), row.first_version)

    def delete(self, model: str) -> None:
        """Delete the rule of `model`."""
        self._database.execute("DELETE FROM rules WHERE model = ?", model)

    def get_all(self) -> dict[str, RuleRow]:
        """Return the rules by model name."""
        return {
            model: RuleRow(RuleInfo.model_validate_json(content), first_version)
            for model, content, first_version in self._database.execute("SELECT * FROM rules")
        }


class VerdictRepository(Repository):
    """The table `verdicts`: the result of the voting rule for each candidate."""

    def save(self, model: str, verdict: Verdict) -> None:
        """Insert or replace the `verdict` on a version of `model`."""
        sql = "REPLACE INTO verdicts VALUES (?, ?, ?)"
        self._database.execute(sql, model, verdict.version, verdict.model_dump_json())

    def list_newest_first(self, model: str, limit: int) -> list[Verdict]:
        """Return at most `limit` verdicts on `model`, by descending version number."""
        sql = "SELECT content FROM verdicts WHERE model = ? ORDER BY number DESC LIMIT ?"
        return self._list_documents(Verdict, sql, model, limit)
