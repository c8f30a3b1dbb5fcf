"""The soak's Tasks: random tokens on the tiny model, from Workers of every sort."""

from dataclasses import replace
from enum import StrEnum

import numpy as np

from verifier.devnet.commit import Generation, Worker, commit_task
from verifier.protocol.generation import FinishReason
from verifier.task.data import TaskData
from verifier.task.pipeline import Verifier
from verifier.task.scoring import own_values, scoring_request

_EXTREMES = -(2**63), 2**63 - 1, 0, -800_000_000, 800_000_000


class Sort(StrEnum):
    HONEST = "honest"
    HOSTILE_VALUES = "hostile values"  # legal, and made to break the comparison
    NO_PROMPT = "empty prompt"
    MALFORMED_VALUES = "malformed values"
    NOT_THE_DECODE = "output not the decode"
    OUTSIDE_VOCABULARY = "id outside the vocabulary"
    UNSERVED = "output not served"

    @property
    def ends_at_the_deadline(self) -> bool:
        """Whether it should be reported, so that its round stays open for the whole commit window."""
        return self not in (Sort.HONEST, Sort.HOSTILE_VALUES, Sort.NO_PROMPT)


def make_task(verifier: Verifier, worker: Worker, sort: Sort, random: np.random.Generator) -> TaskData:
    profile = verifier.model.profile
    prompt, generated = (random.integers(0, 256, random.integers(8, 200), np.uint32) for _ in range(2))
    prompt = prompt[:0] if sort == Sort.NO_PROMPT else prompt
    request = scoring_request(prompt, generated, profile.required_top_k)
    assert request
    values = own_values(generated, verifier.scorer.submit(request).result(), profile.required_top_k)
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
    return commit_task(generation, profile, worker, session_id=random.bytes(32), values_artifact=malformed)
