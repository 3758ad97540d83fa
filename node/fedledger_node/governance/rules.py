"""Voting rules, which decide from an evaluation whether this bank supports a candidate."""

from datetime import UTC, datetime
from typing import NamedTuple

from fedledger_node.access.audit import add_audit_detail, get_calling_person
from fedledger_node.evaluation.service import EvaluationService
from fedledger_node.schemas.evaluations import Estimate, Evaluation, RuleInfo, Verdict, VotingRule
from fedledger_node.storage.evaluation_tables import RuleRepository, RuleRow, VerdictRepository
from fedledger_registry.errors import ConflictError, NotFoundError
from fedledger_registry.replay.entries import Version
from fedledger_registry.replay.state import State

_METRIC_NAMES = {"average_precision": "average precision", "roc_auc": "ROC AUC"}


class RuleResult(NamedTuple):
    """The outcome of applying a voting rule to a version."""

    passed: bool
    reason: str
    is_significantly_worse: bool = False
    """Whether the whole confidence interval of its gain over the champion is below the limit."""


class VotingRuleService:
    """Stores each model's voting rule, and applies it to versions.

    Attributes:
        rules: The rules by model name. The dictionary is replaced, never modified, so other
            threads can iterate over it.
    """

    def __init__(
        self,
        evaluations: EvaluationService,
        repository: RuleRepository,
        verdicts: VerdictRepository,
    ) -> None:
        self._evaluations = evaluations
        self._repository = repository
        self._verdicts = verdicts
        self.rules = repository.get_all()

    def get_rule(self, model: str) -> RuleInfo:
        """Return the rule of `model`, or raise `NotFoundError`."""
        if row := self.rules.get(model):
            return row.info
        raise NotFoundError(f"This bank has no voting rule for {model!r}.")

    def set_rule(self, state: State, model: str, rule: VotingRule) -> RuleInfo:
        """Store `rule` in the caller's name. It applies from the newest global version in `state`.

        Raises:
            NotFoundError: The bank has signed no agreement on `model`.
            NoHoldoutError: The bank has no holdout for `model`.
        """
        self._evaluations.get_signed_agreement(model).require_holdout()
        info = RuleInfo(model=model, rule=rule, person=get_calling_person(), time=datetime.now(UTC))
        version_count = state.get_model(model).version_count if model in state.models else 0
        numbers = range(version_count, 0, -1)
        first_version = next(
            (number for number in numbers if state.get_version(model, number).round), 1
        )
        row = RuleRow(info, first_version)
        self._repository.save(row)
        self.rules = self.rules | {model: row}
        add_audit_detail(str(rule))
        return info

    def remove_rule(self, model: str) -> RuleInfo:
        """Delete the rule of `model` and return it, or raise `NotFoundError`."""
        info = self.get_rule(model)
        self._repository.delete(model)
        self.rules = {name: row for name, row in self.rules.items() if name != model}
        return info

    def apply_rule(
        self, state: State, version: Version, rule: VotingRule, *, store: bool = True
    ) -> RuleResult:
        """Evaluate `version` against the champion in `state`, and apply `rule` to the result.

        `store` is passed to `EvaluationService.evaluate`.
        """
        try:
            return _check_evaluation(self._evaluations.evaluate(state, version, store=store), rule)
        except ConflictError as error:
            return RuleResult(passed=False, reason=f"It cannot be evaluated. {error}")

    def require_passing(self, state: State, version: Version) -> None:
        """Raise `ConflictError` if the model has a rule and `version` fails it."""
        if row := self.rules.get(version.model):
            # The vote can still fail, and must then leave the stored evaluation unchanged.
            result = self.apply_rule(state, version, row.info.rule, store=False)
            if not result.passed:
                raise ConflictError(
                    f"Version {version.number} fails this bank's voting rule. {result.reason}",
                    "To vote for it regardless, change the rule.",
                )

    def save_verdict(self, model: str, verdict: Verdict) -> None:
        """Store the `verdict` on a version of `model`."""
        self._verdicts.save(model, verdict)

    def list_verdicts(self, model: str, limit: int) -> list[Verdict]:
        """Return at most `limit` verdicts on versions of `model`, newest version first."""
        return self._verdicts.list_newest_first(model, limit)


def _check_evaluation(evaluation: Evaluation, rule: VotingRule) -> RuleResult:
    if (fraud_count := evaluation.held_back.frauds) < rule.min_frauds:
        return RuleResult(
            passed=False,
            reason=f"The held-back rows have {fraud_count} frauds, and the rule needs "
            f"{rule.min_frauds}.",
        )
    champion = evaluation.champion
    reference = f"the champion, version {champion.version}" if champion else "the bank's own model"
    gain: Estimate = getattr(evaluation.over_champion or evaluation.over_own, rule.metric)
    value = getattr(evaluation.candidate, rule.metric).value
    min_gain = 0 - rule.tolerance  # Negating a tolerance of zero would print as -0.000.
    return RuleResult(
        passed=gain.value >= min_gain,
        reason=f"Its {_METRIC_NAMES[rule.metric]} is {value:.3f}, against {value - gain.value:.3f} "
        f"for {reference}: {gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f}), where the rule "
        f"needs at least {min_gain:+.3f}.",
        is_significantly_worse=champion is not None and gain.high < min(min_gain, 0),
    )
