"""`devnet up`: a network with places for real nodes, scripted peers, and a Worker."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from verifier.devnet.chain.params import Params
from verifier.devnet.chain.state import Round
from verifier.devnet.control import control_routes
from verifier.devnet.desk import Desk, Listener
from verifier.devnet.kinds import WorkerKind
from verifier.devnet.net import Devnet
from verifier.devnet.nodes import NodeFolder, write_node
from verifier.network.hedge import cancel
from verifier.node.waiting import Background
from verifier.task.pipeline import Verifier

# Windows of a minute and of half a minute leave time to stop and restart a node by hand.
PARAMS = Params(
    commit_window_blocks=120,
    reveal_window_blocks=60,
    self_rescue_margin_blocks=1,
    verifier_candidate_window_min=21,  # so that the idle peers never take a real node's place in it
)
KINDS = WorkerKind.HONEST, WorkerKind.HONEST, WorkerKind.FORGED_TOKENS, WorkerKind.OTHER_MODEL


async def _report(desk: Desk, round_: Round, kind: WorkerKind, on_event: Listener) -> None:
    task_id, real = round_.facts.task_id, desk.real_verifiers(round_)
    named = {"task_id": task_id.hex()}
    on_event({"event": "submitted", **named, "worker": kind})
    await desk.net.closed(task_id)
    conduct = " ".join(map(round_.conduct, real)) or "not selected"
    on_event({"event": "closed", **named, "verdict": round_.verdict, "node": conduct})
    if real:
        await desk.net.settled(task_id)
        on_event({"event": "settled", **named, "pay": sum(round_.pay.get(one, 0) for one in real)})


async def run_network(
    verifier: Verifier,
    folder: Path,
    params: Params,
    stop: asyncio.Event,
    on_started: Callable[[Devnet, NodeFolder], None],
    on_event: Listener,
    *,
    tasks: int | None,
    every: float,
    assign: bool,
) -> None:
    """With `assign`, Tasks go straight to the operator made here, whether or not its node is running."""
    model = replace(verifier.model, model_dir=verifier.folder)
    net, background = Devnet(folder / "network", params), Background()
    net.add_profile(model)
    desk = Desk(net, verifier)

    def on_placed(round_: Round, kind: WorkerKind) -> None:
        background.start(_report(desk, round_, kind, on_event))

    async def work(node: NodeFolder) -> None:
        """An answer that drew nobody, as when the node was busy, is offered again as a new Task."""
        for kind in islice(cycle(KINDS), tasks):
            answer, is_taken = await desk.answer(kind), False
            while not is_taken:
                while not (assign or desk.is_heard):
                    await net.blocks()
                if assign and net.chain.hub.nodes[node.address].banned:
                    return on_event({"event": "banned", "operator": node.address})
                round_ = await desk.place(answer, kind, node.address if assign else None)
                on_placed(round_, kind)
                is_taken = bool(round_.selected)
                await asyncio.sleep(every)
        return None

    net.extra_routes += control_routes(desk, on_placed)
    async with net, background:
        node = write_node(net, folder, [model])
        on_started(net, node)
        working, stopping = asyncio.create_task(work(node)), background.start(stop.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()  # a Worker that cannot run the model ends the devnet, and says why
            await stopping
        finally:
            await cancel(working)
