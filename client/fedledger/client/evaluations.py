"""Client for evaluations on the bank's holdout set, its alert budget and its voting rule."""

from fedledger.client.base import LONG_TIMEOUT_SECONDS, Resource, build_path
from fedledger_node.schemas.evaluations import (
    Budget,
    Evaluation,
    EvaluationRequest,
    JointEvaluation,
    RuleInfo,
    Verdict,
    VotingRule,
)
from fedledger_node.schemas.scoring import ScoringSettings


class EvaluationsResource(Resource):
    """`Client.evaluations`. In all methods, `model` is a model name and `number` a version."""

    def run(self, model: str, number: int, own: int | None = None) -> Evaluation:
        """Evaluate a version against the bank's own model and the champion.

        Args:
            model: The model name.
            number: The version to evaluate.
            own: A local version to use as the bank's own model. By default, the node trains XGBoost
                on the bank's rows alone.

        Returns:
            The evaluation, which the node also stores.
        """
        request_path = _build_version_path(model, number, "evaluation")
        request = EvaluationRequest(own=own)
        return self._request_json(
            Evaluation, "POST", request_path, request, timeout=LONG_TIMEOUT_SECONDS
        )

    def get(self, model: str, number: int) -> Evaluation:
        """Return the latest stored evaluation of version `number` of `model`."""
        return self._request_json(
            Evaluation, "GET", _build_version_path(model, number, "evaluation")
        )

    def all(self, model: str) -> list[Evaluation]:
        """Return the stored evaluations of `model`, newest version first."""
        return self._request_json(
            list[Evaluation], "GET", build_path("models", model, "evaluations")
        )

    def joint(self, model: str, number: int) -> JointEvaluation:
        """Return the evaluation of version `number` of `model` over all banks' holdout sets.

        Raises:
            NotFoundError: The version's round was not proposed with `evaluate`.
        """
        return self._request_json(
            JointEvaluation, "GET", _build_version_path(model, number, "joint-evaluation")
        )

    def own_model(self, model: str, number: int) -> bytes:
        """Return the model file of the baseline that the bank trains alone for version `number`."""
        return self._http.request(
            "POST", _build_version_path(model, number, "own-model"), timeout=LONG_TIMEOUT_SECONDS
        )

    def calibrate(self, model: str, number: int) -> ScoringSettings:
        """Fit a version's calibration and threshold to the current budget, and score with them.

        Args:
            model: The model name.
            number: The version, which must be the served one.

        Returns:
            The updated scoring settings.
        """
        request_path = _build_version_path(model, number, "calibration")
        return self._request_json(
            ScoringSettings, "POST", request_path, timeout=LONG_TIMEOUT_SECONDS
        )

    def budget(self, model: str) -> Budget:
        """Return the alert budget of `model`."""
        return self._request_json(Budget, "GET", build_path("models", model, "budget"))

    def set_budget(self, model: str, budget: Budget) -> Budget:
        """Replace the alert budget of `model` with `budget`, and return the stored value."""
        return self._request_json(Budget, "PUT", build_path("models", model, "budget"), budget)

    def rule(self, model: str) -> RuleInfo:
        """Return the voting rule of `model`.

        Raises:
            NotFoundError: The model has no voting rule.
        """
        return self._request_json(RuleInfo, "GET", build_path("models", model, "rule"))

    def set_rule(self, model: str, rule: VotingRule) -> RuleInfo:
        """Replace the voting rule of `model` with `rule`, and return the stored value."""
        return self._request_json(RuleInfo, "PUT", build_path("models", model, "rule"), rule)

    def remove_rule(self, model: str) -> RuleInfo:
        """Remove the voting rule of `model`, and return it."""
        return self._request_json(RuleInfo, "DELETE", build_path("models", model, "rule"))

    def verdicts(self, model: str) -> list[Verdict]:
        """Return the voting rule's result for each candidate of `model`, newest first."""
        return self._request_json(list[Verdict], "GET", build_path("models", model, "verdicts"))


def _build_version_path(model: str, number: int, subresource: str) -> str:
    return build_path("models", model, "versions", number, subresource)
