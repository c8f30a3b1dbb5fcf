"""A node as a process: its signals, its HTTP endpoints, and the two ways to run it."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Any, TypeVar

import uvicorn
from starlette.applications import Starlette

from verifier.errors import BadInput
from verifier.network.hedge import cancel
from verifier.node.daemon import Node
from verifier.node.duty.state import Services
from verifier.node.journal.record import DutyRecord
from verifier.node.journal.store import Journal
from verifier.node.logs import event
from verifier.node.metrics import Metrics, observability_app
from verifier.node.settings import MetricsSettings, Settings
from verifier.node.startup import open_services
from verifier.protocol.signatures import SigningKey

T = TypeVar("T")
_SIGNALS = signal.SIGTERM, signal.SIGINT


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # they are the node's


@asynccontextmanager
async def _serving(app: Starlette, where: MetricsSettings) -> AsyncIterator[str]:
    try:
        family = socket.AF_INET6 if ":" in where.host else socket.AF_INET
        listener = socket.create_server((where.host, where.port), family=family)
    except OSError as error:
        raise BadInput(f"cannot serve metrics on {where.host}:{where.port}: {error.strerror}") from None
    server = _Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))
    with listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{where.host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            await serving


async def run_node(settings: Settings, key: SigningKey, stop: asyncio.Event) -> None:
    """Until `stop` is set and the node has drained."""
    if not settings.profiles:
        raise BadInput("the settings name no Profile to serve; add a [[profiles]] table")
    metrics = Metrics()
    node: Node | None = None

    def obstacles() -> dict[str, str]:
        return node.admission.obstacles() if node else {"starting": "the chain has not been reached yet"}

    async def serve(journal: Journal) -> None:
        nonlocal node
        async with (
            _serving(observability_app(metrics, obstacles), settings.metrics) as address,
            open_services(settings, key, journal, metrics) as services,
        ):
            await _check_profiles(services)
            node = Node(services)
            event("started", operator=settings.operator, chain_id=settings.chain.id, metrics=address)
            await node.run(stop)

    with Journal(settings.state_dir) as journal:
        is_at_risk = any(record.at_risk for record in journal.open_duties())
        serving, stopping = asyncio.create_task(serve(journal)), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
            if serving.done() or node or is_at_risk:  # otherwise it is still starting, with nothing to drain
                await serving
        finally:
            await cancel(serving, stopping)
    event("stopped")


async def _check_profiles(services: Services) -> None:
    """A wrong Profile stops the start, unless stopping would abandon a duty."""
    if not await services.on_disk(services.journal.open_duties):
        for key in services.models.configured:
            await services.models.verifier(key)


async def run_duty(settings: Settings, key: SigningKey, task_id: bytes) -> DutyRecord:
    with Journal(settings.state_dir) as journal:
        async with open_services(settings, key, journal, Metrics()) as services:
            return await Node(services).serve_one(task_id)


def with_signals(main: Callable[[asyncio.Event], Awaitable[T]]) -> T:
    """The first signal sets the event. A second ends the process at once, which the journal survives."""

    async def run() -> T:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def on_signal() -> None:
            event("stopping once no duty is at risk; signal again to stop now")
            stop.set()
            for number in _SIGNALS:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)

        for number in _SIGNALS:
            loop.add_signal_handler(number, on_signal)
        return await main(stop)

    return asyncio.run(run())
