"""The one path from checked tokens to our values, which a duty, `run-task`, `check` and a replay share."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from verifier.engine.interface import EngineInfo, Ids, Request, Scores
from verifier.protocol.values import Values
from verifier.task.checks import check_scorable


@dataclass(frozen=True, repr=False)
class Prefill:
    """Tokens that the model can score: what to ask of the engine, and how its answer becomes values."""

    generated: Ids
    top_k: int
    request: Request | None  # None when there is nothing to score

    @classmethod
    def of(cls, prompt: Ids, generated: Ids, top_k: int, engine: EngineInfo) -> Self:
        """Raises InvalidEvidence for ids outside the vocabulary, or more than the context holds."""
        check_scorable(prompt, generated, engine.vocab_size, engine.context_length)
        # With an empty prompt no logits predict the first token, so it serves as the prompt and its own
        # value is missing, as with the reference. Refusing the Task instead would get us jailed alone.
        context, scored = (prompt, generated) if len(prompt) else (generated[:1], generated[1:])
        return cls(generated, top_k, Request(context, scored, top_k) if len(scored) else None)

    def values(self, scores: Scores | None) -> Values:
        values = Values.all_missing(self.generated, self.top_k)
        if scores is None:
            return values
        count = len(scores.logprob)
        numbers = scores.logprob, scores.rank, scores.top_ids, scores.top_logprob
        scored = Values.from_logprobs(self.generated[-count:], *numbers, missing=np.zeros(count, bool))
        for name, array in values.arrays().items():
            array[-count:] = getattr(scored, name)
        return values
