"""The recent past: when blocks were made, and the state as a node that lags would show it."""

import secrets
from datetime import UTC, datetime

from verifier.devnet.chain.hub import Hub
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.state import Task
from verifier.protocol.framing import digest, u64

KEPT_BLOCKS, KEPT_STATES = 1000, 256


class Past(Chain):
    """For queries only."""

    def __init__(self, present: Chain, hub: Hub) -> None:
        self.hub, self.params_version, self._present = hub, present.params_version, present
        self.tasks = present.tasks

    def find(self, task_id: bytes) -> Task | None:
        task = self._present.find(task_id)
        return task.as_of(self.height) if task and task.terms.record_height <= self.height else None


class History:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self.reset()

    def reset(self) -> None:
        """A new genesis gives every block a new hash."""
        self._genesis = secrets.token_bytes(32)
        self.times = {1: datetime.now(UTC)}
        self._hubs: dict[int, Hub] = {}

    def step(self) -> None:
        """Make a block, and remember the state before it."""
        chain = self._chain
        self._hubs[chain.height] = chain.hub.snapshot()
        self._hubs.pop(chain.height - KEPT_STATES, None)
        chain.step()
        self.times[chain.height] = datetime.now(UTC)
        if chain.height - KEPT_BLOCKS > 1:
            self.times.pop(chain.height - KEPT_BLOCKS, None)

    def block_hash(self, height: int) -> bytes:
        return digest(self._genesis + u64(height))

    def behind(self, blocks: int) -> Chain:
        """The chain as it was this many blocks ago, or as long ago as is remembered."""
        if blocks <= 0 or not self._hubs:
            return self._chain
        return Past(self._chain, self._hubs[max(self._chain.height - blocks, next(iter(self._hubs)))])
