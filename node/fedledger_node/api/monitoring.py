"""Routes for drift, daily metrics, schedules, Prometheus metrics and health probes."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from fedledger_node.api.parameters import TRAINER, VIEWER
from fedledger_node.monitoring.metrics import NodeMetrics
from fedledger_node.monitoring.readiness import ReadinessCheck
from fedledger_node.monitoring.service import MonitoringService
from fedledger_node.rounds.schedules import ScheduleService
from fedledger_node.schemas.base import PositiveId
from fedledger_node.schemas.monitoring import Day, Drift, Health, ScheduleInfo, ScheduleRequest
from fedledger_node.serving.selection import VersionSelector

DayCount = Annotated[int, Query(gt=0, le=366)]


def create_router(
    selector: VersionSelector, monitoring: MonitoringService, schedules: ScheduleService
) -> APIRouter:
    """Return the routes under `/v1/monitoring` and `/v1/schedules`."""
    router = APIRouter(prefix="/v1", tags=["monitoring"])

    @router.get("/monitoring/{model}/drift", name="get_drift", dependencies=VIEWER)
    def get_drift(model: str, days: DayCount = 7) -> Drift:
        """Compare the served version's recent inputs and scores with the bank's holdout rows."""
        selector.refresh()
        return monitoring.compute_drift(model, days)

    @router.get("/monitoring/{model}/days", name="list_days", dependencies=VIEWER)
    def list_days(model: str, days: DayCount = 30) -> list[Day]:
        """List each day's alerts, and its metrics under the labels so far, oldest day first."""
        selector.refresh()
        return monitoring.compute_daily_metrics(model, days)

    @router.get("/schedules", name="list_schedules", dependencies=VIEWER)
    def list_schedules() -> list[ScheduleInfo]:
        """List this node's schedules."""
        return schedules.list_schedules()

    @router.post("/schedules", name="add_schedule", status_code=201, dependencies=TRAINER)
    def add_schedule(request: ScheduleRequest) -> ScheduleInfo:
        """Make the node propose a round at fixed intervals, in your name."""
        return schedules.add_schedule(request)

    @router.delete("/schedules/{schedule}", name="remove_schedule", dependencies=TRAINER)
    def remove_schedule(schedule: PositiveId) -> ScheduleInfo:
        """Remove a schedule."""
        return schedules.remove_schedule(schedule)

    return router


def create_probe_router(metrics: NodeMetrics, readiness: ReadinessCheck) -> APIRouter:
    """Return `/metrics`, `/health` and `/ready`, which monitoring systems expect outside `/v1`."""
    router = APIRouter(tags=["monitoring"])

    @router.get("/metrics", name="metrics", dependencies=VIEWER, response_class=Response)
    def get_metrics() -> Response:
        """Return the node's metrics in Prometheus's text format."""
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/health", name="health", response_model_exclude_none=True)
    async def check_health() -> Health:
        """Report that the process is responding."""
        return Health(ok=True)

    @router.get(
        "/ready", name="ready", responses={503: {"model": Health}}, response_model_exclude_none=True
    )
    async def check_readiness(response: Response) -> Health:
        """Report whether a payment would be answered now. That needs no chain and no hub."""
        reason = readiness.find_failure()
        response.status_code = 503 if reason else 200
        return Health(ok=not reason, reason=reason)

    return router
