"""What befalls one node, one thing at a time. It must be fit for duty again before the next."""

import asyncio
import signal
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from random import Random

import httpx

from verifier.devnet.net import Devnet
from verifier.devnet.soak.chaos import in_shuffled_rounds
from verifier.devnet.soak.process import NodeProcess
from verifier.node.journal.record import Step

PATIENCE_SECONDS = 240  # for anything that a node must do by itself
_ARMED_SECONDS = 20  # after which a kill that waits for a rare step comes anyway
_ANY_TIME = "at any time"
_STEPS = [step for step in Step if step not in (Step.ASSIGNED, Step.UNANSWERED)]
_POINTS = [_ANY_TIME, *(f"{moment} {step}" for step in _STEPS for moment in ("before", "after"))]
# Each replaces a piece of the settings file.
_MISTAKES = {
    "a misspelt setting": ("[duties]", "[duties]\nmax_at_riks = 2"),
    "a line that is not TOML": ("[metrics]", "[metrics]\nport 9464"),
    "a missing CA file": ("[chain]", '[chain]\nca_file = "nowhere.pem"'),
    "a malformed endpoint": ("endpoints = [", 'endpoints = ["http://127.0.0.1:99999", '),
}
_BUSY_PORT = "a busy metrics port"


async def holds_within(seconds: float, holds: Callable[[], object]) -> bool:
    give_up_at = time.monotonic() + seconds
    while not holds() and time.monotonic() < give_up_at:
        await asyncio.sleep(0.1)
    return bool(holds())


class Mishaps:
    def __init__(self, net: Devnet, random: Random, announce: Callable[[str], None]) -> None:
        self.counts: Counter[str] = Counter()
        self.kill_points: Counter[str] = Counter()
        self._net, self._random, self._announce = net, random, announce
        self._points = in_shuffled_rounds(_POINTS, random)
        self._mistakes = in_shuffled_rounds([*_MISTAKES, _BUSY_PORT], random)
        self._window_seconds = net.params.commit_window_blocks * (net.params.block_seconds or 0)

    async def befall(self, node: NodeProcess, stop: asyncio.Event, *, may_restart: bool) -> None:
        """Until `stop` is set and the node is sound again."""
        kinds: list[Callable[[NodeProcess], Awaitable[None]]] = [
            self._kill_engine,
            partial(self._for_a_while, "log blocked", node.log_blocked),
            partial(self._for_a_while, "writes failing", node.writes_failing),
        ]
        if node.disk:
            kinds.append(partial(self._for_a_while, "disk full", node.disk.full))
        if may_restart:
            kinds += [self._restart] * 8 + [self._restart_slowly, self._restart_with_a_mistake] * 2
            kinds += [self._restart_without_writes, self._hang_up]
        order = in_shuffled_rounds(kinds, Random(self._random.random()))
        while not await holds_within(3 if may_restart else 40, stop.is_set):
            await next(order)(node)
            await self._expect(node, "did not become ready again", lambda: not node.obstacles)

    def _note(self, node: NodeProcess, name: str) -> None:
        self.counts[name] += 1
        self._announce(f"{node.name}: {name}")

    async def _expect(self, node: NodeProcess, failure: str, holds: Callable[[], object]) -> None:
        if not await holds_within(PATIENCE_SECONDS, holds):
            raise node.failure(f"{failure} (obstacles: {', '.join(node.obstacles) or 'none'})")

    async def _kill_engine(self, node: NodeProcess) -> None:
        self._note(node, "engine fault")
        node.send_engine(signal.SIGKILL)
        await holds_within(3, lambda: node.obstacles)

    async def _for_a_while(
        self, name: str, fault: Callable[[], AbstractContextManager[None]], node: NodeProcess
    ) -> None:
        """Afterwards it has time to store what it holds in memory. No design survives a kill before that."""
        self._note(node, name)
        with fault():
            await asyncio.sleep(self._random.uniform(6, 15))
        await asyncio.sleep(5)

    async def _kill(self, node: NodeProcess) -> None:
        node.may_end, point = True, next(self._points)
        if point != _ANY_TIME:
            node.arm(point)
            if not await holds_within(_ARMED_SECONDS, lambda: node.exit_code is not None):
                point = _ANY_TIME
        node.send(signal.SIGKILL)
        if (code := await node.ended()) != -signal.SIGKILL:
            raise node.failure(f"ended by itself with code {code}")
        self.kill_points[point] += 1
        self._announce(f"{node.name}: killed {point}")

    async def _start(self, node: NodeProcess) -> None:
        await node.start()
        node.may_end = False

    async def _restart(self, node: NodeProcess) -> None:
        await self._kill(node)
        await self._start(node)

    async def _restart_slowly(self, node: NodeProcess) -> None:
        await self._restart(node)
        self._note(node, "restart with a slow load")
        await self._expect(node, "started no engine", node.engines)
        await asyncio.sleep(0.3)  # until it runs its own program, its parent's thread would stop with it
        node.send_engine(signal.SIGSTOP)
        try:
            await asyncio.sleep(self._window_seconds / 6)
        finally:
            node.send_engine(signal.SIGCONT)

    async def _restart_with_a_mistake(self, node: NodeProcess) -> None:
        await self._kill(node)
        mistake = next(self._mistakes)
        self._note(node, f"restart with {mistake}")
        with _holding_the_port(node) if mistake == _BUSY_PORT else _editing(node, *_MISTAKES[mistake]):
            await node.start()
            await self._until_idle(node)
            node.send(signal.SIGTERM)  # with no duty open it may have refused to start, which is right
            await self._expect(node, "did not stop", lambda: node.exit_code is not None)
        await self._start(node)

    async def _restart_without_writes(self, node: NodeProcess) -> None:
        await self._kill(node)
        self._note(node, "restart with writes failing")
        await node.start()
        with node.writes_failing():
            await self._until_idle(node)
        if await holds_within(5, lambda: node.exit_code is not None):
            await node.start()
        node.may_end = False

    async def _hang_up(self, node: NodeProcess) -> None:
        self._note(node, "drain on SIGHUP")
        node.may_end = True
        node.send(signal.SIGHUP)
        await self._expect(node, "did not end its drain", lambda: node.exit_code is not None)
        if node.exit_code:
            raise node.failure(f"ended its drain with code {node.exit_code}")
        await self._until_idle(node)
        await self._start(node)

    async def _until_idle(self, node: NodeProcess) -> None:
        """Nothing is mended while a duty is open, so a node that gives up early misses it."""
        chain = self._net.chain
        listed = chain.hub.node(node.address)

        def is_idle() -> bool:
            rounds = (chain.round(*seat) for seat in listed.open_duties.items())
            return not listed.hands and all(node.address in round_.reveals for round_ in rounds)

        await self._net.blocks(self._net.params.verify_open_deadline_blocks)
        await self._expect(node, "kept raising hands", is_idle)


@contextmanager
def _editing(node: NodeProcess, old: str, new: str) -> Iterator[None]:
    sound = node.folder.config.read_text()
    assert old in sound
    node.folder.config.write_text(sound.replace(old, new))
    try:
        yield
    finally:
        node.folder.config.write_text(sound)


@contextmanager
def _holding_the_port(node: NodeProcess) -> Iterator[None]:
    url = httpx.URL(node.folder.metrics_url)
    with socket.create_server((url.host, url.port or 0)):
        yield
