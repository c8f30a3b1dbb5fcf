"""A node as a process: its start, its signals, and the two ways to run it."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from verifier.errors import BadInput, Unavailable
from verifier.network.hedge import cancel
from verifier.node.daemon import Node
from verifier.node.drain import patience
from verifier.node.fitness.troubles import Troubles
from verifier.node.journal.record import DutyRecord
from verifier.node.journal.store import Journal
from verifier.node.keys import Keyring
from verifier.node.logs import event
from verifier.node.metrics import Metrics
from verifier.node.reporting.endpoints import open_endpoints
from verifier.node.settings import Settings
from verifier.node.startup import duties_at_risk, open_services
from verifier.node.waiting import Background, persist

T = TypeVar("T")
_SIGNALS = signal.SIGTERM, signal.SIGINT
_CLOSING_SECONDS = 60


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
    # Closing waits for threads, which a disk or a driver that hangs would hold for ever.
    watchdog = threading.Timer(_CLOSING_SECONDS, os._exit, [1])
    watchdog.daemon = True
    is_up = asyncio.Event()

    async def serve(journal: Journal) -> bool:
        async with _started(settings, keys, journal, mistake, started or time.monotonic()) as node:
            is_up.set()
            is_drained = await node.run(stop)
            watchdog.start()
            return is_drained

    with ExitStack() as stack:
        stack.callback(watchdog.cancel)
        journal = stack.enter_context(Journal(settings.state_dir))
        at_risk = duties_at_risk(journal)
        wait = _stored_patience(journal.meta(), at_risk) if at_risk else 0
        serving, stopping = asyncio.create_task(serve(journal)), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([serving], timeout=wait)
            is_drained = await serving if serving.done() or is_up.is_set() else not at_risk
        finally:
            await cancel(serving, stopping)
    event("stopped", logging.INFO if is_drained else logging.ERROR, drained=is_drained)
    return is_drained


@asynccontextmanager
async def _started(
    settings: Settings, keys: Keyring, journal: Journal, mistake: str | None, started: float
) -> AsyncIterator[Node]:
    at_risk = duties_at_risk(journal)
    metrics, troubles = Metrics(), Troubles(must_run=bool(at_risk))
    metrics.obstacles = lambda: troubles.found | {"starting": "the chain has not been reached yet"}
    metrics.gauges = lambda: {"at_risk": len(at_risk)}
    with troubles.tolerating("settings"):
        if mistake or not settings.profiles:
            raise BadInput(mistake or "the settings name no Profile to serve; add a [[profiles]] table")
    if mistake:  # now, since it may be what keeps the node from the chain
        event("starting despite the settings, since a duty is open", logging.ERROR, error=mistake)
    async with (
        open_endpoints(settings.metrics, metrics, troubles) as address,
        open_services(settings, keys, journal, metrics, troubles) as services,
        Background() as background,
    ):
        # A wrong Profile ends the start. With a duty open, the model's load reports it instead.
        for key in () if at_risk else services.models.configured:
            with suppress(Unavailable):
                await services.models.verifier(key)
        node = Node(services, keys)
        event("started", operator=settings.operator, chain_id=settings.chain.id, metrics=address)
        background.start(_time_the_start(node, started))
        yield node


def _stored_patience(meta: dict[str, str], records: list[DutyRecord]) -> float:
    """A drain's, by what the journal last heard of the chain."""
    height = max([int(meta.get("height", 0)), *(record.selected_height or 0 for record in records)])
    return patience(records, height, float(meta.get("block_seconds", 1)))


async def _time_the_start(node: Node, started: float) -> None:
    models = node.services.models
    for key in models.configured:
        while not models.is_loaded(key):
            await asyncio.sleep(0.05)
        await persist(partial(models.score_a_token, key), "a first score", on=Exception, longest_pause=30)
    node.reporting.start_seconds = round(time.monotonic() - started, 2)
    event("first score", seconds_since_start=node.reporting.start_seconds)


async def run_duty(settings: Settings, keys: Keyring, task_id: bytes, stop: asyncio.Event) -> DutyRecord:
    """After `stop`, it still waits for the duty, but no longer than a drain would."""

    async def serve(journal: Journal) -> DutyRecord:
        troubles = Troubles(must_run=bool(duties_at_risk(journal)))
        async with open_services(settings, keys, journal, Metrics(), troubles) as services:
            return await Node(services, keys).serve_one(task_id)

    with Journal(settings.state_dir) as journal:
        serving, stopping = asyncio.create_task(serve(journal)), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([serving], timeout=_stored_patience(journal.meta(), duties_at_risk(journal)))
            if not serving.done():
                raise Unavailable("stopped before the duty had ended; run the command again to take it up")
            return serving.result()
        finally:
            await cancel(serving, stopping)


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
