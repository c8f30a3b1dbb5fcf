"""Retrying, and work in the background."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from verifier.errors import Unavailable, VerifierError
from verifier.network.hedge import cancel
from verifier.node.logs import event

T = TypeVar("T")


async def persist(
    action: Callable[[], Awaitable[T]],
    what: str,
    *,
    on: type[Exception] = Unavailable,
    longest_pause: float = 1.0,
    on_failure: Callable[[], object] = lambda: None,
    fields: Mapping[str, Any] | None = None,
) -> T:
    """Try until it works or is cancelled. Failures are logged ever more rarely."""

    def complain(state: RetryCallState) -> None:
        on_failure()
        error, attempt = state.outcome.exception() if state.outcome else None, state.attempt_number
        if attempt.bit_count() == 1:
            level = logging.WARNING if isinstance(error, Unavailable) else logging.ERROR
            trace = None if isinstance(error, VerifierError | OSError) else error
            event(f"{what} failed", level, trace=trace, error=str(error), attempt=attempt, **fields or {})

    pause = wait_exponential(multiplier=0.05, max=longest_pause)
    async for attempt in AsyncRetrying(retry=retry_if_exception_type(on), wait=pause, before_sleep=complain):
        with attempt:
            result = await action()
    return result


async def in_own_thread(action: Callable[[], T]) -> T:
    """For work of unbounded length, such as a download. It holds up no other work, nor the process's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def first_of(*steps: Coroutine[Any, Any, object]) -> None:
    """Until any one returns. The others are cancelled."""
    async with Background() as background:
        await asyncio.wait([background.start(step) for step in steps], return_when=asyncio.FIRST_COMPLETED)


class Background:
    """Tasks that are cancelled on leaving the block. One that fails is logged, and stops no other."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(*self._tasks)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            event("background work failed", logging.ERROR, trace=error)


class Signal:
    """Wakes everyone who is waiting now, and nobody who waits later."""

    def __init__(self) -> None:
        self._next: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def next(self) -> asyncio.Future[None]:
        """For `asyncio.wait`, which never cancels what it waits on."""
        return self._next

    def fire(self) -> None:
        self._next.set_result(None)
        self._next = asyncio.get_running_loop().create_future()

    async def until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await asyncio.wait([self._next])
