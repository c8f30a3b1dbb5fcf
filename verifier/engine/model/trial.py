"""Trying a fast path before it is trusted. One that fails is always logged."""

import logging
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from verifier.engine.device import is_out_of_memory

log = logging.getLogger(__name__)

T = TypeVar("T")

CLOSE = 0.02  # a few roundings of 2^-9, where a wrong layout or scale is off by about 1


class TrialFailed(Exception):
    """A fast path ran, and its result was wrong or depended on its batch."""


def attempt(what: str, trial: Callable[[], T], level: int = logging.WARNING) -> T | None:
    """What the trial returns, or None if it fails."""
    try:
        return trial()
    except Exception as error:  # a compiler or a driver can raise anything
        if is_out_of_memory(error):
            raise  # a passing shortage must not choose the kernels, and with them the bits
        log.log(level, "%s failed its trial, and is replaced by a slower path: %s", what, cause(error))
        return None


def cause(error: Exception) -> str:
    return str(error) if isinstance(error, TrialFailed) else f"{type(error).__name__}: {error}"


def require_close(actual: Tensor, expected: Tensor, reference: str) -> None:
    if not (actual.float() - expected.float()).norm() <= CLOSE * expected.float().norm():
        raise TrialFailed(f"its result differs from that of {reference}")
