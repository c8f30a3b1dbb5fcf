"""How a node hears of Tasks and offers itself. The daemon knows only this, not the bus behind it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

from verifier.protocol.messages import Handraise, ResultReceipt


@dataclass(frozen=True)
class Announcement:
    """A hint from a Builder that holds the Task's data. Several Builders may announce one Task."""

    builder: str
    task_id: bytes
    verify_round: int
    model_id: bytes
    profile_version: int


class Candidacy(Protocol):
    @property
    def connected(self) -> bool: ...

    async def run(self) -> None:
        """Stay connected until cancelled."""

    def announcements(self) -> AsyncIterator[Announcement]:
        """Authentic ones only, for one reader. It never ends."""

    async def raise_hand(self, handraise: Handraise) -> None:
        """Nobody acknowledges a handraise. After Unavailable, it may still have left."""

    async def reveal(self, receipt: ResultReceipt) -> None:
        """A second route to the Builders. It sends the salt."""
