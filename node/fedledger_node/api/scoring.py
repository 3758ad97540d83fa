"""Routes for scoring, its settings, the decision log and later labels."""

from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, FastAPI, Path, Query, Request, Response
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from fedledger_node.access.guard import TOKEN_SECURITY, create_guard
from fedledger_node.api.parameters import APPROVER, TRAINER, VIEWER
from fedledger_node.schemas.access import Role
from fedledger_node.schemas.scoring import (
    MAX_BATCH,
    Decision,
    OutcomesInfo,
    OutcomesRequest,
    ScoreRequest,
    Scores,
    ScoringSettings,
)
from fedledger_node.serving.decisions import DecisionLog, LabelService
from fedledger_node.serving.deployment import DeploymentCache
from fedledger_node.serving.scoring import ScoringService
from fedledger_node.serving.selection import VersionSelector
from fedledger_registry.errors import InvalidInputError
from fedledger_registry.nesting import check_json_depth

SCORE_PATH = "/v1/score"
LABELS_PATH = "/v1/labels"
_MAX_INLINE_BODY_BYTES = 1 << 16
_IDEMPOTENCY_KEY_PARAMETER = {
    "name": "Idempotency-Key",
    "in": "header",
    "required": False,
    "description": "Unique to a request and its retries. Only transactions without an id need it.",
    "schema": {"type": "string"},
}


def add_score_route(app: FastAPI, scoring: ScoringService) -> None:
    """Add `/v1/score` to `app` itself, where it is matched faster than in an included router."""
    require_scorer = create_guard(Role.SCORER)

    @app.post(
        SCORE_PATH,
        name="score",
        tags=["scoring"],
        response_model=Scores,
        openapi_extra=_describe_body(ScoreRequest.model_json_schema())
        | TOKEN_SECURITY
        | {"parameters": [_IDEMPOTENCY_KEY_PARAMETER]},
    )
    async def score_transactions(request: Request) -> Response:
        """Score raw transactions with the version that this bank serves, and log the decisions."""
        await require_scorer(request)
        body = await request.body()
        key = dict(request.scope["headers"]).get(b"idempotency-key", b"").decode("latin-1")
        # A typical payment takes less time to score than to hand to a worker thread.
        if len(body) <= _MAX_INLINE_BODY_BYTES and (
            scores := scoring.try_score_inline(_parse_body(ScoreRequest, body), key)
        ):
            content = to_json(scores)
        else:
            content = await to_thread.run_sync(
                lambda: to_json(scoring.score(_parse_body(ScoreRequest, body), key))
            )
        return Response(content, media_type="application/json")


def create_router(
    selector: VersionSelector,
    deployments: DeploymentCache,
    decisions: DecisionLog,
    labels: LabelService,
) -> APIRouter:
    """Return the routes under `/v1/scoring`, `/v1/decisions` and `/v1/labels`."""
    router = APIRouter(tags=["scoring"])

    @router.get("/v1/scoring/{model}", name="get_settings", dependencies=VIEWER)
    def get_settings(model: str) -> ScoringSettings:
        """Return the model's scoring settings."""
        selector.require_known_model(model)
        return deployments.get_settings(model)

    @router.patch("/v1/scoring/{model}", name="change_settings", dependencies=APPROVER)
    def update_settings(model: str, request: ScoringSettings) -> ScoringSettings:
        """Change the settings that the request contains. A null clears a setting."""
        selector.refresh()
        return deployments.update_settings(model, request)

    @router.get("/v1/decisions", name="list_decisions", dependencies=VIEWER)
    def list_decisions(
        model: str | None = None,
        version: Annotated[int | None, Query(gt=0, lt=2**32)] = None,
        transaction: Annotated[str | None, Query(description="Its value of the task's id.")] = None,
        after: Annotated[int, Query(ge=0, lt=2**63, description="A decision's id.")] = 0,
        limit: Annotated[int, Query(gt=0, le=MAX_BATCH)] = 100,
        newest: bool = False,
    ) -> list[Decision]:
        """List logged decisions with their features and labels, oldest or newest first."""
        return decisions.list_decisions(
            model=model,
            version=version,
            transaction=transaction,
            after_id=after,
            limit=limit,
            newest_first=newest,
        )

    @router.get("/v1/decisions/{decision}", name="explain_decision", dependencies=VIEWER)
    def explain_decision(
        decision: Annotated[int, Path(gt=0, lt=2**63)],
        reasons: Annotated[int, Query(ge=0, le=100)] = 5,
    ) -> Decision:
        """Return a decision with its version and the features that most affected its score."""
        return decisions.explain_decision(decision, reasons)

    @router.post(
        LABELS_PATH,
        name="add_labels",
        dependencies=TRAINER,
        openapi_extra=_describe_body(_build_labels_schema()),
    )
    async def add_labels(request: Request) -> OutcomesInfo:
        """Label scored transactions as fraud or legitimate. The newest label counts."""
        body = await request.body()
        return await to_thread.run_sync(
            lambda: labels.add_labels(_parse_body(OutcomesRequest, body).labels)
        )

    return router


def _describe_body(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the OpenAPI description of a large body that its route parses.

    FastAPI would parse it on the event loop, and before the route guard has accepted the caller.
    """
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _build_labels_schema() -> dict[str, Any]:
    schema = OutcomesRequest.model_json_schema()
    (item_schema,) = schema.pop("$defs").values()
    schema["properties"]["labels"]["items"] = item_schema
    return schema


def _parse_body[Body: BaseModel](body_type: type[Body], content: bytes) -> Body:
    check_json_depth(content, "The request's body")
    try:
        return body_type.model_validate_json(content)
    except ValidationError as error:
        raise InvalidInputError.from_validation_error("The request", error) from None
