"""The daemon against its engine alone: a real `verifier run` process on a devnet, beside scripted peers."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from verifier.bench.tasks import commit
from verifier.devnet.chain.params import Params
from verifier.devnet.ledger import Entry
from verifier.devnet.net import Devnet
from verifier.devnet.nodes import NodeFolder, write_node
from verifier.engine.interface import Request
from verifier.errors import BadInput, EngineFault
from verifier.task.data import TaskData
from verifier.task.pipeline import Verifier

BLOCK_SECONDS, IDLE_TASKS = 1.0, 5
PARAMS = Params(
    block_seconds=BLOCK_SECONDS,
    open_verify_builder_proposal_window_blocks=6,
    self_rescue_margin_blocks=1,
    commit_window_blocks=1000,
    reveal_window_blocks=1000,
    objective_forgery_slash_bps=0,  # or the bond would hold only 33 duties
)
_NO_CAP = "[duties]\nmax_at_risk = 1_000_000\nmax_at_risk_at_first = 1_000_000\n"


@dataclass(frozen=True)
class NodeReport:
    tasks: int
    task_tokens: int
    engine_tokens_per_second: float
    daemon_tokens_per_second: float  # from the first selection to the last commit
    share_of_engine: float
    node_cpu_ms_per_task: float  # the node's own process, from announcement to closed round
    block_seconds: float
    idle_model_seconds: float
    idle_selection_to_commit_seconds: float


def _time_engine(verifier: Verifier, requests: list[Request]) -> float:
    started = time.perf_counter()
    for future in [verifier.scorer.submit(request) for request in requests]:
        future.result()
    return time.perf_counter() - started


async def _cpu_seconds(node: NodeFolder, client: httpx.AsyncClient) -> float:
    families = text_string_to_metric_families((await client.get(f"{node.metrics_url}/metrics")).text)
    return next((family.samples[0].value for family in families if family.name == "process_cpu_seconds"), 0.0)


async def _time_daemon(
    verifier: Verifier,
    device: str | None,
    idle: list[TaskData],
    load: list[TaskData],
    in_flight: int,
    folder: Path,
) -> tuple[float, float, float]:
    """Seconds from selection to commit when idle, seconds for the whole load, and the node's CPU for it."""
    model = replace(verifier.model, model_dir=verifier.folder)
    async with (
        Devnet(folder / "network", PARAMS) as net,
        httpx.AsyncClient(trust_env=False) as client,
    ):
        net.add_profile(model)
        node = write_node(net, folder / "node", [model], _NO_CAP)
        net.accuser.state_dirs.clear()  # its work would be taken from the engine's cores
        net.add_peer()
        net.add_peer()
        room = asyncio.Semaphore(in_flight)

        async def play(task: TaskData) -> Entry:
            async with room:
                task_id = net.submit(task)
                if not (await net.selected(task_id)).selected:
                    raise BadInput("the node raised no hand in time; lower --in-flight or --tokens")
                await net.closed(task_id)
            return net.ledger.duty(task_id, node.address)

        def span(*duties: Entry) -> float:
            return max(duty.first_commit_at or np.inf for duty in duties) - min(
                duty.selected_at for duty in duties
            )

        command = [
            sys.executable,
            "-m",
            "verifier",
            "run",
            "--config",
            str(node.config),
            *["--device", device or ""] * bool(device),
        ]
        with (folder / "log").open("wb") as log, subprocess.Popen(command, stderr=log) as process:
            try:
                while await node.obstacles(client):
                    if process.poll() is not None:
                        raise EngineFault(f"the node did not start: {(folder / 'log').read_text()[-500:]}")
                    await net.blocks()
                latency = median([span(await play(task)) for task in idle])
                before = await _cpu_seconds(node, client)
                seconds = span(*await asyncio.gather(*map(play, load)))
                await net.blocks(2)
                return latency, seconds, await _cpu_seconds(node, client) - before
            finally:
                process.kill()


def run_node_benchmark(
    verifier: Verifier,
    device: str | None,
    tasks: int,
    tokens: int,
    in_flight: int,
    announce: Callable[[str], None],
) -> NodeReport:
    """Each Task is `tokens` random prompt tokens and as many output tokens, so that none shares a prefix."""
    random, vocabulary = np.random.default_rng(0), verifier.tokenizer.backend.get_vocab_size()
    sequences = [
        tuple(random.integers(3, vocabulary, (2, tokens), np.uint32)) for _ in range(IDLE_TASKS + tasks)
    ]
    requests = [
        Request(prompt, output, verifier.model.profile.required_top_k) for prompt, output in sequences
    ]
    with verifier:
        announce("Timing the engine alone")
        committed = [commit(verifier, (prompt, output)) for prompt, output in sequences]
        model_seconds = median(_time_engine(verifier, [request]) for request in requests[:IDLE_TASKS])
        engine_seconds = _time_engine(verifier, requests[IDLE_TASKS:])
    announce("Timing the daemon")
    with tempfile.TemporaryDirectory(prefix="verifier-bench-") as folder:
        latency, seconds, cpu = asyncio.run(
            _time_daemon(
                verifier, device, committed[:IDLE_TASKS], committed[IDLE_TASKS:], in_flight, Path(folder)
            )
        )
    return NodeReport(
        tasks=tasks,
        task_tokens=2 * tokens,
        engine_tokens_per_second=round(2 * tokens * tasks / engine_seconds),
        daemon_tokens_per_second=round(2 * tokens * tasks / seconds),
        share_of_engine=round(engine_seconds / seconds, 3),
        node_cpu_ms_per_task=round(1000 * cpu / tasks, 1),
        block_seconds=BLOCK_SECONDS,
        idle_model_seconds=round(model_seconds, 3),
        idle_selection_to_commit_seconds=round(latency, 3),
    )
