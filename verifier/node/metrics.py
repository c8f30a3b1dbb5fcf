"""Prometheus metrics, and the loopback server for /health, /ready and /metrics."""

from collections.abc import Callable

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.blocks_left = Histogram(
            "verifier_blocks_left",
            "Blocks before its deadline at which our commit or reveal landed.",
            ["message"],
            buckets=(0, 1, 2, 3, 5, 8, 12, 20, 50, 100, 1000),
            registry=self.registry,
        )
        self.duties = self._counter("duties", "Duties that ended.", "outcome")
        self.hands = self._counter("announcements", "Announced Tasks: raised, or why not.", "answer")
        self.verdicts = self._counter("verdicts", "Verdicts that we revealed.", "verdict")
        self.assessments = self._counter("assessments", "Our assessments.", "decision", "grade")
        self.agreement = self._counter("rounds", "Closed rounds that we revealed in.", "agreement")
        self.builder_errors = self._counter("builder_errors", "Failed calls to Builders.", "builder", "cause")
        self.rescues = self._counter(
            "self_rescues", "Messages that we sent as our own transaction.", "message"
        )
        self.faults = self._counter("faults", "Our own failures, which were retried.", "part")
        self.tokens = self._counter("scored_tokens", "Prompt and output tokens scored.", "model")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"verifier_{name}", meaning, labels, registry=self.registry)

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"verifier_{name}", meaning, registry=self.registry).set_function(read)


def observability_app(metrics: Metrics, obstacles: Callable[[], dict[str, str]]) -> Starlette:
    """Alive and ready differ: a node that is loading its model can still reveal."""

    async def health(_: Request) -> Response:
        return JSONResponse({"alive": True})

    async def ready(_: Request) -> Response:
        found = obstacles()
        return JSONResponse({"ready": not found, "obstacles": found}, 503 if found else 200)

    async def scrape(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Starlette(routes=[Route("/health", health), Route("/ready", ready), Route("/metrics", scrape)])
