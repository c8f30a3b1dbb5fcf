"""A Builder's fault switches. They are read at each request, so they can be changed at any time."""

from dataclasses import dataclass, field
from typing import Literal

Part = Literal["input", "output", "tokens", "values"]


@dataclass(slots=True)
class BuilderFaults:
    down: bool = False  # resets connections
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
    relay_holds: bool = False  # a commit or reveal is answered only after the next block, as upstream does
    never_had_data: bool = False  # it neither announces a Task nor puts hands on chain, so it attests nothing
    no_stream: bool = False  # the dispatch stream is unimplemented
    silent_stream: bool = False  # a stream's bytes are lost both ways, and nothing is closed
    ignores_acks: bool = False  # it sends none and heeds none, so that each binding replays everything
    flood_rate: int = 0  # forged announcements a second, on each stream
