"""The demo: an honest and a cheating Worker, from announcement to settlement with three real nodes."""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from verifier.devnet.accuser import receipt_folder
from verifier.devnet.chain.params import VERIFIERS_PER_ROUND, Params
from verifier.devnet.chain.state import Round
from verifier.devnet.commit import Generation, commit_task
from verifier.devnet.kinds import WorkerKind
from verifier.devnet.net import Devnet
from verifier.devnet.nodes import running_node, write_node
from verifier.devnet.worker import GeneratingWorker
from verifier.engine.factory import engine_factory
from verifier.engine.interface import EngineConfig
from verifier.errors import EngineFault
from verifier.models.folder import verified_folder
from verifier.node.daemon import Node
from verifier.node.settings import load_settings
from verifier.task.pipeline import Verifier
from verifier.task.receipt import Receipt, read_receipt

PROMPT = "Explain in two sentences why the sky is blue."
KINDS = WorkerKind.HONEST, WorkerKind.OTHER_MODEL
PARAMS = Params(
    block_seconds=0.2,
    open_verify_builder_proposal_window_blocks=12,
    self_rescue_margin_blocks=1,
    commit_window_blocks=900,
    reveal_window_blocks=300,
)
_ANNOUNCEMENTS = 10  # of one answer. On a busy machine a hand can come too late, and then nobody is drawn
_READY_BLOCKS = 3000


@dataclass(frozen=True)
class DemoRound:
    worker: WorkerKind
    output: str
    receipts: list[Receipt]  # one for each Verifier
    outcome: str
    heights: dict[str, int]
    pay: list[int]  # in uusdc, for each Verifier


async def _until_ready(net: Devnet, nodes: list[Node]) -> None:
    for _ in range(_READY_BLOCKS):
        obstacles = [reason for node in nodes for reason in node.fitness.obstacles().values()]
        if not (obstacles or any(node.fitness.at_risk for node in nodes)):
            return
        await net.blocks()
    raise EngineFault(f"a Verifier is not ready for a duty: {'; '.join(obstacles)}")


async def _receipt(node: Node, task_id: bytes) -> Receipt:
    if duty := node.duties.get((task_id.hex(), 1)):
        await duty.done.wait()
    folder = receipt_folder(node.services.settings.state_dir, task_id, 1)
    if not folder.exists():
        raise EngineFault("a Verifier did not finish its duty in time")
    return read_receipt(folder)


async def _round(net: Devnet, nodes: list[Node], verifier: Verifier, made: Generation) -> Round:
    for _ in range(_ANNOUNCEMENTS):
        await _until_ready(net, nodes)
        task_id = net.submit(commit_task(made, verifier.model.profile))
        if (await net.selected(task_id)).selected:
            return await net.closed(task_id)
    raise EngineFault("the three Verifiers never raised their hands in time")


def _settle(
    net: Devnet, kind: WorkerKind, made: Generation, closed: Round, receipts: list[Receipt]
) -> DemoRound:
    """Nothing happens in the windows for a challenge and for value evidence, so their blocks come at once."""
    task = net.chain.task(closed.facts.task_id)
    while not task.finality_height:
        net.step()
    heights = {
        "announced": closed.clock.opened,
        "selected": closed.selected_height,
        "all committed": closed.reveal_height,
        "all revealed": closed.closed_height,
        "settled": task.finality_height,
    }
    pay = [closed.pay.get(receipt.verifier_address, 0) for receipt in receipts]
    return DemoRound(kind, made.output.decode(), receipts, str(closed.verdict), heights, pay)


async def run_demo(
    verifier: Verifier, device: str | None, announce: Callable[[str], None]
) -> list[DemoRound]:
    """The three nodes have their own keys and journals, and share one engine to save memory."""
    model = replace(verifier.model, model_dir=verifier.folder)
    async with AsyncExitStack() as stack:
        engine = engine_factory("supervised", partial(verified_folder, model))(
            EngineConfig(verifier.folder, device)
        )
        stack.callback(engine.close)
        announce("Two Workers are generating, token by token...")
        await asyncio.to_thread(lambda: engine.info)
        worker = GeneratingWorker(verifier.tokenizer, model.profile.required_top_k, device)
        generations = [worker.generate(PROMPT, kind, max_tokens=48) for kind in KINDS]

        announce("Starting a chain, three Builders and three Verifiers on loopback...")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="verifier-demo-")))
        net = await stack.enter_async_context(Devnet(folder / "network", PARAMS))
        net.add_profile(model)
        nodes = []
        for index in range(VERIFIERS_PER_ROUND):
            made = write_node(net, folder / f"node-{index}", [model])
            node = running_node(load_settings(made.config), made.operator, lambda *_: engine)
            nodes.append(await stack.enter_async_context(node))
        played = []
        for kind, generation in zip(KINDS, generations, strict=True):
            announce(f"The {kind} Worker's Task: handraises, the draw, scoring, commits and reveals...")
            closed = await _round(net, nodes, verifier, generation)
            receipts = [await _receipt(node, closed.facts.task_id) for node in nodes]
            played.append((kind, generation, closed, receipts))
    return [_settle(net, *one) for one in played]
