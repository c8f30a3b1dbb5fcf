"""What is timed: Tasks of random tokens, drawn afresh for every run so that no cache has seen them."""

from dataclasses import dataclass

import numpy as np

from verifier.engine.interface import Ids

Sequence = tuple[Ids, Ids]  # prompt, output

CPU_SHRINK = 4  # lengths are divided by this on CPU
MULTI_TURN = "multi-turn"
MOST_OUTPUT_TOKENS = 131_072  # the protocol's limit


@dataclass(frozen=True)
class Workload:
    lengths: tuple[tuple[int, int], ...]  # prompt and output of each Task in one round
    cuda_rounds: int
    cpu_rounds: int


WORKLOADS = {
    "chat": Workload(((512, 512),) * 4, 24, 4),
    "long-prompt": Workload(((8192, 128),), 8, 1),
    "long-output": Workload(((128, 4096),), 16, 2),
    "mixed": Workload(
        ((37, 9), (2900, 310), (180, 1450), (64, 65), (700, 220), (21, 530), (1100, 48), (330, 333)), 8, 1
    ),
}
NAMES = *WORKLOADS, MULTI_TURN


class Tokens:
    def __init__(self, vocab_size: int, context_length: int, on_cpu: bool) -> None:
        self._vocab_size, self._context_length, self._on_cpu = vocab_size, context_length, on_cpu
        self._random = np.random.default_rng(0)

    def ids(self, count: int) -> Ids:
        return self._random.integers(self._vocab_size, size=count, dtype=np.uint32)

    def round(self, name: str) -> list[Sequence]:
        lengths = WORKLOADS[name].lengths
        shrink = self._shrink(max(map(sum, lengths)))
        return [
            (self.ids(max(1, prompt // shrink)), self.ids(max(1, output // shrink)))
            for prompt, output in lengths
        ]

    def run(self, name: str) -> list[Sequence]:
        if name == MULTI_TURN:
            return self._conversations(2 if self._on_cpu else 16)
        rounds = WORKLOADS[name].cpu_rounds if self._on_cpu else WORKLOADS[name].cuda_rounds
        return [sequence for _ in range(rounds) for sequence in self.round(name)]

    def largest(self) -> Sequence:
        output = min(MOST_OUTPUT_TOKENS, self._context_length // 2)
        return self.ids(self._context_length - output), self.ids(output)

    def _conversations(self, count: int) -> list[Sequence]:
        """One system prompt of 1,024 tokens, then eight turns of 128 + 256, the conversations interleaved."""
        shrink = self._shrink(1024 + 8 * (128 + 256))
        histories, turns = [self.ids(1024 // shrink)] * count, []
        for _ in range(8):
            for index, history in enumerate(histories):
                turns.append((np.concatenate([history, self.ids(128 // shrink)]), self.ids(256 // shrink)))
                histories[index] = np.concatenate(turns[-1])
        return turns

    def _shrink(self, longest: int) -> int:
        return max(CPU_SHRINK if self._on_cpu else 1, -(-longest // self._context_length))


def count_tokens(sequences: list[Sequence]) -> int:
    return sum(len(prompt) + len(output) for prompt, output in sequences)
