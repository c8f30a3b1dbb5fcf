"""Wall-clock timing that waits for the device, and the turns in which rivals are timed."""

import time
from collections.abc import Callable, Iterable
from statistics import median
from typing import TypeVar

import torch

Work = TypeVar("Work")
Times = list[float]  # seconds, one for each turn


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = now(device)
    work()
    return now(device) - start


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """For choosing among settings: the better of two runs, since the first may have had to warm up."""
    return min(seconds(work, device) for _ in range(2))


def take_turns(rivals: dict[str, Callable[[Work], float]], turns: Iterable[Work]) -> dict[str, Times]:
    """Every rival does each turn's work, and says how long it took. Who goes first rotates."""
    times: dict[str, Times] = {name: [] for name in rivals}
    order = list(rivals)
    for work in turns:
        for name in order:
            times[name].append(rivals[name](work))
        order.append(order.pop(0))
    return times


def times_as_fast(one: Times, other: Times) -> float:
    """The median of the turns' own ratios, in which a machine's slow spells mostly cancel."""
    return median(theirs / own for own, theirs in zip(one, other, strict=True))
