"""The node's FastAPI application, with its middleware and its limits on request bodies."""

from collections.abc import Iterable
from importlib.metadata import version

from fastapi import APIRouter, FastAPI

from fedledger_node.access.guard import install_guard
from fedledger_node.access.service import AccessControl
from fedledger_node.api import datasets, encrypted, local, scoring
from fedledger_node.monitoring.requests import RequestMetrics, RequestTimingMiddleware
from fedledger_node.schemas.encrypted import MAX_BODY_BYTES
from fedledger_node.schemas.scoring import MAX_BATCH_BYTES
from fedledger_node.serving.scoring import ScoringService
from fedledger_node.storage.uploads import MAX_UPLOAD_BYTES
from fedledger_registry.artifacts.envelope import MAX_CONTENT_BYTES
from fedledger_registry.http.app import create_app

_LARGER_BODY_LIMITS = {
    datasets.UPLOADS_PATH: MAX_UPLOAD_BYTES,
    encrypted.ENCRYPTED_PATH: MAX_BODY_BYTES,
    local.MODEL_FILES_PATH: MAX_CONTENT_BYTES,
    scoring.SCORE_PATH: MAX_BATCH_BYTES,
    scoring.LABELS_PATH: MAX_BATCH_BYTES,
}


def create_node_app(
    scoring_service: ScoringService,
    routers: Iterable[APIRouter],
    access: AccessControl,
    request_metrics: RequestMetrics,
) -> FastAPI:
    """Return an application that serves `/v1/score` and then `routers`, matched in that order.

    Args:
        scoring_service: Scores the payments.
        routers: The routers of all other routes.
        access: The tokens and the audit log behind the route guard.
        request_metrics: The metrics that record each request's duration and outcome.
    """
    app = create_app(
        "Fedledger node", version=version("fedledger"), max_body_bytes_by_path=_LARGER_BODY_LIMITS
    )
    scoring.add_score_route(app, scoring_service)
    for router in routers:
        app.include_router(router)
    install_guard(app, access, read_only=[scoring.SCORE_PATH])
    app.add_middleware(RequestTimingMiddleware, metrics=request_metrics)
    return app
