"""A bounded cache of what earlier sequences computed, keyed by the digest of all their tokens so far."""

from collections import OrderedDict

import torch
from torch import Tensor

from verifier.engine.batching.job import Chunk, Job
from verifier.engine.model.batch import Recurrence
from verifier_kernels.twins import BLOCK

# A recurrent state is as large as thousands of tokens' keys and values, and costs a cut. It is saved only
# from this position, and only this far from the last one.
FIRST_STATE = 576
LEAST_GAIN = 256
# The state at a sequence's end serves only a next turn. It is saved while conversations are being seen, and
# for a sequence this long, for which one more cut is cheap.
LONG_SEQUENCE = 4096
PATIENCE = 32  # after this many sequences in a row that repeat nothing, nothing is saved until one does
REMEMBERED_BLOCKS = 1 << 17  # digests, to notice where sequences part ways
RESTORED_AT_ONCE = 32  # blocks, so that a long prefix is never held three times


class PrefixCache:
    """Keys and values in blocks of 64 tokens, and a hybrid model's recurrent state at chosen blocks."""

    def __init__(self, capacity: int, block_bytes: int, state_bytes: int) -> None:
        self.capacity, self.size = capacity, 0
        self.needs_states = state_bytes > 0
        # No one sequence may take more than half.
        self.reach = max(0, capacity // 2 - state_bytes) // max(1, block_bytes) * BLOCK
        self._blocks: dict[bytes, Tensor] = {}
        self._states: dict[bytes, Recurrence] = {}
        self._by_age: OrderedDict[tuple[bytes, bool], int] = OrderedDict()  # (key, is a state): bytes
        self._visits: OrderedDict[bytes, int] = OrderedDict()
        self._ends: OrderedDict[bytes, None] = OrderedDict()  # the last whole block of each recent sequence
        self._least_blocks = FIRST_STATE // BLOCK if self.needs_states else 1
        self._strangers, self._since_next_turn = 0, PATIENCE + 1

    @property
    def saving(self) -> bool:
        return self._strangers <= PATIENCE

    def notice(self, job: Job) -> None:
        """Count a new job's blocks, which costs the device nothing."""
        keys = job.keys[: self.reach // BLOCK]
        if len(keys) < self._least_blocks:
            return
        self._strangers = 0 if keys[self._least_blocks - 1] in self._visits else self._strangers + 1
        is_next_turn = any(key in self._ends for key in keys[: job.first_scored // BLOCK])
        self._since_next_turn = 0 if is_next_turn else self._since_next_turn + 1
        self._ends[keys[-1]] = None
        for key in reversed(keys):
            self._visits[key] = self._visits.pop(key, 0) + 1
        for table in self._visits, self._ends:
            while len(table) > REMEMBERED_BLOCKS:
                table.popitem(last=False)

    def resume_point(self, job: Job) -> int:
        """How many tokens need not be computed. Scored rows always are, since the head needs them."""
        position = 0
        for index, key in enumerate(job.keys[: job.first_scored // BLOCK * job.may_reuse]):
            if key not in self._blocks:
                break
            if not self.needs_states or key in self._states:
                position = (index + 1) * BLOCK
        return position

    def next_cut(self, job: Job, start: int, stop: int) -> int | None:
        """The first position worth a recurrent state: where the job ends, or parts from other sequences."""
        if not (self.needs_states and self.saving):
            return None
        first = max(start + LEAST_GAIN, FIRST_STATE) // BLOCK
        saves_ends = self._since_next_turn <= PATIENCE or len(job.tokens) >= LONG_SEQUENCE
        for blocks in range(first, min(stop, self.reach) // BLOCK + 1):
            here, following = (self._visits_of(job, count) for count in (blocks, blocks + 1))
            parts = here > following and (here > 1 or saves_ends)
            repeated_prompt = blocks == job.first_scored // BLOCK and here > 1
            if (parts or repeated_prompt) and job.keys[blocks - 1] not in self._states:
                return blocks * BLOCK
        return None

    def will_serve(self, job: Job, start: int, other: Chunk) -> bool:
        """Would the job resume well past `start` if it waited for the other chunk?"""
        if not (other.save_state if self.needs_states else self.saving):
            return False
        position = other.stop if self.needs_states else start + LEAST_GAIN
        useful = start + LEAST_GAIN <= position <= min(job.first_scored, other.stop, self.reach)
        block = position // BLOCK - 1
        return job.may_reuse and useful and job.keys[block] == other.job.keys[block]

    def restore(self, job: Job, position: int, history: Tensor) -> Recurrence | None:
        keys = job.keys[: position // BLOCK]
        for first in range(0, len(keys), RESTORED_AT_ONCE):
            blocks = torch.cat([self._blocks[key] for key in keys[first : first + RESTORED_AT_ONCE]], 2)
            history[:, :, first * BLOCK : first * BLOCK + blocks.shape[2]] = blocks
        if not self.needs_states:
            return None
        self._by_age.move_to_end((keys[-1], True))
        return self._states[keys[-1]]

    def store(self, chunk: Chunk, kv: Tensor, recurrence: Recurrence | None) -> None:
        """kv: [layers, 2, the chunk's rows, kv heads, size]."""
        if not self.saving or len(chunk.job.keys) < self._least_blocks:
            return
        keys = chunk.job.keys[: min(chunk.stop, self.reach) // BLOCK]
        if chunk.save_state and recurrence and keys[-1] not in self._states:
            self._states[keys[-1]] = recurrence
            self._admit((keys[-1], True), recurrence.nbytes)
        # From the end, so that a sequence is always forgotten from its end.
        for index, key in reversed(list(enumerate(keys))):
            row = index * BLOCK - chunk.start
            if key in self._blocks:
                self._by_age.move_to_end((key, False))
            elif row >= 0:
                self._blocks[key] = kv[:, :, row : row + BLOCK].clone(memory_format=torch.contiguous_format)
                self._admit((key, False), self._blocks[key].nbytes)
        while self.size > self.capacity:
            (key, is_state), size = self._by_age.popitem(last=False)
            del (self._states if is_state else self._blocks)[key]
            self.size -= size

    def clear(self) -> None:
        for table in self._blocks, self._states, self._by_age, self._visits, self._ends:
            table.clear()
        self.size, self._strangers, self._since_next_turn = 0, 0, PATIENCE + 1

    def _visits_of(self, job: Job, blocks: int) -> int:
        """How many recent sequences began with so many of this job's blocks."""
        return self._visits.get(job.keys[blocks - 1], 0) if blocks <= len(job.keys) else 0

    def _admit(self, entry: tuple[bytes, bool], size: int) -> None:
        self._by_age[entry] = size
        self.size += size
