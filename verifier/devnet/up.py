"""`devnet up`: a network with one place for a real node, two scripted peers, and a Worker."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import httpx

from verifier.devnet.chain.params import Params
from verifier.devnet.commit import Generation, Worker, commit_task
from verifier.devnet.kinds import PROMPTS, WorkerKind
from verifier.devnet.net import Devnet
from verifier.devnet.nodes import NodeFolder, write_node
from verifier.devnet.peers import Script
from verifier.node.waiting import Background, in_own_thread
from verifier.protocol.judgment import Verdict
from verifier.task.pipeline import Verifier

# Windows of a minute and of half a minute leave time to stop and restart a node by hand.
PARAMS = Params(commit_window_blocks=120, reveal_window_blocks=60, self_rescue_margin_blocks=1)
KINDS = WorkerKind.HONEST, WorkerKind.HONEST, WorkerKind.FORGED_TOKENS, WorkerKind.OTHER_MODEL


async def run_network(
    verifier: Verifier,
    folder: Path,
    stop: asyncio.Event,
    on_started: Callable[[Devnet, NodeFolder], None],
    on_event: Callable[[dict[str, object]], None],
    *,
    tasks: int | None,
    every: float,
    assign: bool,
) -> None:
    """With `assign`, Tasks go straight to the three Verifiers, whether or not the node is running."""
    model = replace(verifier.model, model_dir=verifier.folder)
    async with (
        Devnet(folder / "network", PARAMS) as net,
        httpx.AsyncClient(trust_env=False) as client,
        Background() as background,
    ):
        net.add_profile(model)
        node, peers = write_node(net, folder, [model]), [net.add_peer(), net.add_peer()]
        on_started(net, node)

        async def report(task_id: bytes) -> None:
            closed = await net.closed(task_id)
            conduct = (
                closed.conduct(node.address).name.lower()
                if node.address in closed.selected
                else "not selected"
            )
            on_event(
                {"event": "closed", "task_id": task_id.hex(), "verdict": closed.verdict, "node": conduct}
            )

        async def work() -> None:
            generate, workers = (
                await in_own_thread(lambda: _generator(verifier)),
                {kind: Worker() for kind in KINDS},
            )
            for number in islice(count(), tasks):
                kind = KINDS[number % len(KINDS)]
                generation = await asyncio.to_thread(generate, number, kind)
                while not assign and await node.obstacles(client):
                    await net.blocks()
                task = commit_task(generation, model.profile, workers[kind])
                for peer in peers:
                    peer.script = Script(
                        vote=Verdict.REJECT if kind == WorkerKind.OTHER_MODEL else Verdict.PASS
                    )
                task_id = net.submit(
                    task, [node.address, *(peer.address for peer in peers)] if assign else None
                )
                await net.selected(task_id)
                on_event({"event": "submitted", "task_id": task_id.hex(), "worker": kind})
                background.start(report(task_id))
                await asyncio.sleep(every)

        background.start(work())
        await stop.wait()


def _generator(verifier: Verifier) -> Callable[[int, WorkerKind], Generation]:
    from verifier.devnet.worker import GeneratingWorker

    worker = GeneratingWorker(verifier.tokenizer, verifier.model.profile.required_top_k, "cpu")
    return lambda number, kind: worker.generate(PROMPTS[number % len(PROMPTS)], kind, 48, 0.7, seed=number)
