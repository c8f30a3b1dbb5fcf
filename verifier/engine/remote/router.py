"""The Ray driver: it keeps replicas loaded, routes requests, and moves the work of a replica that fails."""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from verifier.engine.interface import EngineConfig, EngineInfo, Request, Scores
from verifier.engine.remote.replica import (
    LOAD_SECONDS,
    STATUS_SECONDS,
    Build,
    Replica,
    Status,
    next_pause,
    portable,
)
from verifier.engine.remote.routing import Lane, choose, prefix_keys
from verifier.errors import BadInput, EngineFault, VerifierError

log = logging.getLogger(__name__)

ATTEMPTS = 3  # so that a request that itself kills replicas cannot go round them all
STRAGGLER_SECONDS = 60.0  # how long the start waits for the other replicas, once one is warm
UNLOADED = Status((), "its process was restarted")


class Actor:
    """A replica's process. It is given a config and token ids, and nothing else of the node's."""

    def __init__(self) -> None:
        self._replica: Replica | None = None

    async def load(
        self, config: EngineConfig, build: Build, hang_seconds: float
    ) -> tuple[EngineInfo, Status] | VerifierError:
        try:
            self._replica = self._replica or Replica(await asyncio.to_thread(build, config), hang_seconds)
            await asyncio.to_thread(self._replica.wait_ready)  # the router needs its rate
        except Exception as error:
            return portable(error)
        return self._replica.info, self._replica.status()

    async def status(self) -> Status:
        return self._replica.status() if self._replica else UNLOADED

    async def score(self, request: Request) -> Scores | VerifierError | Status:
        """A Status says that the replica failed, and not the request."""
        if not self._replica:
            return UNLOADED
        try:
            return await asyncio.wrap_future(self._replica.submit(request))
        except Exception as error:
            status = self._replica.status()
            return status if status.fault else portable(error)


