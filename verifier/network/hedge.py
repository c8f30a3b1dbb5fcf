"""Asking several sources for one thing, so that a slow or dead one costs little."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from verifier.errors import InvalidEvidence, Unavailable, VerifierError

S = TypeVar("S")
T = TypeVar("T")


async def hedge(
    sources: Sequence[S],
    attempt: Callable[[S], Coroutine[Any, Any, T]],
    delay: float,
    failure: Callable[[Mapping[S, VerifierError]], Exception],
) -> T:
    """The first success. The next source starts after `delay` seconds, or as soon as one fails."""
    waiting = list(sources)
    running: dict[asyncio.Task[T], S] = {}
    causes: dict[S, VerifierError] = {}
    try:
        while waiting or running:
            if waiting:
                source = waiting.pop(0)
                running[asyncio.create_task(attempt(source))] = source
            done, _ = await asyncio.wait(
                running, timeout=delay if waiting else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                source = running.pop(task)
                try:
                    return task.result()
                except (Unavailable, InvalidEvidence) as error:
                    causes[source] = error
    finally:
        await cancel(*running)
    raise failure({source: causes[source] for source in sources})


async def together(*steps: Coroutine[Any, Any, T]) -> list[T]:
    """Like asyncio.gather, but a failure stops the other steps."""
    tasks = [asyncio.create_task(step) for step in steps]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Again and again, since anyio can swallow a cancellation that comes just as a connection opens."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.05)
    await asyncio.gather(*tasks, return_exceptions=True)
