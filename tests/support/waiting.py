"""Waiting for a condition, since no test may assume how fast the machine is."""

import asyncio

PATIENCE_SECONDS = 180


async def until(holds):
    """The first true value of `holds()`."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (value := holds()):
            await asyncio.sleep(0.01)
    return value


def wait_until(holds):
    """The same, outside an event loop."""
    return asyncio.run(until(holds))
