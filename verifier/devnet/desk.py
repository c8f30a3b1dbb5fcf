"""Where `devnet up` takes orders: a Worker that answers them, and scripted peers that know what it did."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from verifier.devnet.chain.params import VERIFIERS_PER_ROUND
from verifier.devnet.chain.state import Round
from verifier.devnet.commit import Generation, Worker, commit_task
from verifier.devnet.kinds import PROMPTS, WorkerKind
from verifier.devnet.net import Devnet
from verifier.devnet.peers import Script
from verifier.node.waiting import in_own_thread
from verifier.protocol.judgment import Verdict
from verifier.task.pipeline import Verifier

if TYPE_CHECKING:
    from verifier.devnet.worker import GeneratingWorker

Listener = Callable[[dict[str, object]], None]
_VOTES = {WorkerKind.OTHER_MODEL: Verdict.REJECT, WorkerKind.QUANTISED: Verdict.INCONCLUSIVE}
_MAX_TOKENS, _TEMPERATURE = 48, 0.7


class Desk:
    """Two peers stand beside the real node in round 1, and three more serve a challenge."""

    def __init__(self, net: Devnet, verifier: Verifier) -> None:
        self.net, self._verifier = net, verifier
        self._companions = [net.add_peer(Script(rounds=(1,))) for _ in range(VERIFIERS_PER_ROUND - 1)]
        self._reserves = [net.add_peer(Script(rounds=(2,))) for _ in range(VERIFIERS_PER_ROUND)]
        self._workers: defaultdict[WorkerKind, Worker] = defaultdict(Worker)
        self._answered = 0
        self._turn = asyncio.Lock()

    @property
    def is_heard(self) -> bool:
        """Whether an announcement would reach a node that may be drawn, whoever registered it."""
        hub, model_id = self.net.chain.hub, self._verifier.model.profile.model_id
        bound = {operator for builder in self.net.builders for operator in builder.bound}
        return any(hub.may_verify(hub.nodes[operator], model_id) for operator in bound & hub.pool.members)

    def real_verifiers(self, round_: Round) -> list[str]:
        return [operator for operator in round_.selected if not self.net.chain.hub.nodes[operator].immune]

    @cached_property
    def _generator(self) -> "GeneratingWorker":
        from verifier.devnet.worker import GeneratingWorker  # which imports torch

        return GeneratingWorker(self._verifier.tokenizer, self._verifier.model.profile.required_top_k, "cpu")

    async def answer(self, kind: WorkerKind) -> Generation:
        async with self._turn:
            number, self._answered = self._answered, self._answered + 1
            order = PROMPTS[number % len(PROMPTS)], kind, _MAX_TOKENS, _TEMPERATURE, number
            return await in_own_thread(lambda: self._generator.generate(*order))

    async def place(
        self, answer: Generation, kind: WorkerKind, assign: str | None = None, hold_until: int = 0
    ) -> Round:
        """Returns after the draw. The peers' commits, and so the reveal phase, wait for `hold_until`."""
        net = self.net
        task = commit_task(answer, self._verifier.model.profile, self._workers[kind], chain_id=net.chain_id)
        task_id = net.submit(task, [assign, *(peer.address for peer in self._companions)] if assign else None)
        for peer in (*self._companions, *self._reserves):
            peer.scripts[task_id] = replace(
                peer.script, vote=_VOTES.get(kind, Verdict.PASS), hold_until=hold_until
            )
        return await net.selected(task_id)
