"""A real node in the test's own event loop, beside scripted peers on a devnet."""

import asyncio
import functools
import threading
import time
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from support.waiting import until
from verifier.devnet.chain.params import Params
from verifier.devnet.commit import Generation, Worker, commit_task
from verifier.devnet.net import Devnet
from verifier.devnet.nodes import write_node
from verifier.devnet.peers import Script
from verifier.devnet.soak.tasks import Sort, make_task
from verifier.errors import EngineFault
from verifier.network.chain.client import Chain
from verifier.network.chain.heights import FIRM_SECONDS
from verifier.network.hedge import cancel
from verifier.node.journal.views import duty_status
from verifier.node.keys import Keyring
from verifier.node.settings import load_settings
from verifier.node.startup import open_node
from verifier.protocol.generation import FinishReason
from verifier.task.data import TaskData

PARAMS = Params(
    block_seconds=None, commit_window_blocks=60, reveal_window_blocks=60, self_rescue_margin_blocks=1
)
LONG = {"commit_window_blocks": 900, "reveal_window_blocks": 900}  # where no test waits for a deadline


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
        self.may_load = threading.Event()  # cleared, the model stays cold after a start
        self.may_load.set()

    def loaded(self):
        self.may_load.wait()
        return self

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
    def __init__(self, net, verifier, folder, more, firm_seconds):
        self.net, self.verifier = net, verifier
        net.add_profile(verifier.model)
        self.folder = write_node(net, folder, [verifier.model], more)
        self.address, self.settings = self.folder.address, load_settings(self.folder.config)
        self.peers = [net.add_peer(), net.add_peer()]
        self.engine, self.worker = SharedEngine(verifier.scorer), Worker()
        self.keys = [self.folder.operator.service_key]  # that the node holds when it starts
        self.node = None
        self._chain = functools.partial(Chain, firm_seconds=firm_seconds, timeout=30)
        self._random = np.random.default_rng(0)
        self._running = AsyncExitStack()

    async def start(self):
        with mock.patch("verifier.node.startup.Chain", self._chain):
            opening = open_node(self.settings, Keyring(self.keys), lambda *_: self.engine.loaded())
            self.node = await self._running.enter_async_context(opening)
        self._running.push_async_callback(cancel, asyncio.create_task(self.node.run(asyncio.Event())))

    async def stop(self):
        """Where it stands, without a drain."""
        await self._running.aclose()

    until = staticmethod(until)

    async def ready(self):
        await until(lambda: not self.node.fitness.obstacles())

    def task(self, sort=Sort.HONEST):
        return make_task(self.verifier, self.worker, sort, self._random)

    def greedy_task(self, prompt=b"an honest prompt", ordered=None):
        """Each token is the model's first choice. It is honest unless the user `ordered` another prompt."""
        verifier, prompt, generated = self.verifier, np.array(list(prompt), np.uint32), [65][len(prompt) :]

        def scored(tokens):
            prefill = verifier.prefill(prompt, np.array(tokens, np.uint32))
            return prefill.values(verifier.scorer.submit(prefill.request).result())

        for _ in range(12):
            generated.append(int(scored([*generated, 0]).top_ids[-1, 0]))
        generation = Generation(
            input=ordered or verifier.tokenizer.decode(prompt).encode(),
            prompt_ids=prompt,
            generated_ids=generated,
            values=scored(generated),
            output=verifier.tokenizer.output_text(generated).encode(),
            finish_reason=FinishReason.MAX_OUTPUT_TOKENS,
            max_output_tokens=len(generated),
            is_chat=False,
        )
        return commit_task(generation, verifier.model.profile, self.worker)

    def assign(self, sort=Sort.HONEST, peers=("vote", "vote"), withheld=(), **script):
        """Each of `peers` is an action, which `script` completes, or a whole Script."""
        task = sort if isinstance(sort, TaskData) else self.task(sort)
        for peer, plan in zip(self.peers, peers, strict=True):
            peer.scripts[task.facts.task_id] = plan if isinstance(plan, Script) else Script(plan, **script)
        selected = [self.address, *(peer.address for peer in self.peers)]
        return self.net.submit(task, selected, withheld=withheld, dispatcher=0)

    def record(self, task_id, verify_round=1):
        """From the running duty, or else from the journal."""
        key = task_id.hex(), verify_round
        duty = self.node.duties.get(key)
        return duty.record if duty else self.node.services.journal.duty(*key)

    def step(self, task_id, verify_round=1):
        record = self.record(task_id, verify_round)
        return record and record.step

    async def reached(self, task_id, step, verify_round=1):
        await until(lambda: self.step(task_id, verify_round) == step)
        return self.record(task_id, verify_round)

    def status(self, task_id):
        return duty_status(self.settings.state_dir, task_id.hex())

    def skip_to(self, height):
        self.net.step(max(0, height - self.net.height))

    async def finished(self, task_id, verify_round=1):
        """What the chain's ledger says of us, once the node has closed the duty and done its chores."""
        await self.net.closed(task_id, verify_round)
        seen = self.net.ledger.duty(task_id, self.address, verify_round)
        await until(lambda: (record := self.record(task_id, verify_round)) and record.outcome)
        if duty := self.node.duties.get((task_id.hex(), verify_round)):
            await duty.done.wait()
        assert not seen.conflicts and not seen.early_salts
        return seen

    async def settled(self, task_id, verify_round=1):
        """Our record once nothing is left to do. The blocks until settlement are made at once."""
        await self.finished(task_id, verify_round)
        while not self.net.chain.find(task_id).finality_height:
            self.net.step()
        await until(lambda: (task_id.hex(), verify_round) not in self.node.duties)
        return self.record(task_id, verify_round)


@asynccontextmanager
async def rig(
    verifier, folder, *, more="", start=True, block_seconds=0.04, firm_seconds=FIRM_SECONDS, **params
):
    async with Devnet(folder / "net", replace(PARAMS, **params)) as net:
        made = Rig(net, verifier, folder / "node", more, firm_seconds)
        blocks = asyncio.create_task(make_blocks_when_idle(net, block_seconds))
        try:
            if start:
                await made.start()
                await made.ready()
            yield made
        finally:
            made.engine.may_load.set()
            await made.stop()
            blocks.cancel()
