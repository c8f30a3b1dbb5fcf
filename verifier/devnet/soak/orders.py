"""Ordering the soak's Tasks, choosing who may verify each, and judging the nodes when its round closes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from random import Random

import numpy as np

from verifier.devnet.chain.machine import Event
from verifier.devnet.chain.params import VERIFIERS_PER_ROUND
from verifier.devnet.chain.state import Conduct, Round
from verifier.devnet.commit import Worker
from verifier.devnet.net import Devnet
from verifier.devnet.peers import Script
from verifier.devnet.soak.chaos import in_shuffled_rounds
from verifier.devnet.soak.judge import Case, Mark
from verifier.devnet.soak.mishaps import PATIENCE_SECONDS
from verifier.devnet.soak.process import NodeProcess, SoakFailure
from verifier.devnet.soak.tasks import Sort, make_task
from verifier.protocol.judgment import Verdict
from verifier.task.pipeline import Verifier

_CALM = [Sort.HONEST, Sort.OTHER_VALUES]
_HOSTILE = [Sort.HONEST] * 17 + [Sort.OTHER_VALUES] * 3 + [Sort.HOSTILE_VALUES, *Sort]
_MAX_IN_HAND = 14  # Tasks that wait for a node's hand or commit; a busy machine is given fewer, not buried
_BACK_OFF_BLOCKS = 3  # for each time that a Task has drawn nobody


class Orders:
    """Every duty comes from a hand that its node raised, so every miss is the node's own broken promise."""

    def __init__(
        self,
        net: Devnet,
        verifier: Verifier,
        nodes: Sequence[NodeProcess],
        seed: int,
        faults: bool,
        announce: Callable[[str], None],
    ) -> None:
        self.marks: Counter[Mark] = Counter()
        self.sorts: Counter[str] = Counter()
        self.peer_actions: Counter[str] = Counter()
        self.revealed = self.reported = self.reordered = 0
        self.troubles: list[str] = []
        self._net, self._verifier, self._nodes, self._announce = net, verifier, nodes, announce
        self._seed, self._faults = seed % 2**64, faults
        self._sorts = in_shuffled_rounds(_HOSTILE if faults else _CALM, Random(seed))
        self._workers = [Worker() for _ in range(4)]
        self._peers = [net.add_peer(Script(raises_hand=False)) for _ in range(VERIFIERS_PER_ROUND - 1)]
        self._windows: dict[bytes, list[str]] = {}  # by Task id
        self._room = asyncio.Semaphore(_MAX_IN_HAND)
        net.chain.watchers.append(self._fix_the_window)

    async def next_sort(self) -> Sort:
        """Waits until there is room for the Task, which `play` must then be given."""
        await self._room.acquire()
        return next(self._sorts)

    async def play(self, number: int, sort: Sort) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                task_id, scripts = await self._order(number, sort)
        except TimeoutError:
            states = "; ".join(f"{node.name}: {', '.join(node.obstacles) or 'ready'}" for node in self._nodes)
            raise SoakFailure(f"no node raised a hand for {PATIENCE_SECONDS} s ({states})") from None
        round_ = self._net.chain.round(task_id, 1)
        awaited = set(round_.selected) - scripts.keys() if sort.is_sound else set()
        while awaited - round_.commits.keys() - round_.reports.keys() and not round_.closed_height:
            await self._net.blocks()
        self._room.release()
        await self._net.closed(task_id)
        self._judge(Case(round_, sort, {name: scripts[name] for name in round_.selected if name in scripts}))

    async def _order(self, number: int, sort: Sort) -> tuple[bytes, dict[str, Script]]:
        """A Task that draws no node, as while one restarts, is ordered again."""
        net, worker = self._net, self._workers[number % len(self._workers)]
        for attempt in count():
            random = np.random.default_rng([self._seed, number, attempt])
            task = await asyncio.to_thread(make_task, self._verifier, worker, sort, random)
            while all(node.obstacles for node in self._nodes):
                await net.blocks()
            task_id = net.submit(task, withheld=sort.withheld)
            scripts = self._cast(task_id, sort, Random(random.random()))
            if (await net.selected(task_id)).selected:
                return task_id, scripts
            self.reordered += 1
            await net.blocks(min(attempt, 5) * _BACK_OFF_BLOCKS)
        raise AssertionError

    def _cast(self, task_id: bytes, sort: Sort, random: Random) -> dict[str, Script]:
        """Nodes that are not ready are in every window, since they must know better than to raise a hand."""
        ready = [node.address for node in self._nodes if not node.obstacles]
        wanted = random.choice((1, 1, 2, 3, 3) if self._faults else (3,))
        cast = random.sample(ready, min(wanted, len(ready)))
        peers = self._peers[: VERIFIERS_PER_ROUND - len(cast)]
        left_out = set(ready) - set(cast) if random.random() < 0.85 else set()
        nodes = [node.address for node in self._nodes if node.address not in left_out]
        self._windows[task_id] = nodes + [peer.address for peer in peers]
        for peer in peers:
            peer.scripts[task_id] = self._script(sort, random)
        return {peer.address: peer.scripts[task_id] for peer in peers}

    def _script(self, sort: Sort, random: Random) -> Script:
        honest = Script(vote=sort.verdict)
        if not self._faults:
            return honest
        vote = (
            random.choice((Verdict.PASS, Verdict.PASS, Verdict.REJECT)) if not sort.is_sound else sort.verdict
        )
        scripts = replace(honest, vote=vote), Script("report"), Script("silent")
        [script] = random.choices(scripts, (14, 1, 1) if sort.is_sound else (3, 2, 1))
        window = self._net.params.commit_window_blocks
        return replace(script, delay=random.choice((0, 0, 0, 0, 1, 1, 1, 2, 3, window // 3)))

    def _fix_the_window(self, event: Event, round_: Round) -> None:
        if event == Event.OPENED:
            window = self._windows.pop(round_.facts.task_id)
            round_.eligible = [operator for operator in round_.eligible if operator in window]

    def _judge(self, case: Case) -> None:
        round_ = case.round_
        nodes = [node for node in self._nodes if node.address in round_.selected]
        conducts = {round_.conduct(node.address) for node in nodes}
        self.revealed += conducts == {Conduct.REVEALED}
        self.reported += Conduct.EXCUSED in conducts
        self.sorts[case.sort] += 1
        self.peer_actions.update(script.action for script in case.scripts.values())
        for node in nodes:
            mark, reason = case.judge(node.address)
            self.marks[mark] += 1
            if reason:
                peers = [f"{script.action} after {script.delay}" for script in case.scripts.values()]
                self.troubles.append(
                    f"{mark}: {node.name} on Task {round_.facts.task_id.hex()} ({case.sort}; peers: "
                    f"{', '.join(peers) or 'nodes'}; selected in block {round_.selected_height}): {reason}"
                )
                self._announce(self.troubles[-1])
