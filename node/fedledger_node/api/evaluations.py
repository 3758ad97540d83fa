"""Routes for evaluations, the alert budget and the voting rule."""

from fastapi import APIRouter, Response

from fedledger_node.api.parameters import APPROVER, BINARY_MEDIA_TYPE, TRAINER, VIEWER, PageSize
from fedledger_node.evaluation.service import EvaluationService
from fedledger_node.governance.rules import VotingRuleService
from fedledger_node.monitoring.recalibration import ThresholdRecalibrator
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.schemas.base import PositiveId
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


def create_router(
    watcher: LedgerWatcher,
    evaluations: EvaluationService,
    rules: VotingRuleService,
    recalibrator: ThresholdRecalibrator,
) -> APIRouter:
    """Return the evaluation routes under `/v1/models/{model}`."""
    router = APIRouter(prefix="/v1/models/{model}", tags=["evaluation"])

    @router.get("/evaluations", name="list_evaluations", dependencies=VIEWER)
    def list_evaluations(model: str, limit: PageSize = 100) -> list[Evaluation]:
        """List the last evaluation of each version, newest version first."""
        return evaluations.list_evaluations(model, limit)

    @router.post("/versions/{number}/evaluation", name="evaluate", dependencies=TRAINER)
    def evaluate_version(
        model: str, number: PositiveId, request: EvaluationRequest | None = None
    ) -> Evaluation:
        """Compare a version with the bank's own model and the champion on the holdout rows."""
        state = watcher.fetch_latest_state()
        baseline_number = request.own if request else None
        return evaluations.evaluate(state, state.get_version(model, number), baseline_number)

    @router.get("/versions/{number}/evaluation", name="get_evaluation", dependencies=VIEWER)
    def get_evaluation(model: str, number: PositiveId) -> Evaluation:
        """Return the last evaluation of a version."""
        return evaluations.get_evaluation(model, number)

    @router.get(
        "/versions/{number}/joint-evaluation", name="get_joint_evaluation", dependencies=VIEWER
    )
    def get_joint_evaluation(model: str, number: PositiveId) -> JointEvaluation:
        """Return the metrics over all banks, if the version's round had `evaluate` set."""
        version = watcher.fetch_latest_state().get_version(model, number)
        return evaluations.get_joint_evaluation(version)

    @router.post(
        "/versions/{number}/own-model",
        name="own_model",
        dependencies=TRAINER,
        response_class=Response,
    )
    def download_baseline(model: str, number: PositiveId) -> Response:
        """Return the file of the model that this bank trains alone to compare the version with."""
        version = watcher.fetch_latest_state().get_version(model, number)
        return Response(evaluations.get_baseline_file(version), media_type=BINARY_MEDIA_TYPE)

    @router.post("/versions/{number}/calibration", name="calibrate", dependencies=APPROVER)
    def apply_calibration(model: str, number: PositiveId) -> ScoringSettings:
        """Fit the served version's calibration and threshold to the current budget and rows."""
        return recalibrator.apply_evaluation(model, number)

    @router.get("/budget", name="get_budget", dependencies=VIEWER)
    def get_budget(model: str) -> Budget:
        """Return the model's alert budget."""
        return evaluations.get_budget(model)

    @router.put("/budget", name="set_budget", dependencies=APPROVER)
    def set_budget(model: str, request: Budget) -> Budget:
        """Set the alert budget for later evaluations. The threshold changes only on calibration."""
        watcher.fetch_latest_state()
        evaluations.set_budget(model, request)
        return request

    @router.get("/rule", name="get_rule", dependencies=VIEWER)
    def get_rule(model: str) -> RuleInfo:
        """Return the bank's voting rule for the model."""
        return rules.get_rule(model)

    @router.put("/rule", name="set_rule", dependencies=APPROVER)
    def set_rule(model: str, request: VotingRule) -> RuleInfo:
        """Make the node evaluate candidates, vote in your name, and enforce the rule on votes."""
        return rules.set_rule(watcher.fetch_latest_state(), model, request)

    @router.delete("/rule", name="remove_rule", dependencies=APPROVER)
    def remove_rule(model: str) -> RuleInfo:
        """Remove the bank's voting rule for the model."""
        return rules.remove_rule(model)

    @router.get("/verdicts", name="list_verdicts", dependencies=VIEWER)
    def list_verdicts(model: str, limit: PageSize = 100) -> list[Verdict]:
        """List the voting rule's result for each candidate, newest version first."""
        return rules.list_verdicts(model, limit)

    return router
