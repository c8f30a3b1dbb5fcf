"""The soak: Tasks flow while nodes are killed and faults come and go, and the chain's ledger is the judge."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import httpx
import numpy as np

from verifier.devnet.chain.params import Params
from verifier.devnet.chain.state import Conduct
from verifier.devnet.commit import Worker
from verifier.devnet.net import Devnet
from verifier.devnet.nodes import write_node
from verifier.devnet.soak.chaos import Chaos, in_shuffled_rounds
from verifier.devnet.soak.process import ANY_TIME, NodeProcess, small_disk
from verifier.devnet.soak.tasks import Sort, make_task
from verifier.devnet.tiny import write_tiny_model
from verifier.network.hedge import together
from verifier.node.journal.record import Step
from verifier.node.waiting import Background
from verifier.task.pipeline import Verifier

# The windows must hold a restart or two on a small, busy machine: 45 s to commit and 30 s to reveal.
PARAMS = Params(
    block_seconds=0.25,
    commit_window_blocks=180,
    reveal_window_blocks=120,
    open_verify_builder_proposal_window_blocks=5,
    self_rescue_margin_blocks=1,
    verify_open_deadline_blocks=10,
    challenge_open_window_blocks=20,
    max_evidence_retention_blocks=300,
    tombstone_jail_count_threshold=10**6,  # so that the run goes on, and counts every fault
)
IN_FLIGHT, TASKS_PER_KILL, TASKS_PER_FAULT = 5, 4, 4
_SORTS = [Sort.HONEST] * 30 + [Sort.HOSTILE_VALUES] * 5 + list(Sort)
_SETTINGS = "[duties]\nmax_at_risk = 1000\nmin_free_disk_bytes = 1_000_000\n"


@dataclass
class Report:
    tasks: int = 0
    revealed: int = 0  # Tasks on which all three nodes revealed
    reported: int = 0  # Tasks on which they reported bad data instead
    missed: int = 0  # duties that the chain would jail for
    conflicting: int = 0  # duties for which two different commits or reveals were seen, on any route
    early_salts: int = 0
    kills: int = 0
    seconds: int = 0
    memory_megabytes: list[float] = field(default_factory=list)  # of the node that is never killed, by tenths
    kill_points: dict[str, int] = field(default_factory=dict)
    faults: dict[str, int] = field(default_factory=dict)
    task_sorts: dict[str, int] = field(default_factory=dict)

    @property
    def is_clean(self) -> bool:
        return not (self.missed or self.conflicting or self.early_salts)


class _Soak:
    def __init__(
        self, net: Devnet, verifier: Verifier, nodes: list[NodeProcess], seed: int, faults: bool
    ) -> None:
        self.report, self.sorts = Report(), Counter[str]()
        self._net, self._verifier, self._nodes, self._faults = net, verifier, nodes, faults
        self._random, self._seed = Random(seed), seed % 2**64
        self._workers = [Worker() for _ in range(4)]
        steps = [step for step in Step if net.bus or step != Step.RAISED]
        points = [ANY_TIME, *(f"{moment} {step}" for step in steps for moment in ("before", "after"))]
        self._points = in_shuffled_rounds(points, Random(seed))
        self._sorts = in_shuffled_rounds(_SORTS if faults else [Sort.HONEST], Random(seed))
        self._room = asyncio.Semaphore(IN_FLIGHT)
        self._armed = 0

    def _is_armed_for(self, step: Step) -> bool:
        return any(node.armed and node.armed.endswith(step) for node in self._nodes)

    async def arm_kills(self, client: httpx.AsyncClient, number: int) -> None:
        """The last node is never killed, so that its memory can be watched."""
        for node in self._nodes[:-1]:
            is_due = self._armed <= number / TASKS_PER_KILL and not node.armed
            if is_due and not {"starting", "model"} & await node.folder.obstacles(client):
                node.arm(next(self._points))
                self._armed += 1

    async def launch(self, number: int, background: Background) -> asyncio.Task[None]:
        await self._room.acquire()
        # A kill that waits for a rare step is given a Task that leads there.
        rare = self._is_armed_for(Step.REPORTED) and number % 2
        sort = Sort.OUTSIDE_VOCABULARY if rare else next(self._sorts)
        by_hand = self._is_armed_for(Step.RAISED) or self._random.random() < 0.5
        return background.start(self._play(number, sort, bool(self._net.bus) and by_hand))

    async def _play(self, number: int, sort: Sort, by_hand: bool) -> None:
        net, addresses = self._net, [node.folder.address for node in self._nodes]
        if sort.ends_at_the_deadline:
            self._room.release()
        # If too few hands go up, as while a node restarts, the Task is ordered again and assigned directly.
        for attempt, verifiers in enumerate([None, addresses] if by_hand else [addresses]):
            random = np.random.default_rng([self._seed, number, attempt])
            task = await asyncio.to_thread(make_task, self._verifier, self._workers[number % 4], sort, random)
            task_id = net.submit(task, verifiers, withheld=["output"] if sort == Sort.UNSERVED else [])
            if (closed := await net.closed(task_id)).selected:
                break
        conducts = {closed.conduct(address) for address in addresses}
        self.report.tasks += 1
        self.report.revealed += conducts == {Conduct.REVEALED}
        self.report.reported += Conduct.EXCUSED in conducts
        self.sorts[sort] += 1
        if not sort.ends_at_the_deadline:
            self._room.release()


async def run_soak(
    folder: Path, tasks: int, seed: int, faults: bool, announce: Callable[[str], None]
) -> Report:
    started, folder, kills = time.monotonic(), folder.absolute(), Counter[str]()
    async with AsyncExitStack() as stack:
        verifier = stack.enter_context(Verifier(write_tiny_model(folder / "model"), device="cpu"))
        await asyncio.to_thread(lambda: verifier.scorer.info)
        disk = stack.enter_context(
            small_disk(folder / "node-0/state", 256 << 20) if faults else nullcontext()
        )
        if faults and not disk:
            announce("This system allows no private mount, so the full disk is left out.")
        net = await stack.enter_async_context(Devnet(folder / "network", PARAMS))
        client = await stack.enter_async_context(httpx.AsyncClient(trust_env=False))
        net.add_profile(verifier.model)
        folders = [
            write_node(net, folder / f"node-{index}", [verifier.model], _SETTINGS) for index in range(3)
        ]
        nodes = [NodeProcess(made, kills, None if index else disk) for index, made in enumerate(folders)]
        soak, chaos = _Soak(net, verifier, nodes, seed, faults), Chaos(net, nodes, disk, Random(seed))
        report = soak.report

        async def drive() -> None:
            while any(await together(*(made.obstacles(client) for made in folders))):
                await net.blocks()
            async with Background() as background:
                playing = []
                for number in range(tasks):
                    if faults:
                        await soak.arm_kills(client, number)
                    playing.append(await soak.launch(number, background))
                    if faults and number % TASKS_PER_FAULT == 1:
                        await net.blocks(4)  # so that the last fault has met the Tasks in flight
                        await chaos.strike()
                    if (number + 1) % max(1, tasks // 10) == 0:
                        report.memory_megabytes += filter(None, [nodes[-1].resident_megabytes()])
                        announce(
                            f"{number + 1} Tasks, {kills.total()} kills, {len(net.ledger.troubles)} troubles"
                        )
                await asyncio.gather(*playing)

        background = await stack.enter_async_context(Background())
        running = [background.start(work) for work in (drive(), *(node.keep_running() for node in nodes))]
        for finished in (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0]:
            finished.result()
        for trouble in net.ledger.troubles:
            announce(
                f"trouble: {trouble.task_id.hex()} {trouble.operator} {trouble.conduct} {trouble.conflicts}"
            )
        for totals in net.ledger.totals.values():
            report.missed += totals.faults
            report.conflicting += totals.conflicting
            report.early_salts += totals.early_salts
    report.kills, report.seconds = kills.total(), round(time.monotonic() - started)
    report.kill_points, report.faults, report.task_sorts = dict(kills), dict(chaos.counts), dict(soak.sorts)
    return report
