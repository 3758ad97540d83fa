"""Client for drift reports, daily metrics, Prometheus metrics and round schedules."""

from fedledger.client.base import LONG_TIMEOUT_SECONDS, Resource, build_path
from fedledger_node.schemas.monitoring import Day, Drift, ScheduleInfo, ScheduleRequest


class MonitoringResource(Resource):
    """`Client.monitoring`: the behaviour of served models and of the node."""

    def drift(self, model: str, days: int = 7) -> Drift:
        """Return the drift of the score and features of `model` over the last `days` days."""
        request_path = build_path("monitoring", model, "drift")
        return self._request_json(
            Drift, "GET", request_path, query={"days": days}, timeout=LONG_TIMEOUT_SECONDS
        )

    def days(self, model: str, days: int = 30) -> list[Day]:
        """Return the metrics of `model` for each of the last `days` days, oldest first."""
        request_path = build_path("monitoring", model, "days")
        return self._request_json(
            list[Day], "GET", request_path, query={"days": days}, timeout=LONG_TIMEOUT_SECONDS
        )

    def metrics(self) -> str:
        """Return the node's metrics in the Prometheus text format."""
        return self._http.request("GET", "/metrics").decode()


class SchedulesResource(Resource):
    """`Client.schedules`: rounds that the node proposes at fixed intervals."""

    def all(self) -> list[ScheduleInfo]:
        """Return all schedules."""
        return self._request_json(list[ScheduleInfo], "GET", build_path("schedules"))

    def add(self, request: ScheduleRequest) -> ScheduleInfo:
        """Create the schedule that `request` describes, and return it."""
        return self._request_json(ScheduleInfo, "POST", build_path("schedules"), request)

    def remove(self, schedule: int) -> ScheduleInfo:
        """Delete the schedule with the id `schedule`, and return it. Proposed rounds continue."""
        return self._request_json(ScheduleInfo, "DELETE", build_path("schedules", schedule))
