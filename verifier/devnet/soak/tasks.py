"""The soak's Tasks: random tokens on the tiny model, from Workers of every sort."""

from dataclasses import replace
from enum import StrEnum

import numpy as np

from verifier.devnet.commit import Generation, Worker, commit_task
from verifier.devnet.faults import Part
from verifier.protocol.generation import FinishReason
from verifier.protocol.judgment import Verdict
from verifier.protocol.values import SCALE
from verifier.task.data import TaskData
from verifier.task.pipeline import Verifier

_EXTREMES = -(2**63), 2**63 - 1, 0, -800_000_000, 800_000_000


class Sort(StrEnum):
    HONEST = "honest"
    OTHER_VALUES = "values of another model"
    HOSTILE_VALUES = "hostile values"  # legal, and made to break the comparison
    NOT_THE_DECODE = "output not the decode"
    MALFORMED_VALUES = "malformed values"
    NO_VALUES = "values not served"
    OUTSIDE_VOCABULARY = "id outside the vocabulary"
    UNSERVED = "output not served"

    @property
    def is_sound(self) -> bool:
        """Whether the data passes every check, whatever a comparison then finds."""
        return self in (Sort.HONEST, Sort.OTHER_VALUES, Sort.HOSTILE_VALUES)

    @property
    def lacks_values(self) -> bool:
        return self in (Sort.MALFORMED_VALUES, Sort.NO_VALUES)

    @property
    def can_be_compared(self) -> bool:
        return self.is_sound or self == Sort.NOT_THE_DECODE

    @property
    def verdict(self) -> Verdict:
        """Of a true reveal. It follows from how the Task was made, and not from any comparison."""
        is_faithful = self in (Sort.HONEST, Sort.NOT_THE_DECODE)
        return Verdict.PASS if is_faithful else Verdict.REJECT

    @property
    def withheld(self) -> list[Part]:
        return ["output"] if self == Sort.UNSERVED else ["values"] if self == Sort.NO_VALUES else []


def make_task(verifier: Verifier, worker: Worker, sort: Sort, random: np.random.Generator) -> TaskData:
    prompt, generated = (random.integers(0, 256, random.integers(20, 120), np.uint32) for _ in range(2))
    prefill = verifier.prefill(prompt, generated)
    assert prefill.request
    values = prefill.values(verifier.scorer.submit(prefill.request).result())
    if sort == Sort.OTHER_VALUES:
        values.logprob_fp[:] -= 5 * SCALE
        values.top_logprob_fp[:] -= 5 * SCALE
    if sort == Sort.HOSTILE_VALUES:
        values.logprob_fp[:] = random.choice(_EXTREMES, len(values))
        values.top_logprob_fp[:] = random.choice(_EXTREMES, (len(values), 1))
        values.top_ids[:, 0] = 2**32 - 1
    generation = Generation(
        input=verifier.tokenizer.decode(prompt).encode(),
        prompt_ids=[2**31] if sort == Sort.OUTSIDE_VOCABULARY else prompt,
        generated_ids=generated,
        values=values,
        output=verifier.tokenizer.output_text(generated).encode(),
        finish_reason=FinishReason.MAX_OUTPUT_TOKENS,
        max_output_tokens=len(generated),
        is_chat=False,
    )
    if sort == Sort.NOT_THE_DECODE:
        generation = replace(generation, output=b"an advertisement")
    malformed = random.bytes(500) if sort == Sort.MALFORMED_VALUES else None
    profile = verifier.model.profile
    return commit_task(generation, profile, worker, session_id=random.bytes(32), values_artifact=malformed)
