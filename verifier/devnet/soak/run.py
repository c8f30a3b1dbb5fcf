"""The soak: Tasks flow while nodes are killed and faults come and go, and every duty is judged."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from random import Random

import httpx

from verifier.devnet.chain.params import Params
from verifier.devnet.net import Devnet
from verifier.devnet.nodes import write_node
from verifier.devnet.soak.chaos import Chaos
from verifier.devnet.soak.disk import small_disk
from verifier.devnet.soak.judge import Mark
from verifier.devnet.soak.mishaps import PATIENCE_SECONDS, Mishaps, holds_within
from verifier.devnet.soak.orders import Orders
from verifier.devnet.soak.process import NodeProcess
from verifier.devnet.soak.retention import Retention
from verifier.devnet.tiny import write_tiny_model
from verifier.network.hedge import cancel, together
from verifier.task.pipeline import Verifier

# These hold a restart with a slow load on a small, busy machine. Faster blocks would only cost more polling.
LONG_WINDOWS = Params(
    block_seconds=1,
    commit_window_blocks=60,
    reveal_window_blocks=40,
    open_verify_builder_proposal_window_blocks=5,
    self_rescue_margin_blocks=1,
    verify_open_deadline_blocks=10,
    verifier_candidate_window_min=5,
    challenge_open_window_blocks=10,
    max_evidence_retention_blocks=150,
    objective_forgery_slash_bps=10,  # so that the bond holds every unsettled duty
    tombstone_jail_count_threshold=10**6,  # so that the run goes on, and counts every fault
)
DEFAULT_WINDOWS = replace(LONG_WINDOWS, block_seconds=1.25, commit_window_blocks=20, reveal_window_blocks=10)
_RECEIPT_SECONDS = 60  # for the last receipts, at the end
_SETTINGS = "[duties]\nmax_at_risk = 1000\nmax_at_risk_at_first = 1000\nmin_free_disk_bytes = 1_000_000\n"


@dataclass(frozen=True)
class Plan:
    tasks: int
    seed: int = 0
    faults: bool = False
    params: Params = LONG_WINDOWS
    nodes: int = 3
    patch: str = ""  # Python to run in each node first


@dataclass(frozen=True)
class Report:
    tasks: int
    duties: int  # of the real nodes
    revealed: int  # Tasks on which every selected node revealed
    reported: int  # Tasks on which a node's report of bad data was confirmed
    missed: int  # duties that the chain jails for, and that true conduct could have saved
    wrong: int  # duties whose conduct or verdict was not the one that the Task called for
    conflicting: int  # duties for which two different commits or reveals were seen, on any route
    early_salts: int
    evidence_lost: int  # reveals whose evidence was not on disk to the end of its retention
    unsavable: int  # duties that the peers doomed
    audited: int  # reveals whose leaves were opened and searched for a contradiction
    reordered: int  # Tasks that drew nobody, and are not among `tasks`
    kills: int
    seconds: int
    memory_megabytes: list[float]  # of the node that is never killed, by tenths
    kill_points: dict[str, int]
    faults: dict[str, int]
    task_sorts: dict[str, int]
    peer_actions: dict[str, int]
    troubles: list[str]

    @property
    def is_clean(self) -> bool:
        return not (self.missed or self.wrong or self.conflicting or self.early_salts or self.evidence_lost)


class _Soak:
    def __init__(
        self,
        plan: Plan,
        net: Devnet,
        verifier: Verifier,
        nodes: Sequence[NodeProcess],
        diary: Path,
        announce: Callable[[str], None],
    ) -> None:
        self._plan, self._net, self._nodes, self._diary, self._announce = plan, net, nodes, diary, announce
        self._orders = Orders(net, verifier, nodes, plan.seed, plan.faults, self._raise_alarm)
        self._chaos = Chaos(net, Random(plan.seed))
        self._mishaps = Mishaps(net, Random(plan.seed), self._note)
        state_dirs = {node.address: node.state_dir for node in nodes}
        self._retention = Retention(net.chain, state_dirs)
        net.accuser.state_dirs.update(state_dirs)
        self._memory: list[float] = []
        self._calm = asyncio.Event()

    async def run(self) -> None:
        """Whichever part fails first ends the others."""
        running = [asyncio.create_task(work) for work in (self._drive(), *map(self._watch, self._nodes))]
        try:
            for finished in (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0]:
                finished.result()
        finally:
            await cancel(*running)

    async def _drive(self) -> None:
        for node in self._nodes:
            if not await holds_within(PATIENCE_SECONDS, lambda: not node.obstacles):  # noqa: B023
                raise node.failure(f"never became ready ({', '.join(node.obstacles)})")
        await together(self._play(), *([self._make_trouble()] if self._plan.faults else []))
        await holds_within(_RECEIPT_SECONDS, lambda: self._retention.is_whole)
        await self._net.blocks()  # for the accuser
        self._retention.close()

    async def _play(self) -> None:
        tasks, orders = self._plan.tasks, self._orders
        playing: set[asyncio.Task[None]] = set()
        try:
            for number in range(1, tasks + 1):
                playing.add(asyncio.create_task(orders.play(number, await orders.next_sort())))
                await self._net.blocks()
                for finished in [task for task in playing if task.done()]:
                    playing.remove(finished)
                    finished.result()
                if number % max(1, tasks // 10) == 0:
                    self._memory += filter(None, [self._nodes[-1].resident_megabytes()])
                    kills = self._mishaps.kill_points.total()
                    self._announce(f"{number} Tasks, {kills} kills, {len(orders.troubles)} troubles")
            self._calm.set()
            await asyncio.gather(*playing)
        finally:
            await cancel(*playing)

    async def _make_trouble(self) -> None:
        """The last node is never restarted, so that its memory can be watched."""
        chaos = asyncio.create_task(self._chaos.run(self._note))
        try:
            await together(
                *(
                    self._mishaps.befall(node, self._calm, may_restart=node is not self._nodes[-1])
                    for node in self._nodes
                )
            )
            if chaos.done():
                chaos.result()
        finally:
            await cancel(chaos)

    async def _watch(self, node: NodeProcess) -> None:
        async with httpx.AsyncClient(trust_env=False, timeout=3) as client:
            while True:
                node.obstacles = await node.folder.obstacles(client)
                if node.exit_code is not None and not node.may_end:
                    raise node.failure(f"ended by itself with code {node.exit_code}")
                if node is self._nodes[-1]:
                    self._retention.look()
                await asyncio.sleep(0.5)

    def _note(self, text: str) -> None:
        with self._diary.open("a") as diary:
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            print(f"{now} block {self._net.height}: {text}", file=diary)

    def _raise_alarm(self, text: str) -> None:
        self._note(text)
        self._announce(text)

    def report(self, seconds: int) -> Report:
        orders, mishaps, ledger = self._orders, self._mishaps, self._net.ledger
        totals = [ledger.totals[node.address] for node in self._nodes]
        flagged = [
            f"Task {entry.task_id.hex()} of {entry.operator}: {', '.join(findings)}"
            for entry in ledger.troubles
            if (
                findings := [
                    *entry.conflicts,
                    *entry.contradictions,
                    *map("salt by {}".format, entry.early_salts),
                ]
            )
        ]
        return Report(
            tasks=orders.sorts.total(),
            duties=orders.marks.total(),
            revealed=orders.revealed,
            reported=orders.reported,
            missed=orders.marks[Mark.MISSED],
            wrong=orders.marks[Mark.WRONG] + sum(one.contradicted for one in totals),
            conflicting=sum(one.conflicting for one in totals),
            early_salts=sum(one.early_salts for one in totals),
            evidence_lost=len(self._retention.lost),
            unsavable=orders.marks[Mark.UNSAVABLE],
            audited=sum(one.audited for one in totals),
            reordered=orders.reordered,
            kills=mishaps.kill_points.total(),
            seconds=seconds,
            memory_megabytes=self._memory,
            kill_points=dict(mishaps.kill_points),
            faults=dict(self._chaos.counts + mishaps.counts),
            task_sorts=dict(orders.sorts),
            peer_actions=dict(orders.peer_actions),
            troubles=[*orders.troubles, *flagged, *self._retention.lost],
        )


async def run_soak(folder: Path, plan: Plan, announce: Callable[[str], None]) -> Report:
    """Raises SoakFailure if a node ends by itself, or stays unfit for duty."""
    started, folder = time.monotonic(), folder.absolute()
    async with AsyncExitStack() as stack:
        verifier = stack.enter_context(Verifier(write_tiny_model(folder / "model"), device="cpu"))
        disk = stack.enter_context(
            small_disk(folder / "node-0/state", 256 << 20) if plan.faults else nullcontext()
        )
        if plan.faults and not disk:
            announce("This system allows no private mount, so the full disk is left out.")
        net = await stack.enter_async_context(Devnet(folder / "network", plan.params))
        net.add_profile(verifier.model)
        urls, nodes = net.chain_urls, []
        if plan.faults:
            net.endpoints[0].password = secrets.token_hex(8)
            urls[0] = net.endpoints[0].url_with_password
        for index in range(plan.nodes):
            made = write_node(net, folder / f"node-{index}", [verifier.model], _SETTINGS, urls)
            nodes.append(NodeProcess(made, None if index else disk, plan.patch))
            await stack.enter_async_context(nodes[-1].running())
        await asyncio.to_thread(lambda: verifier.scorer.info)
        soak = _Soak(plan, net, verifier, nodes, folder / "faults.log", announce)
        await soak.run()
        return soak.report(round(time.monotonic() - started))
