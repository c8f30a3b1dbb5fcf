"""The demo: an honest and a cheating Worker, each through a whole round with three real nodes."""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from verifier.devnet.chain.params import VERIFIERS_PER_ROUND, Params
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
from verifier.node.journal.record import DutyRecord
from verifier.node.settings import load_settings
from verifier.task.pipeline import Verifier
from verifier.task.receipt import Receipt, read_receipt

PROMPT = "Explain in two sentences why the sky is blue."
KINDS = WorkerKind.HONEST, WorkerKind.OTHER_MODEL
PARAMS = Params(block_seconds=0.2, commit_window_blocks=900, reveal_window_blocks=300)


@dataclass(frozen=True)
class DemoRound:
    worker: WorkerKind
    output: str
    receipts: list[Receipt]  # one for each Verifier
    outcome: str
    heights: dict[str, int]


async def _receipt(net: Devnet, node: Node, task_id: bytes) -> Receipt:
    key = task_id.hex(), 1
    while key in node.duties:
        await net.blocks()
    folder = DutyRecord(*key, "").receipt_folder(node.services.settings.state_dir)
    if not folder.exists():
        raise EngineFault("a Verifier did not finish its duty in time; the log above says why")
    return read_receipt(folder)


async def _round(
    net: Devnet, nodes: list[Node], verifier: Verifier, kind: WorkerKind, made: Generation
) -> DemoRound:
    addresses = [node.services.identity.operator for node in nodes]
    task_id = net.submit(commit_task(made, verifier.model.profile), addresses)
    closed = await net.closed(task_id)
    receipts = [await _receipt(net, node, task_id) for node in nodes]
    heights = {
        "selected": closed.selected_height,
        "all committed": closed.reveal_height,
        "all revealed": closed.closed_height,
    }
    return DemoRound(kind, made.output.decode(), receipts, str(closed.verdict), heights)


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
        return [await _round(net, nodes, verifier, *pair) for pair in zip(KINDS, generations, strict=True)]
