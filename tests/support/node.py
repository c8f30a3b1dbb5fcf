"""A real node in the test's own event loop, beside scripted peers on a devnet."""

import asyncio
import functools
import time
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import numpy as np

from verifier.devnet.chain.params import Params
from verifier.devnet.commit import Worker
from verifier.devnet.net import Devnet
from verifier.devnet.nodes import running_node, write_node
from verifier.devnet.peers import Script
from verifier.devnet.soak.tasks import Sort, make_task
from verifier.errors import EngineFault
from verifier.node.journal.views import duty_status
from verifier.node.settings import load_settings

PARAMS = Params(
    block_seconds=None, commit_window_blocks=60, reveal_window_blocks=60, self_rescue_margin_blocks=1
)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


class SharedEngine:
    """The tests' shared engine, with switches."""

    replicas = ()

    def __init__(self, scorer):
        self.scorer, self.info = scorer, scorer.info
        self.ready, self.tokens_per_second = True, 1e6
        self.faults = 0  # how many more requests fail
        self.requests = []

    def submit(self, request):
        self.requests.append(request)
        if self.faults <= 0:
            return self.scorer.submit(request)
        self.faults -= 1
        future = Future()
        future.set_exception(EngineFault("out of memory"))
        return future

    def close(self):
        pass


async def make_blocks_when_idle(net, seconds):
    """A block waits until this loop has nothing else to do, so that a busy machine shortens no window."""

    async def is_busy():
        started = time.thread_time()
        for _ in range(8):
            await asyncio.sleep(0)
        return time.thread_time() - started > 0.001

    while True:
        await asyncio.sleep(seconds)
        for _ in range(200):
            if not await is_busy():
                break
        if not net.faults.stalled:
            net.step()


class Rig:
    def __init__(self, net, verifier, folder, more):
        self.net, self.verifier = net, verifier
        net.add_profile(verifier.model)
        self.folder = write_node(net, folder, [verifier.model], more)
        self.address, self.settings = self.folder.address, load_settings(self.folder.config)
        self.peers = [net.add_peer(), net.add_peer()]
        self.engine, self.worker = SharedEngine(verifier.scorer), Worker()
        self.node = None
        self._random = np.random.default_rng(0)
        self._running = AsyncExitStack()

    async def start(self):
        node = running_node(self.settings, self.folder.operator, lambda *_: self.engine)
        self.node = await self._running.enter_async_context(node)

    async def stop(self):
        await self._running.aclose()

    async def until(self, holds):
        while not holds():
            await asyncio.sleep(0.01)

    async def ready(self):
        await self.until(lambda: not self.node.admission.obstacles())

    def task(self, sort=Sort.HONEST):
        return make_task(self.verifier, self.worker, sort, self._random)

    def assign(self, sort=Sort.HONEST, peers=("vote", "vote"), withheld=(), **script):
        task = self.task(sort)
        for peer, action in zip(self.peers, peers, strict=True):
            peer.scripts[task.facts.task_id] = Script(action, **script)
        return self.net.submit(
            task, [self.address, *(peer.address for peer in self.peers)], withheld=withheld
        )

    def step(self, task_id, verify_round=1):
        duty = self.node.duties.get((task_id.hex(), verify_round))
        return duty and duty.record.step

    def status(self, task_id):
        return duty_status(self.settings.state_dir, task_id.hex())

    async def finished(self, task_id, verify_round=1):
        """What the chain's ledger says of us, once the node has closed the duty too."""
        await self.net.closed(task_id, verify_round)
        seen = self.net.ledger.duty(task_id, self.address, verify_round)
        journal = self.node.services.journal
        await self.until(lambda: (duty := journal.duty(task_id.hex(), verify_round)) and duty.outcome)
        await self.until(lambda: not self.step(task_id, verify_round))
        assert not seen.conflicts and not seen.early_salts
        return seen


@asynccontextmanager
async def rig(verifier, folder, *, bus=False, more="", start=True, block_seconds=0.04, **params):
    async with Devnet(folder / "net", replace(PARAMS, **params), bus=bus) as net:
        made = Rig(net, verifier, folder / "node", more)
        blocks = asyncio.create_task(make_blocks_when_idle(net, block_seconds))
        try:
            if start:
                await made.start()
                await made.ready()
            yield made
        finally:
            await made.stop()
            blocks.cancel()