class Member(Lane):
    """A replica from one load to its next failure."""

    def __init__(self, actor: Any, info: EngineInfo, status: Status) -> None:
        self.actor, self.info, (self.load,) = actor, info, status.replicas
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        super().__init__(self.load.tokens_per_second)

    def __str__(self) -> str:
        return f"process {self.load.pid} on {self.load.host}"

    def lose(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)

    async def ask(self, call: ray.ObjectRef[Any], timeout: float | None = None) -> Any:
        """The call's answer, or None once the replica is lost."""
        answer = asyncio.wrap_future(call.future())
        answer.add_done_callback(asyncio.Future.exception)  # an abandoned call's error is of no interest
        await asyncio.wait([answer, self.lost], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            self.lose("it stopped answering")
        elif error := answer.exception():
            self.lose(f"its process or machine is gone ({type(error).__name__})")
        elif isinstance(outcome := answer.result(), Status) and outcome.fault:
            self.lose(outcome.fault)
        else:
            return outcome
        return None


class Router:
    """The constructor returns once the replicas are warm. All state belongs to one event loop."""

    def __init__(self, config: EngineConfig, count: int | None, build: Build, hang_seconds: float) -> None:
        device, count = _place(config.device, count)
        remote: Any = ray.remote(Actor).options(
            num_cpus=int(device == "cpu"),
            num_gpus=int(device == "cuda"),
            max_restarts=-1,
            max_concurrency=1_000_000,  # the engine orders its own queue, and `status` must never wait
        )
        actors = [remote.remote() for _ in range(count)]
        self._recipe = replace(config, device=device), build, hang_seconds
        self._hang_seconds, self._restarts = hang_seconds, 0
        # By replica: None while it loads, or the error of its latest load.
        self._states: list[Member | VerifierError | None] = [None] * count
        self._stack: dict[str, str] | None = None
        self._changed = asyncio.Condition()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="router", daemon=True).start()
        self._keepers = [
            asyncio.run_coroutine_threadsafe(self._keep(*pair), self._loop) for pair in enumerate(actors)
        ]
        info = asyncio.run_coroutine_threadsafe(self._agree(), self._loop).result()
        self.info = replace(info, batch_tokens=count * info.batch_tokens)

    def submit(self, request: Request) -> Future[Scores]:
        return asyncio.run_coroutine_threadsafe(self._score(request), self._loop)

    def status(self) -> Status:
        if ended := next((keeper for keeper in self._keepers if keeper.done()), None):
            return Status((), f"Ray failed: {ended.exception()!r}", self._restarts)
        loads = tuple(member.load for member in self._members())
        is_hopeless = not loads and all(
            isinstance(state, VerifierError) or (state and state.info.stack != self._stack)
            for state in self._states
        )
        return Status(loads, "no replica could be loaded again" if is_hopeless else None, self._restarts)

    def close(self) -> None:
        ray.shutdown()

    def _loaded(self) -> list[Member]:
        return [state for state in self._states if isinstance(state, Member) and not state.lost.done()]

    def _members(self) -> list[Member]:
        return [member for member in self._loaded() if member.info.stack == self._stack]

    async def _agree(self) -> EngineInfo:
        """Adopt the most common stack. Receipts name one, and results from two may differ in their bits."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._loaded() or all(self._states))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait_for(lambda: all(self._states)), STRAGGLER_SECONDS)
        infos = [member.info for member in self._loaded()]
        if not infos:
            errors = (state for state in self._states if isinstance(state, VerifierError))
            raise next(errors, EngineFault("every replica failed as soon as it had loaded"))
        stacks = [info.stack for info in infos]
        self._stack = max(stacks, key=stacks.count)
        for member in self._loaded():
            self._announce(member)
        return infos[stacks.index(self._stack)]

    def _announce(self, member: Member) -> None:
        ours, theirs = self._stack, member.info.stack
        if ours == theirs:
            log.info("A replica is ready in %s, at %.0f tokens/s", member, member.tokens_per_second)
        elif ours:
            names = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
            differences = ", ".join(f"{name} is {theirs.get(name)}, not {ours.get(name)}" for name in names)
            log.error("The replica in %s gets no work, because its stack differs: %s", member, differences)

    async def _set(self, number: int, state: Member | VerifierError | None) -> None:
        async with self._changed:
            self._states[number] = state
            self._changed.notify_all()

    async def _keep(self, number: int, actor: Any) -> None:
        pause = 0.0
        while True:
            started = time.monotonic()
            try:
                # Retried by Ray, so that it waits out a restart. A load that ends the process is not.
                await asyncio.wait_for(actor.status.options(max_task_retries=-1).remote(), LOAD_SECONDS)
                loaded = await asyncio.wait_for(actor.load.remote(*self._recipe), LOAD_SECONDS)
            except (RayError, TimeoutError) as error:
                loaded = EngineFault(f"a replica could not start: {type(error).__name__}: {error}")
            if isinstance(loaded, VerifierError):
                log.error("Replica %d did not load, and will be started again: %s", number, loaded)
                await self._set(number, loaded)
            else:
                await self._watch(number, Member(actor, *loaded))
                await self._set(number, None)
            self._restarts += 1
            ray.kill(actor, no_restart=False)
            pause = next_pause(pause, time.monotonic() - started)
            await asyncio.sleep(pause)

    async def _watch(self, number: int, member: Member) -> None:
        self._announce(member)
        await self._set(number, member)
        while status := await member.ask(member.actor.status.remote(), self._hang_seconds):
            (member.load,) = status.replicas
            member.tokens_per_second = member.load.tokens_per_second
            await asyncio.wait([member.lost], timeout=STATUS_SECONDS)
        log.error("The replica in %s failed, and its work moves: %s", member, member.lost.result())

    async def _score(self, request: Request) -> Scores:
        keys = prefix_keys(request.prompt)
        for _ in range(ATTEMPTS):
            async with self._changed:
                member = choose(await self._changed.wait_for(self._members), request, keys)
            with member.holding(request, keys):
                call = member.actor.score.remote(request)
                try:
                    outcome: Scores | VerifierError | None = await member.ask(call)
                except asyncio.CancelledError:
                    ray.cancel(call)
                    raise
            if isinstance(outcome, VerifierError):
                raise outcome
            if outcome:
                return outcome
        raise EngineFault(f"{ATTEMPTS} replicas in turn failed on this request: {member.lost.result()}")


def _place(device: str | None, count: int | None) -> tuple[str, int]:
    resources = ray.cluster_resources()
    device = (device or ("cuda" if resources.get("GPU") else "cpu")).lower()
    unit = "GPU" if device == "cuda" else "CPU"
    room = int(resources.get(unit, 0))
    count = count or (max(1, room) if device == "cuda" else 1)
    if count > room:
        raise BadInput(f"each replica needs a {unit}, and Ray has {room} for {count}")
    return device, count
