"""A whole local network in one event loop: a chain, three Builders and, if it can, a bus."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Self

from verifier.devnet.builder.app import builder_app
from verifier.devnet.builder.ingress import Builder
from verifier.devnet.builder.store import WorkerObjects
from verifier.devnet.bus.relay import Bus
from verifier.devnet.bus.server import find_nats_server
from verifier.devnet.chain.cosmos_views import Blocks
from verifier.devnet.chain.hub import BuilderNode, Participant
from verifier.devnet.chain.machine import Chain, Event
from verifier.devnet.chain.params import BUILDERS_PER_TASK, Params
from verifier.devnet.chain.rest import gateway
from verifier.devnet.chain.rules import Effect, Refused, demand, found, no_effect
from verifier.devnet.chain.state import Round
from verifier.devnet.chain.transactions import Transactions
from verifier.devnet.faults import BuilderFaults, ChainFaults, Part
from verifier.devnet.ledger import Ledger
from verifier.devnet.peers import Operator, Peer, Script
from verifier.devnet.serving import self_signed, serve
from verifier.models.profiles import ModelProfile
from verifier.task.data import TaskData

PLENTY = 10**12  # uusdc
_CHAIN_ENDPOINTS = 2


class Devnet:
    """`async with Devnet(folder) as net`. Unless `bus` says, it has one if nats-server is on PATH."""

    def __init__(self, folder: Path, params: Params | None = None, *, bus: bool | None = None) -> None:
        self.params = params or Params()
        self.chain_id = self.params.chain_id
        self.chain = Chain(self.params)
        self.faults = ChainFaults()
        self.ledger = Ledger(self.chain)
        self.chain_urls: list[str] = []
        self._folder = folder
        self._objects: dict[bytes, WorkerObjects] = {}
        self.builders = [Builder(self.chain, self.ledger, self._objects) for _ in range(BUILDERS_PER_TASK)]
        has_bus = find_nats_server() is not None if bus is None else bus
        self.bus = Bus(folder, self.chain, self.ledger, self.builders) if has_bus else None
        self._blocks = Blocks()
        self._closings: dict[tuple[bytes, int], asyncio.Future[Round]] = {}
        self._tasks_of_worker: Counter[str] = Counter()
        self._new_block = asyncio.Event()
        self._stack = AsyncExitStack()
        self.chain.watchers.append(self._follow)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            if self.bus:
                await stack.enter_async_context(self.bus.running())
            for index, builder in enumerate(self.builders):
                await self._serve_builder(stack, builder, self._folder / f"builder-{index}.pem")
            app = gateway(self.chain, self._blocks, Transactions(self.chain, self.ledger.saw), self.faults)
            for index in range(_CHAIN_ENDPOINTS):
                is_down = partial(lambda place: place in self.faults.endpoints_down, index)
                self.chain_urls.append(await stack.enter_async_context(serve(app, is_down)))
            if seconds := self.params.block_seconds:
                self._timer = asyncio.get_running_loop().call_later(seconds, self._tick, seconds)
                stack.callback(lambda: self._timer.cancel())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def height(self) -> int:
        return self.chain.height

    def add_profile(self, model: ModelProfile) -> None:
        self.chain.hub.add_profile(model)

    def fund(self, address: str, amount: int = PLENTY) -> None:
        self.chain.hub.fund(address, amount)

    def add_verifier(
        self, operator: Operator | None = None, *, bond: int = PLENTY, fees: int = PLENTY
    ) -> Operator:
        """Registered, bonded, funded, and declared for every Profile added so far, with effect at once."""
        operator, hub = operator or Operator(), self.chain.hub
        demand(operator.address not in hub.nodes, f"{operator.address} is already registered")
        hub.enrol(operator.address, operator.service_key.public_key, bond)
        hub.fund(operator.address, PLENTY)
        hub.fund(operator.service_key.address, fees)
        for model_id in hub.models:
            hub.declare(operator.address, model_id, inference=False, verification=True)()
        return operator

    def add_peer(self, script: Script | None = None) -> Peer:
        """The ledger counts its faults, but the chain never jails it."""
        operator = self.add_verifier()
        self.chain.hub.nodes[operator.address].immune = True
        return Peer(self.chain, operator, script or Script())

    def pardon(self, operator: str) -> None:
        """Wipe an operator's jails and ban, so that a soak can go on after a fault."""
        node = self.chain.hub.node(operator)
        node.jail_count, node.banned = 0, False

    def submit(
        self, task: TaskData, verifiers: Sequence[str] | None = None, *, withheld: Iterable[Part] = ()
    ) -> bytes:
        """Put a Worker's receipt in the next block, and its data on the Builders. Returns the Task id.

        Named operators are selected in that same block. Otherwise the Task is announced on the bus, or
        without one, three eligible operators are drawn in that block.
        """
        facts, hub = task.facts, self.chain.hub
        self._open(facts.task_id, 1, partial(self.chain.accept_receipt, facts, self._assigned(verifiers)))
        self._objects[facts.task_id] = WorkerObjects(task, withheld)
        self._tasks_of_worker[facts.worker_address] += 1
        if task.worker_public_key:
            hub.workers[facts.worker_address] = Participant(
                facts.worker_address, task.worker_public_key, hub.height
            )
        return facts.task_id

    def withhold(self, task_id: bytes, *parts: Part) -> None:
        """From now on no Builder has these parts of this Task, and all have the rest."""
        found(self._objects.get(task_id), "task").withheld = set(parts)

    def challenge(self, task_id: bytes, verifiers: Sequence[str] | None = None) -> None:
        """Open round 2 in the next block. Its Verifiers are found as in `submit`."""
        self._open(task_id, 2, partial(self.chain.challenge, task_id, self._assigned(verifiers)))

    async def closed(self, task_id: bytes, verify_round: int = 1) -> Round:
        """Wait for a round to close. One that nobody was selected for closes at its assignment deadline."""
        return await asyncio.shield(found(self._closings.get((task_id, verify_round)), "round"))

    async def blocks(self, count: int = 1) -> None:
        """Wait for this many more blocks."""
        target = self.height + count
        while self.height < target:
            await self._new_block.wait()

    def step(self, blocks: int = 1) -> None:
        """Make blocks now, even on a stalled chain."""
        for _ in range(blocks):
            self.chain.step()
            self._blocks.record(self.height)
        self._new_block.set()
        self._new_block = asyncio.Event()

    def heal(self) -> None:
        """Turn off every fault of the Builders and the chain."""
        for builder in self.builders:
            builder.faults = BuilderFaults()
        self.faults.stalled = self.faults.round_2_breaks_active_tasks = False
        self.faults.endpoints_down = set()

    async def _serve_builder(self, stack: AsyncExitStack, builder: Builder, key_file: Path) -> None:
        tls = self_signed(key_file)
        app = builder_app(builder, self.bus.sentinel if self.bus else None)
        builder.url = await stack.enter_async_context(serve(app, lambda: builder.faults.down, tls.context))
        listed = BuilderNode(
            builder.address, builder.identity.key.public_key, self.height, builder.url, tls.pin
        )
        self.chain.hub.builders[builder.address] = listed

    def _tick(self, seconds: float) -> None:
        """A block that a busy loop has delayed is not made up for, so that no window is cut short."""
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick, seconds)
        if not self.faults.stalled:
            self.step()

    def _assigned(self, verifiers: Sequence[str] | None) -> Sequence[str] | None:
        if verifiers is not None:
            return tuple(verifiers)
        return None if self.bus else ()

    def _open(self, task_id: bytes, verify_round: int, rule: partial[Effect]) -> None:
        """What can be refused now is raised now. What its block refuses is raised by `closed`."""
        demand((task_id, verify_round) not in self._closings, f"round {verify_round} was opened already")
        rule()
        closing = self._closings[task_id, verify_round] = asyncio.get_running_loop().create_future()

        def in_block() -> Effect:
            try:
                return rule()
            except Refused as refusal:
                closing.set_exception(refusal)
                return no_effect

        self.chain.send(in_block)

    def _follow(self, event: Event, round_: Round) -> None:
        task_id, worker = round_.facts.task_id, round_.facts.worker_address
        if event == Event.CLOSED:
            self._closings[task_id, round_.number].set_result(round_)
        elif event == Event.PRUNED and round_.number == 1:
            del self._objects[task_id], self._closings[task_id, 1]
            self._closings.pop((task_id, 2), None)
            self._tasks_of_worker[worker] -= 1
            if not self._tasks_of_worker[worker]:
                del self._tasks_of_worker[worker]
                self.chain.hub.workers.pop(worker, None)
