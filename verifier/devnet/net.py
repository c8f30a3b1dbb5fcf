"""A whole local network in one event loop: a chain behind its endpoints, and its Builders."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from starlette.routing import BaseRoute

from verifier.devnet.accuser import Accuser
from verifier.devnet.builder.app import serve_builder
from verifier.devnet.builder.ingress import Builder
from verifier.devnet.builder.store import WorkerObjects
from verifier.devnet.chain import identity
from verifier.devnet.chain.endpoints import ChainFaults, Endpoint
from verifier.devnet.chain.history import History
from verifier.devnet.chain.hub import BuilderNode
from verifier.devnet.chain.keys import Participant, Rotation
from verifier.devnet.chain.machine import Chain, Event
from verifier.devnet.chain.params import Params
from verifier.devnet.chain.rest import gateway
from verifier.devnet.chain.rules import Effect, Refused, Rule, demand, found, no_effect
from verifier.devnet.chain.state import Round, Task
from verifier.devnet.chain.transactions import Transactions
from verifier.devnet.faults import BuilderFaults, Part
from verifier.devnet.ledger import Ledger
from verifier.devnet.peers import Operator, Peer, Script
from verifier.devnet.serving import serve
from verifier.models.profiles import ModelProfile
from verifier.protocol.bundles import Bundle
from verifier.task.data import TaskData

PLENTY = 10**12  # uusdc


class Devnet:
    """`async with Devnet(folder) as net`. The folder holds the Builders' TLS keys."""

    def __init__(
        self, folder: Path, params: Params | None = None, *, builders: int = 3, endpoints: int = 2
    ) -> None:
        self.chain = Chain(params or Params())
        self.chain_id = self.params.chain_id
        self.faults = ChainFaults()
        self.ledger = Ledger(self.chain)
        self.transactions = Transactions(self.chain, self.ledger.saw)
        self.extra_routes: list[BaseRoute] = []  # served beside the chain's, if added before the start
        self._folder = folder
        self._history = History(self.chain)
        self._objects: dict[bytes, WorkerObjects] = {}
        self._worker_values: dict[bytes, Bundle] = {}
        self._openings: dict[tuple[bytes, int], Round | Refused | None] = {}  # None until its block
        self._tasks_of_worker: Counter[str] = Counter()
        self._dispatchers = count()
        self._new_block = asyncio.Event()
        self._stack = AsyncExitStack()
        self.accuser = Accuser(self.chain, self.ledger, self._worker_values)
        self.builders = [Builder(self.chain, self.ledger, self._objects) for _ in range(builders)]
        self.endpoints = [Endpoint(self._history, self.transactions, self.faults) for _ in range(endpoints)]
        self.chain.watchers.append(self._follow)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for index, builder in enumerate(self.builders):
                await self._serve_builder(stack, builder, self._folder / f"builder-{index}.pem")
            for index, endpoint in enumerate(self.endpoints):
                app, is_down = gateway(endpoint), partial(self._is_down, index)
                app.router.routes += self.extra_routes
                endpoint.url = await stack.enter_async_context(serve(app, is_down))
            if seconds := self.params.block_seconds:
                self._timer = asyncio.get_running_loop().call_later(seconds, self._tick, seconds)
                stack.callback(lambda: self._timer.cancel())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def params(self) -> Params:
        return self.chain.params

    @property
    def height(self) -> int:
        return self.chain.height

    @property
    def chain_urls(self) -> list[str]:
        return [endpoint.url for endpoint in self.endpoints]

    # Genesis and governance. All of these take effect at once.

    def add_profile(self, model: ModelProfile) -> None:
        self.chain.hub.add_profile(model)

    def fund(self, address: str, amount: int = PLENTY) -> None:
        self.chain.hub.fund(address, amount)

    def add_verifier(
        self, operator: Operator | None = None, *, bond: int = PLENTY, fees: int = PLENTY
    ) -> Operator:
        """Registered, bonded, funded, and declared for every Profile added so far."""
        operator, hub = operator or Operator(), self.chain.hub
        demand(operator.address not in hub.nodes, f"{operator.address} is already registered")
        hub.enrol(operator.address, operator.service_key.public_key, bond)
        hub.fund(operator.address, PLENTY)
        hub.fund(operator.service_key.address, fees)
        return operator

    def add_peer(self, script: Script | None = None) -> Peer:
        """The ledger counts its faults, but the chain never jails it or reserves its bond."""
        operator = self.add_verifier()
        self.chain.hub.nodes[operator.address].immune = True
        return Peer(self.chain, operator, script or Script())

    def pardon(self, operator: str) -> None:
        """Wipe an operator's jails and ban, so that a soak can go on after a fault."""
        node = self.chain.hub.node(operator)
        node.jail_count, node.banned = 0, False

    def rotate(self, operator: str, service_pubkey: bytes, *, at: int) -> None:
        """Schedule a rotation for any height, with no proof and no wait of two epochs."""
        self.chain.hub.node(operator).pending = Rotation(service_pubkey, self.height, at)

    def revoke(self, operator: str) -> None:
        identity.revoke(self.chain.hub, operator, self.chain.hub.node(operator).nonce, reason=1)()

    def set_params(self, **changes: Any) -> None:
        """A Task that is already recorded keeps the parameters that it froze."""
        self.chain.hub.params = replace(self.params, **changes)
        self.chain.params_version += 1

    def seat_builders(self, places: Collection[int]) -> None:
        """From now on only these of `builders` are in office. A recorded Task keeps its own."""
        demand(places, "the Builder set cannot be empty")
        seated = {self.builders[place].address for place in places}
        self.chain.hub.departed = frozenset(self.chain.hub.builders.keys() - seated)

    def reset(self) -> None:
        """Start again from a new genesis, with the same chain id, addresses and participants."""
        for part in (self.chain, self._history, self.transactions):
            part.reset()
        for rows in (self._objects, self._worker_values, self._openings, self.ledger.duties):
            rows.clear()

    # Tasks.

    def submit(
        self,
        task: TaskData,
        verifiers: Sequence[str] | None = None,
        *,
        withheld: Iterable[Part] = (),
        dispatcher: int | None = None,
        receipt_delay: int = 0,
    ) -> bytes:
        """Record a Task and its Worker's receipt in the next block, and give the Builders its data.

        They announce it, and the chain draws among the raised hands. Named `verifiers` are instead selected
        in that same block. Returns the Task's id.
        """
        facts, hub = task.facts, self.chain.hub
        first = next(self._dispatchers) if dispatcher is None else dispatcher
        record = partial(self.chain.record, facts, verifiers, dispatcher=first, receipt_delay=receipt_delay)
        self._open(facts.task_id, 1, record)
        self._objects[facts.task_id] = WorkerObjects(task, withheld)
        if task.values:
            self._worker_values[facts.task_id] = task.values
        self._tasks_of_worker[facts.worker_address] += 1
        if key := task.worker_public_key:
            hub.workers[facts.worker_address] = Participant(facts.worker_address, key, hub.height)
        return facts.task_id

    def withhold(self, task_id: bytes, *parts: Part) -> None:
        """From now on no Builder has these parts of this Task, and all have the rest."""
        found(self._objects.get(task_id), "task").withheld = set(parts)

    def challenge(self, task_id: bytes, verifiers: Sequence[str] | None = None) -> None:
        """Open round 2 in the next block, for nothing. No Builder announces it, but peers raise hands."""
        self._open(task_id, 2, partial(self.chain.challenge, task_id, verifiers))

    async def selected(self, task_id: bytes, verify_round: int = 1) -> Round:
        """Wait for the draw. If it took nobody, the round's `selected` is empty."""
        return await self._when(task_id, verify_round, lambda one: self.height >= one.clock.selection)

    async def closed(self, task_id: bytes, verify_round: int = 1) -> Round:
        """Wait for a round to close. One that nobody was selected for closes at its assignment deadline."""
        return await self._when(task_id, verify_round, lambda one: one.closed_height)

    async def settled(self, task_id: bytes) -> Task:
        """Wait for pay and faults."""
        await self._when(task_id, 1, lambda _: True)
        task = found(self.chain.find(task_id), "task")
        await self._until(lambda: task.finality_height)
        return task

    # Blocks.

    async def blocks(self, count: int = 1) -> None:
        """Wait for this many more blocks."""
        target = self.height + count
        await self._until(lambda: self.height >= target)

    def step(self, blocks: int = 1) -> None:
        """Make blocks now, even on a stalled chain."""
        for _ in range(blocks):
            self._history.step()
        self._new_block.set()
        self._new_block = asyncio.Event()

    def heal(self) -> None:
        """Turn off every fault of the Builders, the endpoints and the chain."""
        for builder in self.builders:
            builder.faults = BuilderFaults()
        for endpoint in self.endpoints:
            endpoint.heal()
        self.faults.stalled = self.faults.round_2_breaks_active_tasks = False
        self.faults.endpoints_down = set()

    async def _serve_builder(self, stack: AsyncExitStack, builder: Builder, key_file: Path) -> None:
        pin = await stack.enter_async_context(serve_builder(builder, key_file))
        listed = BuilderNode(builder.address, builder.identity.key.public_key, 1, builder.url, pin)
        self.chain.hub.builders[builder.address] = listed

    def _is_down(self, endpoint: int) -> bool:
        return endpoint in self.faults.endpoints_down

    def _tick(self, seconds: float) -> None:
        """A block that a busy loop has delayed is not made up for, so that no window is cut short."""
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick, seconds)
        if not self.faults.stalled:
            self.step()

    async def _until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await self._new_block.wait()

    async def _when(self, task_id: bytes, verify_round: int, holds: Callable[[Round], object]) -> Round:
        """Raises what the round's block refused."""
        key = task_id, verify_round
        await self._until(lambda: self._openings.get(key, True))
        opened = self._openings.get(key) or self.chain.round(*key)  # a transaction may have opened it
        if isinstance(opened, Refused):
            raise opened
        await self._until(partial(holds, opened))
        return opened

    def _open(self, task_id: bytes, verify_round: int, rule: Rule) -> None:
        """What can be refused now is raised now."""
        key = task_id, verify_round
        demand(key not in self._openings, f"round {verify_round} was opened already")
        rule()
        self._openings[key] = None

        def in_block() -> Effect:
            try:
                rule()()
                self._openings[key] = self.chain.tasks[task_id].rounds[verify_round]
            except Refused as refusal:
                self._openings[key] = refusal
            return no_effect

        self.chain.send(in_block)

    def _follow(self, event: Event, round_: Round) -> None:
        task_id, worker = round_.facts.task_id, round_.facts.worker_address
        if event != Event.PRUNED or not self._openings.pop(round_.seat, None) or round_.number != 1:
            return
        del self._objects[task_id]
        self._worker_values.pop(task_id, None)
        self._tasks_of_worker[worker] -= 1
        if not self._tasks_of_worker[worker]:
            del self._tasks_of_worker[worker]
            self.chain.hub.workers.pop(worker, None)
