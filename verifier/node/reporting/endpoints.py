"""The node's HTTP endpoints: /health, /ready and /metrics."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from verifier.errors import BadInput
from verifier.node.fitness.troubles import Troubles
from verifier.node.metrics import Metrics
from verifier.node.settings import MetricsSettings
from verifier.node.waiting import Background, persist


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # they are the node's


@asynccontextmanager
async def open_endpoints(
    where: MetricsSettings, metrics: Metrics, troubles: Troubles
) -> AsyncIterator[str | None]:
    """Gives their address. A busy port that does not end the start is tried until it is free."""

    async def serve() -> str:
        return await stack.enter_async_context(_serving(_app(metrics), where))

    async def serve_later() -> None:
        await persist(serve, "serving metrics", on=BadInput)
        troubles.clear("metrics")

    async with AsyncExitStack() as stack, Background() as background:
        address = None
        with troubles.tolerating("metrics"):
            address = await serve()
        if not address:
            background.start(serve_later())
        yield address


@asynccontextmanager
async def _serving(app: Starlette, where: MetricsSettings) -> AsyncIterator[str]:
    try:
        family = socket.AF_INET6 if ":" in where.host else socket.AF_INET
        listener = socket.create_server((where.host, where.port), family=family)
    except (OSError, TypeError, ValueError) as error:  # the last two for a host that is no name
        cause = getattr(error, "strerror", error)
        raise BadInput(f"cannot serve metrics on {where.host}:{where.port}: {cause}") from None
    server = _Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))
    with listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{where.host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            await serving


def _app(metrics: Metrics) -> Starlette:
    """Alive and ready differ: a node that is loading its model can still reveal."""

    async def health(_: Request) -> Response:
        return JSONResponse({"alive": True})

    async def ready(_: Request) -> Response:
        found = metrics.obstacles()
        return JSONResponse({"ready": not found, "obstacles": found}, 503 if found else 200)

    async def scrape(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Starlette(routes=[Route("/health", health), Route("/ready", ready), Route("/metrics", scrape)])
