"""Fault switches. They are read at each request, so they can be changed at any time."""

from dataclasses import dataclass, field
from typing import Literal

Part = Literal["input", "output", "tokens", "values"]


@dataclass(slots=True)
class BuilderFaults:
    down: bool = False  # resets connections, and is silent on the bus
    delay_seconds: float = 0  # before it handles each request
    lag_blocks: int = 0  # it sees the chain as it was this long ago
    truncating: bool = False  # a fetch ends halfway
    corrupting: bool = False  # a fetch has one bit wrong
    endless: bool = False  # a fetch never ends
    endless_metadata: bool = False  # nor does the answer to GetTaskDataMetadata
    withheld: set[Part] = field(default_factory=set)  # answered as unknown objects
    values_at_reveal: bool = False  # the Worker's values are not ready until the reveal phase
    relay_drops: bool = False  # commits and reveals are acknowledged, and never sent on
    relay_not_offered: bool = False


@dataclass(slots=True)
class ChainFaults:
    stalled: bool = False  # no blocks; queries and broadcasts are still answered
    endpoints_down: set[int] = field(default_factory=set)  # places in `chain_urls`
    round_2_breaks_active_tasks: bool = False  # as in the one keeper revision seen
