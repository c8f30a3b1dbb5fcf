"""A node as a process: its signals, its HTTP endpoints, and the two ways to run it."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import uvicorn
from starlette.applications import Starlette

from verifier.errors import BadInput
from verifier.network.hedge import cancel
from verifier.node.daemon import Node
from verifier.node.drain import patience
from verifier.node.journal.record import DutyRecord
from verifier.node.journal.store import Journal
from verifier.node.keys import Keyring
from verifier.node.logs import event
from verifier.node.metrics import Metrics, observability_app
from verifier.node.settings import MetricsSettings, Settings
from verifier.node.startup import duties_at_risk, open_node, open_services
from verifier.node.troubles import Troubles
from verifier.node.waiting import Background, persist

T = TypeVar("T")
_SIGNALS = signal.SIGTERM, signal.SIGINT
_NO_PROFILE = "the settings name no Profile to serve; add a [[profiles]] table"


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # they are the node's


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


async def run_node(
    settings: Settings,
    keys: Keyring,
    stop: asyncio.Event,
    *,
    mistake: str | None = None,
    started: float | None = None,
) -> bool:
    """Until `stop` is set and the node has drained. False if it had to leave a duty open.

    `mistake` is what was wrong with the settings, and `started` the process's start by `time.monotonic`.
    """
    metrics, is_up, started = Metrics(), asyncio.Event(), started or time.monotonic()

    async def serve(journal: Journal, troubles: Troubles, at_risk: list[DutyRecord]) -> bool:
        async with AsyncExitStack() as stack:
            with troubles.tolerating("settings"):
                if mistake or not settings.profiles:
                    raise BadInput(mistake or _NO_PROFILE)
            background = await stack.enter_async_context(Background())
            metrics.obstacles = lambda: troubles.found | {"starting": "the chain has not been reached yet"}
            metrics.gauges = lambda: {"at_risk": len(at_risk)}
            address = await _open_endpoints(settings.metrics, metrics, troubles, stack, background)
            services = await stack.enter_async_context(
                open_services(settings, keys, journal, metrics, troubles)
            )
            if not troubles.must_run:  # a wrong Profile stops the start, unless that would abandon a duty
                for key in services.models.configured:
                    await services.models.verifier(key)
            node = Node(services, keys)
            is_up.set()
            event("started", operator=settings.operator, chain_id=settings.chain.id, metrics=address)
            timing = await stack.enter_async_context(Background())
            timing.start(_time_the_start(node, started))
            return await node.run(stop)

    with Journal(settings.state_dir) as journal:
        troubles = Troubles(must_run=bool(at_risk := duties_at_risk(journal)))
        wait = _patience_at_start(journal.meta(), at_risk) if at_risk else 0
        serving = asyncio.create_task(serve(journal, troubles, at_risk))
        stopping = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not is_up.is_set():
                await asyncio.wait([serving], timeout=wait)
            is_drained = await serving if serving.done() or is_up.is_set() else not troubles.must_run
        finally:
            await cancel(serving, stopping)
    event("stopped", logging.INFO if is_drained else logging.ERROR, drained=is_drained)
    return is_drained


def _patience_at_start(meta: dict[str, str], records: list[DutyRecord]) -> float:
    """For a node that is told to stop with a duty open, before it has reached the chain."""
    height = int(meta.get("height", 0)) or min(record.selected_height or 0 for record in records)
    return patience(records, height, float(meta.get("block_seconds", 1)))


async def _open_endpoints(
    where: MetricsSettings,
    metrics: Metrics,
    troubles: Troubles,
    stack: AsyncExitStack,
    background: Background,
) -> str | None:
    """A port that is busy is tried again, since it is often held by a process that is about to end."""

    async def serve() -> str:
        return await stack.enter_async_context(_serving(observability_app(metrics), where))

    async def serve_later() -> None:
        await persist(serve, "serving metrics", on=BadInput)
        troubles.clear("metrics")

    with troubles.tolerating("metrics"):
        return await serve()
    background.start(serve_later())
    return None


async def _time_the_start(node: Node, started: float) -> None:
    models = node.services.models
    for key in models.configured:
        while not models.is_loaded(key):
            await asyncio.sleep(0.05)
        await persist(partial(models.score_a_token, key), "a first score", on=Exception, longest_pause=30)
    node.reporting.start_seconds = round(time.monotonic() - started, 2)
    event("first score", seconds_since_start=node.reporting.start_seconds)


async def run_duty(settings: Settings, keys: Keyring, task_id: bytes) -> DutyRecord:
    async with open_node(settings, keys) as node:
        return await node.serve_one(task_id)


def with_signals(main: Callable[[asyncio.Event], Awaitable[T]]) -> T:
    """A signal sets the event. A second SIGTERM or SIGINT ends the process, which the journal survives.

    SIGHUP never ends it: a terminal that closes may send several, and says nothing of haste.
    """

    async def run() -> T:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def on_signal(number: signal.Signals) -> None:
            if not stop.is_set():
                event("stopping once no duty is at risk; signal again to stop now", signal=number.name)
            stop.set()
            if number != signal.SIGHUP:
                for hasty in _SIGNALS:
                    loop.remove_signal_handler(hasty)
                    signal.signal(hasty, signal.SIG_DFL)

        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in _SIGNALS if is_under_nohup else (*_SIGNALS, signal.SIGHUP):
            loop.add_signal_handler(number, on_signal, number)
        return await main(stop)

    return asyncio.run(run())
