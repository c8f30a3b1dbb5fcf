"""Wall-clock timing that waits for the device."""

import time
from collections.abc import Callable
from statistics import median

import torch


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """After one run that is not timed."""
    work()
    return median(seconds(work, device) for _ in range(repeats))
