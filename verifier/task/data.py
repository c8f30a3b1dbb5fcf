"""A Task's objects, as Builders serve them and as the checks open them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from verifier.protocol.bundles import Bundle
from verifier.protocol.facts import TaskFacts
from verifier.protocol.generation import FinishReason, GenerationParams
from verifier.protocol.worker import InferReceipt


@dataclass(frozen=True, repr=False)
class Output:
    data: bytes
    chunk_lengths: tuple[int, ...]  # the leaf boundaries of the output's MMR
    receipt: InferReceipt | None = None  # the Worker's signed receipt, which comes with the metadata


@dataclass(frozen=True, repr=False)
class TaskData:
    """Nothing here is trusted but `facts` and `worker_public_key`, which come from the chain."""

    facts: TaskFacts
    input: bytes | None  # only the assessment needs it
    output: Output
    tokens: Bundle
    values: Bundle
    worker_public_key: bytes | None = None  # its service key


@dataclass(frozen=True, repr=False)
class Tokens:
    """An opened token commitment."""

    prompt: NDArray[np.uint32]
    generated: NDArray[np.uint32]
    params: GenerationParams
    finish_reason: FinishReason

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """Those that may have ended the generation."""
        was_stopped = self.finish_reason == FinishReason.STOP_SEQUENCE
        return self.params.decoding_params.stop_sequences if was_stopped else ()
