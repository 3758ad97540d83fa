"""The metrics that requests update: their durations, and the refused payments."""

import time
from collections.abc import Awaitable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SCORE_OPERATION = "score"

_DURATION_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.02, 0.1, 0.5, 2, 10)
_REFUSAL_REASONS = {
    401: "unauthorized",
    403: "unauthorized",
    429: "unauthorized",  # Only requests without a scorer's token have a rate limit.
    404: "no_model",
    408: "invalid",
    413: "invalid",
    422: "invalid",
    503: "unavailable",
}
_OTHER_REFUSAL_REASON = "error"


class RequestMetrics:
    """The request metrics in `registry`. Those of payments start at zero, so that `rate` works."""

    def __init__(self, registry: CollectorRegistry) -> None:
        durations = Histogram(
            "fedledger_request_seconds",
            "The time until a request's response is sent.",
            ["operation", "status"],
            registry=registry,
            buckets=_DURATION_BUCKETS,
        )
        self.get_duration_series = cache(durations.labels)
        self.get_duration_series(SCORE_OPERATION, 200)
        self._refusals = Counter(
            "fedledger_refused_payments",
            "Score requests that got an error response.",
            ["reason"],
            registry=registry,
        )
        for reason in (*_REFUSAL_REASONS.values(), _OTHER_REFUSAL_REASON):
            self._refusals.labels(reason)

    def count_refusal(self, status: int) -> None:
        """Count a score request that got the error `status`."""
        self._refusals.labels(_REFUSAL_REASONS.get(status, _OTHER_REFUSAL_REASON)).inc()


class RequestTimingMiddleware:
    """Times requests, labelled by route name. A path is never a label, as clients choose it."""

    def __init__(self, app: ASGIApp, metrics: RequestMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the application, and record an HTTP request's duration and outcome."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time = time.perf_counter()
        status = 500

        def record_status_and_send(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            return await self._app(scope, receive, record_status_and_send)
        finally:
            operation = getattr(scope.get("route"), "name", "other")
            duration = time.perf_counter() - start_time
            self._metrics.get_duration_series(operation, status).observe(duration)
            if status >= 400 and operation == SCORE_OPERATION:
                self._metrics.count_refusal(status)
