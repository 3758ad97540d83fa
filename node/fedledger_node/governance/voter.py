"""Evaluating new candidates in the background, and voting on them by the bank's rule."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from fedledger_node.access.audit import AuditLog
from fedledger_node.consortium.session import ConsortiumSession
from fedledger_node.datasets.service import DatasetService
from fedledger_node.governance.rules import VotingRuleService
from fedledger_node.runtime.background import RetryQueue
from fedledger_node.schemas.evaluations import Verdict
from fedledger_node.schemas.models import VoteAction
from fedledger_node.versions.lifecycle import VersionVoting, get_open_votes
from fedledger_registry.errors import ConflictError, ForbiddenError
from fedledger_registry.replay.entries import Version
from fedledger_registry.replay.state import State


class _VerdictInputs(NamedTuple):
    """A candidate is evaluated again when the champion, the rule or the bank's data changes."""

    version_number: int
    champion_epoch: int
    rule_time: datetime
    data_change_count: int


class AutomaticVoter:
    """Applies each voting rule to the model's candidates, and votes if the rule says so."""

    def __init__(
        self,
        session: ConsortiumSession,
        datasets: DatasetService,
        rules: VotingRuleService,
        voting: VersionVoting,
        audit: AuditLog,
        is_round_running: Callable[[], bool],
    ) -> None:
        """Create a voter, which works only when `on_ledger_update` is called.

        Args:
            session: The bank's session.
            datasets: The data sets, which contain the holdout rows.
            rules: The voting rules.
            voting: Casts the votes.
            audit: Records each vote in the name of the person who set the rule.
            is_round_running: Evaluations are postponed while it returns True.
        """
        self._session = session
        self._rules = rules
        self._voting = voting
        self._audit = audit
        self._datasets = datasets
        self._is_round_running = is_round_running
        self._queued_inputs: dict[str, set[_VerdictInputs]] = {}
        self._queue = RetryQueue("The vote on", self._process_candidate)

    def on_ledger_update(self, state: State) -> None:
        """Queue the candidates whose inputs have changed, and process those that are due."""
        change_count = self._datasets.change_count
        for model, (info, first_version) in self._rules.rules.items():
            if registered_model := state.models.get(model):
                inputs = {
                    _VerdictInputs(number, registered_model.epoch, info.time, change_count)
                    for number in _list_candidates(state, model, first_version)
                }
                for changed in sorted(inputs - self._queued_inputs.get(model, set()), reverse=True):
                    self._queue.add((model, changed.version_number))
                self._queued_inputs[model] = inputs
        if not self._is_round_running():
            self._queue.process_due()

    def _process_candidate(self, key: tuple[str, int]) -> None:
        if self._is_round_running():
            self._queue.add(key)
            return
        model, number = key
        state = self._session.ledger.sync()
        row = self._rules.rules.get(model)
        if not row or number not in _list_candidates(state, model, row.first_version):
            return
        rule = row.info.rule
        version = state.get_version(model, number)
        result = self._rules.apply_rule(state, version, rule)
        reason = result.reason
        vote: VoteAction | None = None
        if rule.automatic and (result.passed or (result.is_significantly_worse and rule.revoke)):
            vote = "promote" if result.passed else "revoke"
            try:
                self._cast_vote(state, version, vote, row.info.person)
            except (ForbiddenError, ConflictError) as error:
                reason += f" No vote: {error.cause}"
                vote = None
        verdict = Verdict(
            version=number, time=datetime.now(UTC), passed=result.passed, reason=reason, vote=vote
        )
        self._rules.save_verdict(model, verdict)

    def _cast_vote(self, state: State, version: Version, action: VoteAction, person: str) -> None:
        """Vote in the evaluated `state`, so the vote is rejected if the champion has changed."""
        own_name = state.members[self._session.member_id].name
        if own_name not in get_open_votes(state, version).get(action, []):
            with self._audit.act_on_behalf_of(person, "vote by rule"):
                self._voting.cast_vote(state, action, version.model, version.number)


def _list_candidates(state: State, model: str, first_version: int) -> list[int]:
    """List the global versions newer than every champion so far, so no rollback is undone."""
    registered_model = state.get_model(model)
    start = max(first_version, registered_model.newest_champion + 1)
    numbers = range(start, registered_model.version_count + 1)
    versions = (state.versions[model, number] for number in numbers)
    return [
        version.number for version in versions if version.round and not version.revocation_record
    ]
